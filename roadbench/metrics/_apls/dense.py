"""Control points selected among nodes 2 m apart and snapped to the other graph's nodes, as in Sat2Graph's Go scorer.

Positions are (latitude, longitude) in degrees, and path costs are whole centimetres.
"""

import math
from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.graph import RoadGraph
from roadbench.graph.spatial_index import Grid, build_point_grid, query_grid
from roadbench.graph.topology import (
    Adjacency,
    Chains,
    build_adjacency,
    find_chains,
    group_equal_points,
    merge_duplicate_nodes,
)
from roadbench.metrics._apls.shortest_paths import ControlPoints, Hierarchy, build_hierarchy
from roadbench.metrics.coordinates import METRES_PER_DEGREE, ORIGIN_LAT_DEG, ORIGIN_LON_DEG, convert_to_degrees
from roadbench.metrics.parameters import DenseAplsParameters

CENTIMETRES_PER_METRE = 100.0

_STEP_M = 2.0
_MAX_UNSPLIT_EDGE_M = 3.0
_MERGE_CELLS_PER_DEGREE = 1e7
_GRID_CELL_DEG = 2e-4
_CONTROL_CELL_M = 2.0  # Each square cell of this size has at most one control point.
_SUPPRESSION_HOPS = 4
_SNAP_RADIUS_M = 10.0
_MAX_SNAP_CANDIDATES = 10
_NODE_BOX_DEG = 1e-6  # The Go scorer ranks candidates by their distance to a box of this half-width around each node.
_GO_PI = 3.1415926  # The Go scorer's value, which decides whether points exactly on the margin are included.


class DenseGraph(NamedTuple):
    """A graph prepared as the source or target of APLS. `node_points` locates every node on a chain."""

    lat_lon: Floats
    adjacency: Adjacency
    chains: Chains
    hierarchy: Hierarchy
    node_points: ControlPoints
    grid: Grid


def build_dense_graph(graph: RoadGraph) -> DenseGraph:
    """Subdivide the edges into steps of about `_STEP_M`, and index the result."""
    xy, edges = merge_duplicate_nodes(graph.nodes, graph.edges)
    points, steps = _subdivide_edges(convert_to_degrees(xy), build_adjacency(len(xy), edges))
    lat_lon, edges = merge_duplicate_nodes(points, steps, np.rint(points * _MERGE_CELLS_PER_DEGREE))
    adjacency = build_adjacency(len(lat_lon), edges)
    chains = find_chains(adjacency)
    node_chain, node_forward, node_backward, chain_forward, chain_backward = _compute_costs_cm(lat_lon, chains)
    return DenseGraph(
        lat_lon,
        adjacency,
        chains,
        build_hierarchy(chains, chain_forward, chain_backward),
        ControlPoints(node_chain, node_forward, node_backward),
        build_point_grid(lat_lon, _GRID_CELL_DEG),
    )


def select_control_nodes(source: DenseGraph, target: DenseGraph, parameters: DenseAplsParameters) -> Ints:
    """Return the nodes of `source` that are control points, in ascending order."""
    lat, lon = source.lat_lon.T
    size_deg, margin_deg = parameters.tile_size / METRES_PER_DEGREE, parameters.margin / METRES_PER_DEGREE
    cos_lat = math.cos(ORIGIN_LAT_DEG / 180.0 * _GO_PI)
    south, north = ORIGIN_LAT_DEG - size_deg + margin_deg, ORIGIN_LAT_DEG - margin_deg
    west, east = ORIGIN_LON_DEG + margin_deg / cos_lat, ORIGIN_LON_DEG + size_deg / cos_lat - margin_deg / cos_lat
    is_inside = (lat > south) & (lat < north) & (lon > west) & (lon < east)
    nodes = _list_candidates(source.adjacency, source.chains, parameters.long_chain_nodes, parameters.spacing_nodes)
    nodes = nodes[is_inside[nodes]]
    cells, _ = group_equal_points(np.trunc(source.lat_lon[nodes] * METRES_PER_DEGREE / _CONTROL_CELL_M))
    control_nodes: Ints = np.sort(nodes[_filter_candidates(nodes, cells, source.adjacency, target.adjacency)])
    return control_nodes


def snap_to_nodes(lat_lon: Floats, order: Ints, target: DenseGraph, parameters: DenseAplsParameters) -> Ints:
    """Match points greedily in `order` to nodes of `target`. Return each point's node, or -1."""
    return _match_nodes(lat_lon, order, target.lat_lon, target.adjacency, target.grid, parameters.claim_hops)


@internal_kernel
def _compute_distance_m(dlat: float, dlon: float, cos_lat: float) -> float:
    north_m, east_m = dlat * METRES_PER_DEGREE, dlon * METRES_PER_DEGREE * cos_lat
    return math.sqrt(north_m * north_m + east_m * east_m)


@internal_kernel
def _cos_deg(angle_deg: float) -> float:
    return math.cos(angle_deg / 360.0 * 2.0 * math.pi)


@kernel
def _subdivide_edges(lat_lon: Floats, adjacency: Adjacency) -> tuple[Floats, Ints]:
    """Return the points and edges of the subdivided graph. Each original edge has separate copies of its end nodes."""
    arc_count = len(adjacency.head)
    step_counts = np.zeros(arc_count, np.int64)
    total_step_count = 0
    for arc in range(arc_count):
        u, v = adjacency.tail[arc], adjacency.head[arc]
        if u < v:
            dlat, dlon = lat_lon[u, 0] - lat_lon[v, 0], lat_lon[u, 1] - lat_lon[v, 1]
            length_m = _compute_distance_m(dlat, dlon, _cos_deg(lat_lon[u, 0]))
            step_counts[arc] = int(length_m / _STEP_M) + 1 if length_m > _MAX_UNSPLIT_EDGE_M else 1
            total_step_count += step_counts[arc]
    points = np.empty((total_step_count + arc_count // 2, 2), np.float64)
    edges = np.empty((total_step_count, 2), np.int64)
    point_count = edge_count = 0
    for arc in range(arc_count):
        if step_counts[arc]:
            u, v = adjacency.tail[arc], adjacency.head[arc]
            for step in range(step_counts[arc] + 1):
                t = step / step_counts[arc]
                points[point_count, 0] = lat_lon[u, 0] * (1 - t) + lat_lon[v, 0] * t
                points[point_count, 1] = lat_lon[u, 1] * (1 - t) + lat_lon[v, 1] * t
                if step:
                    edges[edge_count, 0], edges[edge_count, 1] = point_count - 1, point_count
                    edge_count += 1
                point_count += 1
    return points, edges


@kernel
def _compute_costs_cm(lat_lon: Floats, chains: Chains) -> tuple[Ints, Floats, Floats, Floats, Floats]:
    """Return the `ControlPoints` fields of each node, then the forward and backward costs of each chain.

    The two directions differ because a step is measured at the latitude of the node that it leaves.
    """
    node_count, chain_count = len(lat_lon), len(chains.start) - 1
    node_chain = np.empty(node_count, np.int64)
    for node in range(node_count):
        node_chain[node] = -1
    node_forward, node_backward = np.zeros(node_count, np.float64), np.zeros(node_count, np.float64)
    chain_forward, chain_backward = np.zeros(chain_count, np.float64), np.zeros(chain_count, np.float64)
    for chain in range(chain_count):
        u = chains.nodes[chains.start[chain]]
        node_chain[u], node_forward[u], node_backward[u] = chain, 0.0, 0.0
        cos_u = _cos_deg(lat_lon[u, 0])
        for entry in range(chains.start[chain] + 1, chains.start[chain + 1]):
            v = chains.nodes[entry]
            dlat, dlon, cos_v = lat_lon[u, 0] - lat_lon[v, 0], lat_lon[u, 1] - lat_lon[v, 1], _cos_deg(lat_lon[v, 0])
            chain_forward[chain] += np.floor(CENTIMETRES_PER_METRE * _compute_distance_m(dlat, dlon, cos_u))
            chain_backward[chain] += np.floor(CENTIMETRES_PER_METRE * _compute_distance_m(dlat, dlon, cos_v))
            node_chain[v], node_forward[v], node_backward[v] = chain, chain_forward[chain], chain_backward[chain]
            u, cos_u = v, cos_v
    return node_chain, node_forward, node_backward, chain_forward, chain_backward


@kernel
def _list_candidates(adjacency: Adjacency, chains: Chains, long_chain_nodes: int, spacing_nodes: int) -> Ints:
    """List each junction and dead end, preceded by evenly spaced nodes of the long chains that start at it."""
    candidates = np.empty(2 * len(chains.nodes) + 1, np.int64)
    candidate_count = chain = 0
    for node in range(len(adjacency.start) - 1):
        degree = adjacency.start[node + 1] - adjacency.start[node]
        if degree == 2 or degree == 0:
            continue
        while chain < len(chains.start) - 1 and chains.nodes[chains.start[chain]] == node:
            node_count = chains.start[chain + 1] - chains.start[chain]
            interval_count = node_count // spacing_nodes + 1 if node_count > long_chain_nodes else 1
            for i in range(1, interval_count):
                candidates[candidate_count] = chains.nodes[chains.start[chain] + node_count * i // interval_count]
                candidate_count += 1
            chain += 1
        candidates[candidate_count] = node
        candidate_count += 1
    return candidates[:candidate_count]


@internal_kernel
def _mark_neighbourhood(adjacency: Adjacency, origin: int, hops: int, marks: Ints, queue: Ints) -> None:
    """Set `marks` to ``origin + 1`` on all nodes within `hops` of `origin`, by breadth-first search."""
    marks[origin], queue[0] = origin + 1, origin
    level_begin, queue_size = 0, 1
    for _ in range(hops):
        level_end = queue_size
        for entry in range(level_begin, level_end):
            for arc in range(adjacency.start[queue[entry]], adjacency.start[queue[entry] + 1]):
                if marks[adjacency.head[arc]] != origin + 1:
                    marks[adjacency.head[arc]], queue[queue_size] = origin + 1, adjacency.head[arc]
                    queue_size += 1
        level_begin = level_end


@kernel
def _filter_candidates(candidates: Ints, cells: Ints, source: Adjacency, target: Adjacency) -> Bools:
    """Accept candidates in order, at most one per cell. Each suppresses nearby nodes other than dead ends."""
    suppressed_by = np.zeros(max(len(source.start), len(target.start)), np.int64)
    queue, is_cell_occupied = np.empty(len(target.start), np.int64), np.zeros(len(candidates), np.int64)
    is_accepted = np.empty(len(candidates), np.bool_)
    for i in range(len(candidates)):
        node = candidates[i]
        is_dead_end = source.start[node + 1] - source.start[node] == 1
        is_accepted[i] = (is_dead_end or suppressed_by[node] == 0) and is_cell_occupied[cells[i]] == 0
        if is_accepted[i]:
            is_cell_occupied[cells[i]] = 1
            # A bug of the Go scorer, kept for parity: it searches the target graph from a source node's index.
            if node < len(target.start) - 1:
                _mark_neighbourhood(target, node, _SUPPRESSION_HOPS, suppressed_by, queue)
    return is_accepted


@kernel
def _match_nodes(points: Floats, order: Ints, nodes: Floats, adjacency: Adjacency, grid: Grid, claim_hops: int) -> Ints:
    """Implement `snap_to_nodes`. A match excludes the nodes within `claim_hops` from later matches."""
    matches = np.empty(len(points), np.int64)
    claimed_by, queue = np.zeros(len(nodes), np.int64), np.empty(len(nodes), np.int64)
    sort_keys = np.empty(len(nodes), np.float64)
    for point in order:
        lat, lon = points[point, 0], points[point, 1]
        # Candidates are ranked in unscaled degrees, so the query includes nodes beyond the snap radius in metres.
        query_radius_deg = _SNAP_RADIUS_M / METRES_PER_DEGREE / abs(_cos_deg(lat)) + 3 * _NODE_BOX_DEG
        candidate_count = query_grid(grid, lat, lon, query_radius_deg)
        best_node, best_key = -1, np.inf
        for i in range(candidate_count):
            node = grid.candidates[i]
            dlat, dlon = nodes[node, 0] - lat, nodes[node, 1] - lon
            box_dlat, box_dlon = max(abs(dlat) - _NODE_BOX_DEG, 0.0), max(abs(dlon) - _NODE_BOX_DEG, 0.0)
            sort_keys[i] = box_dlat * box_dlat + box_dlon * box_dlon
            if (
                (sort_keys[i] < best_key or (sort_keys[i] == best_key and node < best_node))
                and claimed_by[node] == 0
                and adjacency.start[node + 1] > adjacency.start[node]
                and _compute_distance_m(dlat, dlon, _cos_deg(nodes[node, 0])) < _SNAP_RADIUS_M
            ):
                best_node, best_key = node, sort_keys[i]
        best_rank = 0
        for i in range(candidate_count):
            best_rank += sort_keys[i] < best_key or (sort_keys[i] == best_key and grid.candidates[i] < best_node)
        matches[point] = best_node if best_rank < _MAX_SNAP_CANDIDATES else -1
        if matches[point] >= 0:
            _mark_neighbourhood(adjacency, best_node, claim_hops, claimed_by, queue)
    return matches
