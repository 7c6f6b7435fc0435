"""Removing road that only repeats other road: loose components, spurs and loops within a radius of the rest.

A point is *covered* by the roads within the radius. Coverage is tested at samples `_SAMPLES_PER_RADIUS` to a radius.
Graphs must have no zero-length edges or isolated nodes. Their order breaks ties, so pass them in canonical form.
"""

import math
from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.graph.geometry import compact_graph
from roadbench.graph.road_graph import RoadGraph
from roadbench.graph.spatial_index import Grid, build_segment_grid, project_to_segment, query_grid
from roadbench.graph.topology import Chains, build_adjacency, find_chains, label_components

_SAMPLES_PER_RADIUS = 4
_CELL_IN_RADII = 3
_LENGTH_DECIMALS = 6  # Rounding keeps floating-point error from ordering equal lengths.
# A loose component is redundant if its uncovered length is within both limits.
_MAX_UNCOVERED_FRACTION = 0.5
_MAX_UNCOVERED_LENGTH_IN_RADII = 4
# A road repeats another if it is at most this factor longer, after adding a radius at each end.
_MAX_STRETCH = 1.2
_DENSITY_RADIUS_IN_RADII = 1.5
# At a U-turn, the points an arm's length before and after it are at most the width apart.
_U_TURN_ARM_IN_RADII, _U_TURN_WIDTH_IN_RADII = 3, 1.5
_INITIAL_INDEXED_COMPONENT_COUNT = 256
_INDEX_GROWTH_FACTOR = 16


class _Groups(NamedTuple):
    """Segments grouped into components or chains. Group g has the rows ``start[g]:start[g + 1]``."""

    start: Ints
    length: Floats
    a: Floats
    b: Floats


class _Cover(NamedTuple):
    """A spatial index of segments, with the group of each."""

    grid: Grid
    group: Ints
    a: Floats
    b: Floats


def drop_redundant_components(graph: RoadGraph, radius_m: float, touch_m: float) -> RoadGraph:
    """Drop the connected components that repeat others. Returns `graph` itself if there are none.

    1. A component is dropped if a single, much shorter one covers all of it, as a road covers a ladder around it.
    2. From the longest down, a component is dropped if the longer ones that were kept cover most of it. One that has a
       dead end within `touch_m` of them can be a side road, and is dropped only if they cover all of it.
    """
    node_labels = label_components(len(graph.nodes), graph.edges)
    labels = ((node_labels == np.arange(len(node_labels))).cumsum() - 1)[node_labels[graph.edges[:, 0]]]
    if not labels.any():
        return graph
    lengths_m = np.bincount(labels, graph.edge_lengths_m).round(_LENGTH_DECIMALS)
    order = np.argsort(-lengths_m, kind="stable")
    ranks = order.argsort()[labels]
    edge_order = np.argsort(ranks, kind="stable")
    edges, ranks = graph.edges[edge_order], ranks[edge_order]
    components = _group_segments(graph.nodes, edges, ranks, lengths_m[order])
    is_dead_end = np.bincount(edges.ravel())[edges] == 1

    is_kept = np.ones(len(order), bool)
    # The index grows in steps and omits what was dropped, so a dense swarm of pieces is never compared with itself.
    indexed_count = _INITIAL_INDEXED_COMPONENT_COUNT
    is_long = components.length > 2 * radius_m
    cover = _build_cover(components, ranks, (is_long | (len(order) <= indexed_count))[ranks], radius_m)
    _drop_inflated_components(components, cover, radius_m, is_kept)  # 1
    while True:  # 2
        if len(order) > _INITIAL_INDEXED_COMPONENT_COUNT:
            cover = _build_cover(components, ranks, is_kept[ranks] & (ranks < indexed_count), radius_m)
        is_complete = indexed_count >= len(order)
        _drop_covered_components(components, is_dead_end, cover, radius_m, touch_m, indexed_count, is_kept)
        if is_complete:
            return graph if is_kept.all() else compact_graph(graph.nodes, edges[is_kept[ranks]])
        indexed_count *= _INDEX_GROWTH_FACTOR


def drop_redundant_chains(graph: RoadGraph, radius_m: float) -> RoadGraph:
    """Drop the chains that no route needs and that their component covers. Returns `graph` itself if there are none.

    No route needs a spur, a loop on one junction, or a chain with a detour of about its length. Chains with the least
    road around them go first, so the middle one of several parallel roads stays. Dropping chains merges others, so the
    caller must repeat the call until nothing changes.
    """
    if graph.is_empty:
        return graph
    arcs = build_adjacency(len(graph.nodes), graph.edges)
    node_labels, degree = label_components(len(graph.nodes), graph.edges), arcs.degree
    node_order = np.argsort(node_labels, kind="stable")  # Makes each component's chains consecutive.
    paths = find_chains(arcs, order=node_order)
    if len(u_turns := _find_u_turns(graph.nodes, paths, degree, radius_m)):
        # Treat a U-turn as a junction, so that either side of it can cover the other.
        degree[u_turns] = 3
        paths = find_chains(arcs, degree != 2, node_order)
    if degree.max() <= 2:
        return graph
    edges = paths.build_edges(np.ones(len(paths.nodes), bool))
    chain_indices = np.arange(len(paths.start) - 1).repeat(np.diff(paths.start) - 1)
    chains = _group_segments(graph.nodes, edges, chain_indices, paths.compute_lengths(graph.nodes))
    ends, is_kept = np.column_stack((paths.first, paths.last)), np.ones(len(chains.length), bool)
    component_indices = np.concatenate(([0], (np.diff(node_labels[ends[:, 0]]) != 0).cumsum()))
    bounds = component_indices.searchsorted(component_indices[:, None] + (0, 1))  # The chains of the same component.
    # The junction alone covers a short spur or loop. Removing these needs no index, however dense they are.
    is_spur, is_loop = degree[ends].min(axis=1) == 1, ends[:, 0] == ends[:, 1]
    reaches_m = np.where(is_loop, chains.length / 2, chains.length).round(_LENGTH_DECIMALS)
    is_stub = (is_spur | is_loop) & (degree[ends].max(axis=1) > 2) & (reaches_m <= radius_m)
    stubs = np.flatnonzero(is_stub)
    _drop_stubs(stubs[np.argsort(reaches_m[stubs], kind="stable")], ends, degree, is_kept)

    cover = _build_cover(chains, chain_indices, is_kept[chain_indices], radius_m)
    densities = _compute_candidate_densities(chains, ends, bounds, degree, cover, radius_m, is_kept)
    if len(candidates := np.flatnonzero(densities >= 0)):
        order = np.lexsort(np.round((-chains.length[candidates], densities[candidates]), _LENGTH_DECIMALS))
        incidence = _build_incidence(ends, len(degree))
        _drop_covered_chains(candidates[order], chains, ends, bounds, degree, incidence, cover, radius_m, is_kept)
    return graph if is_kept.all() else compact_graph(graph.nodes, edges[is_kept[chain_indices]])


def _find_u_turns(xy: Floats, paths: Chains, degree: Ints, radius_m: float) -> Ints:
    """Return the nodes at which a chain turns back along itself."""
    offsets_m, chain_indices = paths.compute_offsets(xy), paths.chain_indices
    chain_lengths_m = offsets_m[paths.start[1:] - 1]
    lengths_m, origins_m = chain_lengths_m[chain_indices], (chain_lengths_m + 1).cumsum() - chain_lengths_m
    origins_m, is_ring = origins_m[chain_indices], (degree[paths.first] == 2)[chain_indices]
    # A ring's first node is arbitrary, so its arms wrap around.
    arms_m = np.where(is_ring, lengths_m / 4, np.minimum(offsets_m, lengths_m - offsets_m))
    arms_m = np.minimum(arms_m, _U_TURN_ARM_IN_RADII * radius_m)
    arm_ends_m = np.array((offsets_m - arms_m, offsets_m + arms_m))
    arm_ends_m[:, is_ring] %= lengths_m[is_ring]
    behind, ahead = np.interp(origins_m + arm_ends_m, origins_m + offsets_m, xy[paths.nodes] @ (1, 1j))
    turns: Ints = paths.nodes[(arms_m >= 2 * radius_m) & (np.abs(ahead - behind) <= _U_TURN_WIDTH_IN_RADII * radius_m)]
    return turns


def _group_segments(xy: Floats, edges: Ints, sorted_groups: Ints, lengths: Floats) -> _Groups:
    return _Groups(sorted_groups.searchsorted(np.arange(len(lengths) + 1)), lengths, xy[edges[:, 0]], xy[edges[:, 1]])


def _build_cover(groups: _Groups, segment_groups: Ints, is_indexed: Bools, radius_m: float) -> _Cover:
    a, b = groups.a[is_indexed], groups.b[is_indexed]
    return _Cover(build_segment_grid(a, b, _CELL_IN_RADII * radius_m), segment_groups[is_indexed], a, b)


def _build_incidence(ends: Ints, node_count: int) -> tuple[Ints, Ints]:
    """List the chains that end at each node, in compressed sparse row form."""
    order = np.argsort(ends.ravel(), kind="stable")
    return ends.ravel()[order].searchsorted(np.arange(node_count + 1)), order // 2


@internal_kernel
def _project_to_cover(cover: _Cover, segment: int, x: float, y: float) -> float:
    """Return the distance from (x, y) to a segment of `cover`."""
    x0, y0 = cover.a[segment, 0], cover.a[segment, 1]
    return project_to_segment(x - x0, y - y0, cover.b[segment, 0] - x0, cover.b[segment, 1] - y0)[0]


@internal_kernel
def _find_cover(cover: _Cover, x: float, y: float, radius: float, is_kept: Bools, low: int, high: int) -> int:
    """Return a segment within `radius` of (x, y) whose group is kept and in ``range(low, high)``, or -1."""
    for entry in range(query_grid(cover.grid, x, y, radius)):
        segment: int = cover.grid.candidates[entry]
        group = cover.group[segment]
        if low <= group < high and is_kept[group] and _project_to_cover(cover, segment, x, y) <= radius:
            return segment
    return -1


@internal_kernel
def _get_sample(groups: _Groups, row: int, fraction: float) -> tuple[float, float]:
    x, y = groups.a[row, 0], groups.a[row, 1]
    return x + fraction * (groups.b[row, 0] - x), y + fraction * (groups.b[row, 1] - y)


@internal_kernel
def _get_segment_length(groups: _Groups, row: int) -> float:
    return math.sqrt((groups.b[row, 0] - groups.a[row, 0]) ** 2 + (groups.b[row, 1] - groups.a[row, 1]) ** 2)


@internal_kernel
def _is_covered(
    groups: _Groups, group: int, max_uncovered: float, cover: _Cover, radius: float, is_kept: Bools, low: int, high: int
) -> bool:
    """Return whether the kept groups in ``range(low, high)`` cover all but `max_uncovered` of the length of `group`."""
    uncovered, segment = 0.0, -1
    for row in range(groups.start[group], groups.start[group + 1]):
        length = _get_segment_length(groups, row)
        step_count = int(length / radius * _SAMPLES_PER_RADIUS) + 1
        for step in range(step_count + 1):
            x, y = _get_sample(groups, row, step / step_count)
            if segment < 0 or _project_to_cover(cover, segment, x, y) > radius:
                segment = _find_cover(cover, x, y, radius, is_kept, low, high)
            if segment < 0:
                uncovered += length / step_count * (1.0 if 0 < step < step_count else 0.5)
                if uncovered > max_uncovered:
                    return False
    return True


@kernel
def _drop_inflated_components(components: _Groups, cover: _Cover, radius: float, is_kept: Bools) -> None:
    """Apply rule 1 of `drop_redundant_components`. Components shorter than a diameter cover nothing."""
    others, listed_by = np.empty(len(is_kept), np.int64), np.zeros(len(is_kept), np.int64)
    for component in range(len(is_kept)):
        max_length = components.length[component] / _MAX_STRETCH - 2 * radius
        if max_length <= 2 * radius:
            break
        x, y = _get_sample(components, components.start[component], 0.0)
        other_count = 0
        for entry in range(query_grid(cover.grid, x, y, radius)):
            other = cover.group[cover.grid.candidates[entry]]
            if 2 * radius < components.length[other] < max_length and listed_by[other] <= component:
                others[other_count], listed_by[other] = other, component + 1
                other_count += 1
        for other in others[:other_count]:
            if _is_covered(components, component, 0.0, cover, radius, is_kept, other, other + 1):
                is_kept[component] = False
                break


@kernel
def _drop_covered_components(
    components: _Groups, is_dead_end: Bools, cover: _Cover, radius: float, touch: float, indexed_count: int,
    is_kept: Bools,
) -> None:  # fmt: skip
    """Apply rule 2 of `drop_redundant_components`, with the first `indexed_count` components in `cover`."""
    first = components.start[0]  # Zero; a literal would make numba compile the callees twice.
    for component in range(len(is_kept)):
        if not is_kept[component]:
            continue
        limit = min(_MAX_UNCOVERED_FRACTION * components.length[component], _MAX_UNCOVERED_LENGTH_IN_RADII * radius)
        if component > indexed_count:  # It may touch a component that is not indexed yet.
            limit = 0.0
        if not _is_covered(components, component, limit, cover, radius, is_kept, first, component):
            continue
        is_touching = False
        if limit > 0:
            for row in range(components.start[component], components.start[component + 1]):
                for side in range(2):
                    if is_dead_end[row, side]:
                        x, y = _get_sample(components, row, float(side))
                        is_touching |= _find_cover(cover, x, y, touch, is_kept, first, component) >= 0
        if not is_touching or _is_covered(components, component, 0.0, cover, radius, is_kept, first, component):
            is_kept[component] = False


@internal_kernel
def _drop_chain(chain: int, ends: Ints, degree: Ints, is_kept: Bools) -> None:
    is_kept[chain] = False
    degree[ends[chain, 0]] -= 1
    degree[ends[chain, 1]] -= 1


@kernel
def _drop_stubs(stubs: Ints, ends: Ints, degree: Ints, is_kept: Bools) -> None:
    """Drop each of the spurs and loops `stubs` whose junction is still a junction."""
    for chain in stubs:
        if max(degree[ends[chain, 0]], degree[ends[chain, 1]]) > 2:
            _drop_chain(chain, ends, degree, is_kept)


@internal_kernel
def _is_chain_covered(chains: _Groups, chain: int, bounds: Ints, cover: _Cover, radius: float, is_kept: Bools) -> bool:
    is_kept[chain] = False
    is_covered = _is_covered(chains, chain, 0.0, cover, radius, is_kept, bounds[chain, 0], bounds[chain, 1])
    is_kept[chain] = True
    return is_covered


@kernel
def _compute_candidate_densities(
    chains: _Groups, ends: Ints, bounds: Ints, degree: Ints, cover: _Cover, radius: float, is_kept: Bools
) -> Floats:
    """Return the mean length of road in a disc around each covered chain that ends at a junction; -1 for the others."""
    densities = np.empty(len(ends), np.float64)
    disc_radius = _DENSITY_RADIUS_IN_RADII * radius
    for chain in range(len(ends)):
        densities[chain] = -1.0
        if not is_kept[chain] or max(degree[ends[chain, 0]], degree[ends[chain, 1]]) <= 2:
            continue
        if not _is_chain_covered(chains, chain, bounds, cover, radius, is_kept):
            continue
        total = 0.0
        for row in range(chains.start[chain], chains.start[chain + 1]):
            length = _get_segment_length(chains, row)
            step_count = int(length / radius) + 1
            for step in range(step_count):
                x, y = _get_sample(chains, row, (step + 0.5) / step_count)
                total += length / step_count * _measure_road_in_disc(cover, x, y, disc_radius)
        densities[chain] = total / chains.length[chain]
    return densities


@internal_kernel
def _measure_road_in_disc(cover: _Cover, x: float, y: float, radius: float) -> float:
    """Return the length of the segments of `cover` within `radius` of (x, y)."""
    total = 0.0
    for entry in range(query_grid(cover.grid, x, y, radius)):
        segment = cover.grid.candidates[entry]
        x0, y0 = cover.a[segment, 0], cover.a[segment, 1]
        dx, dy = cover.b[segment, 0] - x0, cover.b[segment, 1] - y0
        length = math.sqrt(dx * dx + dy * dy)
        along, across = ((x - x0) * dx + (y - y0) * dy) / length, ((x - x0) * dy - (y - y0) * dx) / length
        if abs(across) < radius:
            half_chord = math.sqrt(radius * radius - across * across)
            total += max(min(along + half_chord, length) - max(along - half_chord, 0.0), 0.0)
    return total


@kernel
def _drop_covered_chains(
    candidates: Ints, chains: _Groups, ends: Ints, bounds: Ints, degree: Ints, incidence: tuple[Ints, Ints],
    cover: _Cover, radius: float, is_kept: Bools,
) -> None:  # fmt: skip
    """Drop each of `candidates`, in order, that is still covered and that no route needs."""
    start, _ = incidence
    distance, search = np.empty(len(degree), np.float64), np.zeros((3, len(degree) + 1), np.int64)
    for chain in candidates:
        u, v = ends[chain, 0], ends[chain, 1]
        if u == v or min(start[u + 1] - start[u], start[v + 1] - start[v]) == 1:
            is_needed = max(degree[u], degree[v]) <= 2  # It has become the end of a longer chain.
        else:
            max_length = _MAX_STRETCH * chains.length[chain] + 2 * radius
            is_needed = not _has_detour(chain, max_length, chains.length, ends, incidence, is_kept, distance, search)
        if not is_needed and _is_chain_covered(chains, chain, bounds, cover, radius, is_kept):
            _drop_chain(chain, ends, degree, is_kept)


@internal_kernel
def _has_detour(
    chain: int, max_length: float, lengths: Floats, ends: Ints, incidence: tuple[Ints, Ints], is_kept: Bools,
    distance: Floats, search: Ints,
) -> bool:  # fmt: skip
    """Return whether other kept chains connect the ends of `chain` within `max_length` (Bellman-Ford, FIFO queue).

    The rows of `search` are the circular queue, and the id of the last search that reached and that queued each node.
    """
    start, incident_chains = incidence
    queue, reached_by, queued_by, search_id = search[0], search[1], search[2], chain + 1
    source, target = ends[chain, 0], ends[chain, 1]
    queue[0], reached_by[source], distance[source], front, back = source, search_id, 0.0, 0, 1
    while front != back:
        u, front = queue[front], (front + 1) % len(queue)
        queued_by[u] = 0
        for entry in range(start[u], start[u + 1]):
            other = incident_chains[entry]
            v, length = ends[other, 0] + ends[other, 1] - u, distance[u] + lengths[other]
            if other == chain or not is_kept[other] or length > max_length:
                continue
            if v == target:
                return True
            if reached_by[v] != search_id or length < distance[v]:
                reached_by[v], distance[v] = search_id, length
                if queued_by[v] != search_id:
                    queued_by[v], queue[back], back = search_id, v, (back + 1) % len(queue)
    return False
