"""D-LinkNet with PaLiS's heads, and the two parameterizations of a predicted segment."""

import torch
from torch import Tensor, nn

from roadbench.learning import DLinkNet, Tensors, conv_block, mask_head
from roadbench.methods.palis.settings import PalisSettings

_CLASS_PRIOR_LOGITS = [0.0, -2.0, -5.0, -5.0]  # About the classes' frequencies.
_INITIAL_SEGMENT_BIAS = {"axis": [0.0] * 5, "endpoints": [-1.0, -0.5, 1.0, 0.5]}  # Endpoints must start apart.
_LINK_PRIOR_LOGITS = [-1.0] * 8
_MIN_SQUARED_DIRECTION_NORM = 1e-4  # The gradient of atan2 is unbounded at the origin.


class PalisNetwork(nn.Module):
    """Outputs ``classes`` and ``segments`` for each patch, and optionally ``links`` and a pixel ``mask``."""

    def __init__(self, settings: PalisSettings, pretrained: bool) -> None:
        super().__init__()
        self.patch_px = settings.patch_px
        self.body = DLinkNet(settings, pretrained, 4 if settings.auxiliary else settings.patch_px)
        biases = {"classes": _CLASS_PRIOR_LOGITS, "segments": _INITIAL_SEGMENT_BIAS[settings.segment_form]}
        if settings.connectivity == "learned":
            biases["links"] = _LINK_PRIOR_LOGITS
        channels = self.body.channels[settings.patch_px]
        self.heads = nn.ModuleDict(
            {name: _create_head(channels, settings.head_depth, bias) for name, bias in biases.items()}
        )
        self.mask = mask_head(self.body.channels[4], settings.decoder_width > 0) if settings.auxiliary else None

    def forward(self, images: Tensor) -> Tensors:
        """Run the network. The mask is an auxiliary target, so it is computed only in training."""
        mask = self.mask if self.training else None
        features = self.body(images, self.patch_px if mask is None else 4)
        outputs = {name: head(features[self.patch_px]) for name, head in self.heads.items()}
        return outputs if mask is None else {**outputs, "mask": mask(features[4])}


def _create_head(channels: int, depth: int, initial_bias: list[float]) -> nn.Sequential:
    output_conv = nn.Conv2d(channels, len(initial_bias), 1)
    output_conv.bias = nn.Parameter(torch.tensor(initial_bias))
    blocks = (conv_block(channels, channels) for _ in range(depth))
    return nn.Sequential(*blocks, nn.Conv2d(channels, channels, 1), nn.ReLU(inplace=True), output_conv)


def decode_axes(head_output: Tensor) -> Tensor:
    """Convert the segment head's output, channels last, to five values that are invariant to endpoint order.

    They are the center's (x, y) offset from the patch's center, the cosine and sine of twice the angle, and the
    half-length. Lengths are in patches.
    """
    if head_output.shape[-1] == 5:
        return torch.cat((head_output[..., :4], head_output[..., 4:].sigmoid()), dim=-1)
    start, end = head_output.sigmoid().split(2, dim=-1)
    x, y = ((end - start) / 2).unbind(-1)
    squared_length = x * x + y * y + 1e-12
    direction = ((x * x - y * y) / squared_length, 2 * x * y / squared_length)
    return torch.cat(((start + end) / 2 - 0.5, torch.stack((*direction, squared_length.sqrt()), -1)), -1)


def axes_to_endpoints(axes: Tensor) -> Tensor:
    """Convert the result of `decode_axes` to endpoints (x, y, x, y), in patches from the top-left corner."""
    cos, sin, half_length = axes[..., 2:].unbind(-1)
    is_undefined = cos * cos + sin * sin < _MIN_SQUARED_DIRECTION_NORM
    angle = torch.atan2(torch.where(is_undefined, 0.0, sin), torch.where(is_undefined, 1.0, cos)) / 2
    half_vector = torch.stack((angle.cos(), angle.sin()), dim=-1) * half_length[..., None]
    center = axes[..., :2] + 0.5
    return torch.cat((center - half_vector, center + half_vector), dim=-1)


def decode_endpoints(head_output: Tensor) -> Tensor:
    """Convert the segment head's output, channels last, to endpoints in the order that the network predicts."""
    return head_output.sigmoid() if head_output.shape[-1] == 4 else axes_to_endpoints(decode_axes(head_output))
