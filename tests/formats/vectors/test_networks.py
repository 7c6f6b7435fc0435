"""NetworkX graphs as pickles, node-link JSON and GraphML."""

import json
import os
import pickle

import networkx as nx
import numpy as np
import pyproj
import pytest
import shapely

from roadbench.errors import FormatError
from tests.formats.helpers import get_segment_set
from tests.formats.vectors.writers import read_source
from tests.graphs import make_graph

BEND = [(1.0, 2.0), (30.0, 5.0), (60.0, 40.0)]


def read_pickled(tmp_path, network, protocol=None):
    (tmp_path / "a.gpickle").write_bytes(pickle.dumps(network, protocol))
    return read_source(tmp_path / "a.gpickle")


def assert_is_bend(source):
    assert (get_segment_set(source.graph), len(source.graph.edges)) == (get_segment_set(make_graph(BEND)), 2)


@pytest.mark.parametrize("graph_class", [nx.Graph, nx.DiGraph, nx.MultiGraph, nx.MultiDiGraph])
@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_pickle_with_numpy_shapely_and_pyproj_objects_is_read(tmp_path, graph_class, protocol):
    network = graph_class(crs=pyproj.CRS("EPSG:2249"))
    network.add_nodes_from([(np.int64(7), {"pos": np.array(BEND[0])}), ("b", {"pos": np.float32(BEND[-1])})])
    network.add_edge(7, "b", geometry=shapely.LineString(BEND), oneway=np.False_, name=np.str_("A"), ids={1, 2})
    if network.is_directed():
        network.add_edge("b", 7, geometry=shapely.LineString(BEND[::-1]))
    assert len(network.nodes) == len(network.adj) == len(network.degree) == 2  # These views are cached and pickled.
    assert_is_bend(source := read_pickled(tmp_path, network, protocol))
    assert source.stated.crs == "EPSG:2249"


def test_cresi_and_sknw_graphs_are_in_pixels(tmp_path):
    cresi, sknw = nx.MultiGraph(crs={"init": "epsg:32611"}), nx.MultiGraph()
    for node, (x, y) in enumerate(BEND[::2]):
        cresi.add_node(node, x_pix=x, y_pix=y, x=6e5 + x, y=4e6 - y)
        sknw.add_node(node, o=np.array([y, x]))
    cresi.add_edge(0, 1, geometry_pix=shapely.LineString(BEND), geometry=shapely.LineString([(0, 0), (1, 1)]))
    sknw.add_edge(0, 1, pts=np.int16(BEND)[:, ::-1])
    for network in (cresi, sknw):
        assert_is_bend(source := read_pickled(tmp_path, network))
        assert (source.stated.unit, source.stated.crs) == ("px", None)


def test_networkx_pickle_does_not_execute_code(tmp_path):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    with pytest.raises(FormatError, match=r"would run \w+\.mkdir"):
        read_pickled(tmp_path, nx.Graph(note=MkdirOnUnpickle()))
    assert not (tmp_path / "executed").exists()


def test_pickle_that_shares_one_polyline_among_all_edges_is_rejected(tmp_path):
    network = nx.Graph()
    network.add_edges_from(nx.grid_2d_graph(30, 30).edges, geometry=[(0, 0)] * 5000)
    with pytest.raises(FormatError, match="bytes expand to"):
        read_pickled(tmp_path, network)


@pytest.mark.parametrize("edges_key", ["edges", "links"])
@pytest.mark.parametrize("geometry", [BEND, shapely.LineString(BEND).wkt, {"coordinates": BEND[::-1]}])
def test_node_link_json_is_read(tmp_path, edges_key, geometry):
    network = nx.Graph([(BEND[0], BEND[-1], {"geometry": geometry})])
    (tmp_path / "a.json").write_text(json.dumps(nx.node_link_data(network, edges=edges_key)))
    assert_is_bend(read_source(tmp_path / "a.json"))


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [
        ([{"id": 0}], [], "node 0 is missing a numeric position"),
        ([{"x": 0, "y": 0}, {"x": 1}], [], "node 1 is missing a numeric position"),
        ([{"x": 0, "y": 0}], [[0, 1]], "missing node 1"),
        ([{"id": 1, "pos": [0, 0]}] * 2, [], "ids must be unique"),
        ([{"x": 0, "y": 0}], [{"source": {}, "target": 0}], "not valid node-link data"),
        ([{"x": 0, "y": 0}], [{"source": 0, "target": 0, "geometry": "POINT (0 0)"}], "must be a LINESTRING"),
    ],
)
def test_invalid_node_link_json_is_rejected(tmp_path, nodes, edges, message):
    (tmp_path / "a.json").write_text(json.dumps({"nodes": nodes, "links": edges}))
    with pytest.raises(FormatError, match=message):
        read_source(tmp_path / "a.json")


def test_older_osmnx_graphml_is_read(tmp_path):
    network = nx.MultiDiGraph(crs="{'datum': 'WGS84', 'ellps': 'WGS84', 'proj': 'utm', 'zone': 11, 'units': 'm'}")
    network.add_nodes_from((i, {"x": str(x), "y": str(y), "lon": "-115", "lat": "36"}) for i, (x, y) in enumerate(BEND))
    network.add_edges_from([(0, 1), (1, 0), (1, 2)], highway="['residential', 'tertiary']")
    nx.write_graphml(network, tmp_path / "a.graphml")
    assert_is_bend(source := read_source(tmp_path / "a.graphml"))
    assert pyproj.CRS(source.stated.crs).to_epsg() == 32611
