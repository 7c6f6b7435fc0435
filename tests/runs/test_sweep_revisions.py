import shutil
from dataclasses import replace

import numpy as np
import pytest

from roadbench import runs
from roadbench.runs import sweeps
from roadbench.runs.storage import hash_entry
from roadbench.runs.sweep_file import read_sweep
from tests.runs.test_provenance import change_rounding, patch_tiles
from tests.stripes import Stripe, Stripes, create_registry, run_stripe


@pytest.fixture
def run_sweep(tmp_path, monkeypatch):
    """Return a function that executes a sweep in this process, and returns the suffix of its run's directory."""

    def execute_task(task, *_):
        job = task.job
        runs.run(
            job.method, job.dataset, **job.options, device="cpu", out=task.run_directory, registry=create_registry()
        )

    def run_sweep():
        (directory,) = runs.sweep(tmp_path / "grid.toml", tmp_path / "out", device="cpu")
        return directory.name.partition("-seed0")[2]

    (tmp_path / "grid.toml").write_text("methods = ['stripe']\ndatasets = ['stripes']\nbudget = '2 gflop'")
    monkeypatch.setattr(sweeps, "_execute_task", execute_task)
    monkeypatch.setattr("roadbench.runs.sweep_file.installed", create_registry)
    return run_sweep


@pytest.mark.parametrize("change", ["version", "preset", "data"])
def test_changed_run_is_repeated_and_earlier_run_is_kept(run_sweep, tmp_path, monkeypatch, change):
    assert run_sweep() == ""
    (first,) = (tmp_path / "out").iterdir()
    digest, train_count = hash_entry(first), len(Stripe.train_calls)
    with monkeypatch.context() as patch:
        if change == "version":
            patch.setattr("tests.stripes.VERSION", "8")
        elif change == "preset":
            patch.setattr(Stripe, "preset", lambda *_: {"epochs": 2})
        else:
            patch_tiles(patch, change_rounding)
        assert [run_sweep(), run_sweep()] == ["-rev2", "-rev2"]
    assert (run_sweep(), hash_entry(first), len(Stripe.train_calls)) == ("", digest, train_count + 1)
    assert runs.read_record(first).budget_flop == 2e9


def test_outdated_unfinished_run_does_not_block_sweep(run_sweep, tmp_path, monkeypatch):
    run_sweep()
    next(tmp_path.glob("out/*/record.json")).unlink()
    monkeypatch.setattr("tests.stripes.VERSION", "8")
    assert run_sweep() == "-rev2"
    shutil.rmtree(min((tmp_path / "out").iterdir()))
    assert run_sweep() == "-rev2"


def test_finished_run_is_kept_when_data_is_unavailable(run_sweep, tmp_path, monkeypatch, caplog):
    run_sweep()
    monkeypatch.setattr(Stripes, "load", lambda *_: (tmp_path / "absent").read_bytes())
    assert (run_sweep(), "Cannot check whether stripes has changed" in caplog.text) == ("", True)


def test_job_names_of_earlier_releases_are_stable(tmp_path):
    (tmp_path / "grid.toml").write_text("methods = ['palis']\ndatasets = ['demo']\nbudget = '10m'")
    assert read_sweep(tmp_path / "grid.toml")[0].name == "palis-demo-3bfe8fc7-seed0"


@pytest.mark.parametrize(
    "grid", ["weights = ['parent']", "init_from = 'parent'\ndatasets = ['stripes']\nname = 'Tuned'"]
)
def test_sweep_with_test_dataset_is_repeated_when_weights_or_test_tiles_change(run_sweep, tmp_path, monkeypatch, grid):
    def get_record():
        (directory,) = runs.sweep(tmp_path / "grid.toml", tmp_path / "out", device="cpu")
        return directory.name.partition("-rev")[2], runs.read_record(directory)

    run_stripe(tmp_path / "parent")
    (tmp_path / "grid.toml").write_text(f"{grid}\ntest_datasets = ['stripes']\nset.test_dataset.name = 'Other'")
    revision, record = get_record()
    assert (revision, record.training_dataset.name, record.dataset.display_name) == ("", "stripes", "Other")
    assert (record.name, bool(record.parent)) == (("Tuned", True) if "init_from" in grid else (None, False))
    assert get_record() == ("", record)
    shutil.rmtree(tmp_path / "parent")
    monkeypatch.setattr(Stripe, "state", lambda _: {"brightness": np.array(200)})
    run_stripe(tmp_path / "parent")
    assert get_record()[0] == "2"
    splits = Stripes(None).load(None)
    monkeypatch.setattr(Stripes, "load", lambda *_: replace(splits, test=splits.test[:1]))
    assert get_record()[0] == "3"
