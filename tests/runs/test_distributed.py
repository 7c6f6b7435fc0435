import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from roadbench import RoadGraph, runs
from roadbench.errors import RunError
from roadbench.plugin import Method
from tests.stripes import create_registry


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_processes_end_with_equal_weights_and_one_record(tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    # `run` compares the weight hashes of all ranks and raises if they differ.
    settings = {
        "pretrained": False,
        "steps": 12,
        "views": 1,
        "encoder_blocks": (1,) * 5,
        "crop_px": 64,
        "dataset.size_px": 96,
    }
    records = [
        runs.run(
            "palis", "demo", settings=settings, limit=2, device=device, processes=count, out=tmp_path / str(count)
        )[1]
        for count in (2, 1)
    ]
    assert [record.processes for record in records] == [2, 1]
    assert records[0].weights_sha256 != records[1].weights_sha256
    assert len(list((tmp_path / "2").rglob("record.json"))) == 1
    assert "WORLD_SIZE" not in os.environ


def test_diverging_weights_fail_run(tmp_path):
    class DivergingMethod(Method):
        trains_in_parallel = True

        def state(self):
            return {"process": np.array(os.getpid())}

        def predict(self, image, pixel_size_m):
            return RoadGraph()

    with pytest.raises(RunError, match="different weights"):
        runs.run(DivergingMethod, "demo", limit=1, device="cpu", processes=2, out=tmp_path / "run")


def test_every_process_starts_from_parent_weights_and_only_first_is_tracked(tmp_path):
    class CountingMethod(Method):
        trains_in_parallel = True
        training_count = 0

        def train(self, train, validation):
            assert self.context.tracker is None or os.environ["RANK"] == "0"
            self.training_count += 1

        def state(self):
            return {"training_count": np.array(self.training_count)}

        def load_state(self, state):
            self.training_count = state["training_count"].item()

        initialize_from = load_state

        def predict(self, image, pixel_size_m):
            return RoadGraph()

    options = {"device": "cpu", "registry": create_registry()}
    parent, _ = runs.run(CountingMethod, "stripes", out=tmp_path / "parent", **options)
    options |= {"init_from": parent, "processes": 2, "track": "tensorboard" if find_spec("accelerate") else None}
    child, _ = runs.run(CountingMethod, "stripes", out=tmp_path / "child", **options)
    assert load_file(child / "weights.safetensors")["training_count"] == 2
