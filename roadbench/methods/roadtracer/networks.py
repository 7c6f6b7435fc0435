"""The two step classifiers, and the segmenter whose map the small one reads.

A classifier maps (batch, side, side, channels) 8-bit windows to ``action``, the logits of (walk, stop), and ``angles``,
a logit per bucket.
"""

import math

import torch
from timm.layers import create_conv2d
from torch import Tensor, nn
from torch.nn import functional as F

from roadbench.learning import DLinkNet, Tensors, mask_head
from roadbench.learning.networks import INPUT_SCALE, INPUT_SHIFT
from roadbench.methods.roadtracer.search import BUCKET_COUNT
from roadbench.methods.roadtracer.settings import RoadTracerSettings

ROAD_MAP_STRIDE = 4

_ANGLE_PRIOR_LOGIT = -2.0  # About the mean of an angle label.
_ACTION_PRIOR_LOGITS = (-0.75, 0.75)  # An untrained classifier stops, instead of walking until the step limit.
_SMALL_HIDDEN_WIDTHS = 10  # In multiples of `classifier_width`, like the widths below.
_SMALL_LAYERS = ((1, 4, 2), (2, 3, 2), (2, 3, 1), (4, 3, 2))  # (width, kernel size, stride)
_PAPER_WIDTHS = (1,) * 2 + (2,) * 4 + (4,) * 11
_PAPER_STRIDED_LAYERS = (1, 3, 7, 9, 11, 14, 17)
_PAPER_ROAD_MAP_LAYER = 6
_PAPER_CHANNEL_COUNT = 5  # Red, green, blue, the graph so far, and zeros.
# (road, background). Both are positive to pass the ReLU, and an untrained network yields no start points.
_ROAD_MAP_BIAS = (0.5, 4.0)


class Segmenter(nn.Module):
    """D-LinkNet, whose output ``mask`` is a road logit per pixel."""

    def __init__(self, settings: RoadTracerSettings, pretrained: bool) -> None:
        super().__init__()
        self.body = DLinkNet(settings, pretrained)
        self.mask = mask_head(self.body.channels[4], settings.decoder_width > 0)

    def forward(self, images: Tensor) -> Tensors:
        return {"mask": self.mask(self.body(images)[4])}


class SmallClassifier(nn.Module):
    """Four convolutions and an MLP on windows of the road probability and the graph so far."""

    def __init__(self, settings: RoadTracerSettings) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channel_count, side = 3, settings.view_px // settings.view_stride
        for width, kernel_size, stride in _SMALL_LAYERS:
            conv = nn.Conv2d(channel_count, width * settings.classifier_width, kernel_size, stride, padding=1)
            layers += [_initialize_for_relu(conv), nn.ReLU(inplace=True)]
            channel_count, side = conv.out_channels, side // stride
        hidden_count = _SMALL_HIDDEN_WIDTHS * settings.classifier_width
        layers += [nn.Flatten(), nn.Linear(channel_count * side**2, hidden_count), nn.LayerNorm(hidden_count)]
        self.body = nn.Sequential(*layers, nn.ReLU(), nn.Linear(hidden_count, hidden_count), nn.ReLU())
        self.action, self.angles = nn.Linear(hidden_count, 2), nn.Linear(hidden_count, BUCKET_COUNT)
        self.action.bias = nn.Parameter(torch.tensor(_ACTION_PRIOR_LOGITS))
        nn.init.constant_(self.angles.bias, _ANGLE_PRIOR_LOGIT)

    def forward(self, windows: Tensor) -> Tensors:
        road, graph = windows.float().unbind(dim=3)
        # The logarithm resolves the low probabilities that continue a road across an occlusion.
        inputs = torch.stack((road / 255, road.log1p() / math.log(256), graph / 255), dim=3)
        features = self.body(inputs.permute(0, 3, 1, 2))
        return {"action": self.action(features), "angles": self.angles(features)}


class PaperClassifier(nn.Module):
    """The publication's 17 convolutions on windows of the image and the graph so far. It also outputs ``road``."""

    def __init__(self, settings: RoadTracerSettings) -> None:
        super().__init__()
        widths = [_PAPER_CHANNEL_COUNT, *(width * settings.classifier_width for width in _PAPER_WIDTHS)]
        layers = []
        for number in range(1, len(widths)):
            stride = 2 if number in _PAPER_STRIDED_LAYERS else 1
            conv = _initialize_for_relu(_create_same_conv(widths[number - 1], widths[number], stride))
            layers.append(nn.Sequential(conv, nn.ReLU(inplace=True)))
        self.stem = nn.Sequential(*layers[:_PAPER_ROAD_MAP_LAYER])
        self.trunk = nn.Sequential(*layers[_PAPER_ROAD_MAP_LAYER:])
        self.action, self.angles = _create_same_conv(widths[-1], 2, 2), _create_same_conv(widths[-1], BUCKET_COUNT, 2)
        self.road = _create_same_conv(widths[_PAPER_ROAD_MAP_LAYER], 2, 1)
        self.road.bias = nn.Parameter(torch.tensor(_ROAD_MAP_BIAS))

    def encode(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the stem's features and the road logits for `inputs` in 0..1, whose missing channels are zeros."""
        features = self.stem(F.pad(inputs, (0, 0, 0, 0, 0, _PAPER_CHANNEL_COUNT - inputs.shape[1])))
        logits = self.road(features).relu()
        return features, logits[:, :1] - logits[:, 1:]  # A two-way softmax is the sigmoid of the difference.

    def forward(self, windows: Tensor) -> Tensors:
        features, road = self.encode(windows.permute(0, 3, 1, 2) / 255)
        features = self.trunk(features)
        return {"action": self.action(features).flatten(1), "angles": self.angles(features).flatten(1), "road": road}


class PaperNetwork(nn.Module):
    """Applies the road head of a `PaperClassifier` to whole images with an empty graph, in place of a `Segmenter`."""

    scale: Tensor
    shift: Tensor

    def __init__(self, settings: RoadTracerSettings) -> None:
        super().__init__()
        self.classifier = PaperClassifier(settings)
        self.register_buffer("scale", INPUT_SCALE.view(3, 1, 1).clone(), persistent=False)
        self.register_buffer("shift", INPUT_SHIFT.view(3, 1, 1).clone(), persistent=False)

    def forward(self, images: Tensor) -> Tensors:
        _, road = self.classifier.encode((images - self.shift) / (255 * self.scale))  # Undo the normalization.
        return {"mask": F.interpolate(road, scale_factor=ROAD_MAP_STRIDE, mode="bilinear")}


def _create_same_conv(in_channels: int, out_channels: int, stride: int) -> nn.Conv2d:
    """Create a 3 x 3 convolution with TensorFlow's SAME padding."""
    conv: nn.Conv2d = create_conv2d(in_channels, out_channels, 3, stride=stride, padding="same", bias=True)
    return conv


def _initialize_for_relu(conv: nn.Conv2d) -> nn.Conv2d:
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return conv
