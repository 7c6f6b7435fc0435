"""Road masks as graph files: traced on reading, rasterized on writing."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from roadbench._utils.typing import Bools, Floats
from roadbench.errors import FormatError, GraphError
from roadbench.formats.mask_bands import FRAME_TAG, MAX_MASK_PIXELS, MaskBand, read_mask_band
from roadbench.formats.metadata import parse_georeference_json, serialize_georeference_json
from roadbench.formats.raster import IMAGE_SUFFIXES, open_raster
from roadbench.formats.raster_grid import RasterGrid, read_grid
from roadbench.formats.source import GraphSource, ReadOptions, SharedReadOptions, StatedCoordinates
from roadbench.graph import RoadGraph

if TYPE_CHECKING:
    from roadbench.graph.mask_values import RoadMap

MASK_SUFFIXES = (*IMAGE_SUFFIXES, ".npy")
MASK_DRIVERS = {".png": "PNG", ".tif": "GTiff", ".tiff": "GTiff"}
"""The GDAL driver for each writable suffix."""

_LINE_WIDTH_PX = 3.0
_MIN_IMAGE_COVERAGE = 0.9
_MIN_VALID_PIXELS_PER_ROAD_PIXEL = 2
_UNNAMED_CRS = "unnamed"  # Frames with equal CRS names are related without reprojection.


def read_mask_source(path: Path, options: ReadOptions) -> GraphSource:
    """Read a mask, and what it states about its coordinates."""
    mask = read_mask_band(path, options)
    road_map = _interpret_band(mask, options)
    create_source = partial(
        GraphSource, description=road_map.description, is_8_bit_probability=road_map.is_8_bit_probability
    )
    if (frame_json := _get_frame_json(mask)) is not None:
        stated = StatedCoordinates(unit="m", frame=parse_georeference_json(frame_json))
        return create_source(_trace_pixels(road_map, 1.0), stated)
    return create_source(
        partial(_trace_pixels, road_map),
        mask.grid.to_stated_coordinates(),
        compute_valid_mask=partial(_compute_valid_mask, mask, road_map),
    )


def read_label_mask(path: Path, pixel_size_m: float, options: ReadOptions) -> RoadGraph:
    """Trace the labels of a tile that has no image, in metres at `pixel_size_m`."""
    with _prefix_errors(path):
        return _trace_labels(read_mask_band(path, options), pixel_size_m, options).transformed(pixel_size_m)


def read_aligned_mask(
    mask_path: Path, image_path: Path, size_m: tuple[float, float], options: ReadOptions
) -> RoadGraph:
    """Trace the labels of an image.

    If both files have a transform, those relate them. Otherwise they must have equal sizes, and correspond pixel
    for pixel as they are displayed.

    Parameters
    ----------
    mask_path, image_path
        The files.
    size_m
        The (width, height) of the upright image in the frame of the result.
    options
        The selection of road pixels.

    Returns
    -------
    RoadGraph
        The centrelines in metres from the image's top-left corner, clipped to it, without a georeference.

    Raises
    ------
    FormatError
        If the mask is ambiguous or does not cover the image.
    """
    from roadbench.graph.clipping import clip_graph

    with open_raster(image_path) as raster:
        image_grid = read_grid(raster)
    with _prefix_errors(mask_path):
        mask = read_mask_band(mask_path, options)
        grid, (height, width) = mask.grid, mask.grid.shape
        default_crs = image_grid.crs or grid.crs or _UNNAMED_CRS
        image_frame = image_grid.create_frame(*size_m, default_crs)
        pixel_frame = grid.create_frame(width, height, default_crs)
        if image_frame is None or pixel_frame is None or grid == image_grid:
            mask, scale_xy_m = _match_image_shape(mask, image_grid), np.divide(size_m, image_grid.shape[::-1])
            return _trace_labels(mask, float(scale_xy_m.mean()), options).transformed(scale_xy_m)
        corners_px = np.array([(0, 0), (width, 0), (width, height), (0, height)], float)
        corners_m = image_frame.from_crs(pixel_frame.to_crs(corners_px, image_frame.crs), image_frame.crs)
        graph = _trace_labels(mask, math.sqrt(_measure_footprint_m2(corners_m, size_m) / (width * height)), options)
        graph = RoadGraph(graph.nodes, graph.edges, pixel_frame).to_frame(image_frame)
        return clip_graph(RoadGraph(graph.nodes, graph.edges), (0, 0, *size_m))


def write_mask_graph(graph: RoadGraph, path: Path, shape: tuple[int, int] | None = None) -> None:
    """Rasterize `graph` at 1 m/px. `shape` is (height, width), and defaults to the maximum node coordinates."""
    import rasterio

    if (min_coordinate := graph.nodes.min(initial=0)) < -_LINE_WIDTH_PX and shape is None:
        raise FormatError(
            f"a mask cannot represent negative coordinates; got {min_coordinate:g}. "
            "Specify the mask size to crop the graph."
        )
    width, height = shape[::-1] if shape else (max(math.ceil(end), 1) for end in graph.nodes.max(axis=0, initial=0))
    if width * height > MAX_MASK_PIXELS:
        raise FormatError(f"a {width} x {height} px mask exceeds the limit of {MAX_MASK_PIXELS:,} pixels.")
    profile: dict[str, Any] = {"driver": MASK_DRIVERS[path.suffix.lower()]}
    if profile["driver"] == "PNG":
        profile["write_metadata_as_text"] = "YES"
    else:
        profile["compress"] = "deflate"
        if frame := graph.georeference:
            profile |= {"crs": frame.crs, "transform": rasterio.Affine(*frame.transform)}
    # Without PAM, GDAL writes no .aux.xml file beside the mask.
    with warnings.catch_warnings(), rasterio.Env(GDAL_PAM_ENABLED="NO"):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path, "w", width=width, height=height, count=1, dtype="uint8", **profile) as raster:
            if graph.unit == "m":
                raster.update_tags(**{FRAME_TAG: f"{width}x{height} {serialize_georeference_json(graph)}"})
            raster.write(graph.to_mask((height, width), width_px=_LINE_WIDTH_PX) * np.uint8(255), 1)


def _get_frame_json(mask: MaskBand) -> str | None:
    """Return the georeference that `write_mask_graph` stored, unless the mask has since been resized or warped."""
    size, _, frame_json = (mask.frame_tag or "").partition(" ")
    if size != f"{mask.grid.shape[1]}x{mask.grid.shape[0]}":
        return None
    frame, transform = parse_georeference_json(frame_json), mask.grid.transform
    return frame_json if transform is None or (frame is not None and frame.transform == transform) else None


def _interpret_band(mask: MaskBand, options: ReadOptions) -> "RoadMap":
    from roadbench.graph.mask_statistics import FAINT_LIMIT
    from roadbench.graph.mask_values import RoadMap, interpret_mask

    has_value_options = options.mask_values is not None or options.threshold is not None
    is_8_bit_probability = options.is_8_bit_probability and mask.values.dtype == np.uint8 and not has_value_options
    if is_8_bit_probability and np.asarray(mask.values).max() < FAINT_LIMIT:
        return RoadMap(np.zeros(mask.values.shape, bool), "no road")
    return interpret_mask(
        mask.values,
        options.mask_values,
        options.threshold,
        nodata=mask.nodata,
        is_lossy=mask.is_lossy,
        are_options_shared=isinstance(options, SharedReadOptions),
    )


def _compute_valid_mask(mask: MaskBand, road_map: "RoadMap") -> Bools:
    """Return the pixels that are not nodata, or all pixels if the file uses nodata for its background."""
    values = np.asarray(mask.values)
    is_invalid = np.ma.getmaskarray(mask.values) | np.isnan(values) | (values == (mask.nodata or np.nan))
    is_valid: Bools = ~is_invalid | road_map.is_road
    has_background = np.count_nonzero(is_valid) > _MIN_VALID_PIXELS_PER_ROAD_PIXEL * np.count_nonzero(road_map.is_road)
    return is_valid if has_background else np.ones_like(is_valid)


def _trace_pixels(road_map: "RoadMap", pixel_size_m: float) -> RoadGraph:
    from roadbench.graph.mask_tracing import trace_road_map

    graph = trace_road_map(road_map, pixel_size_m)
    return RoadGraph(graph.nodes, graph.edges)


def _trace_labels(mask: MaskBand, pixel_size_m: float, options: ReadOptions) -> RoadGraph:
    """Trace ground truth in pixels. Soft labels are only thresholded: bridging and pruning would alter the truth."""
    from roadbench.graph.mask_values import MAX_ROAD_FRACTION

    road_map = replace(_interpret_band(mask, options), probabilities=None)
    if road_map.coverage > MAX_ROAD_FRACTION:
        raise FormatError(
            f"{road_map.coverage:.0%} of the mask is road, which exceeds the limit for labels of "
            f"{MAX_ROAD_FRACTION:.0%}. If its roads are dark, invert it; or set `mask_values` to the value of road."
        )
    return _trace_pixels(road_map, pixel_size_m)


def _match_image_shape(mask: MaskBand, image_grid: RasterGrid) -> MaskBand:
    """Return `mask` in the image's upright shape. A mask in its stored shape takes the image's orientation."""
    (height, width), (image_height, image_width) = mask.grid.shape, image_grid.shape
    if mask.grid.shape == image_grid.shape:
        return mask
    if image_grid.orientation.transpose_shape(mask.grid.shape) == image_grid.shape:
        return replace(mask, values=image_grid.orientation.apply(mask.values))
    raise FormatError(
        f"the mask is {width} x {height} px and its image is {image_width} x {image_height} px. "
        "Resize the mask to match, or georeference both."
    )


def _measure_footprint_m2(corners_m: Floats, image_size_m: tuple[float, float]) -> float:
    """Return the area within a mask's `corners_m`. Raise `FormatError` if it leaves part of the image unlabelled."""
    import shapely

    footprint, image_box = shapely.Polygon(corners_m), shapely.box(0, 0, *image_size_m)
    if (coverage := footprint.intersection(image_box).area / image_box.area) < _MIN_IMAGE_COVERAGE:
        raise FormatError(
            f"by their georeferences, the mask covers {coverage:.0%} of its image; the minimum is "
            f"{_MIN_IMAGE_COVERAGE:.0%}. Correct the mask's georeference, or crop the image."
        )
    return float(footprint.area)


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (FormatError, GraphError, OSError) as error:
        raise FormatError(str(error) if str(path) in str(error) else f"Cannot read {path}: {error}") from error
