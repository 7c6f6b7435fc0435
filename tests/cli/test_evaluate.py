"""``evaluate``, ``show`` and ``convert`` on directories and options as users have them."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from roadbench import read_graph, runs, write_graph
from tests.formats.encodings import SIDE_M, UTM_CRS, generate_network, project, write_mask, write_plain
from tests.formats.helpers import parse_apls, parse_output
from tests.graphs import make_graph

NETWORK = generate_network(0)


def write_tagged_roads(path, kinds):
    """Write `NETWORK` as ``highway=primary``, and one more line for each (key, value) of `kinds`."""
    document = json.loads(write_plain(path, project(NETWORK)).read_text())
    for feature in document["features"]:
        feature["properties"] = {"highway": "primary"}
    for index, (key, value) in enumerate(kinds):
        line = project(make_graph([(110, 110 + 9 * index), (230, 110 + 9 * index)])).nodes.tolist()
        geometry = {"type": "LineString", "coordinates": line}
        document["features"].append({"type": "Feature", "properties": {key: value}, "geometry": geometry})
    path.write_text(json.dumps(document))


def test_reading_of_each_side_is_printed_and_recorded(roadbench):
    write_mask(Path("t.tif"), NETWORK, 0.5, UTM_CRS)
    write_tagged_roads(Path("p.geojson"), [("railway", "rail")] * 2)
    output = parse_output(roadbench("evaluate t.tif p.geojson --json --out run"))
    assert "480 x 480 px at 0.5 m/px" in output["coordinates"]["truth"]
    assert "longitude and latitude; features left out: 2 " in output["coordinates"]["proposal"]
    assert sum(output["skipped"]["proposal"].values()) == 2
    assert runs.read_record("run").imported.coordinates == output["coordinates"]
    table = roadbench("evaluate t.tif p.geojson").out
    assert f"Truth: {output['coordinates']['truth']}\n" in table
    assert "GEO F1" in table
    assert f"Proposal: {output['coordinates']['proposal']}\n" in roadbench("show t.tif p.geojson --image t.tif").err


def test_where_applies_to_both_sides_or_to_one(roadbench):
    for name in ("t", "p"):
        write_tagged_roads(Path(f"{name}.geojson"), [("highway", "path")])
    evaluate = "evaluate t.geojson p.geojson --json --where"
    assert parse_apls(roadbench(evaluate, "highway = 'primary'")) == 1
    assert parse_apls(roadbench(evaluate, "truth:highway = 'primary'")) < 0.99
    assert roadbench("convert t.geojson a.json --where", "highway = 'path'").code == 0
    assert read_graph("a.json").length_m == pytest.approx(120, rel=1e-3)
    assert "--threshold applies to masks" in roadbench("evaluate t.geojson p.geojson --threshold 1").err
    assert "--band must be an integer" in roadbench("evaluate t.geojson p.geojson --band x").err


def test_mask_values_leave_a_binary_truth_unchanged(roadbench):
    classes = (np.array(Image.open(write_mask(Path("t.png"), NETWORK))) > 0) * np.uint8(2)
    classes[110:140, 120:220] = 1
    Image.fromarray(classes).save("p.png")
    assert "--mask-values" in roadbench("evaluate t.png p.png").err
    for value in ("2", "proposal:2"):
        assert parse_apls(roadbench(f"evaluate t.png p.png --json --mask-values {value}")) == 1


@pytest.mark.parametrize(("tile_id", "protocol"), [("tile", "spacenet-challenge"), ("AOI_2_Vegas_img7", "standard")])
def test_wkt_pixels_of_a_chip_measure_31_cm(roadbench, tile_id, protocol):
    for name, offset_m in (("t", 0), ("p", 2)):
        path = write_plain(Path(f"{name}.csv"), NETWORK.transformed(1 / 0.31, offset_m / 0.31))
        path.write_text(path.read_text().replace("tile", tile_id))
    assert parse_apls(roadbench(f"evaluate t.csv p.csv --json --protocol {protocol}")) > 0.95
    assert parse_apls(roadbench(f"evaluate t.csv p.csv --json --protocol {protocol} --pixel-size 1")) < 0.5


def test_unpaired_names_are_listed(roadbench):
    for name in ("truth/north", "truth/south", "out/tile1"):
        write_graph(NETWORK, f"{name}.json")
    for option in ("", "--missing empty"):
        code, _, error = roadbench(f"evaluate truth out {option}")
        assert (code, "--missing" in error) == (1, False)
        assert "'north', 'south'; the predictions have 'tile1'" in error
    write_graph(NETWORK, "out/north.json")
    assert "south. These predictions match no tile: tile1" in roadbench("evaluate truth out").err


def test_stray_files_hide_no_mask(roadbench):
    for directory in ("truth", "out"):
        for name in "ab":
            write_mask(Path(directory, f"{name}.png"), NETWORK)
        Path(directory, "metrics.json").write_text('{"iou": 0.7, "nodes": 12, "edges": 11}')
        Path(directory, "log.jsonl").write_text('{"loss": 0.5}\n{"loss": 0.4}\n')
        Path(directory, "log.csv").write_text("epoch,loss\n1,0.5\n")
        Path(directory, "history.pkl").write_bytes(pickle.dumps({"loss": [0.5]}))
    output = parse_output(roadbench("evaluate truth out --json"))
    assert (output["tiles"], output["scores"]["apls"]) == (2, 1)


def test_truncated_truth_is_not_ignored(roadbench):
    for name in ("truth/a", "out/a", "out/b"):
        write_graph(NETWORK, f"{name}.json")
    Path("truth/b.json").write_text('{"nod')
    assert "b.json" in roadbench("evaluate truth out").err


@pytest.mark.parametrize("name", ["data/7_pred.png", "data/7_sat.geojson", "data/7.json", "out/7_mask.png"])
def test_predictions_beside_images_and_masks_are_scored_against_the_masks(roadbench, name):
    write_mask(Path("data/7_mask.png"), NETWORK)
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (SIDE_M, SIDE_M, 3), np.uint8)).save("data/7_sat.jpg")
    path, proposal = Path(name), make_graph(*NETWORK.segments[:-1])
    write_mask(path, proposal) if path.suffix == ".png" else write_graph(proposal, path)
    output = parse_output(roadbench("evaluate data --json", path.parent))
    assert output["tiles"] == 1
    assert 0.5 < output["scores"]["apls"] < 0.95


def test_saturated_tile_is_scored_as_a_failure(roadbench):
    for name in ("truth/a", "truth/b", "out/a"):
        write_mask(Path(f"{name}.png"), NETWORK)
    Image.new("L", (SIDE_M, SIDE_M), 255).save("out/b.png")
    assert parse_apls(roadbench("evaluate truth out --json")) == pytest.approx(0.5, abs=0.03)


def test_inputs_and_finished_runs_are_never_replaced(roadbench):
    write_mask(Path("truth/tile.png"), NETWORK)
    write_plain(Path("out/solution.csv"), NETWORK)
    for _ in range(2):  # Scores may be written beside the predictions, and replaced.
        assert roadbench("evaluate truth out --per-tile out/tiles.csv").code == 0
    assert roadbench("evaluate truth out --out run").code == 0
    contents = {path: path.read_bytes() for path in Path().rglob("*.*")}
    for command in (
        "evaluate truth out --per-tile out/solution.csv",
        "evaluate truth out --per-tile run/scores.csv",
        "evaluate truth out --out other --per-tile other/scores.csv",
        "show truth/tile.png out/solution.csv --out truth/tile.png",
        "convert out/solution.csv run/predictions/tile.json --overwrite",
    ):
        assert roadbench(command).code == 1
    assert contents == {path: path.read_bytes() for path in Path().rglob("*.*")}


def test_converted_pixels_keep_their_unknown_scale(roadbench):
    write_plain(Path("p.graph"), NETWORK.transformed(2))
    for suffix in ("geojson", "csv", "png"):
        assert roadbench(f"convert p.graph a.{suffix}").code == 0
        assert read_graph(f"a.{suffix}", pixel_size_m=0.5).length_m == pytest.approx(NETWORK.length_m, rel=0.02)
