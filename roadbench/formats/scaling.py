"""Conversion of one file's coordinates to metres. `relation` decides the scale of files that state none."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from roadbench.formats.degrees import (
    MIN_EVIDENCE_EDGE_COUNT,
    is_geographic,
    is_in_degrees,
    is_lon_lat,
    normalize_degrees,
)
from roadbench.formats.source import GraphSource, StatedCoordinates
from roadbench.graph import Georeference, RoadGraph
from roadbench.graph.georeference import LON_LAT, WGS84_NAMES, parse_crs
from roadbench.graph.reading import Reading

UNNAMED_CRS = "unnamed"
"""The system of a raster's transform that has no CRS. Its unit is taken to be the metre."""

_MAX_PIXEL_SIZE_DEG = 1e-3
_NO_READING = Reading()


def get_reading(graph: RoadGraph) -> Reading:
    """Return `graph.reading`, or the reading of a graph in metres if it has none."""
    return graph.reading or _NO_READING


def update_graph(
    graph: RoadGraph, geometry: RoadGraph | None = None, note: str = "", **reading_fields: Any
) -> RoadGraph:
    """Return `geometry` (by default `graph`) with the reading of `graph`, extended by `note` and `reading_fields`."""
    geometry, reading = geometry or graph, get_reading(graph)
    reading = replace(reading, description=_join(reading.description, note), **reading_fields)
    return geometry.with_reading(reading)


def convert_to_metres(
    source: GraphSource, pixel_size_m: float | None = None, frame: Georeference | None = None
) -> RoadGraph:
    """Convert a file that is read alone: by what it states, else by `pixel_size_m`, else at an assumed 1 m/px."""
    graph = apply_stated_scale(source, pixel_size_m is not None, frame=frame)
    if graph is None and pixel_size_m is not None:
        graph = scale_pixels(source, (pixel_size_m, pixel_size_m), "as given")
    elif graph is None:
        # The other graph of a pair may still settle the scale; see `restore_source`.
        stated, graph = source.stated, source.graph(1.0) if callable(source.graph) else source.graph
        reading = Reading(
            source.description, source.skipped, stated.unit, stated.implied_pixel_size_m, False, shape=stated.shape
        )
        graph = graph.with_reading(reading)
    return graph if frame is None else update_graph(graph, graph.to_frame(frame), unit="m", pixel_size_m=None)


def restore_source(graph: RoadGraph) -> GraphSource:
    """Invert `convert_to_metres` for a graph whose scale was only assumed."""
    reading = get_reading(graph)
    stated = StatedCoordinates(unit=graph.unit, shape=reading.shape, implied_pixel_size_m=reading.implied_pixel_size_m)
    return GraphSource(graph, stated, reading.skipped, reading.description)


def apply_stated_scale(
    source: GraphSource,
    has_pixel_size: bool = False,
    min_edge_count: int = MIN_EVIDENCE_EDGE_COUNT,
    frame: Georeference | None = None,
) -> RoadGraph | None:
    """Convert `source` to metres by its own CRS, transform or unit. Return None if it gives no scale.

    `frame` is the target of map coordinates; `has_pixel_size` and `min_edge_count` are as in `is_in_degrees`.
    """
    graph, stated = source.graph, source.stated
    if stated.shape is not None and stated.unit != "m":
        return _apply_raster_transform(source)
    graph = graph(1.0) if callable(graph) else graph
    nodes, crs, frame = graph.nodes, stated.crs, frame or stated.frame

    def describe(note: str, **fields: Any) -> Reading:
        footprint = None if stated.footprint_wkt is None or not stated.frame else (stated.footprint_wkt, stated.frame)
        fields |= {"footprint": footprint, "is_benchmark_tile": source.is_benchmark_tile}
        return Reading(_join(source.description, note if len(nodes) else ""), source.skipped, **fields)

    if crs is None and stated.frame is not None:
        return RoadGraph(nodes, graph.edges, stated.frame, describe("metres, georeferenced", is_position_stated=True))
    if stated.frame is not None:
        note = "longitude and latitude, in its stored frame"
    elif is_in_degrees(graph, stated, has_pixel_size, min_edge_count):
        nodes, note = normalize_degrees(nodes)
        if crs is None or not is_geographic(crs):
            crs, note = LON_LAT, f"{note}, inferred from the values"
    elif crs is None or is_geographic(crs):  # GDAL declares CRS84 by default, also for pixels.
        return graph.with_reading(describe("metres")) if stated.unit == "m" else None
    elif metres_per_unit := _get_local_unit_m(crs):
        return RoadGraph(nodes * metres_per_unit, graph.edges, None, describe(_describe_crs(crs)))
    else:
        note = _describe_crs(crs)
    assert crs is not None
    if frame is None and not len(nodes):
        return RoadGraph(reading=describe(""))
    frame = frame or Georeference.from_points(nodes, crs)
    declared_crs = None if stated.is_crs_implied or stated.crs is None else crs
    return RoadGraph(
        frame.from_crs(nodes, crs), graph.edges, frame, describe(note, is_position_stated=True, crs=declared_crs)
    )


def scale_pixels(
    source: GraphSource, pixel_size_m: tuple[float, float], basis: str, trace_scale: float = 1.0
) -> RoadGraph:
    """Multiply the coordinates of `source` by the (x, y) `pixel_size_m`, whose origin `basis` describes.

    A mask is traced as if its pixels were `trace_scale` times that size.
    """
    graph, stated, (x_m, y_m) = source.graph, source.stated, pixel_size_m
    graph = graph(math.sqrt(x_m * y_m) * trace_scale) if callable(graph) else graph
    size_text = f"{x_m:.3g}" if f"{x_m:.3g}" == f"{y_m:.3g}" else f"{x_m:.3g} x {y_m:.3g}"
    content = "pixels" if stated.shape is None else f"{stated.shape[1]} x {stated.shape[0]} px"
    if stated.crs is not None and stated.shape is None and not stated.is_crs_implied:
        content = "pixels, since the values do not fit its CRS,"
    reading = Reading(
        _join(source.description, "" if graph.is_empty else f"{content} at {size_text} m/px ({basis})"),
        source.skipped,
        implied_pixel_size_m=stated.implied_pixel_size_m,
        is_scale_stated=False,
        pixel_size_m=pixel_size_m,
        shape=stated.shape,
    )
    return (graph if pixel_size_m == (1, 1) else graph.transformed(pixel_size_m)).with_reading(reading)


def _apply_raster_transform(source: GraphSource) -> RoadGraph | None:
    """Trace a raster at the pixel size of its transform, in metres from its top-left corner."""
    stated = source.stated
    if stated.transform is None or stated.shape is None:
        return None
    transform, crs, (height, width) = stated.transform, stated.crs, stated.shape
    if crs is not None and (metres_per_unit := _get_local_unit_m(crs)):
        transform, crs = tuple(np.multiply(transform, metres_per_unit).tolist()), None
    a, b, c, d, e, f = transform
    pixel_size = math.hypot(a, d), math.hypot(b, e)
    if stated.crs is None and max(pixel_size) < _MAX_PIXEL_SIZE_DEG and is_lon_lat(np.array([[c, f]])):
        crs = LON_LAT
    pixel_frame = Georeference(crs or UNNAMED_CRS, transform)
    pixel_size_m = pixel_size if crs is None else pixel_frame.measure_scale_m((width, height))
    basis = "its transform, which has no CRS" if stated.crs is None else _describe_crs(stated.crs)
    graph, frame = scale_pixels(source, pixel_size_m, basis), pixel_frame.rescale(pixel_size_m)
    reading = replace(get_reading(graph), is_scale_stated=True, is_position_stated=True, crs=crs, map_frame=frame)
    return RoadGraph(graph.nodes, graph.edges, None if crs is None else frame, reading)


def _get_local_unit_m(crs: str) -> float | None:
    """Return the length of the unit of `crs` if it has no position on the globe, as a site grid has none."""
    if crs in WGS84_NAMES or not (parsed_crs := parse_crs(crs)).is_engineering:
        return None
    return float(parsed_crs.axis_info[0].unit_conversion_factor)


def _describe_crs(crs: str) -> str:
    if crs in WGS84_NAMES:
        return "WGS 84"
    parsed_crs = parse_crs(crs)
    return f"{parsed_crs.name}, unit {parsed_crs.axis_info[0].unit_name}"


def _join(*parts: str) -> str:
    return ", ".join(filter(None, parts))
