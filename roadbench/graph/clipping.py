"""Clipping graphs to axis-aligned boxes."""

import numpy as np

from roadbench._utils.jit import kernel
from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.graph.base import BaseGraph

Box = tuple[float, float, float, float]
"""(left, top, right, bottom)."""


def is_within_box(xy: Floats, box: Box, margin: float = 0.0) -> Bools:
    """Return a mask of the points inside `box` or on its border, after shrinking it by `margin`."""
    x, y = xy[:, 0], xy[:, 1]
    return (x >= box[0] + margin) & (y >= box[1] + margin) & (x <= box[2] - margin) & (y <= box[3] - margin)


def clip_graph[G: BaseGraph](graph: G, box: Box) -> G:
    """Clip `graph` to `box`. Each edge that crosses the border ends at a new node on it."""
    is_contained, nodes, edges = _clip_arrays(graph.nodes, graph.edges, np.array(box, dtype=float))
    return graph if is_contained else type(graph)(nodes, edges, graph.georeference)


@kernel
def _clip_arrays(nodes: Floats, edges: Ints, box: Floats) -> tuple[bool, Floats, Ints]:
    """Return whether `box` contains every node and, if not, the clipped nodes and edges (Liang-Barsky)."""
    outcodes, new_indices = np.empty(len(nodes), np.int64), np.empty(len(nodes), np.int64)
    new_nodes, new_edges = np.empty((len(nodes) + 2 * len(edges), 2), np.float64), np.empty((len(edges), 2), np.int64)
    node_count = edge_count = 0
    for node in range(len(nodes)):
        x, y = nodes[node, 0], nodes[node, 1]
        outcodes[node] = (x < box[0]) + 2 * (y < box[1]) + 4 * (x > box[2]) + 8 * (y > box[3])  # One bit per side.
        if not outcodes[node]:
            new_nodes[node_count, 0], new_nodes[node_count, 1], new_indices[node] = x, y, node_count
            node_count += 1
    is_contained = node_count == len(nodes)
    for edge in range(0 if is_contained else len(edges)):
        a, b, t_enter, t_exit = edges[edge, 0], edges[edge, 1], 0.0, 1.0
        if outcodes[a] & outcodes[b]:
            continue
        for axis in range(2):
            delta = nodes[b, axis] - nodes[a, axis]
            if delta != 0.0:
                t_low, t_high = (box[axis] - nodes[a, axis]) / delta, (box[axis + 2] - nodes[a, axis]) / delta
                t_enter, t_exit = max(t_enter, min(t_low, t_high)), min(t_exit, max(t_low, t_high))
        if t_enter < t_exit:
            for end in range(2):
                new_edges[edge_count, end] = node_count if outcodes[edges[edge, end]] else new_indices[edges[edge, end]]
                if outcodes[edges[edge, end]]:
                    for axis in range(2):
                        coordinate = nodes[a, axis] + (t_exit if end else t_enter) * (nodes[b, axis] - nodes[a, axis])
                        new_nodes[node_count, axis] = min(max(coordinate, box[axis]), box[axis + 2])
                    node_count += 1
            edge_count += 1
    return is_contained, new_nodes[:node_count], new_edges[:edge_count]
