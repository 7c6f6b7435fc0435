"""Generating seeds on the truth, pairing them with the proposal, and pruning those near a more precise seed."""

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.graph.spatial_index import Grid, build_point_grid, build_segment_grid, project_to_segment, query_grid
from roadbench.graph.topology import Adjacency, Chains, find_chains
from roadbench.metrics._topo.graph import (
    HEADING_LAT,
    HEADING_LON,
    LAT,
    LENGTH,
    LON,
    LON_SCALE,
    SearchBuffers,
    SeedLocations,
    TopoGraph,
    allocate_search_buffers,
    compute_distances,
    compute_length_deg,
    reset_search,
)
from roadbench.metrics.coordinates import METRES_PER_DEGREE, ORIGIN_LAT_DEG, ORIGIN_LON_DEG

_SEED_SPACING_DEG = 5e-4
_MIN_CHAIN_LENGTH_DEG = _SEED_SPACING_DEG / 2
# The original script pads the graphs' bounding box in (latitude, longitude), then excludes a margin of that box.
_LEGACY_PADDING_DEG = (300 / METRES_PER_DEGREE, 500 / METRES_PER_DEGREE)
_LEGACY_MARGIN_FRACTION = 0.07

_MAX_COSINE_DISTANCE = 0.04  # 1 - |cos| of the angle between headings: 16.3°.
_PAIRING_CELL_DEG = 3e-4
_QUERY_RADIUS_SAFETY_FACTOR = 1.01
_DISTANCE_TOLERANCE_DEG = 1e-13

_PRUNING_PRECISION_THRESHOLD = 0.9  # Only seeds with a lower precision are pruned.
_PRUNING_DISTANCE_DEG = 2e-4  # Along the proposal.
_PRUNING_BOX_DEG = 3e-4  # Half-width, around the seed on the truth.
_SEED_BOX_DEG = 1e-6  # Half-width of the box that must intersect the pruning box.


def generate_seeds(
    truth: TopoGraph, adjacency: Adjacency, proposal: TopoGraph, is_legacy: bool
) -> tuple[Floats, SeedLocations]:
    """Space seeds evenly along the chains of `truth`. Return their positions and their locations on it."""
    if is_legacy:
        order = _order_by_first_appearance(adjacency)
        chains = find_chains(adjacency, order=order)
        seeds, arcs, to_tail, to_head = _interpolate_seeds(truth, chains, order, _MIN_CHAIN_LENGTH_DEG, True)
        keep = _is_inside_legacy_margin(seeds, truth, proposal)
        return seeds[keep], SeedLocations(arcs[keep], to_tail[keep], to_head[keep])
    chains = find_chains(adjacency)
    for min_length_deg in (_MIN_CHAIN_LENGTH_DEG, 0.0):  # If all chains are too short, seed each of them.
        seeds, arcs, to_tail, to_head = _interpolate_seeds(truth, chains, np.empty(0, np.int64), min_length_deg, False)
        if len(seeds):
            break
    return seeds, SeedLocations(arcs, to_tail, to_head)


def pair_seeds(
    seeds: Floats, on_truth: SeedLocations, truth: TopoGraph, proposal: TopoGraph, radius_deg: float, is_legacy: bool
) -> SeedLocations:
    """Locate each seed on the nearest proposal arc within `radius_deg` that is aligned with its truth arc."""
    arcs = np.flatnonzero(proposal.tail < proposal.head)
    lat_lon = proposal.position[:, :2]
    grid = build_segment_grid(lat_lon[proposal.tail[arcs]], lat_lon[proposal.head[arcs]], _PAIRING_CELL_DEG)
    return SeedLocations(*_find_nearest_arcs(seeds, on_truth, truth, proposal, arcs, grid, radius_deg, is_legacy))


def prune_seeds(
    seeds: Floats, on_proposal: SeedLocations, precisions: Floats, proposal: TopoGraph, is_legacy: bool
) -> Bools:
    """Return a mask of the paired seeds, without those of low precision near a better seed along `proposal`."""
    is_kept = on_proposal.arc >= 0
    if (is_kept & (precisions < _PRUNING_PRECISION_THRESHOLD)).any():
        order = np.argsort(precisions, kind="stable")[::-1].copy()
        grid, search = build_point_grid(seeds[:, :2], 2 * _PRUNING_BOX_DEG), allocate_search_buffers(proposal)
        _suppress_seeds(seeds, on_proposal, precisions, order, proposal, grid, search, is_legacy, is_kept)
    return is_kept


def _is_inside_legacy_margin(seeds: Floats, truth: TopoGraph, proposal: TopoGraph) -> Bools:
    positions = np.concatenate((truth.position, proposal.position))
    south, east = positions[:, LAT].min(initial=ORIGIN_LAT_DEG), positions[:, LON].max(initial=ORIGIN_LON_DEG)
    low = np.array([south, ORIGIN_LON_DEG]) - _LEGACY_PADDING_DEG
    high = np.array([ORIGIN_LAT_DEG, east]) + _LEGACY_PADDING_DEG
    margin = (high - low) * _LEGACY_MARGIN_FRACTION
    is_inside: Bools = ((seeds[:, :2] > low + margin) & (seeds[:, :2] < high - margin)).all(axis=1)
    return is_inside


@kernel
def _order_by_first_appearance(adjacency: Adjacency) -> Ints:
    """Return the nodes in the order in which the arcs first reference them."""
    order, is_listed = np.empty(len(adjacency.start), np.int64), np.zeros(len(adjacency.start), np.int64)
    node_count = 0
    for arc in range(len(adjacency.head)):
        for node in (adjacency.tail[arc], adjacency.head[arc]):
            if not is_listed[node]:
                is_listed[node], order[node_count] = 1, node
                node_count += 1
    return order[:node_count]


@internal_kernel
def _find_arc(graph: TopoGraph, tail: int, head: int) -> int:
    arc: int = graph.start[tail]
    while graph.head[arc] != head:
        arc += 1
    return arc


@internal_kernel
def _project_to_arc(graph: TopoGraph, arc: int, lat: float, lon: float) -> tuple[float, float]:
    """Return the distance to `arc` and the fraction along it, measured in a plane centred on its tail."""
    u, v, position = graph.tail[arc], graph.head[arc], graph.position
    lat0, lon0, lon_scale = position[u, LAT], position[u, LON], position[u, LON_SCALE]
    return project_to_segment(
        lat - lat0, (lon - lon0) * lon_scale, position[v, LAT] - lat0, (position[v, LON] - lon0) * lon_scale
    )


@kernel
def _interpolate_seeds(
    graph: TopoGraph, chains: Chains, node_order: Ints, min_length_deg: float, is_legacy: bool
) -> tuple[Floats, Ints, Floats, Floats]:
    """Return the seeds' positions, followed by the fields of `SeedLocations`. `node_order` is legacy only."""
    total_length = 0.0
    for arc in range(len(graph.head)):
        total_length += graph.arc[arc, LENGTH]
    capacity = 2 * (int(total_length / _SEED_SPACING_DEG) + len(graph.head)) + 1
    seeds, seed_arcs = np.empty((capacity, 3), np.float64), np.empty(capacity, np.int64)
    to_tail, to_head = np.empty(capacity, np.float64), np.empty(capacity, np.float64)
    chain_arcs = np.empty(len(chains.nodes), np.int64)
    # A traversed chain's arc count, stored at the arc by which a traversal from its other end would start.
    traversed_arc_count = np.zeros(len(graph.head), np.int64)
    seed_count = chain = 0
    # The original script traverses a chain from each arc of each node whose degree is not 2, and skips the reverse
    # traversal only if the chain has interior nodes. So a single-edge chain is seeded twice, and a ring never.
    for i in range(len(node_order) if is_legacy else len(chains.start) - 1):
        origin = node_order[i] if is_legacy else chains.nodes[chains.start[i]]
        degree = graph.start[origin + 1] - graph.start[origin]
        for branch in range((0 if degree == 2 else degree) if is_legacy else 1):
            chain_arcs[0], arc_count = graph.start[origin] + branch, 1
            if not is_legacy or not traversed_arc_count[chain_arcs[0]]:
                arc_count = chains.start[chain + 1] - chains.start[chain] - 1
                for k in range(arc_count):
                    entry = chains.start[chain] + k
                    chain_arcs[k] = _find_arc(graph, chains.nodes[entry], chains.nodes[entry + 1])
                traversed_arc_count[graph.reverse[chain_arcs[arc_count - 1]]] = arc_count
                chain += 1
            elif traversed_arc_count[chain_arcs[0]] > 1:
                continue
            length = 0.0
            for k in range(arc_count):
                length += graph.arc[graph.reverse[chain_arcs[k]], LENGTH]
            if length < min_length_deg:
                continue

            chain_seed_count = max(int(length / _SEED_SPACING_DEG), 1)
            k, tail_offset = 0, 0.0
            for seed in range(1, chain_seed_count + 1):
                offset = seed / (chain_seed_count + 1) * length
                while k < arc_count:
                    arc = chain_arcs[k]
                    head_offset = tail_offset + graph.arc[graph.reverse[arc], LENGTH]
                    if offset <= head_offset:
                        t = (offset - tail_offset) / (head_offset - tail_offset)
                        tail, head, position = graph.tail[arc], graph.head[arc], graph.position
                        for column in range(3):
                            seeds[seed_count, column] = (1 - t) * position[tail, column] + t * position[head, column]
                        if is_legacy:
                            to_tail[seed_count], to_head[seed_count] = offset - tail_offset, head_offset - offset
                        else:  # Round as `_find_nearest_arcs` does, so that identical graphs score exactly 1.
                            arc = min(arc, graph.reverse[arc])
                            t = _project_to_arc(graph, arc, seeds[seed_count, LAT], seeds[seed_count, LON])[1]
                            to_tail[seed_count] = t * graph.arc[arc, LENGTH]
                            to_head[seed_count] = (1 - t) * graph.arc[arc, LENGTH]
                        seed_arcs[seed_count] = arc
                        seed_count += 1
                        if offset < head_offset or not is_legacy:  # The script seeds a node from both of its arcs.
                            break
                    k, tail_offset = k + 1, head_offset
    return seeds[:seed_count], seed_arcs[:seed_count], to_tail[:seed_count], to_head[:seed_count]


@kernel
def _find_nearest_arcs(
    seeds: Floats, on_truth: SeedLocations, truth: TopoGraph, proposal: TopoGraph, indexed_arcs: Ints, grid: Grid,
    radius_deg: float, is_legacy: bool,
) -> tuple[Ints, Floats, Floats]:  # fmt: skip
    """Return the fields of `SeedLocations` on `proposal`. Item i of `grid` is the arc ``indexed_arcs[i]``."""
    nearest_arcs, position = np.empty(len(seeds), np.int64), proposal.position
    to_tail, to_head = np.zeros(len(seeds), np.float64), np.zeros(len(seeds), np.float64)
    for seed in range(len(seeds)):
        lat, lon, truth_arc = seeds[seed, LAT], seeds[seed, LON], on_truth.arc[seed]
        best_arc, best_distance, best_fraction = -1, radius_deg, 0.0
        query_radius_deg = _QUERY_RADIUS_SAFETY_FACTOR * radius_deg / abs(seeds[seed, LON_SCALE])
        for candidate in range(query_grid(grid, lat, lon, query_radius_deg)):
            arc = indexed_arcs[grid.candidates[candidate]]
            cosine = (
                truth.arc[truth_arc, HEADING_LAT] * proposal.arc[arc, HEADING_LAT]
                + truth.arc[truth_arc, HEADING_LON] * proposal.arc[arc, HEADING_LON]
            )
            if not 1 - abs(cosine) < _MAX_COSINE_DISTANCE:
                continue
            for _ in range(2 if is_legacy else 1):  # The original script tests both directions of an edge.
                distance, fraction = _project_to_arc(proposal, arc, lat, lon)
                if is_legacy:
                    is_better = distance < best_distance or (distance == best_distance and arc < best_arc)
                else:  # On a tie, prefer the truth's arc index, so that a canonical graph matches itself.
                    is_better = distance < best_distance - _DISTANCE_TOLERANCE_DEG or (
                        distance < best_distance + _DISTANCE_TOLERANCE_DEG and best_arc >= 0 and arc == truth_arc
                    )
                if is_better:
                    best_arc, best_distance, best_fraction = arc, distance, fraction
                arc = proposal.reverse[arc]
        nearest_arcs[seed] = best_arc
        if best_arc >= 0 and is_legacy:
            u, v = proposal.tail[best_arc], proposal.head[best_arc]
            to_tail[seed] = compute_length_deg(position[u, LAT] - lat, position[u, LON] - lon, position[u, LON_SCALE])
            to_head[seed] = compute_length_deg(position[v, LAT] - lat, position[v, LON] - lon, position[v, LON_SCALE])
        elif best_arc >= 0:
            length = proposal.arc[best_arc, LENGTH]
            to_tail[seed], to_head[seed] = best_fraction * length, (1 - best_fraction) * length
    return nearest_arcs, to_tail, to_head


@kernel
def _suppress_seeds(
    seeds: Floats, locations: SeedLocations, precisions: Floats, order: Ints,
    graph: TopoGraph, grid: Grid, search: SearchBuffers, is_legacy: bool, is_kept: Bools,
) -> None:  # fmt: skip
    """Apply non-maximum suppression to `is_kept`. `order` sorts the seeds by descending precision."""
    for i in order:
        if not is_kept[i]:
            continue
        arc, to_tail = locations.arc[i], locations.to_tail[i]
        to_head = to_tail if is_legacy else locations.to_head[i]  # The original script uses `to_tail` for both ends.
        reached_count = compute_distances(graph, arc, to_tail, to_head, _PRUNING_DISTANCE_DEG, search)
        max_dlat = _PRUNING_BOX_DEG + _SEED_BOX_DEG
        max_dlon = _PRUNING_BOX_DEG / abs(seeds[i, LON_SCALE]) + _SEED_BOX_DEG
        for candidate in range(query_grid(grid, seeds[i, LAT], seeds[i, LON], max_dlon)):
            j = grid.candidates[candidate]
            is_ranked_lower = precisions[j] < precisions[i] or (precisions[j] == precisions[i] and j < i)
            if not (is_kept[j] and is_ranked_lower and precisions[j] < _PRUNING_PRECISION_THRESHOLD):
                continue
            if abs(seeds[j, LAT] - seeds[i, LAT]) > max_dlat or abs(seeds[j, LON] - seeds[i, LON]) > max_dlon:
                continue
            other_arc = locations.arc[j]
            if other_arc == arc:
                distance = abs(to_tail - locations.to_tail[j])
            elif other_arc == graph.reverse[arc]:
                distance = abs(to_tail - locations.to_head[j])
            else:
                u, v = graph.tail[other_arc], graph.head[other_arc]
                via_tail = search.distance[u] + locations.to_tail[j]
                via_head = search.distance[v] + locations.to_head[j]
                if v == graph.tail[arc] or v == graph.head[arc]:
                    via_tail = np.inf
                if u == graph.tail[arc] or u == graph.head[arc]:
                    via_head = np.inf
                distance = min(via_tail, via_head)
            is_kept[j] = not distance < _PRUNING_DISTANCE_DEG
        reset_search(search, reached_count)
