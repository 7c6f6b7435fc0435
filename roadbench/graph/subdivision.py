"""Subdividing long edges."""

import numpy as np

from roadbench.graph.base import BaseGraph


def subdivide_edges[G: BaseGraph](graph: G, max_length: float) -> G:
    """Split each edge into equal pieces no longer than `max_length`, appending the new nodes."""
    piece_counts = np.maximum(np.ceil(graph.edge_lengths_m / max_length), 1).astype(np.int64)
    edge_indices = np.arange(len(piece_counts)).repeat(piece_counts)
    piece_indices = np.arange(len(edge_indices)) - (piece_counts.cumsum() - piece_counts)[edge_indices]
    is_new = piece_indices > 0
    a, b = graph.nodes[graph.edges[edge_indices[is_new]].T]
    tails = np.where(is_new, len(graph.nodes) + is_new.cumsum() - 1, graph.edges[edge_indices, 0])
    heads = np.where(piece_indices == piece_counts[edge_indices] - 1, graph.edges[edge_indices, 1], np.roll(tails, -1))
    nodes = np.concatenate((graph.nodes, a + (b - a) * (piece_indices / piece_counts[edge_indices])[is_new, None]))
    return type(graph)(nodes, np.column_stack((tails, heads)), graph.georeference)
