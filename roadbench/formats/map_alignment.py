"""Relating two graphs by their position on a map. `relation` calls these steps."""

import numpy as np

from roadbench._utils.typing import Floats
from roadbench.errors import GraphError
from roadbench.formats.degrees import is_lon_lat
from roadbench.formats.frame_detection import TRANSPOSED
from roadbench.formats.scaling import (
    UNNAMED_CRS,
    get_reading,
    update_graph,
)
from roadbench.formats.source import GraphSource
from roadbench.graph import Georeference, RoadGraph
from roadbench.graph.georeference import LON_LAT
from roadbench.graph.reading import Reading

type Side = GraphSource | RoadGraph
type GraphPair = tuple[RoadGraph, RoadGraph]

ROLES = ("truth", "proposal")

_MAX_GAP_M = 50_000.0  # Between the bounding boxes of two graphs of one tile.
_MAX_SWAPPED_DISTANCE_DEG = 0.5


class MissingGeoreferenceError(GraphError):
    """One graph is in map coordinates and the other in tile coordinates. The tile's image would relate them."""


def adopt_map_system(side: Side, other: RoadGraph | None) -> RoadGraph | None:
    """Move `side` to the frame of `other` if it names no CRS and its numbers are map coordinates of `other`."""
    if other is None or other.reading is None or not other.reading.is_position_stated:
        return None
    if isinstance(side, GraphSource):
        if side.stated.shape is not None:
            return None
        assert not callable(side.graph)
        side = RoadGraph(side.graph.nodes, side.graph.edges, None, Reading(side.description, side.skipped))
    frame, crs = other.reading.map_frame or other.georeference, other.reading.crs or UNNAMED_CRS
    if side.georeference is not None or frame is None or (crs == UNNAMED_CRS and other.reading.map_frame is None):
        return None
    own_frame = get_reading(side).map_frame
    if own_frame == frame or side.is_empty or (other.is_empty and other.reading.size_m is None):
        return None
    xy = side.nodes if own_frame is None else own_frame.to_crs(side.nodes, UNNAMED_CRS)
    if own_frame is None or crs != UNNAMED_CRS:  # Two transforms without a CRS always share their system.
        size_m, shape = other.reading.size_m, other.reading.shape
        outline = other.nodes if size_m is None else np.array([(0, 0), (1, 0), (0, 1), (1, 1)]) * size_m
        map_outline, centre = frame.to_crs(outline, crs), xy.mean(axis=0)
        margin = np.ptp(map_outline, axis=0).max()
        is_on_map = ((map_outline.min(axis=0) - margin <= centre) & (centre <= map_outline.max(axis=0) + margin)).all()
        is_in_tile = size_m and shape and ((centre >= 0) & (centre <= np.maximum(size_m, shape[::-1]))).all()
        if not is_on_map or (is_in_tile and own_frame is None):
            return None
    geometry = RoadGraph(frame.from_crs(xy, crs), side.edges, other.georeference)
    note = "map coordinates in the other file's system" if own_frame is None else ""
    return update_graph(side, geometry, note, is_scale_stated=True, is_position_stated=True, map_frame=frame)


def merge_georeferences(truth: RoadGraph, proposal: RoadGraph, frame: str | None) -> GraphPair:
    """Move two georeferenced graphs to one frame. If they are far apart, one may be in (latitude, longitude) order."""

    def merge(truth: RoadGraph, proposal: RoadGraph) -> GraphPair:
        target = proposal.georeference if is_off_tile(truth) and not is_off_tile(proposal) else truth.georeference
        assert target is not None
        truth, proposal = (
            graph if graph.georeference == target else update_graph(graph, graph.to_frame(target))
            for graph in (truth, proposal)
        )
        check_distance(truth, proposal)
        return truth, proposal

    try:
        return merge(truth, proposal)
    except GraphError as error:
        graphs = [truth, proposal]
        lon_lats = [graph.georeference.to_crs(_get_outline(graph)) for graph in graphs if graph.georeference]
        if np.abs(lon_lats[0].mean(axis=0) - lon_lats[1].mean(axis=0)[::-1]).max() > _MAX_SWAPPED_DISTANCE_DEG:
            raise
        suspects = [index for index, graph in enumerate(graphs) if is_off_tile(graph) and not get_reading(graph).crs]
        if len(suspects) != 1 and frame != TRANSPOSED:
            raise GraphError(
                "One of the truth and the proposal is in (latitude, longitude) order, and neither states which. "
                "Pass --frame transposed if it is the proposal; otherwise save the truth as (longitude, latitude)."
            ) from error
        index = 1 if frame == TRANSPOSED else suspects[0]
        if not is_lon_lat(swapped := lon_lats[index][:, ::-1]):
            raise
        local_frame = Georeference.from_points(swapped, LON_LAT)
        geometry = RoadGraph(local_frame.from_crs(swapped), graphs[index].edges, local_frame)
        graphs[index] = update_graph(graphs[index], geometry, "with the two swapped")
        return merge(*graphs)


def check_tile_frames(truth: RoadGraph, proposal: RoadGraph) -> None:
    """Raise `MissingGeoreferenceError` if only one graph is on a map, and it has no tile origin."""
    for index, (graph, other) in enumerate(((truth, proposal), (proposal, truth))):
        if is_off_tile(graph) and other.georeference is None and not (graph.is_empty or other.is_empty):
            map_role, tile_role = ROLES[index], ROLES[1 - index]
            raise MissingGeoreferenceError(
                f"The {map_role} is in map coordinates ({get_reading(graph).description or 'it has a CRS'}), but the "
                f"{tile_role} is in tile coordinates and has no CRS. Pass --images with the tiles' GeoTIFFs (in "
                f"Python, give the {tile_role} its tile's georeference), or save both in the same coordinates."
            )


def check_distance(truth: RoadGraph, proposal: RoadGraph) -> None:
    """Raise `GraphError` if two graphs in one frame are too far apart to be of one tile."""
    first, second = _get_outline(truth), _get_outline(proposal)
    if not (len(first) and len(second)):
        return
    gap_m = np.maximum(first.min(axis=0) - second.max(axis=0), second.min(axis=0) - first.max(axis=0)).max()
    if gap_m > _MAX_GAP_M:
        raise GraphError(
            f"The two files lie about {gap_m / 1000:,.0f} km apart, so they are not of one tile or not in one "
            "coordinate system. Check the CRS and the order of longitude and latitude."
        )


def _get_outline(graph: RoadGraph) -> Floats:
    """Return the nodes, or the origin of an empty graph's tile."""
    return np.zeros((1, 2)) if graph.is_empty and graph.georeference is not None else graph.nodes


def is_off_tile(graph: RoadGraph) -> bool:
    """Return whether `graph` is in map coordinates with no tile origin."""
    return graph.georeference is not None and not graph.georeference.is_tile_frame
