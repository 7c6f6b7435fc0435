"""Reducing a mask file's pages, bands, colours or palette to one array of values."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roadbench.errors import FormatError, format_truncated_list
from roadbench.formats.raster import check_pixel_count, open_raster
from roadbench.formats.raster_grid import RasterGrid, read_grid
from roadbench.formats.source import ReadOptions

MAX_MASK_PIXELS = 2**30
FRAME_TAG = "ROADBENCH_FRAME"
"""The metadata key that marks a mask that roadbench wrote at 1 m/px."""

_MAX_LISTED_COLOUR_COUNT = 32
_MAX_LOSSY_CHROMA = 16
_MAX_PALETTE_CLASS_COUNT = 8
_MAX_OVERLAY_FRACTION = 0.3
_BAND_OPTION = "--band (the setting `band`)"


@dataclass(frozen=True)
class MaskBand:
    """The values of a mask, and its file's metadata.

    Attributes
    ----------
    values
        The upright (height, width) array, masked where it is transparent. It is boolean for a 1-bit file.
    grid, nodata
        As the file states them.
    is_lossy
        Whether the file is compressed with loss.
    frame_tag
        The value of `FRAME_TAG`, if the file has it.
    """

    values: NDArray[Any]
    grid: RasterGrid
    nodata: float | None = None
    is_lossy: bool = False
    frame_tag: str | None = None


def read_mask_band(path: Path, options: ReadOptions) -> MaskBand:
    """Read an image or a ``.npy`` array. Raise `FormatError` if `options` leave the choice of values ambiguous."""
    if path.suffix.lower() == ".npy":
        values = _select_band(_read_array(path), options.band, is_lossy=False)
        return MaskBand(np.array(values), RasterGrid(values.shape))
    with open_raster(path) as raster:
        grid, page_count = read_grid(raster), len(raster.subdatasets) if raster.driver == "GTiff" else 0
        if page_count <= 1:
            return _read_page(path, raster, grid, options)
    if options.band is None:
        raise FormatError(f"the file has {page_count} pages. Select the one with the roads by {_BAND_OPTION}.")
    _check_band_index(options.band, page_count, "pages")
    with open_raster(path, options.band) as raster:
        if raster.shape != grid.orientation.transpose_shape(grid.shape):
            raise FormatError(f"page {options.band} differs in size from page 1. Save it as a separate file.")
        return _read_page(path, raster, grid, ReadOptions(mask_values=options.mask_values))


def _read_array(path: Path) -> NDArray[Any]:
    """Map a ``.npy`` file as (band_count, height, width). The shorter outer axis is that of the bands."""
    try:
        array = np.lib.format.open_memmap(path, "r")  # Object arrays cannot be mapped, so nothing is unpickled.
    except (ValueError, EOFError) as error:
        raise FormatError(f"it is not a NumPy array of numbers ({error}).") from error
    bands = array.squeeze() if array.ndim > 2 else array
    if bands.ndim not in (2, 3) or bands.dtype.kind not in "biuf" or not bands.size:
        raise FormatError(f"a mask must be a 2-D or 3-D array of numbers; got {array.dtype} of shape {array.shape}.")
    if bands.ndim == 2:
        bands = bands[None]
    elif bands.shape[2] < bands.shape[0]:
        bands = bands.transpose(2, 0, 1)
    check_pixel_count(path, bands.shape[1:], MAX_MASK_PIXELS, "a mask")
    if bands.shape[2] <= 4 < bands.shape[1]:
        raise FormatError(f"an array of shape {array.shape} is a list of coordinates or edges, not a mask.")
    return bands


def _read_page(path: Path, raster: Any, grid: RasterGrid, options: ReadOptions) -> MaskBand:
    check_pixel_count(path, raster.shape, MAX_MASK_PIXELS, "a mask")
    names = [interpretation.name for interpretation in raster.colorinterp]
    is_lossy = raster.driver == "JPEG" or raster.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "").endswith("JPEG")
    bands, nodata, is_visible = raster.read(), raster.nodata, None
    if names[0] == "palette":
        values = _read_palette(bands[0], raster.colormap(1), options)
    elif names[-1] == "alpha" and options.band == len(bands):
        values = bands[-1]
    else:
        if names[-1] == "alpha":
            bands, is_visible = bands[:-1], bands[-1] > 0
        elif [flag.name for flag in raster.mask_flag_enums[0]] == ["per_dataset"]:
            is_visible = raster.read_masks(1) > 0
        if is_visible is not None and (is_visible.all() or (options.band and names[-1] == "alpha")):
            is_visible = None
        if is_visible is None:
            values = _select_band(bands, options.band, is_lossy, options.mask_values)
        elif names[-1] == "alpha" and _is_overlay(bands, is_visible):
            values = raster.read(raster.count)
        else:
            values = _select_band(bands * is_visible, options.band, is_lossy, options.mask_values)
            values = np.ma.masked_array(values, ~is_visible)
    if raster.tags(1, ns="IMAGE_STRUCTURE").get("NBITS") == "1":
        values = values > 0
    return MaskBand(grid.orientation.apply(values), grid, nodata, is_lossy, raster.tags().get(FRAME_TAG))


def _is_overlay(bands: NDArray[Any], is_visible: NDArray[np.bool_]) -> bool:
    """Return whether roads are drawn in one colour on a transparent background, so that alpha is the mask."""
    colours = bands[:, is_visible]
    return bool((colours == colours[:, :1]).all() and (colours.any() or is_visible.mean() < _MAX_OVERLAY_FRACTION))


def _read_palette(indices: NDArray[Any], colormap: dict[int, tuple[int, ...]], options: ReadOptions) -> NDArray[Any]:
    """Return `indices`, or their grey levels if the palette only compresses a greyscale image."""
    counts = np.bincount(indices.ravel())
    palette = np.array([colormap.get(index, (0, 0, 0))[:3] for index in range(len(counts))], np.uint8)
    colours = palette[counts > 0]
    if options.mask_values is not None:
        return indices
    # An encoder orders the entries arbitrarily, so the background need not have the lowest index.
    brightness = colours.sum(axis=1)
    is_reversed = len(colours) == 2 and brightness[0] > brightness[1] and counts[-1] > indices.size / 2
    if is_reversed:
        return np.where(indices == len(counts) - 1, np.uint8(0), np.uint8(255))
    is_grey = (colours == colours[:, :1]).all()
    if is_grey and (len(colours) > _MAX_PALETTE_CLASS_COUNT or (len(colours) == 1 and colours[0, 0] in (0, 255))):
        return np.take(palette[:, 0], indices)
    if len(colours) > _MAX_LISTED_COLOUR_COUNT and options.threshold is None:
        return _select_band(palette[indices].transpose(2, 0, 1), options.band, is_lossy=False)
    return indices


def _select_band(
    bands: NDArray[Any], band: int | None, is_lossy: bool, mask_values: tuple[int, ...] | None = None
) -> NDArray[Any]:
    """Reduce (band_count, height, width) `bands` to one. `band` applies only if they differ."""
    first: NDArray[Any] = bands[0]
    if all(np.array_equal(first, other, equal_nan=bands.dtype.kind == "f") for other in bands[1:]):
        return first
    if band is not None:
        _check_band_index(band, len(bands), "bands")
        selected: NDArray[Any] = bands[band - 1]
        return selected
    if len(bands) != 3 or bands.dtype != np.uint8:
        raise FormatError(f"the mask has {len(bands)} bands that differ. Select the road's by {_BAND_OPTION}.")
    return _read_colours(bands, is_lossy, mask_values)


def _read_colours(bands: NDArray[Any], is_lossy: bool, mask_values: tuple[int, ...] | None) -> NDArray[Any]:
    """Reduce 8-bit RGB `bands` that are not all equal."""
    red, green, blue = bands.astype(np.uint32)
    codes: NDArray[Any] = red << 16 | green << 8 | blue
    if mask_values is not None and max(mask_values, default=0) > 255:
        return codes
    maximum: NDArray[Any] = bands.max(axis=0)
    if is_lossy and (maximum - bands.min(axis=0)).max() <= _MAX_LOSSY_CHROMA:
        return maximum
    colours, counts = np.unique(codes, return_counts=True)
    if len(colours) == 1:
        return (maximum > 127) * np.uint8(255)
    if len(colours) == 2:  # The background is black, or else the more frequent colour.
        return np.where(codes == colours[0 if colours[0] == 0 else counts.argmax()], np.uint8(0), np.uint8(255))
    if all(np.array_equal(band, maximum) or not band.any() for band in bands):
        return maximum
    if len(colours) > _MAX_LISTED_COLOUR_COUNT:
        raise FormatError(
            f"it has {len(colours):,} colours, so it is a photograph or a colour map, not a mask. Save the raw "
            f"values in one band; or if a band holds the roads, select it by {_BAND_OPTION}."
        )
    raise FormatError(
        f"the mask has the colours {format_truncated_list(f'#{code:06x} = {code}' for code in colours)}. Pass the "
        f"numbers of those that are road as --mask-values (the setting `mask_values`), or select {_BAND_OPTION}."
    )


def _check_band_index(band: int, count: int, plural_noun: str) -> None:
    if not 1 <= band <= count:
        raise FormatError(f"band={band} is out of range: the mask has {plural_noun} 1 to {count}.")
