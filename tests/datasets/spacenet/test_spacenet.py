import csv
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import shapely

from roadbench import RoadGraph, write_graph
from roadbench.datasets import spacenet, splits
from roadbench.datasets.spacenet import SpaceNet, SpaceNetSettings
from roadbench.errors import DatasetError, FormatError
from roadbench.graph import Georeference
from roadbench.metrics import apls
from tests.chips import ROADS, SPAN_DEG, write_chip
from tests.graphs import make_graph
from tests.shared import DATA_DIRECTORY, needs_shared

SPLIT = {"train": ["AOI_2_Vegas_1", "AOI_2_Vegas_7"], "validation": [], "test": ["AOI_2_Vegas_10"]}


def write_dataset(root, layout="new"):
    for number in (1, 10, 99):
        write_chip(root, layout, number)
    (root / "data_split.json").write_text(json.dumps(SPLIT))
    return root


def load_splits(root):
    return SpaceNet(SpaceNetSettings()).load(root)


@pytest.mark.parametrize("layout", ["new", "old", "pan_mul"])
def test_each_layout_yields_upright_400_px_tiles(tmp_path, layout):
    splits = load_splits(write_dataset(tmp_path, layout))
    (train,), (tile,) = splits.train, splits.test
    assert (train.id, tile.id) == ("AOI_2_Vegas_1", "AOI_2_Vegas_10")
    assert tile.image.shape == (400, 400, 3)
    assert splits.subset
    assert apls(ROADS, tile.graph).score == pytest.approx(1)
    red = tile.image[..., 0]
    assert red[tile.graph.to_mask((400, 400))].mean() > 200 > 60 > red[200:, :200].mean()


def test_cache_is_reused_until_source_file_changes(tmp_path, monkeypatch):
    fingerprint = load_splits(write_dataset(tmp_path)).fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(spacenet, "convert_chip", None)
        assert load_splits(tmp_path).fingerprint == fingerprint
    next(tmp_path.rglob("*img10.geojson")).write_bytes(b"")
    assert load_splits(tmp_path).test[0].graph.is_empty
    assert load_splits(tmp_path).fingerprint != fingerprint


def test_split_download_is_verified(tmp_path, monkeypatch):
    root, remote = write_dataset(tmp_path / "data" / "root"), tmp_path / "remote.json"
    monkeypatch.setenv("ROADBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(splits, "SPACENET_URL", remote.as_uri())
    content = (root / "data_split.json").read_bytes()
    (root / "data_split.json").unlink()
    with pytest.raises(DatasetError, match=r"could not be downloaded.*--split-file"):
        load_splits(root)
    remote.write_bytes(content)
    with pytest.raises(DatasetError, match="checksum"):
        load_splits(root)
    monkeypatch.setattr(splits, "SPACENET_SHA256", hashlib.sha256(content).hexdigest())
    assert len(load_splits(root).test) == 1


def test_invalid_input_error_names_cause(tmp_path):
    with pytest.raises(DatasetError, match=r"no files of spacenet.*s3://spacenet-dataset"):
        load_splits(tmp_path)
    next(write_dataset(tmp_path).rglob("*img10.tif")).write_bytes(b"II*\0 not an image")
    with pytest.raises(FormatError, match=r"img10\.tif"):
        load_splits(tmp_path)
    (tmp_path / "data_split.json").write_text(json.dumps({**SPLIT, "test": ["AOI_2_Vegas_1"]}))
    with pytest.raises(DatasetError, match="also used for training"):
        load_splits(tmp_path)


def test_concurrent_processes_share_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROADBENCH_CACHE", str(tmp_path / "cache"))
    code = "from tests.datasets.spacenet.test_spacenet import *; print(load_splits(Path(sys.argv[1])).fingerprint)"
    command = [sys.executable, "-c", code, write_dataset(tmp_path / "data")]
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[3]) for _ in range(2)
    ]
    assert {process.communicate()[0].strip() for process in processes} == {load_splits(tmp_path / "data").fingerprint}
    assert [process.returncode for process in processes] == [0, 0]
    assert len(list((tmp_path / "cache/tiles").iterdir())) == 4


@needs_shared
def test_real_chips_match_official_pixel_labels():
    splits = load_splits(DATA_DIRECTORY / "spacenet3-sample")
    assert (len(splits.train), len(splits.validation), len(splits.test), splits.subset) == (23, 0, 5, True)
    rows = [
        row
        for path in (DATA_DIRECTORY / "spacenet3-truth").iterdir()
        for row in csv.DictReader(path.read_text().splitlines())
    ]
    for tile in (*splits.train, *splits.test):
        wkt = [row["WKT_Pix"] for row in rows if row["ImageId"].replace("_img", "_") == tile.id]
        expected = RoadGraph.from_linestrings(shapely.from_wkt(wkt)).transformed(400 / 1300)
        assert apls(expected, tile.graph).score > 0.99, tile.id


def test_chip_without_labels_is_named(tmp_path, caplog):
    write_chip(write_dataset(tmp_path), "new", 7)
    next(tmp_path.rglob("*img7.geojson")).unlink()
    assert len(load_splits(tmp_path).train) == 1
    assert "no labels: AOI_2_Vegas_7" in caplog.text


def test_road_labels_csv_replaces_geojson(tmp_path):
    for path in write_dataset(tmp_path).rglob("*.geojson"):
        path.unlink()
    rows = [f'AOI_2_Vegas_img{number},"LINESTRING (0 260, 1300 260)"' for number in (1, 10)]
    (tmp_path / "SN3_roads_train_AOI_2_Vegas_road_labels.csv").write_text("\n".join(["ImageId,WKT_Pix", *rows]))
    truth = SpaceNet(SpaceNetSettings()).load_ground_truth(tmp_path)
    for graph in (truth.graphs["AOI_2_Vegas_10"](), load_splits(tmp_path).test[0].graph):
        assert graph.nodes.tolist() == [[0, 80], [400, 80]]


def test_published_split_with_overlapping_chips_is_usable(tmp_path):
    write_chip(write_dataset(tmp_path), "new", 7, west=-115 + SPAN_DEG / 2)
    assert "overlap the footprints" in load_splits(tmp_path).notes[-1]


def test_geojson_without_imagery_is_located_on_the_grid_of_its_city(tmp_path):
    (tmp_path / "data_split.json").write_text(json.dumps(SPLIT))
    interior = make_graph([(50, 60), (200, 90)])
    for column, (number, graph) in enumerate(((1, make_graph([(0, 0), (400, 400)])), (10, interior))):
        frame = Georeference("EPSG:4326", (SPAN_DEG / 400, 0, -115 + column * SPAN_DEG, 0, -SPAN_DEG / 400, 36))
        write_graph(graph.to_frame(frame), tmp_path / f"spacenetroads_AOI_2_Vegas_img{number}.geojson")
    located = SpaceNet(SpaceNetSettings()).load_ground_truth(tmp_path).graphs["AOI_2_Vegas_10"]()
    assert located.nodes == pytest.approx(interior.nodes, abs=0.05)


@needs_shared
def test_real_geojson_without_imagery_gives_the_same_truth(tmp_path):
    root = DATA_DIRECTORY / "spacenet3-sample"
    for path in (*root.rglob("*.geojson"), *root.rglob("data_split.json")):
        shutil.copyfile(path, tmp_path / path.name)
    expected, actual = (SpaceNet(SpaceNetSettings()).load_ground_truth(path).graphs for path in (root, tmp_path))
    assert len(actual) == 5
    for chip_id, load_graph in expected.items():
        assert apls(load_graph().transformed(), actual[chip_id]().transformed()).score > 0.9999
