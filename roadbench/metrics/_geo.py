"""GEO (Biagioni and Eriksson, 2012): a maximum matching between samples along all roads of both graphs."""

import numpy as np

from roadbench._utils.jit import kernel
from roadbench._utils.typing import Floats, Ints
from roadbench.errors import GraphError
from roadbench.graph import RoadGraph
from roadbench.graph.spatial_index import Grid, build_point_grid, query_grid
from roadbench.graph.topology import build_adjacency, find_chains
from roadbench.metrics.coordinates import METRES_PER_DEGREE
from roadbench.metrics.parameters import GeoParameters
from roadbench.metrics.protocols import Protocol
from roadbench.metrics.results import GeoResult, compute_harmonic_mean

_MAX_SAMPLE_COUNT = 20_000_000  # Per graph.
_MAX_CANDIDATE_COUNT = 200_000_000  # Pairs of samples within the match radius.
_INITIAL_CANDIDATES_PER_SAMPLE = 8
_CELL_IN_MATCH_RADII = 2


def score_geo(truth: RoadGraph, proposal: RoadGraph, protocol: Protocol) -> GeoResult:
    """Compute GEO for a pair that is already in the protocol's frame."""
    parameters = protocol.geo
    assert parameters is not None
    truth_xy, proposal_xy = _sample_roads(truth, parameters), _sample_roads(proposal, parameters)
    radius_m = parameters.match_deg * METRES_PER_DEGREE
    grid = build_point_grid(truth_xy, _CELL_IN_MATCH_RADII * radius_m)
    capacity = _INITIAL_CANDIDATES_PER_SAMPLE * len(proposal_xy)
    start, candidates = _list_candidates(proposal_xy, truth_xy, grid, radius_m, capacity)
    if start[-1] > _MAX_CANDIDATE_COUNT:
        raise GraphError(
            f"The roads are too dense for GEO: over {_MAX_CANDIDATE_COUNT:,} pairs of samples are within "
            f"geo.match_deg={parameters.match_deg} at geo.step_deg={parameters.step_deg}. Check the graphs' units."
        )
    if start[-1] > capacity:
        start, candidates = _list_candidates(proposal_xy, truth_xy, grid, radius_m, int(start[-1]))
    truth_of_proposal, proposal_of_truth = _match_samples(start, candidates, len(truth_xy))
    is_true, is_found = truth_of_proposal >= 0, proposal_of_truth >= 0
    if len(truth_xy) and len(proposal_xy):
        precision, recall = float(is_true.mean()), float(is_found.mean())
    else:
        precision = recall = float(len(truth_xy) == len(proposal_xy))
    return GeoResult(
        precision, recall, compute_harmonic_mean(precision, recall), protocol.signature,
        found=truth_xy[is_found], missed=truth_xy[~is_found], false=proposal_xy[~is_true],
    )  # fmt: skip


def _sample_roads(graph: RoadGraph, parameters: GeoParameters) -> Floats:
    """Split each chain into equal arcs, ``round(length / step)`` of them, and return their midpoints."""
    if graph.is_empty:
        return np.empty((0, 2))
    chains = find_chains(build_adjacency(len(graph.nodes), graph.edges))
    offsets = chains.compute_offsets(graph.nodes)
    lengths = offsets[chains.start[1:] - 1]
    step_counts = lengths / (parameters.step_deg * METRES_PER_DEGREE)
    if step_counts.sum() > _MAX_SAMPLE_COUNT:
        raise GraphError(
            f"geo.step_deg={parameters.step_deg} gives {step_counts.sum():,.0f} samples; "
            f"the limit is {_MAX_SAMPLE_COUNT:,}. Increase it, or split the graph into tiles."
        )
    counts = (step_counts + 0.5).astype(np.int64)
    if not counts.any():  # If all chains are shorter than half a step, sample each of them.
        counts += 1
    return _interpolate_samples(graph.nodes[chains.nodes], chains.start, offsets, counts, int(counts.sum()))


@kernel
def _interpolate_samples(xy: Floats, start: Ints, offsets: Floats, counts: Ints, sample_count: int) -> Floats:
    """Return `counts` samples per chain. `xy` and `offsets` have a row per chain entry."""
    samples, row = np.empty((sample_count, 2), np.float64), 0
    for chain in range(len(counts)):
        entry, length = start[chain], offsets[start[chain + 1] - 1]
        for index in range(counts[chain]):
            offset = length * (index + 0.5) / counts[chain]
            while offsets[entry + 1] < offset:
                entry += 1
            fraction = (offset - offsets[entry]) / (offsets[entry + 1] - offsets[entry])
            for axis in range(2):
                samples[row, axis] = xy[entry, axis] + fraction * (xy[entry + 1, axis] - xy[entry, axis])
            row += 1
    return samples


@kernel
def _list_candidates(xy: Floats, truth_xy: Floats, grid: Grid, radius: float, capacity: int) -> tuple[Ints, Ints]:
    """List the truth samples within `radius` of each of `xy` in compressed sparse row form, each row's nearest first.

    Entries beyond `capacity` are counted but not stored. Counting stops above `_MAX_CANDIDATE_COUNT`.
    """
    start, candidates = np.zeros(len(xy) + 1, np.int64), np.empty(capacity, np.int64)
    count = 0
    for i in range(len(xy)):
        min_squared_distance = np.inf
        for entry in range(query_grid(grid, xy[i, 0], xy[i, 1], radius)):
            j = grid.candidates[entry]
            squared_distance = (xy[i, 0] - truth_xy[j, 0]) ** 2 + (xy[i, 1] - truth_xy[j, 1]) ** 2
            if squared_distance < radius * radius:
                if count < capacity:
                    candidates[count] = j
                    if squared_distance < min_squared_distance:
                        min_squared_distance = squared_distance
                        candidates[count], candidates[start[i]] = candidates[start[i]], j
                count += 1
        start[i + 1] = start[-1] = count
        if count > _MAX_CANDIDATE_COUNT:
            break
    return start, candidates


@kernel
def _match_samples(start: Ints, candidates: Ints, truth_count: int) -> tuple[Ints, Ints]:
    """Return a maximum matching as each proposal sample's and each truth sample's partner, or -1.

    Each phase grows breadth-first alternating trees from all unmatched proposal samples at once, and augments along
    one path per tree. A phase visits each sample at most once, and a phase without a path proves maximality.
    """
    proposal_count = len(start) - 1
    truth_of_proposal, proposal_of_truth = np.empty(proposal_count, np.int64), np.empty(truth_count, np.int64)
    visited_in, parent = np.zeros(truth_count, np.int64), np.empty(truth_count, np.int64)
    queue, root = np.empty(proposal_count, np.int64), np.empty(proposal_count, np.int64)
    for j in range(truth_count):
        proposal_of_truth[j] = -1
    for i in range(proposal_count):  # Nearest samples first, so that the unmatched ones lie at the errors.
        truth_of_proposal[i] = -1
        if start[i] < start[i + 1] and proposal_of_truth[candidates[start[i]]] < 0:
            truth_of_proposal[i], proposal_of_truth[candidates[start[i]]] = candidates[start[i]], i
    phase, has_augmented = 0, True
    while has_augmented:
        phase, has_augmented, front, back = phase + 1, False, 0, 0
        for i in range(proposal_count):
            if truth_of_proposal[i] < 0:
                queue[back] = root[i] = i
                back += 1
        while front < back:
            i = queue[front]
            front += 1
            for entry in range(start[i], start[i + 1]):
                if truth_of_proposal[root[i]] >= 0:
                    break
                j = candidates[entry]
                if visited_in[j] == phase:
                    continue
                visited_in[j], parent[j] = phase, i
                if proposal_of_truth[j] >= 0:
                    queue[back], root[proposal_of_truth[j]] = proposal_of_truth[j], root[i]
                    back += 1
                    continue
                has_augmented = True
                while j >= 0:
                    owner = proposal_of_truth[j] = parent[j]
                    truth_of_proposal[owner], j = j, truth_of_proposal[owner]
    return truth_of_proposal, proposal_of_truth
