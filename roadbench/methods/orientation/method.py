"""Orientation learning as a roadbench method."""

from functools import partial

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from roadbench.learning import Labeller, Tensors, mask_loss
from roadbench.learning.baselines import MaskMethod, MaskSettings
from roadbench.methods.orientation.labels import make_labels, make_paper_labels
from roadbench.methods.orientation.network import PAPER_OUTPUT_STRIDES, HourglassNetwork, TwoHeadNetwork

_IOU_EPSILON = 1e-8
# The paper's pixels are 0.3 m wide. These presets convert its lengths to 1 m/px.
_PRESETS = {
    "paper": {
        "crop_px": 256,
        "batch_size": 16,
        "road_crops": 0.0,
        "free_rotation": 0.0,
        "colour_jitter": 0.0,
        "road_width_px": 6.7,
        "orientation_radius_cells": 3.0,
        "orientation_weight": 1.0,
        "default_steps": 20000,
        "learning_rate": 1e-3,
        "weight_decay": 5e-4,
        "decoder": "skeleton",
    }
}


class OrientationSettings(MaskSettings):
    """The defaults are the ``cpu`` preset."""

    orientation_radius_cells: PositiveFloat = 1.5
    """How far from a road its orientation is labelled, in cells of each output."""
    orientation_weight: PositiveFloat = 1.0
    """The weight of the orientation's cross-entropy."""


class OrientationMethod(MaskMethod[OrientationSettings]):
    """Its one map is each pixel's probability of road."""

    settings_type = OrientationSettings
    presets = _PRESETS

    @classmethod
    def training_settings(cls) -> frozenset[str]:
        return super().training_settings() | {"orientation_radius_cells", "orientation_weight"}

    def build(self, pretrained: bool) -> nn.Module:
        return HourglassNetwork() if self.settings.variant == "paper" else TwoHeadNetwork(self.settings, pretrained)

    def labeller(self) -> Labeller:
        label_function = make_paper_labels if self.settings.variant == "paper" else make_labels
        return partial(label_function, self.settings.road_width_px, self.settings.orientation_radius_cells)

    def losses(self, outputs: Tensors, batch: Tensors) -> Tensors:
        if self.settings.variant == "paper":
            strides = PAPER_OUTPUT_STRIDES.items()
            mask_terms = [
                compute_iou_loss(outputs[f"mask_{name}"], batch[f"mask_{stride}"]) for name, stride in strides
            ]
            pairs = [(outputs[f"orientation_{name}"], batch[f"orientation_{stride}"]) for name, stride in strides]
        else:
            mask_terms = [mask_loss(outputs["mask"][:, 0], batch["mask"])]
            pairs = [(outputs["orientation"], batch["orientation_4"])]
        # With the classes last, the softmax of a channels-last tensor runs over contiguous memory.
        cross_entropies = [
            F.cross_entropy(logits.movedim(1, 3).flatten(0, 2), labels.flatten()) for logits, labels in pairs
        ]
        return {
            "mask": torch.stack(mask_terms).sum(),
            "orientation": self.settings.orientation_weight * torch.stack(cross_entropies).sum(),
        }


def compute_iou_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Return 1 minus the soft IoU of (batch, 1, rows, columns) `logits`, averaged over images, road and background."""
    probabilities = torch.cat((logits, -logits), dim=1).sigmoid()
    targets = torch.stack((target, 1 - target), dim=1)
    intersection = (probabilities * targets).sum(dim=(2, 3))
    union = (probabilities + targets).sum(dim=(2, 3)) - intersection
    return 1 - (intersection / (union + _IOU_EPSILON)).mean()
