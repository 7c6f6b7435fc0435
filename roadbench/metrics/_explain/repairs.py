"""Classification of the differences between two graphs, and the proposal with any subset of them repaired."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.graph import RoadGraph
from roadbench.graph.geometry import compact_graph
from roadbench.graph.topology import deduplicate_edges
from roadbench.metrics._explain.correspondence import Embedding, find_correspondence

_MAX_GAP_LENGTH_M = 40.0
_MIN_REPORTED_OFFSET_M = 4.0  # APLS's snap radius.


class GraphDifference(NamedTuple):
    """Two embeddings, and the edges of each kind of error.

    `truth_errors` has ``missing_roads`` and ``gaps``, as node pairs of `truth`. `proposal_errors` has ``false_roads``
    and ``false_connections``, as node pairs of `proposal`. Every other difference is an offset.
    """

    truth: Embedding
    proposal: Embedding
    truth_errors: dict[str, Ints]
    proposal_errors: dict[str, Ints]

    def apply_repairs(self, kinds: Collection[str]) -> RoadGraph:
        """Build the proposal with the errors of `kinds` repaired. No kind gives the proposal; all give the truth."""
        truth, proposal = self.truth, self.proposal
        nodes = np.concatenate((truth.graph.nodes, proposal.graph.nodes))
        truth_indices, proposal_indices = np.split(np.arange(len(nodes)), [len(truth.graph.nodes)])
        # The shared network takes one graph's geometry, and the other graph's edges attach to the counterparts.
        if "offsets" in kinds:
            proposal_indices = np.where(proposal.counterpart < 0, proposal_indices, proposal.counterpart)
            parts = [truth.graph.edges[truth.is_shared]]
        else:
            truth_indices = np.where(truth.counterpart < 0, truth_indices, truth.counterpart + len(truth_indices))
            parts = [proposal_indices[proposal.graph.edges[proposal.is_shared]]]
        parts += [truth_indices[edges] for kind, edges in self.truth_errors.items() if kind in kinds]
        parts += [proposal_indices[edges] for kind, edges in self.proposal_errors.items() if kind not in kinds]
        # A dead end that was split from a junction must not touch it, or the canonical form would join them again.
        split_nodes = np.concatenate((truth.joins, proposal.joins + len(truth_indices))).ravel()
        edges = np.concatenate(parts)
        return compact_graph(_retract_dead_ends(nodes, edges, split_nodes), edges)

    def get_segments(self) -> dict[str, Floats]:
        """Return the (n, 2, 2) segments of each kind; for offsets, from proposal nodes to their counterparts."""
        truth_xy, proposal_xy, counterpart = (
            self.truth.graph.nodes,
            self.proposal.graph.nodes,
            self.proposal.counterpart,
        )
        offsets = np.stack((proposal_xy[counterpart >= 0], truth_xy[counterpart[counterpart >= 0]]), axis=1)
        return (
            {kind: truth_xy[edges] for kind, edges in self.truth_errors.items()}
            | {kind: proposal_xy[edges] for kind, edges in self.proposal_errors.items()}
            | {"offsets": offsets[np.hypot(*(offsets[:, 1] - offsets[:, 0]).T) > _MIN_REPORTED_OFFSET_M]}
        )


def compute_difference(truth_graph: RoadGraph, proposal_graph: RoadGraph) -> GraphDifference:
    """Classify the edges that only one of two canonical graphs has."""
    truth, proposal = find_correspondence(truth_graph, proposal_graph)
    # A gap interrupts a road, so it has an end inside a truth chain. An absent chain is a missing road at any length.
    truth_edges, proposal_edges = truth.graph.edges, proposal.graph.edges
    degree = np.bincount(np.concatenate((truth_edges, truth.joins)).ravel(), minlength=len(truth.graph.nodes))
    is_gap = _find_connectors(truth, degree == 2, _MAX_GAP_LENGTH_M)
    is_connection = _find_connectors(proposal, proposal.counterpart >= 0, np.inf)
    return GraphDifference(
        truth,
        proposal,
        {
            "missing_roads": truth_edges[~truth.is_shared & ~is_gap],
            "gaps": np.concatenate((truth_edges[is_gap], truth.joins)),
        },
        {
            "false_roads": proposal_edges[~proposal.is_shared & ~is_connection],
            "false_connections": np.concatenate((proposal_edges[is_connection], proposal.joins)),
        },
    )


def _find_connectors(embedding: Embedding, is_valid_end: Bools, max_length_m: float) -> Bools:
    """Mask the unshared edges on routes between two shared nodes, of which at least one `is_valid_end`.

    Each node is assigned to its nearest shared node. A route crosses one boundary between these Voronoi cells.
    """
    graph, indices = embedding.graph, np.flatnonzero(~embedding.is_shared)
    is_connector = np.zeros(len(graph.edges), bool)
    (tails, heads), length_m = graph.edges[indices].T, graph.edge_lengths_m[indices]
    contacts = np.intersect1d(graph.edges[indices], np.flatnonzero(embedding.counterpart >= 0))
    if len(contacts) < 2:
        return is_connector
    adjacency = csr_array((length_m, (tails, heads)), shape=(len(graph.nodes),) * 2)
    distance_m, predecessors, sources = dijkstra(
        adjacency, directed=False, indices=contacts, return_predecessors=True, min_only=True
    )
    is_crossing = (sources[tails] != sources[heads]) & (
        distance_m[tails] + length_m + distance_m[heads] <= max_length_m
    )
    is_crossing[is_crossing] = is_valid_end[sources[graph.edges[indices[is_crossing]]]].any(axis=1)
    is_on_route = np.zeros(len(graph.nodes), bool)
    for node in graph.edges[indices[is_crossing]].ravel().tolist():
        while node >= 0 and not is_on_route[node]:
            is_on_route[node], node = True, predecessors[node]
    is_traced = (is_on_route[tails] & (predecessors[tails] == heads)) | (
        is_on_route[heads] & (predecessors[heads] == tails)
    )
    is_connector[indices] = is_crossing | is_traced
    return is_connector


def _retract_dead_ends(nodes: Floats, edges: Ints, candidates: Ints) -> Floats:
    """Move each dead end among `candidates` to the midpoint of its edge."""
    edges = deduplicate_edges(edges)
    dead_ends = candidates[np.bincount(edges.ravel(), minlength=len(nodes))[candidates] == 1]
    edge, end = np.nonzero(np.isin(edges, dead_ends))
    retracted = nodes.copy()
    retracted[edges[edge, end]] = nodes[edges[edge]].mean(axis=1)
    return retracted
