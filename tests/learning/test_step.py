import numpy as np
import pytest
import torch

from roadbench.learning import Batches
from roadbench.learning.cuda_graph import WARMUP_CALL_COUNT
from roadbench.learning.step import TrainingStep
from roadbench.plugin import Context, installed
from tests.learning.samples import make_tile

METHODS = ["palis", "dlinknet", "rl_tracer", "sam_road", "sat2graph", "seg_dla", "orientation", "roadtracer"]


def make_step(name, device, **changes):
    """Return a method under a small `gpu` preset, its training step, and a batch on the device."""
    method_type = installed().method(name)
    changes = {"crop_px": 64, "batch_size": 2, "encoder_blocks": (1,) * 4, "compile": False} | changes
    settings = method_type.settings_type(**{**method_type.preset("gpu", "demo"), **changes})
    method = method_type(settings, Context(device))
    method._set_network(method.build(pretrained=False))
    batch = Batches([make_tile()], settings, method.labeller(), 0)[0]
    batch = {key: torch.from_numpy(array).to(device) for key, array in batch.items()}
    queries = {key: batch[key] for key in method.query_labels}
    step = TrainingStep(method.network, method.losses, settings, method.device, method.precision, queries=queries)
    return method, step, batch


@pytest.mark.parametrize("name", METHODS)
def test_forward_pass_and_losses_trace_as_one_graph(name):
    _, step, batch = make_step(name, "cpu", colour_jitter=0, precision="fp32")
    expected = step.compute_losses(batch)
    torch.testing.assert_close(torch.compile(step.compute_losses, fullgraph=True, backend="eager")(batch), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "changes"), [*((name, {}) for name in METHODS), ("palis", {"rasterizer": "torch"})])
def test_step_never_waits_for_the_device(name, changes):
    _, step, batch = make_step(name, "cuda:0", cuda_graph=False, **changes)
    step(batch, 1, 0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = step(batch, 2, 0.2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(term.isfinite() for term in terms.values())


@pytest.mark.gpu
@pytest.mark.parametrize("name", METHODS)
def test_captured_inference_uses_the_weights_of_captured_steps(name):
    method, step, batch = make_step(name, "cuda:0", cuda_graph=True)
    image = make_tile().image
    for index in range(WARMUP_CALL_COUNT + 3):
        method.network.train()
        step(batch, index + 1, 0.1)
        maps = method.infer(image, 4).maps
    method._runtime._graphed_network = None
    np.testing.assert_array_equal(maps, method.infer(image, 4).maps)
