"""Sampling the roads that are reachable from a seed. Lengths are in degrees."""

import math
from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel
from roadbench._utils.typing import Floats, Ints
from roadbench.metrics._topo.graph import (
    HEADING_LAT,
    HEADING_LON,
    LAT,
    LENGTH,
    LON,
    LON_SCALE,
    SearchBuffers,
    TopoGraph,
    allocate_search_buffers,
    compute_distances,
    reset_search,
)

OVERFLOW = -1
"""Returned instead of a count when a buffer is too small."""

# Columns of `Samples.point` that follow those of a position.
SAMPLE_HEADING_LAT, SAMPLE_HEADING_LON = 3, 4

_STEP_COUNT_TOLERANCE = 1e-9


class Samples(NamedTuple):
    """The samples of one seed, and the work arrays that generate them.

    Attributes
    ----------
    point
        Each sample's position and unit heading.
    previous
        The preceding sample along the road, or -1. Matching uses it as a hint.
    previous_on_arc
        Legacy only: the sample last written on the same arc, or -1.
    covered_length
        Legacy only: the offset up to which each arc has been sampled.
    last_sample
        The most recent sample, or -1: by arc in `sample_legacy`, by node in `sample_within_radius`.
    queue, queue_distance
        Legacy only: rows of (node, parent node, last sample on the path), and their distances from the seed.
    """

    point: Floats
    previous: Ints
    previous_on_arc: Ints
    search: SearchBuffers
    covered_length: Floats
    last_sample: Ints
    queue: Ints
    queue_distance: Floats


def allocate_samples(graph: TopoGraph, capacity: int) -> Samples:
    """Allocate buffers for `capacity` samples on `graph`."""
    return Samples(
        point=np.empty((capacity, 5)),
        previous=np.empty(capacity, np.int64),
        previous_on_arc=np.empty(capacity, np.int64),
        search=allocate_search_buffers(graph),
        covered_length=np.zeros(len(graph.head)),
        last_sample=np.full(len(graph.head) + len(graph.start), -1),
        queue=np.empty((capacity, 3), np.int64),
        queue_distance=np.empty(capacity),
    )


@internal_kernel
def _write_sample(
    graph: TopoGraph, arc: int, u: int, v: int, fraction: float, out: Samples, row: int, previous: int
) -> None:
    """Write the sample at `fraction` of the way from node u to node v, with the heading of `arc`."""
    point, position = out.point, graph.position
    point[row, LAT] = position[v, LAT] * fraction + position[u, LAT] * (1 - fraction)
    point[row, LON] = position[v, LON] * fraction + position[u, LON] * (1 - fraction)
    point[row, LON_SCALE] = position[u, LON_SCALE] + fraction * (position[v, LON_SCALE] - position[u, LON_SCALE])
    point[row, SAMPLE_HEADING_LAT] = graph.arc[arc, HEADING_LAT]
    point[row, SAMPLE_HEADING_LON] = graph.arc[arc, HEADING_LON]
    out.previous[row] = previous


@internal_kernel
def sample_within_radius(
    graph: TopoGraph, seed_arc: int, to_tail: float, to_head: float, radius: float, step: float, out: Samples
) -> int:
    """Sample every point whose shortest distance from the seed is a multiple of `step` within `radius`.

    Returns the sample count, or `OVERFLOW`.
    """
    reached_count = compute_distances(graph, seed_arc, to_tail, to_head, radius, out.search)
    distance, max_step_index = out.search.distance, int(radius / step + _STEP_COUNT_TOLERANCE)
    seed_fraction = to_tail / graph.arc[seed_arc, LENGTH]
    _write_sample(graph, seed_arc, graph.tail[seed_arc], graph.head[seed_arc], seed_fraction, out, 0, -1)
    sample_count = 1
    # Iterations -2 and -1 sample the two parts of the seed's arc, each from the end behind the seed.
    for i in range(-2, reached_count):
        is_seed_pass = i < 0
        u = out.search.reached_nodes[i + 2 if is_seed_pass else i]
        for arc in range(graph.start[u], graph.start[u + 1]):
            v, length = graph.head[arc], graph.arc[arc, LENGTH]
            if (arc == seed_arc or arc == graph.reverse[seed_arc]) != is_seed_pass:
                continue
            if is_seed_pass:
                u_distance, max_offset, previous, first_step_index = -distance[u], length, 0, 1
            else:
                u_distance, previous, first_step_index = distance[u], out.last_sample[u], int(distance[u] / step) + 1
                # Beyond this offset, the path through v is shorter.
                max_offset = min(length, (length + distance[v] - u_distance) / 2)
            for step_index in range(first_step_index, min(max_step_index, int((u_distance + max_offset) / step)) + 1):
                if sample_count == len(out.previous):
                    return OVERFLOW
                _write_sample(graph, arc, u, v, (step_index * step - u_distance) / length, out, sample_count, previous)
                previous = sample_count
                sample_count += 1
            if distance[v] < np.inf and (is_seed_pass or distance[v] > u_distance):
                out.last_sample[v] = previous
    for i in range(reached_count):
        out.last_sample[out.search.reached_nodes[i]] = -1
    reset_search(out.search, reached_count)
    return sample_count


@internal_kernel
def sample_legacy(
    graph: TopoGraph, seed_arc: int, to_tail: float, to_head: float, radius: float, step: float, out: Samples
) -> int:
    """Sample as Sat2Graph does: the seed's whole arc, then a FIFO traversal that can revisit nodes.

    Returns the sample count, or `OVERFLOW`.
    """
    tail, head, capacity = graph.tail[seed_arc], graph.head[seed_arc], len(out.previous)
    sample_count, fraction, fraction_step = 0, 0.0, step / graph.arc[seed_arc, LENGTH]
    while fraction <= 1.0:
        if sample_count == capacity:
            return OVERFLOW
        _write_sample(graph, seed_arc, head, tail, fraction, out, sample_count, sample_count - 1)
        sample_count += 1
        fraction += fraction_step

    distance, queue = out.search.distance, out.queue
    queue[0, 0], queue[0, 1], queue[0, 2], out.queue_distance[0] = tail, -1, sample_count - 1, to_tail
    queue[1, 0], queue[1, 1], queue[1, 2], out.queue_distance[1] = head, -1, 0, to_head
    front, back, reached_count = 0, 2, 0
    while front < back:
        u, parent, parent_sample = queue[front, 0], queue[front, 1], queue[front, 2]
        u_distance, old_distance = out.queue_distance[front], distance[u]
        front += 1
        if u_distance > radius or old_distance <= u_distance:
            continue
        if old_distance == np.inf:
            out.search.reached_nodes[reached_count] = u
            reached_count += 1
        distance[u] = u_distance
        first_offset = step * math.ceil(u_distance / step) - u_distance
        for arc in range(graph.start[u], graph.start[u + 1]):
            v = graph.head[arc]
            if v == parent or v == tail or v == head:
                continue
            length, previous = graph.arc[arc, LENGTH], parent_sample
            if back == capacity or sample_count + length / step + 2 > capacity:
                return OVERFLOW
            if not old_distance + length < radius:  # Otherwise an earlier visit sampled the whole arc.
                min_offset, max_offset = out.covered_length[arc], length - out.covered_length[graph.reverse[arc]]
                offset, earlier_sample = first_offset, out.last_sample[arc]
                while offset < length:
                    fraction = offset / length
                    rounded_offset = length * fraction  # The original script compares this, with its rounding error.
                    if u_distance + rounded_offset > radius:
                        break
                    if rounded_offset >= min_offset:
                        if rounded_offset > max_offset:
                            break
                        _write_sample(graph, arc, u, v, fraction, out, sample_count, previous)
                        if not (
                            _is_duplicate_on_arc(out, sample_count, earlier_sample)
                            or (u == head and _is_duplicate_of_first(graph, seed_arc, arc, out, sample_count))
                        ):
                            out.previous_on_arc[sample_count] = out.last_sample[arc]
                            out.last_sample[arc] = previous = sample_count
                            sample_count += 1
                    offset += step
                out.covered_length[arc] = offset - step
            if u_distance + length <= radius and u_distance + length < distance[v]:
                queue[back, 0], queue[back, 1], queue[back, 2] = v, u, previous
                out.queue_distance[back] = u_distance + length
                back += 1

    for i in range(reached_count):
        u = out.search.reached_nodes[i]
        for arc in range(graph.start[u], graph.start[u + 1]):
            out.covered_length[arc], out.last_sample[arc] = 0.0, -1
    reset_search(out.search, reached_count)
    return sample_count


@internal_kernel
def _is_duplicate_on_arc(samples: Samples, row: int, earlier_row: int) -> bool:
    """Return whether sample `row` equals one in the `previous_on_arc` list that starts at `earlier_row`."""
    point = samples.point
    while earlier_row >= 0:
        if point[earlier_row, LAT] == point[row, LAT] and point[earlier_row, LON] == point[row, LON]:
            return True
        earlier_row = samples.previous_on_arc[earlier_row]
    return False


@internal_kernel
def _is_duplicate_of_first(graph: TopoGraph, seed_arc: int, arc: int, samples: Samples, row: int) -> bool:
    """Return whether sample `row` has the position of sample 0, and `arc` has the same vector as `seed_arc`."""
    tail, head, v, position = graph.tail[seed_arc], graph.head[seed_arc], graph.head[arc], graph.position
    is_equal = True
    for axis in range(2):
        is_equal &= samples.point[row, axis] == samples.point[0, axis]
        is_equal &= position[v, axis] - position[head, axis] == position[head, axis] - position[tail, axis]
    return is_equal
