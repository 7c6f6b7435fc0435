"""The decoder of the dense encoding. Its constants were chosen on validation and train tiles."""

import numpy as np
from scipy import ndimage

from roadbench._utils.typing import Floats, Ints, Maps
from roadbench.graph import RoadGraph
from roadbench.graph.finishing import Evidence, Finish, finish
from roadbench.graph.geometry import compact_graph, subdivide_edges
from roadbench.learning.edges.pairs import suppress_points
from roadbench.methods.sat2graph.encoding import DENSE_STRIDE, OFFSETS, ROAD, VERTEX, Slots, read_slots
from roadbench.methods.sat2graph.matching import compute_cosines, find_pairs, select_min_cost

# Step 1.
_CANDIDATE_THRESHOLD_FRACTION = 0.5
_MIN_KEYPOINT_PROBABILITY = 0.3
_MAX_OFFSET_PX = 3.5
_SUPPRESSION_RADIUS_PX = 6.0

# Step 2.
_MIN_SLOT_PROBABILITY = 0.1
_MAX_EDGE_PX = 18.0
_MAX_OVERSHOOT_PX = 8.0  # Beyond the slot's tip.
_MAX_LATERAL_PX = 5.0
_MIN_COSINE = 0.75
_LATERAL_WEIGHT = 2.0
_NO_REVERSE_SLOT_COST_PX = 10.0
_MIN_EDGE_SCORE = 0.5

# Step 3.
_MIN_JUNCTION_PROBABILITY = 0.02
_JUNCTION_WINDOW_CELLS = 3
_NODE_SPACING_PX = 4.0
_FINISH = Finish(slant=1.5)


def decode_dense(maps: Maps, shape: tuple[int, int], threshold: float) -> RoadGraph:
    """Reconstruct a graph in pixels from the maps of an image of (height, width) `shape`.

    1. Select vertices by non-maximum suppression: first keypoints, then other points by their probability of road.
    2. Match each slot with the next vertex in its direction, preferring one that has a slot back. Keep an edge if the
       probabilities of the slots that select it add up to `_MIN_EDGE_SCORE`.
    3. Apply `finish`. Edges that cross away from any keypoint are an overpass.
    """
    road, keypoints = maps[ROAD].astype(np.float32), maps[VERTEX].astype(np.float32)
    keypoint_maxima = ndimage.maximum_filter(keypoints, _JUNCTION_WINDOW_CELLS)
    rows, columns = (road >= _CANDIDATE_THRESHOLD_FRACTION * threshold).nonzero()  # 1
    offsets_px = maps[OFFSETS, rows, columns].T.astype(float) * DENSE_STRIDE
    points = (np.column_stack((columns, rows)) + 0.5) * DENSE_STRIDE + offsets_px
    keypoint_scores = keypoints[rows, columns]
    is_keypoint = keypoint_scores >= np.maximum(keypoint_maxima[rows, columns], _MIN_KEYPOINT_PROBABILITY)
    offset_lengths_px = np.hypot(*offsets_px.T)
    order = np.lexsort((offset_lengths_px, -np.where(is_keypoint, 1 + keypoint_scores, road[rows, columns])))
    order = order[(is_keypoint | (offset_lengths_px <= _MAX_OFFSET_PX))[order]]
    selected = order[suppress_points(points[order], _SUPPRESSION_RADIUS_PX)]
    vertices = points[selected]
    graph = compact_graph(vertices, _match_slots(vertices, read_slots(maps, rows[selected], columns[selected])))  # 2
    evidence = Evidence(road, keypoint_maxima < _MIN_JUNCTION_PROBABILITY, float(DENSE_STRIDE), float(threshold))  # 3
    return finish(subdivide_edges(graph, _NODE_SPACING_PX), evidence, shape, _FINISH)


def _match_slots(vertices: Floats, slots: Slots) -> Ints:
    """Return the edges between `vertices` that their `slots` support."""
    is_active = slots.probabilities >= _MIN_SLOT_PROBABILITY
    slot_sources = is_active.nonzero()[0]
    slot_indices, targets, distances = find_pairs(vertices[slot_sources], vertices, _MAX_EDGE_PX)
    steps = vertices[targets] - vertices[slot_sources[slot_indices]]
    cosines = compute_cosines(slots.vectors_px[is_active][slot_indices], steps)
    lateral_px = distances * np.sqrt(np.maximum(1 - cosines**2, 0))
    is_eligible = (cosines >= _MIN_COSINE) & (lateral_px <= _MAX_LATERAL_PX)
    is_eligible &= distances <= slots.lengths_px[is_active][slot_indices] + _MAX_OVERSHOOT_PX
    slot_indices, targets, steps = slot_indices[is_eligible], targets[is_eligible], steps[is_eligible]
    is_reverse = compute_cosines(slots.vectors_px[targets], -steps[:, None]) >= _MIN_COSINE
    reverse_probabilities = np.minimum(slots.probabilities[targets].sum(axis=1, where=is_reverse), 1)
    costs = (distances + _LATERAL_WEIGHT * lateral_px)[is_eligible]
    matches = select_min_cost(slot_indices, costs + _NO_REVERSE_SLOT_COST_PX * (1 - reverse_probabilities))
    edges = np.sort(np.column_stack((slot_sources[slot_indices], targets))[matches], axis=1)
    _, first_indices, edge_indices = np.unique(edges @ (len(vertices), 1), return_index=True, return_inverse=True)
    scores = np.bincount(edge_indices, slots.probabilities[is_active][slot_indices[matches]])
    supported_edges: Ints = edges[first_indices[scores >= _MIN_EDGE_SCORE]]
    return supported_edges
