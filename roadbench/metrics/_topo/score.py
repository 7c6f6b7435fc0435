"""TOPO of one pair of graphs, from the scores of its seeds."""

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Floats
from roadbench.errors import GraphError
from roadbench.graph import RoadGraph
from roadbench.metrics._topo.graph import LAT, LON, SeedLocations, TopoGraph, build_topo_graph
from roadbench.metrics._topo.matching import MatchingBuffers, allocate_matching_buffers, match_samples
from roadbench.metrics._topo.sampling import OVERFLOW, Samples, allocate_samples, sample_legacy, sample_within_radius
from roadbench.metrics._topo.seeds import generate_seeds, pair_seeds, prune_seeds
from roadbench.metrics.coordinates import METRES_PER_DEGREE, convert_from_degrees, convert_from_protocol_frame
from roadbench.metrics.protocols import Protocol
from roadbench.metrics.results import TopoResult, compute_harmonic_mean

# Buffer sizes, in samples per seed and graph.
_INITIAL_CAPACITY = 2048
_MAX_CAPACITY = 2**22
_CAPACITY_GROWTH_FACTOR = 4


def score_topo(truth: RoadGraph, proposal: RoadGraph, protocol: Protocol) -> TopoResult:
    """Compute TOPO for a pair that is already in the protocol's frame."""
    parameters, is_legacy = protocol.topo, protocol.is_legacy
    assert parameters is not None
    truth_graph, truth_adjacency = build_topo_graph(truth, is_legacy)
    proposal_graph, _ = build_topo_graph(proposal, is_legacy)
    seeds, on_truth = generate_seeds(truth_graph, truth_adjacency, proposal_graph, is_legacy)
    on_proposal = pair_seeds(seeds, on_truth, truth_graph, proposal_graph, parameters.match_deg, is_legacy)

    precisions, recalls = np.zeros(len(seeds)), np.zeros(len(seeds))
    next_seed, capacity = 0, _INITIAL_CAPACITY
    while next_seed < len(seeds):
        if capacity > _MAX_CAPACITY:
            raise GraphError(
                f"The roads are too dense for TOPO: the samples within topo.radius_deg={parameters.radius_deg} of one "
                f"seed, at topo.step_deg={parameters.step_deg}, exceed the buffer limit. Check the graphs' units."
            )
        next_seed = _compute_seed_scores(
            truth_graph, on_truth, allocate_samples(truth_graph, capacity),
            proposal_graph, on_proposal, allocate_samples(proposal_graph, capacity),
            allocate_matching_buffers(capacity), parameters.radius_deg, parameters.step_deg, parameters.match_deg,
            is_legacy, next_seed, precisions, recalls,
        )  # fmt: skip
        capacity *= _CAPACITY_GROWTH_FACTOR

    is_kept = prune_seeds(seeds, on_proposal, precisions, proposal_graph, is_legacy)
    if is_kept.any():
        precision, recall = float(precisions[is_kept].mean()), float(recalls[is_kept].sum() / len(seeds))
    else:
        precision = recall = float(not is_legacy and truth.is_empty and proposal.is_empty)
    if is_legacy:
        seed_xy = convert_from_degrees(seeds)
    else:
        seed_xy = np.column_stack((seeds[:, LON], -seeds[:, LAT])) * METRES_PER_DEGREE
    return TopoResult(
        precision, recall, compute_harmonic_mean(precision, recall), protocol.signature,
        convert_from_protocol_frame(seed_xy, protocol), on_proposal.arc >= 0, is_kept, precisions, recalls,
    )  # fmt: skip


@kernel
def _compute_seed_scores(
    truth: TopoGraph, on_truth: SeedLocations, truth_samples: Samples,
    proposal: TopoGraph, on_proposal: SeedLocations, proposal_samples: Samples,
    buffers: MatchingBuffers, radius_deg: float, step_deg: float, match_radius_deg: float,
    is_legacy: bool, first_seed: int, precisions: Floats, recalls: Floats,
) -> int:  # fmt: skip
    """Fill `precisions` and `recalls` from `first_seed` on. Return the seed that overflowed, or the seed count."""
    for seed in range(first_seed, len(precisions)):
        if on_proposal.arc[seed] < 0:
            continue
        truth_count = _sample_seed(truth, on_truth, seed, radius_deg, step_deg, is_legacy, truth_samples)
        proposal_count = _sample_seed(proposal, on_proposal, seed, radius_deg, step_deg, is_legacy, proposal_samples)
        if truth_count == OVERFLOW or proposal_count == OVERFLOW:
            return seed
        recall_match_count, precision_match_count = match_samples(
            proposal_samples, proposal_count, truth_samples, truth_count, match_radius_deg, buffers
        )
        if recall_match_count == OVERFLOW:
            return seed
        precisions[seed], recalls[seed] = precision_match_count / proposal_count, recall_match_count / truth_count
    return len(precisions)


@internal_kernel
def _sample_seed(
    graph: TopoGraph, locations: SeedLocations, seed: int, radius_deg: float, step_deg: float, is_legacy: bool,
    out: Samples,
) -> int:  # fmt: skip
    arc, to_tail, to_head = locations.arc[seed], locations.to_tail[seed], locations.to_head[seed]
    if is_legacy:
        return sample_legacy(graph, arc, to_tail, to_head, radius_deg, step_deg, out)
    return sample_within_radius(graph, arc, to_tail, to_head, radius_deg, step_deg, out)
