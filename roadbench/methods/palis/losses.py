"""PaLiS's labels and the losses on them (Equations 2 to 6)."""

import numpy as np
import torch
from torch.nn import functional as F

from roadbench.graph import RoadGraph
from roadbench.learning import Labels, Tensors, dice_loss, mask_loss, mean_where, road_mask
from roadbench.methods.palis.network import decode_endpoints
from roadbench.methods.palis.patches import BACKGROUND, ROAD, compute_nearest_axes, encode
from roadbench.methods.palis.rasterizer import RasterizerConfig, segment_dice
from roadbench.methods.palis.settings import PalisSettings

_CROSS_ENTROPY_WEIGHT = 2  # Relative to Dice.
_AXIS_WEIGHT = 2
_AXIS_HUBER_DELTA = 0.1  # In patches for the center, and unitless for the direction.


def make_labels(settings: PalisSettings, graph_px: RoadGraph, shape: tuple[int, int]) -> Labels:
    """Create the targets that `settings` train on, for a crop of (height, width) `shape`."""
    patches = encode(graph_px, shape, settings.patch_px)
    labels: Labels = {
        "classes": patches.classes.argmax(axis=-1),
        "mask": road_mask(graph_px, shape, settings.road_width_px),
    }
    if settings.supervision == "mask+axis":
        labels["axes"] = compute_nearest_axes(graph_px, shape, settings.patch_px)
    elif settings.supervision != "mask":
        endpoints = patches.segments / settings.patch_px
        if settings.supervision == "sorted":
            x0, y0, x1, y1 = np.moveaxis(endpoints, -1, 0)
            is_reversed = (x0 > x1) | ((x0 == x1) & (y0 > y1))
            endpoints = np.where(is_reversed[..., None], endpoints[..., [2, 3, 0, 1]], endpoints)
        labels["ends"] = endpoints
    if settings.connectivity == "learned":
        assert patches.links is not None
        labels["links"] = patches.links
    return labels


def compute_losses(settings: PalisSettings, outputs: Tensors, batch: Tensors, backend: str) -> Tensors:
    """Return the named loss terms, with the rasterizer `backend`."""
    classes, segments = batch["classes"], outputs["segments"].permute(0, 2, 3, 1)
    terms = {"classes": F.cross_entropy(outputs["classes"], classes)}
    if settings.road_dice:
        road_probability = 1 - outputs["classes"].softmax(dim=1)[:, BACKGROUND]
        is_road = (classes != BACKGROUND).float()
        terms["classes"] = _CROSS_ENTROPY_WEIGHT * terms["classes"] + dice_loss(road_probability, is_road)
    if settings.auxiliary:
        terms["mask"] = mask_loss(outputs["mask"][:, 0], batch["mask"], settings.road_dice)
    if "ends" in batch:
        terms["segments"] = mean_where((decode_endpoints(segments) - batch["ends"]).abs(), classes == ROAD)
    else:
        config = RasterizerConfig(
            settings.patch_px, settings.tau_inv, settings.projection_factor, settings.squared_distance
        )
        # Dice covers only the patches that hold the labelled road, so noisy labels bias centers towards the patch's.
        detached = torch.cat((segments[..., :2].detach(), segments[..., 2:]), dim=-1) if "axes" in batch else segments
        endpoints_px = decode_endpoints(detached) * settings.patch_px
        terms["segments"] = segment_dice(endpoints_px, batch["mask"], classes == ROAD, config, backend)
    if "axes" in batch:
        error = F.smooth_l1_loss(segments[..., :4], batch["axes"][..., :4], beta=_AXIS_HUBER_DELTA, reduction="none")
        terms["axes"] = mean_where(_AXIS_WEIGHT * error, batch["axes"][..., 4] > 0)
    if "links" in batch:
        link_logits = outputs["links"].permute(0, 2, 3, 1)
        error = F.binary_cross_entropy_with_logits(link_logits, batch["links"], reduction="none")
        terms["links"] = mean_where(error, classes != BACKGROUND)
    return terms
