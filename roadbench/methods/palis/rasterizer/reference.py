"""The rasterizer in torch: the fallback without PyCUDA, and the reference for the CUDA kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

# kernel.cu defines the same three constants.
_DISTANCE_EPSILON_PX2 = 1e-4  # Keeps the square root's gradient finite on the segment.
_MIN_SQUARED_LENGTH_PX2 = 1e-12
_DICE_SMOOTHING = 1.0


class RasterizerConfig(NamedTuple):
    """The constants of ``exp(-d t / tau_inv)``, where t is `projection_factor` beyond the endpoints and otherwise 1."""

    patch_px: int = 8
    tau_inv: float = 8.0
    projection_factor: float = 10.0
    squared: bool = False


def rasterize(segments: Tensor, config: RasterizerConfig) -> Tensor:
    """Rasterize (..., 4) segments as (..., patch_px, patch_px) soft masks."""
    centers = torch.arange(config.patch_px, dtype=segments.dtype, device=segments.device) + 0.5
    x0, y0, x1, y1 = segments[..., None, None].unbind(-3)
    x, y, dx, dy = centers - x0, centers[:, None] - y0, x1 - x0, y1 - y0
    with torch.no_grad():  # The nearest point minimizes the distance, so its movement adds no gradient.
        squared_length = dx * dx + dy * dy
        projection = (x * dx + y * dy) / squared_length.clamp(min=_MIN_SQUARED_LENGTH_PX2)
        is_outside = (projection < 0) | (projection > 1) | (squared_length < _MIN_SQUARED_LENGTH_PX2)
        rate = torch.where(is_outside, config.projection_factor, 1.0) / config.tau_inv
        fraction = projection.clamp(0, 1)
    squared = (x - fraction * dx) ** 2 + (y - fraction * dy) ** 2
    return torch.exp(-rate * (squared if config.squared else (squared + _DISTANCE_EPSILON_PX2).sqrt()))


def compute_dice_loss(segments: Tensor, target: Tensor, active: Tensor, config: RasterizerConfig) -> Tensor:
    """Return V-Net's Dice loss between the rasterized segments and the target, over the active patches."""
    target_patches = target.unfold(1, config.patch_px, config.patch_px).unfold(2, config.patch_px, config.patch_px)
    if segments.device.type == "cpu" and not torch.compiler.is_compiling():
        predicted, expected = rasterize(segments[active], config), target_patches[active]
    else:  # Indexing by a mask has a data-dependent shape, so it would wait for the device.
        weights = active[..., None, None]
        predicted, expected = rasterize(segments, config) * weights, target_patches * weights
    overlap, size = (predicted * expected).sum(), (predicted * predicted + expected * expected).sum()
    return 1 - (2 * overlap + _DICE_SMOOTHING) / (size + _DICE_SMOOTHING)
