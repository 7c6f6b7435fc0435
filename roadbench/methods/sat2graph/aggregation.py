"""Deep layer aggregation (DLA): the paper's network, and a slim decoder of the same shape on a timm encoder.

Both merge feature maps in rounds. A round joins each stride with the next coarser one of the round before, so it has
one map fewer, and the last leaves only the finest.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from roadbench.learning import SupervisedSettings, conv_block
from roadbench.learning.encoders import build_encoder

_BASE_WIDTH = 12
_STAGE_BLOCK_COUNTS = (1, 2, 4, 8)
# For each round: the widths from stride 2 upwards as multiples of the base, and the blocks after the coarsest merge.
_ROUNDS = (((4, 8, 16, 32), 4), ((4, 8, 16), 2), ((4, 8), 1), ((8,), 0))
_CONTEXT_DILATIONS = (1, 2, 4)


class _Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        """Add the layers' output to their input."""
        residual: Tensor = super().forward(features)  # type: ignore[no-untyped-call]
        return features + residual


class _Round(nn.ModuleList):
    def forward(self, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        """Apply each merge to a map of `feature_maps`, which are ordered from fine to coarse, and to the next."""
        return [merge(fine, coarse) for merge, (fine, coarse) in zip(self, pairwise(feature_maps), strict=True)]


def _activate(width: int) -> Iterable[nn.Module]:
    return nn.BatchNorm2d(width), nn.ReLU(inplace=True)


def _create_downsampling(in_width: int, out_width: int, size: int = 3) -> nn.Sequential:
    conv = nn.Conv2d(in_width, out_width, size, stride=2, padding=size // 2, bias=False)
    return nn.Sequential(conv, *_activate(out_width))


def _create_residual_blocks(width: int, block_count: int) -> nn.Sequential:
    """Create pre-activation residual blocks, and the normalization and ReLU that follow the last."""
    blocks = [
        _Residual(*_activate(width), conv_block(width, width), nn.Conv2d(width, width, 3, padding=1, bias=False))
        for _ in range(block_count)
    ]
    return nn.Sequential(*blocks, *(_activate(width) if blocks else ()))


class _PaperMerge(nn.Module):
    """Upsamples the coarse map by a transposed convolution, concatenates it, and applies two convolutions."""

    def __init__(self, fine_width: int, coarse_width: int, width: int, block_count: int = 0, norm: bool = True) -> None:
        super().__init__()

        def activate(conv: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
            return nn.Sequential(conv, *(_activate(conv.out_channels) if norm else (nn.ReLU(inplace=True),)))

        joint_width = fine_width + coarse_width
        self.upsample = activate(nn.ConvTranspose2d(coarse_width, coarse_width, 3, 2, 1, 1, bias=not norm))
        self.blend = nn.Sequential(
            activate(nn.Conv2d(joint_width, joint_width, 3, padding=1, bias=not norm)),
            activate(nn.Conv2d(joint_width, width, 3, padding=1, bias=not norm)),
            _create_residual_blocks(width, block_count),
        )

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        """Return a map at the resolution of `fine`."""
        merged: Tensor = self.blend(torch.cat((fine, self.upsample(coarse)), dim=1))
        return merged


class PaperAggregation(nn.Module):
    """The paper's network, with `output_count` linear outputs for each pixel."""

    def __init__(self, output_count: int) -> None:
        super().__init__()
        base = _BASE_WIDTH
        widths = [base * 2**level for level in range(1, len(_STAGE_BLOCK_COUNTS) + 2)]
        self.stem = nn.Sequential(nn.Conv2d(3, base, 5, padding=2), nn.ReLU(inplace=True))
        self.stages = nn.ModuleList([_create_downsampling(base, widths[0], 5)])
        for (in_width, width), block_count in zip(pairwise(widths), _STAGE_BLOCK_COUNTS, strict=True):
            downsampling = conv_block(in_width, in_width), _create_downsampling(in_width, width)
            self.stages.append(nn.Sequential(*downsampling, _create_residual_blocks(width, block_count)))
        self.rounds = nn.Sequential()
        for multiples, block_count in _ROUNDS:
            in_widths, widths = widths, [base * multiple for multiple in multiples]
            block_counts = [0] * (len(widths) - 1) + [block_count]
            self.rounds.append(_Round(map(_PaperMerge, in_widths, in_widths[1:], widths, block_counts)))
        self.neck = conv_block(widths[0], 4 * base)
        self.last_merge = _PaperMerge(base, 4 * base, 4 * base, norm=False)
        self.classifier = nn.Conv2d(4 * base, output_count, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        """Return (batch, output_count, height, width) values."""
        feature_maps = [self.stem(images)]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        (merged,) = self.rounds(feature_maps[1:])
        outputs: Tensor = self.classifier(self.last_merge(feature_maps[0], self.neck(merged)))
        return outputs


class _SlimMerge(nn.Module):
    """Adds the projected, upsampled coarse map to the fine one, and applies one convolution."""

    def __init__(self, fine_width: int, coarse_width: int) -> None:
        super().__init__()
        self.projection = nn.Identity() if fine_width == coarse_width else conv_block(coarse_width, fine_width, 1)
        self.blend = conv_block(fine_width, fine_width)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        """Return a map with the shape of `fine`."""
        merged: Tensor = self.blend(fine + F.interpolate(self.projection(coarse), scale_factor=2))
        return merged


class SlimAggregation(nn.Module):
    """A timm encoder, dilated residual convolutions on its last map, and rounds of merges down to stride 4.

    Attributes
    ----------
    width
        The channel count of the output: half of ``decoder_width``, or if that is 0 the encoder's at stride 4.
    """

    def __init__(self, settings: SupervisedSettings, pretrained: bool) -> None:
        super().__init__()
        self.encoder = build_encoder(settings, pretrained)
        widths = encoder_widths = self.encoder.feature_info.channels()
        if settings.decoder_width:
            widths = [settings.decoder_width // 2] + [settings.decoder_width] * (len(widths) - 1)
        self.width: int = widths[0]
        self.lateral = nn.ModuleList(conv_block(*pair, 1) for pair in zip(encoder_widths, widths, strict=True))
        self.context = nn.Sequential(
            *(_Residual(conv_block(widths[-1], widths[-1], 3, dilation)) for dilation in _CONTEXT_DILATIONS)
        )
        merge_counts = range(len(widths) - 1, 0, -1)
        self.rounds = nn.Sequential(*(_Round(map(_SlimMerge, widths[:count], widths[1:])) for count in merge_counts))

    def forward(self, images: Tensor) -> Tensor:
        """Return (batch, width, height / 4, width / 4) features."""
        *finer, coarsest = [lateral(skip) for lateral, skip in zip(self.lateral, self.encoder(images), strict=True)]
        merged: Tensor = self.rounds([*finer, self.context(coarsest)])[0]
        return merged
