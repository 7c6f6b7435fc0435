"""Sat2Graph's decoder as published, for maps at stride 1."""

from itertools import permutations
from math import dist

import numpy as np
from scipy import ndimage

from roadbench._utils.typing import Floats, Floats32, Ints, Maps
from roadbench.graph import RoadGraph
from roadbench.graph.geometry import compact_graph
from roadbench.graph.simplify import drop_fragments, prune_spurs
from roadbench.graph.topology import build_adjacency
from roadbench.methods.sat2graph.encoding import VERTEX, Slots, read_slots
from roadbench.methods.sat2graph.matching import compute_cosines, find_pairs, select_min_cost

_VERTEX_SIGMA_PX = 1.0
_MIN_SLOT_PROBABILITY = 0.05
_TIP_SIGMA_PX = 3.0
_MIN_SPARE_END_DISTANCE_PX = 5.0
_ANGLE_COST_PX = 100.0  # For each unit of 1 - cosine.
_MAX_COST_PX = 15.0
_MIN_OVERLAP_COSINE = 0.984


def decode_paper(maps: Maps, threshold: float, min_component_px: float, min_spur_px: float) -> RoadGraph:
    """Reconstruct a graph in pixels.

    1. Vertices are the local maxima of the smoothed, normalized vertex map.
    2. A slot is active if it and its vertex are probable enough. Its tip is the vertex plus its vector.
    3. Spare ends are the local maxima of the tips' density that have no vertex nearby.
    4. Each tip is joined to a vertex or a spare end.
    5. Small components and spurs are removed, and overlapping edges are rerouted.
    """
    density = ndimage.gaussian_filter(maps[VERTEX].astype(np.float32), _VERTEX_SIGMA_PX)  # 1
    rows, columns = _find_maxima(density, threshold * float(density.max()))
    vertices = np.column_stack((columns, rows)).astype(float) + 0.5
    slots = read_slots(maps, rows, columns)  # 2
    scores = slots.probabilities * maps[VERTEX, rows, columns, None]
    is_active = (slots.probabilities > _MIN_SLOT_PROBABILITY) & (scores > _MIN_SLOT_PROBABILITY * threshold)
    slots = Slots(np.where(is_active, scores, 0.0), slots.vectors_px)
    tips = (vertices[:, None] + slots.vectors_px)[is_active]
    spare_ends = _find_spare_ends(vertices, tips, scores[is_active], density.shape, threshold**3)  # 3
    nodes = np.concatenate((vertices, spare_ends))
    graph = compact_graph(nodes, _match_tips(nodes, slots))  # 4
    graph = drop_fragments(graph, np.full(len(graph.nodes), np.nextafter(min_component_px, np.inf)))  # 5
    return prune_spurs(_reroute_overlaps(_remove_edge_spurs(graph, min_spur_px)), min_spur_px)


def _find_maxima(values: Floats32, threshold: float) -> tuple[Ints, Ints]:
    """Return the rows and columns of the 3 x 3 maxima above `threshold`, with one for each plateau."""
    is_maximum = (values > threshold) & (values == ndimage.maximum_filter(values, 3))
    plateaus, _ = ndimage.label(is_maximum, np.ones((3, 3)))
    rows, columns = is_maximum.nonzero()
    _, first_indices = np.unique(plateaus[rows, columns], return_index=True)
    return rows[first_indices], columns[first_indices]


def _find_spare_ends(
    vertices: Floats, tips: Floats, scores: Floats, shape: tuple[int, ...], threshold: float
) -> Floats:
    density = np.zeros(shape, np.float32)
    is_inside = ((tips >= 0) & (tips < shape[::-1])).all(axis=1)
    columns, rows = tips[is_inside].astype(np.int64).T
    np.maximum.at(density, (rows, columns), scores[is_inside])
    maxima = np.column_stack(_find_maxima(ndimage.gaussian_filter(density, _TIP_SIGMA_PX), threshold)[::-1]) + 0.5
    return np.delete(maxima, find_pairs(maxima, vertices, _MIN_SPARE_END_DISTANCE_PX)[0], axis=0)


def _match_tips(nodes: Floats, slots: Slots) -> Ints:
    """Return an edge for each slot of non-zero probability, by the first rule that gives a cost under the limit.

    `nodes` are the vertices of `slots`, and then the spare ends. The rules accept:

    1. a vertex, at the distance from the tip plus the angle costs of this slot and of the vertex's best reverse slot;
    2. a vertex within half the vector's length of the tip, at the distance plus twice this slot's angle cost;
    3. a spare end, at the distance plus this slot's angle cost.
    """
    is_active, vertex_count = slots.probabilities > 0, len(slots.probabilities)
    slot_sources, slot_vectors = is_active.nonzero()[0], slots.vectors_px[is_active]
    slot_indices, targets, distances = find_pairs(nodes[slot_sources] + slot_vectors, nodes, _MAX_COST_PX)
    sources, lengths = slot_sources[slot_indices], slots.lengths_px[is_active][slot_indices]
    steps = nodes[targets] - nodes[sources]
    angle_costs = _ANGLE_COST_PX * (1 - compute_cosines(slot_vectors[slot_indices], steps))
    is_vertex, vertex_targets = targets < vertex_count, np.minimum(targets, vertex_count - 1)
    reverse_cosines = compute_cosines(slots.vectors_px[vertex_targets], -steps[:, None])
    reverse_costs = _ANGLE_COST_PX * (1 - reverse_cosines.max(axis=1, where=is_active[vertex_targets], initial=0))
    rules = (
        (is_vertex & (distances <= lengths), distances + angle_costs + reverse_costs),
        (is_vertex & (distances <= lengths / 2), distances + 2 * angle_costs),
        (~is_vertex & (distances <= lengths), distances + angle_costs),
    )
    costs = np.select(
        [is_eligible & (cost < _MAX_COST_PX) for is_eligible, cost in rules],
        [cost + rank * _MAX_COST_PX for rank, (_, cost) in enumerate(rules)],
        np.inf,
    )
    return np.column_stack((sources, targets))[select_min_cost(slot_indices, costs)]


def _remove_edge_spurs(graph: RoadGraph, min_length_px: float) -> RoadGraph:
    """Remove each edge shorter than `min_length_px` that joins a dead end to a junction."""
    degrees = build_adjacency(len(graph.nodes), graph.edges).degree[graph.edges]
    is_spur = (degrees.min(axis=1) == 1) & (degrees.max(axis=1) > 2) & (graph.edge_lengths_m < min_length_px)
    return compact_graph(graph.nodes, graph.edges[~is_spur])


def _reroute_overlaps(graph: RoadGraph) -> RoadGraph:
    """Where two edges leave a node in nearly one direction, start the longer at the shorter's end instead.

    Each change shortens the graph, so the loop ends.
    """
    points = graph.nodes.tolist()
    neighbors: list[set[int]] = [set() for _ in points]
    for start, end in graph.edges.tolist():
        neighbors[start].add(end)
        neighbors[end].add(start)
    pending_nodes = list(range(len(points)))
    while pending_nodes:
        node = pending_nodes.pop()
        for near, far in permutations(neighbors[node], 2):
            short, long, gap = (dist(points[a], points[b]) for a, b in ((node, near), (node, far), (near, far)))
            if short <= long and short**2 + long**2 - gap**2 > 2 * short * long * _MIN_OVERLAP_COSINE:
                neighbors[node].remove(far)
                neighbors[far].remove(node)
                neighbors[near].add(far)
                neighbors[far].add(near)
                pending_nodes += (node, near, far)
                break
    edges = [(node, neighbor) for node, others in enumerate(neighbors) for neighbor in sorted(others)]
    return compact_graph(graph.nodes, np.array(edges, np.int64).reshape(-1, 2))
