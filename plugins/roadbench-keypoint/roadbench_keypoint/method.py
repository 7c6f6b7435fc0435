"""Patch keypoints with learned links: our interpretation of PaRK-Detect."""

from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from roadbench import RoadGraph
from roadbench.graph.finishing import Evidence, Finish, finish
from roadbench.learning import (
    DLinkNet,
    Labeller,
    SupervisedMethod,
    SupervisedSettings,
    Tensors,
    View,
    conv_block,
    mask_head,
    mask_loss,
    mean_where,
    turned,
)
from roadbench_keypoint.labels import NEIGHBOUR_OFFSETS, make_labels

_OUTPUT_CHANNELS = (1, 2, len(NEIGHBOUR_OFFSETS))  # The road logit, the keypoint's (x, y) and the link logits.
_HEAD_STRIDE_PX, _MASK_STRIDE_PX = 8, 4
_POINT_LOSS_WEIGHT = 2
_LINK_LOSS_WEIGHT = 2
_POINT_LOSS_BETA_PATCHES = 0.1
_CANDIDATE_THRESHOLD_RATIO = 0.5  # `finish` keeps patches below the threshold only if they connect confident ones.
_MIN_LINK_PROBABILITY_SUM = 0.8  # Over both directions of a link.
_SLANT_OFFSET_PX = 1.5


class KeypointSettings(SupervisedSettings):
    """The shared training settings and the patch size."""

    patch_px: Literal[8, 16] = 8
    """The side length of a patch."""


class Network(nn.Module):
    """Predicts each patch's road logit, keypoint and link logits, and in training an auxiliary pixel mask."""

    def __init__(self, settings: KeypointSettings, pretrained: bool) -> None:
        super().__init__()
        self.body = DLinkNet(settings, pretrained)
        channel_count, downscale = self.body.channels[_HEAD_STRIDE_PX], settings.patch_px // _HEAD_STRIDE_PX
        self.head = nn.Sequential(
            nn.PixelUnshuffle(downscale),
            conv_block(channel_count * downscale**2, 2 * channel_count),
            nn.Conv2d(2 * channel_count, sum(_OUTPUT_CHANNELS), 1),
        )
        self.mask = mask_head(self.body.channels[_MASK_STRIDE_PX], settings.decoder_width > 0)

    def forward(self, images: Tensor) -> Tensors:
        """Return the ``patches`` output, and in training mode the ``mask`` logits."""
        features = self.body(images, _MASK_STRIDE_PX if self.training else _HEAD_STRIDE_PX)
        outputs = {"patches": self.head(features[_HEAD_STRIDE_PX])}
        if self.training:
            outputs["mask"] = self.mask(features[_MASK_STRIDE_PX])
        return outputs


class Keypoint(SupervisedMethod[KeypointSettings]):
    """The keypoint method. Its map channels are the road probability, the keypoint's (x, y) and link probabilities."""

    settings_type = KeypointSettings

    @property
    def stride(self) -> int:
        return self.settings.patch_px

    def build(self, pretrained: bool) -> nn.Module:
        return Network(self.settings, pretrained)

    def labeller(self) -> Labeller:
        return partial(make_labels, self.stride, self.settings.road_width_px)

    def losses(self, outputs: Tensors, batch: Tensors) -> Tensors:
        patches, is_road = outputs["patches"].permute(0, 2, 3, 1), batch["road"] > 0
        road, point, links = patches.split(_OUTPUT_CHANNELS, dim=-1)
        point_loss = F.smooth_l1_loss(point, batch["point"], beta=_POINT_LOSS_BETA_PATCHES, reduction="none")
        link_loss = F.binary_cross_entropy_with_logits(links, batch["links"], reduction="none")
        return {
            "road": mask_loss(road[..., 0], batch["road"]),
            "point": _POINT_LOSS_WEIGHT * mean_where(point_loss, is_road),
            "links": _LINK_LOSS_WEIGHT * mean_where(link_loss, is_road),
            "mask": mask_loss(outputs["mask"][:, 0], batch["mask"]),
        }

    def maps(self, outputs: Tensors, view: View) -> Tensor:
        # Keypoints and links are directional, so they are transformed from the view's axes to the image's.
        road, point, links = outputs["patches"].split(_OUTPUT_CHANNELS, dim=1)
        axes = point.new_tensor([turned(axis, view) for axis in ((1, 0), (0, 1))])
        order = [NEIGHBOUR_OFFSETS.index(turned(offset, view)) for offset in NEIGHBOUR_OFFSETS]
        return torch.cat((road.sigmoid(), torch.einsum("ij,bjyx->biyx", axes, point), links[:, order].sigmoid()), dim=1)

    def decode(self, maps: NDArray[Any], shape: tuple[int, int], threshold: float) -> RoadGraph:
        (road,), point, links = np.split(maps, np.cumsum(_OUTPUT_CHANNELS)[:-1])
        rows, columns = np.nonzero(road >= _CANDIDATE_THRESHOLD_RATIO * threshold)
        node_indices = np.full(np.add(road.shape, 2), -1)  # Padded by one patch; -1 marks a patch without a node.
        node_indices[rows + 1, columns + 1] = np.arange(len(rows))
        node_links, edges = links[:, rows, columns], []
        for direction, (dx, dy) in enumerate(NEIGHBOUR_OFFSETS[:4]):
            neighbours = node_indices[rows + 1 + dy, columns + 1 + dx]
            probability_sums = node_links[direction] + node_links[direction + 4, neighbours]
            linked = np.flatnonzero((neighbours >= 0) & (probability_sums > _MIN_LINK_PROBABILITY_SUM))
            edges.append(np.column_stack((linked, neighbours[linked])))
        nodes_px = (np.column_stack((columns, rows)) + 0.5 + point[:, rows, columns].T) * self.stride
        is_overpass = np.zeros(road.shape, bool)
        evidence = Evidence(np.ascontiguousarray(road, np.float32), is_overpass, float(self.stride), float(threshold))
        return finish(RoadGraph(nodes_px, np.concatenate(edges)), evidence, shape, Finish(slant=_SLANT_OFFSET_PX))
