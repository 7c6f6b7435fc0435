"""Detection of longitude and latitude in coordinates that state no reference system, or the wrong one."""

import math

import numpy as np

from roadbench._utils.typing import Floats
from roadbench.errors import GraphError
from roadbench.formats.source import StatedCoordinates
from roadbench.graph import RoadGraph
from roadbench.graph.georeference import WGS84_NAMES, parse_crs

MIN_EVIDENCE_EDGE_COUNT = 3
"""Fewer edges than this may be a speck in pixels, unless the other graph of the pair is in map coordinates."""

# A median edge length between these two bounds is ambiguous.
_MAX_MEDIAN_EDGE_DEG = 0.05
_MIN_MEDIAN_EDGE_PX = 1.0
_MAX_EXTENT_DEG = 2.0  # About 200 km. No road network measures less than 2 m or 2 px.
_MIN_NORMALIZED_EXTENT = 0.5
_NORMALIZED_RANGE = (-0.05, 1.05)
_MAX_LATITUDE_DEG = 90
_LONGITUDE_RANGE_DEG = (-180, 360)


def is_geographic(crs: str) -> bool:
    """Return whether the unit of `crs` is the degree."""
    return crs in WGS84_NAMES or bool(parse_crs(crs).is_geographic)


def is_in_degrees(graph: RoadGraph, stated: StatedCoordinates, has_pixel_size: bool, min_edge_count: int) -> bool:
    """Return whether the coordinates of a vector graph are degrees.

    Parameters
    ----------
    graph, stated
        The graph in its file's coordinates, and what the file states about them.
    has_pixel_size
        Whether the user gave a pixel size, which settles an ambiguous case.
    min_edge_count
        The number of edges from which their lengths override the absence of a reference system.

    Raises
    ------
    GraphError
        If the coordinates could be degrees as well as pixels, or are normalized to 0..1.
    """
    if graph.is_empty:
        return False
    has_geographic_crs = stated.crs is not None and is_geographic(stated.crs)
    if not has_geographic_crs and math.dist(graph.nodes[0], graph.nodes[-1]) > 2 * _MAX_EXTENT_DEG:
        return False  # Two nodes settle nearly every file, in a fraction of the time.
    low, high = float(graph.nodes.min()), float(graph.nodes.max())
    extent = float(np.ptp(graph.nodes, axis=0).max())
    is_in_range = is_lon_lat(graph.nodes) or is_lon_lat(graph.nodes[:, ::-1])
    if not is_in_range or (not has_geographic_crs and extent > _MAX_EXTENT_DEG):
        return False
    lengths = graph.edge_lengths_m
    lengths = lengths[lengths > 0]
    if len(lengths) < (1 if has_geographic_crs else min_edge_count):
        return has_geographic_crs and not stated.is_crs_implied
    median_length = float(np.median(lengths))
    if has_geographic_crs and not stated.is_crs_implied:
        return median_length < _MIN_MEDIAN_EDGE_PX
    if stated.unit == "m":  # There is only ocean within 2 degrees of (0, 0), but small graphs in metres start there.
        return median_length <= _MAX_MEDIAN_EDGE_DEG and max(-low, high) > _MAX_EXTENT_DEG
    is_normalized = _NORMALIZED_RANGE[0] <= low and high <= _NORMALIZED_RANGE[1] and extent > _MIN_NORMALIZED_EXTENT
    if median_length <= _MAX_MEDIAN_EDGE_DEG and not is_normalized:
        return True
    if has_pixel_size or median_length >= _MIN_MEDIAN_EDGE_PX:
        return False
    if is_normalized:
        raise GraphError(
            f"the coordinates run from {low:.2g} to {high:.2g}, which could be pixels, degrees or fractions of the "
            "tile. For fractions, pass the tile's side in metres as the pixel size (--pixel-size)."
        )
    raise GraphError(
        f"the median edge length is {median_length:.2g}, which could be pixels or degrees. For pixels, specify the "
        "pixel size (--pixel-size); for degrees, declare the CRS in the file."
    )


def normalize_degrees(xy: Floats) -> tuple[Floats, str]:
    """Return `xy` as (longitude within ±180, latitude), and the name of the axis order that it had."""
    lon_lat, axis_order = (xy, "longitude and latitude") if is_lon_lat(xy) else (xy[:, ::-1], "latitude and longitude")
    return lon_lat - np.outer(lon_lat[:, 0] > 180, (360, 0)), axis_order


def is_lon_lat(xy: Floats) -> bool:
    """Return whether the (n, 2) `xy` are valid as (longitude, latitude)."""
    west, east = _LONGITUDE_RANGE_DEG
    return bool(np.abs(xy[:, 1]).max() <= _MAX_LATITUDE_DEG and west <= xy[:, 0].min() and xy[:, 0].max() <= east)
