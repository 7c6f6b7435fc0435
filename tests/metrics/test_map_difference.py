import json

import numpy as np
import pytest
import shapely

from roadbench import RoadGraph, diff_map, read_graph, write_graph
from roadbench.formats import ReadOptions
from roadbench.formats.road_network import ROAD_SUFFIXES, write_roads
from roadbench.graph import Georeference
from roadbench.graph.conversion import list_polylines
from roadbench.metrics._explain import unmatched
from tests.maps import FRAME, delete_roads, measure_overlap_m, write_geotiff, write_map
from tests.shared import DATA_DIRECTORY, needs_shared

FOOTPRINT = shapely.box(0, 0, 400, 300)
STREET = [(0, 100), (200, 100), (400, 100)]
NEW_ROADS = [[(200, 20), (200, 100)], [(200, 100), (200, 200), (230, 240)]]
OLD_ROAD = [(50, 250), (150, 250)]
MAP_LINES = [[(-500, 100), *STREET, (900, 100)], OLD_ROAD, [(600, 0), (600, 300)]]


def write_prediction(path, lines=(STREET, *NEW_ROADS), footprint=FOOTPRINT, frame=FRAME):
    """Write a prediction in which each road's confidence is its largest y in kilometres."""
    graph = RoadGraph.from_linestrings(lines)
    write_roads(
        RoadGraph(graph.nodes, graph.edges, frame),
        path,
        compute_attributes=lambda polylines: {"confidence": [line[:, 1].max() / 1000 for line in polylines]},
        footprint=footprint,
    )
    return path


def read_rows(path):
    rows = (feature["properties"] for feature in json.loads(path.read_text())["features"])
    return sorted((row["status"], round(row["length_m"], -1), row["confidence"]) for row in rows)


@pytest.mark.parametrize(
    ("map_suffix", "suffix"), [(".shp", ".geojson"), (".osm", ".gpkg"), (".geojson", ".osm")], ids="{}".format
)
def test_command_writes_both_kinds_within_the_footprint(roadbench, tmp_path, map_suffix, suffix):
    paths = write_map(tmp_path / f"map{map_suffix}", MAP_LINES), write_prediction(tmp_path / f"roads{suffix}")
    result = json.loads(roadbench("diff --out diff.geojson --json", *paths).out)
    expected_m = {"missing": 230, "unseen": 100, "map": 500, "prediction": 630, "map_outside": 1300}
    assert result["lengths_m"] == pytest.approx(expected_m, abs=0.2)
    assert result["footprint"] == {"area_km2": pytest.approx(0.12, abs=1e-4), "sources": {"recorded": 1}}
    expected_rows = [("missing", 80, 0.1), ("missing", 150, 0.24), ("unseen", 100, None)]
    assert read_rows(tmp_path / "diff.geojson") == expected_rows


@pytest.mark.parametrize("suffix", ROAD_SUFFIXES)
def test_output_is_filtered_by_status_and_may_be_empty(tmp_path, suffix):
    map_path, prediction = write_map(tmp_path / "map.shp", MAP_LINES), write_prediction(tmp_path / "roads.geojson")
    diff_map(map_path, prediction, out := tmp_path / f"diff{suffix}")
    missing = read_graph(out, options=ReadOptions(where="status = 'missing'"))
    assert measure_overlap_m(missing, NEW_ROADS) == pytest.approx(missing.length_m, abs=0.1) == 230
    diff_map(prediction, prediction, out, overwrite=True)
    assert read_graph(out).is_empty


def test_misregistration_and_merged_carriageways_are_no_difference(tmp_path):
    lines = [[(0, 95), (400, 95)], [(0, 105), (400, 105)], [(100, 150), (100, 300)], [(150, 200), (400, 200)]]
    predicted = [np.add(line, (5, -4)) for line in (STREET, *lines[2:])]
    result = diff_map(write_map(tmp_path / "map.shp", lines), write_prediction(tmp_path / "p.geojson", predicted))
    assert result.missing.is_empty
    assert result.unseen.is_empty


@pytest.mark.parametrize(("lines", "has_warning"), [([], True), (NEW_ROADS, True), ([STREET], False)])
def test_command_warns_if_nothing_matches(roadbench, tmp_path, lines, has_warning):
    paths = write_map(tmp_path / "map.shp", MAP_LINES), write_prediction(tmp_path / "p.geojson", lines)
    assert ("Few or no predicted roads" in roadbench("diff --out diff.geojson", *paths).err) == has_warning


def test_min_length_applies_to_connected_roads(tmp_path):
    map_path = write_map(tmp_path / "map.shp", [STREET])
    prediction = write_prediction(tmp_path / "p.geojson", [STREET, *NEW_ROADS, [(0, 10), (100, 10)]])
    assert diff_map(map_path, prediction, min_length_m=200).missing.length_m == pytest.approx(230, abs=0.1)


def test_blocks_leave_no_seams(tmp_path, monkeypatch):
    paths = write_map(tmp_path / "map.shp", MAP_LINES), write_prediction(tmp_path / "p.geojson")
    expected = diff_map(*paths)
    monkeypatch.setattr(unmatched, "_BLOCK_SIDE_M", 110.0)
    result = diff_map(*paths)
    assert (result.missing, result.unseen) == (expected.missing, expected.unseen)


def test_hole_in_footprint_is_not_compared(tmp_path):
    prediction = write_prediction(tmp_path / "p.geojson", footprint=FOOTPRINT - shapely.box(80, 200, 160, 280))
    assert diff_map(write_map(tmp_path / "map.shp", MAP_LINES), prediction).unseen.length_m == pytest.approx(30, abs=3)


def test_overlapping_predictions_count_each_road_once(tmp_path):
    east_frame = Georeference(FRAME.crs, (1, 0, 230_150, 0, -1, 900_000))
    write_prediction(tmp_path / "out/a.geojson")
    east_lines = [STREET, *(np.subtract(line, (150, 0)) for line in NEW_ROADS), [(350, 200), (350, 260)]]
    write_prediction(tmp_path / "out/b.gpkg", east_lines, frame=east_frame)
    result = diff_map(write_map(tmp_path / "out/map.shp", MAP_LINES), tmp_path / "out")
    expected_m = {"missing": 290, "unseen": 100, "map": 650, "prediction": 840, "map_outside": 1150}
    assert result.lengths_m == pytest.approx(expected_m, abs=0.2)


@pytest.mark.parametrize("source", ["raster", "image", "plain raster", "empty raster"])
def test_extent_of_a_mask_or_image_is_the_footprint(tmp_path, source):
    graph = RoadGraph() if source == "empty raster" else RoadGraph.from_linestrings([STREET, *NEW_ROADS])
    mask, map_path = graph.to_mask((300, 400), width_px=5) * np.uint8(255), write_map(tmp_path / "map.shp", MAP_LINES)
    prediction, images = write_geotiff(tmp_path / "p.tif", mask), None
    if source == "image":
        images, prediction = prediction, tmp_path / "p.json"
        write_graph(graph, prediction)
    elif source == "plain raster":
        write_graph(RoadGraph.from_linestrings(MAP_LINES), map_path := tmp_path / "map.json")
        np.save(prediction := tmp_path / "p.npy", mask)
    result = diff_map(map_path, prediction, images=images)
    assert result.footprint_sources == {source.split()[-1]: 1}
    assert result.footprint.area == pytest.approx(FOOTPRINT.area, rel=1e-3)
    expected_m = (0, 500) if graph.is_empty else (230, 100)
    assert (result.missing.length_m, result.unseen.length_m) == pytest.approx(expected_m, abs=8)


@pytest.mark.parametrize(("background", "expected_m"), [(0, 0), (np.nan, 100)])
def test_nodata_of_a_raster_is_not_compared_unless_it_is_the_background(tmp_path, background, expected_m):
    values = np.where(RoadGraph.from_linestrings([STREET]).to_mask((300, 400), width_px=5), 1, np.float32(background))
    values[200:] = np.nan
    result = diff_map(write_map(tmp_path / "map.shp", MAP_LINES), write_geotiff(tmp_path / "p.tif", values))
    assert result.unseen.length_m == pytest.approx(expected_m, abs=0.1)


def test_map_that_is_a_raster_limits_the_footprint(tmp_path):
    mask = RoadGraph.from_linestrings([STREET]).to_mask((150, 400), width_px=5) * np.uint8(255)
    result = diff_map(write_geotiff(tmp_path / "map.tif", mask), write_prediction(tmp_path / "p.geojson"))
    assert result.missing.length_m == pytest.approx(130, abs=3)


@pytest.mark.parametrize("footprint", [None, shapely.box(0, 0, 50, 50)], ids=["none", "stale"])
def test_command_says_when_the_footprint_is_assumed(roadbench, tmp_path, footprint):
    paths = write_map(tmp_path / "map.shp", MAP_LINES), write_prediction(tmp_path / "p.gpkg", footprint=footprint)
    rows = [" ".join(line.split()) for line in roadbench("diff --out diff.gpkg", *paths).out.splitlines()]
    assert {"Missing from the map 0.230", "Mapped, but not seen 0.000"} <= {*rows}
    assert any("assumed to be the convex hull" in row for row in rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("map.geojson out/p.geojson --out map.geojson --overwrite", "would replace an input"),
        ("map.geojson out/p.geojson --out plain.geojson", "--overwrite"),
        ("map.geojson out --out out/diff.gpkg", "would be read as a prediction"),
        ("map.geojson out --out diff.shp", "must end in"),
        ("map.geojson out --out diff.gpkg --min-length -1", "--min-length"),
        ("out map.geojson --out diff.gpkg", "must be one file"),
        ("map.geojson plain.geojson --out diff.gpkg", "--images"),
        ("map.geojson out plain.geojson --out diff.gpkg", "has no georeference"),
        ("plain.geojson plain.geojson --out diff.osm", "no georeference"),
        ("plain.geojson empty.geojson --out diff.gpkg", "no roads and no footprint"),
    ],
)
def test_invalid_input_changes_no_file(roadbench, tmp_path, arguments, message):
    write_map(tmp_path / "map.geojson", MAP_LINES)
    write_prediction(tmp_path / "out/p.geojson")
    write_prediction(tmp_path / "plain.geojson", frame=None)
    (tmp_path / "empty.geojson").touch()
    contents = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    result = roadbench(f"diff {arguments}")
    assert result.code == 1
    assert message in result.err
    assert contents == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


@needs_shared
def test_deleted_tenth_of_real_roads_is_found(tmp_path):
    paths = sorted(DATA_DIRECTORY.glob("massachusetts-full-tiles/labels/*.jpg"))
    tiles = [read_graph(path).transformed(offset=(1500 * index, 0)) for index, path in enumerate(paths)]
    lines = [line for tile in tiles for line in list_polylines(tile)]
    labels = write_map(tmp_path / "labels.shp", lines)
    for seed, suffix in ((100, ".shp"), (101, ".osm")):
        kept_lines, deleted_lines = delete_roads(lines, seed)
        result = diff_map(write_map(tmp_path / f"map{suffix}", kept_lines), labels)
        overlap_m = measure_overlap_m(result.missing, deleted_lines)
        assert overlap_m >= 0.95 * shapely.MultiLineString(deleted_lines).length
        assert overlap_m > 0.95 * (result.missing.length_m + result.unseen.length_m)
