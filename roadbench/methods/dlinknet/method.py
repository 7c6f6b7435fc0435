"""D-LinkNet as a roadbench method."""

from functools import partial

import numpy as np
from torch import Tensor, nn

from roadbench._utils.typing import Maps
from roadbench.graph import RoadGraph
from roadbench.graph.finishing import graph_from_probabilities
from roadbench.learning import DLinkNet, Labeller, Labels, Tensors, View, mask_head, mask_loss, road_mask
from roadbench.learning.settings import LinkNetSettings
from roadbench.learning.supervised import LinkNetMethod


class _Network(nn.Module):
    def __init__(self, settings: LinkNetSettings, pretrained: bool) -> None:
        super().__init__()
        self.body = DLinkNet(settings, pretrained)
        self.mask = mask_head(self.body.channels[4], settings.decoder_width > 0)

    def forward(self, images: Tensor) -> Tensors:
        return {"mask": self.mask(self.body(images)[4])}


def _make_labels(width_px: float, graph_px: RoadGraph, shape: tuple[int, int]) -> Labels:
    return {"mask": road_mask(graph_px, shape, width_px)}


class DLinkNetMethod(LinkNetMethod[LinkNetSettings]):
    """Its one map is each pixel's probability of road."""

    settings_type = LinkNetSettings
    consistency_output = "mask"
    map_type = np.float16  # A map with a cell for every pixel is most of the memory on a large image.

    @property
    def stride(self) -> int:
        return 1

    def build(self, pretrained: bool) -> nn.Module:
        return _Network(self.settings, pretrained)

    def labeller(self) -> Labeller:
        return partial(_make_labels, self.settings.road_width_px)

    def losses(self, outputs: Tensors, batch: Tensors) -> Tensors:
        return {"mask": mask_loss(outputs["mask"][:, 0], batch["mask"])}

    def maps(self, outputs: Tensors, view: View) -> Tensor:
        return outputs["mask"].sigmoid()

    def road_probability(self, maps: Maps) -> Maps:
        probability: Maps = maps[0]
        return probability

    def decode(self, maps: Maps, shape: tuple[int, int], threshold: float) -> RoadGraph:
        return graph_from_probabilities(maps[0], threshold)
