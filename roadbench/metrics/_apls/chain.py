"""Control points spaced along chains and projected onto the other graph, as in the SpaceNet challenge's Java scorer.

Lengths are in the protocol's unit: metres or pixels.
"""

from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import kernel
from roadbench._utils.typing import Floats, Ints
from roadbench.graph import RoadGraph
from roadbench.graph.spatial_index import Grid, build_segment_grid, project_to_segment, query_grid
from roadbench.graph.topology import (
    Adjacency,
    Chains,
    build_adjacency,
    find_chains,
    label_components,
    merge_duplicate_nodes,
)
from roadbench.metrics._apls.shortest_paths import ControlPoints, Hierarchy, build_hierarchy
from roadbench.metrics.parameters import ChainAplsParameters

# Keeps rounding error from deciding comparisons of lengths that equal a threshold.
_LENGTH_TOLERANCE = 1e-7
_MIN_SPLIT_LENGTH_IN_SPACINGS = 0.75
_MIN_RING_INTERVAL_COUNT = 3
# The grid's cell size is the sum of these two terms.
_SNAP_RADII_PER_CELL = 4
_CELLS_PER_SPACING = 5
# Tie-break costs, added to the sine of the angle between a control point's heading and a candidate segment.
_OTHER_CHAIN_COST = 1e-4
_OTHER_OFFSET_COST = 1e-5


class _Segments(NamedTuple):
    """Straight segments in chain order. `chain_length` and `chain_interval_count` are indexed by chain."""

    start_xy: Floats
    end_xy: Floats
    chain: Ints
    start_offset: Floats
    chain_length: Floats
    chain_interval_count: Ints


class ChainGraph(NamedTuple):
    """A graph prepared as the source or target of APLS. `chain_component` labels each chain's connected component."""

    hierarchy: Hierarchy
    control_points: ControlPoints
    control_xy: Floats
    control_headings: Floats
    chain_component: Ints
    segments: _Segments
    grid: Grid


def build_chain_graph(graph: RoadGraph, parameters: ChainAplsParameters, is_legacy: bool) -> ChainGraph:
    """Put control points at the ends of every chain and at equal intervals along it."""
    xy, edges = graph.nodes, graph.edges
    if is_legacy:
        xy, edges = merge_duplicate_nodes(xy, edges, np.floor(xy / parameters.same_point + 0.5))
    adjacency = build_adjacency(len(xy), edges)
    chains = _find_chains_with_rings(xy, adjacency, is_legacy)
    entry_offsets, entry_chain, first_nodes = chains.compute_offsets(xy), chains.chain_indices, chains.first
    lengths = entry_offsets[chains.start[1:] - 1]
    spacings = lengths / parameters.spacing + _LENGTH_TOLERANCE / parameters.spacing
    intervals = np.where(spacings < _MIN_SPLIT_LENGTH_IN_SPACINGS, 1, np.maximum(spacings.astype(np.int64) + 1, 2))
    if not is_legacy:
        is_ring = adjacency.degree[first_nodes] == 2
        intervals = np.where(is_ring, np.maximum(intervals, _MIN_RING_INTERVAL_COUNT), intervals)

    # List the interval boundaries of each chain. Where chains share an end node, keep only one of their points.
    point_chain = np.arange(len(lengths)).repeat(intervals + 1)
    first_point = (intervals + 1).cumsum() - intervals - 1
    fraction = (np.arange(len(point_chain)) - first_point[point_chain]) / intervals[point_chain]
    point_of_node = np.full(len(xy), -1)
    point_of_node[chains.last], point_of_node[first_nodes] = first_point + intervals, first_point
    keep = (fraction > 0) & (fraction < 1)
    keep[point_of_node[point_of_node >= 0]] = True
    point_chain = point_chain[keep]
    point_offset = lengths[point_chain] * fraction[keep]

    entries = np.flatnonzero(entry_chain[:-1] == entry_chain[1:])
    start_xy, end_xy = xy[chains.nodes[entries]], xy[chains.nodes[entries + 1]]
    segments = _Segments(start_xy, end_xy, entry_chain[entries], entry_offsets[entries], lengths, intervals)
    control_xy, control_headings = _interpolate_points(segments, point_chain, point_offset)
    cell_size = _SNAP_RADII_PER_CELL * parameters.snap_radius + parameters.spacing / _CELLS_PER_SPACING
    return ChainGraph(
        build_hierarchy(chains, lengths, lengths),
        ControlPoints(point_chain, point_offset, point_offset),
        control_xy,
        control_headings,
        label_components(len(xy), edges)[first_nodes],
        segments,
        build_segment_grid(start_xy, end_xy, cell_size),
    )


def snap_to_chains(source: ChainGraph, target: ChainGraph, parameters: ChainAplsParameters) -> ControlPoints:
    """Project the control points of `source` onto `target`. The chain is -1 if none is within the snap radius."""
    chains, offsets = _project_points(
        source.control_xy, source.control_headings, source.control_points, target.segments, target.grid,
        parameters.snap_radius + _LENGTH_TOLERANCE, parameters.same_point,
    )  # fmt: skip
    return ControlPoints(chains, offsets, offsets)


def _find_chains_with_rings(xy: Floats, adjacency: Adjacency, is_legacy: bool) -> Chains:
    """Find the chains, splitting a ring at every node if `is_legacy`, else at the node farthest from its centroid."""
    chains = find_chains(adjacency)
    is_end = adjacency.degree != 2
    rings = np.flatnonzero(~is_end[chains.first])
    for ring in rings:
        nodes = chains.nodes[chains.start[ring] : chains.start[ring + 1]]
        if not is_legacy:
            points = xy[nodes]
            segment_lengths = np.hypot(*np.diff(points, axis=0).T)
            centroid = np.average((points[1:] + points[:-1]) / 2, axis=0, weights=segment_lengths)
            radii = np.hypot(*(points - centroid).T)
            nodes = nodes[np.argmax(radii > radii.max() - _LENGTH_TOLERANCE)]
        is_end[nodes] = True
    return find_chains(adjacency, is_end) if len(rings) else chains


@kernel
def _interpolate_points(segments: _Segments, chains: Ints, offsets: Floats) -> tuple[Floats, Floats]:
    """Return the positions and unit headings of points that are sorted by chain and offset."""
    xy, headings = np.empty((len(chains), 2), np.float64), np.empty((len(chains), 2), np.float64)
    segment = 0
    for point in range(len(chains)):
        while segments.chain[segment] < chains[point] or (
            segment + 1 < len(segments.chain)
            and segments.chain[segment + 1] == chains[point]
            and segments.start_offset[segment + 1] <= offsets[point]
        ):
            segment += 1
        dx = segments.end_xy[segment, 0] - segments.start_xy[segment, 0]
        dy = segments.end_xy[segment, 1] - segments.start_xy[segment, 1]
        length = np.sqrt(dx * dx + dy * dy)
        headings[point, 0], headings[point, 1] = dx / length, dy / length
        local_offset = offsets[point] - segments.start_offset[segment]
        for axis in range(2):
            xy[point, axis] = segments.start_xy[segment, axis] + local_offset * headings[point, axis]
    return xy, headings


@kernel
def _project_points(
    xy: Floats, headings: Floats, source_points: ControlPoints, target: _Segments, grid: Grid,
    radius: float, merge_distance: float,
) -> tuple[Ints, Floats]:  # fmt: skip
    """Return each point's chain and offset in `target`. Within `merge_distance` of a control point, it moves there."""
    chains, offsets = np.empty(len(xy), np.int64), np.zeros(len(xy), np.float64)
    for point in range(len(xy)):
        x, y = xy[point, 0], xy[point, 1]
        chains[point], best_distance, best_tie_break_cost = -1, np.inf, np.inf
        for candidate in range(query_grid(grid, x, y, radius)):
            segment = grid.candidates[candidate]
            x0, y0 = target.start_xy[segment, 0], target.start_xy[segment, 1]
            dx, dy = target.end_xy[segment, 0] - x0, target.end_xy[segment, 1] - y0
            distance, fraction = project_to_segment(x - x0, y - y0, dx, dy)
            if distance > radius or distance > best_distance + _LENGTH_TOLERANCE:
                continue
            length, chain = np.sqrt(dx * dx + dy * dy), target.chain[segment]
            offset = target.start_offset[segment] + fraction * length
            # Among equidistant segments prefer a parallel one, then the same chain index and offset as in the source,
            # so that a canonical graph matches itself where roads cross or overlap.
            is_other_chain = chain != source_points.chain[point]
            is_other_offset = abs(offset - source_points.forward[point]) > merge_distance
            tie_break_cost = abs(headings[point, 0] * dy - headings[point, 1] * dx) / length
            tie_break_cost += _OTHER_CHAIN_COST * is_other_chain + _OTHER_OFFSET_COST * is_other_offset
            if distance < best_distance - _LENGTH_TOLERANCE or tie_break_cost < best_tie_break_cost:
                best_distance, best_tie_break_cost = distance, tie_break_cost
                chain_length, intervals = target.chain_length[chain], target.chain_interval_count[chain]
                control_offset = chain_length * (np.floor(offset / chain_length * intervals + 0.5) / intervals)
                chains[point] = chain
                offsets[point] = control_offset if abs(offset - control_offset) < merge_distance else offset
    return chains, offsets
