"""What files state about their coordinates."""

import csv
import json
import pickle

import networkx as nx
import pandas as pd
import pyproj
import pytest

from roadbench.formats.source import StatedCoordinates
from roadbench.formats.vector_readers import VECTOR_WRITERS, write_wkt_csv
from roadbench.formats.vectors.coordinates import normalize_crs
from roadbench.graph import Georeference
from roadbench.graph.georeference import LON_LAT
from tests.formats.helpers import VECTOR_SUFFIXES, get_segment_set
from tests.formats.vectors.writers import WRITERS, make_line, read_source, write_features
from tests.graphs import CROSSROADS, make_graph

FRAME = Georeference("+proj=utm +zone=19 +datum=WGS84", (1, 0, 500_000, 0, -1, 4_700_000))
ROAD = make_graph([(1, 2), (30, 40.5)])


def write_output(graph, path, unit):
    if path.suffix == ".csv":
        write_wkt_csv({"a": graph}, path, unit)
    else:
        VECTOR_WRITERS[path.suffix](graph, path, unit)
    return path


@pytest.mark.parametrize("suffix", VECTOR_SUFFIXES)
@pytest.mark.parametrize("unit", ["m", "px", None])
def test_output_states_its_unit(tmp_path, suffix, unit):
    source = read_source(write_output(CROSSROADS, tmp_path / f"a{suffix}", unit), layer="lines", where="lanes > 2")
    assert source.stated == StatedCoordinates(unit=unit or ("px" if suffix == ".csv" else None))
    assert get_segment_set(source.graph) == get_segment_set(CROSSROADS)


@pytest.mark.parametrize("suffix", VECTOR_SUFFIXES)
def test_output_states_its_frame(tmp_path, suffix):
    stated = read_source(write_output(CROSSROADS.to_frame(FRAME), tmp_path / f"a{suffix}", "m")).stated
    is_projected = suffix in (".geojson", ".gpkg", ".graphml")
    assert stated == StatedCoordinates(frame=FRAME, **{"crs": LON_LAT} if is_projected else {"unit": "m"})


def test_metadata_is_invisible_to_other_parsers(tmp_path):
    content = write_output(ROAD.to_frame(FRAME), tmp_path / "a.p", "m").read_bytes()
    assert pickle.loads(content) == {(2, 1): [(40.5, 30)], (40.5, 30): [(2, 1)]}
    # RoadTracer's readers skip a last line that has neither a space nor a newline.
    text, _, last_line = write_output(ROAD.to_frame(FRAME), tmp_path / "a.graph", "m").read_text().rpartition("\n")
    assert (text, " " in last_line) == ("1 2\n30 40.5\n\n0 1\n1 0", False)
    path, expected_row = write_output(ROAD, tmp_path / "a.csv", "m"), ["a", "LINESTRING (1.0 2.0, 30.0 40.5)"]
    assert list(csv.reader(path.read_text().splitlines()))[1:] == [expected_row]
    table = pd.read_csv(path)
    assert table[["ImageId", "WKT_Pix"]].to_numpy().tolist() == [expected_row]
    table.to_csv(path, index=False)
    assert read_source(path).stated.unit == "m"


def test_graphml_has_the_string_attributes_that_osmnx_requires(tmp_path):
    network = nx.read_graphml(write_output(CROSSROADS.to_frame(FRAME), tmp_path / "a.graphml", "m"), node_type=int)
    nodes, edges = [data for _, data in network.nodes(data=True)], [data for *_, data in network.edges(data=True)]
    assert {type(value) for data in nodes + edges for value in data.values()} == {str}
    assert sorted(data["street_count"] for data in nodes) == ["1", "1", "1", "1", "4"]
    assert (network.graph["crs"], set(edges[0])) == ("epsg:4326", {"osmid", "oneway", "length", "id"})


@pytest.mark.parametrize("suffix", WRITERS)
def test_foreign_file_states_only_what_its_format_defines(tmp_path, suffix):
    stated = read_source(write_features(tmp_path / f"a{suffix}", [(make_line((0, 0), (1, 1)), {})])).stated
    is_geojson = suffix.startswith((".geojson", ".tsv"))
    assert stated == StatedCoordinates(crs=None if suffix == ".csv" else LON_LAT, is_crs_implied=is_geojson)


def test_geojson_with_only_the_georeference_key_is_in_metres(tmp_path):
    document = {"type": "FeatureCollection", "roadbench:georeference": None, "features": []}
    (tmp_path / "a.geojson").write_text(json.dumps(document))
    assert read_source(tmp_path / "a.geojson").stated == StatedCoordinates(unit="m")


@pytest.mark.parametrize(
    ("crs", "expected"),
    [
        ("{'init': 'epsg:4326'}", LON_LAT),
        ("{u'init': u'epsg:2249', u'no_defs': True}", "EPSG:2249"),
        ("+init=epsg:32632", "EPSG:32632"),
        ({"proj": "utm", "zone": 19, "south": True, "datum": "WGS84", "units": "m"}, "EPSG:32719"),
        ({"proj": "utm", "zone": 19, "south": False, "datum": "WGS84"}, "EPSG:32619"),
        ("urn:ogc:def:crs:OGC:1.3:CRS84", LON_LAT),
        ("urn:ogc:def:crs:EPSG::4326", LON_LAT),
        (3857, "EPSG:3857"),
    ],
)
def test_crs_spellings_are_normalized(crs, expected):
    assert pyproj.CRS(normalize_crs(crs)) == pyproj.CRS(expected)
