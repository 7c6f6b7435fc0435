"""The default decoder, which builds a graph from the patches' geometry. Its constants were tuned on held-out tiles."""

import math

import numpy as np
from scipy import ndimage

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.errors import SettingsError
from roadbench.graph import RoadGraph
from roadbench.graph.finishing import Finish, finish
from roadbench.graph.gap_closing import Evidence, bridge_gaps, join_crossings
from roadbench.graph.simplify import merge_junctions
from roadbench.graph.spatial_index import Grid, build_point_grid, query_grid
from roadbench.graph.topology import Adjacency, build_adjacency
from roadbench.methods.palis.patches import BACKGROUND, JUNCTION, OVERPASS, Patches

# The columns of a segment array: centre, unit direction, half-length and confidence. Lengths are in patches.
_COLUMN_COUNT = 6
_X, _Y, _DX, _DY, _HALF_LENGTH, _CONFIDENCE = range(_COLUMN_COUNT)
_GRID_CELL_PATCHES = 2.0

# Step 1.
_CANDIDATE_THRESHOLD_FRACTION = 0.15
_WEAK_THRESHOLD_FRACTION = 0.4
_TIE_BREAK_CONFIDENCE_PER_PATCH = 1e-3  # Of two equally confident segments, the longer one is merged first.
_MAX_MERGE_AXIAL_PATCHES = 0.62
_MAX_MERGE_LATERAL_PATCHES = 0.55
_MIN_MERGE_COSINE = 0.8
_MERGE_CONFIDENCE_GAIN = 2  # Two side-by-side segments of confidence 0.5 merge to confidence 1.

# Step 2. The cost of a link is in patches.
_MAX_LINK_DISTANCE_PATCHES = 1.8
_MAX_LINK_LATERAL_PATCHES = 0.7
_MIN_LINK_COSINE = 0.7
_LINK_LATERAL_WEIGHT = 2
_LINK_UNCERTAINTY_COST_PATCHES = 0.5
_MAX_LINK_DEGREE = 6

# Step 3.
_STRONG_ODDS_RATIO = 3.2  # Relative to the odds of the threshold.

# Step 4.
_MIN_TIP_LENGTH_PX = 0.05
_MAX_GAP_PATCHES = 2.2
_GAP_ALLOWANCE_PATCHES = 1.8
_MIN_OVERPASS_PROBABILITY = 0.2
_JUNCTION_WINDOW_PATCHES = 3

# Step 5.
_FINISH = Finish(cut_fragment=64.0, slant=1.5, base=1.0)


def decode(patches: Patches, threshold: float = 0.5) -> RoadGraph:
    """Reconstruct a road graph from patches.

    1. Merge segments that describe the same piece of road, such as those of two rows of patches along their common
       border, and combine their confidences.
    2. Link each merged segment to its lowest-cost continuation in both directions.
    3. Prune weak segments, except those on a cycle or on a path between strong segments.
    4. Extend each dead end to the end of its segment, and on to the road ahead of it. This creates the junctions,
       independently of the X class. Roads that cross in a T patch are not connected.
    5. Bridge longer gaps and simplify, with `finish`.

    Parameters
    ----------
    patches
        The output of `encode` or of the network.
    threshold
        The road probability from which the confidence thresholds are derived, in the open interval (0, 1).

    Returns
    -------
    RoadGraph
        The roads, in pixels.
    """
    if not 0 < threshold < 1:
        raise SettingsError(f"threshold must be greater than 0 and less than 1; got {threshold}.")
    patch_px, classes = float(patches.patch_px), patches.classes
    road = np.ascontiguousarray(1 - classes[..., BACKGROUND], np.float32)
    rows, columns = np.nonzero(road >= _CANDIDATE_THRESHOLD_FRACTION * threshold)
    ends = patches.compute_endpoints_px(rows, columns) / patch_px
    half_vectors = (ends[:, 1] - ends[:, 0]) / 2
    half_lengths = np.hypot(*half_vectors.T)
    directions = half_vectors / np.maximum(half_lengths, 1e-9)[:, None]
    candidates: Floats = np.column_stack((ends.mean(axis=1), directions, half_lengths, road[rows, columns]))

    order = np.argsort(-(candidates[:, _CONFIDENCE] + _TIE_BREAK_CONFIDENCE_PER_PATCH * half_lengths), kind="stable")
    segments, labels = _merge_segments(candidates, order, build_point_grid(candidates[:, :2], _GRID_CELL_PATCHES))  # 1
    road[rows, columns] = segments[labels, _CONFIDENCE]
    segments = segments[segments[:, _CONFIDENCE] >= _WEAK_THRESHOLD_FRACTION * threshold]

    continuations, costs = _find_continuations(segments, build_point_grid(segments[:, :2], _GRID_CELL_PATCHES))  # 2
    links = _select_links(continuations, np.argsort(costs, kind="stable"))
    strong_threshold = _STRONG_ODDS_RATIO * threshold / (_STRONG_ODDS_RATIO * threshold + 1 - threshold)
    is_strong = segments[:, _CONFIDENCE] >= strong_threshold
    is_kept = _prune_weak_leaves(build_adjacency(len(segments), links), is_strong)  # 3
    graph, tips, headings = _build_graph_with_tips(segments, is_kept, links[is_kept[links].all(axis=1)], patch_px)  # 4

    # Two roads that leave a junction can share the adjacent patch, which is then class T but not an overpass.
    nearby_junction = ndimage.maximum_filter(classes[..., JUNCTION], _JUNCTION_WINDOW_PATCHES)
    is_overpass = classes[..., OVERPASS] > np.maximum(nearby_junction, _MIN_OVERPASS_PROBABILITY)
    evidence = Evidence(road, np.ascontiguousarray(is_overpass), patch_px, float(threshold))
    graph = bridge_gaps(graph, tips, headings, evidence, _MAX_GAP_PATCHES * patch_px, _GAP_ALLOWANCE_PATCHES * patch_px)
    graph = merge_junctions(join_crossings(graph, evidence), _FINISH.junction)
    return finish(graph, evidence, patches.shape, _FINISH)  # 5


def _build_graph_with_tips(
    segments: Floats, is_kept: Bools, links: Ints, patch_px: float
) -> tuple[RoadGraph, Ints, Floats]:
    """Return the graph in pixels with a tip node at each unlinked segment end, the tip nodes, and their headings."""
    centres_px, directions = segments[:, :2] * patch_px, segments[:, _DX : _DY + 1]
    sources, targets = np.concatenate((links, links[:, ::-1])).T
    is_target_behind = ((centres_px[targets] - centres_px[sources]) * directions[sources]).sum(axis=1) < 0
    is_unlinked = np.column_stack((is_kept, is_kept))  # Ahead, behind.
    is_unlinked[sources, is_target_behind.astype(int)] = False
    tip_segments, is_behind = np.nonzero(is_unlinked)
    headings = directions[tip_segments] * (1 - 2 * is_behind)[:, None]
    tip_lengths_px = np.maximum(segments[tip_segments, _HALF_LENGTH, None] * patch_px, _MIN_TIP_LENGTH_PX)
    tips = len(centres_px) + np.arange(len(tip_segments))
    nodes = np.concatenate((centres_px, centres_px[tip_segments] + headings * tip_lengths_px))
    return RoadGraph(nodes, np.concatenate((links, np.column_stack((tip_segments, tips))))), tips, headings


@internal_kernel
def _compute_relative_pose(segments: Floats, i: int, j: int) -> tuple[float, float, float]:
    """Return the signed axial and unsigned lateral offset of segment j from segment i, and their angle's cosine."""
    x, y = segments[j, _X] - segments[i, _X], segments[j, _Y] - segments[i, _Y]
    dx, dy = segments[i, _DX], segments[i, _DY]
    return x * dx + y * dy, abs(x * dy - y * dx), dx * segments[j, _DX] + dy * segments[j, _DY]


@kernel
def _merge_segments(candidates: Floats, order: Ints, grid: Grid) -> tuple[Floats, Ints]:
    """Cluster `candidates` greedily in `order`. Return the clusters' weighted means, and each candidate's cluster."""
    merged, labels = np.zeros((len(candidates), _COLUMN_COUNT), np.float64), np.empty(len(candidates), np.int64)
    for i in range(len(candidates)):
        labels[i] = -1
    merged_count, radius = 0, _MAX_MERGE_AXIAL_PATCHES + _MAX_MERGE_LATERAL_PATCHES
    for i in order:
        if labels[i] >= 0:
            continue
        weight_sum = x = y = dx = dy = 0.0
        confidence = candidates[i, _CONFIDENCE]
        for k in range(query_grid(grid, candidates[i, _X], candidates[i, _Y], radius)):
            j = grid.candidates[k]
            axial, lateral, cosine = _compute_relative_pose(candidates, i, j)
            if j == i or (
                labels[j] < 0
                and abs(axial) < _MAX_MERGE_AXIAL_PATCHES
                and lateral < _MAX_MERGE_LATERAL_PATCHES
                and abs(cosine) > _MIN_MERGE_COSINE
            ):
                labels[j], weight = merged_count, candidates[j, _CONFIDENCE] * candidates[j, _HALF_LENGTH] + 1e-9
                weight_sum += weight
                x, y = x + weight * candidates[j, _X], y + weight * candidates[j, _Y]
                dx, dy = dx + weight * cosine * candidates[j, _DX], dy + weight * cosine * candidates[j, _DY]
                if j != i:
                    support = _MERGE_CONFIDENCE_GAIN * candidates[j, _CONFIDENCE] * (1 - abs(axial))
                    confidence += (1 - confidence) * min(support, 1.0)
        norm = math.sqrt(dx * dx + dy * dy) + 1e-30
        merged[merged_count, _X], merged[merged_count, _Y] = x / weight_sum, y / weight_sum
        merged[merged_count, _DX], merged[merged_count, _DY] = dx / norm, dy / norm
        merged[merged_count, _HALF_LENGTH], merged[merged_count, _CONFIDENCE] = candidates[i, _HALF_LENGTH], confidence
        labels[i] = merged_count
        merged_count += 1
    return merged[:merged_count], labels


@kernel
def _find_continuations(segments: Floats, grid: Grid) -> tuple[Ints, Floats]:
    """Return the lowest-cost neighbours (or -1) and their costs: ahead of segment i at 2 i, and behind at 2 i + 1."""
    continuations, costs = np.empty(2 * len(segments), np.int64), np.empty(2 * len(segments), np.float64)
    for i in range(len(segments)):
        continuations[2 * i] = continuations[2 * i + 1] = -1
        costs[2 * i] = costs[2 * i + 1] = np.inf
        for k in range(query_grid(grid, segments[i, _X], segments[i, _Y], _MAX_LINK_DISTANCE_PATCHES)):
            j = grid.candidates[k]
            axial, lateral, cosine = _compute_relative_pose(segments, i, j)
            distance = math.sqrt(axial * axial + lateral * lateral)
            mean_lateral = (lateral + _compute_relative_pose(segments, j, i)[1]) / 2
            if (
                j != i
                and distance <= _MAX_LINK_DISTANCE_PATCHES
                and mean_lateral <= _MAX_LINK_LATERAL_PATCHES
                and abs(cosine) >= _MIN_LINK_COSINE
                and abs(axial) >= lateral
            ):
                uncertainty_cost = _LINK_UNCERTAINTY_COST_PATCHES * (1 - segments[j, _CONFIDENCE])
                cost, end = distance + _LINK_LATERAL_WEIGHT * mean_lateral + uncertainty_cost, 2 * i + (axial <= 0)
                if cost < costs[end]:
                    continuations[end], costs[end] = j, cost
    return continuations, costs


@kernel
def _select_links(continuations: Ints, order: Ints) -> Ints:
    """Accept `continuations` in `order`, except between segments that a path of up to three links already joins."""
    segment_count = len(continuations) // 2
    neighbours, degree = np.empty((segment_count, _MAX_LINK_DEGREE), np.int64), np.zeros(segment_count, np.int64)
    links, link_count = np.empty((len(continuations), 2), np.int64), 0
    for end in order:
        i, j = end // 2, continuations[end]
        if j < 0:
            continue
        is_rejected = degree[i] == _MAX_LINK_DEGREE or degree[j] == _MAX_LINK_DEGREE
        for first_hop in neighbours[i, : degree[i]]:
            for second_hop in neighbours[first_hop, : degree[first_hop]]:
                is_rejected |= first_hop == j or second_hop == j
                for last_hop in neighbours[j, : degree[j]]:
                    is_rejected |= second_hop == last_hop
        if not is_rejected:
            neighbours[i, degree[i]], neighbours[j, degree[j]] = j, i
            links[link_count, 0], links[link_count, 1] = i, j
            degree[i] += 1
            degree[j] += 1
            link_count += 1
    return links[:link_count]


@kernel
def _prune_weak_leaves(arcs: Adjacency, is_strong: Bools) -> Bools:
    """Repeatedly remove the segments of degree 0 or 1 that are not strong, and return the mask of those that remain."""
    is_kept, degree = np.empty(len(is_strong), np.bool_), np.empty(len(is_strong), np.int64)
    for segment in range(len(is_kept)):
        is_kept[segment], degree[segment] = True, arcs.start[segment + 1] - arcs.start[segment]
    for start in range(len(is_kept)):
        segment = start
        while is_kept[segment] and degree[segment] <= 1 and not is_strong[segment]:
            is_kept[segment] = False
            for arc in range(arcs.start[segment], arcs.start[segment + 1]):
                if is_kept[arcs.head[arc]]:
                    segment = arcs.head[arc]
                    degree[segment] -= 1
                    break
    return is_kept
