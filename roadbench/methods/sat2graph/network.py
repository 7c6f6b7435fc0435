"""The heads of Sat2Graph and Seg-DLA. Every output is (batch, channels, rows, columns).

``vectors`` holds the x of the six slots and then their y, in units of 25 px. ``offsets`` is in cells. The others are
logits.
"""

import torch
from torch import Tensor, nn

from roadbench.learning import Tensors, conv_block, mask_head
from roadbench.learning.baselines import BaselineSettings, to_binary_logit
from roadbench.learning.networks import ROAD_PRIOR_LOGIT
from roadbench.methods.sat2graph.aggregation import PaperAggregation, SlimAggregation
from roadbench.methods.sat2graph.encoding import DENSE_EDGE_PX, SLOT_COUNT, VECTOR_UNIT_PX, get_slot_directions

_PAPER_CHANNEL_COUNTS = {"vertices": 2, "slots": 2 * SLOT_COUNT, "vectors": 2 * SLOT_COUNT, "road": 2}
_GEOMETRY_CHANNEL_COUNTS = {"vertices": 1, "slots": SLOT_COUNT, "vectors": 2 * SLOT_COUNT, "offsets": 2}
_GEOMETRY_WIDTH = 64
_KEYPOINT_PRIOR_LOGIT = -4.5
_SLOT_PRIOR_LOGIT = -0.7  # Two of six slots.
_GEOMETRY_WEIGHT_SCALE = 0.1  # The outputs start near their priors.


class SegmentationNetwork(nn.Module):
    """Outputs ``mask`` for each pixel."""

    def __init__(self, settings: BaselineSettings, pretrained: bool) -> None:
        super().__init__()
        self.body = PaperAggregation(2) if settings.variant == "paper" else SlimAggregation(settings, pretrained)
        is_slim = settings.decoder_width > 0
        self.mask = mask_head(self.body.width, is_slim) if isinstance(self.body, SlimAggregation) else None

    def forward(self, images: Tensor) -> Tensors:
        """Return the outputs."""
        features = self.body(images)
        return {"mask": to_binary_logit(features) if self.mask is None else self.mask(features)}


class PaperNetwork(nn.Module):
    """Outputs ``road``, ``vertices``, ``slots`` and ``vectors`` for each pixel."""

    def __init__(self) -> None:
        super().__init__()
        self.body = PaperAggregation(sum(_PAPER_CHANNEL_COUNTS.values()))

    def forward(self, images: Tensor) -> Tensors:
        """Return the outputs."""
        outputs = _split_channels(self.body(images), _PAPER_CHANNEL_COUNTS)
        return {name: values if name == "vectors" else to_binary_logit(values) for name, values in outputs.items()}


class DenseNetwork(nn.Module):
    """Outputs those of `PaperNetwork` and ``offsets`` at stride 4, and in training an auxiliary pixel ``mask``."""

    def __init__(self, settings: BaselineSettings, pretrained: bool) -> None:
        super().__init__()
        self.body = SlimAggregation(settings, pretrained)
        self.mask = mask_head(self.body.width, slim=True)
        self.road = nn.Conv2d(self.body.width, 1, 1)
        self.road.bias = nn.Parameter(torch.tensor([ROAD_PRIOR_LOGIT]))
        output_conv = nn.Conv2d(_GEOMETRY_WIDTH, sum(_GEOMETRY_CHANNEL_COUNTS.values()), 1)
        output_conv.weight = nn.Parameter(output_conv.weight.detach() * _GEOMETRY_WEIGHT_SCALE)
        prior_logits = torch.tensor([_KEYPOINT_PRIOR_LOGIT] + [_SLOT_PRIOR_LOGIT] * SLOT_COUNT)
        prior_vectors = get_slot_directions().flatten() * DENSE_EDGE_PX / VECTOR_UNIT_PX
        output_conv.bias = nn.Parameter(torch.cat((prior_logits, prior_vectors, torch.zeros(2))))
        self.geometry = nn.Sequential(conv_block(self.body.width, _GEOMETRY_WIDTH, 1), output_conv)

    def forward(self, images: Tensor) -> Tensors:
        """Return the outputs."""
        features = self.body(images)
        outputs = {"road": self.road(features), **_split_channels(self.geometry(features), _GEOMETRY_CHANNEL_COUNTS)}
        return outputs | ({"mask": self.mask(features)} if self.training else {})


def _split_channels(values: Tensor, channel_counts: dict[str, int]) -> Tensors:
    return dict(zip(channel_counts, torch.split(values, list(channel_counts.values()), dim=1), strict=True))
