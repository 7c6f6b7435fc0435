"""Joining roads that touch or overlap without sharing a node."""

import math

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Floats, Ints
from roadbench.graph.geometry import compact_graph
from roadbench.graph.road_graph import RoadGraph
from roadbench.graph.spatial_index import Grid, build_segment_grid, project_to_segment, query_grid
from roadbench.graph.topology import Adjacency, build_adjacency, label_components

_MIN_CELL_IN_TOLERANCES = 4
_LENGTH_DECIMALS = 6
# Edges that cross at a right angle stay within the tolerance of each other for this length.
_MIN_OVERLAP_IN_TOLERANCES = 2


def join_touching_roads(graph: RoadGraph, tolerance_m: float) -> RoadGraph:
    """Join each dead end to the roads within `tolerance_m`, and merge edges that overlap within `tolerance_m`.

    Roads that only cross stay apart, even at a vertex. Returns `graph` itself if there is nothing to join.
    """
    if graph.is_empty:
        return graph
    xy, edges, lengths_m = graph.nodes, graph.edges, graph.edge_lengths_m
    arcs = build_adjacency(len(xy), edges)
    cell_m = max(float(lengths_m.mean()), _MIN_CELL_IN_TOLERANCES * tolerance_m)
    grid = build_segment_grid(xy[edges[:, 0]], xy[edges[:, 1]], cell_m)
    contacts = np.empty((0, 3))
    while (contact_count := _find_contacts(xy, edges, arcs, grid, tolerance_m, contacts)) > len(contacts):
        contacts = np.empty((contact_count, 3))
    if not contact_count:
        return graph

    # List the ends of every edge and a new node for each contact, sorted along the edges.
    contact_nodes, contact_edges = contacts[:, :2].astype(np.int64).T
    fractions, new_nodes = contacts[:, 2], len(xy) + np.arange(contact_count)
    a, b = xy[edges[contact_edges].T]
    xy = np.concatenate((xy, a * (1 - fractions[:, None]) + b * fractions[:, None]))
    entry_edges = np.concatenate((np.arange(len(edges)), contact_edges, np.arange(len(edges))))
    entry_fractions = np.concatenate((np.zeros(len(edges)), fractions, np.ones(len(edges))))
    order = np.lexsort((entry_fractions, entry_edges))
    entry_nodes = np.concatenate((edges[:, 0], new_nodes, edges[:, 1]))[order]
    pieces = np.column_stack((entry_nodes[:-1], entry_nodes[1:]))[np.diff(entry_edges[order]) == 0]

    piece_lengths_m = np.hypot(*(xy[pieces[:, 0]] - xy[pieces[:, 1]]).T)
    is_sliver = (piece_lengths_m <= tolerance_m) & (pieces.max(axis=1) >= len(graph.nodes))
    labels = label_components(len(xy), np.concatenate((pieces[is_sliver], np.column_stack((contact_nodes, new_nodes)))))
    # Each merged node takes the position of its member on the longest edge, and of a dead end only if all are dead
    # ends, so that a through road does not bend. On a tie an existing node wins, which preserves corners.
    priorities = np.concatenate((np.zeros(len(graph.nodes)), lengths_m[contact_edges]))
    np.maximum.at(priorities, edges, lengths_m[:, None])
    is_end = np.concatenate((arcs.degree == 1, (fractions == 0) | (fractions == 1)))
    order = np.lexsort((-priorities.round(_LENGTH_DECIMALS), is_end, labels))
    joined = compact_graph(xy, order[labels[order].searchsorted(labels)][pieces])
    return graph if joined.is_empty else joined


@internal_kernel
def _compute_distance(xy: Floats, a: int, b: int) -> float:
    return math.sqrt((xy[a, 0] - xy[b, 0]) ** 2 + (xy[a, 1] - xy[b, 1]) ** 2)


@internal_kernel
def _project_node(xy: Floats, node: int, a: int, b: int) -> tuple[float, float]:
    """Return the distance from `node` to the segment between nodes `a` and `b`, and the fraction along it."""
    return project_to_segment(xy[node, 0] - xy[a, 0], xy[node, 1] - xy[a, 1], xy[b, 0] - xy[a, 0], xy[b, 1] - xy[a, 1])


@internal_kernel
def _has_overlap(xy: Floats, arcs: Adjacency, node: int, a: int, b: int, tolerance: float) -> bool:
    """Return whether an edge of `node` runs along the segment from `a` to `b`, which `node` touches."""
    for arc in range(arcs.start[node], arcs.start[node + 1]):
        neighbour = arcs.head[arc]
        # An overlap that starts at `node` ends at a vertex of either edge.
        for end, first, last in ((neighbour, a, b), (a, node, neighbour), (b, node, neighbour)):
            length = _compute_distance(xy, end, node)
            if length > _MIN_OVERLAP_IN_TOLERANCES * tolerance and _project_node(xy, end, first, last)[0] <= tolerance:
                return True
    return False


@internal_kernel
def _mark_end_of_chain(xy: Floats, arcs: Adjacency, dead_end: int, tolerance: float, leads_to: Ints) -> None:
    """Set `leads_to` to ``dead_end + 1`` along the chain within `tolerance`, so that it is not joined to itself."""
    arc = arcs.start[dead_end]
    while _compute_distance(xy, arcs.head[arc], dead_end) <= tolerance:
        node = arcs.head[arc]
        leads_to[node] = dead_end + 1
        if arcs.start[node + 1] - arcs.start[node] != 2:
            break
        arc = 2 * arcs.start[node] + 1 - arcs.reverse[arc]  # The other of the node's two arcs.


@kernel
def _find_contacts(xy: Floats, edges: Ints, arcs: Adjacency, grid: Grid, tolerance: float, contacts: Floats) -> int:
    """Count the nodes to be joined to an edge, and fill `contacts` with rows (node, edge, fraction along it)."""
    count, leads_to = 0, np.zeros(len(xy), np.int64)
    for node in range(len(xy)):
        is_dead_end = arcs.start[node + 1] - arcs.start[node] == 1
        leads_to[node] = node + 1
        if is_dead_end:
            _mark_end_of_chain(xy, arcs, node, tolerance, leads_to)
        for entry in range(query_grid(grid, xy[node, 0], xy[node, 1], tolerance)):
            edge = grid.candidates[entry]
            a, b = edges[edge, 0], edges[edge, 1]
            if leads_to[a] == node + 1 or leads_to[b] == node + 1:
                continue
            distance, fraction = _project_node(xy, node, a, b)
            if distance <= tolerance and (is_dead_end or _has_overlap(xy, arcs, node, a, b, tolerance)):
                if count < len(contacts):
                    contacts[count, 0], contacts[count, 1], contacts[count, 2] = node, edge, fraction
                count += 1
    return count
