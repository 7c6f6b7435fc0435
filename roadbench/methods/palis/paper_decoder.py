"""The two decoders of the PaLiS paper: Algorithm 1, and the learned connectivity of Table 3."""

import math

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Floats, Ints
from roadbench.graph import RoadGraph
from roadbench.graph.geometry import compact_graph
from roadbench.graph.spatial_index import project_to_segment
from roadbench.methods.palis.patches import BACKGROUND, JUNCTION, NEIGHBOUR_COUNT, NEIGHBOURS, ROAD, Patches

_LINK_THRESHOLD = 0.5
_MAX_EDGES_PER_PATCH = NEIGHBOUR_COUNT * (NEIGHBOUR_COUNT - 1)  # Two for each pair of neighbours of an X patch.


def _find_road_patches(patches: Patches, threshold: float, direction_count: int) -> tuple[Ints, Ints, Ints]:
    """Return the road patches' rows and columns, and the indices (or -1) of their ``NEIGHBOURS[:direction_count]``."""
    rows, columns = np.nonzero(1 - patches.classes[..., BACKGROUND] >= threshold)
    padded_indices = np.full(np.add(patches.classes.shape[:2], 2), -1)
    padded_indices[rows + 1, columns + 1] = np.arange(len(rows))
    neighbours = [padded_indices[rows + (1 + dy), columns + (1 + dx)] for dx, dy in NEIGHBOURS[:direction_count]]
    return rows, columns, np.column_stack(neighbours)


def decode_algorithm_1(patches: Patches, threshold: float = 0.5, tau_d: float = 2.0, tau_a: float = 15.0) -> RoadGraph:
    """Reconstruct a road graph with the paper's Algorithm 1, with a node at the midpoint of each I segment.

    1. Neighbouring I segments are joined if the mean distance from each one's nearer end to the other is at most
       `tau_d`.
    2. An X patch becomes the mean of the points inside it where the lines of two of its I neighbours intersect, and is
       joined to those neighbours.
    3. Two I neighbours of a T patch are joined if the mean distance from each one's nearer end to the other's line is
       at most `tau_d`, and their directions differ by at most `tau_a`.

    Parameters
    ----------
    patches
        The output of `encode` or of the network.
    threshold
        The minimum road probability of a patch.
    tau_d
        The distance threshold, in pixels.
    tau_a
        The angle threshold, in degrees.

    Returns
    -------
    RoadGraph
        The roads, in pixels.
    """
    rows, columns, neighbours = _find_road_patches(patches, threshold, NEIGHBOUR_COUNT)
    ends = patches.compute_endpoints_px(rows, columns)
    labels = ROAD + patches.classes[rows, columns, ROAD:].argmax(axis=1)
    neighbours[np.append(labels, BACKGROUND)[neighbours] != ROAD] = -1
    nodes, origins = ends.mean(axis=1), np.column_stack((columns, rows)).astype(float) * patches.patch_px
    sin_tau_a = math.sin(math.radians(min(tau_a, 90.0)))
    edges = _connect_patches(ends, labels, neighbours, origins, float(patches.patch_px), float(tau_d), sin_tau_a, nodes)
    return compact_graph(nodes, edges)


def decode_links(patches: Patches, threshold: float = 0.5) -> RoadGraph:
    """Join neighbouring road patches whose two link probabilities have a mean above `_LINK_THRESHOLD`.

    Parameters
    ----------
    patches
        Patches that have `links`.
    threshold
        The minimum road probability of a patch.

    Returns
    -------
    RoadGraph
        The roads, in pixels, with a node at the midpoint of each segment.
    """
    assert patches.links is not None
    rows, columns, neighbours = _find_road_patches(patches, threshold, NEIGHBOUR_COUNT // 2)
    links, edges = patches.links[rows, columns], []
    for direction, targets in enumerate(neighbours.T):
        opposite = direction + NEIGHBOUR_COUNT // 2
        is_linked = links[:, direction] + links[targets, opposite] > 2 * _LINK_THRESHOLD
        sources = np.flatnonzero((targets >= 0) & is_linked)
        edges.append(np.column_stack((sources, targets[sources])))
    return compact_graph(patches.compute_endpoints_px(rows, columns).mean(axis=1), np.concatenate(edges))


@internal_kernel
def _compute_end_distance(ends: Floats, i: int, j: int, to_line: bool) -> float:
    """Return the distance from segment j's nearer end to segment i or, if `to_line`, to the line through it."""
    x, y = ends[i, 0, 0], ends[i, 0, 1]
    dx, dy = ends[i, 1, 0] - x, ends[i, 1, 1] - y
    start_distance, _ = project_to_segment(ends[j, 0, 0] - x, ends[j, 0, 1] - y, dx, dy)
    end_distance, _ = project_to_segment(ends[j, 1, 0] - x, ends[j, 1, 1] - y, dx, dy)
    if not to_line:
        return min(start_distance, end_distance)
    end = 0 if start_distance < end_distance else 1
    return float(abs((ends[j, end, 0] - x) * dy - (ends[j, end, 1] - y) * dx) / math.sqrt(dx * dx + dy * dy))


@internal_kernel
def _compute_mean_end_distance(ends: Floats, i: int, j: int, to_line: bool) -> float:
    return (_compute_end_distance(ends, i, j, to_line) + _compute_end_distance(ends, j, i, to_line)) / 2


@kernel
def _connect_patches(
    ends: Floats,
    labels: Ints,
    neighbours: Ints,
    origins: Floats,
    patch_px: float,
    tau_d: float,
    sin_tau_a: float,
    nodes: Floats,
) -> Ints:
    """Return the edges of `decode_algorithm_1`, and move the `nodes` of X patches in place."""
    edges, edge_count = np.empty((_MAX_EDGES_PER_PATCH * len(labels), 2), np.int64), 0
    for patch in range(len(labels)):
        intersection_count, x_sum, y_sum = 0, 0.0, 0.0
        for first_direction in range(NEIGHBOUR_COUNT):
            i = neighbours[patch, first_direction]
            if i < 0:
                continue
            if labels[patch] == ROAD:  # 1
                if _compute_mean_end_distance(ends, patch, i, False) <= tau_d:
                    edges[edge_count, 0], edges[edge_count, 1] = patch, i
                    edge_count += 1
                continue
            for second_direction in range(first_direction + 1, NEIGHBOUR_COUNT):
                j = neighbours[patch, second_direction]
                if j < 0:
                    continue
                ax, ay = ends[i, 1, 0] - ends[i, 0, 0], ends[i, 1, 1] - ends[i, 0, 1]
                bx, by = ends[j, 1, 0] - ends[j, 0, 0], ends[j, 1, 1] - ends[j, 0, 1]
                cross = ax * by - ay * bx
                if labels[patch] == JUNCTION:  # 2
                    t = ((ends[j, 0, 0] - ends[i, 0, 0]) * by - (ends[j, 0, 1] - ends[i, 0, 1]) * bx) / cross
                    x, y = ends[i, 0, 0] + t * ax, ends[i, 0, 1] + t * ay
                    if 0 <= x - origins[patch, 0] <= patch_px and 0 <= y - origins[patch, 1] <= patch_px:
                        intersection_count, x_sum, y_sum = intersection_count + 1, x_sum + x, y_sum + y
                        edges[edge_count, 0], edges[edge_count, 1] = patch, i
                        edges[edge_count + 1, 0], edges[edge_count + 1, 1] = patch, j
                        edge_count += 2
                elif (  # 3
                    abs(cross) <= sin_tau_a * math.sqrt((ax * ax + ay * ay) * (bx * bx + by * by))
                    and _compute_mean_end_distance(ends, i, j, True) <= tau_d
                ):
                    edges[edge_count, 0], edges[edge_count, 1] = i, j
                    edge_count += 1
        if intersection_count:
            nodes[patch, 0], nodes[patch, 1] = x_sum / intersection_count, y_sum / intersection_count
    return edges[:edge_count]
