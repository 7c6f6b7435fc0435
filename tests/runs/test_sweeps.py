import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock, call

import pytest
from distributed import Client

from roadbench import runs
from roadbench.errors import SettingsError
from roadbench.leaderboard import standings
from roadbench.metrics import evaluate
from roadbench.runs import sweeps
from roadbench.runs.sweep_file import read_sweep
from tests.graphs import generate_graph, perturb_graph

METHOD_SOURCE = """
import os, signal, time
from pathlib import Path
import numpy as np
from roadbench import RoadGraph
from roadbench.plugin import Method, Settings

class GreySettings(Settings):
    spread: int = 12

class Grey(Method):
    settings_type = GreySettings

    def train(self, train, validation):
        Path(f"started-by-{os.getppid()}").touch()
        while Path("pause").exists():
            time.sleep(0.05)
        if Path("crash").exists() and self.settings.spread == 20:
            os.kill(os.getpid(), signal.SIGKILL)

    def predict(self, image, pixel_size_m):
        spread = self.settings.spread + self.context.seed
        return RoadGraph.from_mask(np.ptp(image, axis=2) < spread, pixel_size_m=pixel_size_m)
"""
SWEEP = """
methods = ["methods.py:Grey"]
datasets = ["demo"]
seeds = [0, 1]
limit = 2
set.dataset.size_px = 128
vary.spread = [12, 20]
"""


@pytest.fixture
def sweep_path(tmp_path):
    (tmp_path / "methods.py").write_text(METHOD_SOURCE)
    (tmp_path / "grid.toml").write_text(SWEEP)
    return tmp_path / "grid.toml"


def read_scores(directory):
    return {path.parent.name: runs.read_record(path).scores for path in directory.glob("*/record.json")}


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout_s} s"
        time.sleep(0.05)


def test_crash_fails_one_run_and_retry_skips_finished_runs(roadbench, sweep_path, tmp_path):
    (tmp_path / "crash").touch()
    code, out, err = roadbench("sweep grid.toml --jobs 2 --device cpu")
    assert (code, out.count("killed by signal 9"), "2 of 4 runs did not finish" in err) == (1, 2, True)
    assert standings("runs/grid").table["status"].tolist() == ["measured", "failed", "failed"]
    record_mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/grid/*/record.json")}
    code, out, _ = roadbench("sweep grid.toml --dry-run")
    assert (code, out.count("finished")) == (0, 2)
    (tmp_path / "crash").unlink()
    assert roadbench("sweep grid.toml --jobs 2 --device cpu").code == 0
    assert {path: path.stat().st_mtime_ns for path in record_mtimes} == record_mtimes
    assert standings("runs/grid").table["seeds"].tolist() == ["0 1", "0 1"]


def test_dask_matches_local_scores_after_worker_is_killed(sweep_path, tmp_path):
    def start_module(*arguments):
        process = stack.enter_context(
            subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stderr=subprocess.DEVNULL)
        )
        stack.callback(process.kill)
        return process

    assert not any(runs.sweep(sweep_path, tmp_path / "local", jobs=2, device="cpu").values())
    with ExitStack() as stack:
        scheduler_file = tmp_path / "scheduler.json"
        loopback = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        start_module("distributed.cli.dask_scheduler", *loopback, "--port", 0, "--scheduler-file", scheduler_file)
        workers = [
            start_module(
                "distributed.cli.dask_worker",
                *loopback,
                "--scheduler-file",
                scheduler_file,
                "--nthreads",
                1,
                "--no-nanny",
            )
            for _ in range(2)
        ]
        with Client(scheduler_file=scheduler_file, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            address = client.scheduler.address
        (tmp_path / "pause").touch()
        sweep = start_module(
            "roadbench", "sweep", sweep_path, "--scheduler", address, "--device", "cpu", "--out", tmp_path / "dask"
        )
        wait_until((tmp_path / f"started-by-{workers[0].pid}").exists)
        os.kill(workers[0].pid, signal.SIGKILL)
        (tmp_path / "pause").unlink()
        assert sweep.wait(120) == 0
        assert read_scores(tmp_path / "dask") == read_scores(tmp_path / "local")
        assert len(read_scores(tmp_path / "dask")) == 4

        truths = {str(seed): generate_graph(seed) for seed in range(9)}
        proposals = {tile: perturb_graph(graph, 0) for tile, graph in truths.items()}
        assert evaluate(truths, proposals, scheduler=address).summary == evaluate(truths, proposals).summary


def test_grids_inherit_top_level_keys(sweep_path):
    sweep_path.write_text(
        f"{SWEEP}\n[[grid]]\n[[grid]]\nseeds = [0, 5]\n[[grid]]\nbudget = '1m'\nseeds = [0]\nset.x = 1\n", "utf-8-sig"
    )
    jobs = read_sweep(sweep_path)
    assert [job.options["seed"] for job in jobs] == [0, 0, 1, 1, 5, 5, 0, 0]
    assert (jobs[-1].options["settings"], jobs[-1].options["budget_s"]) == (
        {"dataset.size_px": 128, "x": 1, "spread": 20},
        60,
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("seed = [1]", "Did you mean 'seeds'"),
        ("set.sprad = 1", "Did you mean 'spread'"),
        ("vary.other = 3", "valid list"),
        ("budget = '10'", "such as 90s"),
        ("grid = 1", r"\[\[grid\]\]"),
        ("\n".join(f"vary.k{k} = [1, 2]" for k in range(40)), "the limit is 10,000"),
    ],
)
def test_invalid_sweep_file_is_rejected_before_any_run(sweep_path, tmp_path, line, message):
    sweep_path.write_text(SWEEP + line)
    with pytest.raises(SettingsError, match=message):
        runs.sweep(sweep_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "leaderboards").rglob("*.toml")), ids=lambda p: p.name
)
def test_committed_sweep_files_are_valid(roadbench, path):
    code, out, err = roadbench("sweep --dry-run", path)
    assert (code, "seed0" in out) == (0, True), err


@pytest.mark.parametrize(
    ("platform", "expected"), [("linux", call.send_signal(signal.SIGINT)), ("win32", call.terminate())]
)
def test_interrupt_sends_sigint_except_on_windows(monkeypatch, platform, expected):
    process = Mock()
    monkeypatch.setattr(sweeps, "sys", Mock(platform=platform))
    sweeps._interrupt_process(process)
    assert process.mock_calls == [expected]
