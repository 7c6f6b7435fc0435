import networkx as nx
import numpy as np
import pytest
import shapely
from hypothesis import given

from roadbench import RoadGraph
from roadbench.graph.clipping import clip_graph
from roadbench.graph.geometry import canonicalize_graph, subdivide_edges
from roadbench.graph.rasterize import compute_distance_map
from roadbench.graph.simplify import simplify_graph
from roadbench.graph.topology import build_adjacency, find_chains, label_components
from tests.graphs import CROSSROADS, generate_graph, get_degrees, lattice_graphs, seeds


@given(seeds)
def test_clip_agrees_with_shapely(seed):
    graph, box = generate_graph(seed), (40, 70, 220, 200)
    expected = shapely.length(shapely.intersection(shapely.linestrings(graph.segments), shapely.box(*box))).sum()
    assert clip_graph(graph, box).length_m == pytest.approx(expected)


def test_clip_keeps_junctions_and_can_return_empty_graph():
    assert get_degrees(clip_graph(CROSSROADS, (90, 90, 110, 110))) == [1, 1, 1, 1, 4]
    assert clip_graph(CROSSROADS, (0, 0, 50, 50)) == RoadGraph()


@given(seeds)
def test_subdivision_preserves_geometry(seed):
    graph = generate_graph(seed)
    subdivided = subdivide_edges(graph, 7)
    assert subdivided.edge_lengths_m.max() <= 7
    assert canonicalize_graph(subdivided) == canonicalize_graph(graph)
    assert simplify_graph(subdivided, 1e-6).length_m == pytest.approx(graph.length_m)


@given(lattice_graphs())
def test_chains_cover_each_edge_once_and_components_match_networkx(graph):
    network = graph.to_networkx()
    network.remove_edges_from(list(nx.selfloop_edges(network)))
    chains = find_chains(build_adjacency(len(graph.nodes), graph.edges))
    assert sorted(map(sorted, chains.build_edges(np.ones(len(chains.nodes), bool)).tolist())) == sorted(
        map(sorted, network.edges)
    )
    assert label_components(len(network), graph.edges).tolist() == [
        min(nx.node_connected_component(network, node)) for node in network
    ]


@given(seeds)
def test_distance_map_agrees_with_shapely(seed):
    graph = generate_graph(seed, size=60, nodes=10).transformed(offset=-10)
    centres = shapely.points(*np.meshgrid(np.arange(30) + 0.5, np.arange(40) + 0.5))
    expected = np.minimum(shapely.distance(centres, shapely.multilinestrings(shapely.linestrings(graph.segments))), 4)
    np.testing.assert_allclose(compute_distance_map(graph.segments, (40, 30), 4), expected, atol=1e-5)
