import itertools
from types import SimpleNamespace

import pytest
import torch

from roadbench.errors import RunError, SettingsError
from roadbench.learning import Batches, SupervisedSettings, fit, schedule
from roadbench.learning.precision import choose_precision
from roadbench.plugin import Context
from tests.learning.samples import PixelClassifier, compute_losses, make_labels, make_tile


def train(network, context=None, precision="fp32", losses=compute_losses, validate=lambda: 0.5, **settings):
    settings, context = (
        SupervisedSettings(crop_px=64, batch_size=2, learning_rate=0.1, **settings),
        context or Context(),
    )
    batches = Batches([make_tile()], settings, make_labels, 0)
    return fit(network.to(context.device), batches, losses, validate, settings, context, precision)


@pytest.fixture
def clock(monkeypatch):
    """Make the schedule's clock advance by one second at each reading."""
    ticks = itertools.count()
    monkeypatch.setattr(schedule, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    return ticks


@pytest.fixture(autouse=True)
def _no_workers(monkeypatch):
    monkeypatch.setattr("roadbench.learning.trainer.get_worker_count", lambda device: 0)


@pytest.mark.parametrize(
    ("device", "precision", "dtype", "cuda_graph"),
    [
        ("cpu", "fp32", torch.float32, False),
        ("cpu", "bf16", torch.bfloat16, True),
        pytest.param("cuda:0", "bf16", torch.bfloat16, False, marks=pytest.mark.gpu),
        pytest.param("cuda:0", "bf16", torch.bfloat16, True, marks=pytest.mark.gpu),
        pytest.param("cuda:0", "fp16", torch.float16, False, marks=pytest.mark.gpu),
        pytest.param("cuda:0", "fp16", torch.float16, True, marks=pytest.mark.gpu),
    ],
)
def test_loss_decreases_in_each_precision(device, precision, dtype, cuda_graph):
    torch.manual_seed(0)
    history = train(
        network := PixelClassifier(), Context(device), precision, steps=60, validations=3, cuda_graph=cuda_graph
    )
    assert history[-1]["loss"] < history[0]["loss"] / 2
    assert [row["step"] for row in history if "validation_apls" in row] == [20, 40, 60]
    assert network.dtypes == {dtype}


@pytest.mark.gpu
def test_captured_and_resumed_training_matches_eager_training(tmp_path, monkeypatch):
    def train_weights(directory=None, **options):
        torch.manual_seed(0)
        train(network := PixelClassifier(), Context("cuda:0", folder=directory), steps=40, colour_jitter=0, **options)
        return network.state_dict()

    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr("roadbench.learning.checkpoint.MAX_TIME_FRACTION", float("inf"))
    expected = train_weights()
    torch.testing.assert_close(train_weights(cuda_graph=True), expected, rtol=1e-3, atol=1e-3)
    with pytest.raises(KeyboardInterrupt):
        train_weights(tmp_path, cuda_graph=True, checkpoint_s=1e-6, validations=2, validate=interrupt)
    assert (tmp_path / "checkpoints/network.safetensors").exists()
    torch.testing.assert_close(train_weights(tmp_path, cuda_graph=True), expected, rtol=1e-3, atol=1e-3)


def test_schedule_stretches_to_the_budget(clock):
    short, long = (
        train(PixelClassifier(), Context(budget_s=budget_s), default_steps=5, validations=0)[-1]
        for budget_s in (100, 300)
    )
    assert (short["seconds"], long["seconds"]) == pytest.approx((100, 300), abs=4)
    assert long["step"] == pytest.approx(3 * short["step"], abs=4)
    assert train(PixelClassifier(), Context(budget_s=300), steps=7)[-1]["step"] == 7
    assert train(PixelClassifier(), default_steps=5)[-1]["step"] == 5
    factors = [schedule.compute_learning_rate_factor(progress) for progress in (0, 0.1, 0.65, 1)]
    assert factors == pytest.approx([0.05, 1, 0.5, 0])


def test_paused_time_does_not_count_against_the_budget(clock):
    timer = schedule.Schedule.create(None, 1, budget_s=1000)
    with timer.pause():
        list(itertools.islice(clock, 500))
    assert timer.elapsed_s < 5


def test_slow_validation_is_skipped_to_save_the_budget(clock):
    def validate():
        return len(list(itertools.islice(clock, 25)))

    history = train(PixelClassifier(), Context(budget_s=400), validations=20, validate=validate)
    assert [row["seconds"] < 400 for row in history if "validation_apls" in row] == [True, True, False]


def test_nan_loss_raises():
    with pytest.raises(RunError, match="NaN"):
        train(PixelClassifier(), losses=lambda outputs, batch: {"mask": torch.nan * outputs["mask"].sum()}, steps=30)


@pytest.mark.parametrize(("feature", "expected"), [("avx512_bf16", "bf16"), ("amx_tile", "bf16"), ("avx2", "fp32")])
def test_cpu_precision_follows_its_features(monkeypatch, feature, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    assert choose_precision("auto", torch.device("cpu")) == expected


def test_fp16_is_refused_on_a_cpu():
    with pytest.raises(SettingsError, match="needs a GPU"):
        choose_precision("fp16", torch.device("cpu"))


def test_history_rows_are_logged_to_tracker():
    logged = {}
    tracker = SimpleNamespace(log=lambda values, step: logged.update({step: values}))
    history = train(PixelClassifier(), Context(tracker=tracker), steps=12, validations=1)
    assert {step: values["train/loss"] for step, values in logged.items()} == {r["step"]: r["loss"] for r in history}
    assert logged[12]["validation/apls"] == 0.5
