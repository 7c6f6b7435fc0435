"""A method's map of road probability: the confidence that it gives each road, and its raster file."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roadbench._utils.typing import Floats
from roadbench.runs.prediction_images import PredictionImage

_SAMPLE_SPACING_CELLS = 0.5
_CONFIDENCE_DECIMALS = 4
_BLOCK_SIDE_CELLS = 256


def sample_probabilities(polyline: Floats, probabilities: NDArray[Any], cell_size_m: float) -> Floats:
    """Return the probabilities at evenly spaced points of a polyline, which is (n, 2) (x, y) in metres."""
    xy_cells = polyline / cell_size_m
    distances = np.concatenate(([0], np.hypot(*np.diff(xy_cells, axis=0).T).cumsum()))
    sample_count = int(distances[-1] / _SAMPLE_SPACING_CELLS) + 1
    positions = (np.arange(sample_count) + 0.5) * (distances[-1] / sample_count)
    columns, rows = (np.interp(positions, distances, values).astype(int) for values in xy_cells.T)
    height, width = probabilities.shape
    return np.asarray(probabilities[rows.clip(0, height - 1), columns.clip(0, width - 1)], float)


def compute_confidences(polylines: Sequence[Floats], probabilities: NDArray[Any], cell_size_m: float) -> Floats:
    """Return the mean probability along each polyline."""
    means = [sample_probabilities(polyline, probabilities, cell_size_m).mean() for polyline in polylines]
    return np.round(means, _CONFIDENCE_DECIMALS)


def write_probability_raster(
    path: Path, probabilities: NDArray[Any], cell_size_m: float, image: PredictionImage
) -> None:
    """Write a float32 GeoTIFF that is aligned with the roads of `image`, with NaN where the image has no data."""
    import rasterio

    height, width = probabilities.shape
    frame, cells_per_px = image.georeference, image.pixel_size_m / cell_size_m
    a, b, c, d, e, f = frame.transform if frame else (1, 0, 0, 0, 1, 0)
    profile = {
        "crs": frame and frame.crs,
        "transform": rasterio.Affine(a * cell_size_m, b * cell_size_m, c, d * cell_size_m, e * cell_size_m, f),
        **{"dtype": "float32", "nodata": np.nan, "BIGTIFF": "IF_SAFER"},
        **{"compress": "deflate", "zlevel": 1, "predictor": 3},
        **{"tiled": True, "blockxsize": _BLOCK_SIDE_CELLS, "blockysize": _BLOCK_SIDE_CELLS},
    }
    rows, columns = (
        ((np.arange(cell_count) + 0.5) / cells_per_px).astype(int).clip(max=pixel_count - 1)
        for cell_count, pixel_count in zip((height, width), image.valid_mask.shape, strict=True)
    )
    with (
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
        rasterio.open(path, "w", "GTiff", width, height, 1, **profile) as raster,
    ):
        for top in range(0, height, _BLOCK_SIDE_CELLS):
            strip = slice(top, top + _BLOCK_SIDE_CELLS)
            values = np.where(image.valid_mask[np.ix_(rows[strip], columns)], probabilities[strip], np.nan)
            raster.write(values.astype(np.float32), 1, window=((top, top + len(values)), (0, width)))
