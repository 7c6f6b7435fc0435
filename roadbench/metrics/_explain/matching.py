"""One-to-one map matching of a proposal onto the truth. Both are first split into pieces: edges of at most 3 m."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from roadbench._utils.jit import kernel
from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.graph import RoadGraph
from roadbench.graph.geometry import subdivide_edges
from roadbench.graph.topology import build_adjacency, find_chains

MATCH_RADIUS_M = 12.0
_MIN_HEADING_COSINE = np.cos(np.radians(45.0))
_MAX_PIECE_LENGTH_M = 3.0
_MIN_SPLIT_SPACING_M = 0.25
_SPLIT_RADIUS_M = 2.0
_MAX_OVERHANG_M = 0.1  # How far a midpoint may project beyond the end of a truth piece.
_MAX_RUN_STEP_M = 3 * _MAX_PIECE_LENGTH_M  # Along the truth, between the matches of consecutive pieces of a run.
_MATCHING_PASS_COUNT = 2
# Viterbi costs are areas: a piece costs its length times its distance, and a change of displacement costs its size
# times _DISPLACEMENT_CHANGE_COST_M.
_HEADING_COST_M = 6.0  # Times the squared sine of the angle.
_UNMATCHED_COST_M = MATCH_RADIUS_M + _HEADING_COST_M / 2
_DISPLACEMENT_CHANGE_COST_M = 10.0
_MATCH_BOUNDARY_COST_M2 = 10.0
_SHIFT_STEP_M = 1.0
_SHIFT_VOTE_WIDTH_M = 2.0
_SHIFT_PENALTY_PER_M = 0.02  # Relative to the vote, so that of two equally good shifts the smaller wins.
_MAX_SHIFT_VOTE_COUNT = 512


class Pieces(NamedTuple):
    """A subdivided graph whose edges are in chain order. All other fields are indexed by edge."""

    graph: RoadGraph
    chain: Ints
    position_m: Floats
    length_m: Floats
    midpoint: Floats
    heading: Floats


class Matching(NamedTuple):
    """Runs: stretches of one proposal chain that follow one truth chain.

    Attributes
    ----------
    shift_m
        The translation that registers the proposal to the truth.
    truth_run, proposal_run
        The run of each piece, or -1.
    truth_partner, proposal_partner
        The matching piece of the other graph, or -1.
    run_ends
        Rows of (truth piece, proposal piece), for the first and last piece of each run.
    """

    truth: Pieces
    proposal: Pieces
    shift_m: Floats
    truth_run: Ints
    proposal_run: Ints
    truth_partner: Ints
    proposal_partner: Ints
    run_ends: Ints


class _Candidates(NamedTuple):
    """Pairs of pieces, sorted by proposal piece. `displacement` is perpendicular to the truth piece."""

    proposal: Ints
    truth: Ints
    displacement: Floats
    cost_m: Floats


def match_graphs(truth_graph: RoadGraph, proposal_graph: RoadGraph) -> Matching:
    """Match two canonical graphs."""
    return match_pieces(*build_piece_pair(truth_graph, proposal_graph))


def build_piece_pair(truth_graph: RoadGraph, proposal_graph: RoadGraph) -> tuple[Pieces, Pieces]:
    """Subdivide two canonical graphs. The new nodes follow the original ones."""
    # Splitting both graphs at the junctions and dead ends of either gives roads that coincide identical pieces.
    split_points = np.concatenate([_get_chain_ends(graph) for graph in (truth_graph, proposal_graph)])
    return _build_pieces(truth_graph, split_points), _build_pieces(proposal_graph, split_points)


def match_pieces(truth: Pieces, proposal: Pieces) -> Matching:
    """Match pieces one to one. Runs claim truth pieces in order of mean cost; the others are matched again."""
    truth_run, truth_partner = np.full((2, len(truth.chain)), -1)
    proposal_run, proposal_partner = np.full((2, len(proposal.chain)), -1)
    shift_m = _estimate_shift(truth, proposal)
    run_ends: list[tuple[int, int]] = []
    for _ in range(_MATCHING_PASS_COUNT):
        candidates = find_candidates(truth, proposal, shift_m, truth_run < 0, proposal_run < 0)
        starts = np.searchsorted(candidates.proposal, np.arange(len(proposal.chain) + 1))
        selected = _run_viterbi(proposal.chain, proposal.length_m, starts, candidates.cost_m, candidates.displacement)
        runs = _split_into_runs(selected[selected >= 0], candidates, truth, proposal)
        for run in sorted(runs, key=lambda run: candidates.cost_m[run].mean()):
            for part in _remove_claimed_pieces(run, candidates, truth_run):
                truth_pieces, proposal_pieces = candidates.truth[part], candidates.proposal[part]
                span = np.arange(truth_pieces.min(), truth_pieces.max() + 1)
                truth_run[span] = proposal_run[proposal_pieces] = len(run_ends) // 2
                proposal_partner[proposal_pieces] = truth_pieces
                order = np.argsort(truth_pieces, kind="stable")
                truth_partner[span] = proposal_pieces[order[np.searchsorted(truth_pieces[order], span)]]
                run_ends += [(truth_pieces[index], proposal_pieces[index]) for index in (0, -1)]
    ends = np.unique(np.array(run_ends, np.int64).reshape(-1, 2), axis=0)
    return Matching(truth, proposal, shift_m, truth_run, proposal_run, truth_partner, proposal_partner, ends)


def _get_chain_ends(graph: RoadGraph) -> Floats:
    is_end: Bools = build_adjacency(len(graph.nodes), graph.edges).degree != 2
    return graph.nodes[is_end]


def _build_pieces(graph: RoadGraph, split_points: Floats) -> Pieces:
    graph = subdivide_edges(_split_edges(graph, split_points), _MAX_PIECE_LENGTH_M)
    chains = find_chains(build_adjacency(len(graph.nodes), graph.edges))
    graph = RoadGraph(graph.nodes, chains.build_edges(np.ones(len(chains.nodes), bool)))
    chain = np.arange(len(chains.start) - 1).repeat(np.diff(chains.start) - 1)
    (start, end), length_m = graph.segments.transpose(1, 0, 2), graph.edge_lengths_m
    position_m = length_m.cumsum() - length_m / 2
    return Pieces(graph, chain, position_m, length_m, (start + end) / 2, (end - start) / length_m[:, None])


def _split_edges(graph: RoadGraph, points: Floats) -> RoadGraph:
    """Insert a node at the projection of each of `points` onto each edge within `_SPLIT_RADIUS_M`."""
    import shapely

    lines, geometries = shapely.linestrings(graph.segments), shapely.points(points)
    point, edge = shapely.STRtree(lines).query(geometries, "dwithin", _SPLIT_RADIUS_M)
    offset_m = shapely.line_locate_point(lines[edge], geometries[point])
    order = np.lexsort((offset_m, edge))
    edge, offset_m = edge[order], offset_m[order]
    length_m = graph.edge_lengths_m[edge]
    spacing_m = np.where(np.diff(edge, prepend=-1) == 0, np.diff(offset_m, prepend=0.0), offset_m)
    keep = np.minimum(spacing_m, length_m - offset_m) >= _MIN_SPLIT_SPACING_M
    edge, fraction = edge[keep], (offset_m / length_m)[keep, None]
    start, end = graph.segments[edge].transpose(1, 0, 2)
    new_nodes = len(graph.nodes) + np.arange(len(edge))
    tails, heads = np.insert(graph.edges[:, 0], edge + 1, new_nodes), np.insert(graph.edges[:, 1], edge, new_nodes)
    return RoadGraph(np.concatenate((graph.nodes, start + fraction * (end - start))), np.column_stack((tails, heads)))


def find_candidates(
    truth: Pieces, proposal: Pieces, shift_m: Floats, truth_mask: Bools, proposal_mask: Bools
) -> _Candidates:
    """Pair each piece in `proposal_mask` with the best piece in `truth_mask` of each nearby, parallel truth chain."""
    build_tree = partial(KDTree, balanced_tree=False, compact_nodes=False)  # Each tree serves one query.
    pairs = build_tree(proposal.midpoint[proposal_mask] + shift_m).sparse_distance_matrix(
        build_tree(truth.midpoint[truth_mask]), MATCH_RADIUS_M, output_type="ndarray"
    )
    source, target = np.flatnonzero(proposal_mask)[pairs["i"]], np.flatnonzero(truth_mask)[pairs["j"]]
    heading, difference = truth.heading[target], truth.midpoint[target] - proposal.midpoint[source] - shift_m
    along_m, cosine = np.vecdot(difference, heading), np.abs(np.vecdot(proposal.heading[source], heading))
    overhang_m = np.abs(along_m) - truth.length_m[target] / 2
    valid = np.flatnonzero((cosine >= _MIN_HEADING_COSINE) & (overhang_m <= _MAX_OVERHANG_M))
    valid = valid[np.lexsort((target[valid], pairs["v"][valid], truth.chain[target[valid]], source[valid]))]
    best = valid[(np.diff(source[valid], prepend=-1) != 0) | (np.diff(truth.chain[target[valid]], prepend=-1) != 0)]
    displacement = difference[best] - along_m[best, None] * heading[best]
    cost_m = np.hypot(*displacement.T) + _HEADING_COST_M * (1 - cosine[best] ** 2)
    return _Candidates(source[best], target[best], displacement, cost_m)


def _estimate_shift(truth: Pieces, proposal: Pieces) -> Floats:
    """Find the translation that puts the most proposal length on the truth, by Hough voting.

    Without it, a shifted dual carriageway would match the wrong carriageway.
    """
    is_voter = np.arange(len(proposal.chain)) % (len(proposal.chain) // _MAX_SHIFT_VOTE_COUNT + 1) == 0
    candidates = find_candidates(truth, proposal, np.zeros(2), np.ones(len(truth.chain), bool), is_voter)
    if not len(candidates.truth):
        return np.zeros(2)
    steps = np.arange(-MATCH_RADIUS_M, MATCH_RADIUS_M + _SHIFT_STEP_M, _SHIFT_STEP_M)
    shifts: Floats = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    normal = truth.heading[candidates.truth, ::-1] * (1, -1)
    residual_m = np.abs(np.vecdot(candidates.displacement, normal)[:, None] - normal @ shifts.T)
    voters, starts = np.unique(candidates.proposal, return_index=True)
    votes = np.maximum(1 - np.minimum.reduceat(residual_m, starts) / _SHIFT_VOTE_WIDTH_M, 0)
    totals = (proposal.length_m[voters] @ votes) * (1 - _SHIFT_PENALTY_PER_M * np.hypot(*shifts.T))
    return np.array(shifts[totals.argmax()])


@kernel
def _run_viterbi(chain: Ints, length_m: Floats, starts: Ints, cost_m: Floats, displacement: Floats) -> Ints:
    """Select one of the candidates ``starts[p]:starts[p + 1]`` for each piece p, or -1, at the lowest cost per chain.

    Candidate c of piece p is state ``c + p``, and the state after the piece's last candidate means unmatched.
    """
    totals = np.empty(len(cost_m) + len(chain), np.float64)
    predecessors = np.empty(len(totals), np.int64)
    for piece in range(len(chain)):
        for candidate in range(starts[piece], starts[piece + 1] + 1):
            is_matched = candidate < starts[piece + 1]
            best_total, best_previous = 0.0, -1
            if piece > 0 and chain[piece] == chain[piece - 1]:
                for previous in range(starts[piece - 1], starts[piece] + 1):
                    total = totals[previous + piece - 1]
                    if is_matched != (previous < starts[piece]):
                        total += _MATCH_BOUNDARY_COST_M2
                    elif is_matched:
                        dx = displacement[candidate, 0] - displacement[previous, 0]
                        dy = displacement[candidate, 1] - displacement[previous, 1]
                        total += _DISPLACEMENT_CHANGE_COST_M * np.sqrt(dx * dx + dy * dy)
                    if best_previous < 0 or total < best_total:
                        best_total, best_previous = total, previous
            cost = cost_m[candidate] if is_matched else _UNMATCHED_COST_M
            totals[candidate + piece] = best_total + length_m[piece] * cost
            predecessors[candidate + piece] = best_previous
    selected, choice = np.empty(len(chain), np.int64), -1
    for piece in range(len(chain) - 1, -1, -1):
        if choice < 0:  # The last piece of a chain.
            choice = starts[piece]
            for candidate in range(starts[piece], starts[piece + 1] + 1):
                if totals[candidate + piece] < totals[choice + piece]:
                    choice = candidate
        selected[piece] = choice if choice < starts[piece + 1] else -1
        choice = predecessors[choice + piece]
    return selected


def _split_into_runs(selected: Ints, candidates: _Candidates, truth: Pieces, proposal: Pieces) -> list[Ints]:
    """Split the candidate indices `selected` wherever they are not consecutive in both graphs."""
    source, target = candidates.proposal[selected], candidates.truth[selected]
    is_boundary = (np.diff(source) != 1) | (np.diff(proposal.chain[source]) != 0) | (np.diff(truth.chain[target]) != 0)
    is_boundary |= np.abs(np.diff(truth.position_m[target])) > _MAX_RUN_STEP_M
    return np.split(selected, np.flatnonzero(is_boundary) + 1) if len(selected) else []


def _remove_claimed_pieces(run: Ints, candidates: _Candidates, truth_run: Ints) -> list[Ints]:
    """Split `run` into consecutive parts whose truth pieces span no piece that has a `truth_run`."""
    first, last = candidates.truth[run].min(), candidates.truth[run].max()
    is_claimed = truth_run[first : last + 1] >= 0
    if not is_claimed.any():
        return [run]
    run = run[~is_claimed[candidates.truth[run] - first]]
    claimed_counts = is_claimed.cumsum()[candidates.truth[run] - first]
    is_boundary = (np.diff(candidates.proposal[run]) != 1) | (np.diff(claimed_counts) != 0)
    return np.split(run, np.flatnonzero(is_boundary) + 1) if len(run) else []
