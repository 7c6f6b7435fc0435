import json
import shutil
from pathlib import Path

import pytest

from roadbench import runs, write_graph
from roadbench.runs.storage import hash_entry
from tests.graphs import make_graph
from tests.runs.test_runner import MetricPlugin
from tests.stripes import create_registry, run_stripe


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    run_stripe(directory := tmp_path_factory.mktemp("runs") / "run", MetricPlugin)
    return directory


@pytest.fixture(params=["current", "format-2"])
def run(request, tmp_path):
    source = (
        request.getfixturevalue("original_run") if request.param == "current" else Path(__file__).parent / request.param
    )
    return shutil.copytree(source, tmp_path / "run")


def list_failed_checks(run):
    return {check for check, error in runs.verify(run, registry=create_registry(MetricPlugin)).errors.items() if error}


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def test_intact_run_passes_and_is_not_modified(roadbench, run):
    (run / "report.html").touch()
    (run / "truth/.DS_Store").touch()
    digest = hash_entry(run)
    code, out, _ = roadbench("verify", run)
    is_old_format = runs.read_record(run).schema_version < 3
    assert (code, "FAILED" in out, "has a hash only for the weights" in out) == (0, False, is_old_format)
    assert (hash_entry(run), list_failed_checks(run)) == (digest, set())


@pytest.mark.parametrize(
    ("name", "old", "new", "check"),
    [
        ("scores.csv", "b,1.0", "b,0.9", "scores under standard"),
        ("scores.csv", "b,1.0", "c,1.0", "scores under standard"),
        ("scores.csv", "b,1.0", "b,x", "scores under standard"),
        ("record.json", '"apls": 1.0', '"apls": 0.99', "scores under standard"),
        ("record.json", '"seed": 0', '"seed": 1', "recorded settings"),
        ("predictions/b.json", "256.0", "56.0", "scores under standard"),
        ("truth/b.json", "{", "", "scores under standard"),
    ],
)
def test_edited_file_fails(run, name, old, new, check):
    replace_text(run / name, old, new)
    assert check in list_failed_checks(run)


@pytest.mark.parametrize("name", ["weights.safetensors", "scores.csv", "predictions/b.json"])
def test_missing_file_fails(roadbench, run, name):
    (run / name).unlink()
    code, out, err = roadbench("verify --json", run)
    assert (code, json.loads(out)["passed"], "does not match its record" in err) == (1, False, True)


def test_hashes_detect_changes_that_keep_scores(original_run, tmp_path):
    run = shutil.copytree(original_run, tmp_path / "run")
    replace_text(run / "predictions/b.json", "{", "{ ")
    shutil.copy(run / "overlays/b.jpg", run / "images/c.jpg")
    replace_text(run / "record.json", '"score": 0.5', '"score": 0.6')
    assert list_failed_checks(run) == {"predictions", "images", "metric ratio"}


def test_old_record_without_graphs_is_checked_against_its_scores(tmp_path):
    for name in ("record.json", "scores.csv"):
        shutil.copy(Path(__file__).parent / "format-2" / name, tmp_path)
    result = runs.verify(tmp_path)
    assert (result.passed, "rescoring under standard" in result.unchecked) == (True, True)
    replace_text(tmp_path / "scores.csv", "b,1.0", "b,0.5")
    assert list_failed_checks(tmp_path) == {"scores under standard"}


def test_imported_run_is_rescored_with_constants_of_its_signature(tmp_path):
    for name, y in (("truth", 300), ("proposal", 303)):
        write_graph(make_graph([(0, y), (300, y), (600, y)], [(300, y), (300, 600)]), tmp_path / name / "a.json")
    runs.evaluate_predictions(
        tmp_path / "truth", tmp_path / "proposal", protocols=["vecroad"], settings={"apls.snap_radius": 2},
        window_px=(0, 0, 600, 600), out=tmp_path / "run",
    )  # fmt: skip
    result = runs.verify(tmp_path / "run")
    assert (result.passed, result.unchecked, result.errors["scores under vecroad"]) == (True, {}, None)
