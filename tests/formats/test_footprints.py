import json

import numpy as np
import pytest
import shapely

from roadbench import RoadGraph, read_graph, write_graph
from roadbench.errors import FormatError, GraphError
from roadbench.formats.footprints import clip_to_polygon, parse_footprint
from roadbench.formats.pairing import GroundTruth, pair_files
from roadbench.formats.road_network import write_roads
from roadbench.metrics import apls, evaluate
from roadbench.runs import evaluate_predictions
from tests.maps import FRAME, write_geotiff, write_map

LINES = [[(0, 50), (100, 50), (400, 50)], [(100, 0), (100, 50), (100, 200)], [(300, 100), (300, 200)]]
TRUTH = RoadGraph.from_linestrings(LINES).to_frame(FRAME)
WEST = shapely.box(0, 0, 200, 200)


@pytest.fixture
def prediction(tmp_path):
    """A perfect prediction of the western half, which has 400 of the truth's 700 m."""
    write_roads(clip_to_polygon(TRUTH, WEST), path := tmp_path / "out/a.gpkg", footprint=WEST)
    return path


def test_clipping_keeps_junctions_and_overpasses():
    graph = RoadGraph([(-50, 50), (100, 50), (100, 250), (50, 0), (50, 100)], [(0, 1), (1, 2), (3, 4)])
    clipped = clip_to_polygon(graph, WEST - shapely.box(90, 100, 110, 120))
    assert sorted(line.length for line in clipped.to_linestrings()) == [80, 100, 150]
    assert clip_to_polygon(graph, shapely.Polygon()).is_empty


@pytest.mark.parametrize("wkt", ["LINESTRING (0 0, 1 1)", "POLYGON ((0 0, 1 1", "POLYGON ((0 0, 1 0, 1 1e99, 0 0))"])
def test_invalid_footprint_is_refused(wkt):
    with pytest.raises(FormatError, match="roadbench:footprint must be a POLYGON"):
        parse_footprint(wkt)


def test_evaluate_clips_a_map_and_reports_the_rest(roadbench, tmp_path, prediction):
    output = roadbench("evaluate --metric apls --json", write_map(tmp_path / "map.shp", LINES), prediction)
    result = json.loads(output.out)
    assert result["scores"]["apls"] == pytest.approx(1)
    assert result["outside_footprint"] == pytest.approx({"length_m": 300, "fraction": 3 / 7})
    assert "0.30 km of road (42.9%) outside" in result["coordinates"]["truth"]
    assert "42.9% of the truth" in output.err


def test_library_clips_a_map_and_logs_the_rest(tmp_path, prediction, caplog):
    truth = write_map(tmp_path / "map.shp", LINES)
    assert apls(read_graph(truth), read_graph(prediction)).score == pytest.approx(1)
    assert evaluate({"a": truth}, {"a": prediction}).summary.scores["apls"] == pytest.approx(1)
    assert caplog.text.count("(42.9%) outside the prediction's footprint") == 2


@pytest.mark.parametrize("kind", ["dataset", "tile frame", "mask", "chip", "beside its image"])
def test_footprint_does_not_clip_a_tile(tmp_path, prediction, kind):
    mask = TRUTH.to_mask((200, 400), width_px=5) * np.uint8(255)
    if kind == "dataset":
        truth = GroundTruth({"a": lambda: TRUTH})
    elif kind == "tile frame":
        write_graph(TRUTH, truth := tmp_path / "a.geojson")
    elif kind == "mask":
        truth = write_geotiff(tmp_path / "a.tif", mask)
    elif kind == "chip":
        truth = write_map(tmp_path / "SN3_roads_train_AOI_2_Vegas_geojson_roads_img7.geojson", LINES)
    else:
        truth = write_map(tmp_path / "labels/a.geojson", LINES)
        write_geotiff(tmp_path / "images/a.tif", mask)
    (load_truth,) = pair_files(truth, prediction).truths.values()
    assert load_truth().length_m == pytest.approx(700, abs=15)


def test_footprint_that_excludes_its_own_roads_is_ignored(tmp_path):
    write_roads(TRUTH, path := tmp_path / "p.geojson", footprint=WEST)
    result = evaluate_predictions(write_map(tmp_path / "map.shp", LINES), path, metrics=["apls"])
    assert result.outside_footprint["length_m"] == 0
    assert "outside its own footprint" in result.coordinates["truth"]


def test_footprint_without_any_truth_is_not_a_perfect_score(tmp_path):
    write_roads(RoadGraph(georeference=FRAME), path := tmp_path / "p.geojson", footprint=shapely.box(0, 0, 9, 9))
    with pytest.raises(GraphError, match="outside the proposal's footprint"):
        evaluate_predictions(write_map(tmp_path / "map.shp", LINES), path)


def test_imported_run_of_a_clipped_map_is_ranked_apart(tmp_path, prediction):
    write_roads(TRUTH, whole := tmp_path / "whole.gpkg", footprint=shapely.box(0, 0, 400, 200))
    truth = write_map(tmp_path / "map.shp", LINES)
    records = [evaluate_predictions(truth, path, out=tmp_path / path.stem).record for path in (prediction, whole)]
    assert records[0].dataset.fingerprint != records[1].dataset.fingerprint
    assert "42.9%" in records[0].imported.coordinates["truth"]
