"""Connecting a traced graph in pixels: across gaps, at crossings, and to the image border."""

import math
from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Bools, Floats, Floats32, Ints
from roadbench.graph.base import BaseGraph
from roadbench.graph.spatial_index import Grid, build_segment_grid, project_to_segment, query_grid
from roadbench.graph.topology import build_adjacency, compact_arrays, find_chains, label_components

_GRID_CELL_PX = 24.0
_HEADING_WINDOW_PX = 12.0
_MIN_COSINE = 0.45  # Between a bridge and the heading of its dead end.
_SNAP_DISTANCE_PX = 3.0  # For shorter bridges, _MIN_SNAP_COSINE applies instead.
_MIN_SNAP_COSINE = -0.2
_LENGTH_COST_PER_PX = 0.3
_TURN_COST_PER_PX = 3.0
_PAIR_COST_FACTOR = 0.6  # For a bridge between two dead ends that face each other.
_SAMPLE_SPACING_PX = 2
_PROBABILITY_EPSILON = 1e-4
_EPSILON_PX = 1e-9
_BORDER_TOLERANCE_PX = 1e-6


class Evidence(NamedTuple):
    """A network's output on a grid of square cells.

    Parameters
    ----------
    road
        (rows, columns) float32 road probabilities.
    overpass
        A mask of the same shape, true where crossing roads do not connect.
    cell
        The side of one cell, in pixels.
    threshold
        The decision threshold for `road`.
    """

    road: Floats32
    overpass: Bools
    cell: float
    threshold: float

    def cells(self, xy: Floats) -> tuple[Ints, Ints]:
        """Return the row and column indices of the (n, 2) pixel positions `xy`, clamped to the grid."""
        columns, rows = (xy // self.cell).astype(np.int64).clip(0, np.array(self.road.shape[::-1]) - 1).T
        return rows, columns


def find_dead_ends(graph: BaseGraph) -> tuple[Ints, Floats]:
    """Return the degree-1 nodes and their outward unit headings, measured over `_HEADING_WINDOW_PX` of road."""
    arcs = build_adjacency(len(graph.nodes), graph.edges)
    chains = find_chains(arcs)
    if graph.is_empty:
        return chains.nodes, np.empty((0, 2))
    offsets = chains.compute_offsets(graph.nodes)
    lengths = offsets[chains.start[1:] - 1]
    origins = (lengths + 1).cumsum() - lengths - 1  # Concatenate the chains on one axis, for one `np.interp` call.
    windows = np.minimum(_HEADING_WINDOW_PX, lengths)
    ends = np.concatenate((chains.first, chains.last))
    anchor_offsets = np.concatenate((origins + windows, origins + lengths - windows))
    is_dead_end = arcs.degree[ends] == 1
    ends, anchor_offsets, offsets = (
        ends[is_dead_end],
        anchor_offsets[is_dead_end],
        offsets + origins[chains.chain_indices],
    )
    anchors = np.column_stack([np.interp(anchor_offsets, offsets, axis) for axis in graph.nodes[chains.nodes].T])
    directions = graph.nodes[ends] - anchors
    return ends, directions / np.maximum(np.hypot(*directions.T), _EPSILON_PX)[:, None]


def bridge_gaps[G: BaseGraph](
    graph: G, ends: Ints, headings: Floats, evidence: Evidence, max_length_px: float, max_cost: float
) -> G:
    """Connect each of `ends` to a facing dead end or to the road along its heading, whichever costs less.

    A bridge costs its length, weighted by the probability deficit along it and by its deviation from `headings`.
    Bridges within `max_length_px` and `max_cost` are added in order of cost.
    """
    if not len(ends):
        return graph
    xy, node_headings = graph.nodes.copy(), np.zeros(graph.nodes.shape)
    node_headings[ends] = headings
    grid = build_segment_grid(xy[graph.edges[:, 0]], xy[graph.edges[:, 1]], _GRID_CELL_PX)
    edge_indices, fractions, costs = _find_best_bridges(
        xy, graph.edges, ends, node_headings, grid, evidence, float(max_length_px)
    )
    target_nodes = np.where(fractions % 1 == 0, graph.edges[edge_indices, fractions.astype(int)], -1)
    selected, connected_nodes = [], set()
    for k in np.argsort(costs, kind="stable")[: np.count_nonzero(costs <= max_cost)].tolist():
        if ends[k] not in connected_nodes:
            selected.append(k)
            connected_nodes.add(target_nodes[k])
    nodes, edges, split_nodes = _split_edges(graph, edge_indices[selected], fractions[selected])
    return type(graph)(*compact_arrays(nodes, np.concatenate((edges, np.column_stack((ends[selected], split_nodes))))))


def join_crossings[G: BaseGraph](graph: G, evidence: Evidence) -> G:
    """Add a junction wherever edges cross, except where ``evidence.overpass`` is true."""
    segments = graph.segments
    grid = build_segment_grid(segments[:, 0], segments[:, 1], _GRID_CELL_PX)
    edge_pairs, fractions = _find_crossings(graph.nodes, graph.edges, grid)
    a, b = segments[edge_pairs[:, 0], 0], segments[edge_pairs[:, 0], 1]
    is_junction = ~evidence.overpass[evidence.cells(a + (b - a) * fractions[:, :1])]
    nodes, edges, split_nodes = _split_edges(graph, edge_pairs[is_junction].ravel(), fractions[is_junction].ravel())
    return type(graph)(*compact_arrays(nodes, label_components(len(nodes), split_nodes.reshape(-1, 2))[edges]))


def extend_to_border[G: BaseGraph](graph: G, shape: tuple[float, float], max_distance_px: float) -> G:
    """Move each dead end along its heading to the image border, if that is within `max_distance_px`."""
    ends, headings = find_dead_ends(graph)
    with np.errstate(divide="ignore", invalid="ignore"):
        axis_distances = (np.where(headings >= 0, shape[::-1], 0) - graph.nodes[ends]) / headings
    distances = np.fmin(*np.where(headings == 0, np.inf, axis_distances).T).clip(min=0)
    is_extended = distances <= max_distance_px
    nodes = graph.nodes.copy()
    nodes[ends[is_extended]] += headings[is_extended] * distances[is_extended, None]
    return type(graph)(nodes, graph.edges)


def shorten_slanted_exits[G: BaseGraph](graph: G, shape: tuple[float, float], offset_px: float) -> G:
    """Shift each dead end on the image border back along it, as if its road were `offset_px` further out.

    Near a slanted exit only the road's inner side is visible, so the trace overshoots along the border.
    No end moves by more than ``2 * offset_px``, or past its neighbour.
    """
    ends, neighbours = np.concatenate((graph.edges, graph.edges[:, ::-1])).T
    is_on_border = np.minimum(graph.nodes[ends], shape[::-1] - graph.nodes[ends]) < _BORDER_TOLERANCE_PX
    is_exit = (np.bincount(ends)[ends] == 1) & (is_on_border.sum(axis=1) == 1)
    ends, neighbours, normal_axes = ends[is_exit], neighbours[is_exit], is_on_border[is_exit].argmax(axis=1)
    nodes = graph.nodes.copy()
    run, rise = (nodes[ends, axes] - nodes[neighbours, axes] for axes in (1 - normal_axes, normal_axes))
    shifts = run * offset_px / np.maximum(abs(rise), offset_px)
    nodes[ends, 1 - normal_axes] -= shifts.clip(-2 * offset_px, 2 * offset_px)
    return type(graph)(nodes, graph.edges)


def _split_edges(graph: BaseGraph, edge_indices: Ints, fractions: Floats) -> tuple[Floats, Ints, Ints]:
    """Split edge ``edge_indices[k]`` at ``fractions[k]``; return the nodes, the edges, and the node at each split."""
    interior = np.flatnonzero((fractions > 0) & (fractions < 1))
    split_nodes = graph.edges[edge_indices, (fractions >= 1).astype(int)]
    split_nodes[interior] = len(graph.nodes) + np.arange(len(interior))
    a, b = graph.nodes[graph.edges[edge_indices[interior]].T]
    edge_count = len(graph.edges)
    parent_edges = np.concatenate((np.arange(edge_count), edge_indices[interior], np.arange(edge_count)))
    order = np.lexsort((np.concatenate((np.zeros(edge_count), fractions[interior], np.ones(edge_count))), parent_edges))
    path = np.concatenate((graph.edges[:, 0], split_nodes[interior], graph.edges[:, 1]))[order]
    edges = np.column_stack((path[:-1], path[1:]))[np.diff(parent_edges[order]) == 0]
    return np.concatenate((graph.nodes, a + (b - a) * fractions[interior, None])), edges, split_nodes


@internal_kernel
def _intersect_lines(x: float, y: float, ax: float, ay: float, bx: float, by: float) -> tuple[float, float]:
    """Solve ``s a = (x, y) + t b`` for s and t; they are not finite if a and b are parallel."""
    cross = ax * by - ay * bx
    return (x * by - y * bx) / cross, (x * ay - y * ax) / cross


@internal_kernel
def _locate_cell(evidence: Evidence, x: float, y: float) -> tuple[int, int]:
    rows, columns = evidence.road.shape
    return min(max(int(y / evidence.cell), 0), rows - 1), min(max(int(x / evidence.cell), 0), columns - 1)


@internal_kernel
def _compute_gap_cost(evidence: Evidence, x: float, y: float, dx: float, dy: float) -> float:
    """Average ``max(log(threshold / probability), 0)`` over the segment from (x, y) to (x + dx, y + dy)."""
    sample_count, total = int(math.sqrt(dx * dx + dy * dy) / _SAMPLE_SPACING_PX) + 1, 0.0
    for k in range(sample_count):
        t = (k + 0.5) / sample_count
        probability = evidence.road[_locate_cell(evidence, x + t * dx, y + t * dy)]
        total += max(math.log(evidence.threshold / (probability + _PROBABILITY_EPSILON)), 0.0)
    return total / sample_count


@kernel
def _find_best_bridges(
    xy: Floats, edges: Ints, ends: Ints, headings: Floats, grid: Grid, evidence: Evidence, max_length_px: float
) -> tuple[Ints, Floats, Floats]:
    """Return each end's target edge, the fraction along it, and the cost, which is infinite if it has no target.

    `headings` has one row per node, which is zero except at `ends`.
    """
    best_edges, best_fractions = np.zeros(len(ends), np.int64), np.zeros(len(ends), np.float64)
    best_costs = np.empty(len(ends), np.float64)
    for k in range(len(ends)):
        end, best_costs[k] = ends[k], np.inf
        x, y, hx, hy = xy[end, 0], xy[end, 1], headings[end, 0], headings[end, 1]
        for candidate in range(query_grid(grid, x, y, max_length_px)):
            edge = grid.candidates[candidate]
            u, v = edges[edge, 0], edges[edge, 1]
            if u == end or v == end:
                continue
            ex, ey = xy[v, 0] - xy[u, 0], xy[v, 1] - xy[u, 1]
            # Candidate targets: the edge's endpoints, its nearest point, and its intersection with the heading.
            for t in (
                0.0,
                1.0,
                project_to_segment(x - xy[u, 0], y - xy[u, 1], ex, ey)[1],
                _intersect_lines(xy[u, 0] - x, xy[u, 1] - y, hx, hy, ex, ey)[1],
            ):
                if not 0.0 <= t <= 1.0:
                    continue
                dx, dy = xy[u, 0] + t * ex - x, xy[u, 1] + t * ey - y
                length = math.sqrt(dx * dx + dy * dy) + _EPSILON_PX
                source_cosine = (dx * hx + dy * hy) / length
                node = u if t == 0.0 else v
                is_end = t % 1.0 == 0.0 and (headings[node, 0] != 0.0 or headings[node, 1] != 0.0)
                target_cosine = -(dx * headings[node, 0] + dy * headings[node, 1]) / length
                is_pair = is_end and (target_cosine > _MIN_COSINE or length < _SNAP_DISTANCE_PX)
                can_snap = length < _SNAP_DISTANCE_PX and (is_pair or source_cosine > _MIN_SNAP_COSINE)
                if length > max_length_px or not (source_cosine > _MIN_COSINE or can_snap):
                    continue
                if not is_pair and evidence.overpass[_locate_cell(evidence, x + dx, y + dy)]:
                    continue
                turn = min(2 - source_cosine - target_cosine, 1.0) if is_pair else 2 * (1 - source_cosine)
                gap_cost = _compute_gap_cost(evidence, x, y, dx, dy)
                cost = length * (_LENGTH_COST_PER_PX + gap_cost + _TURN_COST_PER_PX * turn)
                cost *= _PAIR_COST_FACTOR if is_pair else 1.0
                if cost < best_costs[k]:
                    best_edges[k], best_fractions[k], best_costs[k] = edge, t, cost
    return best_edges, best_fractions, best_costs


@kernel
def _find_crossings(xy: Floats, edges: Ints, grid: Grid) -> tuple[Ints, Floats]:
    """Return the pairs of non-adjacent edges that intersect, and the fraction along each."""
    capacity = len(edges) + 1
    while True:  # Runs a second time, with the exact capacity, if the buffers overflow.
        pairs, fractions = np.empty((capacity, 2), np.int64), np.empty((capacity, 2), np.float64)
        count = 0
        for i in range(len(edges)):
            a, b = edges[i, 0], edges[i, 1]
            dx, dy = xy[b, 0] - xy[a, 0], xy[b, 1] - xy[a, 1]
            for candidate in range(query_grid(grid, xy[a, 0] + dx / 2, xy[a, 1] + dy / 2, max(abs(dx), abs(dy)) / 2)):
                j = grid.candidates[candidate]
                u, v = edges[j, 0], edges[j, 1]
                if j <= i or u == a or u == b or v == a or v == b:
                    continue
                ex, ey = xy[v, 0] - xy[u, 0], xy[v, 1] - xy[u, 1]
                s, t = _intersect_lines(xy[u, 0] - xy[a, 0], xy[u, 1] - xy[a, 1], dx, dy, ex, ey)
                if 0.0 <= s <= 1.0 and 0.0 <= t <= 1.0:
                    if count < capacity:
                        pairs[count, 0], pairs[count, 1], fractions[count, 0], fractions[count, 1] = (i, j, s, t)
                    count += 1
        if count <= capacity:
            return pairs[:count], fractions[:count]
        capacity = count
