import pickle
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from shapely import LineString, MultiLineString, Point

from roadbench import RoadGraph
from roadbench.errors import GraphError
from roadbench.graph import Georeference
from roadbench.graph.clipping import clip_graph
from roadbench.graph.finishing import graph_from_probabilities
from roadbench.graph.simplify import simplify_graph
from roadbench.metrics import apls
from tests.graphs import CROSSROADS, OVERPASS, generate_graph, get_degrees, seeds


def test_graph_preserves_order_and_is_immutable():
    nodes = np.array([[5.0, 1], [0, 0], [2, 2]])
    graph = RoadGraph(nodes, [(2, 0), (1, 0)])
    nodes[0] = 99
    assert (graph.nodes.tolist(), graph.edges.tolist()) == ([[5, 1], [0, 0], [2, 2]], [[2, 0], [1, 0]])
    for copy in (graph, pickle.loads(pickle.dumps(graph))):
        assert copy == graph
        with pytest.raises(ValueError, match="read-only"):
            copy.nodes[0] = 0
    with pytest.raises(AttributeError):
        graph.nodes = nodes
    with pytest.raises(AttributeError):
        graph.name = "a"


def test_operations_return_road_graphs():
    mask = CROSSROADS.to_mask((200, 200))
    graphs = [
        RoadGraph.from_mask(mask),
        graph_from_probabilities(mask.astype(np.float32)),
        graph_from_probabilities(np.zeros((8, 8))),
        pickle.loads(pickle.dumps(CROSSROADS)),
        CROSSROADS.transformed(2),
        clip_graph(CROSSROADS, (0, 0, 150, 150)),
        simplify_graph(CROSSROADS, 1),
    ]
    assert {type(graph) for graph in graphs} == {RoadGraph}


def test_constructor_does_not_import_numba():
    script = "import sys, roadbench; roadbench.RoadGraph(); print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.parametrize(
    ("transform", "message"),
    [((1, 0, 0), "six numbers"), ((1, 0, np.nan, 0, 1, 0), "finite"), ((1, 2, 0, 2, 4, 0), "invertible")],
)
def test_georeference_rejects_invalid_transform(transform, message):
    with pytest.raises(GraphError, match=f"transform=.*{message}"):
        Georeference("EPSG:4326", transform)


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [
        ([(0, 0), (np.nan, 1)], [(0, 2)], "node 1.*not finite; edge 0.*missing node"),
        ([(0, 0), (1e12, 1)], [], "beyond the limit"),
        ([(0, 0), (1, 1)], [(0, -1)], "missing node"),
        ([(0, 0), (1, 1)], [(0, 0.5)], "integers"),
        ([(0, 0, 0)], [], r"shape \(n, 2\)"),
        ([(0, 0), (1,)], [], "pairs of numbers"),
        ([("a", "b")], [], "only numbers"),
        (None, [], "only numbers"),
    ],
)
def test_validation_reports_every_violation(nodes, edges, message):
    with pytest.raises(GraphError, match=message):
        RoadGraph(nodes, edges)


@given(seeds)
def test_graph_round_trips_through_networkx_and_shapely(seed):
    graph = generate_graph(seed)
    assert RoadGraph.from_networkx(graph.to_networkx()) == graph
    restored = RoadGraph.from_linestrings(graph.to_linestrings())
    assert restored.length_m == pytest.approx(graph.length_m)
    assert apls(graph, restored).score == 1


def test_from_networkx_reads_positions_geometry_and_two_way_roads():
    network = nx.MultiDiGraph()
    network.add_node("a", x=0, y=0)
    network.add_node("b", pos=(6, 0))
    network.add_edge("a", "b", geometry=LineString([(0, 0), (3, 4), (6, 0)]))
    network.add_edge("b", "a", geometry=LineString([(6, 0), (3, 4), (0, 0)]))
    network.add_edge("b", (6, 7))
    assert RoadGraph.from_networkx(network).length_m == 17
    with pytest.raises(GraphError, match="no position"):
        RoadGraph.from_networkx(nx.path_graph(2))
    network.graph["crs"] = "epsg:2249"  # In feet.
    assert RoadGraph.from_networkx(network).length_m == pytest.approx(17 * 0.3048, rel=0.02)


def test_lines_join_only_at_shared_vertices():
    assert get_degrees(CROSSROADS) == [1, 1, 1, 1, 4]
    assert get_degrees(OVERPASS) == [1, 1, 1, 1]
    lines = [
        MultiLineString([[(0, 0, 9), (1, 0, 9)], [(1, 0, 0), (1, 0, 0), (0, 0, 0)]]),
        LineString(),
        [(1, -0.0), (2, 0)],
    ]
    assert RoadGraph.from_linestrings(lines) == RoadGraph([(0, 0), (1, 0), (2, 0)], [(0, 1), (1, 2)])
    with pytest.raises(GraphError, match="not a Point"):
        RoadGraph.from_linestrings([Point(0, 0)])
