"""The labels of a search in progress: its vertices are matched to the ground truth, and point at unexplored road."""

import math
from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Bools, Floats, Floats32, Ints
from roadbench.graph import RoadGraph
from roadbench.graph.clipping import clip_graph, is_within_box
from roadbench.graph.spatial_index import query_grid
from roadbench.learning.data import road_mask
from roadbench.learning.tracing.ground_truth import (
    GroundTruth,
    SearchBuffers,
    allocate_search_buffers,
    build_ground_truth,
    find_shortest_paths,
)
from roadbench.learning.tracing.search import NO_INDEX, STEP_COUNT, Search
from roadbench.methods.roadtracer.search import BUCKET_COUNT, BUCKET_RAD, STOP, GraphSearch, TracedGraph
from roadbench.methods.roadtracer.settings import RoadTracerSettings

_MATCHED_VERTEX_COUNT = 6
_BEAM_WIDTH = 8
_LABEL_DECAY_PER_BUCKET = 0.75
_EDGE_CLEARANCE_BUCKETS = 2
_BORDER_MARGIN_PX = 2.0
_TARGET_MARGIN_PX = 4.0  # More than the spacing of the ground truth's nodes.

# A length in steps is a multiple of `step_px`.
_MAX_MATCH_DISTANCE_STEPS = 1.0
_HEADING_COST_STEPS_PER_RAD = 0.6
_MIN_ADVANCE_STEPS, _MAX_ADVANCE_STEPS = 0.5, 2.0
_JUNCTION_BEHIND_STEPS = 0.5
_MIN_DEAD_END_STEPS = 0.5


class _Matching(NamedTuple):
    """The correspondence between a search and its ground truth.

    Attributes
    ----------
    is_border, is_explored
        By ground-truth node: whether it is on the image's border, and whether an edge of the search has covered it.
    matched_node
        By vertex: its ground-truth node, or `NO_INDEX`.
    path, beam_nodes, beam_costs
        The work buffers of `_match_vertex`.
    origin_px, junction_reach_px
        The work buffers of `_label_vertex`, by slot of the shortest-path search.
    """

    junction_ahead_px: float
    is_border: Bools
    is_explored: Bools
    matched_node: Ints
    path: Ints
    beam_nodes: Ints
    beam_costs: Floats
    origin_px: Floats
    junction_reach_px: Floats


class Oracle:
    """Labels the current vertices of `graph_search` from `truth`, whichever policy drives the search."""

    def __init__(self, graph_search: GraphSearch, truth: GroundTruth) -> None:
        self.graph_search, self.truth, self.buffers = graph_search, truth, allocate_search_buffers(truth)
        settings, (height, width) = graph_search.settings, graph_search.layers.shape[:2]
        self.matching = _Matching(
            junction_ahead_px=float(settings.junction_steps * settings.step_px),
            is_border=~is_within_box(truth.xy_px, (0, 0, width, height), _BORDER_MARGIN_PX),
            is_explored=np.zeros(len(truth.xy_px), bool),
            matched_node=np.zeros(len(graph_search.search.steps), np.int64),
            path=np.zeros(_MATCHED_VERTEX_COUNT, np.int64),
            beam_nodes=np.zeros((2, _BEAM_WIDTH), np.int64),
            beam_costs=np.zeros((2, _BEAM_WIDTH)),
            origin_px=np.zeros(len(self.buffers.nodes)),
            junction_reach_px=np.zeros(len(self.buffers.nodes)),
        )
        self._matched_row_count = 0

    def compute_labels(self, agents: Ints) -> Floats32:
        """Return the (agent_count, `BUCKET_COUNT`) angle labels. A row of zeros is the label `STOP`."""
        search, labels = self.graph_search.search, np.zeros((len(agents), BUCKET_COUNT), np.float32)
        first_row, self._matched_row_count = self._matched_row_count, int(search.counters[STEP_COUNT])
        vertices = search.current_row[agents]
        _label_vertices(
            search, self.graph_search.graph, self.truth, self.buffers, self.matching, first_row, vertices, labels
        )
        return labels

    def select_actions(self, agents: Ints) -> Ints:
        """Return the actions that the labels prescribe."""
        labels = self.compute_labels(agents)
        return np.where(labels.any(axis=1), labels.argmax(axis=1), STOP)


def trace_with_oracle(graph_px: RoadGraph, shape: tuple[int, int], settings: RoadTracerSettings) -> RoadGraph:
    """Search an image of `shape` with the labels of `graph_px` as the policy, from the peaks of its road mask."""
    if not graph_px.length_m:
        return RoadGraph()
    road = (255 * road_mask(graph_px, shape, settings.road_width_px)).astype(np.uint8)
    graph_search = GraphSearch.from_probabilities(road[..., None], road, settings)
    oracle = Oracle(graph_search, build_ground_truth([graph_px]))
    return clip_graph(graph_search.run(oracle.select_actions), (0, 0, shape[1], shape[0]))


@kernel
def _label_vertices(
    search: Search,
    graph: TracedGraph,
    truth: GroundTruth,
    buffers: SearchBuffers,
    matching: _Matching,
    first_row: int,
    vertices: Ints,
    labels: Floats32,
) -> None:
    """Match the rows from `first_row` on, and fill the zero-filled `labels` of `vertices`."""
    for row in range(first_row, search.counters[STEP_COUNT]):
        step = search.steps[row]
        if step.node == row:
            matching.matched_node[row] = _match_vertex(search, truth, buffers, matching, row)
        if step.parent_row != NO_INDEX:
            length_px = math.hypot(step.x - step.from_x, step.y - step.from_y)
            source, target = matching.matched_node[step.parent_row], matching.matched_node[step.node]
            _mark_explored(truth, buffers, matching, source, target, length_px + _MAX_ADVANCE_STEPS * search.step_px)
    for i in range(len(vertices)):
        if matching.matched_node[vertices[i]] != NO_INDEX:
            _label_vertex(search, graph, truth, buffers, matching, vertices[i], labels[i])


@internal_kernel
def _match_vertex(search: Search, truth: GroundTruth, buffers: SearchBuffers, matching: _Matching, vertex: int) -> int:
    """Return the last node of the Viterbi match of the path that ends at `vertex`, or `NO_INDEX`.

    The emission is Gaussian, so the best match minimizes the sum of squared errors. After a vertex without a match,
    matching restarts at the next one.
    """
    path_length, best_node, max_distance_px = 0, NO_INDEX, _MAX_MATCH_DISTANCE_STEPS * search.step_px
    while vertex != NO_INDEX and path_length < _MATCHED_VERTEX_COUNT:
        matching.path[path_length], vertex, path_length = vertex, search.steps[vertex].parent_row, path_length + 1
    for i in range(path_length - 1, -1, -1):
        step, nodes, costs = search.steps[matching.path[i]], matching.beam_nodes[i % 2], matching.beam_costs[i % 2]
        heading_rad = math.atan2(step.y - step.from_y, step.x - step.from_x)
        for k in range(_BEAM_WIDTH):
            nodes[k], costs[k] = NO_INDEX, np.inf
        if best_node == NO_INDEX:
            for candidate in range(query_grid(truth.grid, step.x, step.y, max_distance_px)):
                node = truth.grid.candidates[candidate]
                distance_px = math.hypot(truth.xy_px[node, 0] - step.x, truth.xy_px[node, 1] - step.y)
                if distance_px <= max_distance_px:
                    _update_beam(nodes, costs, node, distance_px * distance_px)
        for k in range(0 if best_node == NO_INDEX else _BEAM_WIDTH):
            source, source_cost = matching.beam_nodes[1 - i % 2, k], matching.beam_costs[1 - i % 2, k]
            if source == NO_INDEX:
                continue
            for slot in range(find_shortest_paths(truth, buffers, source, _MAX_ADVANCE_STEPS * search.step_px)):
                node = buffers.nodes[slot]
                distance_px = math.hypot(truth.xy_px[node, 0] - step.x, truth.xy_px[node, 1] - step.y)
                if distance_px <= max_distance_px and buffers.distance_px[slot] >= _MIN_ADVANCE_STEPS * search.step_px:
                    turn_rad = abs(_wrap_angle(_compute_arc_angle(truth, buffers.incoming_arc[slot]) - heading_rad))
                    error_px = distance_px + _HEADING_COST_STEPS_PER_RAD * search.step_px * turn_rad
                    _update_beam(nodes, costs, node, source_cost + error_px * error_px)
        best_index = 0
        for k in range(_BEAM_WIDTH):
            best_index = k if costs[k] < costs[best_index] else best_index
        best_node = nodes[best_index]
    return best_node


@internal_kernel
def _update_beam(nodes: Ints, costs: Floats, node: int, cost: float) -> None:
    """Replace the entry of `node`, or else the entry of highest cost, if `cost` is lower."""
    index = 0
    for k in range(len(nodes)):
        if nodes[k] == node:
            index = k
            break
        index = k if costs[k] > costs[index] else index
    if cost < costs[index]:
        nodes[index], costs[index] = node, cost


@internal_kernel
def _mark_explored(
    truth: GroundTruth, buffers: SearchBuffers, matching: _Matching, source: int, target: int, max_distance_px: float
) -> None:
    """Mark the shortest path between two ground-truth nodes, if it is at most `max_distance_px` long."""
    if source == NO_INDEX or target == NO_INDEX:
        return
    slot_count = find_shortest_paths(truth, buffers, source, max_distance_px)
    if buffers.node_slot[target] < slot_count and buffers.nodes[buffers.node_slot[target]] == target:
        matching.is_explored[target] = True
        while target != source:
            target = truth.arcs.tail[buffers.incoming_arc[buffers.node_slot[target]]]
            matching.is_explored[target] = True


@internal_kernel
def _label_vertex(
    search: Search,
    graph: TracedGraph,
    truth: GroundTruth,
    buffers: SearchBuffers,
    matching: _Matching,
    vertex: int,
    label: Floats32,
) -> None:
    """Follow every road from the match of `vertex` to a target, and add the unexplored targets to `label`.

    1. A junction within reach restarts the distance, and one beyond it is a target.
    2. The node at one step's distance is a target.
    3. An earlier dead end is a target if it is over half a step away, or if the road leaves the image there.
    """
    step, origin_px, reach_px = search.steps[vertex], matching.origin_px, matching.junction_reach_px
    heading_rad = math.atan2(step.y - step.from_y, step.x - step.from_x)
    max_distance_px = matching.junction_ahead_px + search.step_px + _TARGET_MARGIN_PX
    slot_count = find_shortest_paths(truth, buffers, matching.matched_node[vertex], max_distance_px)
    for slot in range(slot_count):
        origin_px[slot] = -1.0 if slot else 0.0  # Negative where the road is not followed further.
    for slot in range(1, slot_count):
        node, arc, distance_px = buffers.nodes[slot], buffers.incoming_arc[slot], buffers.distance_px[slot]
        parent_slot, road_rad = buffers.node_slot[truth.arcs.tail[arc]], _compute_arc_angle(truth, arc)
        if origin_px[parent_slot] < 0:
            continue
        if parent_slot:
            reach_px[slot] = reach_px[parent_slot]
        elif step.parent_row != NO_INDEX and math.cos(road_rad - heading_rad) < 0:
            reach_px[slot] = _JUNCTION_BEHIND_STEPS * search.step_px
        else:
            reach_px[slot] = matching.junction_ahead_px
        degree, advance_px = truth.arcs.start[node + 1] - truth.arcs.start[node], distance_px - origin_px[parent_slot]
        if degree > 2 and distance_px <= reach_px[slot]:  # 1
            origin_px[slot] = distance_px
        elif degree == 2 and advance_px < search.step_px:  # 2
            origin_px[slot] = origin_px[parent_slot]
        elif not matching.is_explored[node] and (
            degree > 1 or matching.is_border[node] or advance_px >= _MIN_DEAD_END_STEPS * search.step_px  # 3
        ):
            target_rad = math.atan2(truth.xy_px[node, 1] - step.y, truth.xy_px[node, 0] - step.x)
            _add_target(search, graph, vertex, target_rad + _wrap_angle(road_rad - target_rad) / 2, label)


@internal_kernel
def _add_target(search: Search, graph: TracedGraph, vertex: int, angle_rad: float, label: Floats32) -> None:
    """Raise `label` around the bucket of `angle_rad`, unless `vertex` already has an edge in that direction."""
    source = search.steps[vertex]
    for k in range(graph.degree[vertex]):
        neighbour = search.steps[graph.neighbours[vertex, k]]
        edge_rad = math.atan2(neighbour.y - source.y, neighbour.x - source.x)
        if abs(_wrap_angle(edge_rad - angle_rad)) < (_EDGE_CLEARANCE_BUCKETS + 0.5) * BUCKET_RAD:
            return
    target_bucket = math.floor((angle_rad + math.pi) / BUCKET_RAD + 0.5)
    for offset in range(-BUCKET_COUNT // 2, BUCKET_COUNT // 2):
        bucket = (target_bucket + offset) % BUCKET_COUNT
        label[bucket] = max(label[bucket], _LABEL_DECAY_PER_BUCKET ** abs(offset))


@internal_kernel
def _compute_arc_angle(truth: GroundTruth, arc: int) -> float:
    xy, tail, head = truth.xy_px, truth.arcs.tail[arc], truth.arcs.head[arc]
    return math.atan2(xy[head, 1] - xy[tail, 1], xy[head, 0] - xy[tail, 0])


@internal_kernel
def _wrap_angle(angle_rad: float) -> float:
    return (angle_rad + math.pi) % (2 * math.pi) - math.pi
