"""Converting an image and its mask or graph file into a tile."""

from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveInt, field_validator

from roadbench._utils.typing import Pixels
from roadbench.datasets.base import TileEntry
from roadbench.datasets.cache import ConvertedTile, TileSource, ensure_temporary_directory, load_tile
from roadbench.datasets.no_data import clip_to_valid_pixels
from roadbench.errors import DatasetError
from roadbench.formats import read_graph
from roadbench.formats.masks import MASK_SUFFIXES, read_aligned_mask, read_label_mask
from roadbench.formats.raster import RasterReader, is_georeferenced, open_raster
from roadbench.formats.raster_grid import read_grid
from roadbench.formats.scaling import UNNAMED_CRS, get_reading
from roadbench.formats.source import ReadOptions
from roadbench.graph import Georeference, RoadGraph
from roadbench.graph.base import MAX_COORDINATE_M
from roadbench.graph.clipping import clip_graph, is_within_box
from roadbench.plugin import Settings
from roadbench.plugin.leaks import Footprint

MASK_LABELS_NOTE = "The true graphs are traced from masks."

_CONVERSION_VERSION = 2  # Increment this when `_convert_tile` or the tracing of masks changes.
_MIN_INSIDE_FRACTION = 0.9  # Of the length of labels in metres.


class MaskSettings(Settings):
    """Settings of the datasets whose labels are masks."""

    mask_values: tuple[int, ...] | None = None
    """The values that are road in a mask of several classes, such as 3 or 3,7."""
    threshold: float | None = None
    """The value, in the mask's own range, at or above which a pixel is road."""
    band: PositiveInt | None = None
    """The band or page of the masks that holds the roads, counted from 1."""

    @field_validator("mask_values", mode="before")
    @classmethod
    def _parse_mask_values(cls, value: Any) -> Any:
        return value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value

    def get_read_options(self) -> ReadOptions:
        """Return the settings that select the roads in a label file."""
        return ReadOptions(**{field.name: getattr(self, field.name, None) for field in fields(ReadOptions)})


class LabelSettings(MaskSettings):
    """Settings of the datasets whose labels are masks or vector files."""

    layer: str | None = None
    """The layer of the vector labels that holds the roads."""
    where: str | None = None
    """An SQL filter on the attributes of the vector labels, such as highway <> 'footway'."""


def create_image_source(
    tile_id: str, image_path: Path, label_path: Path, pixel_size_m: float, options: ReadOptions
) -> TileSource:
    """Create the source of a tile whose labels are in image pixels or in map coordinates."""
    given_options = sorted((name, value) for name, value in asdict(options).items() if value is not None)
    convert, key = partial(_convert_tile, pixel_size_m, options), f"folder {_CONVERSION_VERSION} {given_options}"
    return TileSource(tile_id, (image_path, label_path), convert, key, pixel_size_m)


def create_mask_entry(
    tile_id: str, image_path: Path | None, mask_path: Path | None, pixel_size_m: float, options: ReadOptions
) -> TileEntry:
    """Create the entry of a benchmark tile that is labelled by a mask. A missing file is None."""
    if mask_path is None:
        return TileEntry(tile_id)
    if image_path is None:
        return TileEntry(tile_id, partial(read_label_mask, mask_path, pixel_size_m, options))
    source = create_image_source(tile_id, image_path, mask_path, pixel_size_m, options)
    load_graph, load_unclipped = (partial(_load_graph, source, is_clipped) for is_clipped in (True, False))
    return TileEntry(tile_id, load_graph, source, load_unclipped)


def read_pixels(path: Path) -> Pixels:
    """Read an image as RGB at its native resolution, in windows if it is large."""
    with open_raster(path) as raster:
        return RasterReader(raster, source_pixel_size_m=1.0).read_full_image(ensure_temporary_directory())[0]


def read_footprint(path: Path) -> Footprint | None:
    """Read the footprint of an image from its header. Return None if it is not georeferenced."""
    with open_raster(path) as raster:
        return _get_footprint(raster)


def _get_footprint(raster: Any) -> Footprint | None:
    grid = read_grid(raster)
    if grid.transform is None:
        return None
    footprint = Footprint(Georeference(grid.crs or UNNAMED_CRS, grid.transform), grid.shape, 1.0)
    # Without a CRS, a transform with the origin at the image's corner states only a pixel size.
    return None if grid.crs is None and not footprint.get_corners(0).any(axis=1).all() else footprint


def _load_graph(source: TileSource, is_clipped: bool) -> RoadGraph:
    tile = load_tile(source)
    return tile.graph if is_clipped else tile.unclipped_graph


def _convert_tile(pixel_size_m: float, options: ReadOptions, image_path: Path, label_path: Path) -> ConvertedTile:
    """Read the image at `pixel_size_m`, and its labels in the same frame, clipped to its valid pixels."""
    with open_raster(image_path) as raster:
        reader = RasterReader(raster, pixel_size_m, None if is_georeferenced(raster) else pixel_size_m)
        (image, is_valid), footprint = reader.read_full_image(ensure_temporary_directory()), _get_footprint(raster)
    height_m, width_m = (size_px * pixel_size_m for size_px in reader.shape)
    if label_path.suffix.lower() in MASK_SUFFIXES:
        graph = read_aligned_mask(label_path, image_path, (width_m, height_m), options)
    else:
        graph = read_graph(label_path, pixel_size_m=1.0, options=options)
        if graph.georeference is None:
            graph = _scale_labels(graph, reader.source_shape, (width_m, height_m), footprint)
        elif reader.georeference is None and not graph.georeference.is_tile_frame:
            raise DatasetError(
                f"{label_path} is in map coordinates, but {image_path.name} has no georeference. "
                "Use a GeoTIFF, or save the labels in pixel coordinates."
            )
    if reader.georeference is not None:
        graph = graph.to_frame(reader.georeference)
    clipped = clip_graph(graph, (0, 0, width_m, height_m))
    if clipped.is_empty and not graph.is_empty:
        raise DatasetError(f"All roads of {label_path} lie outside its image. Check the file's coordinates.")
    return ConvertedTile(image, clip_to_valid_pixels(clipped, image, is_valid, pixel_size_m), clipped, footprint)


def _scale_labels(
    graph: RoadGraph, shape: tuple[int, int], size_m: tuple[float, float], footprint: Footprint | None
) -> RoadGraph:
    """Convert labels that have no georeference to the frame of their image, of `shape` pixels and `size_m`."""
    scale_xy_m, box_m = (size_m[0] / shape[1], size_m[1] / shape[0]), (0, 0, *size_m)
    from_pixels = graph.transformed(scale_xy_m)
    if footprint is not None and clip_graph(from_pixels, box_m).is_empty:  # They may be in the image's own CRS.
        nodes_px = footprint.frame.from_crs(graph.nodes, footprint.frame.crs)
        if np.abs(nodes_px).max(initial=0) < MAX_COORDINATE_M:
            return RoadGraph(nodes_px * scale_xy_m, graph.edges)
    if not get_reading(graph).is_scale_stated:
        return from_pixels
    # `write_graph` declares metres, also if a script gave it pixels. Those overflow the image when read as metres.
    is_overflowing = clip_graph(graph, box_m).length_m < _MIN_INSIDE_FRACTION * graph.length_m
    return from_pixels if is_overflowing and is_within_box(from_pixels.nodes, box_m).all() else graph.transformed()
