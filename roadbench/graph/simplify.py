"""Removing artefacts from a traced graph: spurs, fragments, small loops, split junctions and redundant vertices.

Lengths are in the units of the graph's nodes. A weighted length scales each edge by the mean of its nodes' `weights`.
"""

import math
from collections import defaultdict

import numpy as np

from roadbench._utils.jit import kernel
from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.graph.base import BaseGraph
from roadbench.graph.spatial_index import project_to_segment
from roadbench.graph.topology import Chains, build_adjacency, compact_arrays, find_chains, label_components

_EPSILON = 1e-9


def prune_spurs[G: BaseGraph](graph: G, min_length: float | Floats, weights: Floats | None = None) -> G:
    """Remove dead-end chains whose weighted length is below `min_length`.

    If `min_length` is given per node, the minimum over a chain's dead ends applies.
    """
    arcs = build_adjacency(len(graph.nodes), graph.edges)
    chains = find_chains(arcs)
    is_dead_end = arcs.degree == 1
    limits = np.where(is_dead_end, min_length, np.inf)
    is_short = _compute_weighted_lengths(graph, chains, weights) < np.minimum(limits[chains.first], limits[chains.last])
    is_spur = (is_dead_end[chains.first] | is_dead_end[chains.last]) & is_short
    return _select_chains(graph, chains, ~is_spur)


def drop_fragments[G: BaseGraph](graph: G, min_lengths: Floats, weights: Floats | None = None) -> G:
    """Remove each connected component whose weighted length is below the minimum of its nodes' `min_lengths`."""
    chains = find_chains(build_adjacency(len(graph.nodes), graph.edges))
    node_labels, limits = label_components(len(graph.nodes), graph.edges), np.full(len(graph.nodes), np.inf)
    np.minimum.at(limits, node_labels, min_lengths)
    chain_labels = node_labels[chains.first]
    component_lengths = np.bincount(chain_labels, _compute_weighted_lengths(graph, chains, weights))
    return _select_chains(graph, chains, component_lengths[chain_labels] >= limits[chain_labels])


def open_small_loops[G: BaseGraph](graph: G, min_length: float, weights: Floats) -> G:
    """Remove the chain of lowest mean weight from each cycle of up to three chains that is shorter than `min_length`.

    Cycles are measured with `weights` raised to at least 1.
    """
    arcs = build_adjacency(len(graph.nodes), graph.edges)
    chains = find_chains(arcs)
    lengths, is_junction = _compute_weighted_lengths(graph, chains, np.maximum(weights, 1.0)), arcs.degree > 2
    first, last, is_kept = chains.first, chains.last, np.ones(len(lengths), bool)
    candidates = np.flatnonzero((lengths < min_length) & is_junction[first] & is_junction[last])
    plain_lengths = np.maximum(chains.compute_lengths(graph.nodes), _EPSILON)
    mean_weights = _compute_weighted_lengths(graph, chains, weights) / plain_lengths
    candidates = candidates[np.argsort(-mean_weights[candidates], kind="stable")]
    distances: defaultdict[int, dict[int, float]] = defaultdict(dict)  # Between junctions, along the kept chains.
    columns = (candidates, first[candidates], last[candidates], lengths[candidates])
    for chain, a, b, length in zip(*(column.tolist() for column in columns), strict=True):
        detours = (step + (0.0 if via == b else distances[b].get(via, math.inf)) for via, step in distances[a].items())
        if length + (0.0 if a == b else min(detours, default=math.inf)) < min_length:
            is_kept[chain] = False
        else:
            distances[a][b] = distances[b][a] = length
    return _select_chains(graph, chains, is_kept)


def merge_junctions[G: BaseGraph](graph: G, min_length: float) -> G:
    """Contract junctions joined by a chain shorter than `min_length` to their mean position."""
    arcs = build_adjacency(len(graph.nodes), graph.edges)
    chains = find_chains(arcs)
    is_junction = arcs.degree > 2
    is_short = is_junction[chains.first] & is_junction[chains.last] & (chains.compute_lengths(graph.nodes) < min_length)
    labels = label_components(len(graph.nodes), np.column_stack((chains.first, chains.last))[is_short])
    sums = np.column_stack([np.bincount(labels, coordinates, len(labels)) for coordinates in graph.nodes.T])
    nodes = sums / np.maximum(np.bincount(labels, minlength=len(labels)), 1)[:, None]
    return type(graph)(*compact_arrays(nodes, labels[chains.build_edges(~is_short[chains.chain_indices])]))


def smooth_graph[G: BaseGraph](graph: G, iteration_count: int = 1) -> G:
    """Move each degree-2 node half-way to the midpoint of its neighbours (Laplacian smoothing)."""
    arcs = build_adjacency(len(graph.nodes), graph.edges)
    interior = np.flatnonzero(arcs.degree == 2)
    previous, following = arcs.head[arcs.start[interior]], arcs.head[arcs.start[interior] + 1]
    nodes = graph.nodes.copy()
    for _ in range(iteration_count):
        nodes[interior] = nodes[interior] / 2 + (nodes[previous] + nodes[following]) / 4
    return type(graph)(nodes, graph.edges)


def simplify_graph[G: BaseGraph](graph: G, tolerance: float) -> G:
    """Simplify each chain to within `tolerance` (Douglas-Peucker)."""
    chains = find_chains(build_adjacency(len(graph.nodes), graph.edges))
    is_kept = _douglas_peucker(graph.nodes[chains.nodes], chains, float(tolerance)) > 0
    return type(graph)(*compact_arrays(graph.nodes, chains.build_edges(is_kept)))


def _select_chains[G: BaseGraph](graph: G, chains: Chains, is_kept: Bools) -> G:
    return type(graph)(*compact_arrays(graph.nodes, chains.build_edges(is_kept[chains.chain_indices])))


def _compute_weighted_lengths(graph: BaseGraph, chains: Chains, weights: Floats | None) -> Floats:
    if weights is None:
        return chains.compute_lengths(graph.nodes)
    steps, weights = np.hypot(*np.diff(graph.nodes[chains.nodes], axis=0).T), weights[chains.nodes]
    return chains.accumulate_steps(steps * (weights[1:] + weights[:-1]) / 2)[chains.start[1:] - 1]


@kernel
def _douglas_peucker(points: Floats, chains: Chains, tolerance: float) -> Ints:
    """Return 1 for each of `points` that is kept, and 0 for the others."""
    is_kept, stack = np.zeros(len(points), np.int64), np.empty(len(points) + 1, np.int64)
    for chain in range(len(chains.start) - 1):
        a, stack[0], depth = chains.start[chain], chains.start[chain + 1] - 1, 0
        is_kept[a] = 1
        while depth >= 0:
            b = stack[depth]
            farthest, max_distance = -1, tolerance
            for k in range(a + 1, b):
                x, y = points[a, 0], points[a, 1]
                distance, _ = project_to_segment(points[k, 0] - x, points[k, 1] - y, points[b, 0] - x, points[b, 1] - y)
                if distance > max_distance:
                    farthest, max_distance = k, distance
            if farthest < 0:
                is_kept[b], a, depth = 1, b, depth - 1
            else:
                depth += 1
                stack[depth] = farthest
    return is_kept
