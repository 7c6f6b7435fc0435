"""What `orientation`, `seg_dla` and `sat2graph` have in common."""

import math

import numpy as np
import pytest
import torch

from roadbench import RoadGraph
from roadbench.errors import SettingsError
from roadbench.learning import Batches
from roadbench.learning.step import TrainingStep
from roadbench.methods.orientation import network as orientation_network
from roadbench.methods.sat2graph import aggregation
from roadbench.plugin import installed
from tests.learning.samples import make_tile
from tests.methods.baselines import compute_spacenet_round_trip_apls, create_method, decode_perfect_maps
from tests.shared import needs_shared

METHODS = ["orientation", "seg_dla", "sat2graph"]
SMALL_SETTINGS = {"encoder": "test_resnet", "crop_px": 64, "batch_size": 1, "precision": "fp32", "colour_jitter": 0}


@pytest.fixture
def small_networks(monkeypatch):
    """The papers' networks with few channels and blocks, and no count of operations."""
    monkeypatch.setattr(aggregation, "_BASE_WIDTH", 2)
    monkeypatch.setattr(aggregation, "_STAGE_BLOCK_COUNTS", (1,) * 4)
    monkeypatch.setattr(orientation_network, "_HOURGLASS_WIDTH", 16)
    monkeypatch.setattr(orientation_network, "_BLOCKS_PER_UNIT", 1)
    monkeypatch.setattr("roadbench.learning.step.count_flop", lambda *_, **__: math.nan)


def create_step(name, preset):
    torch.manual_seed(0)
    method = create_method(name, preset, **SMALL_SETTINGS, weight_decay=0, road_crops=1, compile=False)
    method._set_network(method.build(pretrained=False))
    batch = Batches([make_tile()], method.settings, method.labeller(), 0)[0]
    step = TrainingStep(method.network, method.losses, method.settings, method.device, "fp32", method.teacher())
    return method, step, {key: torch.from_numpy(array) for key, array in batch.items()}


@pytest.mark.parametrize("preset", ["cpu", "gpu", "paper"])
@pytest.mark.parametrize("name", METHODS)
def test_steps_at_batch_size_1_update_all_weights_which_then_reload(small_networks, name, preset):
    method, step, batch = create_step(name, preset)
    initial_weights = {key: value.clone() for key, value in method.network.named_parameters()}
    for index in (1, 2):  # A residual branch that starts at zero passes no gradient in the first step.
        assert all(term.isfinite() for term in step(batch, index, 0.5).values())
    assert [key for key, value in method.network.named_parameters() if torch.equal(value, initial_weights[key])] == []
    restored = create_method(name, preset, **SMALL_SETTINGS)
    restored.load_state(method.state())
    with torch.no_grad():
        images = torch.randn(1, 3, 32, 96)
        expected, maps = (each.maps(each.network.eval()(images), (False,) * 3) for each in (method, restored))
    assert maps.shape[2:] == (32 // method.stride, 96 // method.stride)
    torch.testing.assert_close(maps, expected, atol=0, rtol=0)


@pytest.mark.parametrize("preset", ["gpu", "paper"])
@pytest.mark.parametrize("name", ["orientation", "sat2graph"])
def test_losses_trace_as_one_graph(small_networks, name, preset):
    method, _, batch = create_step(name, preset)
    outputs = {key: value.detach() for key, value in method.network(torch.randn(1, 3, 64, 64)).items()}
    traced_terms = torch.compile(method.losses, fullgraph=True, backend="eager")(outputs, batch)
    torch.testing.assert_close(traced_terms, method.losses(outputs, batch))


@pytest.mark.parametrize("name", METHODS)
def test_cpu_preset_trains_like_palis(name):
    settings, palis_settings = (create_method(each).settings.model_dump() for each in (name, "palis"))
    shared_keys = installed().method("dlinknet").settings_type.model_fields
    assert {key: settings[key] for key in shared_keys} == {key: palis_settings[key] for key in shared_keys}
    assert "variant" in installed().method(name).training_settings() & installed().method(name).architecture_settings()


def test_paper_variant_is_refused_with_windows_that_it_cannot_downsample():
    with pytest.raises(SettingsError, match="variant=paper needs encoder_stride=32; got 16"):
        installed().method("seg_dla").settings_type.resolve({"variant": "paper"}, "seg_dla")


@pytest.mark.parametrize("preset", ["cpu", "paper"])
@pytest.mark.parametrize("name", METHODS)
def test_image_without_roads_has_zero_targets_and_an_empty_graph(name, preset):
    method = create_method(name, preset)
    labels = method.labeller()(RoadGraph(), (32, 64))
    assert not any(np.any(array) for key, array in labels.items() if not key.startswith("orientation"))
    assert decode_perfect_maps(method, RoadGraph(), (32, 64)).is_empty


@needs_shared
@pytest.mark.parametrize("preset", ["cpu", "paper"])
@pytest.mark.parametrize("name", METHODS)
def test_perfect_output_preserves_real_graphs(name, preset):
    assert compute_spacenet_round_trip_apls(create_method(name, preset), step=48) >= 0.85
