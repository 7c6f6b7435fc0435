"""Training samples: an augmented crop, with labels made from the graph after the same transform."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roadbench._utils.jit import kernel
from roadbench._utils.typing import Floats, Floats32, Pixels
from roadbench.graph import RoadGraph
from roadbench.graph.clipping import clip_graph
from roadbench.graph.rasterize import compute_distance_map
from roadbench.learning.settings import SupervisedSettings
from roadbench.plugin import Tile

Labels = dict[str, NDArray[Any]]
Labeller = Callable[[RoadGraph, tuple[int, int]], Labels]

_MAX_PRELOAD_BYTES = 2**30
_LABEL_MARGIN_PX = 16  # Roads just outside a crop affect the labels at its border.


def road_mask(graph_px: RoadGraph, shape: tuple[int, int], width_px: float) -> Floats32:
    """Rasterize roads with anti-aliasing, so that the mask holds their position to a fraction of a pixel.

    Parameters
    ----------
    graph_px
        The roads, in pixels.
    shape
        The mask's (height, width).
    width_px
        The width of a road.

    Returns
    -------
    numpy.ndarray
        The coverage of each pixel, in 0..1.
    """
    radius_px = width_px / 2 + 0.5
    mask = compute_distance_map(graph_px.segments, shape, radius_px)
    return np.minimum(np.subtract(np.float32(radius_px), mask, out=mask), 1, out=mask)


class Batches:
    """The training batch of each step, as ``batches[step]``. It depends only on `seed` and the step.

    Parameters
    ----------
    tiles
        The train tiles.
    settings
        The crop size, batch size and augmentation.
    labeller
        Maps a crop's roads, in pixels, and its shape to named arrays.
    seed
        The random seed.
    """

    def __init__(self, tiles: Sequence[Tile], settings: SupervisedSettings, labeller: Labeller, seed: int) -> None:
        self.tiles, self.settings, self.labeller, self.seed = tiles, settings, labeller, seed
        self._cumulative_bytes = np.cumsum([tile.image.size for tile in tiles], dtype=float)
        self._cumulative_length_m = np.cumsum([tile.graph.length_m for tile in tiles])
        self._cumulative_edge_lengths_m = [tile.graph.edge_lengths_m.cumsum() for tile in tiles]
        if self._cumulative_bytes[-1] <= _MAX_PRELOAD_BYTES:  # Memory-mapping a small file costs as much as a sample.
            self.tiles = [Tile(tile.id, np.array(tile.image), tile.graph, tile.pixel_size_m) for tile in tiles]

    def __getitem__(self, step: int) -> Labels:
        rng = np.random.default_rng([self.seed, step])
        samples = [self.sample(rng) for _ in range(self.settings.batch_size)]
        return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}

    def sample(self, rng: np.random.Generator) -> Labels:
        """Draw one sample: its ``image``, and the labeller's arrays."""
        image, graph_px = self.crop(rng)
        return {"image": image, **self.labeller(graph_px, (self.settings.crop_px,) * 2)}

    def crop(self, rng: np.random.Generator) -> tuple[Pixels, RoadGraph]:
        """Draw an augmented crop, and return it with its roads in the crop's pixels."""
        crop_px = self.settings.crop_px
        is_road_crop = rng.random() < self.settings.road_crops and self._cumulative_length_m[-1] > 0
        tile_index = _sample_index(self._cumulative_length_m if is_road_crop else self._cumulative_bytes, rng)
        tile = self.tiles[tile_index]
        image, nodes_px = tile.image, tile.graph.nodes / tile.pixel_size_m
        (a, b), (c, d) = linear = self._sample_linear_transform(rng)
        jitter = rng.uniform(-1, 1, 2).tolist()
        if is_road_crop:
            start, end = nodes_px[tile.graph.edges[_sample_index(self._cumulative_edge_lengths_m[tile_index], rng)]]
            center_px = (start + (end - start) * rng.random() + np.dot(linear, jitter) * crop_px / 2).tolist()
        origin = np.empty(2)
        for axis, (size, (x_step, y_step)) in enumerate(zip(image.shape[1::-1], linear, strict=True)):
            limit = max(size - (abs(x_step) + abs(y_step)) * crop_px, 0) / 2  # Keep the crop in the tile if it fits.
            shift = min(max(center_px[axis] - size / 2, -limit), limit) if is_road_crop else limit * jitter[axis]
            # With an integer origin, rotations by multiples of 90 degrees need no interpolation.
            origin[axis] = round(size / 2 + shift - (x_step + y_step) * crop_px / 2)
        inverse = np.array([[d, -c], [-b, a]]) / (a * d - b * c)
        box = (-_LABEL_MARGIN_PX, -_LABEL_MARGIN_PX, crop_px + _LABEL_MARGIN_PX, crop_px + _LABEL_MARGIN_PX)
        graph_px = clip_graph(RoadGraph((nodes_px - origin) @ inverse, tile.graph.edges), box)
        return warp_image(image, np.array(linear), origin, (crop_px, crop_px)), graph_px

    def _sample_linear_transform(self, rng: np.random.Generator) -> list[list[float]]:
        """Draw the 2 x 2 matrix from crop pixels to tile pixels: a rotation, a scale and a reflection."""
        settings = self.settings
        angle, scale = int(rng.integers(4)) * math.pi / 2, 1 / settings.zoom
        if rng.random() < settings.free_rotation:
            angle = rng.uniform(0, 2 * math.pi)
            scale *= math.exp(rng.uniform(-1, 1) * settings.scale_jitter)
        cos, sin, flip = (round(math.cos(angle), 12), round(math.sin(angle), 12), 1 - 2 * int(rng.integers(2)))
        return [[scale * cos * flip, -scale * sin], [scale * sin * flip, scale * cos]]


def _sample_index(cumulative_weights: Floats, rng: np.random.Generator) -> int:
    return int(cumulative_weights.searchsorted(rng.random() * cumulative_weights[-1], side="right"))


def warp_image(image: Pixels, linear: Floats, origin: Floats, shape: tuple[int, int]) -> Pixels:
    """Resample bilinearly. Point (x, y) of the result is ``linear @ (x, y) + origin`` in `image`, or black outside."""
    source = np.ascontiguousarray(image).view()
    source.flags.writeable = False
    result = np.zeros((*shape, 3), np.uint8)
    _warp_bilinear(source, np.array(linear, np.float64, order="C"), np.array(origin, np.float64), result)
    return result


@kernel
def _warp_bilinear(image: Pixels, linear: Floats, origin: Floats, result: Pixels) -> None:
    height, width = image.shape[0], image.shape[1]
    one = 1 << 24  # Positions are fixed-point numbers. The top 8 fractional bits are the interpolation weights.
    step_x, step_y = math.floor(linear[0, 0] * one + 0.5), math.floor(linear[1, 0] * one + 0.5)
    for row in range(result.shape[0]):
        x = math.floor((linear[0, 0] * 0.5 + linear[0, 1] * (row + 0.5) + origin[0] - 0.5) * one) + (1 << 15)
        y = math.floor((linear[1, 0] * 0.5 + linear[1, 1] * (row + 0.5) + origin[1] - 0.5) * one) + (1 << 15)
        for column in range(result.shape[1]):
            if 0 <= x + one // 2 < width * one and 0 <= y + one // 2 < height * one:
                left, top = np.uint64(max(x >> 24, 0)), np.uint64(max(y >> 24, 0))
                right, bottom = (np.uint64(min((x >> 24) + 1, width - 1)), np.uint64(min((y >> 24) + 1, height - 1)))
                weight_x, weight_y = (x >> 16) & 255, (y >> 16) & 255
                for band in range(3):
                    if not weight_x and not weight_y:  # Axis-aligned windows at the image's scale.
                        result[row, column, band] = image[top, left, band]
                        continue
                    upper = image[top, left, band] * (256 - weight_x) + image[top, right, band] * weight_x
                    lower = image[bottom, left, band] * (256 - weight_x) + image[bottom, right, band] * weight_x
                    result[row, column, band] = (upper * (256 - weight_y) + lower * weight_y + 32768) >> 16
            x += step_x
            y += step_y
