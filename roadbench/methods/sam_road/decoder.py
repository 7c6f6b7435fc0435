"""From the keypoint and road masks and an edge scorer to a graph in pixels: the paper's decoder, and ours."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage, sparse

from roadbench._utils.typing import Bools, Floats, Ints, Maps
from roadbench.graph import RoadGraph
from roadbench.graph.finishing import Finish, finish, pixel_evidence
from roadbench.graph.geometry import compact_graph
from roadbench.graph.subdivision import subdivide_edges
from roadbench.learning.edges import suppress_points
from roadbench.methods.sam_road.settings import SamRoadSettings

PairScorer = Callable[[Floats], tuple[Ints, Floats]]
"""Maps (n, 2) vertices to distinct (source, target) index pairs and their probabilities."""

# Step 1.
_MIN_VERTEX_PROBABILITY = 0.05
_SMOOTHING_SD_PX = 1.5  # Gives the saturated interior of a road a maximum at its centre.
_SMOOTHING_RADIUS_PX = 4
_NEIGHBOUR_STEPS = ((0, 1), (1, 0), (1, 1), (1, -1))
_MIN_RIDGE_DIRECTION_COUNT = 2  # Beside a ridge, a pixel can be a maximum only in the direction of the road.
_KEYPOINT_SPACING_PX = 6.0

# Steps 2 and 3.
_EDGE_SAMPLE_FRACTIONS = np.linspace(0.1, 0.9, 5)
_PROBABILITY_EPSILON = 1e-3
_WEAK_THRESHOLD_FRACTION = 0.6
_NODE_SPACING_PX = 4.0
_FINISH = Finish(slant=1.5)


def decode_paper(masks: Maps, score_pairs: PairScorer, settings: SamRoadSettings, threshold: float) -> RoadGraph:
    """Suppress the pixels above the thresholds, keypoints first, and keep each pair that passes in either direction."""
    candidates = []
    for mask, mask_threshold in zip(masks, (settings.keypoint_threshold, threshold), strict=True):
        rows, columns = np.nonzero(mask > mask_threshold)
        candidates.append(_sort_pixel_centres(rows, columns, mask[rows, columns]))
    points = np.concatenate(candidates)
    vertices = points[suppress_points(points, settings.vertex_spacing_px)]
    pairs, scores = score_pairs(vertices)
    return compact_graph(vertices, pairs[scores > settings.edge_threshold])


def create_default_decoder(
    masks: Maps, score_pairs: PairScorer, settings: SamRoadSettings
) -> Callable[[float], RoadGraph]:
    """Return the function from a road threshold to the graph. Only the last step depends on the threshold.

    1. Select vertices among the peaks of the keypoint mask, and then along the ridges of the road mask.
    2. Connect the pairs whose mean score over both directions passes, and open the triangles that result.
    3. Drop the vertices below a fraction of the threshold, and apply `finish`, as PaLiS and D-LinkNet do.
    """
    keypoints, road = masks
    vertices = _select_vertices(keypoints, road, settings)  # 1
    pairs, scores = score_pairs(vertices)  # 2
    edges, edge_indices, counts = np.unique(np.sort(pairs), axis=0, return_inverse=True, return_counts=True)
    edge_scores = np.bincount(edge_indices, scores) / counts
    is_accepted = edge_scores > settings.edge_threshold
    edges, edge_scores = edges[is_accepted], edge_scores[is_accepted]
    starts, vectors = vertices[edges[:, 0]], vertices[edges[:, 1]] - vertices[edges[:, 0]]
    support = _sample_mask(road, starts + vectors * _EDGE_SAMPLE_FRACTIONS[:, None, None]).mean(axis=0, dtype=float)
    costs = np.hypot(*vectors.T) / (edge_scores * support + _PROBABILITY_EPSILON)
    edges = edges[~_find_costliest_triangle_sides(len(vertices), edges, costs)]
    edge_probabilities = _sample_mask(road, vertices[edges]).min(axis=1)
    evidence = pixel_evidence(road, 1.0)

    def decode(threshold: float) -> RoadGraph:  # 3
        graph = compact_graph(vertices, edges[edge_probabilities >= _WEAK_THRESHOLD_FRACTION * threshold])
        graph = subdivide_edges(graph, _NODE_SPACING_PX)
        return finish(graph, evidence._replace(threshold=float(threshold)), road.shape, _FINISH)

    return decode


def _select_vertices(keypoints: Maps, road: Maps, settings: SamRoadSettings) -> Floats:
    is_road = road >= _MIN_VERTEX_PROBABILITY
    peaks = _find_maxima(keypoints, is_road & (keypoints > settings.keypoint_threshold), len(_NEIGHBOUR_STEPS))
    peaks = peaks[suppress_points(peaks, _KEYPOINT_SPACING_PX)]
    points = np.concatenate((peaks, _find_maxima(road, is_road, _MIN_RIDGE_DIRECTION_COUNT)))
    return points[suppress_points(points, settings.vertex_spacing_px, len(peaks))]


def _find_maxima(mask: Maps, is_candidate: Bools, min_direction_count: int) -> Floats:
    """Return the candidates at which the smoothed mask peaks in at least `min_direction_count` of four directions.

    They are pixel centres, highest first.
    """
    smoothed = np.zeros((mask.shape[0] + 2, mask.shape[1] + 2), np.float32)  # The border simplifies indexing.
    interior = smoothed[1:-1, 1:-1]
    ndimage.gaussian_filter(mask.astype(np.float32), _SMOOTHING_SD_PX, output=interior, radius=_SMOOTHING_RADIUS_PX)
    rows, columns = np.nonzero(is_candidate)
    values, direction_counts = interior[rows, columns], np.zeros(len(rows), np.int64)
    for dy, dx in _NEIGHBOUR_STEPS:
        ahead, behind = smoothed[rows + 1 + dy, columns + 1 + dx], smoothed[rows + 1 - dy, columns + 1 - dx]
        direction_counts += values >= np.maximum(ahead, behind)
    is_maximum = direction_counts >= min_direction_count
    return _sort_pixel_centres(rows[is_maximum], columns[is_maximum], values[is_maximum])


def _sort_pixel_centres(rows: Ints, columns: Ints, values: Maps) -> Floats:
    """Return the pixels' (x, y) centres by descending value."""
    return np.column_stack((columns, rows))[np.argsort(-values, kind="stable")].astype(np.float64) + 0.5


def _sample_mask(mask: Maps, xy: Floats) -> Maps:
    values: Maps = mask[xy[..., 1].astype(np.int64), xy[..., 0].astype(np.int64)]
    return values


def _find_costliest_triangle_sides(vertex_count: int, edges: Ints, costs: Floats) -> Bools:
    """Return the mask of the edges that are the costliest side of a triangle. Removing them disconnects nothing."""
    ranks = np.argsort(np.argsort(costs, kind="stable")) + 1
    matrix = sparse.csr_array((ranks, tuple(edges.T)), shape=(vertex_count, vertex_count))
    matrix = matrix + matrix.T
    first, second = matrix[edges[:, 0]], matrix[edges[:, 1]]
    detours = first.maximum(second).multiply(first.multiply(second) > 0).tocoo()  # By edge and shared neighbour.
    return np.isin(np.arange(len(edges)), detours.row[detours.data < ranks[detours.row]])
