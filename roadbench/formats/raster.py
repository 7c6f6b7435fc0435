"""Reading rasters: opening a file, and its imagery as upright 8-bit RGB at a requested pixel size."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roadbench._utils.filesystem import create_temporary_memmap
from roadbench._utils.typing import Bools, Floats, Pixels
from roadbench.errors import FormatError, GraphError
from roadbench.formats.raster_grid import RasterGrid, read_grid
from roadbench.formats.source import StatedCoordinates
from roadbench.graph import Georeference

TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (*TIFF_SUFFIXES, ".png", ".jpg", ".jpeg", ".jp2", ".bmp", ".webp")
MAX_PIXELS = 2**34

_WINDOW_SIDE_PX = 2048
_OVERVIEW_SIDE_PX = 1024
_STRIP_HEIGHT_PX = 128
_MAX_UPSAMPLING_FACTOR = 16
_STRETCH_PERCENTILES = (2, 98)
_MIN_STRETCH_RANGE = 1e-12  # Prevents division by zero in a constant band.
_MAX_UNLABELLED_BANDS = 4  # RGBA.
_RGB_NAMES = ("red", "green", "blue")

# Drivers such as VRT can reference other files or execute code, so they are excluded regardless of the suffix.
_ALLOWED_DRIVERS = ["GTiff", "PNG", "JPEG", "JP2OpenJPEG", "BMP", "WEBP"]
_GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 256 * 2**20,
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # Listing a directory of thousands of tiles is slower than reading one.
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",  # By default a truncated JPEG is padded with grey.
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # This fast path does not detect a truncated PNG.
}


@contextmanager
def open_raster(path: Path, page: int | None = None) -> Iterator[Any]:
    """Open an image with rasterio.

    Parameters
    ----------
    path
        A GeoTIFF, PNG, JPEG, JPEG 2000, BMP or WebP file.
    page
        The page of a multi-page TIFF, counted from 1.

    Yields
    ------
    rasterio.io.DatasetReader
        The open dataset.

    Raises
    ------
    FormatError
        If the file is missing, exceeds `MAX_PIXELS`, or fails to decode on opening or inside the ``with`` block.
    """
    import rasterio

    # Some GDAL errors propagate as this type, which has no public alias and no public base class but Exception.
    from rasterio._err import CPLE_BaseError

    if not path.is_file():
        raise FormatError(f"Cannot read the image {path}: no such file.")
    try:
        with rasterio.Env(**_GDAL_OPTIONS), warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            name = str(path.resolve()) if page is None else f"GTIFF_DIR:{page}:{path.resolve()}"
            with rasterio.io.DatasetReader(name, driver=_ALLOWED_DRIVERS) as raster:
                check_pixel_count(path, raster.shape, MAX_PIXELS, "an image")
                yield raster
    except (rasterio.errors.RasterioError, rasterio.errors.CRSError, CPLE_BaseError, GraphError) as error:
        cause = str(error.__cause__ or error).strip().rstrip(".")
        raise FormatError(f"Cannot read the image {path} ({cause}). Replace it with a valid file.") from error


def is_georeferenced(raster: Any) -> bool:
    """Return whether `raster` states a transform, and thus its pixel size. It may lack a CRS."""
    return read_grid(raster).transform is not None


def get_georeference(raster: Any, width_m: float, height_m: float) -> Georeference | None:
    """Return the frame in which `raster` measures `width_m` by `height_m`, or None if it has no CRS."""
    return read_grid(raster).create_frame(width_m, height_m)


def read_stated_coordinates(path: Path) -> StatedCoordinates:
    """Read what an image states about its pixel grid, without decoding it."""
    with open_raster(path) as raster:
        return read_grid(raster).to_stated_coordinates()


def compute_stretch_limits(bands: NDArray[Any], is_valid: Bools) -> Floats:
    """Compute the limits of a percentile stretch.

    Parameters
    ----------
    bands
        (band_count, height, width) values.
    is_valid
        The (height, width) pixels to include. Pixels that are non-finite, or 0 in all bands, are always excluded.

    Returns
    -------
    numpy.ndarray
        The (2, band_count) 2nd and 98th percentiles; zeros if no pixel is included.
    """
    values = bands[:, is_valid & bands.any(axis=0) & np.isfinite(bands).all(axis=0)]
    return np.percentile(values, _STRETCH_PERCENTILES, axis=1) if values.size else np.zeros((2, len(bands)))


def stretch_bands(bands: NDArray[Any], limits: Floats) -> Pixels:
    """Scale each band linearly to 8 bits.

    Parameters
    ----------
    bands
        (3, height, width) values.
    limits
        The (2, 3) values that map to 0 and 255.

    Returns
    -------
    numpy.ndarray
        A (height, width, 3) uint8 image.
    """
    low, high = limits.astype(np.float32)[..., None, None]
    scaled = np.nan_to_num((bands - low) * (255 / np.maximum(high - low, _MIN_STRETCH_RANGE)) + 0.5)
    return np.ascontiguousarray(scaled.clip(0, 255).astype(np.uint8).transpose(1, 2, 0))


class RasterReader:
    """A view of an open raster as upright 8-bit RGB with square pixels.

    Parameters
    ----------
    raster
        A dataset from `open_raster`.
    pixel_size_m
        The pixel size to resample to.
    source_pixel_size_m
        The pixel size of the file. Defaults to that of its georeference, or to 1 if it has none.
    bands
        The 1-based indices of the red, green and blue bands. If given, a band tagged as alpha does not mark nodata:
        it is typically near-infrared.

    Attributes
    ----------
    source_shape
        The upright (height, width) of the file.
    shape
        The (height, width) after resampling.
    georeference
        The frame of the resampled image, or None if the raster has no CRS.
    """

    def __init__(
        self,
        raster: Any,
        pixel_size_m: float = 1.0,
        source_pixel_size_m: float | None = None,
        bands: Sequence[int] | None = None,
    ) -> None:
        grid = read_grid(raster)
        if grid.transform is None and source_pixel_size_m is None and raster.rpcs:
            raise FormatError(
                f"{raster.name} is located only by RPCs, which give no pixel size. "
                "Orthorectify it with `gdalwarp -rpc`, or pass --pixel-size."
            )
        self._raster, self._orientation, self.source_shape = raster, grid.orientation, grid.shape
        self.shape = height, width = _compute_resampled_shape(raster.name, grid, pixel_size_m, source_pixel_size_m)
        self.georeference = grid.create_frame(width * pixel_size_m, height * pixel_size_m)
        mask_flags = {flag.name for flag in raster.mask_flag_enums[0]}
        self._ignores_alpha = bands is not None and "alpha" in mask_flags
        self._band_indices = _select_rgb_bands(raster, bands)
        self._palette = self._stretch_limits = None
        if raster.colorinterp[0].name == "palette":
            colormap = raster.colormap(1)
            self._palette = np.array([colormap.get(i, (0, 0, 0))[:3] for i in range(max(colormap) + 1)], np.uint8)
        elif raster.dtypes[0] != "uint8":
            overview_shape = (min(raster.height, _OVERVIEW_SIDE_PX), min(raster.width, _OVERVIEW_SIDE_PX))
            overview = raster.read(self._band_indices, out_shape=(3, *overview_shape))
            self._stretch_limits = compute_stretch_limits(overview, self._read_validity(None, overview_shape))

    def read(self, rows: slice = slice(None), columns: slice = slice(None)) -> tuple[Pixels, Bools]:
        """Read a window.

        Parameters
        ----------
        rows, columns
            The window, in resampled pixels.

        Returns
        -------
        pixels
            A (height, width, 3) uint8 image, with nodata pixels set to 0.
        is_valid
            A (height, width) mask, False at nodata pixels.
        """
        from rasterio.enums import Resampling
        from rasterio.windows import Window

        raster = self._raster
        (top, bottom), (left, right) = self._orientation.to_stored_window(rows, columns, self.shape)
        stored_height, stored_width = self._orientation.transpose_shape(self.shape)
        scale_y, scale_x = raster.height / stored_height, raster.width / stored_width
        shape = (bottom - top, right - left)
        window = Window(left * scale_x, top * scale_y, shape[1] * scale_x, shape[0] * scale_y)
        resampling = Resampling.bilinear if self._palette is None else Resampling.nearest
        if self._ignores_alpha and (scale_x, scale_y) != (1, 1):
            bands = _resample_without_mask(raster, self._band_indices, window, shape)
        else:
            bands = raster.read(self._band_indices, window=window, out_shape=(3, *shape), resampling=resampling)
        bands = self._orientation.apply(bands)
        is_valid = np.ascontiguousarray(self._orientation.apply(self._read_validity(window, shape)))
        if self._palette is not None:
            pixels = self._palette.take(bands[0], axis=0, mode="clip")
        elif self._stretch_limits is not None:
            is_valid &= np.isfinite(bands).all(axis=0)
            pixels = stretch_bands(bands, self._stretch_limits)
        else:
            pixels = np.ascontiguousarray(bands.transpose(1, 2, 0))
        if not is_valid.all():
            pixels[~is_valid] = 0
        return pixels, is_valid

    def read_full_image(self, temporary_directory: Path) -> tuple[Pixels, Bools]:
        """Read the full image with bounded memory.

        Parameters
        ----------
        temporary_directory
            The directory for the memory-mapped arrays that back an image larger than one window.

        Returns
        -------
        pixels, is_valid
            As in `read`.
        """
        if self.shape[0] * self.shape[1] <= _WINDOW_SIDE_PX**2:
            return self.read()
        pixels = create_temporary_memmap((*self.shape, 3), np.uint8, temporary_directory)
        is_valid = create_temporary_memmap(self.shape, np.bool_, temporary_directory)
        # PNG and JPEG decode sequentially from the first row, so untiled files are read in full-width strips.
        is_tiled = self._raster.block_shapes[0][1] < self._raster.width
        width = _WINDOW_SIDE_PX if is_tiled else self.shape[1]
        height = max(_WINDOW_SIDE_PX**2 // width, 1)
        if self._orientation.is_transposed and not is_tiled:
            height, width = self.shape[0], max(_WINDOW_SIDE_PX**2 // self.shape[0], 1)
        for top, left in product(range(0, self.shape[0], height), range(0, self.shape[1], width)):
            window = (slice(top, top + height), slice(left, left + width))
            pixels[window], is_valid[window] = self.read(*window)
        return pixels, is_valid

    def _read_validity(self, window: Any, shape: tuple[int, int]) -> Bools:
        """Return False at the nodata pixels of a window of the stored raster, resampled to `shape`."""
        if self._ignores_alpha:
            return np.ones(shape, bool)
        is_valid: Bools = self._raster.dataset_mask(window=window, out_shape=shape) > 0
        return is_valid


def check_pixel_count(path: Path, shape: tuple[int, int], max_pixels: int, description: str) -> None:
    """Raise `FormatError` if the (height, width) `shape` of the file at `path` exceeds `max_pixels`."""
    if shape[0] * shape[1] > max_pixels:
        raise FormatError(
            f"{path} is {shape[1]} x {shape[0]} px, which exceeds the limit for {description} of "
            f"{max_pixels:,} pixels. Split it into smaller rasters."
        )


def _compute_resampled_shape(
    name: str, grid: RasterGrid, pixel_size_m: float, source_pixel_size_m: float | None
) -> tuple[int, int]:
    """Return the (height, width) of the raster `name` at `pixel_size_m`."""
    size_x_m, size_y_m = (source_pixel_size_m,) * 2 if source_pixel_size_m else grid.measure_pixel_size_m()
    height = max(round(grid.shape[0] * size_y_m / pixel_size_m), 1)
    width = max(round(grid.shape[1] * size_x_m / pixel_size_m), 1)
    if (max_size_m := max(size_x_m, size_y_m)) > _MAX_UPSAMPLING_FACTOR * pixel_size_m:
        raise FormatError(
            f"Resampling {name} from {max_size_m:g} m/px to {pixel_size_m:g} m/px exceeds the upsampling limit "
            f"of {_MAX_UPSAMPLING_FACTOR}x. If the source pixel size is wrong, specify the correct one."
        )
    if height * width > MAX_PIXELS:
        raise FormatError(
            f"{name} is {width} x {height} px when resampled from {max_size_m:g} m/px to {pixel_size_m:g} m/px, "
            f"which exceeds the limit of {MAX_PIXELS:,} pixels. Split it into smaller rasters."
        )
    return height, width


def _resample_without_mask(raster: Any, band_indices: list[int], window: Any, shape: tuple[int, int]) -> NDArray[Any]:
    """Resample a window to `shape` bilinearly, in strips. GDAL would blank the pixels at which alpha is 0."""
    from PIL import Image

    bands = np.empty((len(band_indices), *shape), np.float32)
    scale_y = window.height / shape[0]
    margin_px = math.ceil(max(scale_y, window.width / shape[1]))  # The radius of the filter.
    for row in range(0, shape[0], _STRIP_HEIGHT_PX):
        strips = bands[:, row : row + _STRIP_HEIGHT_PX]
        start_xy = np.array([window.col_off, window.row_off + row * scale_y])
        stop_xy = np.minimum(np.add(start_xy, (window.width, strips.shape[1] * scale_y)), raster.shape[::-1])
        left, top = (np.floor(start_xy) - margin_px).clip(min=0).astype(int).tolist()
        right, bottom = np.minimum(np.ceil(stop_xy) + margin_px, raster.shape[::-1]).astype(int).tolist()
        box = (start_xy[0] - left, start_xy[1] - top, stop_xy[0] - left, stop_xy[1] - top)
        sources = raster.read(band_indices, window=((top, bottom), (left, right)), out_dtype=np.float32)
        for strip, source in zip(strips, sources, strict=True):
            strip[:] = Image.fromarray(source).resize(strip.shape[::-1], Image.Resampling.BILINEAR, box)
    return bands.round().astype(np.uint8) if raster.dtypes[0] == "uint8" else bands


def _select_rgb_bands(raster: Any, bands: Sequence[int] | None) -> list[int]:
    """Return the 1-based indices of the red, green and blue bands: `bands` if given, otherwise from the metadata."""
    if bands is not None:
        if len(bands) != len(_RGB_NAMES):
            raise FormatError(f"bands={list(bands)} must have three indices: red, green and blue.")
        if not all(1 <= band <= raster.count for band in bands):
            raise FormatError(f"bands={list(bands)} is out of range: {raster.name} has bands 1 to {raster.count}.")
        return list(bands)
    band_names = [interpretation.name for interpretation in raster.colorinterp]
    if set(_RGB_NAMES) <= set(band_names):
        return [band_names.index(name) + 1 for name in _RGB_NAMES]
    if raster.count > _MAX_UNLABELLED_BANDS:
        raise FormatError(
            f"{raster.name} has {raster.count} bands, and its metadata does not identify red, green and blue. "
            "Save those three as a new image, or select them with `roadbench predict --bands`."
        )
    return [1, 2, 3] if raster.count > 2 else [1, 1, 1]
