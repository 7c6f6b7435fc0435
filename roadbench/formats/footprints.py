"""Footprints: the polygons in which a prediction searched for roads."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from roadbench._utils.typing import Bools, Floats
from roadbench.errors import FormatError, GraphError
from roadbench.formats.map_alignment import Side, is_off_tile
from roadbench.formats.scaling import get_reading, update_graph
from roadbench.formats.vectors.coordinates import FOOTPRINT_KEY
from roadbench.formats.vectors.geometries import parse_wkt
from roadbench.graph import Georeference, RoadGraph
from roadbench.graph.base import MAX_COORDINATE_M
from roadbench.graph.topology import compact_arrays

if TYPE_CHECKING:
    from shapely import Geometry

MAX_OVERSHOOT_M = 10.0
"""How far a graph may reach beyond the footprint of an image, before it is clipped to it."""

_MAX_STRAY_FRACTION = 0.05
_MAX_VERTEX_COUNT = 1_000_000
_MAX_TRACED_SIDE_CELLS = 4096
_MIN_REGION_CELLS = 64  # Smaller regions are dropped, such as the nodata pixels in dark shadows.
_OUTLINE_SEGMENT_COUNT = 256  # A straight side is curved in another projection.


def parse_footprint(wkt: str) -> "Geometry":
    """Return the valid polygons of `wkt`. Raise `FormatError` if it is anything else."""
    import shapely

    if wkt.count(",") > _MAX_VERTEX_COUNT:
        raise FormatError(f"{FOOTPRINT_KEY} exceeds the limit of {_MAX_VERTEX_COUNT:,} vertices.")
    (shape,) = parse_wkt([wkt])
    is_polygonal = shape is not None and (shape.is_empty or shape.geom_type.endswith("Polygon"))
    if not is_polygonal or not (np.abs(shapely.get_coordinates(shape)) <= MAX_COORDINATE_M).all():
        raise FormatError(f"{FOOTPRINT_KEY} must be a POLYGON or MULTIPOLYGON within ±{MAX_COORDINATE_M:g} m.")
    return keep_polygons(shape)


def trace_valid_area(valid_mask: Bools) -> "Geometry":
    """Return the polygons of the True pixels of `valid_mask`, in pixels, simplified so that they stay small as text."""
    import shapely

    height, width = valid_mask.shape
    stride = math.ceil(max(height, width) / _MAX_TRACED_SIDE_CELLS)
    if (cells := valid_mask[::stride, ::stride].astype(np.uint8)).all():
        return shapely.box(0, 0, width, height)
    from rasterio import features

    if cells.size > _MIN_REGION_CELLS:
        cells = features.sieve(cells, _MIN_REGION_CELLS)
    outlines = [shapely.geometry.shape(outline) for outline, _ in features.shapes(cells, cells > 0)]
    area = shapely.union_all(shapely.make_valid(np.array(outlines, object))).simplify(1)
    return keep_polygons(shapely.transform(area, lambda xy: np.minimum(xy * stride, (width, height))))


def keep_polygons(shape: "Geometry") -> "Geometry":
    """Return `shape` as valid polygons, without the lines and points that an intersection can leave."""
    import shapely

    parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(shape)))
    return shapely.MultiPolygon(parts[shapely.area(parts) > 0].tolist())


def densify_outline(footprint: "Geometry") -> "Geometry":
    """Add vertices to the long sides of `footprint`."""
    return footprint.segmentize(footprint.length / _OUTLINE_SEGMENT_COUNT) if footprint.length else footprint


def transform_footprint(footprint: "Geometry", transform_points: Callable[[Floats], Floats]) -> "Geometry":
    """Apply `transform_points`, which need not be affine, to `footprint`."""
    import shapely

    return keep_polygons(shapely.transform(densify_outline(footprint), transform_points))


def reproject_footprint(footprint: "Geometry", source: Georeference, target: Georeference) -> "Geometry":
    """Move `footprint` from the frame `source` to the frame `target`."""
    return footprint if source == target else transform_footprint(footprint, partial(_reproject_points, source, target))


def clip_to_polygon(graph: RoadGraph, polygon: "Geometry") -> RoadGraph:
    """Clip `graph` to `polygon`. Each edge that crosses the outline ends at a new node on it."""
    import shapely

    low, high = np.reshape(polygon.bounds, (2, 2))
    segments = graph.segments
    edges = graph.edges[((segments.max(axis=1) >= low) & (segments.min(axis=1) <= high)).all(axis=1)]
    lines = shapely.linestrings(graph.nodes[edges])
    shapely.prepare(polygon)
    is_inside = shapely.covers(polygon, lines)
    crossing = np.flatnonzero(~is_inside)[shapely.intersects(polygon, lines[~is_inside])]
    parts, indices = shapely.get_parts(shapely.intersection(lines[crossing], polygon), return_index=True)
    is_line = shapely.length(parts) > 0
    parts, old_ends = parts[is_line], edges[crossing[indices[is_line]]]
    ends = np.stack([shapely.get_coordinates(shapely.get_point(parts, index)) for index in (0, -1)], axis=1)
    new_edges = len(graph.nodes) + np.arange(2 * len(parts)).reshape(-1, 2)
    for old_nodes in old_ends.T[:, :, None]:
        new_edges = np.where((ends == graph.nodes[old_nodes]).all(axis=2), old_nodes, new_edges)
    nodes = np.concatenate((graph.nodes, ends.reshape(-1, 2)))
    return RoadGraph(*compact_arrays(nodes, np.concatenate((edges[is_inside], new_edges))), graph.georeference)


def is_footprint_stale(footprint: "Geometry", graph: RoadGraph) -> bool:
    """Return whether `graph` has many roads outside its own `footprint`, as after merging files in an editor."""
    return _measure_overshoot_m(graph, footprint) > _MAX_STRAY_FRACTION * graph.length_m


def is_map(truth: Side) -> bool:
    """Return whether `truth`, before it is related to a proposal, is roads with no extent of their own.

    A raster, a graph in a tile's frame and a benchmark's label file each define what must be predicted.
    """
    if isinstance(truth, RoadGraph):
        return is_off_tile(truth) and not get_reading(truth).is_benchmark_tile
    frame = truth.stated.frame
    return truth.stated.shape is None and not (frame and frame.is_tile_frame) and not truth.is_benchmark_tile


def apply_footprint(truth: RoadGraph, proposal: RoadGraph, is_truth_a_map: bool) -> RoadGraph:
    """Clip a `truth` that is a map to the recorded footprint of `proposal`, which is in the same frame.

    Any other truth stays whole, so that a prediction cannot choose which part of a tile is scored.
    """
    recorded, frame = get_reading(proposal).footprint, truth.georeference
    if recorded is None or frame is None or proposal.georeference != frame:
        return truth
    try:
        footprint = reproject_footprint(parse_footprint(recorded[0]), recorded[1], frame)
    except FormatError as error:  # Callers add the tile's id to a GraphError.
        raise GraphError(f"Cannot read the proposal: {error}") from error
    if not _measure_overshoot_m(truth, footprint):
        return update_graph(truth, footprint_lengths_m=(truth.length_m, 0.0))
    if not is_truth_a_map:
        return update_graph(truth, note="a tile, so it is scored beyond the prediction's footprint too")
    if is_footprint_stale(footprint, proposal):
        return update_graph(truth, note="scored whole, since the prediction has roads outside its own footprint")
    if (clipped := clip_to_polygon(truth, footprint)).is_empty:
        raise GraphError("All roads of the truth lie outside the proposal's footprint. Check the files and their CRS.")
    return update_graph(truth, clipped, footprint_lengths_m=(clipped.length_m, truth.length_m - clipped.length_m))


def _measure_overshoot_m(graph: RoadGraph, footprint: "Geometry") -> float:
    """Return the length of `graph` that is over `MAX_OVERSHOOT_M` from `footprint`, to the millimetre."""
    return round(graph.length_m - clip_to_polygon(graph, footprint.buffer(MAX_OVERSHOOT_M)).length_m, 3)


def _reproject_points(source: Georeference, target: Georeference, xy_m: Floats) -> Floats:
    return RoadGraph(xy_m, (), source).to_frame(target).nodes
