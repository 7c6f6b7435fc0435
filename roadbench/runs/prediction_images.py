"""A user's imagery at the scale and with the colour stretch that a run was trained at, and where it has data."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from roadbench._utils.typing import Bools, Pixels
from roadbench.datasets.spacenet.chips import convert_chip_image, group_chips
from roadbench.errors import FormatError
from roadbench.formats.footprints import trace_valid_area
from roadbench.formats.frame_detection import SPACENET_CHIP_PX, SPACENET_TILE_PX
from roadbench.formats.raster import RasterReader, is_georeferenced, open_raster
from roadbench.graph import Georeference, RoadGraph
from roadbench.graph.geometry import compact_graph, filter_nodes, subdivide_edges
from roadbench.graph.simplify import simplify_graph

_SPACENET_DATASETS = ("spacenet", "spacenet-sat2graph")
_CHIP_SIDE_DEG = 0.00351
_CHIP_RELATIVE_TOLERANCE = 1e-3  # Some chips have one more row or column.
_CHIP_NAME_PATTERN = re.compile(r"AOI_\d+_[a-z]+_", re.IGNORECASE)
_RGB_BAND_COUNTS = (3, 4)
_MASK_SAMPLE_SPACING_PX = 2
_COLLINEAR_TOLERANCE_M = 1e-6


@dataclass(frozen=True, eq=False)
class PredictionImage:
    """The (height, width, 3) `pixels` of the file `path` at the run's scale. `valid_mask` is False on nodata."""

    path: Path
    pixels: Pixels
    valid_mask: Bools
    pixel_size_m: float
    georeference: Georeference | None

    def clip_to_valid_pixels(self, graph: RoadGraph) -> RoadGraph:
        """Remove the parts of `graph` that lie on nodata pixels."""
        subdivided = subdivide_edges(graph, _MASK_SAMPLE_SPACING_PX * self.pixel_size_m)
        max_xy = np.array(self.valid_mask.shape[::-1]) - 1
        columns, rows = (subdivided.nodes / self.pixel_size_m).astype(int).clip(0, max_xy).T
        if (is_valid := self.valid_mask[rows, columns]).all():
            return graph
        clipped = filter_nodes(subdivided, is_valid)
        return simplify_graph(compact_graph(clipped.nodes, clipped.edges), _COLLINEAR_TOLERANCE_M)

    def trace_footprint(self) -> Any:
        """Return the shapely polygons of the valid pixels, in metres."""
        import shapely

        return shapely.transform(trace_valid_area(self.valid_mask), lambda xy_px: xy_px * self.pixel_size_m)


class _ChipReader(RasterReader):
    """A SpaceNet chip, with the pixels that the ``spacenet`` dataset makes of its `product_paths`."""

    def __init__(self, raster: Any, pixel_size_m: float, source_pixel_size_m: float, product_paths: list[Path]) -> None:
        super().__init__(raster, pixel_size_m, source_pixel_size_m)
        self._product_paths = product_paths

    def read_full_image(self, temporary_directory: Path) -> tuple[Pixels, Bools]:
        return convert_chip_image(*self._product_paths)[0], self.read()[1]


@contextmanager
def open_prediction_image(
    path: Path, dataset_name: str, run_pixel_size_m: float, pixel_size_m: float | None, bands: Sequence[int] | None
) -> Iterator[RasterReader]:
    """Open the image `path` for a run that was trained on `dataset_name`. The last parameters are `predict`'s.

    SpaceNet's tiles are 400 px at a nominal 1 m/px, although a chip is about 315 x 390 m. A run on them therefore
    gets SpaceNet's imagery at that nominal scale, unless `pixel_size_m` is given.
    """
    with open_raster(path) as raster:
        if pixel_size_m is None and dataset_name in _SPACENET_DATASETS:
            if _is_chip(path, raster):
                yield _open_chip(path, raster, run_pixel_size_m, bands)
                return
            pixel_size_m = _get_mosaic_pixel_size_m(raster)
        if run_pixel_size_m != 1 and pixel_size_m is None and not is_georeferenced(raster):
            raise FormatError(
                f"{path} has no georeference, and the run was trained at {run_pixel_size_m:g} m/px. Pass --pixel-size."
            )
        yield RasterReader(raster, run_pixel_size_m, pixel_size_m, bands)


def _open_chip(path: Path, raster: Any, pixel_size_m: float, bands: Sequence[int] | None) -> RasterReader:
    nominal_size_m = SPACENET_TILE_PX / raster.width
    if bands is None and (product_paths := _find_chip_products(path, raster)):
        return _ChipReader(raster, pixel_size_m, nominal_size_m, product_paths)
    return RasterReader(raster, pixel_size_m, nominal_size_m, bands)


def _is_chip(path: Path, raster: Any) -> bool:
    """Return whether an image has a chip's footprint or, without a georeference, a chip's name and size."""
    if is_georeferenced(raster):  # No image in a projected CRS is a few millimetres wide, so this implies degrees.
        return _are_close((raster.res[0] * raster.width, raster.res[1] * raster.height), _CHIP_SIDE_DEG)
    return bool(_CHIP_NAME_PATTERN.search(path.name)) and _are_close(raster.shape, SPACENET_CHIP_PX)


def _get_mosaic_pixel_size_m(raster: Any) -> float | None:
    """Return the nominal pixel size of a crop or a mosaic of chips, or None if `raster` is not on their grid."""
    return SPACENET_TILE_PX / SPACENET_CHIP_PX if _are_close(raster.res, _CHIP_SIDE_DEG / SPACENET_CHIP_PX) else None


def _are_close(values: Sequence[float], expected: float) -> bool:
    return all(math.isclose(value, expected, rel_tol=_CHIP_RELATIVE_TOLERANCE) for value in values)


def _find_chip_products(path: Path, raster: Any) -> list[Path]:
    """Return the arguments of `convert_chip_image`: an RGB chip, or a panchromatic one and its multispectral file."""
    if raster.count in _RGB_BAND_COUNTS:
        return [path]
    if raster.count == 1 and (number := re.search(r"img\d+$", path.stem)):
        pattern, directory = f"*{number[0]}.tif*", path.absolute().parent
        siblings = (*directory.glob(pattern), *directory.parent.glob(f"*/{pattern}"))
        candidates = [path, *(sibling for sibling in siblings if "rgb" not in sibling.name.lower())]
        chips = group_chips((candidate.name, candidate) for candidate in candidates).values()
        return next((products for _, products in chips if path in products), [])
    return []
