"""Filtering, subdividing and normalizing graphs."""

import numpy as np

from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.graph.road_graph import RoadGraph
from roadbench.graph.subdivision import subdivide_edges as subdivide_edges
from roadbench.graph.topology import build_adjacency, compact_arrays, find_chains, label_components

_ZERO_LENGTH_TOLERANCE_M = 1e-9
_COLLINEAR_TOLERANCE_RAD = 1e-6


def compact_graph(nodes: Floats, edges: Ints) -> RoadGraph:
    """Build a graph without self-loops, duplicate edges or isolated nodes."""
    return RoadGraph(*compact_arrays(nodes, edges))


def filter_nodes(graph: RoadGraph, keep: Bools) -> RoadGraph:
    """Return the subgraph induced by the node mask `keep`, preserving order."""
    return RoadGraph(graph.nodes[keep], (keep.cumsum() - 1)[graph.edges[keep[graph.edges].all(axis=1)]])


def canonicalize_graph(graph: RoadGraph) -> RoadGraph:
    """Return the canonical form shared by all graphs with the same road geometry.

    1. Zero-length edges are contracted.
    2. Degree-2 nodes that are collinear with their neighbours are removed.
    3. Duplicate edges and isolated nodes are removed.
    4. Nodes are sorted by position, and edges by their node indices.

    Coincident nodes without an edge between them stay distinct: they are an overpass.
    """
    nodes, edges = graph.nodes, graph.edges
    is_zero_length = graph.edge_lengths_m <= _ZERO_LENGTH_TOLERANCE_M
    if is_zero_length.any():  # 1
        edges = label_components(len(nodes), edges[is_zero_length])[edges]
    while True:  # 2 and 3, to a fixed point: each can create new cases for the other.
        arcs = build_adjacency(len(nodes), edges)
        interior = np.flatnonzero(arcs.degree == 2)
        u, v = ((nodes[arcs.head[arcs.start[interior] + k]] - nodes[interior]).T for k in (0, 1))
        cross, dot = u[0] * v[1] - u[1] * v[0], u[0] * v[0] + u[1] * v[1]
        collinear = interior[np.abs(cross) < -dot * _COLLINEAR_TOLERANCE_RAD]
        if not len(collinear):
            break
        is_end = np.ones(len(nodes), dtype=bool)
        is_end[collinear] = False
        chains = find_chains(arcs, is_end)
        edges = np.column_stack((chains.first, chains.last))
    connected = np.flatnonzero(arcs.degree)
    if not len(connected):
        return RoadGraph()
    # 4. The bounding box of a node's neighbours breaks ties between coincident nodes.
    bounds = [ufunc.reduceat(nodes[arcs.head], arcs.start[connected]) for ufunc in (np.minimum, np.maximum)]
    order = connected[np.lexsort(np.column_stack((nodes[connected], *bounds)).T[::-1])]
    new_indices = np.empty(len(nodes), np.int64)
    new_indices[order] = np.arange(len(order))
    edges = np.sort(new_indices[arcs.edges], axis=1)
    return RoadGraph(nodes[order], edges[np.argsort(edges[:, 0] * len(order) + edges[:, 1])])
