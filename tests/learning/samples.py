"""A synthetic tile, labeller and network for tests of training."""

import numpy as np
from torch import nn

from roadbench.learning import mask_loss, road_mask
from roadbench.plugin import Tile
from tests.graphs import generate_graph


class PixelClassifier(nn.Module):
    """Classifies each pixel by its color, and records the dtypes of its logits."""

    def __init__(self, channel_count=1):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, channel_count, 1))
        self.dtypes = set()

    def forward(self, images):
        logits = self.layers(images)
        self.dtypes.add(logits.dtype)
        return {"mask": logits}


def make_labels(graph_px, shape):
    return {"mask": road_mask(graph_px, shape, 5)}


def compute_losses(outputs, batch):
    return {"mask": mask_loss(outputs["mask"][:, 0], batch["mask"])}


def make_tile(pixel_size_m=1.0):
    """Return a tile whose image is its own road mask."""
    graph = generate_graph(3, 180).transformed((1, 0.8), 10)
    image = (255 * road_mask(graph, (170, 200), 5)).astype(np.uint8)[..., None].repeat(3, axis=2)
    return Tile("a", image, graph.transformed(pixel_size_m), pixel_size_m)
