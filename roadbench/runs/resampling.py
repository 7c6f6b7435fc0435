"""Prediction of test tiles at the model's pixel size."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from roadbench._utils.progress import track_progress
from roadbench._utils.typing import Pixels
from roadbench.errors import DatasetError
from roadbench.graph import RoadGraph
from roadbench.plugin import Method, Tile
from roadbench.runs.trained_method import predict_graphs

_MAX_RESAMPLED_PIXELS = 2**30


def predict_tiles(method: Method, tiles: Sequence[Tile], pixel_size_m: float) -> dict[str, RoadGraph]:
    """Return the predicted graph by tile id, in the tile's frame. `method` gets images at `pixel_size_m`."""
    images = ((f"tile {tile.id}", _resample_image(tile, pixel_size_m), pixel_size_m) for tile in tiles)
    predictions, graphs = track_progress(predict_graphs(method, images), "Predicting", len(tiles)), {}
    for tile, prediction in zip(tiles, predictions, strict=True):
        graphs[tile.id] = prediction.graph
        if tile.pixel_size_m != pixel_size_m:  # Undo the rounding of the image's size to whole pixels.
            size_m = np.multiply(tile.image.shape[1::-1], tile.pixel_size_m)
            scale = size_m / np.multiply(get_resampled_size(tile, pixel_size_m), pixel_size_m)
            graphs[tile.id] = prediction.graph.transformed(scale)
    return graphs


def get_resampled_size(tile: Tile, pixel_size_m: float) -> tuple[int, int]:
    """Return the (width, height) of `tile` at `pixel_size_m`. Raise `DatasetError` if it is enlarged past the limit."""
    height, width = (max(round(side * tile.pixel_size_m / pixel_size_m), 1) for side in tile.image.shape[:2])
    if pixel_size_m < tile.pixel_size_m and width * height > _MAX_RESAMPLED_PIXELS:
        raise DatasetError(
            f"Tile {tile.id} at the model's {pixel_size_m:g} m/px is {width} x {height} px, which exceeds the limit of "
            f"{_MAX_RESAMPLED_PIXELS:,} pixels. Check test_dataset.pixel_size_m, or use smaller tiles."
        )
    return width, height


def _resample_image(tile: Tile, pixel_size_m: float) -> Pixels:
    if tile.pixel_size_m == pixel_size_m:
        return tile.image
    # Pillow widens the filter when it shrinks an image, so thin roads do not alias.
    size = get_resampled_size(tile, pixel_size_m)
    return np.asarray(Image.fromarray(tile.image).resize(size, Image.Resampling.BILINEAR))
