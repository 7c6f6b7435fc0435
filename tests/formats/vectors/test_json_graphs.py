import json

import numpy as np
import pyproj
import pytest
from hypothesis import given

from roadbench import read_graph, write_graph
from roadbench.errors import FormatError, GraphError
from roadbench.metrics import apls
from tests.formats.helpers import UTM_FRAME
from tests.graphs import CROSSROADS, generate_graph, lattice_graphs, make_graph, seeds
from tests.shared import DATA_DIRECTORY, needs_shared


def write_lines(path, *polylines, **members):
    features = [{"type": "Feature", "geometry": {"type": "LineString", "coordinates": line}} for line in polylines]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features, **members}))
    return path


@given(graph=lattice_graphs())
def test_json_round_trips_exactly(tmp_path, graph):
    for expected in (graph, graph.to_frame(UTM_FRAME)):
        write_graph(expected, tmp_path / "a.json")
        assert read_graph(tmp_path / "a.json") == expected


@given(seed=seeds)
def test_geojson_round_trips_with_and_without_georeference(tmp_path, seed):
    for graph in (generate_graph(seed, size=60), generate_graph(seed).to_frame(UTM_FRAME)):
        write_graph(graph, tmp_path / "a.geojson")
        restored = read_graph(tmp_path / "a.geojson")
        assert restored.georeference == graph.georeference
        assert apls(graph, restored).score == pytest.approx(1, abs=1e-6)


def test_geojson_is_longitude_then_latitude_with_north_up(tmp_path):
    write_graph(make_graph([(0, 0), (0, 100)]).to_frame(UTM_FRAME), tmp_path / "a.geojson")
    (feature,) = json.loads((tmp_path / "a.geojson").read_text())["features"]
    (lon, top), (_, bottom) = feature["geometry"]["coordinates"]
    assert (lon, top) == pytest.approx((-69, 42.452), abs=1e-3)
    assert bottom < top


def test_lon_lat_is_projected_to_true_metres_with_y_down(tmp_path):
    graph = read_graph(write_lines(tmp_path / "a.geojson", [[10, 60.001, 7], [10, 60], [10.002, 60]]))
    lengths = pyproj.Geod(ellps="WGS84").line_lengths([10, 10, 10.002], [60.001, 60, 60])
    np.testing.assert_allclose(graph.nodes, [(0, 0), (0, lengths[0]), lengths[::-1]], atol=0.01)


def test_two_georeferenced_files_are_scored_in_one_frame(tmp_path):
    road, distant_road = [[2.3, 48.8], [2.302, 48.8]], [[2.29, 48.81], [2.2901, 48.81]]
    truth = read_graph(write_lines(tmp_path / "t.geojson", road))
    assert (
        apls(truth, read_graph(write_lines(tmp_path / "p.geojson", road, distant_road))).truth_to_proposal.score
        > 0.9999
    )
    assert apls(truth, read_graph(write_lines(tmp_path / "p.geojson", (np.array(road) + 0.001).tolist()))).score == 0
    projected = np.column_stack(
        pyproj.Transformer.from_crs(4326, 3857, always_xy=True).transform(*zip(*road, strict=True))
    )
    crs = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::3857"}}
    assert apls(truth, read_graph(write_lines(tmp_path / "p.geojson", projected.tolist(), crs=crs))).score > 0.9999
    with pytest.raises(GraphError, match="map coordinates"):
        apls(truth, CROSSROADS)


def test_geojson_unit_is_inferred_from_edge_length(tmp_path):
    assert read_graph(write_lines(tmp_path / "a.geojson", [[0, 0], [300, 400]])) == make_graph([(0, 0), (300, 400)])
    assert read_graph(write_lines(tmp_path / "a.geojson", [[0, 0], [3, 4]])).length_m == 5
    ambiguous_path = write_lines(tmp_path / "b.json", [[0, 0], [0.3, 0.4]])
    with pytest.raises(FormatError, match="could be pixels"):
        read_graph(ambiguous_path)
    assert read_graph(ambiguous_path, pixel_size_m=0.5).length_m == 0.25


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_accepts_bom_crlf_and_mixed_case(tmp_path, encoding):
    (tmp_path / "A.JSON").write_text('{"Nodes": [[0, 0], [3, 4]],\r\n"Edges": [[0, 1]]}\r\n', encoding=encoding)
    assert read_graph(tmp_path / "A.JSON", pixel_size_m=2).length_m == 10


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "", "not valid JSON"),
        ("a.json", '{"nodes": [[0, 0]], "edg', "not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", "[]", "JSON object"),
        ("a.json", '{"vertices": []}', "'vertices'"),
        ("a.json", '{"nodes": [[0, NaN]], "edges": []}', "not finite"),
        ("a.json", '{"nodes": [[0, 0]], "edges": [[0, 1]]}', "missing node"),
        ("a.json", '{"nodes": [], "edges": [], "georeference": 3}', "georeference"),
        ("a.geojson", '{"type": "FeatureCollection"}', "not valid GeoJSON"),
        ("a.geojson", '{"type": "linestring"}', "no type 'linestring'"),
        ("a.geojson", '{"type": "Polygon", "coordinates": []}', "centrelines"),
        ("a.geojson", '{"type": "LineString", "coordinates": [["a", 1], [2, 3]]}', "numbers"),
        ("a.txt", "", "must end in"),
    ],
    ids=lambda value: value[:24],
)
def test_error_message_includes_file_and_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(FormatError, match=rf"{name}.*{message}"):
        read_graph(tmp_path / name)


@needs_shared
def test_real_geojson_files_are_readable():
    lengths = [read_graph(path).length_m for path in DATA_DIRECTORY.rglob("*.geojson")]
    assert len(lengths) > 40
    assert 1000 < max(lengths) < 10_000
