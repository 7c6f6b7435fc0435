"""A scene's roads and the region in which they are complete, projected onto its pixel grids."""

from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from roadbench._utils.typing import Floats
from roadbench.datasets.scene.files import SceneFiles
from roadbench.datasets.scene.mosaic import Grid, transform_points
from roadbench.errors import DatasetError, GraphError
from roadbench.formats import read_graph
from roadbench.formats.degrees import is_geographic
from roadbench.formats.scaling import get_reading
from roadbench.formats.source import ReadOptions
from roadbench.formats.vectors.areas import read_area, read_openstreetmap_bounds
from roadbench.graph import Georeference, RoadGraph
from roadbench.graph.clipping import Box, clip_graph
from roadbench.graph.georeference import LON_LAT

_HULL_MARGIN_M = 100.0
_BOX_MARGIN = 0.05  # Of a grid's extent in another frame, where its sides are curved.
_OUTLINE_SEGMENT_COUNT = 256


@dataclass(frozen=True)
class GridLabels:
    """The labels of one grid, in its pixels.

    Attributes
    ----------
    region
        The Shapely geometry in which `graph` is complete.
    is_region_stated
        Whether a file states `region`. If not, it is only the surroundings of the roads.
    """

    grid: Grid
    graph: RoadGraph
    region: Any
    is_region_stated: bool


def read_labels(
    files: SceneFiles, options: ReadOptions, grids: list[Grid], pixel_size_m: float
) -> tuple[list[GridLabels], list[str]]:
    """Return the labels of those `grids` that have a labelled region, and notes on how the files were read."""
    graph, notes = read_graph(files.roads, options=options), []
    if graph.is_empty:
        raise DatasetError(f"{files.roads} contains no road. Check the file, and dataset.layer and dataset.where.")
    if (frame := graph.georeference) is None:
        frame = _assume_image_crs(files.roads, grids)
        notes.append(f"{files.roads.name} states no CRS, and was read in that of the images.")
    hull = shapely.convex_hull(shapely.linestrings(graph.nodes))
    area, area_frame, area_name = _find_area(files, graph, grids)
    labels, has_overlap = [], False
    for grid in grids:
        grid_graph = RoadGraph()
        if box := _get_box(grid, frame):
            clipped = clip_graph(graph, box)
            grid_graph = RoadGraph(transform_points(clipped.nodes, frame, grid.frame), clipped.edges)
            grid_graph = clip_graph(grid_graph, astuple(grid.window))
        has_overlap |= not grid_graph.is_empty
        if area is None:
            region = _project_geometry(hull, frame, grid).buffer(_HULL_MARGIN_M / pixel_size_m)
        else:
            region = _project_geometry(area, area_frame, grid)
        if (region := region.intersection(shapely.Polygon(grid.window.corners))).area:
            labels.append(GridLabels(grid, grid_graph, region, area is not None))
    image_position = _format_position(grids[0].window.corners, grids[0].frame)
    if not has_overlap:
        position = _format_position(graph.nodes, frame) if graph.georeference else "coordinates without a CRS"
        raise DatasetError(
            f"The roads of {files.roads} do not overlap the imagery: they are at {position}, and "
            f"{grids[0].name} is at {image_position}. Check the CRS of both, and a shapefile's .prj file."
        )
    if not labels:
        raise DatasetError(
            f"The labelled area ({area_name}) does not overlap the imagery, which is at {image_position}. "
            "Check its coordinates and CRS."
        )
    return labels, [*notes, *([f"Restricted to {area_name}."] if area is not None else [])]


def _find_area(files: SceneFiles, graph: RoadGraph, grids: list[Grid]) -> tuple[Any, Georeference, str]:
    """Return the stated region of complete labels or None, its frame, and a description of its source."""
    if files.area is not None:
        area, crs = read_area(files.area)
        frame = _assume_image_crs(files.area, grids) if crs is None else _create_crs_frame(crs)
        return area, frame, f"the polygons of {files.area.name}"
    if graph.georeference and (size_m := get_reading(graph).size_m):
        return shapely.box(0, 0, *size_m), graph.georeference, f"the extent of {files.roads.name}"
    # The ways of an extract continue beyond its bounds, where all other ways are missing.
    bounds = read_openstreetmap_bounds(files.roads) if files.roads.suffix.lower() == ".osm" else None
    return bounds, _create_crs_frame(LON_LAT), f"the <bounds> of {files.roads.name}"


def _create_crs_frame(crs: str) -> Georeference:
    return Georeference(crs, (1, 0, 0, 0, 1, 0), is_tile_frame=False)


def _assume_image_crs(path: Path, grids: list[Grid]) -> Georeference:
    """Return the frame of a file without a CRS. Pixel coordinates could pass for degrees, but not for a projection."""
    crs_names = {image.footprint.frame.crs for grid in grids for image in grid.images}
    if len(crs_names) > 1 or is_geographic(min(crs_names)):
        raise DatasetError(
            f"{path} states no CRS, and the images have no common projected one. Save it with its CRS; a shapefile "
            "needs its .prj file. For labels in pixels, use --dataset folder."
        )
    return _create_crs_frame(min(crs_names))


def _get_box(grid: Grid, frame: Georeference) -> Box | None:
    """Return a box in `frame` that contains `grid`, or None if `frame` is undefined there.

    Geometry is clipped to it first, because points far from a grid may be undefined in the grid's CRS.
    """
    try:
        corners = transform_points(grid.window.corners, grid.frame, frame)
    except GraphError:
        return None
    margin = _BOX_MARGIN * np.ptp(corners, axis=0)
    left, top, right, bottom = np.concatenate((corners.min(axis=0) - margin, corners.max(axis=0) + margin)).tolist()
    return left, top, right, bottom


def _project_geometry(geometry: Any, frame: Georeference, grid: Grid) -> Any:
    """Transform the part of `geometry` near `grid` from `frame` to the grid's pixels."""
    if (box := _get_box(grid, frame)) is None or (part := geometry.intersection(shapely.box(*box))).is_empty:
        return shapely.Polygon()
    part = part.segmentize(max(box[2] - box[0], box[3] - box[1]) / _OUTLINE_SEGMENT_COUNT)
    return shapely.make_valid(shapely.transform(part, lambda xy: transform_points(xy, frame, grid.frame)))


def _format_position(xy: Floats, frame: Georeference) -> str:
    ((lon, lat),) = frame.to_crs(xy.mean(axis=0, keepdims=True))
    return f"longitude {lon:.4f}, latitude {lat:.4f}"
