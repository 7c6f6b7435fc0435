import csv
import errno
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from roadbench import RoadGraph, runs
from roadbench.errors import RunError, SettingsError
from roadbench.formats import graph_files
from roadbench.leaderboard import leaderboard, render, standings
from roadbench.metrics import evaluate
from roadbench.plugin import MetricSpec, hookimpl
from tests.stripes import Stripe, run_stripe

BLUE, ORANGE = (0x1F, 0x77, 0xB4), (0xFF, 0x7F, 0x0E)  # The first two colours of matplotlib's cycle.
MIN_CURVE_PIXELS = 200  # A legend entry alone has fewer.


def test_plugin_method_and_dataset_produce_complete_record(tmp_path):
    record = run_stripe(tmp_path / "run", seed=3)
    assert (record.method.version, record.seed, record.tiles, record.scores["apls"]) == ("7", 3, 2, 1)
    train, validation = Stripe.train_calls[-1]
    assert (len(train), len(validation)) == (9, 1)
    assert record.dataset.split == {"train": train, "validation": validation, "test": ["=1+1", "b"]}
    assert "set aside" in record.dataset.notes[0]
    assert [row["tile"] for row in csv.DictReader((tmp_path / "run/scores.csv").open())] == ["'=1+1", "b"]


def test_run_directory_supports_rescoring(trained):
    directory, record = trained
    assert runs.read_record(directory) == record
    assert record.scores["topo_f1"] > 0.3
    assert (
        evaluate(graph_files(directory / "truth"), graph_files(directory / "predictions")).summary.scores
        == record.scores
    )
    assert hashlib.sha256((directory / "weights.safetensors").read_bytes()).hexdigest() == record.weights_sha256
    assert sorted(path.stem for path in (directory / "overlays").iterdir()) == record.dataset.split["test"]
    assert (record.method.facts["rasterizer"], record.method.facts["steps"]) == ("torch", 200)
    assert min(record.cost.train_s, record.cost.predict_s, record.cost.peak_memory_mb) > 0
    for name, colors in (("training", [BLUE]), ("thresholds", [BLUE, ORANGE])):
        pixels = np.asarray(Image.open(directory / f"{name}.png").convert("RGB"))
        assert all((pixels == color).all(axis=2).sum() > MIN_CURVE_PIXELS for color in colors)
        assert "apls" in (directory / f"{name}.csv").read_text()


def test_weights_are_reused_with_other_inference_settings(trained, tmp_path):
    directory, record = trained
    dataset_settings = {f"dataset.{key}": value for key, value in record.dataset.settings.items()}
    same = runs.run("palis", "demo", weights=directory, settings=dataset_settings, device="cpu", out=tmp_path / "same")[
        1
    ]
    assert (same.scores, same.weights_from, same.cost.train_s) == (record.scores, record.weights_sha256, None)
    other = runs.run(
        "palis", "demo", weights=directory, settings=dataset_settings | {"decoder": "paper"}, out=tmp_path / "other"
    )[1]
    assert other.scores["apls"] < record.scores["apls"]
    with pytest.raises(RunError, match="trained on other tiles"):
        runs.run(
            "palis",
            "demo",
            weights=directory,
            settings=dataset_settings | {"dataset.test_tiles": 1},
            out=tmp_path / "leak",
        )
    with pytest.raises(SettingsError, match=r"Training settings cannot change.*head_depth=2"):
        runs.run(
            "palis", "demo", weights=directory, settings=dataset_settings | {"head_depth": 2}, out=tmp_path / "mismatch"
        )
    with pytest.raises(SettingsError, match="budget_s=5 cannot be combined with weights="):
        runs.run("palis", "demo", weights=directory, budget_s=5)
    with pytest.raises(SettingsError, match="trained with method='palis'; got method='dlinknet'"):
        runs.run("dlinknet", "demo", weights=directory)


def test_existing_or_locked_directory_is_rejected(tmp_path):
    run_stripe(tmp_path / "run")
    with pytest.raises(RunError, match="already contains a finished run"):
        run_stripe(tmp_path / "run")
    (tmp_path / "settings.json").write_text("{}")
    with pytest.raises(RunError, match="not empty"):
        run_stripe(tmp_path)
    with FileLock(tmp_path / "busy" / ".lock"), pytest.raises(RunError, match="locked by another run"):
        run_stripe(tmp_path / "busy")


def test_prediction_failure_writes_no_record_and_keeps_weights(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Stripe, "should_fail", True)
        with pytest.raises(RunError, match=r"failed on tile =1\+1.*injected failure"):
            run_stripe(tmp_path / "run")
    assert not (tmp_path / "run/record.json").exists()
    with pytest.raises(RunError, match="other settings"):
        run_stripe(tmp_path / "run", seed=1)
    monkeypatch.setattr(Stripe, "train", None)
    assert run_stripe(tmp_path / "run").scores["apls"] == 1


def test_non_graph_prediction_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(Stripe, "predict", lambda *_: RoadGraph().nodes)
    with pytest.raises(RunError, match="must return a RoadGraph"):
        run_stripe(tmp_path / "run")


def test_leaderboard_ranks_runs_by_dataset_fingerprint(trained, tmp_path):
    for name, offset in (("a", 9), ("b", 0), ("c", 0)):
        run_stripe(tmp_path / name, settings={"offset": offset})
    table = leaderboard([tmp_path, tmp_path / "a", trained[0]])
    assert [Path(run).name for run in table["run"]] == ["trained", "b", "c", "a"]
    assert table["rank"].tolist() == [1, 1, 1, 3]
    assert table["changes"].tolist()[1:] == ["", "", "offset=9.0"]
    with pytest.raises(RunError, match="no finished run"):
        leaderboard(tmp_path / "a" / "truth")


def test_training_failure_is_recorded_until_retry_succeeds(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Stripe, "train", lambda *_: 1 / 0)
        with pytest.raises(RunError, match=r"failed in training \(ZeroDivisionError.*test_runner\.py:\d+"):
            run_stripe(tmp_path / "run")
    (row,) = standings(tmp_path).table.to_dict("records")
    assert (row["status"], row["rank"], "apls" in row) == ("failed", None, False)
    with pytest.raises(RunError, match="It failed"):
        runs.read_record(tmp_path / "run")
    run_stripe(tmp_path / "run")
    assert standings(tmp_path).table["status"].tolist() == ["measured"]


def test_full_disk_error_names_file_and_retry_succeeds(tmp_path, monkeypatch):
    def write_partially(path, content):
        with path.open("wb") as file:
            file.write(content[:9])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_partially)
        with pytest.raises(OSError, match=r"No space left.*weights\.safetensors"):
            run_stripe(None)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert run_stripe(None).scores["apls"] == 1


def test_limit_marks_run_as_subset(tmp_path):
    record = run_stripe(tmp_path / "run", limit=2)
    assert ([len(ids) for ids in record.dataset.split.values()], record.dataset.subset) == ([1, 1, 2], True)


def compute_length_ratio(truth, proposal):
    return proposal.length_m / truth.length_m / 2


class MetricPlugin:
    @hookimpl
    def roadbench_metrics(self):
        return [MetricSpec("ratio", "", f"{__name__}:compute_length_ratio"), MetricSpec("broken", "", "builtins:max")]


def test_plugin_metric_is_recorded_and_failing_metric_is_isolated(tmp_path):
    record = run_stripe(tmp_path / "run", MetricPlugin)
    assert (record.metrics["ratio"].score, record.metrics["broken"].score, record.scores["apls"]) == (0.5, None, 1)
    assert "TypeError" in record.metrics["broken"].error
    result = standings(tmp_path)
    assert 0 < result.table.loc[0, "plugin.ratio_low"] < result.table.loc[0, "plugin.ratio"] == 0.5
    assert "| ratio |" in render(result)


METHOD_SOURCE = """
import numpy as np
from roadbench import RoadGraph
from roadbench.plugin import Method

class Grey(Method):
    def predict(self, image, pixel_size_m):
        return RoadGraph.from_mask(np.ptp(image, axis=2) < 12, pixel_size_m=pixel_size_m)
"""


def test_method_class_runs_from_file_or_notebook(roadbench, tmp_path):
    (tmp_path / "method.py").write_text(METHOD_SOURCE)
    code, out, _ = roadbench("run --method method.py:Grey --dataset demo --limit 2 --out run --json")
    assert (code, json.loads(out)["method"]["name"]) == (0, "Grey")
    exec(METHOD_SOURCE, notebook := {"__name__": "notebook"})
    record = runs.run(notebook["Grey"], "demo", limit=2, out="other")[1]
    assert record.scores == json.loads(out)["scores"]
    image = next(Path("run/images").iterdir())
    code, _, err = roadbench("predict run --out maps", image)
    assert (code, "--method FILE.py:Grey" in err) == (1, True)
    assert roadbench("predict run --out maps --method method.py:Grey", image).code == 0
