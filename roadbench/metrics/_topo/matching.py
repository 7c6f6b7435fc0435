"""Maximum bipartite matching between proposal samples and truth samples ("marbles" and "holes" in the literature).

Both are generated in order along their roads, so most proposal samples match the truth sample that follows their
predecessor's match. Only the others query the grid and search for augmenting paths. The matching for recall
initialises the one for precision, which adds a shifted copy of each truth sample.

Indices in the inner loops are cast to uint64, which removes numba's check for negative indices.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from roadbench._utils.jit import internal_kernel
from roadbench._utils.typing import Floats, Ints
from roadbench.metrics._topo.graph import LAT, LON, LON_SCALE
from roadbench.metrics._topo.sampling import OVERFLOW, SAMPLE_HEADING_LAT, SAMPLE_HEADING_LON, Samples

_MAX_COSINE_DISTANCE = 0.29  # 1 - |cos| of the angle between headings: 44.8°.
_COPY_SHIFT_DEG = 1e-5  # Added to the latitude and longitude of each truth sample's copy.

_GRID_SIDE_CELLS = 32  # A power of two: cell indices wrap around.
_RADIUS_SAFETY_FACTOR = 1.001  # Covers rounding, and the variation of the longitude scale between samples.
_GRID_ORIGIN_OFFSET_DEG = 1.0  # Keeps grid coordinates positive, so that `int` rounds down.

# Buffer sizes. On overflow the caller retries with a larger sample capacity.
_SAMPLES_PER_CELL_ENTRY = 32
_MIN_ENTRIES_PER_CELL = 16
_CANDIDATES_PER_SAMPLE = 16

_EXHAUSTED = 2**62  # A value of `visited_by` that exceeds every sample index.


class MatchingBuffers(NamedTuple):
    """Work arrays of `match_samples`. The copy of truth sample j has the index ``j + truth_count``.

    Attributes
    ----------
    cell_size, cell_samples
        The truth samples in each grid cell.
    costs
        The match costs of one cell's samples.
    next_truth
        The following truth sample along the road, or -1.
    truth_of_proposal, proposal_of_truth
        The matching, with -1 for unmatched samples.
    candidates_begin, candidates_end, candidates
        Each proposal sample's range of feasible truth samples. It begins at -1 until it is computed.
    visited_by, parent, queue
        Breadth-first search state: the root that last visited each truth sample, the proposal sample from which it
        did, and the proposal samples to expand.
    """

    cell_size: Ints
    cell_samples: NDArray[np.uint32]
    costs: Floats
    next_truth: Ints
    truth_of_proposal: Ints
    proposal_of_truth: Ints
    candidates_begin: Ints
    candidates_end: Ints
    candidates: Ints
    visited_by: Ints
    parent: Ints
    queue: Ints


class _Problem(NamedTuple):
    """The truth sample count, the squared match radius, and the transform from degrees to grid cells."""

    truth_count: int
    max_cost: float
    origin_lat: float
    origin_lon: float
    cells_per_lat_deg: float
    cells_per_lon_deg: float


def allocate_matching_buffers(capacity: int) -> MatchingBuffers:
    """Allocate work arrays for `capacity` samples of each graph."""
    cell_count, cell_capacity = _GRID_SIDE_CELLS**2, capacity // _SAMPLES_PER_CELL_ENTRY + _MIN_ENTRIES_PER_CELL
    return MatchingBuffers(
        cell_size=np.zeros(cell_count, np.int64),
        cell_samples=np.empty((cell_count, cell_capacity), np.uint32),
        costs=np.empty(capacity),
        next_truth=np.empty(capacity, np.int64),
        truth_of_proposal=np.empty(capacity, np.int64),
        proposal_of_truth=np.empty(2 * capacity, np.int64),
        candidates_begin=np.empty(capacity, np.int64),
        candidates_end=np.empty(capacity, np.int64),
        candidates=np.empty(_CANDIDATES_PER_SAMPLE * capacity, np.int64),
        visited_by=np.empty(2 * capacity, np.int64),
        parent=np.empty(2 * capacity, np.int64),
        queue=np.empty(capacity, np.int64),
    )


@internal_kernel
def match_samples(
    proposal: Samples, proposal_count: int, truth: Samples, truth_count: int, radius_deg: float,
    buffers: MatchingBuffers,
) -> tuple[int, int]:  # fmt: skip
    """Return the sizes of the maximum matchings without and with the truth samples' copies; `OVERFLOW` on failure."""
    # A cell is twice as wide as the match radius and each truth sample is stored in the four nearest cells, so a
    # query reads one cell.
    cells_per_deg = 0.5 / (_RADIUS_SAFETY_FACTOR * radius_deg + _COPY_SHIFT_DEG)
    problem = _Problem(
        truth_count,
        radius_deg * radius_deg,
        truth.point[0, LAT] - _GRID_ORIGIN_OFFSET_DEG,
        truth.point[0, LON] - _GRID_ORIGIN_OFFSET_DEG,
        cells_per_deg,
        cells_per_deg * abs(truth.point[0, LON_SCALE]),
    )
    if not _index_truth_samples(truth, problem, buffers):
        return OVERFLOW, OVERFLOW
    size, candidate_count = _match_greedily(proposal, proposal_count, truth, problem, buffers)
    if size == OVERFLOW:
        return OVERFLOW, OVERFLOW
    for copy_count in range(2):
        size_without_copies = size
        added_count, candidate_count = _augment_matching(
            proposal, proposal_count, truth, problem, copy_count, buffers, candidate_count
        )
        if added_count == OVERFLOW:
            return OVERFLOW, OVERFLOW
        size += added_count
    return size_without_copies, size


@internal_kernel
def _compute_match_cost(proposal: Floats, proposal_index: int, truth: Floats, truth_index: int, shift: float) -> float:
    """Return the squared distance in degrees to a truth sample moved by `shift`, plus 1 if the headings differ."""
    i, j = uint64(proposal_index), uint64(truth_index)
    dlat = proposal[i, LAT] - (truth[j, LAT] + shift)
    dlon = (proposal[i, LON] - (truth[j, LON] + shift)) * proposal[i, LON_SCALE]
    cosine = (
        proposal[i, SAMPLE_HEADING_LAT] * truth[j, SAMPLE_HEADING_LAT]
        + proposal[i, SAMPLE_HEADING_LON] * truth[j, SAMPLE_HEADING_LON]
    )
    is_aligned = 1 - abs(cosine) < _MAX_COSINE_DISTANCE
    return float(dlat * dlat + dlon * dlon + (not is_aligned))


@internal_kernel
def _get_cell_index(row: int, column: int) -> np.uint64:
    return uint64((row & (_GRID_SIDE_CELLS - 1)) * _GRID_SIDE_CELLS + (column & (_GRID_SIDE_CELLS - 1)))


@internal_kernel
def _index_truth_samples(truth: Samples, problem: _Problem, buffers: MatchingBuffers) -> bool:
    """Fill the grid and `next_truth`, and mark all truth samples unmatched. Return False if a cell overflows."""
    for i in range(len(buffers.cell_size)):
        buffers.cell_size[i] = 0
    for j in range(problem.truth_count):
        row = int((truth.point[j, LAT] - problem.origin_lat) * problem.cells_per_lat_deg - 0.5)
        column = int((truth.point[j, LON] - problem.origin_lon) * problem.cells_per_lon_deg - 0.5)
        for corner in range(4):
            cell = _get_cell_index(row + (corner >> 1), column + (corner & 1))
            if buffers.cell_size[cell] == buffers.cell_samples.shape[1]:
                return False
            buffers.cell_samples[cell, uint64(buffers.cell_size[cell])] = j
            buffers.cell_size[cell] += 1
        buffers.proposal_of_truth[j] = buffers.proposal_of_truth[j + problem.truth_count] = buffers.next_truth[j] = -1
        if truth.previous[j] >= 0:
            buffers.next_truth[uint64(truth.previous[j])] = j
    return True


@internal_kernel
def _list_candidates(
    proposal: Samples, i: int, truth: Samples, problem: _Problem, copy_count: int, buffers: MatchingBuffers,
    candidate_count: int,
) -> int:  # fmt: skip
    """Append the feasible matches of proposal sample i to ``buffers.candidates``, and return its new length."""
    cell = _get_cell_index(
        int((proposal.point[i, LAT] - problem.origin_lat) * problem.cells_per_lat_deg),
        int((proposal.point[i, LON] - problem.origin_lon) * problem.cells_per_lon_deg),
    )
    buffers.candidates_begin[i] = candidate_count
    # Costs are stored in a separate loop: a store whose address depends on a cost would stall the following loads.
    for copy in range(copy_count + 1):
        for entry in range(buffers.cell_size[cell]):
            j = buffers.cell_samples[cell, entry]
            buffers.costs[entry] = _compute_match_cost(proposal.point, i, truth.point, j, copy * _COPY_SHIFT_DEG)
        for entry in range(buffers.cell_size[cell]):
            is_feasible = buffers.costs[entry] < problem.max_cost
            buffers.candidates[uint64(candidate_count)] = buffers.cell_samples[cell, entry] + copy * problem.truth_count
            candidate_count += is_feasible
    buffers.candidates_end[i] = candidate_count
    return candidate_count


@internal_kernel
def _match_greedily(
    proposal: Samples, proposal_count: int, truth: Samples, problem: _Problem, buffers: MatchingBuffers
) -> tuple[int, int]:
    """Build an initial matching. Return its size (or `OVERFLOW`) and the length of ``buffers.candidates``."""
    truth_of_proposal, proposal_of_truth = buffers.truth_of_proposal, buffers.proposal_of_truth
    size = candidate_count = 0
    for i in range(proposal_count):
        truth_of_proposal[i] = buffers.candidates_begin[i] = j = -1
        previous = proposal.previous[i]
        if previous >= 0 and truth_of_proposal[uint64(previous)] >= 0:
            j = buffers.next_truth[uint64(truth_of_proposal[uint64(previous)])]
        if (
            j < 0
            or proposal_of_truth[uint64(j)] >= 0
            or not _compute_match_cost(proposal.point, i, truth.point, j, 0.0) < problem.max_cost
        ):  # The hint failed: use the nearest unmatched candidate.
            if candidate_count + problem.truth_count >= len(buffers.candidates):
                return OVERFLOW, candidate_count
            candidate_count = _list_candidates(proposal, i, truth, problem, 0, buffers, candidate_count)
            j, min_cost = -1, np.inf
            for entry in range(buffers.candidates_begin[i], candidate_count):
                candidate = buffers.candidates[uint64(entry)]
                is_matched = proposal_of_truth[uint64(candidate)] >= 0
                cost = _compute_match_cost(proposal.point, i, truth.point, candidate, 0.0) + is_matched
                if cost < min_cost and cost < problem.max_cost:
                    j, min_cost = candidate, cost
        if j >= 0:
            truth_of_proposal[i], proposal_of_truth[uint64(j)] = j, i
            size += 1
    return size, candidate_count


@internal_kernel
def _augment_matching(
    proposal: Samples, proposal_count: int, truth: Samples, problem: _Problem, copy_count: int,
    buffers: MatchingBuffers, candidate_count: int,
) -> tuple[int, int]:  # fmt: skip
    """Search breadth-first for an augmenting path from each unmatched proposal sample.

    Returns the number of added matches (or `OVERFLOW`) and the length of ``buffers.candidates``.
    """
    truth_of_proposal, proposal_of_truth = buffers.truth_of_proposal, buffers.proposal_of_truth
    for j in range((copy_count + 1) * problem.truth_count):
        buffers.visited_by[j] = -1
    if copy_count:  # The cached candidate lists lack the copies.
        for i in range(proposal_count):
            buffers.candidates_begin[i] = -1
    added_count = 0
    for root in range(proposal_count):
        if truth_of_proposal[root] >= 0:
            continue
        buffers.queue[0], front, back, path_end = root, 0, 1, -1
        while front < back and path_end < 0:
            i = buffers.queue[uint64(front)]
            front += 1
            if buffers.candidates_begin[i] < 0:
                if candidate_count + 2 * problem.truth_count >= len(buffers.candidates):
                    return OVERFLOW, candidate_count
                candidate_count = _list_candidates(proposal, i, truth, problem, copy_count, buffers, candidate_count)
            for entry in range(buffers.candidates_begin[i], buffers.candidates_end[i]):
                j = buffers.candidates[uint64(entry)]
                if buffers.visited_by[uint64(j)] < root:
                    buffers.visited_by[uint64(j)], buffers.parent[uint64(j)] = root, i
                    if proposal_of_truth[uint64(j)] < 0:
                        path_end = j
                        break
                    buffers.queue[uint64(back)] = proposal_of_truth[uint64(j)]
                    back += 1
        if path_end < 0:  # No later augmenting path can pass through the visited truth samples either.
            for entry in range(1, back):
                buffers.visited_by[uint64(truth_of_proposal[uint64(buffers.queue[entry])])] = _EXHAUSTED
            continue
        added_count += 1
        while path_end >= 0:
            i = proposal_of_truth[uint64(path_end)] = buffers.parent[uint64(path_end)]
            truth_of_proposal[uint64(i)], path_end = path_end, truth_of_proposal[uint64(i)]
    return added_count, candidate_count
