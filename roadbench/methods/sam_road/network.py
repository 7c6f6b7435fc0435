"""SAM-Road's two masks and edge scorer, on SAM's vision transformer or on D-LinkNet."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import partial

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from roadbench.errors import SettingsError
from roadbench.learning import DLinkNet, Tensors, mask_head
from roadbench.learning.edges import EdgeScorer
from roadbench.learning.encoders import create_timm_model
from roadbench.learning.networks import INPUT_SCALE, INPUT_SHIFT
from roadbench.methods.sam_road.settings import SamRoadSettings

SAM_STRIDE = 16

_SAM_CHANNELS = 256
_SAM_NORM_EPSILON = 1e-6  # timm's default is 1e-5.
_SAM_MEAN_LEVELS = (123.675, 116.28, 103.53)
_SAM_DEVIATION_LEVELS = (58.395, 57.12, 57.375)
_LINKNET_FEATURE_STRIDE = 8
_KEYPOINT_PRIOR_SHIFT = -2.5  # Keypoint pixels are about a tenth as frequent as road pixels.


class SamRoadNetwork(nn.Module, ABC):
    """Outputs ``keypoints`` and ``road`` logits, with ``edges`` if given pairs and with ``features`` otherwise."""

    scorer: EdgeScorer

    def forward(self, images: Tensor, pair_points: Tensor | None = None, pair_mask: Tensor | None = None) -> Tensors:
        """Run the network on normalized images."""
        features, keypoints, road = self.compute_masks(images)
        outputs = {"keypoints": keypoints, "road": road}
        if pair_points is None:
            return outputs | {"features": features}
        return outputs | {"edges": self.scorer(features, pair_points, pair_mask)}

    @abstractmethod
    def compute_masks(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scorer's features, and the (batch, 1, height, width) logits of keypoints and of roads."""


class _LinkNetwork(SamRoadNetwork):
    def __init__(self, settings: SamRoadSettings, pretrained: bool) -> None:
        super().__init__()
        self.body = DLinkNet(settings, pretrained)
        self.keypoints, self.road = (mask_head(self.body.channels[4], settings.decoder_width > 0) for _ in range(2))
        self.scorer = _create_scorer(settings, self.body.channels[_LINKNET_FEATURE_STRIDE], _LINKNET_FEATURE_STRIDE)

    def compute_masks(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.body(images)
        keypoints = self.keypoints(features[4]) + _KEYPOINT_PRIOR_SHIFT
        return features[_LINKNET_FEATURE_STRIDE], keypoints, self.road(features[4])


class _SamNetwork(SamRoadNetwork):
    input_scale: Tensor
    input_shift: Tensor

    def __init__(self, settings: SamRoadSettings, pretrained: bool) -> None:
        super().__init__()
        norm_layer = partial(nn.LayerNorm, eps=_SAM_NORM_EPSILON)
        self.encoder = create_timm_model(
            settings.encoder, pretrained, settings.encoder_weights, img_size=settings.crop_px, norm_layer=norm_layer
        )
        if self.encoder.num_features != _SAM_CHANNELS:
            raise SettingsError(f"encoder={settings.encoder} lacks SAM's neck. Try samvit_base_patch16.sa1b.")
        upsample = partial(nn.ConvTranspose2d, kernel_size=2, stride=2)
        self.masks = nn.Sequential(
            *(upsample(_SAM_CHANNELS, 128), LayerNorm2d(128, eps=_SAM_NORM_EPSILON), nn.GELU()),
            *(upsample(128, 64), nn.GELU(), upsample(64, 32), nn.GELU(), upsample(32, 2)),
        )
        self.scorer = _create_scorer(settings, _SAM_CHANNELS, SAM_STRIDE)
        # The shared normalization rounds ImageNet's statistics to a tenth of a level. These convert it to SAM's.
        mean, deviation = (torch.tensor(levels, device="cpu") for levels in (_SAM_MEAN_LEVELS, _SAM_DEVIATION_LEVELS))
        scale, shift = 1 / (INPUT_SCALE * deviation), -(INPUT_SHIFT / INPUT_SCALE + mean) / deviation
        self.register_buffer("input_scale", scale[:, None, None], persistent=False)
        self.register_buffer("input_shift", shift[:, None, None], persistent=False)

    def compute_masks(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # timm would copy its position indices from the host at every call. Dynamo cannot enter a device context.
        with nullcontext() if torch.compiler.is_compiling() else torch.device(images.device):
            features = self.encoder.forward_features(images * self.input_scale + self.input_shift)
        keypoints, road = self.masks(features).split(1, dim=1)
        return features, keypoints, road


def build_network(settings: SamRoadSettings, pretrained: bool) -> SamRoadNetwork:
    """Create the network of ``settings.encoder``."""
    return (_SamNetwork if settings.has_sam_encoder else _LinkNetwork)(settings, pretrained)


def _create_scorer(settings: SamRoadSettings, channels: int, stride: int) -> EdgeScorer:
    return EdgeScorer(
        channels, stride, settings.scorer_width, settings.scorer_depth, settings.scorer_dropout, settings.polar_offsets
    )
