"""The ground truth of all scenes as one densely sampled graph, and the queries that kernels run on it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel
from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.graph import RoadGraph
from roadbench.graph.geometry import canonicalize_graph, subdivide_edges
from roadbench.graph.spatial_index import Grid, build_point_grid, project_to_segment, query_grid
from roadbench.graph.topology import Adjacency, build_adjacency
from roadbench.learning.tracing.search import NO_INDEX

_NODE_SPACING_PX = 2.0
_GRID_CELL_PX = 8.0
_SCENE_MARGIN_PX = 100
_RADIUS_TOLERANCE_PX = 1e-6
_MAX_SEARCH_NODES = 4096


class GroundTruth(NamedTuple):
    """The scenes' road graphs, subdivided to edges of at most `_NODE_SPACING_PX` and concatenated.

    Attributes
    ----------
    scene_start
        Scene s has the nodes ``scene_start[s]:scene_start[s + 1]``.
    grid
        A spatial index of the nodes, in which scene s is translated by ``s * scene_pitch_px`` along x.
    """

    xy_px: Floats
    arcs: Adjacency
    scene_start: Ints
    grid: Grid
    scene_pitch_px: float


class SearchBuffers(NamedTuple):
    """The output of `find_shortest_paths`, reused between calls. Each reached node has one slot.

    Attributes
    ----------
    nodes, distance_px, incoming_arc
        By slot: the node, its distance from the source, and the last arc of its shortest path.
    unvisited_px
        By slot: the length of the unvisited suffix of that path. The backtrack reward fills it.
    is_open
        By slot: whether the node is still in the frontier.
    node_slot
        By node: its slot. Only the entries of reached nodes are valid.
    """

    nodes: Ints
    distance_px: Floats
    incoming_arc: Ints
    unvisited_px: Floats
    is_open: Bools
    node_slot: Ints


def build_ground_truth(graphs_px: Sequence[RoadGraph]) -> GroundTruth:
    """Subdivide, concatenate and index `graphs_px`, which has one graph per scene."""
    graphs = [subdivide_edges(canonicalize_graph(graph), _NODE_SPACING_PX) for graph in graphs_px]
    node_counts = [len(graph.nodes) for graph in graphs]
    scene_start = np.concatenate(([0], np.cumsum(node_counts)))
    xy_px = np.concatenate([graph.nodes for graph in graphs])
    edges = np.concatenate([graph.edges + start for graph, start in zip(graphs, scene_start, strict=False)])
    pitch_px = float(np.ptp(xy_px, axis=0)[0]) + _SCENE_MARGIN_PX
    translated_px = xy_px + np.outer(np.arange(len(graphs)).repeat(node_counts), (pitch_px, 0))
    grid = build_point_grid(translated_px, _GRID_CELL_PX)
    return GroundTruth(xy_px, build_adjacency(len(xy_px), edges), scene_start, grid, pitch_px)


def allocate_search_buffers(truth: GroundTruth) -> SearchBuffers:
    """Allocate the buffers for searches on `truth`."""
    return SearchBuffers(
        nodes=np.zeros(_MAX_SEARCH_NODES, np.int64),
        distance_px=np.zeros(_MAX_SEARCH_NODES),
        incoming_arc=np.zeros(_MAX_SEARCH_NODES, np.int64),
        unvisited_px=np.zeros(_MAX_SEARCH_NODES),
        is_open=np.zeros(_MAX_SEARCH_NODES, bool),
        node_slot=np.zeros(len(truth.xy_px), np.int64),
    )


@internal_kernel
def compute_arc_length(truth: GroundTruth, arc: int) -> float:
    """Return the length of `arc` in pixels."""
    xy, tail, head = truth.xy_px, truth.arcs.tail[arc], truth.arcs.head[arc]
    return math.sqrt((xy[tail, 0] - xy[head, 0]) ** 2 + (xy[tail, 1] - xy[head, 1]) ** 2)


@internal_kernel
def find_shortest_paths(truth: GroundTruth, search: SearchBuffers, source: int, max_distance_px: float) -> int:
    """Run Dijkstra's algorithm from `source` up to `max_distance_px`, and return the number of slots filled.

    The frontier has only a few nodes, so a linear scan replaces the heap.
    """
    search.nodes[0], search.distance_px[0], search.incoming_arc[0], search.is_open[0] = source, 0.0, NO_INDEX, True
    search.node_slot[source], slot_count, first_open = 0, 1, 0
    while first_open < slot_count:
        closest = first_open
        for slot in range(first_open + 1, slot_count):
            if search.is_open[slot] and search.distance_px[slot] < search.distance_px[closest]:
                closest = slot
        search.is_open[closest] = False
        for arc in range(truth.arcs.start[search.nodes[closest]], truth.arcs.start[search.nodes[closest] + 1]):
            head, distance_px = truth.arcs.head[arc], search.distance_px[closest] + compute_arc_length(truth, arc)
            slot = search.node_slot[head]
            if slot >= slot_count or search.nodes[slot] != head:  # `node_slot` is never cleared, so it may be stale.
                if distance_px > max_distance_px or slot_count == _MAX_SEARCH_NODES:
                    continue
                slot, slot_count = slot_count, slot_count + 1
                search.nodes[slot], search.node_slot[head] = head, slot
                search.is_open[slot], search.distance_px[slot] = True, np.inf
            if distance_px < search.distance_px[slot]:
                search.distance_px[slot], search.incoming_arc[slot] = distance_px, arc
        while first_open < slot_count and not search.is_open[first_open]:
            first_open += 1
    return slot_count


@internal_kernel
def find_nearest_candidate(
    truth: GroundTruth, candidates: Ints, candidate_count: int, scene: int, x: float, y: float
) -> tuple[int, float]:
    """Return the node of `scene` in ``candidates[:candidate_count]`` that is nearest to (x, y), and its distance."""
    nearest, min_squared = NO_INDEX, np.inf
    for i in range(candidate_count):
        node = candidates[i]
        squared = (truth.xy_px[node, 0] - x) ** 2 + (truth.xy_px[node, 1] - y) ** 2
        if squared < min_squared and truth.scene_start[scene] <= node < truth.scene_start[scene + 1]:
            nearest, min_squared = node, squared
    return nearest, math.sqrt(min_squared)


@internal_kernel
def find_nearest_node(truth: GroundTruth, scene: int, x: float, y: float, radius_px: float) -> tuple[int, float]:
    """Return the node of `scene` nearest to (x, y), and its distance. A node must exist within `radius_px`."""
    candidate_count = query_grid(truth.grid, x + scene * truth.scene_pitch_px, y, radius_px + _RADIUS_TOLERANCE_PX)
    return find_nearest_candidate(truth, truth.grid.candidates, candidate_count, scene, x, y)


@internal_kernel
def compute_road_distance(truth: GroundTruth, node: int, x: float, y: float) -> float:
    """Return the distance in pixels from (x, y) to the nearest edge incident to `node`."""
    distance_px, x0, y0 = np.inf, truth.xy_px[node, 0], truth.xy_px[node, 1]
    for arc in range(truth.arcs.start[node], truth.arcs.start[node + 1]):
        head = truth.arcs.head[arc]
        dx, dy = truth.xy_px[head, 0] - x0, truth.xy_px[head, 1] - y0
        distance_px = min(distance_px, project_to_segment(x - x0, y - y0, dx, dy)[0])
    return distance_px
