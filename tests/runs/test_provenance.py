import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from roadbench import runs
from roadbench._utils.parsing import parse_budget
from roadbench.errors import DatasetError, RunError, SettingsError
from roadbench.leaderboard import standings
from roadbench.plugin import Tile
from tests.graphs import make_graph
from tests.stripes import Stripe, Stripes, create_registry, run_stripe


def copy_fixture(name, tmp_path):
    return shutil.copytree(Path(__file__).parent / name, tmp_path / "stored")


def patch_tiles(monkeypatch, convert_tile):
    """Pass every tile of the dataset through `convert_tile`."""
    splits = Stripes(None).load(None)
    tiles = {name: [convert_tile(tile) for tile in group] for name, group in splits.by_name.items()}
    monkeypatch.setattr(Stripes, "load", lambda *_: replace(splits, **tiles))


def add_source_digest(tile):
    return Tile(tile.id, tile.image, tile.graph, 2.0, source_digest=tile.id)


def change_rounding(tile):
    image = tile.image.copy()
    image[:, 9] = image[:, 9].clip(1, 199)
    return Tile(tile.id, image, tile.graph, 2.0)


def test_reused_weights_keep_training_version_and_settings(tmp_path, monkeypatch, caplog):
    trained = run_stripe(tmp_path / "a", settings={"epochs": 3})
    monkeypatch.setattr("tests.stripes.VERSION", "8")
    reused = run_stripe(tmp_path / "b", weights=tmp_path / "a", settings={"offset": 1, "epochs": 3})
    assert (reused.method.version, reused.method.changes) == ("8", {"offset": 1, "epochs": 3})
    assert (reused.training.version, reused.training.changes) == ("7", {"epochs": 3})
    assert run_stripe(tmp_path / "c", weights=tmp_path / "b").training == trained.training
    caplog.clear()
    runs.load_method(tmp_path / "a", device="cpu", registry=create_registry())
    assert "version 7 of stripe, and version 8 is in use" in caplog.text


def test_training_setting_cannot_change_for_trained_weights(tmp_path, caplog):
    stored, message = copy_fixture("format-2", tmp_path), r"epochs=5 \(the run has 1\)"
    with pytest.raises(SettingsError, match=message):
        run_stripe(tmp_path / "new", weights=stored, settings={"epochs": 5})
    with pytest.raises(SettingsError, match=message):
        runs.load_method(stored, settings={"epochs": 5}, device="cpu", registry=create_registry())
    method = runs.load_method(stored, settings={"offset": 2}, device="cpu", registry=create_registry())
    assert (method.settings.offset, caplog.text, (tmp_path / "new").exists()) == (2, "", False)


def test_training_of_weights_that_format_2_reused_is_unknown(tmp_path):
    path = copy_fixture("format-2", tmp_path) / "record.json"
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document | {"weights_from": document["weights_sha256"]}))
    assert run_stripe(tmp_path / "new", weights=path).get_training() is None


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_old_weights_use_recorded_split_when_fingerprint_cannot_be_recomputed(tmp_path, monkeypatch, name):
    stored = copy_fixture(name, tmp_path)
    patch_tiles(monkeypatch, change_rounding)
    monkeypatch.setattr("roadbench.datasets.splits._VALIDATION_FRACTION", 0.5)  # Today's rule gives another split.
    record, reused = runs.read_record(stored), run_stripe(tmp_path / "a", weights=stored)
    assert reused.dataset.fingerprint != record.dataset.fingerprint
    assert (reused.dataset.split, reused.scores["apls"]) == (record.dataset.split, record.scores["apls"])
    assert run_stripe(tmp_path / "b", weights=tmp_path / "a").dataset.split == record.dataset.split


@pytest.mark.parametrize(("name", "message"), [("format-1", "labels differ"), ("format-2", "images differ: =1")])
def test_old_weights_refuse_other_tiles_with_same_ids(tmp_path, monkeypatch, name, message):
    patch_tiles(monkeypatch, lambda tile: Tile(tile.id, np.roll(tile.image, 15, 0), tile.graph.transformed(1.5), 2.0))
    with pytest.raises(RunError, match=f"trained on other tiles.*{message}"):
        run_stripe(tmp_path / "new", weights=copy_fixture(name, tmp_path))


def test_unfinished_format_2_run_resumes_only_on_same_content(tmp_path, monkeypatch):
    stored = copy_fixture("format-2", tmp_path)
    (stored / "record.json").unlink()
    monkeypatch.setattr(Stripe, "train", None)
    with monkeypatch.context() as patch:
        patch_tiles(patch, change_rounding)
        with pytest.raises(RunError, match=r"cannot be resumed: dataset\.fingerprint was 'b5f9e1fd8a33a746'"):
            run_stripe(stored)
    patch_tiles(monkeypatch, add_source_digest)
    record = run_stripe(stored)
    assert (record.schema_version, record.scores["apls"], record.cost.train_s) == (4, 1, None)
    assert record.dataset.fingerprint != "b5f9e1fd8a33a746"


def test_time_is_unknown_after_checkpoint_without_progress_file(tmp_path):
    stored = copy_fixture("format-2", tmp_path)
    (stored / "record.json").unlink()
    (stored / "checkpoints").mkdir()
    (stored / "weights.safetensors").rename(stored / "checkpoints/network.safetensors")
    assert run_stripe(stored).cost.train_s is None


def test_flop_budget_replaces_default_time_budget(tmp_path, monkeypatch):
    def train(method, train, validation):
        method.brightness, method.flop = np.array(200), method.context.budget_flop or 5
        contexts.append((method.context.budget_s, method.context.budget_flop))

    contexts = []
    monkeypatch.setattr(Stripes, "default_budget_s", 60)
    monkeypatch.setattr(Stripe, "train", train)
    monkeypatch.setattr(Stripe, "facts", lambda method: {"train_flop": vars(method).get("flop", 0)})
    with monkeypatch.context() as patch:  # The count must survive a resumption from the weights.
        patch.setattr(Stripe, "should_fail", True)
        with pytest.raises(RunError, match="injected"):
            run_stripe(tmp_path / "a", budget_flop=7e13)
    with pytest.raises(RunError, match="budget_flop was"):
        run_stripe(tmp_path / "a", budget_flop=1e9)
    record = run_stripe(tmp_path / "a", budget_flop=7e13)
    assert (record.budget_s, record.budget_flop, record.cost.train_flop, record.method.facts) == (None, 7e13, 7e13, {})
    assert (run_stripe(tmp_path / "b").cost.train_flop, contexts) == (5, [(None, 7e13), (60, None)])
    reused = run_stripe(tmp_path / "c", weights=tmp_path / "a")
    assert (reused.budget_flop, reused.cost.train_flop) == (7e13, None)
    for options in (
        {"budget_flop": 0},
        {"budget_flop": 1, "budget_s": 1},
        {"budget_flop": 1, "weights": tmp_path / "a"},
    ):
        with pytest.raises(SettingsError, match="budget_flop"):
            run_stripe(tmp_path / "d", **options)


def test_flop_budget_is_parsed_in_any_unit_and_case():
    assert {parse_budget(text) for text in ("70TFLOP", "70 tflops", "70000GFlop", "0.07PFLOP")} == {(None, 7e13)}
    for text in ("70T", "TFLOP", "10m70TFLOP", "-1TFLOP"):
        with pytest.raises(SettingsError, match="70TFLOP or"):
            parse_budget(text)


def test_literature_protocol_scores_unclipped_truth(tmp_path, monkeypatch):
    def extend_truth(tile):
        y = tile.graph.nodes[0, 1]
        return Tile(tile.id, tile.image, tile.graph, 2.0, unclipped_graph=make_graph([(0, y), (600, y)]))

    patch_tiles(monkeypatch, extend_truth)
    monkeypatch.setattr(Stripes, "protocol", "spacenet-challenge")
    record = run_stripe(tmp_path / "run")
    assert (record.scores["apls"], record.other_protocols[0].scores["apls"] < 0.6) == (1, True)
    assert runs.verify(tmp_path / "run").passed
    expected, predictions = record.other_protocols[0].scores["apls"], tmp_path / "run/predictions"
    result = runs.evaluate_predictions(
        tmp_path / "run/truth", predictions, protocols=["standard", "spacenet-challenge"]
    )
    assert [summary.scores["apls"] for summary in result.summaries] == [1, expected]
    runs.evaluate_predictions(
        "stripes", predictions, protocols=["standard"], out=tmp_path / "imported", registry=create_registry()
    )
    assert standings(tmp_path / "imported", "spacenet-challenge").table["apls"].tolist() == [expected]


def test_dataset_without_train_tiles_suits_only_untrained_methods(tmp_path, monkeypatch):
    splits = replace(Stripes(None).load(None), train=[])
    monkeypatch.setattr(Stripes, "load", lambda *_: splits)
    with pytest.raises(DatasetError, match="has no train tiles"):
        run_stripe(tmp_path / "run")
    monkeypatch.delattr(Stripe, "train")
    monkeypatch.setattr(Stripe, "calibrate", None)
    monkeypatch.setattr(Stripe, "brightness", np.array(200), raising=False)
    monkeypatch.setattr(Stripes, "default_budget_s", 60)
    record = run_stripe(tmp_path / "run")
    assert (record.scores["apls"], record.budget_s, record.cost.train_s) == (1, None, None)
