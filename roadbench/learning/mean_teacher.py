"""Regularization for few, noisy labels: input occlusion, and a mean teacher (Tarvainen and Valpola, 2017)."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.swa_utils import get_ema_multi_avg_fn

from roadbench.learning.fusion import FusedNetwork
from roadbench.learning.networks import InputNormalizer
from roadbench.learning.settings import LinkNetSettings

_CONSISTENCY_START_PROGRESS = 0.3  # Earlier predictions are too inaccurate to be targets.
_EMA_WINDOW_FRACTION = 0.1  # Of the steps taken so far.
_MAX_BLEND_ALPHA = 0.35
# An occlusion mask is interpolated Gaussian noise above a random threshold, which covers 0 to 20% of an image.
_MASK_CELL_PX = 12
_MIN_MASK_THRESHOLD_SD = 0.4
_MASK_THRESHOLD_RANGE_SD = 1.2
_MASK_ALPHA_PER_SD = 4


class Teacher(nn.Module):
    """Occludes the student's input, and provides targets from an exponential moving average (EMA) of its weights.

    Parameters
    ----------
    network
        The student.
    consistency_output
        The name of the output that is compared. It holds class logits, or one road logit, invariant to rotation.
    settings
        Supplies ``occlusion`` and ``teacher_weight``.
    """

    def __init__(self, network: nn.Module, consistency_output: str, settings: LinkNetSettings) -> None:
        super().__init__()
        self.consistency_output = consistency_output
        self.occlusion, self.weight = settings.occlusion, settings.teacher_weight
        self.network = copy.deepcopy(network).eval().requires_grad_(False) if self.weight else None
        self.normalizer = InputNormalizer().to(next(network.parameters()).device)
        self._fused_network: FusedNetwork | None = None

    def fuse_network(self, precision: str) -> None:
        """Compute the targets with a `FusedNetwork`, which is faster on a CPU."""
        self._fused_network = None if self.network is None else FusedNetwork(self.network, precision)

    def apply_occlusion(self, images: Tensor) -> Tensor:
        """Blend ``images[i - 1]`` into ``images[i]``, for (batch, height, width, 3) images.

        A random mask and a uniform blend each apply with probability `occlusion`.
        """
        if not self.occlusion:
            return images
        batch_size, height, width, _ = images.shape
        blend_draw, mask_draw, blend_strength, threshold_draw = torch.rand(4, batch_size, 1, 1, device=images.device)
        noise = torch.randn(batch_size, 1, height // _MASK_CELL_PX, width // _MASK_CELL_PX, device=images.device)
        noise = F.interpolate(noise, (height, width), mode="bilinear")[:, 0]
        excess_sd = noise - _MIN_MASK_THRESHOLD_SD - _MASK_THRESHOLD_RANGE_SD * threshold_draw
        mask_alpha = (_MASK_ALPHA_PER_SD * excess_sd).clamp(0, 1) * (mask_draw < self.occlusion)
        alpha = torch.maximum(mask_alpha, _MAX_BLEND_ALPHA * blend_strength * (blend_draw < self.occlusion))
        return torch.lerp(images.float(), images.roll(1, 0).float(), alpha[..., None])

    def update_ema(self, student: nn.Module, step: int) -> None:
        """Move the average towards the weights and batch statistics of `student`."""
        if self.network is not None:
            update = get_ema_multi_avg_fn(max(1 - 1 / (_EMA_WINDOW_FRACTION * step), 0.0))
            update(_list_float_tensors(self.network), _list_float_tensors(student), step)

    def is_active(self, progress: float) -> bool:
        """Return whether the teacher's network runs at `progress` of the schedule."""
        return self.network is not None and progress >= _CONSISTENCY_START_PROGRESS

    def compute_losses(self, outputs: dict[str, Tensor], images: Tensor, progress: float) -> dict[str, Tensor]:
        """Return the weighted KL divergence of the student's `outputs` from the teacher's on unoccluded `images`."""
        if self.network is None:
            return {}
        logits = outputs[self.consistency_output]
        if not self.is_active(progress):
            return {"teacher": logits.new_zeros(())}
        if self._fused_network:
            self._fused_network.update(is_modified=True)
        # Rotate the teacher's input by 180 degrees to decorrelate its errors from the student's.
        teacher_outputs = (self._fused_network or self.network)(self.normalizer(images.flip(1, 2)))
        target = teacher_outputs[self.consistency_output].flip(2, 3).float()
        divergence = F.kl_div(_log_softmax(logits), _log_softmax(target), reduction="sum", log_target=True)
        return {"teacher": self.weight * divergence / logits[:, 0].numel()}


def _list_float_tensors(network: nn.Module) -> list[Tensor]:
    return [value for value in (*network.parameters(), *network.buffers()) if value.is_floating_point()]


def _log_softmax(logits: Tensor) -> Tensor:
    """Return log-probabilities along dimension 1. A single channel is the logit of a binary class."""
    return logits.log_softmax(dim=1) if logits.shape[1] > 1 else F.logsigmoid(torch.cat((logits, -logits), dim=1))
