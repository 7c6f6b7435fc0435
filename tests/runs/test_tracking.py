import sys

import numpy as np
import pytest

from roadbench import runs
from roadbench.errors import RunError, SettingsError
from tests.stripes import Stripe, run_stripe

tracking = pytest.importorskip("accelerate.tracking")


@pytest.fixture
def _logging_method(monkeypatch):
    def train(method, train, validation):
        method.brightness = np.array(200)
        method.context.tracker.log({"train/loss": 0.5, "train/flop": np.nan}, 10)
        method.context.tracker.log_images({"overlay": train[0].image}, 10)

    monkeypatch.setattr(Stripe, "train", train)


@pytest.mark.usefixtures("_logging_method")
def test_resumed_run_continues_tensorboard_log(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with monkeypatch.context() as patch:
        patch.setattr(Stripe, "should_fail", True)
        with pytest.raises(RunError, match="injected"):
            run_stripe(tmp_path / "run", track="tensorboard")
    run_stripe(tmp_path / "run", track="tensorboard")
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == [(10, 0.5)]
    assert (events.Scalars("test/apls")[0].value, "train/flop" in events.Tags()["scalars"]) == (1, False)
    assert [(event.width, event.height) for event in events.Images("overlay")] == [(128, 64)]
    assert runs.verify(tmp_path / "run").passed


@pytest.mark.usefixtures("_logging_method")
def test_other_tracker_is_selected_by_name_and_cannot_stop_run(tmp_path, monkeypatch, caplog):
    class MockTracker(tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "mock", False, None

        def store_init_configuration(self, values):
            calls.append(values["method"])

        def log(self, values, step):
            calls.append((next(iter(values)), step))

        def log_images(self, values, step):
            raise ConnectionError("injected")

    calls = []
    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "mock", MockTracker)
    assert run_stripe(tmp_path / "run", track="mock").scores["apls"] == 1
    assert calls == ["stripe", ("train/loss", 10), ("test/apls", 10)]
    assert "log is incomplete" in caplog.text


def test_unavailable_tracker_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "get_available_trackers", list)
    for name, message in (("tensorbord", "tensorboard"), ("tensorboard", "pip install tensorboard")):
        with pytest.raises(SettingsError, match=message):
            run_stripe(tmp_path / "run", track=name)
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(SettingsError, match=r"roadbench\[track\]"):
        run_stripe(tmp_path / "run", track="tensorboard")
    assert not (tmp_path / "run").exists()
