"""Selecting the pairs of points that the edge scorer sees, and labelling them from a graph."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import shapely
from scipy.spatial import KDTree

from roadbench._utils.jit import kernel
from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.graph import RoadGraph
from roadbench.graph.clipping import is_within_box
from roadbench.graph.spatial_index import Grid, build_point_grid, query_grid
from roadbench.graph.subdivision import subdivide_edges
from roadbench.graph.topology import Adjacency, build_adjacency
from roadbench.learning.data import Labels

_SUBDIVISION_PX = 4.0
_CROSSING_EXCLUSION_PX = 4.0  # A point this close to an overpass could belong to either road.
_FOCUS_RADIUS_PX = 32.0
_FOCUS_WEIGHT = 9.0  # Of a source near a junction, dead end or overpass, relative to the other sources.
_MAX_PATH_PER_RADIUS = 1.25
_POINT_NOISE_SD_PX = 1.0


@dataclass(frozen=True)
class PairSampling:
    """The parameters of `sample_pairs`.

    Parameters
    ----------
    source_count, target_count
        The sources in a crop, and the targets of a source.
    spacing_px
        The suppression radius between points.
    radius_px
        The maximum distance from a source to its targets.
    keypoint_dropout
        The probability that a junction or dead end is treated as an ordinary point, as when its detection fails.
    """

    source_count: int = 32
    target_count: int = 8
    spacing_px: float = 16.0
    radius_px: float = 64.0
    keypoint_dropout: float = 0.0


def sample_pairs(graph_px: RoadGraph, shape: tuple[int, int], sampling: PairSampling) -> Labels:
    """Draw the edge scorer's queries and labels for a crop. The graph's coordinates seed the draw.

    1. Points on the roads are suppressed in random order. Junctions and dead ends go first, and always stay.
    2. Sources are drawn with replacement, more often near a junction, dead end or overpass.
    3. Each source is paired with its nearest points, and the pairs are labelled with `label_pairs`.

    Parameters
    ----------
    graph_px
        The crop's roads, in pixels.
    shape
        The crop's (height, width).
    sampling
        The counts and distances.

    Returns
    -------
    dict
        ``pair_points``, the (source_count, 1 + target_count, 2) positions of each source and its targets, with noise;
        and the (source_count, target_count) masks ``pair_mask``, false for padding, and ``pair_labels``.
    """
    rng = np.random.default_rng(zlib.crc32(graph_px.nodes.tobytes()))
    dense_graph, crossings = subdivide_edges(graph_px, _SUBDIVISION_PX), _find_crossings(graph_px)
    xy = dense_graph.nodes
    degree = np.bincount(dense_graph.edges.ravel(), minlength=len(xy))
    is_eligible = (degree > 0) & is_within_box(xy, (0, 0, shape[1], shape[0]))
    is_keypoint = is_eligible & (degree != 2)
    is_eligible &= ~_is_near(xy, crossings, _CROSSING_EXCLUSION_PX)
    sources = np.zeros(sampling.source_count, np.int64)
    targets = np.full((sampling.source_count, sampling.target_count), -1)
    points, labels = np.zeros((len(sources), 1 + sampling.target_count, 2)), targets >= 0
    if is_eligible.any():
        is_protected = is_eligible & is_keypoint & (rng.random(len(xy)) >= sampling.keypoint_dropout)  # 1
        order = np.append(np.flatnonzero(is_protected), rng.permutation(np.flatnonzero(is_eligible & ~is_protected)))
        nodes = order[suppress_points(xy[order], sampling.spacing_px, int(is_protected.sum()))]
        is_focus = _is_near(xy[nodes], np.concatenate((xy[is_keypoint], crossings)), _FOCUS_RADIUS_PX)  # 2
        weights = np.where(is_focus, _FOCUS_WEIGHT, 1.0)
        sources = rng.choice(len(nodes), sampling.source_count, p=weights / weights.sum())
        targets = find_neighbours(xy[nodes], sampling.target_count, sampling.radius_px)[sources]  # 3
        target_nodes = np.where(targets >= 0, nodes[targets], -1)
        labels = label_pairs(dense_graph, nodes[sources], target_nodes, _MAX_PATH_PER_RADIUS * sampling.radius_px)
        points = rng.normal(xy[nodes], _POINT_NOISE_SD_PX)[np.column_stack((sources, targets))]
    return {"pair_points": points.astype(np.float32), "pair_mask": targets >= 0, "pair_labels": labels}


def suppress_points(points: Floats, radius: float, protected_count: int = 0) -> Bools:
    """Apply greedy non-maximum suppression.

    Parameters
    ----------
    points
        (n, 2) positions, in order of priority.
    radius
        A point is dropped if an earlier point that was kept is within this distance, inclusive.
    protected_count
        How many of the first points are never dropped.

    Returns
    -------
    numpy.ndarray
        The mask of the points that are kept.
    """
    points, is_kept = np.array(points, np.float64, order="C"), np.ones(len(points), bool)
    _suppress_in_order(points, build_point_grid(points, radius), float(radius), int(protected_count), is_kept)
    return is_kept


def find_neighbours(points: Floats, count: int, radius: float) -> Ints:
    """Find the nearest other points of each point.

    Parameters
    ----------
    points
        (n, 2) positions.
    count, radius
        The maximum number and distance of a point's neighbours.

    Returns
    -------
    numpy.ndarray
        (n, count) indices into `points`, nearest first, padded with -1.
    """
    _, indices = KDTree(points).query(points, list(range(2, count + 2)), distance_upper_bound=radius)
    return np.where(indices < len(points), indices, -1).astype(np.int64)


def label_pairs(graph: RoadGraph, sources: Ints, targets: Ints, max_path_length: float) -> Bools:
    """Find the targets that a breadth-first search from their source reaches without passing another of its targets.

    Parameters
    ----------
    graph
        The roads, subdivided into edges of similar length.
    sources, targets
        (n,) and (n, target_count) node indices. `targets` is padded with -1.
    max_path_length
        The search stops at this distance along the roads.

    Returns
    -------
    numpy.ndarray
        A mask with the shape of `targets`.
    """
    arcs, labels = build_adjacency(len(graph.nodes), graph.edges), np.zeros(targets.shape, bool)
    queries = np.ascontiguousarray(np.column_stack((sources, targets)), np.int64)
    _search_targets(graph.nodes, arcs, queries, float(max_path_length), labels)
    return labels


def _find_crossings(graph: RoadGraph) -> Floats:
    """Return the (n, 2) points at which edges cross without a shared node."""
    lines = np.asarray(shapely.linestrings(graph.segments))
    first, second = shapely.STRtree(lines).query(lines, predicate="crosses")
    crossings: Floats = shapely.get_coordinates(shapely.intersection(lines[first], lines[second]))
    return crossings


def _is_near(points: Floats, others: Floats, radius: float) -> Bools:
    if not len(others):
        return np.zeros(len(points), bool)
    return np.asarray(KDTree(others).query(points)[0]) <= radius


@kernel
def _suppress_in_order(points: Floats, grid: Grid, radius: float, protected_count: int, is_kept: Bools) -> None:
    for i in range(len(points)):
        if is_kept[i]:
            for k in range(query_grid(grid, points[i, 0], points[i, 1], radius)):
                j = grid.candidates[k]
                dx, dy = points[j, 0] - points[i, 0], points[j, 1] - points[i, 1]
                if j > i and j >= protected_count and dx * dx + dy * dy <= radius * radius:
                    is_kept[j] = False


@kernel
def _search_targets(xy: Floats, arcs: Adjacency, queries: Ints, max_path_length: float, labels: Bools) -> None:
    """Fill `labels` for `queries`, whose rows hold a source and then its targets."""
    queue, distances = np.empty(len(xy), np.int64), np.empty(len(xy), np.float64)
    visit_stamps = np.zeros(len(xy), np.int64)  # One more than the last row that reached each node.
    for row in range(len(queries)):
        source, queue_start, queue_end = queries[row, 0], 0, 1
        queue[0], distances[source], visit_stamps[source] = source, 0.0, row + 1
        while queue_start < queue_end:
            node, is_target = queue[queue_start], False
            queue_start += 1
            for column in range(labels.shape[1]):
                if queries[row, column + 1] == node:
                    labels[row, column] = is_target = True
            if is_target and node != source:
                continue
            for arc in range(arcs.start[node], arcs.start[node + 1]):
                head = arcs.head[arc]
                dx, dy = xy[head, 0] - xy[node, 0], xy[head, 1] - xy[node, 1]
                distance = distances[node] + math.sqrt(dx * dx + dy * dy)
                if visit_stamps[head] != row + 1 and distance <= max_path_length:
                    queue[queue_end], distances[head], visit_stamps[head] = head, distance, row + 1
                    queue_end += 1
