"""Behaviour common to all formats."""

import networkx as nx
import numpy as np
import pyogrio.raw
import pytest
import shapely
from hypothesis import given

from roadbench import RoadGraph, read_graph, write_graph
from roadbench.errors import FormatError
from roadbench.formats import graph_files
from roadbench.graph import Georeference
from roadbench.metrics import apls
from tests.formats.helpers import UTM_FRAME, VECTOR_SUFFIXES, get_segment_set
from tests.graphs import CROSSROADS, OVERPASS, generate_graph, get_degrees, lattice_graphs, make_graph, seeds
from tests.shared import DATA_DIRECTORY, needs_shared


@pytest.mark.parametrize("suffix", VECTOR_SUFFIXES)
@given(graph=lattice_graphs() | seeds.map(lambda seed: generate_graph(seed).transformed(offset=-100)))
def test_vector_format_round_trips(tmp_path, suffix, graph):
    write_graph(graph, path := tmp_path / f"a{suffix}")
    assert get_segment_set(read_graph(path)) == get_segment_set(graph)


@pytest.mark.parametrize("suffix", [".gpkg", ".graphml"])
@given(seed=seeds)
def test_georeference_round_trips(tmp_path, suffix, seed):
    write_graph(graph := generate_graph(seed).to_frame(UTM_FRAME), path := tmp_path / f"a{suffix}")
    restored = read_graph(path)
    assert (restored.georeference, apls(graph, restored).score) == (UTM_FRAME, pytest.approx(1, abs=1e-6))


@pytest.mark.parametrize("suffix", VECTOR_SUFFIXES)
def test_junctions_and_overpasses_are_preserved(tmp_path, suffix):
    for graph in (CROSSROADS, OVERPASS):
        write_graph(graph, tmp_path / f"a{suffix}")
        assert get_degrees(read_graph(tmp_path / f"a{suffix}")) == get_degrees(graph)


def test_geopackage_in_feet_and_graphml_in_degrees_agree_in_metres(tmp_path):
    xy_m = np.array([(0.0, 0), (100, 20), (200, 0)])
    wkb = shapely.to_wkb([shapely.LineString(UTM_FRAME.to_crs(xy_m, "EPSG:2249"))])
    pyogrio.raw.write(str(tmp_path / "a.gpkg"), wkb, [], [], driver="GPKG", geometry_type="LineString", crs="EPSG:2249")
    network, lon_lat = nx.MultiDiGraph(crs="epsg:4326"), UTM_FRAME.to_crs(xy_m)
    for node, (lon, lat) in zip((7, 9), lon_lat[::2], strict=True):
        network.add_node(node, x=str(lon), y=str(lat))
    network.add_edge(7, 9, geometry=shapely.LineString(lon_lat).wkt)
    network.add_edge(9, 7, geometry=shapely.LineString(lon_lat[::-1]).wkt)
    nx.write_graphml(network, tmp_path / "a.graphml")
    graphs = [read_graph(tmp_path / name) for name in ("a.gpkg", "a.graphml")]
    assert [graph.length_m for graph in graphs] == pytest.approx([make_graph(xy_m).length_m] * 2, rel=1e-3)
    assert apls(*graphs).score > 0.999


def test_failed_write_preserves_existing_file(tmp_path):
    write_graph(OVERPASS, tmp_path / "a.geojson")
    with pytest.raises(FormatError, match="Cannot write"):
        write_graph(CROSSROADS.to_frame(Georeference("invalid", UTM_FRAME.transform)), tmp_path / "a.geojson")
    assert [read_graph(path) for path in tmp_path.iterdir()] == [OVERPASS]


def test_graph_files_are_listed_by_tile_id(tmp_path):
    for name in ("a.json", "b.GeoJSON", "._a.json", "notes.txt"):
        (tmp_path / name).touch()
    assert list(graph_files(tmp_path)) == ["a", "b"]
    assert read_graph(tmp_path / "b.GeoJSON") == RoadGraph()
    (tmp_path / "a.geojson").touch()
    with pytest.raises(FormatError, match="both tile 'a'"):
        graph_files(tmp_path)


@needs_shared
@pytest.mark.parametrize(
    ("pattern", "file_count"),
    [
        ("spacenet3-*/**/*.geojson", 45),
        ("cityscale-graphs/**/*.p", 4),
        ("gld-road-predictions/cityscale/*.p", 27),
        ("massachusetts-full-tiles/[lp]*/*.jpg", 6),
    ],
)
def test_real_files_are_readable(pattern, file_count):
    graphs = {path: read_graph(path) for path in DATA_DIRECTORY.glob(pattern)}
    assert len(graphs) == file_count
    assert all(graph.is_empty == (path.stat().st_size == 0) for path, graph in graphs.items())
