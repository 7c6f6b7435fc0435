"""The differentiable rasterizer (Equation 3), fused with its Dice loss (Equation 4)."""

import logging

import torch
from torch import Tensor

from roadbench.errors import SettingsError
from roadbench.methods.palis.rasterizer import cuda, reference
from roadbench.methods.palis.rasterizer.reference import RasterizerConfig, rasterize

__all__ = ["RasterizerConfig", "choose_backend", "measure_kernel_error", "rasterize", "segment_dice"]

MAX_KERNEL_ERROR = 1e-4
"""The self-check's tolerance, for the loss and relative to the largest gradient."""


def choose_backend(requested: str, device: torch.device) -> str:
    """Resolve the setting ``rasterizer`` to ``pycuda`` or ``torch``. The kernels must pass a self-check first."""
    if requested == "torch" or (requested == "auto" and device.type != "cuda"):
        return "torch"
    if device.type != "cuda":
        raise SettingsError(f"rasterizer=pycuda needs a GPU with CUDA; got device={device}. Use auto or torch.")
    try:
        kernel_error = measure_kernel_error(device)
    except Exception as error:  # A missing package, driver or compiler each raises its own type.
        problem = f"The PyCUDA rasterizer is unavailable ({type(error).__name__}: {error})."
        advice = 'It needs the CUDA toolkit and `pip install ".[cuda]"`.'
    else:
        if kernel_error <= MAX_KERNEL_ERROR:
            return "pycuda"
        problem = f"The PyCUDA rasterizer failed its self-check (error {kernel_error:.1e} > {MAX_KERNEL_ERROR:.0e})."
        advice = "Check the CUDA toolkit and driver."
    if requested == "pycuda":
        raise SettingsError(f"{problem} {advice}")
    logging.getLogger("roadbench").warning("%s Using the torch version. %s", problem, advice)
    return "torch"


def measure_kernel_error(device: torch.device) -> float:
    """Return the largest error of the kernels' loss and gradient against torch's, on random segments."""
    generator, config = torch.Generator().manual_seed(0), RasterizerConfig(8, 4.0, 10.0, True)
    shapes = ((2, 12, 12, 4), (2, 96, 96), (2, 12, 12))  # More patches than one block of threads.
    segments, target, noise = (torch.rand(shape, generator=generator).to(device) for shape in shapes)
    segments = (config.patch_px * segments).requires_grad_()
    with torch.enable_grad():
        losses = [segment_dice(segments, target, noise > 0.5, config, backend) for backend in ("torch", "pycuda")]
        expected, actual = (torch.autograd.grad(loss, segments)[0] for loss in losses)
    gradient_error = (actual - expected).abs().max() / expected.abs().max()
    return torch.maximum(gradient_error, (losses[0] - losses[1]).abs()).item()


def segment_dice(
    segments: Tensor, target: Tensor, active: Tensor, config: RasterizerConfig, backend: str = "torch"
) -> Tensor:
    """Compute the Dice loss between softly rasterized segments and a road mask, over the active patches.

    Parameters
    ----------
    segments
        (batch, rows, columns, 4) endpoints (x, y, x, y), in pixels from each patch's top-left corner.
    target
        (batch, height, width) values in 0..1.
    active
        (batch, rows, columns) booleans.
    config
        The rasterizer's constants.
    backend
        ``torch`` or ``pycuda``.

    Returns
    -------
    Tensor
        The scalar loss, computed in float32 whatever the inputs' types.
    """
    batch_size, row_count, column_count = active.shape
    target_shape = (batch_size, row_count * config.patch_px, column_count * config.patch_px)
    if segments.shape != (*active.shape, 4) or target.shape != target_shape:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (segments, target, active))
        raise ValueError(f"The shapes {shapes} of segments, target and active do not fit patch_px={config.patch_px}.")
    if not segments.device == target.device == active.device:
        devices = f"{segments.device}, {target.device}, {active.device}"
        raise ValueError(f"segments, target and active must be on one device; got {devices}.")
    if backend == "torch":
        return reference.compute_dice_loss(segments.float(), target.float(), active.bool(), config)
    return cuda.compute_dice_loss(segments, target, active, config)
