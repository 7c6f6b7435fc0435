"""Encode a graph as one keypoint per patch and links between neighbouring patches."""

import numpy as np

from roadbench import RoadGraph
from roadbench.learning import Labels, road_mask

NEIGHBOUR_OFFSETS = ((1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1))
"""The (dx, dy) of each link direction, in patches. Direction i + 4 is the opposite of direction i."""

_DIRECTION_INDICES = np.array([[5, 6, 7], [4, -1, 0], [3, 2, 1]])  # The inverse lookup, indexed by [dy + 1, dx + 1].
_JUNCTION_WEIGHT, _DEAD_END_WEIGHT = 1e6, 1e3  # Relative to other samples, which have weight 1.


def make_labels(patch_px: int, width_px: float, graph_px: RoadGraph, shape: tuple[int, int]) -> Labels:
    """Compute the training targets of a crop.

    Parameters
    ----------
    patch_px
        The side length of a patch.
    width_px
        The road width in the pixel mask.
    graph_px
        The crop's roads, in pixels.
    shape
        The crop's (height, width) in pixels.

    Returns
    -------
    labels
        Per patch: ``road`` (0 or 1), ``point`` (the keypoint's offset from the patch centre, in patches) and ``links``
        (0 or 1 per direction). Per pixel: ``mask``.
    """
    row_count, column_count = shape[0] // patch_px, shape[1] // patch_px

    # Sample each edge, including both ends, at intervals of at most one pixel. Coordinates are in patches.
    starts_px, ends_px = graph_px.nodes[graph_px.edges.T]
    step_counts = np.ceil(np.hypot(*(ends_px - starts_px).T)).astype(int).clip(1)
    edge_indices = np.arange(len(step_counts)).repeat(step_counts + 1)
    first_sample_indices = (step_counts + 1).cumsum() - step_counts - 1
    t = (np.arange(len(edge_indices)) - first_sample_indices[edge_indices]) / step_counts[edge_indices]
    points = starts_px[edge_indices] / patch_px * (1 - t[:, None]) + ends_px[edge_indices] / patch_px * t[:, None]
    patch_xy = np.floor(points).astype(int)
    is_inside = ((patch_xy >= 0) & (patch_xy < (column_count, row_count))).all(axis=1)

    # Link two patches, in both directions, if they contain consecutive samples of one edge.
    crossings = np.flatnonzero((edge_indices[1:] == edge_indices[:-1]) & (patch_xy[1:] != patch_xy[:-1]).any(axis=1))
    sources, targets = np.concatenate((crossings, crossings + 1)), np.concatenate((crossings + 1, crossings))
    sources, targets = sources[is_inside[sources]], targets[is_inside[sources]]
    dx, dy = (patch_xy[targets] - patch_xy[sources]).T
    links = np.zeros((row_count, column_count, len(NEIGHBOUR_OFFSETS)), np.float32)
    links[patch_xy[sources, 1], patch_xy[sources, 0], _DIRECTION_INDICES[dy + 1, dx + 1]] = 1

    # The keypoint is the weighted mean of a patch's samples, so a junction or else a dead end dominates it.
    node_indices = graph_px.edges[edge_indices, (t == 1).astype(int)]
    degrees = np.bincount(graph_px.edges.ravel(), minlength=1)[node_indices]
    weights = np.where((t % 1 == 0) & (degrees != 2), np.where(degrees > 2, _JUNCTION_WEIGHT, _DEAD_END_WEIGHT), 1.0)
    terms = np.column_stack((points - patch_xy - 0.5, np.ones(len(points)))) * weights[:, None]
    sums = np.zeros((row_count, column_count, 3))  # The weighted x, the weighted y and the weight.
    np.add.at(sums, (patch_xy[is_inside, 1], patch_xy[is_inside, 0]), terms[is_inside])
    return {
        "road": (sums[..., 2] > 0).astype(np.float32),
        "point": (sums[..., :2] / sums[..., 2:].clip(1)).astype(np.float32),
        "links": links,
        "mask": road_mask(graph_px, shape, width_px),
    }
