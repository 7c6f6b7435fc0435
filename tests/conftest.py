import gc
import logging
import os
import sys
from importlib.util import find_spec
from typing import NamedTuple

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from roadbench.cli import main

if os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["OMP_NUM_THREADS"] = "1"  # Workers that share cores would oversubscribe them.

settings.register_profile(
    "quick", max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=3000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True, scope="session")
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROADBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("roadbench.datasets.splits.SPACENET_URL", "file:///no-test-may-download")
        yield


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def roadbench(monkeypatch, capsys, tmp_path):
    """Run the command line in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("roadbench")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    monkeypatch.setattr(gc, "set_threshold", lambda _: None)

    def run_command(command_line, *extra_arguments):
        monkeypatch.setattr(sys, "argv", ["roadbench", *command_line.split(), *map(str, extra_arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A PaLiS run on the demo that has learned enough to find roads."""
    from roadbench import runs

    settings = {
        "pretrained": False,
        "steps": 200,
        "crop_px": 128,
        "batch_size": 8,
        "road_crops": 0.7,
        "decoder_width": 64,
        "encoder_blocks": (1,) * 5,
        "views": 1,
        "validations": 2,
        "learning_rate": 5e-3,
    }
    sizes = {"dataset.train_tiles": 8, "dataset.validation_tiles": 2, "dataset.test_tiles": 3}
    base_directory = tmp_path_factory.getbasetemp()
    if os.environ.get("PYTEST_XDIST_WORKER"):  # All workers share one training.
        base_directory = base_directory.parent
    directory = base_directory / "trained-runs" / "trained"
    with FileLock(base_directory / "trained.lock"):
        if not (directory / "record.json").exists():
            runs.run("palis", "demo", settings=settings | sizes, device="cpu", out=directory)
    return directory, runs.read_record(directory)


def pytest_collection_modifyitems(items):
    """Start with a test that uses `trained`, so that one worker trains before another has to wait for its lock."""
    if index := next((index for index, item in enumerate(items) if "trained" in item.fixturenames), 0):
        items.insert(0, items.pop(index))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        if ("pycuda" in item.name or "test_rasterizer" in item.nodeid) and not find_spec("pycuda"):
            pytest.skip("needs PyCUDA")
