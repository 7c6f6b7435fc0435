"""APLS of one pair of graphs, from their matched control points."""

import math

import numpy as np

from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.graph import RoadGraph
from roadbench.metrics._apls.chain import ChainGraph, build_chain_graph, snap_to_chains
from roadbench.metrics._apls.dense import (
    CENTIMETRES_PER_METRE,
    DenseGraph,
    build_dense_graph,
    select_control_nodes,
    snap_to_nodes,
)
from roadbench.metrics._apls.shortest_paths import PathComparison, compare_paths
from roadbench.metrics.coordinates import convert_from_degrees, convert_from_protocol_frame
from roadbench.metrics.parameters import ChainAplsParameters, DenseAplsParameters
from roadbench.metrics.protocols import Protocol
from roadbench.metrics.results import AplsDirection, AplsResult, compute_harmonic_mean

_SCORE_DECIMALS = 12  # Rounding removes accumulated floating-point error, so that identical graphs score exactly 1.


def score_apls(truth: RoadGraph, proposal: RoadGraph, protocol: Protocol) -> AplsResult:
    """Compute APLS for a pair that is already in the protocol's frame."""
    parameters = protocol.apls
    assert parameters is not None
    if isinstance(parameters, ChainAplsParameters):
        truth_chains, proposal_chains = (
            build_chain_graph(graph, parameters, protocol.is_legacy) for graph in (truth, proposal)
        )
        forward = _score_chain_direction(truth_chains, proposal_chains, parameters, protocol)
        backward = _score_chain_direction(proposal_chains, truth_chains, parameters, protocol)
        score = compute_harmonic_mean(forward.score, backward.score)
    else:
        dense_truth, dense_proposal = build_dense_graph(truth), build_dense_graph(proposal)
        forward = _score_dense_direction(dense_truth, dense_proposal, parameters, protocol)
        backward = _score_dense_direction(dense_proposal, dense_truth, parameters, protocol)
        score = (forward.score + backward.score) / 2
    return AplsResult(score, forward, backward, protocol.signature)


def _score_chain_direction(
    source: ChainGraph, target: ChainGraph, parameters: ChainAplsParameters, protocol: Protocol
) -> AplsDirection:
    """Score all ordered pairs of control points that are connected in `source`.

    A pair that is unmatched or disconnected in `target` costs 1; those are counted exactly from the connected
    components. Only the length errors of the other pairs are sampled, above ``parameters.max_sources`` points.
    """
    snapped_points = snap_to_chains(source, target, parameters)
    is_matched = snapped_points.chain >= 0
    matched_indices = np.flatnonzero(is_matched)
    starts = np.arange(len(matched_indices))
    if is_sampled := len(starts) > parameters.max_sources:
        starts = np.sort(_generate_permutation(len(starts), parameters.seed)[: parameters.max_sources])
    source_points, target_points = source.control_points.take(matched_indices), snapped_points.take(matched_indices)
    paths = compare_paths(
        source.hierarchy, source_points, target.hierarchy, target_points, starts, 0.0, unordered_pairs=False
    )
    pair_count = _count_equal_label_pairs(source.chain_component[source.control_points.chain])
    shared_count = _count_equal_label_pairs(
        (source.chain_component[source_points.chain] << 32) + target.chain_component[target_points.chain]
    )
    if pair_count:
        mean_penalty = paths.penalty.sum() / max(paths.shared_count.sum(), 1)
        score = round(float(shared_count * (1 - mean_penalty) / pair_count), _SCORE_DECIMALS)
    else:  # The source is empty: the score is 1 if the target is empty too.
        score = float(not len(target.control_xy))
    control_xy = convert_from_protocol_frame(source.control_xy, protocol)
    worst_paths = _tabulate_worst_paths(paths, is_matched, starts, protocol.pixel_size_m)
    return AplsDirection(score, pair_count, is_sampled, control_xy, is_matched, worst_paths)


def _score_dense_direction(
    source: DenseGraph, target: DenseGraph, parameters: DenseAplsParameters, protocol: Protocol
) -> AplsDirection:
    """Score the unordered pairs that have an unmatched point or a path longer than ``parameters.min_path``."""
    nodes = select_control_nodes(source, target, parameters)
    lat_lon = source.lat_lon[nodes]
    matches = snap_to_nodes(lat_lon, _generate_permutation(len(nodes), parameters.seed), target, parameters)
    is_matched = matches >= 0
    source_points = source.node_points.take(nodes[is_matched])
    target_points = target.node_points.take(matches[is_matched])
    starts, min_length_cm = np.arange(len(source_points.chain)), CENTIMETRES_PER_METRE * parameters.min_path
    paths = compare_paths(
        source.hierarchy, source_points, target.hierarchy, target_points, starts, min_length_cm, unordered_pairs=True
    )
    pair_count = math.comb(len(nodes), 2) - math.comb(len(starts), 2) + int(paths.path_count.sum())
    score = float(paths.shared_count.sum() - paths.penalty.sum()) / pair_count if pair_count else math.nan
    control_xy = convert_from_protocol_frame(convert_from_degrees(lat_lon), protocol)
    worst_paths = _tabulate_worst_paths(paths, is_matched, starts, 1 / CENTIMETRES_PER_METRE)
    return AplsDirection(score, pair_count, False, control_xy, is_matched, worst_paths)


def _tabulate_worst_paths(paths: PathComparison, is_matched: Bools, starts: Ints, metres_per_unit: float) -> Floats:
    """Return a row (start index, end index, source length, target length) for each start that has a path error."""
    matched_indices = np.flatnonzero(is_matched)
    ends = matched_indices[paths.worst_end.astype(np.int64)]
    lengths_m = (paths.worst_source_length * metres_per_unit, paths.worst_target_length * metres_per_unit)
    table = np.array((matched_indices[starts], ends, *lengths_m), np.float64).T
    rows_with_error: Floats = table[table[:, 2] > 0]
    return rows_with_error


def _count_equal_label_pairs(labels: Ints) -> int:
    """Count the ordered pairs of distinct indices that have the same label."""
    sizes = np.unique(labels, return_counts=True)[1]
    return int((sizes * (sizes - 1)).sum())


def _generate_permutation(count: int, seed: int) -> Ints:
    """Permute ``range(count)`` by SplitMix64, which unlike NumPy's generators is the same in every release."""
    z = (np.arange(1, count + 1, dtype=np.uint64) + np.uint64(seed << 32 & (2**64 - 1))) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(z ^ (z >> np.uint64(31)))
