"""Compositing georeferenced images on shared pixel grids, so that each ground position has one pixel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from roadbench._utils.filesystem import create_temporary_memmap
from roadbench._utils.typing import Floats, Pixels
from roadbench.datasets.cache import ensure_temporary_directory
from roadbench.datasets.no_data import detect_no_data
from roadbench.datasets.spatial_split import label_touching_footprints
from roadbench.errors import DatasetError, format_truncated_list
from roadbench.formats.raster import MAX_PIXELS, RasterReader, open_raster
from roadbench.formats.raster_grid import read_grid
from roadbench.graph import Georeference
from roadbench.plugin.leaks import Footprint

MISSING, FILL, VALID = range(3)
"""The states of a pixel, in rising precedence. `FILL` is untagged no-data, such as a white collar."""

_STRIP_PIXEL_COUNT = 2048**2
_WARP_BLOCK_PX = 512  # Within a block, a bilinear map approximates any reprojection to a few centimetres.
_WARP_MARGIN_PX = 2
_ALIGNMENT_TOLERANCE_PX = 0.01
_MAX_SCALE_ERROR = 0.05


@dataclass(frozen=True)
class Window:
    """A rectangle of pixels. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def enclose(cls, xy_px: Floats, margin_px: int = 0) -> "Window":
        """Return the smallest window that contains the points `xy_px`, expanded by `margin_px`."""
        low = np.floor(xy_px.min(axis=0) + _ALIGNMENT_TOLERANCE_PX) - margin_px
        high = np.ceil(xy_px.max(axis=0) - _ALIGNMENT_TOLERANCE_PX) + margin_px
        return cls(*map(int, low), *map(int, high))

    @property
    def shape(self) -> tuple[int, int]:
        """The (height, width), with 0 for an inverted side."""
        return max(self.bottom - self.top, 0), max(self.right - self.left, 0)

    @property
    def pixel_count(self) -> int:
        """The area."""
        return math.prod(self.shape)

    @property
    def corners(self) -> Floats:
        """The (x, y) corners, counterclockwise from the top left."""
        left, top, right, bottom = self.left, self.top, self.right, self.bottom
        return np.array([[left, top], [left, bottom], [right, bottom], [right, top]], float)

    def intersect(self, other: "Window") -> "Window":
        """Return the common part, which may have no pixels."""
        left, top = max(self.left, other.left), max(self.top, other.top)
        return Window(left, top, min(self.right, other.right), min(self.bottom, other.bottom))

    def get_slices(self, parent: "Window") -> tuple[slice, slice]:
        """Return the rows and columns of this window in an array that covers `parent`."""
        top, left = self.top - parent.top, self.left - parent.left
        return slice(top, top + self.shape[0]), slice(left, left + self.shape[1])


@dataclass(frozen=True)
class SceneImage:
    """An image file, and its footprint after resampling to the scene's pixel size."""

    path: Path
    footprint: Footprint
    source_pixel_size_m: float

    @property
    def window(self) -> Window:
        """All of its resampled pixels."""
        return Window(0, 0, self.footprint.shape[1], self.footprint.shape[0])


@dataclass(frozen=True)
class Grid:
    """The pixel grid of the largest of a group of touching images, extended over the whole group.

    Attributes
    ----------
    images
        In descending precedence.
    frame
        The map from the grid's pixels to a CRS.
    window
        The pixels that enclose `images`.
    """

    name: str
    images: tuple[SceneImage, ...]
    frame: Georeference
    window: Window

    def get_tile_frame(self, window: Window, pixel_size_m: float) -> Georeference:
        """Return the frame of metres from the top-left corner of `window`."""
        a, b, _, d, e, _ = self.frame.transform
        ((c, f),) = self.frame.to_crs(window.corners[:1], self.frame.crs)
        return Georeference(self.frame.crs, (a, b, c, d, e, f)).rescale((pixel_size_m, pixel_size_m))


def transform_points(xy: Floats, source: Georeference, target: Georeference) -> Floats:
    """Transform (n, 2) `xy` from the frame `source` to the frame `target`."""
    return target.from_crs(source.to_crs(xy, source.crs), source.crs)


def inspect_images(
    paths: Sequence[Path], pixel_size_m: float, bands: Sequence[int] | None
) -> tuple[list[SceneImage], list[str]]:
    """Return the georeferenced imagery among `paths`, and notes on the other files."""
    images_by_colour: dict[bool, list[SceneImage]] = {True: [], False: []}
    unlocated_paths = []
    for path in paths:
        with open_raster(path) as raster:
            if (grid := read_grid(raster)).transform is None:
                unlocated_paths.append(path)
                continue
            if grid.crs is None:
                raise DatasetError(
                    f"{path} has a transform but no CRS that locates it on the globe. "
                    "Assign one with `gdal_edit -a_srs`, or save it in a .prj file of the same name."
                )
            has_colour = raster.count > 2 or raster.colorinterp[0].name == "palette"
            reader = RasterReader(raster, pixel_size_m, bands=bands if has_colour else None)
            assert reader.georeference is not None
            footprint = Footprint(reader.georeference, reader.shape, pixel_size_m)
            images_by_colour[has_colour].append(SceneImage(path, footprint, max(grid.measure_pixel_size_m())))
    if not (images := images_by_colour[True] or images_by_colour[False]):
        raise DatasetError(
            f"The dataset scene needs georeferenced images, but these have no georeference: "
            f"{format_truncated_list(unlocated_paths)}. Use GeoTIFFs, or --dataset folder for labels in pixels."
        )
    # Beside colour imagery, a raster of one band is an elevation model, a mask or a prediction.
    single_band_paths = [image.path for image in images_by_colour[False] if images_by_colour[True]]
    ignored = {"without a georeference": unlocated_paths, "of one band beside colour imagery": single_band_paths}
    return images, [
        f"Rasters {cause} were left out: {format_truncated_list(path.name for path in ignored_paths)}."
        for cause, ignored_paths in ignored.items()
        if ignored_paths
    ]


def create_grids(images: Sequence[SceneImage], max_gap_px: float) -> list[Grid]:
    """Create one grid for each group of `images` that are at most `max_gap_px` apart."""
    pixel_size_m = images[0].footprint.pixel_size_m
    # Resolution beyond the scene's pixel size is no advantage, and the larger image causes fewer seams.
    images = sorted(images, key=lambda item: (max(item.source_pixel_size_m, pixel_size_m), -item.window.pixel_count))
    groups: dict[int, list[SceneImage]] = {}
    labels = label_touching_footprints([image.footprint for image in images], max_gap_px / 2 + 1)
    for label, image in zip(labels.tolist(), images, strict=True):
        groups.setdefault(label, []).append(image)
    grids: dict[str, Grid] = {}
    for group in groups.values():
        reference = max(group, key=lambda image: image.window.pixel_count)
        frame, name = _get_pixel_frame(reference), reference.path.stem
        corners = [transform_points(image.window.corners, _get_pixel_frame(image), frame) for image in group]
        for image, image_corners in zip(group, corners, strict=True):
            sides_px = np.hypot(*np.diff(image_corners[:3], axis=0).T)
            if np.abs(sides_px - image.window.shape).max() > _MAX_SCALE_ERROR * max(image.window.shape) + 1:
                raise DatasetError(
                    f"The scale of {reference.path.name}'s CRS is off by more than {_MAX_SCALE_ERROR:.0%} at "
                    f"{image.path.name}. Reproject the images to a CRS that suits the whole area, such as UTM."
                )
        while name.lower() in grids:
            name += f"_{len(grids)}"
        grids[name.lower()] = Grid(name, tuple(group), frame, Window.enclose(np.concatenate(corners)))
    return list(grids.values())


def allocate_mosaics(windows: Sequence[Window]) -> list[Pixels]:
    """Return a (height, width, 4) array of zeros for each of `windows`, all in one temporary file."""
    sizes = [window.pixel_count for window in windows]
    if sum(sizes) > MAX_PIXELS:
        raise DatasetError(
            f"The scene spans {sum(sizes):,} pixels, which exceeds the limit of {MAX_PIXELS:,}. "
            "Restrict it with dataset.area or dataset.images."
        )
    pixels = np.asarray(create_temporary_memmap((sum(sizes), 4), np.uint8, ensure_temporary_directory()))
    parts = np.split(pixels, np.cumsum(sizes)[:-1])
    return [part.reshape(*window.shape, 4) for part, window in zip(parts, windows, strict=True)]


def composite_image(
    image: SceneImage, bands: Sequence[int] | None, frame: Georeference, window: Window, mosaic: Pixels
) -> None:
    """Write `image` into `mosaic`, wherever its pixels have a higher state.

    `mosaic` holds the red, green, blue and state of `window`, whose pixels are in `frame`.
    """
    image_frame = _get_pixel_frame(image)
    target = Window.enclose(_transform_outline(image.window, image_frame, frame)).intersect(window)
    if not target.pixel_count:
        return
    source = Window.enclose(_transform_outline(target, frame, image_frame), _WARP_MARGIN_PX).intersect(image.window)
    if not source.pixel_count:
        return
    layer = _read_layer(image, bands, source)
    for top, left in product(
        range(target.top, target.bottom, _WARP_BLOCK_PX), range(target.left, target.right, _WARP_BLOCK_PX)
    ):
        block = Window(left, top, left + _WARP_BLOCK_PX, top + _WARP_BLOCK_PX).intersect(target)
        pixels = _warp_block(layer, source, transform_points(block.corners, frame, image_frame), block.shape)
        output = mosaic[block.get_slices(window)]
        # As one 32-bit word per pixel, the masked copy is several times faster.
        np.copyto(output.view(np.uint32), pixels.view(np.uint32), where=pixels[..., 3:] > output[..., 3:])


def _get_pixel_frame(image: SceneImage) -> Georeference:
    return image.footprint.frame.rescale((1 / image.footprint.pixel_size_m,) * 2)


def _transform_outline(window: Window, source: Georeference, target: Georeference) -> Floats:
    """Transform points along the border of `window`, whose sides may be curved in `target`."""
    corners = window.corners
    points = np.linspace(corners, np.roll(corners, 1, axis=0), max(window.shape) // _WARP_BLOCK_PX + 2)
    return transform_points(points.reshape(-1, 2), source, target)


def _read_layer(image: SceneImage, bands: Sequence[int] | None, window: Window) -> Pixels:
    """Read the colours and states of `window` in strips, in the order in which JPEG and PNG decode."""
    (layer,), (height, width) = allocate_mosaics([window]), window.shape
    strip_height = max(_STRIP_PIXEL_COUNT // width, 1)
    strips = [np.s_[top : min(top + strip_height, height)] for top in range(0, height, strip_height)]
    with open_raster(image.path) as raster:
        reader = RasterReader(raster, image.footprint.pixel_size_m, bands=bands)
        for rows in strips:
            pixels, is_valid = reader.read(
                slice(window.top + rows.start, window.top + rows.stop), slice(window.left, window.right)
            )
            layer[rows, :, :3], layer[rows, :, 3] = pixels, is_valid
    is_valid = layer[..., 3].view(bool)
    is_no_data, step = detect_no_data(layer[..., :3], is_valid, image.footprint.pixel_size_m)
    for rows in strips:
        is_fill = is_no_data[np.arange(rows.start, rows.stop) // step].repeat(step, axis=1)[:, :width]
        layer[rows, :, 3] *= np.where(is_fill, np.uint8(FILL), np.uint8(VALID))
    return layer


def _warp_block(layer: Pixels, window: Window, corners: Floats, shape: tuple[int, int]) -> Pixels:
    """Resample the quadrilateral `corners` of `layer`, which covers `window`, to `shape`."""
    from PIL import Image

    enclosing = Window.enclose(corners)
    is_aligned = enclosing.shape == shape and np.abs(corners - enclosing.corners).max() <= _ALIGNMENT_TOLERANCE_PX
    if is_aligned and enclosing.intersect(window) == enclosing:
        return layer[enclosing.get_slices(window)]
    if not (part := Window.enclose(corners, _WARP_MARGIN_PX).intersect(window)).pixel_count:
        return np.zeros((*shape, 4), np.uint8)
    pixels, quad = layer[part.get_slices(window)], (corners - part.corners[0]).ravel().tolist()

    def resample(values: Pixels, resampling: Any) -> Pixels:
        return np.asarray(Image.fromarray(values).transform(shape[::-1], Image.Transform.QUAD, quad, resampling))

    colours = resample(pixels[..., :3], Image.Resampling.BILINEAR)
    return np.dstack((colours, resample(pixels[..., 3], Image.Resampling.NEAREST)))
