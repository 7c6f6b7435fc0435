"""D-LinkNet (Zhou, Zhang and Wu, 2018) on a timm encoder, its heads, and input normalization."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from roadbench.learning.encoders import build_encoder
from roadbench.learning.settings import SupervisedSettings

ROAD_PRIOR_LOGIT = -2.5
"""The initial bias of a road logit, so that the first steps need not learn that roads are rare."""

# ImageNet's channel statistics in 8-bit levels, as a scale and a shift.
INPUT_SCALE = 1 / torch.tensor((58.4, 57.1, 57.4))
INPUT_SHIFT = -torch.tensor((123.7, 116.3, 103.5)) * INPUT_SCALE

_MASK_HEAD_CHANNELS = 32


def conv_block(inputs: int, outputs: int, size: int = 3, dilation: int = 1) -> nn.Sequential:
    """Create a convolution, batch normalization and a ReLU, which keep the spatial size.

    Parameters
    ----------
    inputs, outputs
        The channel counts.
    size, dilation
        The kernel's side and dilation.

    Returns
    -------
    torch.nn.Sequential
        The three layers.
    """
    conv = nn.Conv2d(inputs, outputs, size, padding=dilation * (size // 2), dilation=dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def create_decoder_block(in_channels: int, out_channels: int) -> nn.Sequential:
    """Create LinkNet's decoder block, which doubles the resolution through a bottleneck."""
    bottleneck = max(in_channels // 4, 8)
    return nn.Sequential(
        conv_block(in_channels, bottleneck, 1),
        nn.ConvTranspose2d(bottleneck, bottleneck, 3, stride=2, padding=1, output_padding=1, bias=False),
        nn.BatchNorm2d(bottleneck),
        nn.ReLU(inplace=True),
        conv_block(bottleneck, out_channels, 1),
    )


class DLinkNet(nn.Module):
    """An encoder, a cascade of dilated convolutions, and a decoder with additive skip connections.

    Parameters
    ----------
    settings
        Selects the encoder, and with ``decoder_width`` a slim decoder.
    pretrained
        Whether to load the encoder's pretrained weights.
    finest
        The stride at which the decoder stops.

    Attributes
    ----------
    channels
        The decoder's channel count at each stride.
    """

    def __init__(self, settings: SupervisedSettings, pretrained: bool, finest: int = 4) -> None:
        super().__init__()
        self.encoder = build_encoder(settings, pretrained)
        strides = [stride for stride in self.encoder.feature_info.reduction()[::-1] if stride >= finest]
        skip_widths: list[int] = self.encoder.feature_info.channels()[::-1][: len(strides)]
        is_slim = settings.decoder_width > 0
        widths = [settings.decoder_width // (2 if stride == 4 else 1) for stride in strides] if is_slim else skip_widths
        self.channels = dict(zip(strides, widths, strict=True))
        self.lateral = nn.ModuleList(
            conv_block(skip_width, width, 1) if is_slim else nn.Identity()
            for skip_width, width in zip(skip_widths, widths, strict=True)
        )
        dilations = (1, 2, 4) if is_slim else (1, 2, 4, 8)
        self.centre = nn.ModuleList(conv_block(widths[0], widths[0], 3, dilation) for dilation in dilations)
        self.upward, self.blend = nn.ModuleList(), nn.ModuleList()
        for coarse_width, fine_width in pairwise(widths):
            if is_slim:
                projection = nn.Identity() if coarse_width == fine_width else conv_block(coarse_width, fine_width, 1)
                self.upward.append(nn.Sequential(projection, nn.Upsample(scale_factor=2)))
            else:
                self.upward.append(create_decoder_block(coarse_width, fine_width))
            self.blend.append(conv_block(fine_width, fine_width) if is_slim else nn.Identity())

    def forward(self, images: Tensor, finest: int = 4) -> dict[int, Tensor]:
        """Return the decoder's features by stride, down to stride `finest`."""
        skips = self.encoder(images)[::-1]
        features = dilated = self.lateral[0](skips[0])
        for block in self.centre:
            dilated = block(dilated)
            features = features + dilated
        features_by_stride = {}
        for level, stride in enumerate(self.channels):
            if stride < finest:
                break
            if level:
                features = self.blend[level - 1](self.upward[level - 1](features) + self.lateral[level](skips[level]))
            features_by_stride[stride] = features
        return features_by_stride


def mask_head(channels: int, slim: bool) -> nn.Sequential:
    """Create the head that maps stride-4 features to a road logit for each pixel.

    Parameters
    ----------
    channels
        The features' channel count.
    slim
        Whether to use one pixel shuffle in place of D-LinkNet's transposed convolutions.

    Returns
    -------
    torch.nn.Sequential
        A module whose output is (batch, 1, height, width).
    """
    output_conv = nn.Conv2d(channels, 4 * 4, 1) if slim else nn.Conv2d(_MASK_HEAD_CHANNELS, 1, 1)
    assert output_conv.bias is not None
    nn.init.constant_(output_conv.bias, ROAD_PRIOR_LOGIT)
    if slim:
        return nn.Sequential(output_conv, nn.PixelShuffle(4))
    upsample = nn.ConvTranspose2d(channels, _MASK_HEAD_CHANNELS, 4, stride=2, padding=1)
    return nn.Sequential(
        create_decoder_block(channels, channels),
        upsample,
        nn.ReLU(inplace=True),
        conv_block(_MASK_HEAD_CHANNELS, _MASK_HEAD_CHANNELS),
        output_conv,
    )


def scale_channels(pixels: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Return ``pixels * scale + shift`` in float32, for (batch, height, width, channels) `pixels`."""
    # Broadcasting over whole rows vectorizes; broadcasting over a few channels does not.
    scale, shift = (
        operand.to(pixels.device).reshape(-1, 1, pixels.shape[3]).repeat(1, 1, pixels.shape[2])
        for operand in (scale, shift)
    )
    return pixels.flatten(2).to(torch.float32, copy=True).mul_(scale).add_(shift).view(pixels.shape)


class InputNormalizer(nn.Module):
    """Maps (batch, height, width, 3) values in 0..255 to normalized, channels-last network input."""

    scale: Tensor
    shift: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", INPUT_SCALE, persistent=False)
        self.register_buffer("shift", INPUT_SHIFT, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return a (batch, 3, height, width) tensor."""
        return scale_channels(pixels, self.scale, self.shift).permute(0, 3, 1, 2)
