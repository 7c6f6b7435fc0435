"""RoadTracer's junction metric: clusters of junctions, matched by the bearings of their arms.

An arm is a road that leaves a cluster. Lengths are in the protocol's unit: metres or pixels.
"""

import math
from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.graph import RoadGraph
from roadbench.graph.clipping import is_within_box
from roadbench.graph.spatial_index import Grid, build_point_grid, query_grid
from roadbench.graph.topology import Adjacency, build_adjacency
from roadbench.metrics.coordinates import convert_from_protocol_frame
from roadbench.metrics.parameters import JunctionParameters
from roadbench.metrics.protocols import Protocol
from roadbench.metrics.results import JunctionResult, compute_harmonic_mean

_MAX_ARM_ANGLE_RAD = math.pi / 2
_FRACTION_TOLERANCE = 1e-12
# The path length searched for cluster members, without and with grouping by the nearest truth anchor.
_SEARCH_LENGTH_IN_CLUSTER_RADII = 2
_GROUPED_SEARCH_LENGTH_IN_CLUSTER_RADII = 3
_MATCH_CELL_IN_MATCH_RADII = 2
_ANCHOR_CELL_IN_MATCH_RADII = 4
_UNBOUNDED_WINDOW = (-np.inf, -np.inf, np.inf, np.inf)


class _Clusters(NamedTuple):
    """Clusters of junctions. Cluster i has the arms ``arm_start[i]:arm_start[i + 1]`` of `bearing_rad`."""

    anchor_xy: Floats
    arm_start: Ints
    bearing_rad: Floats


class _SearchBuffers(NamedTuple):
    """Work arrays of the depth-first search.

    Attributes
    ----------
    arc_search_id, member_search_id
        The id of the last search that traversed each arc, and that had each node as a cluster member.
    visited_nodes, end_xy
        The outputs: the nodes passed, and the positions at which branches stopped.
    stack, remaining_length
        For each depth: (node, next arc), and the path length still to travel.
    """

    arc_search_id: Ints
    member_search_id: Ints
    visited_nodes: Ints
    end_xy: Floats
    stack: Ints
    remaining_length: Floats


def score_junctions(truth: RoadGraph, proposal: RoadGraph, protocol: Protocol) -> JunctionResult:
    """Compute the junction metric for a pair that is already in the protocol's frame."""
    parameters, is_legacy = protocol.junction, protocol.is_legacy
    assert parameters is not None
    truth_clusters = _cluster_junctions(truth, parameters, None)
    truth_xy = truth_clusters.anchor_xy
    proposal_clusters = _cluster_junctions(proposal, parameters, truth_xy if is_legacy and len(truth_xy) else None)
    proposal_xy = proposal_clusters.anchor_xy

    window = protocol.window_px or _UNBOUNDED_WINDOW
    truth_is_counted = is_within_box(truth_xy, window, parameters.border)
    truth_is_matched, proposal_is_matched = np.zeros(len(truth_xy), bool), np.zeros(len(proposal_xy), bool)
    grid = build_point_grid(proposal_xy, _MATCH_CELL_IN_MATCH_RADII * parameters.match_radius)
    correct, extra = _match_clusters(
        truth_clusters, truth_is_counted, proposal_clusters, grid, parameters.match_radius, is_legacy,
        truth_is_matched, proposal_is_matched,
    )  # fmt: skip
    is_false_positive = is_within_box(proposal_xy, window, parameters.border) & ~proposal_is_matched
    total, extra = int(truth_is_counted.sum()), extra + int(is_false_positive.sum())

    if total or is_legacy:
        precision = correct / (correct + extra) if correct + extra else 0.0
        recall = correct / total if total else math.nan
        f1 = compute_harmonic_mean(precision, recall)
    else:
        precision = recall = f1 = float(not extra and truth.is_empty == proposal.is_empty)
    return JunctionResult(
        precision, recall, f1, total, correct, extra, protocol.signature,
        found=convert_from_protocol_frame(truth_xy[truth_is_matched], protocol),
        missed=convert_from_protocol_frame(truth_xy[truth_is_counted & ~truth_is_matched], protocol),
        false=convert_from_protocol_frame(proposal_xy[is_false_positive], protocol),
    )  # fmt: skip


def _cluster_junctions(graph: RoadGraph, parameters: JunctionParameters, truth_anchor_xy: Floats | None) -> _Clusters:
    """Cluster junctions by distance, or by the nearest of `truth_anchor_xy` as the original script does."""
    xy, adjacency = graph.nodes.copy(), build_adjacency(len(graph.nodes), graph.edges)
    junctions = np.flatnonzero(adjacency.degree > 2)
    node_group = np.full(len(xy), -1)
    if truth_anchor_xy is not None:
        grid = build_point_grid(truth_anchor_xy, _ANCHOR_CELL_IN_MATCH_RADII * parameters.match_radius)
        groups, distances = _find_nearest_anchors(xy[junctions], truth_anchor_xy, grid)
        node_group[junctions] = groups
        # Sort by group, with the junction nearest to the group's anchor first.
        distance_order = np.lexsort((distances, groups))
        is_nearest = np.zeros(len(junctions), bool)
        is_nearest[distance_order[np.flatnonzero(np.diff(groups[distance_order], prepend=-1))]] = True
        junctions = junctions[np.lexsort((~is_nearest, groups))]

    size = len(adjacency.head) + 2
    buffers = _SearchBuffers(
        np.zeros(size, np.int64), np.zeros(len(xy), np.int64), np.empty(size, np.int64),
        np.empty((size, 2)), np.empty((size, 2), np.int64), np.empty(size),
    )  # fmt: skip
    arm_capacity = size
    while True:
        anchors, arm_start, bearing_rad = _build_clusters(
            xy, adjacency, junctions, node_group, parameters.cluster_radius, parameters.match_radius,
            buffers, arm_capacity,
        )  # fmt: skip
        if arm_start[-1] <= arm_capacity:
            return _Clusters(xy[anchors], arm_start, bearing_rad)
        arm_capacity = arm_start[-1]
        buffers.arc_search_id[:] = buffers.member_search_id[:] = 0


@internal_kernel
def _compute_distance(xy: Floats, row: int, x: float, y: float) -> float:
    dx, dy = xy[row, 0] - x, xy[row, 1] - y
    return math.sqrt(dx * dx + dy * dy)


@kernel
def _find_nearest_anchors(xy: Floats, anchor_xy: Floats, grid: Grid) -> tuple[Ints, Floats]:
    """Return the index of each point's nearest anchor (the lowest on a tie), and the distance to it."""
    nearest, distances = np.zeros(len(xy), np.int64), np.empty(len(xy), np.float64)
    for point in range(len(xy)):
        x, y = xy[point, 0], xy[point, 1]
        radius, best_distance = grid.cell_size / _ANCHOR_CELL_IN_MATCH_RADII, np.inf
        while best_distance > radius:
            radius *= 2
            for candidate in range(query_grid(grid, x, y, radius)):
                anchor = grid.candidates[candidate]
                distance = _compute_distance(anchor_xy, anchor, x, y)
                if distance < best_distance or (distance == best_distance and anchor < nearest[point]):
                    best_distance, nearest[point] = distance, anchor
        distances[point] = best_distance
    return nearest, distances


@internal_kernel
def _search_depth_first(
    xy: Floats, adjacency: Adjacency, source: int, max_length: float, search_id: int, stop_at_junctions: bool,
    buffers: _SearchBuffers, end_count: int,
) -> tuple[int, int]:  # fmt: skip
    """Traverse the edges that `search_id` has not traversed yet, up to `max_length` from `source`.

    With `stop_at_junctions`, a branch also ends at a junction that is not a cluster member. End positions are
    appended to the first `end_count` rows of ``buffers.end_xy``. Returns the visited node count and the new end count.
    """
    stack, remaining_length, end_xy = buffers.stack, buffers.remaining_length, buffers.end_xy
    stack[0, 0], stack[0, 1], remaining_length[0] = source, adjacency.start[source], max_length
    depth = visited_count = 0
    while depth >= 0:
        u, arc, remaining = stack[depth, 0], stack[depth, 1], remaining_length[depth]
        if arc == adjacency.start[u + 1]:
            depth -= 1
            continue
        stack[depth, 1] += 1
        if buffers.arc_search_id[arc] == search_id:
            continue
        buffers.arc_search_id[arc] = buffers.arc_search_id[adjacency.reverse[arc]] = search_id
        v = adjacency.head[arc]
        length, degree = _compute_distance(xy, v, xy[u, 0], xy[u, 1]), adjacency.start[v + 1] - adjacency.start[v]
        if remaining <= length:
            for axis in range(2):
                end_xy[end_count, axis] = xy[u, axis] + (xy[v, axis] - xy[u, axis]) * (remaining / length)
            end_count += 1
        elif stop_at_junctions and degree > 2 and buffers.member_search_id[v] != search_id:
            end_xy[end_count, 0], end_xy[end_count, 1] = xy[v, 0], xy[v, 1]
            end_count += 1
        else:
            buffers.visited_nodes[visited_count] = v
            visited_count += 1
            depth += 1
            stack[depth, 0], stack[depth, 1], remaining_length[depth] = v, adjacency.start[v], remaining - length
    return visited_count, end_count


@kernel
def _build_clusters(
    xy: Floats, adjacency: Adjacency, junctions: Ints, node_group: Ints, cluster_radius: float, arm_length: float,
    buffers: _SearchBuffers, arm_capacity: int,
) -> tuple[Ints, Ints, Floats]:  # fmt: skip
    """Return the anchor nodes, `arm_start` and `bearing_rad`. Arms beyond `arm_capacity` are counted but not stored."""
    anchors, arm_start = np.empty(len(junctions), np.int64), np.zeros(len(junctions) + 1, np.int64)
    bearing_rad = np.empty(arm_capacity, np.float64)
    members, is_clustered = np.empty(len(junctions), np.int64), np.zeros(len(xy), np.int64)
    cluster_count = 0
    for i in range(len(junctions)):
        anchor = junctions[i]
        if is_clustered[anchor]:
            continue
        # Each junction has two search ids: `search_id - 1` finds the members, and `search_id` the arms.
        search_id, member_count, visited_count, arm_count = 2 * i + 2, 1, 0, 0
        members[0], buffers.member_search_id[anchor] = anchor, search_id
        x, y, group = xy[anchor, 0], xy[anchor, 1], node_group[anchor]
        is_grouped = group >= 0
        if not is_grouped or i == 0 or node_group[junctions[i - 1]] != group:
            radii = _GROUPED_SEARCH_LENGTH_IN_CLUSTER_RADII if is_grouped else _SEARCH_LENGTH_IN_CLUSTER_RADII
            visited_count, _ = _search_depth_first(
                xy, adjacency, anchor, radii * cluster_radius, search_id - 1, False, buffers, arm_count
            )
        for entry in range(visited_count):
            node = buffers.visited_nodes[entry]
            if adjacency.start[node + 1] - adjacency.start[node] <= 2 or buffers.member_search_id[node] == search_id:
                continue
            if node_group[node] == group if is_grouped else _compute_distance(xy, node, x, y) < cluster_radius:
                buffers.member_search_id[node], is_clustered[node] = search_id, 1
                position = member_count
                while position and members[position - 1] > node:  # Insertion sort.
                    members[position] = members[position - 1]
                    position -= 1
                members[position] = node
                member_count += 1
        for entry in range(member_count):
            _, arm_count = _search_depth_first(
                xy, adjacency, members[entry], arm_length, search_id, True, buffers, arm_count
            )
        first_arm = arm_start[cluster_count]
        for arm in range(min(arm_count, arm_capacity - first_arm)):
            bearing_rad[first_arm + arm] = math.atan2(buffers.end_xy[arm, 1] - y, buffers.end_xy[arm, 0] - x)
        anchors[cluster_count], arm_start[cluster_count + 1] = anchor, first_arm + arm_count
        cluster_count += 1
    return anchors[:cluster_count], arm_start[: cluster_count + 1], bearing_rad


@internal_kernel
def _compute_matched_arm_fraction(source: _Clusters, i: int, target: _Clusters, j: int) -> float:
    """Return the fraction of source cluster i's arms within `_MAX_ARM_ANGLE_RAD` of an arm of target cluster j."""
    matched_count = 0
    for source_arm in range(source.arm_start[i], source.arm_start[i + 1]):
        for target_arm in range(target.arm_start[j], target.arm_start[j + 1]):
            angle_rad = abs(source.bearing_rad[source_arm] - target.bearing_rad[target_arm])
            if min(angle_rad, 2 * math.pi - angle_rad) < _MAX_ARM_ANGLE_RAD:
                matched_count += 1
                break
    return float(matched_count / (source.arm_start[i + 1] - source.arm_start[i]))


@kernel
def _match_clusters(
    truth: _Clusters, truth_is_counted: Bools, proposal: _Clusters, grid: Grid, radius: float, is_legacy: bool,
    truth_is_matched: Bools, proposal_is_matched: Bools,
) -> tuple[float, float]:  # fmt: skip
    """Match greedily in truth order, filling both masks. Return the summed fractions of correct and extra arms."""
    total_correct = total_extra = 0.0
    for i in range(len(truth_is_counted)):
        if not truth_is_counted[i]:
            continue
        x, y = truth.anchor_xy[i, 0], truth.anchor_xy[i, 1]
        best_match, best_score, best_correct, best_extra = -1, -np.inf, 0.0, 0.0
        for candidate in range(query_grid(grid, x, y, radius)):
            j = grid.candidates[candidate]
            distance = _compute_distance(proposal.anchor_xy, j, x, y)
            if proposal_is_matched[j] or distance > radius:
                continue
            truth_arm_count = truth.arm_start[i + 1] - truth.arm_start[i]
            proposal_arm_count = proposal.arm_start[j + 1] - proposal.arm_start[j]
            if truth_arm_count and proposal_arm_count:
                correct = _compute_matched_arm_fraction(truth, i, proposal, j)
                extra = 1 - _compute_matched_arm_fraction(proposal, j, truth, i)
            elif is_legacy or truth_arm_count or proposal_arm_count:
                continue
            else:  # All roads of both clusters end within the arm length, which counts as a full match.
                correct, extra = 1.0, 0.0
            score = correct - extra - distance / radius
            is_better = score > best_score or (score == best_score and j < best_match)
            if is_better and correct > extra + _FRACTION_TOLERANCE:
                best_match, best_score, best_correct, best_extra = j, score, correct, extra
        if best_match >= 0:
            truth_is_matched[i] = proposal_is_matched[best_match] = True
            total_correct += best_correct
            total_extra += best_extra
    return total_correct, total_extra
