"""The roads of a map and of a prediction that the other lacks, for areas of any size."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from roadbench._utils.typing import Bools, Ints
from roadbench.graph import RoadGraph
from roadbench.graph.geometry import canonicalize_graph
from roadbench.graph.topology import build_adjacency, find_chains, label_components
from roadbench.metrics._explain.matching import (
    MATCH_RADIUS_M,
    Matching,
    Pieces,
    build_piece_pair,
    find_candidates,
    match_pieces,
)

if TYPE_CHECKING:
    from shapely import Geometry

CONTEXT_MARGIN_M = 60.0
"""How far around an area the roads can affect its matching."""

_BLOCK_SIDE_M = 3000.0  # It bounds the memory, and lets the shift between map and image vary.
# An unmatched stretch is no difference if most of it runs this close beside a road of the other graph.
_SAME_CARRIAGEWAY_RADIUS_M = 4.0
_MERGED_CARRIAGEWAYS_RADIUS_M = MATCH_RADIUS_M  # A prediction draws one line along a narrow dual carriageway.
_MAX_COVERED_FRACTION = 0.8


class UnmatchedRoads(NamedTuple):
    """A part of a graph, and a mask of its nodes that are junctions of the whole graph."""

    graph: RoadGraph
    is_junction: Bools


def find_unmatched_roads(
    map_graph: RoadGraph, prediction: RoadGraph, footprint: "Geometry", min_length_m: float
) -> tuple[UnmatchedRoads, UnmatchedRoads]:
    """Return the parts of `map_graph` and of `prediction` in `footprint` that have no match in the other.

    1. Both are matched one to one, block by block.
    2. Unmatched stretches that run close beside a road of the other graph are dropped.
    3. So are connected groups of stretches that are shorter than `min_length_m` in total.
    """
    import shapely

    graphs = canonicalize_graph(map_graph), canonicalize_graph(prediction)
    sides = build_piece_pair(*graphs)
    is_unmatched, is_covered = ([np.zeros(len(pieces.chain), bool) for pieces in sides] for _ in range(2))
    for indices, is_core in _iterate_blocks(sides):  # (1)
        matching = match_pieces(_select_pieces(sides[0], indices[0]), _select_pieces(sides[1], indices[1]))
        for side, run in enumerate((matching.truth_run, matching.proposal_run)):
            mask = (run < 0) & is_core[side]
            is_unmatched[side][indices[side][mask]] = True
            is_covered[side][indices[side][_find_covered_pieces(matching, side, mask)]] = True
    results = []
    shapely.prepare(footprint)
    for graph, pieces, mask, covered_mask in zip(graphs, sides, is_unmatched, is_covered, strict=True):
        selected = np.flatnonzero(mask)
        # Both ends are tested, because a piece that crosses the outline is only partly in the image.
        is_inside = shapely.intersects_xy(footprint, *pieces.graph.segments[selected].transpose(2, 0, 1))
        selected = selected[is_inside.all(axis=1)]
        stretch, length_m = _select_pieces(pieces, selected).chain, pieces.length_m[selected]
        covered_fraction = np.bincount(stretch, length_m * covered_mask[selected]) / np.bincount(stretch, length_m)
        selected = selected[covered_fraction[stretch] <= _MAX_COVERED_FRACTION]  # (2)
        edges = pieces.graph.edges[selected]
        component = label_components(len(pieces.graph.nodes), edges)[edges[:, 0]]
        is_long = np.bincount(component, pieces.length_m[selected])[component] >= min_length_m  # (3)
        results.append(_join_pieces(pieces.graph, edges[is_long], len(graph.nodes)))
    return results[0], results[1]


def _iterate_blocks(sides: tuple[Pieces, Pieces]) -> Iterator[tuple[list[Ints], list[Bools]]]:
    """Yield for each block and side the pieces in it or its margin, and a mask of those that are in it."""
    cells = [np.floor(pieces.midpoint / _BLOCK_SIDE_M) @ (1, 1j) for pieces in sides]
    trees = [KDTree(pieces.midpoint, balanced_tree=False) for pieces in sides]
    for cell in np.unique(np.concatenate(cells)).tolist():
        centre, radius_m = np.add((cell.real, cell.imag), 0.5) * _BLOCK_SIDE_M, _BLOCK_SIDE_M / 2 + CONTEXT_MARGIN_M
        indices = [np.sort(np.array(tree.query_ball_point(centre, radius_m, p=np.inf), np.int64)) for tree in trees]
        yield indices, [side_cells[index] == cell for side_cells, index in zip(cells, indices, strict=True)]


def _select_pieces(pieces: Pieces, indices: Ints) -> Pieces:
    """Return the pieces at the ascending `indices`, with a new chain after each gap. `graph` stays whole."""
    is_start = (np.diff(indices, prepend=-2) != 1) | (np.diff(pieces.chain[indices], prepend=-1) != 0)
    return Pieces(pieces.graph, is_start.cumsum() - 1, *(values[indices] for values in pieces[2:]))


def _find_covered_pieces(matching: Matching, side: int, mask: Bools) -> Ints:
    """Return the pieces in `mask` that run close beside the other graph. `side` is 0 for the map."""
    pieces, other, shift_m, radius_m = (
        (matching.truth, matching.proposal, -matching.shift_m, _MERGED_CARRIAGEWAYS_RADIUS_M),
        (matching.proposal, matching.truth, matching.shift_m, _SAME_CARRIAGEWAY_RADIUS_M),
    )[side]
    candidates = find_candidates(other, pieces, shift_m, np.ones(len(other.chain), bool), mask)
    is_close: Bools = np.hypot(*candidates.displacement.T) <= radius_m
    return candidates.proposal[is_close]


def _join_pieces(graph: RoadGraph, edges: Ints, original_node_count: int) -> UnmatchedRoads:
    """Return `edges` of a subdivided `graph`, without the interior nodes that subdivision appended."""
    arcs = build_adjacency(len(graph.nodes), edges)
    chains = find_chains(arcs)
    edges = chains.build_edges((chains.nodes < original_node_count) | (arcs.degree[chains.nodes] != 2))
    nodes, edges = np.unique(edges, return_inverse=True)
    degree = np.bincount(graph.edges.ravel(), minlength=len(graph.nodes))
    return UnmatchedRoads(RoadGraph(graph.nodes[nodes], edges.reshape(-1, 2)), degree[nodes] > 2)
