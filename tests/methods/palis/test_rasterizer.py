import ctypes
import math
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from roadbench.errors import SettingsError
from roadbench.learning.cuda_graph import WARMUP_CALL_COUNT, GraphedFunction
from roadbench.methods.palis import rasterizer
from roadbench.methods.palis.rasterizer import (
    MAX_KERNEL_ERROR,
    RasterizerConfig,
    choose_backend,
    cuda,
    measure_kernel_error,
    rasterize,
    reference,
    segment_dice,
)

DEFAULT = RasterizerConfig()
CONFIGS = [DEFAULT, RasterizerConfig(4, 1.0, 1.0), RasterizerConfig(16, 4.0, 10.0, squared=True)]
CTYPES = {"P": ctypes.c_void_p, "i": ctypes.c_int, "f": ctypes.c_float}
kernel_dice = partial(segment_dice, backend="pycuda")


@pytest.fixture(scope="module")
def host_library(tmp_path_factory):
    if not shutil.which("nvcc") and not os.environ.get("CI"):
        pytest.skip("needs nvcc")
    library = tmp_path_factory.mktemp("nvcc") / "kernel.so"
    source, include = Path(__file__).with_name("on_host.cu"), Path(str(cuda.SOURCE)).parent
    options = ["-shared", "-std=c++17", "-arch=sm_75", "-Werror=all-warnings", "-Xcompiler=-fPIC", f"-I{include}"]
    subprocess.run(["nvcc", *options, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.fixture
def host_kernels(host_library, monkeypatch):
    """Make the pycuda backend run the arithmetic of kernel.cu on the CPU."""

    def launch(block_count, arguments):
        for name, values in arguments.items():
            typed_values = zip(cuda.ARGUMENT_TYPES[name], values, strict=True)
            host_library[f"host_{name}"](*(CTYPES[code](value) for code, value in typed_values))

    monkeypatch.setattr(cuda, "get_launcher", lambda device: launch)


@pytest.fixture(params=["torch", "host kernel", pytest.param("GPU kernel", marks=pytest.mark.gpu)])
def backend(request):
    """A float32 loss function, and the device of its inputs."""
    if request.param == "host kernel":
        request.getfixturevalue("host_kernels")
    return segment_dice if request.param == "torch" else kernel_dice, "cuda" if "GPU" in request.param else "cpu"


def make_batch(config, device="cpu", shape=(3, 5, 7), seed=0):
    random = partial(torch.rand, generator=torch.Generator().manual_seed(seed))
    segments = (random(*shape, 4) * 1.4 - 0.2) * config.patch_px
    target = random(shape[0], shape[1] * config.patch_px, shape[2] * config.patch_px)
    return [tensor.to(device) for tensor in (segments, target, random(shape) < 0.5)]


def compute_loss_and_gradient(function, segments, target, active, config):
    segments = segments.detach().requires_grad_()
    loss = function(segments, target, active, config)
    return loss.detach(), torch.autograd.grad(3 * loss, segments)[0]


def assert_matches_autograd(function, segments, target, active, config, tolerance=1e-5):
    """Compare with torch's autograd in float64, relative to the largest gradient."""
    loss, gradient = compute_loss_and_gradient(function, segments, target, active, config)
    expected_loss, expected_gradient = compute_loss_and_gradient(
        reference.compute_dice_loss, segments.double(), target.double(), active, config
    )
    assert gradient.dtype == segments.dtype
    assert loss.item() == pytest.approx(expected_loss.item(), abs=1e-5)
    assert (gradient - expected_gradient).abs().max() <= tolerance * expected_gradient.abs().max()


def test_rasterize_follows_equation_3():
    segment = torch.tensor([0.5, 2.5, 4.5, 2.5])
    assert rasterize(segment, DEFAULT)[6, 3].item() == pytest.approx(math.exp(-4 / 8), abs=1e-4)
    assert rasterize(segment, DEFAULT)[2, 6].item() == pytest.approx(math.exp(-2 * 10 / 8), abs=1e-4)
    assert rasterize(segment, RasterizerConfig(squared=True))[6, 3].item() == pytest.approx(math.exp(-2))


@pytest.mark.parametrize("squared", [False, True])
def test_autograd_matches_finite_differences(squared):
    segments = torch.tensor([[0.913, 1.27, 6.31, 5.19], [7.73, -0.41, 3.17, 2.83]], dtype=torch.float64)
    function = partial(rasterize, config=RasterizerConfig(squared=squared))
    assert torch.autograd.gradcheck(function, segments.requires_grad_())


@pytest.mark.parametrize("config", CONFIGS)
def test_loss_and_gradient_match_autograd(backend, config):
    function, device = backend
    assert_matches_autograd(function, *make_batch(config, device), config)


def test_smallest_tau_inv_matches_autograd(backend):
    # float32 itself has an error above 1e-5 of the largest gradient here, so the tolerance is absolute.
    config = RasterizerConfig(tau_inv=0.1)
    batch = make_batch(config, backend[1])
    actual = compute_loss_and_gradient(backend[0], *batch, config)
    expected = compute_loss_and_gradient(reference.compute_dice_loss, *batch, config)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_degenerate_segments_and_zero_distances_match_autograd(backend):
    segments, target, active = make_batch(DEFAULT, backend[1])
    segments[0, ..., 2:] = segments[0, ..., :2]
    segments[1] = torch.tensor([0.25, 3.5, 6.25, 3.5])
    segments[2] = 2.5
    assert_matches_autograd(backend[0], segments, target, active, DEFAULT)


def test_loss_is_zero_without_active_patches(backend):
    segments, target, active = make_batch(DEFAULT, backend[1])
    loss, gradient = compute_loss_and_gradient(backend[0], segments, target, active & False, DEFAULT)
    assert loss == 0
    assert not gradient.any()


def test_noncontiguous_inputs_match_autograd(backend):
    tensors = [tensor.transpose(1, 2) for tensor in make_batch(DEFAULT, backend[1])]
    assert not any(tensor.is_contiguous() for tensor in tensors)
    assert_matches_autograd(backend[0], *tensors, DEFAULT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_inputs_match_autograd(backend, dtype):
    segments, target, active = make_batch(DEFAULT, backend[1])
    assert_matches_autograd(backend[0], segments.to(dtype), target.to(dtype), active, DEFAULT, torch.finfo(dtype).eps)


def test_loss_traces_as_one_graph(backend):
    compiled = torch.compile(backend[0], fullgraph=True, backend="aot_eager")
    assert_matches_autograd(compiled, *make_batch(DEFAULT, backend[1]), DEFAULT)


def test_mismatched_shapes_are_refused():
    with pytest.raises(ValueError, match="do not fit patch_px=4"):
        kernel_dice(*make_batch(DEFAULT), RasterizerConfig(patch_px=4))


def test_self_check_detects_a_wrong_kernel(host_kernels, monkeypatch):
    assert measure_kernel_error(torch.device("cpu")) < MAX_KERNEL_ERROR
    run_kernels = cuda._run_kernels
    monkeypatch.setattr(cuda, "_run_kernels", lambda *arguments: run_kernels(*arguments[:4], 4.01, *arguments[5:]))
    assert measure_kernel_error(torch.device("cpu")) > MAX_KERNEL_ERROR


@pytest.mark.parametrize(
    ("outcome", "message"),
    [(ImportError("No module named 'pycuda'"), "unavailable"), (0.01, "self-check"), (math.nan, "self-check")],
)
def test_unusable_kernels_fall_back_to_torch_unless_requested(monkeypatch, caplog, outcome, message):
    monkeypatch.setattr(rasterizer, "measure_kernel_error", Mock(side_effect=[outcome] * 2))
    assert choose_backend("auto", torch.device("cuda:0")) == "torch"
    assert message in caplog.text
    with pytest.raises(SettingsError, match=message):
        choose_backend("pycuda", torch.device("cuda:0"))


def test_pycuda_is_refused_on_a_cpu():
    with pytest.raises(SettingsError, match="needs a GPU"):
        choose_backend("pycuda", torch.device("cpu"))


@pytest.mark.gpu
def test_kernels_cover_more_patches_than_threads():
    config = RasterizerConfig(4, 4.0, 1.0, squared=True)
    assert_matches_autograd(kernel_dice, *make_batch(config, "cuda", (5, 200, 211)), config)


@pytest.mark.gpu
def test_kernels_wait_for_a_non_default_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        segments, target, active = make_batch(DEFAULT, "cuda")
        matrix = torch.ones(8192, 8192, device="cuda")
        delayed_segments = segments + 0 * (matrix @ matrix)[0, 0]  # Ready long after the launch is queued.
        assert_matches_autograd(kernel_dice, delayed_segments, target, active, DEFAULT)


@pytest.mark.gpu
def test_kernels_replay_in_a_cuda_graph():
    def compute_gradient(inputs):
        return {"gradient": compute_loss_and_gradient(kernel_dice, *inputs.values(), DEFAULT)[1]}

    graphed = GraphedFunction(compute_gradient, torch.device("cuda"))
    for seed in range(WARMUP_CALL_COUNT + 3):
        inputs = dict(zip(("segments", "target", "active"), make_batch(DEFAULT, "cuda", seed=seed), strict=True))
        assert torch.equal(graphed(inputs)["gradient"], compute_gradient(inputs)["gradient"])


@pytest.mark.gpu
def test_kernels_run_on_every_device_without_changing_the_current_one():
    for index in range(torch.cuda.device_count()):
        assert_matches_autograd(kernel_dice, *make_batch(DEFAULT, f"cuda:{index}"), DEFAULT)
        assert torch.cuda.current_device() == 0
