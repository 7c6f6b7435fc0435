"""DDRNet (Hong et al., 2021) with BlurPool, which predicts the road and junction probabilities of an observation."""

import numpy as np
import torch
from timm.layers import BlurPool2d
from torch import Tensor, nn
from torch.nn import functional as F

from roadbench.graph import RoadGraph
from roadbench.graph.geometry import compact_graph
from roadbench.graph.rasterize import compute_distance_map
from roadbench.graph.topology import build_adjacency
from roadbench.learning.data import Labels, road_mask
from roadbench.learning.encoders import build_encoder_stages
from roadbench.learning.losses import mask_loss
from roadbench.learning.networks import ROAD_PRIOR_LOGIT, conv_block
from roadbench.methods.rl_tracer.settings import TracerSettings

_JUNCTION_RADIUS_PX = 6.0
_JUNCTION_PRIOR_LOGIT = -5.0
_SKELETON_ITERATIONS = 2
_CROSS_ENTROPY_WEIGHT = 4
_DEFAULT_WIDTH = 128
_FINE_STRIDE_PX = 8
_PYRAMID_POOL_SIZES = (3, 5, 9)


class _BilateralFusion(nn.Module):
    """A residual block of the fine branch, followed by a feature exchange with the coarse branch."""

    def __init__(self, fine_width: int, coarse_width: int, downsample_count: int) -> None:
        super().__init__()
        self.block = nn.Sequential(conv_block(fine_width, fine_width), conv_block(fine_width, fine_width)[:2])
        self.up = nn.Sequential(
            conv_block(coarse_width, fine_width, 1)[:2], nn.Upsample(scale_factor=2**downsample_count)
        )
        self.down = nn.Sequential(
            *(BlurPool2d(fine_width) for _ in range(downsample_count)), conv_block(fine_width, coarse_width)[:2]
        )
        # A zero batch-norm scale leaves the pretrained coarse features unchanged at initialization.
        nn.init.zeros_(self.down[-1][1].weight)  # type: ignore[index]

    def forward(self, fine: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor]:
        """Return the updated (fine, coarse) features."""
        fine = (fine + self.block(fine)).relu()
        return (fine + self.up(coarse)).relu(), coarse + self.down(fine)


class _PyramidPooling(nn.Module):
    """Deep aggregation pyramid pooling. Global pooling is omitted, as it makes outputs depend on the window size."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        pools: list[nn.Module] = [nn.Identity()]
        pools += [nn.AvgPool2d(size, 1, size // 2, count_include_pad=False) for size in _PYRAMID_POOL_SIZES]
        self.levels = nn.ModuleList(nn.Sequential(conv_block(in_channels, width, 1), pool) for pool in pools)
        self.blends = nn.ModuleList(conv_block(width, width) for _ in pools[1:])
        self.compress = conv_block(len(pools) * width, width, 1)
        self.shortcut = conv_block(in_channels, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        """Aggregate the pooling levels in order of increasing kernel size."""
        levels = [self.levels[0](features)]
        for level, blend in zip(self.levels[1:], self.blends, strict=True):
            levels.append(blend(level(features) + levels[-1]))
        context: Tensor = self.compress(torch.cat(levels, dim=1)) + self.shortcut(features)
        return context


class DDRNet(nn.Module):
    """A timm encoder as the trunk and the coarse branch, beside a fine branch at stride 8.

    The output ``masks`` is (batch, 2, height, width): a road logit and a junction logit per pixel.
    """

    def __init__(self, settings: TracerSettings, pretrained: bool) -> None:
        super().__init__()
        self.encoder, channels = build_encoder_stages(settings, pretrained)
        width = settings.decoder_width or _DEFAULT_WIDTH
        self.branch = conv_block(channels[0], width, 1)
        self.fusions = nn.ModuleList(
            _BilateralFusion(width, coarse_width, i) for i, coarse_width in enumerate(channels[1:], 1)
        )
        self.pyramid = nn.Sequential(
            _PyramidPooling(channels[-1], width), nn.Upsample(scale_factor=2 ** len(self.fusions))
        )
        cell_area = _FINE_STRIDE_PX**2
        classifier = nn.Conv2d(width, 2 * cell_area, 1)
        classifier.bias = nn.Parameter(
            torch.tensor([ROAD_PRIOR_LOGIT, _JUNCTION_PRIOR_LOGIT]).repeat_interleave(cell_area)
        )
        # A road is narrower than the stride, so the logits are upsampled by pixel shuffle, not interpolation.
        self.head = nn.Sequential(conv_block(width, width), classifier, nn.PixelShuffle(_FINE_STRIDE_PX))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Return the ``masks`` logits of normalized `images`."""
        coarse = self.encoder[0](images)
        fine = self.branch(coarse)
        for stage, fusion in zip(self.encoder[1:], self.fusions, strict=True):
            fine, coarse = fusion(fine, stage(coarse))
        return {"masks": self.head(fine + self.pyramid(coarse))}


def make_labels(road_width_px: float, graph_px: RoadGraph, shape: tuple[int, int]) -> Labels:
    """Rasterize `graph_px` to the (2, height, width) ``masks`` of roads and of junctions."""
    graph = compact_graph(graph_px.nodes, graph_px.edges)
    junctions = graph.nodes[build_adjacency(len(graph.nodes), graph.edges).degree > 2]
    distance_px = compute_distance_map(np.stack((junctions, junctions), axis=1), shape, _JUNCTION_RADIUS_PX)
    return {"masks": np.stack((road_mask(graph, shape, road_width_px), distance_px < _JUNCTION_RADIUS_PX))}


def compute_losses(logits: Tensor, targets: Tensor, cldice_weight: float) -> dict[str, Tensor]:
    """Return the weighted loss terms by name."""
    terms = {
        "road": mask_loss(logits[:, 0], targets[:, 0], with_dice=False) * _CROSS_ENTROPY_WEIGHT,
        "junctions": F.binary_cross_entropy_with_logits(logits[:, 1], targets[:, 1]) * _CROSS_ENTROPY_WEIGHT,
    }
    if cldice_weight:
        # At half resolution, skeletonization needs half the iterations, each at a quarter of the cost.
        terms["cldice"] = cldice_weight * compute_cldice_loss(
            F.avg_pool2d(logits[:, :1].sigmoid(), 2), F.avg_pool2d(targets[:, :1], 2)
        )
    return terms


def compute_cldice_loss(probability: Tensor, target: Tensor) -> Tensor:
    """Return 1 minus the harmonic mean of the fraction of each mask's skeleton inside the other mask.

    This is the clDice loss of Shit et al. (2021).
    """
    predicted_skeleton, target_skeleton = _compute_soft_skeleton(probability), _compute_soft_skeleton(target)
    precision = ((predicted_skeleton * target).sum() + 1) / (predicted_skeleton.sum() + 1)
    recall = ((target_skeleton * probability).sum() + 1) / (target_skeleton.sum() + 1)
    return 1 - 2 * precision * recall / (precision + recall)


def _compute_soft_skeleton(mask: Tensor) -> Tensor:
    """Return the union, over successive erosions of `mask`, of the pixels that a morphological opening removes."""
    mask = mask.transpose(0, 1).contiguous(memory_format=torch.channels_last)  # Pooling vectorises over channels.
    skeleton = torch.zeros_like(mask)
    for _ in range(_SKELETON_ITERATIONS):
        eroded = -F.max_pool2d(-mask, 3, 1, 1)
        ridge = (mask - F.max_pool2d(eroded, 3, 1, 1)).relu()
        skeleton, mask = skeleton + (1 - skeleton) * ridge, eroded
    return skeleton.transpose(0, 1)
