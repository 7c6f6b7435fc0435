"""Parsing SpaceNet 3's file names, and converting its 1300 px chips to 400 px tiles."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from roadbench._utils.typing import Bools, Pixels
from roadbench.datasets.cache import ConvertedTile
from roadbench.errors import FormatError
from roadbench.formats import read_graph
from roadbench.formats.frame_detection import SPACENET_TILE_PX
from roadbench.formats.raster import compute_stretch_limits, get_georeference, open_raster, stretch_bands
from roadbench.graph import Georeference, RoadGraph
from roadbench.graph.clipping import clip_graph

CONVERSION_KEY = "spacenet 1"
"""Change this whenever the output of `convert_chip` changes."""

_TILE_SHAPE = (SPACENET_TILE_PX, SPACENET_TILE_PX)
_PAN_BANDS, _RGB_BANDS, _MULTISPECTRAL_RGB_BANDS = [1], [1, 2, 3], [5, 3, 2]  # 1-based, as in rasterio.
_MIN_VALID_FRACTION = 0.99  # A resampled pixel that mixes in more no-data is excluded from the stretch limits.
# The product name precedes the city in the old layout, and follows it in the new one.
_FILENAME_PATTERN = re.compile(r"(?:(.*)_)?AOI_(\d+)_([a-z]+)_(?:(.*)_)?img(\d+)\.(tiff?|geojson)", re.IGNORECASE)
_PRODUCTS = {
    "ps-rgb": "rgb",
    "rgb-pansharpen": "rgb",
    "pan": "pan",
    "ms": "mul",
    "mul": "mul",
    "geojson_roads": "roads",
    "spacenetroads": "roads",
    "geojson_roads_speed": "roads_speed",
}


def group_chips[T](files: Iterable[tuple[str, T]]) -> dict[str, tuple[T | None, list[T]]]:
    """Group SpaceNet files by chip.

    Parameters
    ----------
    files
        Pairs of a file name and a value that refers to the file, such as its path.

    Returns
    -------
    dict
        By chip id, the label file (or None) and the images: ``[rgb]``, else ``[pan, mul]``, else ``[]``.
    """
    products_by_chip: dict[str, dict[str, T]] = defaultdict(dict)
    for name, file in files:
        if match := _FILENAME_PATTERN.fullmatch(name):
            prefix, area_number, city, infix, chip_number, _ = match.groups()
            if product := _PRODUCTS.get((infix or prefix or "").lower()):
                products_by_chip[f"AOI_{area_number}_{city.title()}_{chip_number}"].setdefault(product, file)
    chips = {}
    for chip_id, products in products_by_chip.items():
        image_products = next((names for names in (["rgb"], ["pan", "mul"]) if products.keys() >= set(names)), [])
        label_file = products.get("roads") or products.get("roads_speed")
        chips[chip_id] = (label_file, [products[name] for name in image_products])
    return chips


def parse_city(chip_id: str) -> str | None:
    """Return the city in an id such as ``AOI_2_Vegas_230``, or None if it has no third field."""
    return next(iter(chip_id.split("_")[2:3]), None)


def read_chip_frame(image_path: Path) -> Georeference:
    """Read the frame of a chip's 400 px tile."""
    with open_raster(image_path) as raster:
        frame = get_georeference(raster, *_TILE_SHAPE)
    if frame is None:
        raise FormatError(f"{image_path} has no georeference to align its labels with. Use the official file.")
    return frame


def read_chip_graph(label_path: Path, image_path: Path) -> RoadGraph:
    """Read a chip's labels into the frame of its 400 px tile, using the georeference of `image_path`."""
    return clip_to_tile(read_graph(label_path, frame=read_chip_frame(image_path)))


def clip_to_tile(graph: RoadGraph) -> RoadGraph:
    """Clip `graph`, which is in a tile's frame, to the tile."""
    return clip_graph(graph, (0, 0, *_TILE_SHAPE))


def convert_chip(label_path: Path, image_path: Path, multispectral_path: Path | None = None) -> ConvertedTile:
    """Convert a chip's GeoJSON labels, and its images as `convert_chip_image` does."""
    return ConvertedTile(convert_chip_image(image_path, multispectral_path)[0], read_chip_graph(label_path, image_path))


def convert_chip_image(image_path: Path, multispectral_path: Path | None = None) -> tuple[Pixels, Bools]:
    """Resample a chip to 400 px and stretch it to 8 bits.

    Parameters
    ----------
    image_path
        The RGB image or, with `multispectral_path`, the panchromatic image.
    multispectral_path
        The 8-band image to pan-sharpen.

    Returns
    -------
    tuple
        The (400, 400, 3) image, and the mask of its valid pixels.
    """
    bands = _read_bands(image_path, _PAN_BANDS if multispectral_path else _RGB_BANDS)
    if multispectral_path is not None:
        rgb = _pansharpen(bands, _read_bands(multispectral_path, _MULTISPECTRAL_RGB_BANDS))
    else:
        rgb = _resize_bands(bands, _TILE_SHAPE)
    is_valid_source = bands.max(axis=0, keepdims=True) > 0
    if is_valid_source.all():
        is_valid = np.ones(_TILE_SHAPE, bool)
    else:
        is_valid = _resize_bands(is_valid_source, _TILE_SHAPE)[0] > _MIN_VALID_FRACTION
    limits = np.array([[0.0] * 3, [255.0] * 3]) if bands.dtype == np.uint8 else compute_stretch_limits(rgb, is_valid)
    return stretch_bands(rgb, limits), is_valid


def _pansharpen(pan: NDArray[Any], rgb: NDArray[Any]) -> NDArray[np.float32]:
    """Multiply `rgb` by the ratio of `pan` to `pan` low-pass filtered at the resolution of `rgb`."""
    blurred_pan = _resize_bands(_resize_bands(pan, rgb.shape[1:]), _TILE_SHAPE)
    sharpened: NDArray[np.float32] = (
        _resize_bands(rgb, _TILE_SHAPE) * _resize_bands(pan, _TILE_SHAPE) / np.maximum(blurred_pan, 1.0)
    )
    return sharpened


def _read_bands(path: Path, band_numbers: list[int]) -> NDArray[Any]:
    with open_raster(path) as raster:
        if raster.count < max(band_numbers):
            raise FormatError(
                f"{path} has {raster.count} bands; expected at least {max(band_numbers)}. Use the official file."
            )
        bands: NDArray[Any] = raster.read(band_numbers)
    return bands


def _resize_bands(bands: NDArray[Any], shape: tuple[int, ...]) -> NDArray[np.float32]:
    images = (Image.fromarray(band.astype(np.float32)) for band in bands)
    return np.stack([np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BICUBIC)) for image in images])
