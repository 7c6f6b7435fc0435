"""Synthetic proposals that differ from a truth by one kind of error. Each function takes (truth, count, rng)."""

import numpy as np

from roadbench import RoadGraph
from roadbench.graph.geometry import compact_graph, subdivide_edges
from roadbench.graph.topology import build_adjacency, find_chains


def remove_roads(truth, count, rng):
    """Remove `count` whole chains."""
    chains = find_chains(build_adjacency(len(truth.nodes), truth.edges))
    removed = rng.permutation(len(chains.first))[:count]
    return compact_graph(truth.nodes, chains.build_edges(~np.isin(chains.chain_indices, removed)))


def cut_gaps(truth, count, rng):
    """Remove 1 to 20 m from `count` edges, at the middle or at an end that is not a dead end."""
    nodes, edges = truth.nodes.tolist(), truth.edges.tolist()
    degree = np.bincount(truth.edges.ravel())
    for edge in rng.permutation(np.flatnonzero(truth.edge_lengths_m > 30))[:count]:
        (tail, head), (start, end) = edges[edge], truth.segments[edge]
        fraction = rng.uniform(1, 20) / truth.edge_lengths_m[edge]
        if degree[tail] > 1 and rng.random() < 0.5:
            nodes.append(start + fraction * (end - start))
        else:
            nodes += [start + (1 + sign * fraction) / 2 * (end - start) for sign in (-1, 1)]
            edges.append([tail, len(nodes) - 2])
        edges[edge] = [len(nodes) - 1, head]
    return RoadGraph(nodes, edges)


def add_false_roads(truth, count, rng):
    """Add `count` straight roads of 30 to 100 m, each a branch of a true road or unconnected."""
    graph = subdivide_edges(truth, 20.0)
    nodes, edges = graph.nodes.tolist(), graph.edges.tolist()
    for tail in rng.permutation(np.flatnonzero(np.bincount(graph.edges.ravel()) > 1))[:count]:
        if rng.random() < 0.5:
            tail = len(nodes)
            nodes.append(rng.uniform(graph.nodes.min(axis=0) - 50, graph.nodes.max(axis=0) + 50))
        angle = rng.uniform(0, 2 * np.pi)
        nodes.append(nodes[tail] + rng.uniform(30, 100) * np.array([np.cos(angle), np.sin(angle)]))
        edges.append([tail, len(nodes) - 1])
    return RoadGraph(nodes, edges)


def add_false_connections(truth, count, rng):
    """Add `count` straight shortcuts of 5 to 120 m, where the true route is at least 1.3 times as long."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import dijkstra

    graph = subdivide_edges(truth, 20.0)
    route_m = dijkstra(csr_array((graph.edge_lengths_m, graph.edges.T), (len(graph.nodes),) * 2), directed=False)
    distance_m = np.linalg.norm(graph.nodes[:, None] - graph.nodes, axis=2)
    pairs = np.argwhere(np.triu((distance_m > 5) & (distance_m < 120) & (route_m > 1.3 * distance_m)))
    return RoadGraph(graph.nodes, np.concatenate((graph.edges, rng.permutation(pairs)[:count])))


def shift_roads(truth, distance_m, rng):
    """Translate the graph by `distance_m` in a random direction."""
    angle = rng.uniform(0, 2 * np.pi)
    return truth.transformed(offset=distance_m * np.array([np.cos(angle), np.sin(angle)]))


def warp_roads(truth, distance_m, rng):
    """Displace the nodes by a sinusoidal field with an amplitude of `distance_m` on each axis."""
    phases = truth.nodes @ rng.normal(0, 2 * np.pi / 300, (2, 2)) + rng.uniform(0, 2 * np.pi, 2)
    return RoadGraph(truth.nodes + distance_m * np.sin(phases), truth.edges)
