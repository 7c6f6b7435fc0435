"""What a raster file states about its pixel grid: orientation, transform and coordinate reference system."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roadbench.errors import GraphError
from roadbench.formats.source import AffineCoefficients, StatedCoordinates
from roadbench.graph import Georeference
from roadbench.graph.georeference import LON_LAT

_PIXEL_SIZE_SIGNIFICANT_DIGITS = 3
_MAX_DEGREE_PIXEL_SIZE = 1e-3  # About 100 m. In metres, no overhead image is this fine.
_MAX_CONTROL_POINT_RESIDUAL_PX = 3.0
_ORIENTATION_TAG = 274
_BIGTIFF_VERSION = 43


class Orientation(NamedTuple):
    """The operations that turn stored pixels upright: a transposition, then flips."""

    is_transposed: bool = False
    flips_rows: bool = False
    flips_columns: bool = False

    def apply(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return an upright view of a stored (..., height, width) `array`."""
        array = array.swapaxes(-1, -2) if self.is_transposed else array
        return array[..., :: -1 if self.flips_rows else 1, :: -1 if self.flips_columns else 1]

    def transpose_shape(self, shape: tuple[int, int]) -> tuple[int, int]:
        """Convert a stored (height, width) to the upright one, or the reverse."""
        return (shape[1], shape[0]) if self.is_transposed else shape

    def to_stored_window(self, rows: slice, columns: slice, shape: tuple[int, int]) -> list[tuple[int, int]]:
        """Return the stored (start, stop) rows and columns of a window in an upright image of `shape`."""
        limits = []
        for span, size, is_flipped in zip((rows, columns), shape, (self.flips_rows, self.flips_columns), strict=True):
            start, stop, _ = span.indices(size)
            limits.append((size - stop, size - start) if is_flipped else (start, stop))
        return limits[::-1] if self.is_transposed else limits


_UPRIGHT = Orientation()
_EXIF_ORIENTATIONS = {
    "2": Orientation(flips_columns=True),
    "3": Orientation(flips_rows=True, flips_columns=True),
    "4": Orientation(flips_rows=True),
    "5": Orientation(is_transposed=True),
    "6": Orientation(is_transposed=True, flips_columns=True),
    "7": Orientation(is_transposed=True, flips_rows=True, flips_columns=True),
    "8": Orientation(is_transposed=True, flips_rows=True),
}


@dataclass(frozen=True)
class RasterGrid:
    """The pixel grid of a raster.

    Attributes
    ----------
    shape
        The upright (height, width).
    crs
        The system that `transform` maps to. None if the file states none, or a local one.
    transform
        The map from pixels to `crs`, which may be south-up or rotated.
    orientation
        The EXIF orientation. A raster with a `transform` has none, because that refers to the stored pixels.
    local_crs, unit_m
        A system that has no position on the globe, such as a site grid, and the length of its unit.
    """

    shape: tuple[int, int]
    crs: str | None = None
    transform: AffineCoefficients | None = None
    orientation: Orientation = _UPRIGHT
    local_crs: str | None = None
    unit_m: float = 1.0

    def to_stated_coordinates(self) -> StatedCoordinates:
        """Return what the file states about coordinates in its pixels."""
        return StatedCoordinates(crs=self.crs or self.local_crs, unit="px", transform=self.transform, shape=self.shape)

    def create_frame(self, width_m: float, height_m: float, default_crs: str | None = None) -> Georeference | None:
        """Return the frame in which the raster measures `width_m` by `height_m`, or None without a CRS."""
        crs = self.crs or default_crs
        if crs is None or self.transform is None:
            return None
        a, b, c, d, e, f = self.transform
        scale_x, scale_y = self.shape[1] / width_m, self.shape[0] / height_m
        return Georeference(crs, (a * scale_x, b * scale_y, c, d * scale_x, e * scale_y, f))

    def measure_pixel_size_m(self) -> tuple[float, float]:
        """Return the (x, y) ground size of the central pixel, or 1 without a transform.

        A transform without a CRS is in metres, unless its values are plausible only as degrees.
        """
        if self.transform is None:
            return 1.0, 1.0
        a, b, _, d, e, f = self.transform
        size_x_m, size_y_m = math.hypot(a, d) * self.unit_m, math.hypot(b, e) * self.unit_m
        is_degrees = max(size_x_m, size_y_m) < _MAX_DEGREE_PIXEL_SIZE and abs(f) <= 90 and not self.local_crs
        if frame := self.create_frame(self.shape[1], self.shape[0], LON_LAT if is_degrees else None):
            import pyproj

            # Degrees and Web Mercator units are not ground metres, so the size is measured on the ellipsoid.
            lon, lat = frame.to_crs(np.divide(self.shape[::-1], 2) + np.array([[1, 0], [0, 0], [0, 1]])).T
            size_x_m, size_y_m = pyproj.Geod(ellps="WGS84").line_lengths(lon, lat)
        if not (0 < size_x_m < math.inf and 0 < size_y_m < math.inf):
            raise GraphError(f"its georeference gives an invalid pixel size of {size_x_m:g} x {size_y_m:g} m")
        # Rounding removes the projection's scale error, which would otherwise cause resampling and blur.
        size_x_m, size_y_m = (float(f"{size_m:.{_PIXEL_SIZE_SIGNIFICANT_DIGITS}g}") for size_m in (size_x_m, size_y_m))
        return size_x_m, size_y_m


def read_grid(raster: Any) -> RasterGrid:
    """Read the grid of a dataset from `open_raster`.

    The transform comes from the file, its world file or its ground control points, and the CRS from the file or a
    ``.prj`` file beside it.
    """
    path, crs, transform = Path(raster.files[0]), raster.crs, raster.transform
    if transform.is_identity:
        control_points, crs = raster.gcps
        transform = _fit_transform(control_points) if control_points else None
    if transform is not None and not crs:
        crs = _read_prj_file(path)
    if transform is None or (not crs and _is_placeholder(transform)):
        orientation = _EXIF_ORIENTATIONS.get(_read_orientation_tag(raster, path), _UPRIGHT)
        return RasterGrid(orientation.transpose_shape(raster.shape), orientation=orientation)
    if crs and crs.to_wkt().startswith(("LOCAL_CS", "ENGCRS")):
        return RasterGrid(raster.shape, None, transform[:6], local_crs=crs.to_wkt(), unit_m=crs.units_factor[1])
    return RasterGrid(raster.shape, crs.to_string() if crs else None, transform[:6])


def _is_placeholder(transform: Any) -> bool:
    """Return whether `transform` only numbers the pixels, as GIS tools write for an image without a georeference."""
    return (transform.a, transform.b, transform.d, abs(transform.e)) == (1, 0, 0, 1) and abs(transform.c) < 1


def _fit_transform(control_points: list[Any]) -> Any:
    """Return the least-squares affine transform of ground control points, as a `rasterio.Affine`."""
    import rasterio

    pixels = np.array([(point.col, point.row, 1) for point in control_points], float)
    positions = np.array([(point.x, point.y) for point in control_points], float)
    if not (np.isfinite(pixels).all() and np.isfinite(positions).all()):
        raise GraphError("its ground control points are not finite")
    coefficients, _, rank, _ = np.linalg.lstsq(pixels, positions)
    if rank < 3 or np.linalg.matrix_rank(positions - positions[0]) < 2:
        raise GraphError(f"its {len(pixels)} ground control points are collinear, so they define no transform")
    residual_px = np.hypot(*((pixels @ coefficients - positions) @ np.linalg.pinv(coefficients[:2])).T).max()
    if residual_px > _MAX_CONTROL_POINT_RESIDUAL_PX:
        raise GraphError(
            f"its ground control points deviate from an affine transform by {residual_px:.1f} px, which exceeds the "
            f"limit of {_MAX_CONTROL_POINT_RESIDUAL_PX:g} px; rectify it with gdalwarp"
        )
    return rasterio.Affine(*coefficients.T.ravel().tolist())


def _read_prj_file(path: Path) -> Any:
    """Return the CRS in the ``.prj`` file beside `path`, which GDAL does not read for these formats, or None."""
    from rasterio.crs import CRS

    prj_path = next(filter(Path.is_file, (path.with_suffix(".prj"), path.with_suffix(".PRJ"))), None)
    return prj_path and CRS.from_wkt(prj_path.read_text(encoding="utf-8-sig", errors="replace"))


def _read_orientation_tag(raster: Any, path: Path) -> str:
    """Return the EXIF orientation as text. GDAL reports it only for JPEG."""
    if raster.driver not in ("PNG", "WEBP", "GTiff"):
        return str(raster.tags().get("EXIF_Orientation"))
    from PIL import Image, PngImagePlugin, TiffImagePlugin, WebPImagePlugin

    # Unlike `Image.open` and `getexif`, these calls accept any size and sample type, and decode no pixels.
    tags: Any = Image.Exif()
    try:
        with path.open("rb") as file:
            if raster.driver == "GTiff":
                header = file.read(16)
                is_bigtiff = _BIGTIFF_VERSION in header[2:4]
                # Pillow recognizes BigTIFF only by its little-endian signature.
                signature = b"II+\0" + header[4:] if is_bigtiff else header[:8]
                tags = TiffImagePlugin.ImageFileDirectory_v2(signature, prefix=header[:2])
                file.seek(tags.next)
                tags.load(file)
            else:
                image_type = PngImagePlugin.PngImageFile if raster.driver == "PNG" else WebPImagePlugin.WebPImageFile
                tags.load(image_type(file).info.get("exif", b""))
    except (SyntaxError, ValueError, OSError, struct.error) as error:
        raise GraphError(f"its metadata is invalid: {error}") from error
    return str(tags.get(_ORIENTATION_TAG))
