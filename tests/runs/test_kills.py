"""Resumption of commands that are killed at random times. ROADBENCH_KILLS sets the number of kills per test."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from roadbench import runs
from roadbench.datasets.demo import generate_tile
from roadbench.methods.dlinknet.method import DLinkNetMethod
from roadbench.runs.storage import save_weights
from tests.bucket import serve_bucket
from tests.forking import ForkedCommand
from tests.stripes import Stripe, run_stripe

KILL_COUNT = int(os.environ.get("ROADBENCH_KILLS", "1"))
FAST_SETTINGS = {
    "pretrained": False,
    "views": 1,
    "encoder_blocks": [1] * 5,
    "decoder_width": 32,
    "crop_px": 64,
    "batch_size": 4,
    "checkpoint_s": 0.01,
}
TILE_COUNTS = {f"dataset.{split}_tiles": 3 for split in ("train", "validation", "test")}
RUN_ARGUMENTS = "run --device cpu --limit 3 " + " ".join(
    f"--set {key}={json.dumps(value).replace(' ', '')}" for key, value in (FAST_SETTINGS | TILE_COUNTS).items()
)
LOADERS = {".safetensors": load_file, ".npy": np.load, ".jpg": lambda path: Image.open(path).load()}
LOADERS |= dict.fromkeys((".json", ".geojson"), lambda path: json.loads(path.read_bytes()))


def start_command(arguments, directory, is_forked=True):
    directory.mkdir(exist_ok=True)
    environment = os.environ | {"ROADBENCH_CACHE": str(directory / "cache")}
    if is_forked:
        return ForkedCommand(arguments.split(), directory, environment)
    command = [sys.executable, "-m", "roadbench", *arguments.split()]
    return subprocess.Popen(
        command,
        cwd=directory,
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_for_success(process):
    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr


def wait_for_file(process, directory, pattern):
    while process.poll() is None and not any(directory.glob(pattern)):
        time.sleep(0.005)
    return time.perf_counter()


def kill_and_resume(arguments, tmp_path, start_pattern, end_pattern, is_reference_forked=True):
    """Yield the directory of an uninterrupted run, then of each resumed after a kill between the two patterns."""
    process = start_command(arguments, tmp_path / "reference", is_reference_forked)
    start_time = wait_for_file(process, tmp_path / "reference", start_pattern)
    duration_s = wait_for_file(process, tmp_path / "reference", end_pattern) - start_time
    wait_for_success(process)
    yield tmp_path / "reference"
    rng, kill_count = random.Random(9), 0  # The first kill is near the middle.
    for attempt in range(4 * KILL_COUNT + 4):
        process = start_command(arguments, directory := tmp_path / str(attempt))
        wait_for_file(process, directory, start_pattern)
        with suppress(subprocess.TimeoutExpired):
            process.wait(rng.random() * duration_s)
        process.send_signal(signal.SIGINT if kill_count % 3 == 2 else signal.SIGKILL)
        process.communicate()
        for path in directory.rglob("*"):
            if path.suffix in LOADERS and ".partial-" not in str(path):
                LOADERS[path.suffix](path)
        if not any(directory.glob(end_pattern)):
            wait_for_success(start_command(arguments, directory))
            assert not [*directory.glob("runs/**/.partial-*"), *directory.glob("runs/*/checkpoints")]
            yield directory
            if (kill_count := kill_count + 1) == KILL_COUNT:
                return
        else:  # The reference run may have been slower, for example because it compiled kernels.
            duration_s /= 3
    pytest.fail("The command finished before the kill in too many attempts.")


def read_single_record(directory):
    (run,) = (directory / "runs").iterdir()
    return runs.read_record(run)


def test_supervised_training_resumes_with_identical_weights(tmp_path):
    arguments = f"{RUN_ARGUMENTS} --method palis --dataset demo --set steps=150"
    # Forks share a hash seed and an address layout, on which the weights must not depend.
    directories = kill_and_resume(
        arguments, tmp_path, "runs/*/settings.json", "runs/*/record.json", is_reference_forked=False
    )
    assert len({read_single_record(directory).weights_sha256 for directory in directories}) == 1


def test_tracer_resumes_after_kill(tmp_path):
    arguments = (
        f"{RUN_ARGUMENTS} --method rl_tracer --dataset demo --set dataset.size_px=96 --set steps=20 --set updates=200"
    )
    arguments += " --set greedy_fill=2000 --set validations=0 --set q_views=1 --set q_batch_size=16"
    for directory in kill_and_resume(arguments, tmp_path, "runs/*/checkpoints/network.*", "runs/*/record.json"):
        record = read_single_record(directory)
        assert (record.method.facts["updates"], record.method.facts["steps"], record.tiles) == (200, 20, 3)


def test_download_resumes_after_kill(tmp_path):
    with serve_bucket(tmp_path, range(1, 40), [50, 51]) as bucket:
        arguments = f"run --method ridge --dataset spacenet --yes --device cpu --split-file {bucket.split_file}"
        arguments += f" --set dataset.bucket={bucket.address}"
        directories = kill_and_resume(arguments, tmp_path, "cache/spacenet-listing-*", "runs/*/settings.json")
        assert len({read_single_record(directory).dataset.fingerprint for directory in directories}) == 1


def test_prediction_resumes_after_kill(trained, tmp_path):
    images = [tmp_path / f"{index}.png" for index in range(8)]
    for seed, path in enumerate(images):
        Image.fromarray(generate_tile("town", 400, np.random.default_rng(seed)).image).save(path)
    arguments = f"predict {trained[0]} {' '.join(map(str, images))} --out maps --device cpu"
    directories = kill_and_resume(arguments, tmp_path, "maps/0.*", "maps/7.geojson")
    assert (
        len(
            {tuple(path.read_bytes() for path in sorted(directory.glob("maps/*.geojson"))) for directory in directories}
        )
        == 1
    )


def test_resumed_run_executes_remaining_steps_and_counts_total_time(tmp_path, monkeypatch):
    class CountingMethod(DLinkNetMethod):
        step_count, interrupt_step = 0, None

        def losses(self, outputs, batch):
            CountingMethod.step_count += 1
            if self.step_count == self.interrupt_step:
                raise KeyboardInterrupt
            return super().losses(outputs, batch)

    def run_method(name, interrupt_step=None):
        CountingMethod.step_count, CountingMethod.interrupt_step = 0, interrupt_step
        settings = FAST_SETTINGS | {"steps": 40, "validations": 0, "dataset.size_px": 96}
        return runs.run(CountingMethod, "demo", settings=settings, limit=2, device="cpu", out=tmp_path / name)[1]

    monkeypatch.setattr("roadbench.learning.checkpoint.MAX_TIME_FRACTION", np.inf)  # Checkpoint every 10 steps.
    reference = run_method("reference")
    with pytest.raises(KeyboardInterrupt):
        run_method("resumed", interrupt_step=35)
    resumed = run_method("resumed")
    assert (CountingMethod.step_count, resumed.weights_sha256) == (10, reference.weights_sha256)
    assert resumed.method.facts["steps"] == 40
    logged_s = float((tmp_path / "resumed/training.csv").read_text().splitlines()[-1].split(",")[1])
    assert resumed.cost.train_s >= logged_s - 0.05


def test_run_interrupted_right_after_saving_weights_keeps_training_facts(tmp_path, monkeypatch):
    def save_and_interrupt(method, directory):
        save_weights(method, directory)
        raise KeyboardInterrupt

    def train(method, train, validation):
        method.brightness, method.training_facts = np.array(200), {"updates": 7}

    monkeypatch.setattr(Stripe, "facts", lambda method: vars(method).get("training_facts", {}))
    with monkeypatch.context() as patch:
        patch.setattr(Stripe, "train", train)
        patch.setattr("roadbench.runs.training.save_weights", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_stripe(tmp_path / "run")
    assert run_stripe(tmp_path / "run").method.facts == {"updates": 7}
