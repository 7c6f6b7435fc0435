"""Each dataset through `run`, `leaderboard` and `compare`, on a tiny synthetic copy of its layout."""

import json

import numpy as np
import pandas as pd
import pytest

from roadbench import write_graph
from roadbench.datasets import load_dataset, roadtracer
from roadbench.leaderboard import compare
from roadbench.plugin import installed
from tests.chips import write_chip
from tests.datasets.synthetic import ROADS, write_adjacency_pickle, write_image, write_mask, write_region
from tests.maps import write_geotiff, write_map

METHOD_SOURCE = """
from roadbench import RoadGraph
from roadbench.plugin import Method, Settings

class LineSettings(Settings):
    y_px: float = 30.0

class Line(Method):
    settings_type = LineSettings

    def predict(self, image, pixel_size_m):
        y_px = self.settings.y_px
        return RoadGraph.from_linestrings([[(0, y_px), (image.shape[1], y_px)]]).transformed(pixel_size_m)
"""
CHIP_SPLIT = {"train": ["AOI_2_Vegas_1", "AOI_2_Vegas_2"], "test": ["AOI_2_Vegas_3", "AOI_2_Vegas_4"]}


def write_spacenet(root):
    for number in range(1, 5):
        write_chip(root, "new", number)
    (root / "data_split.json").write_text(json.dumps(CHIP_SPLIT))
    return CHIP_SPLIT["test"]


def write_spacenet_sat2graph(root):
    for chip_id in (*CHIP_SPLIT["train"], *CHIP_SPLIT["test"]):
        write_image(root / f"RGB_1.0_meter/{chip_id}__rgb.png", 400)
        write_adjacency_pickle(root / f"RGB_1.0_meter/{chip_id}__gt_graph.p", ROADS.transformed((1, -1), (0, 400)))
    (root / "data_split.json").write_text(json.dumps(CHIP_SPLIT))
    return CHIP_SPLIT["test"]


def write_cityscale(root):
    for number in (0, 9, 18, 19):
        write_region(root / "20cities", number)
    return ["19", "9"]


def write_globalscale(root):
    for number in (0, 2375):
        write_region(root / "train", number)
    for number in (0, 1):
        write_region(root / "in-domain-test", number)
    return ["2714", "2715"]


def write_roadtracer(root):
    for city in ("san jose", "new york"):
        write_graph(ROADS.transformed(offset=-64), root / f"graphs/{city}.graph")
        for x, y in ((-1, -1), (0, -1), (-1, 0), (0, 0)):
            write_image(root / f"imagery/{city}_{x}_{y}_sat.png", 64)
    return ["new york"]


def write_massachusetts(root):
    for split, number in (("train", 1), ("valid", 2), ("test", 3), ("test", 4)):
        write_image(root / f"{split}/sat/1007866{number}_15.tiff")
        write_mask(root / f"{split}/map/1007866{number}_15.tif")
    return ["10078663_15", "10078664_15"]


def write_deepglobe(root):
    for number in (1, 2, 9, 10):
        write_image(root / f"train/{number}_sat.jpg")
        write_mask(root / f"train/{number}_mask.png")
    (root / "train.txt").write_text("1\n2\n")
    (root / "val.txt").write_text("9\n10\n")
    return ["10", "9"]


def write_folder(root):
    test_ids = ["007", "1e3", "7", "NA"]
    for split, tile_ids in (("train", ["1", "2"]), ("test", test_ids)):
        for tile_id in tile_ids:
            write_image(root / f"{split}/images/{tile_id}.png")
            write_mask(root / f"{split}/labels/{tile_id}.png")
    return test_ids


def write_scene(root):
    root.mkdir()
    write_geotiff(root / "town.tif", np.random.default_rng(0).integers(1, 256, (512, 512, 3), dtype=np.uint8))
    write_map(root / "roads.shp", [np.array([(0.0, y), (512, y)]) for y in range(16, 512, 32)])
    return sorted(tile.id for tile in load_dataset("scene", root).test)


WRITERS = {
    "spacenet": write_spacenet,
    "spacenet-sat2graph": write_spacenet_sat2graph,
    "cityscale": write_cityscale,
    "globalscale": write_globalscale,
    "roadtracer": write_roadtracer,
    "massachusetts": write_massachusetts,
    "deepglobe": write_deepglobe,
    "folder": write_folder,
    "scene": write_scene,
}


@pytest.mark.parametrize("dataset", sorted(installed().datasets))
def test_run_leaderboard_and_compare_keep_tile_ids(roadbench, tmp_path, monkeypatch, dataset):
    monkeypatch.setattr(roadtracer, "TILE_PX", 64)
    monkeypatch.setattr(roadtracer.RoadTracer, "side_px", 128)
    (tmp_path / "line.py").write_text(METHOD_SOURCE)
    if dataset == "demo":
        options = "--set dataset.train_tiles=2 --set dataset.test_tiles=2"
        expected_ids = ["synthetic-test-000", "synthetic-test-001"]
    else:
        options, expected_ids = "--data-dir data", WRITERS[dataset](tmp_path / "data")
    records = []
    for y_px in (30, 80):
        command = f"run --method line.py:Line --dataset {dataset} {options} --set y_px={y_px} --out runs/{y_px} --json"
        result = roadbench(command)
        assert result.code == 0, result.err
        records.append(json.loads(result.out))

    assert roadbench("leaderboard runs --out table.csv").code == 0
    table = pd.read_csv(tmp_path / "table.csv").query("protocol == 'standard'")
    assert sorted(table["apls"]) == pytest.approx(sorted(record["scores"]["apls"] for record in records), abs=1e-4)
    assert roadbench("compare runs/30 runs/80").code == 0
    assert sorted(compare("runs/30", "runs/80").tiles.index) == expected_ids
