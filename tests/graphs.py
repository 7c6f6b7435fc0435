"""Synthetic graph fixtures and Hypothesis strategies."""

import numpy as np
from hypothesis import strategies as st

from roadbench import RoadGraph


def make_graph(*polylines):
    return RoadGraph.from_linestrings(polylines)


CROSSROADS = make_graph([(0, 101), (99, 101), (200, 101)], [(99, 0), (99, 101), (99, 200)])
OVERPASS = make_graph([(0, 101), (200, 101)], [(99, 0), (99, 200)])


def get_degrees(graph):
    """Return the sorted degrees of the junctions and dead ends."""
    return sorted(degree for _, degree in graph.to_networkx().degree if degree != 2)


@st.composite
def lattice_graphs(draw):
    """Draw degenerate graphs: coincident nodes, overlapping and duplicate edges, self-loops, lengths at thresholds."""
    spacing_m = draw(st.sampled_from([2.0, 4.0, 12.5, 25.0, 50.0]))
    nodes = draw(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=12))
    node_indices = st.integers(0, len(nodes) - 1)
    return RoadGraph(np.array(nodes) * spacing_m, draw(st.lists(st.tuples(node_indices, node_indices), max_size=16)))


def generate_graph(seed, size=300.0, nodes=40):
    """Generate a graph in general position, with junctions, chains, cycles, overpasses and several components."""
    rng = np.random.default_rng(seed)
    xy = rng.uniform(0, size, (nodes, 2))
    nearest = np.linalg.norm(xy[:, None] - xy, axis=2).argsort(axis=1)[:, 1:4]
    edges = np.column_stack((np.arange(nodes).repeat(3), nearest.ravel()))
    return RoadGraph(xy, np.unique(np.sort(edges[rng.random(len(edges)) < 0.45], axis=1), axis=0))


def perturb_graph(graph, seed, noise=2.0, drop=0.1):
    rng = np.random.default_rng([seed, 1])
    return RoadGraph(
        graph.nodes + rng.normal(0, noise, graph.nodes.shape), graph.edges[rng.random(len(graph.edges)) >= drop]
    )


seeds = st.integers(0, 2**32 - 1)
generated_pairs = seeds.map(lambda seed: (generate_graph(seed), perturb_graph(generate_graph(seed), seed)))
any_pairs = st.one_of(generated_pairs, st.tuples(lattice_graphs(), lattice_graphs()))


def shuffle_and_subdivide(graph, seed=0):
    rng = np.random.default_rng(seed)
    midpoint_indices = len(graph.nodes) + np.arange(len(graph.edges))
    nodes = np.concatenate((graph.nodes, graph.segments.mean(axis=1)))
    edges = np.concatenate([np.column_stack((graph.edges[:, side], midpoint_indices)) for side in (0, 1)])
    order = rng.permutation(len(nodes))
    return RoadGraph(nodes[order], rng.permuted(rng.permutation(order.argsort()[edges]), axis=1))
