import json
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import pyogrio.raw
import pytest
import shapely

from roadbench import RoadGraph, read_graph
from roadbench.errors import FormatError
from roadbench.formats import ReadOptions
from roadbench.formats.registry import LazyGraph
from roadbench.formats.road_network import ROAD_SUFFIXES, write_roads
from roadbench.graph import Georeference

FRAME = Georeference("EPSG:32619", (1, 0, 500_000, 0, -1, 4_690_000))
FOOTPRINT = shapely.box(0, 0, 400, 300).difference(shapely.box(10, 200, 20, 210))
# Two parallel roads between junctions 1 and 2, a loop at 2, a ring, and an overpass with two nodes at (50, 0).
NODES = [(0, 0), (100, 0), (200, 0), (150, 50), (250, 0), (250, 50), (300, 0), (350, 0), (350, 50), (50, 0)]
NODES += [(50, -20), (50, 0), (50, 20)]
EDGES = [(0, 9), (9, 1), (1, 2), (1, 3), (3, 2), (2, 4), (4, 5), (5, 2), (6, 7), (7, 8), (8, 6), (10, 11), (11, 12)]
GRAPH = RoadGraph(NODES, EDGES, FRAME)
FRAMES = [(suffix, frame) for suffix in ROAD_SUFFIXES for frame in (FRAME, None) if frame or suffix != ".osm"]


def compute_confidence(polylines):
    return {"confidence": np.array([0.9 if line[:, 0].max() < 120 else np.nan for line in polylines], np.float32)}


def read_columns(path, layer):
    schema, _, _, fields = pyogrio.raw.read(path, layer=layer)
    return dict(zip(schema["fields"], fields, strict=True))


@pytest.mark.parametrize(("suffix", "frame"), FRAMES)
@pytest.mark.parametrize("graph", [GRAPH, RoadGraph()], ids=["roads", "empty"])
def test_round_trip_keeps_topology_frame_and_footprint(tmp_path, graph, suffix, frame):
    graph, path = RoadGraph(graph.nodes, graph.edges, frame), tmp_path / f"roads{suffix}"
    write_roads(graph, path, compute_attributes=compute_confidence, footprint=FOOTPRINT)
    result = read_graph(path)
    assert result.georeference == frame
    assert nx.is_isomorphic(
        result.to_networkx(),
        graph.to_networkx(),
        node_match=lambda first, second: np.allclose(first["pos"], second["pos"], atol=0.02),
    )
    assert shapely.from_wkt(LazyGraph(path).read_source().stated.footprint_wkt).equals(FOOTPRINT)


@pytest.mark.parametrize("suffix", ROAD_SUFFIXES)
def test_where_applies_only_if_it_names_a_written_attribute(tmp_path, suffix):
    write_roads(GRAPH, path := tmp_path / f"roads{suffix}", compute_attributes=compute_confidence)
    expected_m = {"confidence > 0.5": 140, "confidence IS NULL": GRAPH.length_m - 140, "highway = 'v'": GRAPH.length_m}
    for where, length_m in expected_m.items():
        graph = read_graph(path, options=ReadOptions(layer="edges", where=where))
        assert graph.length_m == pytest.approx(length_m, abs=0.1)


def test_length_is_geodesic_in_a_nominal_frame(tmp_path):
    frame = Georeference("EPSG:32619", (0.5, 0, 500_000, 0, -1, 4_690_000))
    write_roads(RoadGraph([(0, 0), (100, 0)], [(0, 1)], frame), path := tmp_path / "roads.geojson")
    (feature,) = json.loads(path.read_text())["features"]
    assert feature["properties"] == {"u": 0, "v": 1, "length_m": pytest.approx(50 / 0.9996, abs=0.001)}


def test_geopackage_routes_in_networkx(tmp_path):
    write_roads(GRAPH, path := tmp_path / "roads.gpkg")
    roads, nodes, network = read_columns(path, "roads"), read_columns(path, "nodes"), nx.MultiGraph()
    for u, v, key, length_m in zip(*(roads[name] for name in ("u", "v", "key", "length_m")), strict=True):
        network.add_edge(u, v, key, length_m=length_m)
    positions = FRAME.from_crs(np.column_stack((nodes["x"], nodes["y"]))).round().tolist()
    source, target = (nodes["osmid"][positions.index(xy)] for xy in ([0, 0], [200, 0]))
    assert network.number_of_edges() == 6
    assert nx.shortest_path_length(network, source, target, "length_m") == pytest.approx(200, abs=0.1)
    assert dict(network.degree) == dict(zip(nodes["osmid"], nodes["street_count"], strict=True))


def test_openstreetmap_xml_has_new_objects_and_cannot_be_uploaded(tmp_path):
    graph, text = RoadGraph.from_linestrings([[(x, x % 2) for x in range(4500)]]).to_frame(FRAME), '<a & "b">'
    write_roads(graph, path := tmp_path / "roads.osm", compute_attributes=lambda lines: {"note": [text] * len(lines)})
    root = ElementTree.parse(path).getroot()
    assert root.get("upload") == "never"
    assert all(int(element.get("id")) < 0 for element in root)
    assert [len(way.findall("nd")) for way in root.iter("way")] == [2000, 2000, 502]
    assert {("highway", "road"), ("note", text)} <= {(tag.get("k"), tag.get("v")) for tag in root.iter("tag")}
    assert len(read_graph(path).edges) == len(graph.edges)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("roads.osm", {}, "no georeference"),
        ("roads.shp", {}, "must end in"),
        ("roads.gpkg", {"compute_attributes": lambda _: {"a": [1]}}, "1 values of 'a' for 6 roads"),
        ("roads.gpkg", {"compute_attributes": lambda _: {"U": [1] * 6}}, "reserved"),
        ("roads.gpkg", {"footprint": shapely.Point(0, 0)}, "got a Point"),
    ],
)
def test_invalid_arguments_write_nothing(tmp_path, name, arguments, message):
    with pytest.raises(FormatError, match=message):
        write_roads(RoadGraph(NODES, EDGES), tmp_path / name, **arguments)
    assert not any(tmp_path.iterdir())
