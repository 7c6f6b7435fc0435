import json
from collections import Counter

import pytest
from PIL import Image

from roadbench import runs, write_graph
from roadbench.errors import DatasetError, ProtocolError, RoadbenchError
from roadbench.formats import graph_files
from roadbench.formats.registry import LazyGraph
from roadbench.metrics import evaluate
from roadbench.plugin import Registry, Splits
from tests.bucket import serve_bucket
from tests.chips import ROADS, write_chip
from tests.graphs import CROSSROADS, OVERPASS
from tests.stripes import Plugin, Stripes, run_stripe

LABELS_ONLY_NOTE = "Known by its test labels alone."


@pytest.fixture
def graph_directories(tmp_path):
    for tile_id, proposal in (("a", CROSSROADS), ("b", OVERPASS)):
        write_graph(CROSSROADS, tmp_path / f"truth/{tile_id}.json")
        write_graph(proposal, tmp_path / f"proposal/{tile_id}.json")
    return tmp_path / "truth", tmp_path / "proposal"


def test_result_has_scores_unpaired_tiles_and_record(graph_directories, tmp_path):
    truth, proposal = graph_directories
    (proposal / "a.json").rename(proposal / "z.json")
    result = runs.evaluate_predictions(
        str(truth), str(proposal), protocols=["spacenet"], missing="empty", out=tmp_path / "run", name="external"
    )
    spacenet, standard = (
        evaluate(graph_files(truth), graph_files(proposal), name, missing="empty").summary
        for name in ("spacenet", "standard")
    )
    assert (result.summaries, result.missing, result.unused) == ([spacenet], ["a"], ["z"])
    assert result.record == runs.read_record(tmp_path / "run")
    assert (result.record.method.name, result.record.scores) == ("external", standard.scores)
    assert [summary.scores for summary in result.record.other_protocols] == [spacenet.scores]


def test_frame_check_protocols_and_stored_run_share_one_read_per_graph(graph_directories, tmp_path, monkeypatch):
    def count_read(graph):
        read_counts[graph.path] += 1
        return read_graph(graph)

    read_counts, read_graph = Counter(), LazyGraph.read_source
    monkeypatch.setattr(LazyGraph, "read_source", count_read)
    runs.evaluate_predictions(*graph_directories, protocols=["spacenet", "cityscale"], out=tmp_path / "run")
    assert list(read_counts.values()) == [1] * 4


def test_modified_standard_protocol_cannot_be_stored(graph_directories, tmp_path):
    with pytest.raises(ProtocolError, match="'standard' unchanged"):
        runs.evaluate_predictions(*graph_directories, settings={"apls.seed": 2}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("train_count", "has_fingerprint"), [(10, True), (1, False), (0, True)])
def test_plugin_dataset_is_loaded_once_and_needs_usable_split(tmp_path, monkeypatch, train_count, has_fingerprint):
    def load(dataset, data_dir):
        loaded_splits.append(splits := load_all(dataset, data_dir))
        return Splits(splits.train[:train_count], [], splits.test)

    trained_record, registry = run_stripe(tmp_path / "trained"), Registry()
    registry.add("stripes", Plugin)
    loaded_splits, load_all = [], Stripes.load
    monkeypatch.setattr(Stripes, "load", load)
    result = runs.evaluate_predictions(
        "stripes", tmp_path / "trained/predictions", out=tmp_path / "run", registry=registry
    )
    assert len(loaded_splits) == 1
    assert (result.record.dataset.fingerprint == trained_record.dataset.fingerprint) == (train_count == 10)
    assert (LABELS_ONLY_NOTE in result.record.dataset.notes) != has_fingerprint


@pytest.fixture
def chip_images(tmp_path):
    """Write a SpaceNet directory, and return the images of its two train chips and its test chip."""
    for number in (1, 2, 3):
        write_chip(tmp_path / "data", "new", number)
    split = {"train": ["AOI_2_Vegas_1", "AOI_2_Vegas_2"], "test": ["AOI_2_Vegas_3"]}
    (tmp_path / "data/data_split.json").write_text(json.dumps(split))
    write_graph(ROADS, tmp_path / "proposal/AOI_2_Vegas_3.json")
    return sorted(tmp_path.glob("data/**/*.tif"))


def import_spacenet_run(directory):
    options = {"data_dir": directory / "data", "out": directory / "run"}
    return runs.evaluate_predictions("spacenet", directory / "proposal", **options).record


@pytest.mark.parametrize("removed_count", [0, 1, 2])
def test_import_uses_test_labels_only_if_train_imagery_is_absent(chip_images, tmp_path, removed_count):
    for path in chip_images[:removed_count]:
        path.unlink()
    record = import_spacenet_run(tmp_path)
    assert (LABELS_ONLY_NOTE in record.dataset.notes) == (removed_count > 0)
    assert record.scores["apls"] == pytest.approx(1, abs=0.01)
    if not removed_count:
        assert Image.open(tmp_path / "run/images/AOI_2_Vegas_3.jpg").size == (400, 400)


def test_import_stops_at_a_leak(chip_images, tmp_path):
    chip_images[0].write_bytes(chip_images[2].read_bytes())
    with pytest.raises(DatasetError, match="AOI_2_Vegas_1 = AOI_2_Vegas_3"):
        import_spacenet_run(tmp_path)
    assert not (tmp_path / "run").exists()


def test_import_stops_at_a_damaged_train_image(chip_images, tmp_path):
    chip_images[0].write_bytes(chip_images[0].read_bytes()[:100])
    with pytest.raises(RoadbenchError, match=r"img1\.tif"):
        import_spacenet_run(tmp_path)
    assert not (tmp_path / "run").exists()


def test_import_does_not_download_train_tiles(tmp_path):
    prompts = []
    write_graph(ROADS, tmp_path / "proposal/AOI_2_Vegas_50.json")
    with serve_bucket(tmp_path, [1, 2], [50]) as bucket:
        result = runs.evaluate_predictions(
            "spacenet",
            tmp_path / "proposal",
            settings={"dataset.bucket": bucket.address, "dataset.split_file": bucket.split_file},
            confirm=lambda prompt: prompts.append(prompt) or True,
            out=tmp_path / "run",
        )
    assert (len(prompts), result.record.dataset.notes[-1]) == (1, LABELS_ONLY_NOTE)
