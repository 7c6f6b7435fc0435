"""Conversions between the graphs' coordinates and the frame in which a protocol scores them."""

import math

import numpy as np

from roadbench._utils.typing import Floats
from roadbench.errors import GraphError
from roadbench.formats.frame_detection import SPACENET_CROP_MARGIN_PX, SPACENET_TILE_PX
from roadbench.graph import RoadGraph
from roadbench.graph.clipping import clip_graph, is_within_box
from roadbench.graph.geometry import canonicalize_graph, filter_nodes
from roadbench.graph.noding import join_touching_roads
from roadbench.graph.redundancy import drop_redundant_chains, drop_redundant_components
from roadbench.metrics.alignment import GraphPair
from roadbench.metrics.protocols import STANDARD_V1, Protocol

# Sat2Graph's scripts convert pixels to degrees with this scale, and put the tile's top-left corner at this origin.
METRES_PER_DEGREE = 111111.0
ORIGIN_LAT_DEG, ORIGIN_LON_DEG = 41.0, -71.0
_COS_ORIGIN_LAT = math.cos(math.radians(ORIGIN_LAT_DEG))

_MAX_TOTAL_LENGTH = 1e8  # In the protocol's unit: metres or pixels.
_CROP_TOLERANCE_PX = 1e-12
_PIXEL_DECIMALS = 9

# The added micrometre keeps rounding error from deciding distances that equal a threshold.
_REDUNDANCY_RADIUS_M = 4.0 + 1e-6  # APLS's default snap radius.
_JOIN_TOLERANCE_M = 0.05 + 1e-6
_MAX_JOIN_COUNT = 16  # Guarantees termination: joining can add edges, whereas the other steps only remove them.


def convert_to_protocol_frame(truth: RoadGraph, proposal: RoadGraph, protocol: Protocol) -> GraphPair:
    """Apply ``protocol.frame`` to a pair from `align_graphs`."""
    for role, graph in (("truth", truth), ("proposal", proposal)):
        if (length := graph.length_m / protocol.pixel_size_m) > _MAX_TOTAL_LENGTH:
            raise GraphError(
                f"The {role} has {length / 1000:,.0f} km of road; the limit for scoring is "
                f"{_MAX_TOTAL_LENGTH / 1000:,.0f} km. Check its units, or split it into tiles."
            )
    match protocol.frame:
        case "canonical" if protocol.version == STANDARD_V1.version:
            return canonicalize_graph(truth), canonicalize_graph(proposal)
        case "canonical":
            return reduce_graph(truth), reduce_graph(proposal)
        case "flipped":
            scale, offset = (1, -1), (0, SPACENET_TILE_PX)
            return truth.transformed(scale, offset), proposal.transformed(scale, offset)
        case "cropped":
            # RNGDet++ clips the truth at the crop's border, but keeps only the proposal nodes strictly inside it.
            low, high = float(SPACENET_CROP_MARGIN_PX), float(SPACENET_TILE_PX - SPACENET_CROP_MARGIN_PX)
            box = (low, low, high, high)
            proposal = filter_nodes(proposal, is_within_box(proposal.nodes, box, margin=_CROP_TOLERANCE_PX))
            return clip_graph(truth, box).transformed(offset=-low), proposal.transformed(offset=-low)
        case "pixels":
            return _convert_to_pixels(truth, protocol), _convert_to_pixels(proposal, protocol)
    return truth, proposal


def reduce_graph(graph: RoadGraph) -> RoadGraph:
    """Return the canonical form of `standard`: that of `canonicalize_graph`, noded and without redundant road.

    Loose components are dropped before roads are joined, so that a redundant piece cannot close a gap.
    """
    graph, join_count = canonicalize_graph(graph), 0
    while True:  # To a fixed point: each step can create new cases for the others.
        reduced = drop_redundant_components(graph, _REDUNDANCY_RADIUS_M, _JOIN_TOLERANCE_M)
        if join_count < _MAX_JOIN_COUNT and (joined := join_touching_roads(reduced, _JOIN_TOLERANCE_M)) is not reduced:
            reduced, join_count = canonicalize_graph(joined), join_count + 1
        reduced = drop_redundant_chains(reduced, _REDUNDANCY_RADIUS_M)
        if reduced is graph:
            return graph
        graph = canonicalize_graph(reduced)


def convert_from_protocol_frame(xy: Floats, protocol: Protocol) -> Floats:
    """Convert (n, 2) positions from ``protocol.frame`` back to the metres of the aligned graphs."""
    match protocol.frame:
        case "flipped":
            return np.column_stack((xy[:, 0], SPACENET_TILE_PX - xy[:, 1]))
        case "cropped":
            return xy + SPACENET_CROP_MARGIN_PX
    return xy * protocol.pixel_size_m


def convert_to_degrees(xy: Floats) -> Floats:
    """Convert (n, 2) positions to (latitude, longitude) as Sat2Graph's scripts do."""
    lat_lon = np.empty_like(xy)
    lat_lon[:, 0] = ORIGIN_LAT_DEG - xy[:, 1] / METRES_PER_DEGREE
    lat_lon[:, 1] = ORIGIN_LON_DEG + (xy[:, 0] / METRES_PER_DEGREE) / _COS_ORIGIN_LAT
    return lat_lon


def convert_from_degrees(lat_lon: Floats) -> Floats:
    """Invert `convert_to_degrees`."""
    east_deg, south_deg = (lat_lon[:, 1] - ORIGIN_LON_DEG) * _COS_ORIGIN_LAT, ORIGIN_LAT_DEG - lat_lon[:, 0]
    return np.column_stack((east_deg, south_deg)) * METRES_PER_DEGREE


def _convert_to_pixels(graph: RoadGraph, protocol: Protocol) -> RoadGraph:
    # Rounding removes the error of the round trip through metres, which would otherwise decide ties.
    graph = RoadGraph((graph.nodes / protocol.pixel_size_m).round(_PIXEL_DECIMALS), graph.edges)
    return graph if protocol.window_px is None else filter_nodes(graph, is_within_box(graph.nodes, protocol.window_px))
