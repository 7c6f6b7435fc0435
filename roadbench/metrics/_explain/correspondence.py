"""The network that two graphs share: their matched runs, and the routes between run ends that both graphs have."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.graph import RoadGraph
from roadbench.graph.topology import label_components
from roadbench.metrics._explain.matching import MATCH_RADIUS_M, Matching, Pieces, match_graphs

_MAX_ROUTE_LENGTH_M = 60.0
# Two routes agree if their lengths differ by at most the tolerance plus the factor times their ends' displacements.
_ROUTE_TOLERANCE_M = 4.0
_ROUTE_TOLERANCE_PER_DISPLACEMENT = 2.0
_SEARCH_BATCH_SIZE = 128


class Embedding(NamedTuple):
    """One graph, divided into the shared network and the rest.

    Attributes
    ----------
    graph
        The pieces. A node at which the other graph does not connect all shared edges is split into coincident nodes.
    is_shared
        Whether each edge belongs to the shared network.
    joins
        The pairs of coincident nodes that were split.
    counterpart
        For each node of the shared network, the corresponding node of the other embedding; else -1.
    """

    graph: RoadGraph
    is_shared: Bools
    joins: Ints
    counterpart: Ints


class _RouteSearch(NamedTuple):
    """Shortest routes, with a row per source and a column for each of `pieces`."""

    pieces: Ints
    distance_m: Floats
    predecessors: Ints

    def trace_routes(self, rows: Ints, columns: Ints) -> Ints:
        """Return a row of pieces for each route from one of `columns` back to its source, padded with -1."""
        steps = [columns]
        while (is_active := steps[-1] >= 0).any():
            steps.append(np.where(is_active, self.predecessors[rows, np.maximum(steps[-1], 0)], -1))
        routes = np.column_stack(steps)
        return np.where(routes >= 0, self.pieces[np.maximum(routes, 0)], -1)


def find_correspondence(truth: RoadGraph, proposal: RoadGraph) -> tuple[Embedding, Embedding]:
    """Return the embeddings of two canonical graphs, the truth's first."""
    matching = match_graphs(truth, proposal)
    sides, runs = (matching.truth, matching.proposal), (matching.truth_run, matching.proposal_run)
    partners = matching.truth_partner.copy(), matching.proposal_partner.copy()
    # A turn is a pair of adjacent pieces that the other graph connects too.
    turns: list[list[tuple[int, int]]] = [
        [(piece, piece + 1) for piece in np.flatnonzero((run[:-1] == run[1:]) & (run[1:] >= 0)).tolist()]
        for run in runs
    ]
    for routes in _find_shared_routes(matching):
        for side, route in enumerate(routes):
            turns[side] += pairwise(route)
            if unmatched := [piece for piece in route if partners[side][piece] < 0]:
                other_route = routes[1 - side]
                differences = sides[side].midpoint[unmatched, None] - sides[1 - side].midpoint[other_route]
                differences += matching.shift_m if side else -matching.shift_m
                partners[side][unmatched] = np.take(other_route, np.vecdot(differences, differences).argmin(axis=1))
    for side in range(2):
        turns[side] += _attach_tips(sides[side], partners[side])
    (truth, truth_joins), (proposal, proposal_joins) = (
        _split_nodes(sides[side].graph, partners[side] >= 0, np.array(turns[side], np.int64).reshape(-1, 2))
        for side in range(2)
    )
    return (
        Embedding(truth, partners[0] >= 0, truth_joins, _map_nodes(truth, proposal, partners[0], -matching.shift_m)),
        Embedding(
            proposal, partners[1] >= 0, proposal_joins, _map_nodes(proposal, truth, partners[1], matching.shift_m)
        ),
    )


def _find_shared_routes(matching: Matching) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the (truth, proposal) pieces of each pair of routes of similar length between the same two run ends.

    At least one of the two passes through no other run: longer routes are concatenations of those.
    """
    sides, runs = (matching.truth, matching.proposal), (matching.truth_run >= 0, matching.proposal_run >= 0)
    ends = matching.run_ends.T
    if not ends.size:
        return
    displacement_m = np.hypot(*(sides[0].midpoint[ends[0]] - sides[1].midpoint[ends[1]] - matching.shift_m).T)
    line_graphs = [_build_line_graph(pieces) for pieces in sides]
    for first in range(0, ends.shape[1], _SEARCH_BATCH_SIZE):
        batch = slice(first, first + _SEARCH_BATCH_SIZE)
        searches = [_search_routes(line_graphs[side], ends[side, batch]) for side in range(2)]
        targets = np.flatnonzero(np.isin(ends[0], searches[0].pieces) & np.isin(ends[1], searches[1].pieces))
        columns = [np.searchsorted(searches[side].pieces, ends[side, targets]) for side in range(2)]
        truth_m, proposal_m = (searches[side].distance_m[:, columns[side]] for side in range(2))
        slack_m = _ROUTE_TOLERANCE_PER_DISPLACEMENT * (displacement_m[batch, None] + displacement_m[targets])
        is_similar = np.maximum(truth_m, proposal_m) < np.minimum(truth_m, proposal_m) + _ROUTE_TOLERANCE_M + slack_m
        rows, hits = np.nonzero(is_similar & (first + np.arange(len(truth_m))[:, None] < targets))
        routes = [searches[side].trace_routes(rows, columns[side][hits]) for side in range(2)]
        # Each route has its two ends in runs, so a third piece in a run is in its interior.
        is_direct = (
            np.minimum(*((runs[side][routes[side]] & (routes[side] >= 0)).sum(axis=1) for side in range(2))) <= 2
        )
        for truth_route, proposal_route in zip(routes[0][is_direct], routes[1][is_direct], strict=True):
            yield truth_route[truth_route >= 0].tolist(), proposal_route[proposal_route >= 0].tolist()


def _search_routes(line_graph: csr_array, sources: Ints) -> _RouteSearch:
    # Restricting the search to the reachable pieces keeps its dense matrices independent of the graph's size.
    pieces = np.flatnonzero(
        np.isfinite(dijkstra(line_graph, indices=sources, limit=_MAX_ROUTE_LENGTH_M, min_only=True))
    )
    subgraph, indices = line_graph[pieces][:, pieces], np.searchsorted(pieces, sources)
    return _RouteSearch(
        pieces, *dijkstra(subgraph, indices=indices, limit=_MAX_ROUTE_LENGTH_M, return_predecessors=True)
    )


def _build_line_graph(pieces: Pieces) -> csr_array:
    """Connect the pieces that share a node, weighted by the distance between their midpoints along the road."""
    edges = pieces.graph.edges
    incidence = csr_array((np.ones(edges.size), edges.ravel(), np.arange(0, edges.size + 1, 2)))
    line_graph = incidence @ incidence.T
    rows = np.arange(len(edges)).repeat(np.diff(line_graph.indptr))
    line_graph.data = (pieces.length_m[rows] + pieces.length_m[line_graph.indices]) / 2
    return line_graph


def _attach_tips(pieces: Pieces, partner: Ints) -> list[tuple[int, int]]:
    """Extend `partner` over each dead end that is within `MATCH_RADIUS_M` of its chain's match; return the turns."""
    edges, turns = pieces.graph.edges, []
    is_dead_end = np.bincount(edges.ravel())[edges] == 1
    for tip, end in np.argwhere(is_dead_end & (partner < 0)[:, None]).tolist():
        step, piece, length_m = -1 if end else 1, tip, 0.0
        while 0 <= piece < len(edges) and pieces.chain[piece] == pieces.chain[tip] and length_m <= MATCH_RADIUS_M:
            if partner[piece] >= 0:
                partner[tip:piece:step] = partner[piece]
                turns += [(index, index + step) for index in range(tip, piece, step)]
                break
            piece, length_m = piece + step, length_m + pieces.length_m[piece]
    return turns


def _split_nodes(graph: RoadGraph, is_shared: Bools, turns: Ints) -> tuple[RoadGraph, Ints]:
    """Give each group of shared edges that `turns` connect at a node its own copy of the node; return the joins too."""
    nodes = graph.edges.ravel()  # By half-edge: 2 e and 2 e + 1 are the ends of edge e.
    turn, end, other_end = np.nonzero(graph.edges[turns[:, 0], :, None] == graph.edges[turns[:, 1], None, :])
    groups = label_components(len(nodes), 2 * turns[turn] + np.column_stack((end, other_end)))
    roots = np.flatnonzero((groups == np.arange(len(nodes))) & is_shared.repeat(2))
    copies = np.delete(roots, np.unique(nodes[roots], return_index=True)[1])  # The first group keeps the node.
    group_nodes = nodes.copy()
    group_nodes[copies] = len(graph.nodes) + np.arange(len(copies))
    split_graph = RoadGraph(
        np.concatenate((graph.nodes, graph.nodes[nodes[copies]])), group_nodes[groups].reshape(-1, 2)
    )
    return split_graph, np.column_stack((nodes[copies], group_nodes[copies]))


def _map_nodes(graph: RoadGraph, other: RoadGraph, partner: Ints, shift_m: Floats) -> Ints:
    """Map each node of a shared edge to the nearest end of its edges' partners in `other`, and other nodes to -1."""
    nodes = graph.edges[partner >= 0].repeat(2, axis=1).ravel()
    targets = np.tile(other.edges[partner[partner >= 0]], 2).ravel()
    order = np.argsort(np.hypot(*(graph.nodes[nodes] + shift_m - other.nodes[targets]).T), kind="stable")
    mapped_nodes, nearest = np.unique(nodes[order], return_index=True)
    counterpart = np.full(len(graph.nodes), -1)
    counterpart[mapped_nodes] = targets[order[nearest]]
    return counterpart
