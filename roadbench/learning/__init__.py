"""What trained methods share, and plugins may use: networks, samples, the training loop and tiled inference."""

from roadbench.learning.crop_dataset import CropDataset
from roadbench.learning.data import Batches, Labeller, Labels, road_mask
from roadbench.learning.loader import Tensors
from roadbench.learning.losses import dice_loss, mask_loss, mean_where
from roadbench.learning.networks import DLinkNet, conv_block, mask_head
from roadbench.learning.settings import SupervisedSettings
from roadbench.learning.supervised import SupervisedMethod
from roadbench.learning.trainer import fit
from roadbench.learning.views import View, turned
from roadbench.learning.windows import Inference

__all__ = [
    "Batches",
    "CropDataset",
    "DLinkNet",
    "Inference",
    "Labeller",
    "Labels",
    "SupervisedMethod",
    "SupervisedSettings",
    "Tensors",
    "View",
    "conv_block",
    "dice_loss",
    "fit",
    "mask_head",
    "mask_loss",
    "mean_where",
    "road_mask",
    "turned",
]
