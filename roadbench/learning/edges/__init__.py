"""Learned connectivity, after SAM-Road (Hetang et al., 2024): a transformer that scores pairs of points as edges."""

from roadbench.learning.edges.pairs import PairSampling, find_neighbours, label_pairs, sample_pairs, suppress_points
from roadbench.learning.edges.scorer import EdgeScorer, compute_edge_loss

__all__ = [
    "EdgeScorer",
    "PairSampling",
    "compute_edge_loss",
    "find_neighbours",
    "label_pairs",
    "sample_pairs",
    "suppress_points",
]
