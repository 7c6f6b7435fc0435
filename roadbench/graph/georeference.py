"""Transforms between a graph's frame and coordinate reference systems."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np

from roadbench._utils.typing import Floats
from roadbench.errors import GraphError

LON_LAT = "OGC:CRS84"
WGS84_NAMES = frozenset((LON_LAT, "EPSG:4326"))


@dataclass(frozen=True)
class Georeference:
    """The affine transform from a graph's (x, y) metres to a coordinate reference system.

    Parameters
    ----------
    crs
        Anything that pyproj accepts, such as ``"EPSG:4326"``. Axes are always east, then north.
    transform
        ``(a, b, c, d, e, f)``: east is ``a x + b y + c`` and north is ``d x + e y + f``.
    is_tile_frame
        Whether the origin is the corner of a real tile. If not, it was derived from the graph's extent,
        and the graph can be compared only with georeferenced graphs.
    """

    crs: str
    transform: tuple[float, ...]
    is_tile_frame: bool = True

    def __post_init__(self) -> None:
        values = tuple(float(value) for value in self.transform)
        if len(values) != 6:
            raise GraphError(f"transform={values} must have six numbers, (a, b, c, d, e, f).")
        if not np.isfinite(values).all():
            raise GraphError(f"transform={values} must hold only finite numbers.")
        if values[0] * values[4] == values[1] * values[3]:
            raise GraphError(f"transform={values} must be invertible, but its determinant is 0.")
        object.__setattr__(self, "transform", values)

    @classmethod
    def from_points(cls, points: Floats, crs: str) -> Self:
        """Create a north-up frame in true metres whose origin is the top-left corner of `points`, given in `crs`."""
        lon, lat = reproject(points, crs, LON_LAT).T
        # The circular mean stays near the points when they straddle the antimeridian.
        centre_lon = np.degrees(np.angle(np.exp(1j * np.radians(lon)).mean()))
        local_crs = f"+proj=tmerc +lat_0={lat.mean():.6f} +lon_0={centre_lon:.6f} +datum=WGS84 +units=m +type=crs"
        east, north = reproject(points, crs, local_crs).T
        return cls(local_crs, (1, 0, east.min(), 0, -1, north.max()), is_tile_frame=False)

    def measure_scale_m(self, size: tuple[float, float]) -> tuple[float, float]:
        """Return the true length of a unit step in x and in y, at the centre of a tile of `size` (width, height)."""
        centre = np.divide(size, 2)
        local_frame = self.from_points(self.to_crs(centre[None]), LON_LAT)
        right, middle, below = local_frame.from_crs(self.to_crs(centre + np.array([[1, 0], [0, 0], [0, 1]])))
        x_scale, y_scale = (float(f"{np.hypot(*(end - middle)):.4g}") for end in (right, below))
        return x_scale, y_scale

    def rescale(self, scale: tuple[float, float]) -> Self:
        """Return the frame of coordinates that were multiplied by `scale` (x, y)."""
        (x_scale, y_scale), (a, b, c, d, e, f) = scale, self.transform
        return type(self)(self.crs, (a / x_scale, b / y_scale, c, d / x_scale, e / y_scale, f))

    def rescale_to_metres(self, size: tuple[float, float]) -> Self:
        """Rescale the axes to true metres, as measured at the centre of a tile of `size` (width, height)."""
        return self.rescale(self.measure_scale_m(size))

    def to_crs(self, xy_m: Floats, crs: str = LON_LAT) -> Floats:
        """Transform (n, 2) `xy_m` from the graph's frame to `crs`."""
        matrix = np.reshape(self.transform, (2, 3))
        return reproject(xy_m @ matrix[:, :2].T + matrix[:, 2], self.crs, crs)

    def from_crs(self, points: Floats, crs: str = LON_LAT) -> Floats:
        """Transform (n, 2) `points` from `crs` to the graph's frame."""
        matrix = np.reshape(self.transform, (2, 3))
        offsets = reproject(points, crs, self.crs) - matrix[:, 2]
        if self.crs in WGS84_NAMES:  # Longitudes may run to 360, or cross the antimeridian.
            offsets[:, 0] -= 360 * np.round(offsets[:, 0] / 360)
        xy_m: Floats = offsets @ np.linalg.inv(matrix[:, :2]).T
        return xy_m


def reproject(points: Floats, source: str, target: str) -> Floats:
    """Transform (east, north) `points` from the CRS `source` to the CRS `target`."""
    if source == target or {source, target} == WGS84_NAMES or not len(points):
        return points
    transformed = np.column_stack(_get_transformer(source, target).transform(*points.T.tolist()))
    if not np.isfinite(transformed).all():
        raise GraphError(
            f"Cannot convert coordinates from {source} to {target}: some results are not finite. "
            f"Check that they are valid in {source} and cover one local area."
        )
    return transformed


@lru_cache(maxsize=32)
def parse_crs(crs: str) -> Any:
    """Return `crs` as a ``pyproj.CRS``. Raise `GraphError` if it is invalid."""
    import pyproj

    try:
        return pyproj.CRS.from_user_input(crs)
    except pyproj.exceptions.CRSError as error:
        raise GraphError(f"Cannot convert coordinates from crs={crs!r}: {error}") from error


@lru_cache(maxsize=32)
def _get_transformer(source: str, target: str) -> Any:
    import pyproj

    try:
        return pyproj.Transformer.from_crs(source, target, always_xy=True)
    except pyproj.exceptions.ProjError as error:
        raise GraphError(f"Cannot convert coordinates from {source} to {target}: {error}") from error
