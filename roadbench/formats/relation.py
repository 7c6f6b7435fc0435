"""The one place that relates a truth to a proposal: files, dataset tiles and graphs in memory alike."""

import math
from dataclasses import dataclass

import numpy as np

from roadbench._utils.typing import Floats
from roadbench.errors import GraphError
from roadbench.formats.degrees import MIN_EVIDENCE_EDGE_COUNT, is_in_degrees
from roadbench.formats.footprints import MAX_OVERSHOOT_M, apply_footprint, is_map
from roadbench.formats.frame_detection import AS_IS, apply_frame, parse_frame
from roadbench.formats.map_alignment import (
    ROLES,
    GraphPair,
    Side,
    adopt_map_system,
    check_distance,
    check_tile_frames,
    is_off_tile,
    merge_georeferences,
)
from roadbench.formats.scaling import (
    apply_stated_scale,
    get_reading,
    restore_source,
    scale_pixels,
    update_graph,
)
from roadbench.formats.source import GraphSource, StatedCoordinates
from roadbench.graph import RoadGraph
from roadbench.graph.reading import Reading

_SIZE_TOLERANCE = 0.01
_PIXEL_SIZE_TOLERANCE = 0.05
_MAX_OUTSIDE_FRACTION = 0.25
_MAX_OVERSHOOT_FRACTION = 0.05  # Of a graph's extent, across the axis y = 0.


@dataclass(frozen=True)
class CoordinateHints:
    """What is known about a pair besides the statements of its files.

    Attributes
    ----------
    pixel_size_m
        The user's pixel size for files that state no scale.
    default_pixel_size_m
        The pixel size of a protocol that measures in pixels.
    wkt_pixel_size_m
        The pixel size that the protocol defines for ``WKT_Pix``.
    image
        The tile's image, as an empty graph from `apply_stated_scale`.
    frame
        The proposal's frame, if it is known; see `parse_frame`.
    city_window_px
        The (left, top, side) of the tile, if the proposal is in the pixels of a whole city.
    clips_to_image
        Whether map coordinates that reach well beyond `image` are clipped to it.
    clips_to_footprint
        Whether, without `image`, a truth that is a map is clipped to the footprint that the proposal records.
    """

    pixel_size_m: float | None = None
    default_pixel_size_m: float | None = None
    wkt_pixel_size_m: float | None = None
    image: RoadGraph | None = None
    frame: str | None = None
    city_window_px: tuple[int, int, int] | None = None
    clips_to_image: bool = True
    clips_to_footprint: bool = True


def relate_graphs(truth: Side, proposal: Side, hints: CoordinateHints) -> GraphPair:
    """Return `truth` and `proposal` in metres in one frame. The `reading` of each says how it was converted.

    1. A side with a CRS, a transform, a unit of metres, or values in degrees is converted by that.
    2. A side without a CRS whose numbers lie on the other side's map is in that side's system.
    3. Any other side is in pixels, and is scaled once; see `_select_pixel_size`.
    4. The proposal's frame is applied. A y axis that holds minus the row is negated.
    5. Both move to one frame: the truth's tile frame, else the image's, else the proposal's, else the truth's.
    6. A truth that is a map is clipped to the proposal's footprint; see `apply_footprint`.

    Raises
    ------
    GraphError
        If the statements do not relate the two sides, or contradict each other.
    """
    if isinstance(truth, RoadGraph) and isinstance(proposal, RoadGraph):
        is_related = get_reading(truth).is_related and get_reading(proposal).is_related
        if is_related and (truth.georeference is None) == (proposal.georeference is None):
            return (truth, proposal) if truth.georeference is None else merge_georeferences(truth, proposal, None)
    graphs = _relate_sides(truth, proposal, hints)
    if hints.clips_to_footprint and hints.image is None:  # (6)
        graphs = apply_footprint(*graphs, is_map(truth)), graphs[1]
    truth, proposal = (graph if graph.reading is None else update_graph(graph, is_related=True) for graph in graphs)
    return truth, proposal


def _relate_sides(truth: Side, proposal: Side, hints: CoordinateHints) -> GraphPair:
    is_in_memory = isinstance(truth, RoadGraph) and isinstance(proposal, RoadGraph)
    sides = [_get_source(truth, proposal), _get_source(proposal, truth)]
    stated_graphs = _apply_stated_scales(sides, hints)  # (1)
    graphs = {}
    for index in (1, 0):  # The proposal adopts the truth's system, if either could adopt the other's.
        side, graph, other = sides[index], stated_graphs[index], stated_graphs[1 - index]
        located = adopt_map_system(graph or side, hints.image) or adopt_map_system(graph or side, other)  # (2)
        if (graph := located or graph) is None:  # (3)
            assert isinstance(side, GraphSource)
            pixel_size_m, basis = _select_pixel_size(side, other or sides[1 - index], ROLES[1 - index], hints)
            trace_scale = math.sqrt(abs(np.linalg.det(parse_frame(hints.frame)))) if index and hints.frame else 1.0
            graph = scale_pixels(side, pixel_size_m, basis, trace_scale)
            _check_fits_raster(graph, other, ROLES[index], hints)
        elif located is not None:
            stated_graphs[index] = located
        graphs[index] = graph
    truth_graph, proposal_graph = graphs[0], _apply_proposal_frame(graphs[0], graphs[1], hints)  # (4)
    if not is_in_memory or all(graph.reading is not None for graph in graphs.values()):
        truth_graph = _negate_rows(truth_graph, hints.image or proposal_graph)
        if hints.frame is None:
            proposal_graph = _negate_rows(proposal_graph, hints.image or truth_graph)
    if hints.image is not None:  # (5)
        return _move_to_image(truth_graph, proposal_graph, hints.image, hints)
    if hints.frame is None:
        _check_same_size(truth_graph, proposal_graph, "truth", "proposal")
    if truth_graph.georeference is not None and proposal_graph.georeference is not None:
        return merge_georeferences(truth_graph, proposal_graph, hints.frame)
    check_tile_frames(truth_graph, proposal_graph)
    if not is_in_memory:
        check_distance(truth_graph, proposal_graph)
    return truth_graph, proposal_graph


def _get_source(side: Side, other: Side) -> Side:
    """Reopen the scale of a graph that was read at an assumed 1 m/px, unless `other` was built in the same numbers."""
    if isinstance(side, GraphSource) or side.unit == "m":
        return side
    is_other_built = isinstance(other, RoadGraph) and other.reading is None
    return update_graph(side, unit="m") if is_other_built else restore_source(side)


def _apply_stated_scales(sides: list[Side], hints: CoordinateHints) -> list[RoadGraph | None]:
    def convert(index: int, min_edge_count: int) -> RoadGraph | None:
        side = sides[index]
        if isinstance(side, RoadGraph):
            stated = StatedCoordinates(unit="m")
            if side.georeference is not None or not is_in_degrees(side, stated, False, min_edge_count):
                return side
            side = GraphSource(side, stated)
        try:
            return apply_stated_scale(side, hints.pixel_size_m is not None, min_edge_count)
        except GraphError as error:
            raise GraphError(f"Cannot read the {ROLES[index]}: {error}") from error

    graphs = [convert(index, MIN_EVIDENCE_EDGE_COUNT) for index in range(2)]
    # A graph of one or two edges is in degrees only if the other graph is too.
    short_indices = [index for index in range(2) if _is_short_vector(graphs[index] or sides[index])]
    retried = [convert(index, 1) if index in short_indices else graphs[index] for index in range(2)]
    return retried if all(graph is not None and graph.georeference is not None for graph in retried) else graphs


def _is_short_vector(side: Side) -> bool:
    graph = side if isinstance(side, RoadGraph) else side.graph
    return not callable(graph) and graph.georeference is None and 0 < len(graph.edges) < MIN_EVIDENCE_EDGE_COUNT


def _select_pixel_size(
    source: GraphSource, other: Side, other_role: str, hints: CoordinateHints
) -> tuple[tuple[float, float], str]:
    """Return the (x, y) pixel size of a side that states no scale, and its basis."""
    stated, given_m = source.stated, hints.pixel_size_m
    if hints.image is not None and (image_size_m := get_reading(hints.image).pixel_size_m) is not None:
        return image_size_m, "from the image"
    both_stated = [side.stated for side in (source, other) if isinstance(side, GraphSource)]
    is_metres_implied = given_m is None and all(item.implied_pixel_size_m == 1 for item in both_stated)
    if isinstance(other, RoadGraph) and (grid_size_m := get_reading(other).pixel_size_m) and not is_metres_implied:
        low_m, high_m = sorted(grid_size_m)
        # One number can only approximate pixels that are not square on the ground.
        is_approximation = (
            given_m is not None
            and high_m > low_m * (1 + _PIXEL_SIZE_TOLERANCE)
            and low_m * (1 - _PIXEL_SIZE_TOLERANCE) <= given_m <= high_m * (1 + _PIXEL_SIZE_TOLERANCE)
        )
        if given_m is None or is_approximation or (stated.shape and stated.shape == get_reading(other).shape):
            return grid_size_m, f"from the {other_role}"
    has_wkt_pixels = any(item.unit == "px" and item.shape is None for item in both_stated)
    chip_sizes_m = (item.implied_pixel_size_m for item in both_stated if item.unit == "px" and len(both_stated) == 2)
    candidates = (
        (given_m, "as given"),
        (None if is_metres_implied else hints.default_pixel_size_m, "from the protocol"),
        (hints.wkt_pixel_size_m if has_wkt_pixels else None, "from the protocol"),
        (next(filter(None, chip_sizes_m), None), "a SpaceNet chip"),
    )
    size_m, basis = next(((size_m, basis) for size_m, basis in candidates if size_m is not None), (1.0, "assumed"))
    return (size_m, size_m), basis


def fits_only_as_pixels(graph: RoadGraph, raster: Reading) -> bool:
    """Return whether many nodes of `graph` lie outside `raster` as metres, and inside it as pixels."""
    if graph.is_empty or raster.size_m is None or raster.shape is None:
        return False
    sizes = raster.size_m, raster.shape[::-1]
    outside_m, outside_px = ((np.abs(graph.nodes) > size).any(axis=1).mean() for size in sizes)
    return bool(outside_m > outside_px + _MAX_OUTSIDE_FRACTION)


def _check_fits_raster(graph: RoadGraph, other: RoadGraph | None, role: str, hints: CoordinateHints) -> None:
    """Refuse a vector file that is taken as metres, but fits the other side's raster only as pixels."""
    if other is None or hints.pixel_size_m or hints.frame or hints.image:
        return
    raster = get_reading(other)
    if raster.pixel_size_m not in (None, get_reading(graph).pixel_size_m) and fits_only_as_pixels(graph, raster):
        raise GraphError(
            f"The {role} states no unit, and as metres it reaches far outside the tile. Pass --pixel-size "
            f"{max(raster.pixel_size_m or ()):.3g} if it is in pixels, or --pixel-size 1 if it is in metres."
        )


def _apply_proposal_frame(truth: RoadGraph, proposal: RoadGraph, hints: CoordinateHints) -> RoadGraph:
    """Apply ``hints.frame`` and ``hints.city_window_px``, whose unit is the proposal's pixel."""
    reading, frame = get_reading(proposal), hints.frame or AS_IS
    if reading.is_position_stated and (get_reading(truth).is_position_stated or is_off_tile(proposal)):
        return proposal
    x_m, y_m = reading.pixel_size_m or (1.0, 1.0)
    if frame != AS_IS:
        moved = apply_frame(proposal.transformed((1, x_m / y_m)), frame, x_m).transformed((1, y_m / x_m))
        proposal = update_graph(proposal, RoadGraph(moved.nodes, moved.edges, proposal.georeference), f"frame {frame}")
    if hints.city_window_px is not None and not reading.is_scale_stated:
        left, top, side = hints.city_window_px
        shifted = proposal.transformed(offset=(left * -x_m, top * -y_m))
        proposal = update_graph(proposal, clip_to_size(shifted, (side * x_m, side * y_m)), "cut to the city's window")
    return proposal


def clip_to_size(graph: RoadGraph, size_m: tuple[float, float]) -> RoadGraph:
    """Clip `graph` to the tile of `size_m` (width, height), and keep its georeference and reading."""
    from roadbench.graph.clipping import clip_graph

    clipped = clip_graph(graph, (0, 0, *size_m))
    return RoadGraph(clipped.nodes, clipped.edges, graph.georeference, graph.reading)


def _negate_rows(graph: RoadGraph, other: RoadGraph) -> RoadGraph:
    """Negate y if it is negative in `graph` and positive in `other`, as when QGIS digitizes a plain image."""

    def has_sign(y: Floats, sign: int) -> bool:
        return bool(len(y) and (y * sign).min() >= -_MAX_OVERSHOOT_FRACTION * (y * sign).max() and y.any())

    if graph.georeference is not None or get_reading(graph).is_position_stated or is_off_tile(other):
        return graph
    if has_sign(graph.nodes[:, 1], -1) and (get_reading(other).shape or has_sign(other.nodes[:, 1], 1)):
        return update_graph(graph, graph.transformed((1, -1)), "y is minus the row")
    return graph


def _check_same_size(first: RoadGraph, second: RoadGraph, first_role: str, second_role: str) -> None:
    """Refuse two rasters of different sizes that no map relates: one may be resized, cropped or padded."""
    readings = get_reading(first), get_reading(second)
    (first_shape, second_shape), (first_m, second_m) = ([r.shape for r in readings], [r.size_m for r in readings])
    if not (first_shape and second_shape and first_m and second_m):
        return
    is_on_one_map = (first.georeference is None) == (second.georeference is None)
    if is_on_one_map and all(reading.is_position_stated for reading in readings):
        return
    tolerance = 0 if readings[0].pixel_size_m == readings[1].pixel_size_m else _SIZE_TOLERANCE
    if np.allclose(first_m, second_m, rtol=tolerance, atol=0):
        return
    if second_role == "proposal" and not readings[1].is_scale_stated:
        advice = (
            f"If it is a resized copy, pass --frame scaled={first_m[0] / second_m[0]:.6g}; if it is cropped or padded, "
            "pass --frame shifted=PIXELS or --frame as-is."
        )
    else:
        advice = "Pass --pixel-size for the one without a georeference, or save both on one grid."
    raise GraphError(
        f"The {first_role} is {first_shape[1]} x {first_shape[0]} px and the {second_role} is {second_shape[1]} x "
        f"{second_shape[0]} px, and nothing states how they are related. {advice}"
    )


def _move_to_image(truth: RoadGraph, proposal: RoadGraph, image: RoadGraph, hints: CoordinateHints) -> GraphPair:
    """Georeference the sides in pixels by `image`, and clip map coordinates that reach well beyond it."""
    image_frame, size_m = image.georeference, get_reading(image).size_m
    assert size_m is not None
    if image_frame is None:
        check_tile_frames(truth, proposal)
        return (truth, proposal) if truth.georeference is None else merge_georeferences(truth, proposal, hints.frame)
    tile_frame = image_frame if truth.georeference is None or is_off_tile(truth) else truth.georeference
    graphs = []
    for role, graph in zip(ROLES, (truth, proposal), strict=True):
        reading = get_reading(graph)
        if graph.georeference is None:
            if role == "truth" or hints.frame is None:
                _check_same_size(image, graph, "image", role)
            frame = tile_frame if reading.is_scale_stated else image_frame
            # The round trip through the CRS rounds these nodes like those of the side in map coordinates.
            nodes = frame.from_crs(frame.to_crs(graph.nodes, frame.crs), frame.crs)
            graph = update_graph(graph, RoadGraph(nodes, graph.edges, frame))
        elif is_off_tile(graph):
            graph = merge_georeferences(image, graph, None)[1]
            is_outside = (graph.nodes < -MAX_OVERSHOOT_M) | (graph.nodes > np.add(size_m, MAX_OVERSHOOT_M))
            if hints.clips_to_image and is_outside.any():
                graph = update_graph(clip_to_size(graph, size_m), note="clipped to the image")
                if graph.is_empty:
                    raise GraphError(f"All roads of the {role} lie outside the image. Check --images and the CRS.")
        graphs.append(update_graph(graph, graph.to_frame(tile_frame)))
    return graphs[0], graphs[1]
