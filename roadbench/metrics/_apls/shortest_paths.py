"""Many-to-many shortest path lengths on two graphs, compared as they are computed.

The nodes are chain endpoints; a control point is an offset along a chain. Nodes are contracted in order of
increasing degree, and each contraction adds shortcuts between the node's neighbours (a contraction hierarchy).
Distances from a source then take one upward and one downward sweep with no priority queue, and a batch of sources
shares each sweep in SIMD lanes. Memory is linear in the size of the graphs.
"""

from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Floats, Ints
from roadbench.graph.topology import Chains

_MAX_LANE_COUNT = 64
_LANE_ALIGNMENT = 16
# Nodes above this degree, which road graphs rarely reach, form an uncontracted core that is relaxed to convergence.
_MAX_CONTRACTED_DEGREE = 160
_INITIAL_ENTRIES_PER_CHAIN = 16
_MIN_CAPACITY = 64
_CAPACITY_GROWTH_FACTOR = 3
_OVERFLOW = -1
# A finite length for missing paths: their relative error then decreases with length, so the shortest ranks worst.
_MISSING_PATH_LENGTH = 1e30


class Hierarchy(NamedTuple):
    """A contraction hierarchy, with nodes numbered in contraction order.

    Attributes
    ----------
    chain_ends, chain_cost
        Each chain's (first, last) nodes and its (forward, backward) costs.
    link_start, link_head
        Links ``link_start[v]:link_start[v + 1]`` join node v to the higher-numbered nodes `link_head`.
    up_cost, down_cost
        Each link's cost towards its head and from its head.
    core_start
        The first node that was not contracted, or the node count.
    """

    chain_ends: Ints
    chain_cost: Floats
    link_start: Ints
    link_head: Ints
    up_cost: Floats
    down_cost: Floats
    core_start: int


class ControlPoints(NamedTuple):
    """Points on chains, with the costs from the chain's first node (`forward`) and back to it (`backward`)."""

    chain: Ints
    forward: Floats
    backward: Floats

    def take(self, indices: Ints) -> "ControlPoints":
        """Return the points at `indices`."""
        return ControlPoints(self.chain[indices], self.forward[indices], self.backward[indices])


class PathComparison(NamedTuple):
    """Statistics of the paths from each start point.

    Attributes
    ----------
    path_count, shared_count
        The number of paths in the source graph, and of those that also exist in the target graph.
    penalty
        The sum over shared paths of the relative length error, each clipped to 1.
    worst_end, worst_source_length, worst_target_length
        The end point and both lengths of the path with the largest error; 0 if no path has an error.
    """

    path_count: Floats
    shared_count: Floats
    penalty: Floats
    worst_end: Floats
    worst_source_length: Floats
    worst_target_length: Floats


class _NeighbourLists(NamedTuple):
    """Growable adjacency lists in one pool.

    Node v has the entries ``begin[v]:begin[v] + degree[v]`` of `neighbour` and of `cost` (outgoing, incoming).
    `entry_of` maps a neighbour to its entry in the list that `_prepare_list` indexed last.
    """

    begin: Ints
    degree: Ints
    capacity: Ints
    entry_of: Ints
    neighbour: Ints
    cost: Floats


def build_hierarchy(
    chains: Chains, forward_cost: Floats, backward_cost: Floats, max_degree: int = _MAX_CONTRACTED_DEGREE
) -> Hierarchy:
    """Contract the endpoints of `chains`, given each chain's cost in both directions."""
    chain_cost = np.column_stack((forward_cost, backward_cost))
    ends, link_start, link_head, up_cost, down_cost, core_start = _build_links(
        np.column_stack((chains.first, chains.last)), chain_cost, max_degree
    )
    return Hierarchy(ends, chain_cost, link_start, link_head, up_cost, down_cost, core_start)


def compare_paths(
    source: Hierarchy, source_points: ControlPoints, target: Hierarchy, target_points: ControlPoints,
    starts: Ints, min_length: float, unordered_pairs: bool,
) -> PathComparison:  # fmt: skip
    """Compare the paths between `source_points` with those between the corresponding `target_points`.

    Paths begin at the ascending point indices `starts`. Those no longer than `min_length` in the source are
    skipped, as are paths to a lower index if `unordered_pairs`.
    """
    return PathComparison(
        *_compare_paths(source, source_points, target, target_points, starts, float(min_length), unordered_pairs)
    )


@kernel
def _build_links(chain_ends: Ints, chain_cost: Floats, max_degree: int) -> tuple[Ints, Ints, Ints, Floats, Floats, int]:
    """Return the fields of `Hierarchy` other than `chain_cost`."""
    index_limit = 0
    for chain in range(len(chain_ends)):
        index_limit = max(index_limit, chain_ends[chain, 0] + 1, chain_ends[chain, 1] + 1)
    compact_id = np.zeros(index_limit, np.int64)  # 1-based; 0 is unassigned.
    ends = np.empty((len(chain_ends), 2), np.int64)
    node_count = 0
    for chain in range(len(ends)):
        for side in range(2):
            if not compact_id[chain_ends[chain, side]]:
                node_count += 1
                compact_id[chain_ends[chain, side]] = node_count
            ends[chain, side] = compact_id[chain_ends[chain, side]] - 1

    capacity = _INITIAL_ENTRIES_PER_CHAIN * len(ends) + _MIN_CAPACITY
    while True:
        rank, link_start = np.zeros(node_count, np.int64), np.zeros(node_count + 1, np.int64)
        link_head = np.empty(capacity, np.int64)
        up_cost, down_cost = np.empty(capacity, np.float64), np.empty(capacity, np.float64)
        lists = _NeighbourLists(
            np.zeros(node_count, np.int64),
            np.zeros(node_count, np.int64),
            np.zeros(node_count, np.int64),
            np.zeros(node_count, np.int64),
            np.empty(capacity, np.int64),
            np.empty((capacity, 2), np.float64),
        )
        bucket_top, bucket_entries = np.zeros(max_degree + 1, np.int64), np.empty((capacity, 2), np.int64)
        core_start = _contract_nodes(
            ends, chain_cost, lists, bucket_top, bucket_entries, rank, link_start, link_head, up_cost, down_cost
        )
        if core_start != _OVERFLOW:
            break
        capacity *= _CAPACITY_GROWTH_FACTOR

    for link in range(link_start[node_count]):
        link_head[link] = rank[link_head[link]] - 1
    for chain in range(len(ends)):
        ends[chain, 0], ends[chain, 1] = rank[ends[chain, 0]] - 1, rank[ends[chain, 1]] - 1
    return ends, link_start, link_head, up_cost, down_cost, core_start


@internal_kernel
def _prepare_list(lists: _NeighbourLists, node: int, extra_count: int, pool_size: int) -> int:
    """Reserve `extra_count` entries for `node` and index its neighbours. Return the new pool size or `_OVERFLOW`."""
    begin, degree = lists.begin[node], lists.degree[node]
    if degree + extra_count > lists.capacity[node]:
        lists.capacity[node] = 2 * degree + extra_count + 2
        if pool_size + lists.capacity[node] > len(lists.neighbour):
            return _OVERFLOW
        for i in range(degree):
            lists.neighbour[pool_size + i] = lists.neighbour[begin + i]
            for direction in range(2):
                lists.cost[pool_size + i, direction] = lists.cost[begin + i, direction]
        lists.begin[node] = pool_size
        pool_size += lists.capacity[node]
    for entry in range(lists.begin[node], lists.begin[node] + degree):
        lists.entry_of[lists.neighbour[entry]] = entry
    return pool_size


@internal_kernel
def _add_neighbour(lists: _NeighbourLists, node: int, neighbour: int, outgoing: float, incoming: float) -> None:
    """Append `neighbour` to the prepared list of `node`, or lower its costs if it is already listed."""
    begin, entry = lists.begin[node], lists.entry_of[neighbour]
    if begin <= entry < begin + lists.degree[node] and lists.neighbour[entry] == neighbour:
        if outgoing < lists.cost[entry, 0]:
            lists.cost[entry, 0] = outgoing
        if incoming < lists.cost[entry, 1]:
            lists.cost[entry, 1] = incoming
    else:
        entry = lists.entry_of[neighbour] = begin + lists.degree[node]
        lists.neighbour[entry], lists.cost[entry, 0], lists.cost[entry, 1] = neighbour, outgoing, incoming
        lists.degree[node] += 1


@internal_kernel
def _contract_nodes(
    ends: Ints, chain_cost: Floats, lists: _NeighbourLists, bucket_top: Ints, bucket_entries: Ints,
    rank: Ints, link_start: Ints, link_head: Ints, up_cost: Floats, down_cost: Floats,
) -> int:  # fmt: skip
    """Fill `rank` (1-based) and the links. Return the number of contracted nodes, or `_OVERFLOW`."""
    pool_size = 0
    for chain in range(len(ends)):
        for side in range(2):
            node, neighbour = ends[chain, side], ends[chain, 1 - side]
            if node != neighbour:
                pool_size = _prepare_list(lists, node, 1, pool_size)
                if pool_size == _OVERFLOW:
                    return _OVERFLOW
                _add_neighbour(lists, node, neighbour, chain_cost[chain, side], chain_cost[chain, 1 - side])

    # A bucket queue with one linked stack per degree. An entry is (node, next entry), and entry 0 is the terminator.
    entry_count = 1
    for node in range(len(rank)):
        degree = lists.degree[node]
        if degree < len(bucket_top):
            bucket_entries[entry_count, 0], bucket_entries[entry_count, 1] = node, bucket_top[degree]
            bucket_top[degree] = entry_count
            entry_count += 1

    ranked_count = link_count = min_degree = next_core_node = 0
    core_start = len(rank)
    while ranked_count < len(rank):
        if min_degree == len(bucket_top):  # All remaining nodes exceed the maximum degree.
            core_start = min(core_start, ranked_count)
            node = next_core_node
            next_core_node += 1
        elif bucket_top[min_degree]:
            top = bucket_top[min_degree]
            node, bucket_top[min_degree] = bucket_entries[top, 0], bucket_entries[top, 1]
            if lists.degree[node] != min_degree:  # A stale entry.
                continue
        else:
            min_degree += 1
            continue
        if rank[node]:
            continue
        if max(link_count, entry_count) + lists.degree[node] > len(link_head):
            return _OVERFLOW

        first_link = link_count
        for entry in range(lists.begin[node], lists.begin[node] + lists.degree[node]):
            if not rank[lists.neighbour[entry]]:
                link_head[link_count] = lists.neighbour[entry]
                up_cost[link_count], down_cost[link_count] = lists.cost[entry, 0], lists.cost[entry, 1]
                link_count += 1
        ranked_count += 1
        rank[node], link_start[ranked_count] = ranked_count, link_count
        if ranked_count > core_start:
            continue

        # In each neighbour's list, replace the node with shortcuts to its other neighbours.
        for link in range(first_link, link_count):
            neighbour = link_head[link]
            pool_size = _prepare_list(lists, neighbour, link_count - first_link, pool_size)
            if pool_size == _OVERFLOW:
                return _OVERFLOW
            lists.degree[neighbour] -= 1
            removed, last = lists.entry_of[node], lists.begin[neighbour] + lists.degree[neighbour]
            lists.neighbour[removed], lists.entry_of[lists.neighbour[last]] = lists.neighbour[last], removed
            lists.cost[removed, 0], lists.cost[removed, 1] = lists.cost[last, 0], lists.cost[last, 1]
            for other_link in range(first_link, link_count):
                if other_link != link:
                    outgoing, incoming = down_cost[link] + up_cost[other_link], down_cost[other_link] + up_cost[link]
                    _add_neighbour(lists, neighbour, link_head[other_link], outgoing, incoming)
            degree = lists.degree[neighbour]
            if degree < len(bucket_top):
                bucket_entries[entry_count, 0], bucket_entries[entry_count, 1] = neighbour, bucket_top[degree]
                bucket_top[degree] = entry_count
                entry_count += 1
                min_degree = min(min_degree, degree)
    return core_start


@internal_kernel
def _relax_link(distances: Floats, to_node: int, from_node: int, cost: float) -> None:
    for lane in range(distances.shape[1]):
        candidate, current = distances[from_node, lane] + cost, distances[to_node, lane]
        distances[to_node, lane] = candidate if candidate < current else current


@internal_kernel
def _compute_node_distances(
    graph: Hierarchy, points: ControlPoints, starts: Ints, distances: Floats, is_reached: Ints
) -> None:
    """Set ``distances[v, lane]`` to the distance from point ``starts[lane]`` to node v."""
    node_count = len(graph.link_start) - 1
    for node in range(node_count):
        is_reached[node] = 0
        for lane in range(distances.shape[1]):
            distances[node, lane] = np.inf
    for lane in range(len(starts)):
        chain = points.chain[starts[lane]]
        first, last = graph.chain_ends[chain, 0], graph.chain_ends[chain, 1]
        distances[first, lane] = points.backward[starts[lane]]
        distances[last, lane] = min(distances[last, lane], graph.chain_cost[chain, 0] - points.forward[starts[lane]])
        is_reached[first] = is_reached[last] = 1

    for node in range(graph.core_start):  # The upward sweep.
        if is_reached[node]:
            for link in range(graph.link_start[node], graph.link_start[node + 1]):
                is_reached[graph.link_head[link]] = 1
                _relax_link(distances, graph.link_head[link], node, graph.up_cost[link])

    has_changed = graph.core_start < node_count
    while has_changed:  # Bellman-Ford on the core.
        has_changed = False
        for node in range(graph.core_start, node_count):
            for link in range(graph.link_start[node], graph.link_start[node + 1]):
                head, up, down = graph.link_head[link], graph.up_cost[link], graph.down_cost[link]
                for lane in range(distances.shape[1]):
                    to_node, to_head = distances[node, lane], distances[head, lane]
                    has_changed |= (to_node + up < to_head) | (to_head + down < to_node)
                    distances[head, lane] = to_node + up if to_node + up < to_head else to_head
                    distances[node, lane] = to_head + down if to_head + down < to_node else to_node

    for node in range(graph.core_start - 1, -1, -1):  # The downward sweep.
        for link in range(graph.link_start[node], graph.link_start[node + 1]):
            _relax_link(distances, node, graph.link_head[link], graph.down_cost[link])


@internal_kernel
def _load_origins(points: ControlPoints, starts: Ints, origins: Floats) -> None:
    """Set column `lane` of `origins` to the (chain, forward, backward) of point ``starts[lane]``."""
    for lane in range(len(starts)):
        point = starts[lane]
        origins[0, lane], origins[1, lane] = points.chain[point], points.forward[point]
        origins[2, lane] = points.backward[point]


@internal_kernel
def _compute_path_lengths(
    graph: Hierarchy, points: ControlPoints, end: int, distances: Floats, origins: Floats, lengths: Floats
) -> None:
    """Set `lengths` to the distance from each lane's origin to point `end`."""
    chain, forward, backward = points.chain[end], points.forward[end], points.backward[end]
    first, last = graph.chain_ends[chain, 0], graph.chain_ends[chain, 1]
    from_last = graph.chain_cost[chain, 1] - backward
    for lane in range(len(lengths)):
        via_first, via_last = distances[first, lane] + forward, distances[last, lane] + from_last
        via_node = via_first if via_first < via_last else via_last
        direct_forward, direct_backward = forward - origins[1, lane], origins[2, lane] - backward
        direct = direct_forward if direct_forward > direct_backward else direct_backward
        lengths[lane] = direct if (origins[0, lane] == chain) & (direct < via_node) else via_node


@kernel
def _compare_paths(
    source: Hierarchy, source_points: ControlPoints, target: Hierarchy, target_points: ControlPoints,
    starts: Ints, min_length: float, unordered_pairs: bool,
) -> Floats:  # fmt: skip
    """Return one row per field of `PathComparison`, and one column per start."""
    result = np.zeros((6, len(starts)), np.float64)
    lane_count = min(_MAX_LANE_COUNT, (len(starts) + _LANE_ALIGNMENT - 1) // _LANE_ALIGNMENT * _LANE_ALIGNMENT)
    source_distances = np.empty((len(source.link_start), lane_count), np.float64)
    target_distances = np.empty((len(target.link_start), lane_count), np.float64)
    source_origins, target_origins = np.zeros((3, lane_count), np.float64), np.zeros((3, lane_count), np.float64)
    source_lengths, target_lengths = np.empty(lane_count, np.float64), np.empty(lane_count, np.float64)
    errors = np.empty(lane_count, np.float64)
    is_reached = np.empty(max(len(source.link_start), len(target.link_start)), np.int64)
    for begin in range(0, len(starts), _MAX_LANE_COUNT):
        batch = starts[begin : begin + _MAX_LANE_COUNT]
        _compute_node_distances(source, source_points, batch, source_distances, is_reached)
        _compute_node_distances(target, target_points, batch, target_distances, is_reached)
        _load_origins(source_points, batch, source_origins)
        _load_origins(target_points, batch, target_origins)
        path_count, shared_count = np.zeros(lane_count, np.float64), np.zeros(lane_count, np.float64)
        penalty, max_error = np.zeros(lane_count, np.float64), np.zeros(lane_count, np.float64)
        for end in range(batch[0] + 1 if unordered_pairs else 0, len(source_points.chain)):
            _compute_path_lengths(source, source_points, end, source_distances, source_origins, source_lengths)
            _compute_path_lengths(target, target_points, end, target_distances, target_origins, target_lengths)
            if end <= batch[-1] and (unordered_pairs or end >= batch[0]):
                for lane in range(len(batch)):
                    if batch[lane] == end or (unordered_pairs and batch[lane] > end):
                        source_lengths[lane] = np.inf
            new_maximum_count = 0
            for lane in range(lane_count):  # No branches, so that it vectorises.
                length, target_length = source_lengths[lane], target_lengths[lane]
                is_counted = (length < np.inf) & (length > min_length)
                is_shared = is_counted & (target_length < np.inf)
                finite_length = target_length if is_shared else _MISSING_PATH_LENGTH
                error = abs(finite_length - length) / length if is_counted else 0.0
                path_count[lane] += 1.0 if is_counted else 0.0
                shared_count[lane] += 1.0 if is_shared else 0.0
                penalty[lane] += (error if error < 1.0 else 1.0) if is_shared else 0.0
                errors[lane] = error
                new_maximum_count += error > max_error[lane]
            if new_maximum_count:
                for lane in range(len(batch)):
                    if errors[lane] > max_error[lane]:
                        max_error[lane], result[3, begin + lane] = errors[lane], end
                        result[4, begin + lane], result[5, begin + lane] = source_lengths[lane], target_lengths[lane]
        for lane in range(len(batch)):
            result[0, begin + lane], result[1, begin + lane] = path_count[lane], shared_count[lane]
            result[2, begin + lane] = penalty[lane]
    return result
