"""The PaLiS representation, and the encoder from a graph to it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.tensors import convert_tensor
from roadbench._utils.typing import Floats, Floats32, Ints
from roadbench.graph import RoadGraph
from roadbench.graph.clipping import clip_graph
from roadbench.graph.spatial_index import project_to_segment
from roadbench.graph.topology import Chains, build_adjacency, find_chains

BACKGROUND, ROAD, JUNCTION, OVERPASS = range(4)
"""The patch classes; the paper calls the last three I, X and T."""

NEIGHBOURS = ((1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1))
"""The (dx, dy) offsets of a patch's neighbours, in the order of `Patches.links`. Opposite ones are 4 apart."""
NEIGHBOUR_COUNT = len(NEIGHBOURS)

_MIN_OVERLAP_PATCHES = 1 / 8  # A road with a shorter length inside a patch does not count towards its class.
_MAX_AXIS_DISTANCE_PATCHES = 0.95
_GRID_TOLERANCE_PATCHES = 1e-9


@dataclass(frozen=True)
class Patches:
    """The roads of an image as a grid of square patches, each with a class and a line segment.

    Attributes
    ----------
    classes
        (rows, columns, 4) probabilities of background, I, X and T.
    segments
        (rows, columns, 4) endpoints (x0, y0, x1, y1), in pixels from each patch's top-left corner.
    shape
        The image's (height, width) in pixels.
    patch_px
        The side length of a patch.
    links
        (rows, columns, 8) probabilities that the road continues into each of `NEIGHBOURS`, or None.
    """

    classes: Floats32
    segments: Floats32
    shape: tuple[int, int]
    patch_px: int = 8
    links: Floats32 | None = None

    def __post_init__(self) -> None:
        for name in ("classes", "segments", "links"):  # A user's network gives tensors, in a batch of one.
            object.__setattr__(self, name, convert_tensor(getattr(self, name), ndim=3))

    def compute_endpoints_px(self, rows: Ints, columns: Ints) -> Floats:
        """Return the (n, 2, 2) endpoints of ``segments[rows, columns]``, in pixels from the image's top-left corner."""
        origins_px = np.column_stack((columns, rows)) * float(self.patch_px)
        endpoints_px: Floats = self.segments[rows, columns].reshape(-1, 2, 2) + origins_px[:, None]
        return endpoints_px


class _PatchAccumulator(NamedTuple):
    """By patch: the number of roads, the length and endpoints of the longest (in patches), and the links."""

    road_count: Ints
    max_length: Floats
    segments: Floats32
    links: Floats32


def encode(graph: RoadGraph, shape: tuple[int, int], patch_px: int = 8) -> Patches:
    """Convert a road graph to patches.

    A patch that contains a junction is X. Any other is I if it contains one road, and T if it contains several.
    Its segment runs from where its longest road enters the patch to where that road leaves it or ends.

    Parameters
    ----------
    graph
        The roads, in pixels. Parts outside the image are clipped.
    shape
        The image's (height, width) in pixels.
    patch_px
        The side length of a patch.

    Returns
    -------
    Patches
        One-hot classes, segments and binary links.
    """
    height, width = shape
    grid_shape = (math.ceil(height / patch_px), math.ceil(width / patch_px))
    graph = clip_graph(graph, (0, 0, width, height))
    arcs = build_adjacency(len(graph.nodes), graph.edges)
    accumulator = _PatchAccumulator(
        road_count=np.zeros(grid_shape, np.int64),
        max_length=np.zeros(grid_shape),
        segments=np.zeros((*grid_shape, 4), np.float32),
        links=np.zeros((*grid_shape, NEIGHBOUR_COUNT), np.float32),
    )
    _traverse_chains(graph.nodes / patch_px, find_chains(arcs), accumulator)
    labels = np.where(accumulator.road_count > 1, OVERPASS, accumulator.road_count)
    last_patch_xy = (grid_shape[1] - 1, grid_shape[0] - 1)
    columns, rows = np.minimum(graph.nodes[arcs.degree > 2] // patch_px, last_patch_xy).astype(int).T
    labels[rows, columns] = JUNCTION
    classes = np.eye(4, dtype=np.float32).take(labels, axis=0)
    return Patches(classes, accumulator.segments * np.float32(patch_px), (height, width), patch_px, accumulator.links)


def compute_nearest_axes(graph: RoadGraph, shape: tuple[int, int], patch_px: int) -> Floats32:
    """Compute the position and orientation of the road nearest to each patch's centre.

    Unlike segment endpoints, these targets vary continuously as a road rotates or crosses a patch border.

    Parameters
    ----------
    graph, shape, patch_px
        As for `encode`.

    Returns
    -------
    Floats32
        (rows, columns, 5): the (x, y) offset to the road in patches, the cosine and sine of twice its angle, and 1.
        All five are 0 where no road is within `_MAX_AXIS_DISTANCE_PATCHES`.
    """
    axes = np.zeros((math.ceil(shape[0] / patch_px), math.ceil(shape[1] / patch_px), 5), np.float32)
    _fill_nearest_axes(graph.segments / patch_px - 0.5, np.full(axes.shape[:2], _MAX_AXIS_DISTANCE_PATCHES), axes)
    return axes


@internal_kernel
def _record_segment(
    accumulator: _PatchAccumulator, row: int, column: int, x0: float, y0: float, x1: float, y1: float, length: float
) -> None:
    """Record a road that runs for `length` inside one patch, from (x0, y0) to (x1, y1)."""
    if length >= _MIN_OVERLAP_PATCHES:
        accumulator.road_count[row, column] += 1
    if length > accumulator.max_length[row, column]:
        accumulator.max_length[row, column] = length
        accumulator.segments[row, column, 0], accumulator.segments[row, column, 1] = x0 - column, y0 - row
        accumulator.segments[row, column, 2], accumulator.segments[row, column, 3] = x1 - column, y1 - row


@internal_kernel
def _record_link(accumulator: _PatchAccumulator, row: int, column: int, next_row: int, next_column: int) -> None:
    """Link two patches in both directions, if they are neighbours."""
    for direction in range(NEIGHBOUR_COUNT):
        if NEIGHBOURS[direction][0] == next_column - column and NEIGHBOURS[direction][1] == next_row - row:
            opposite = (direction + NEIGHBOUR_COUNT // 2) % NEIGHBOUR_COUNT
            accumulator.links[row, column, direction] = accumulator.links[next_row, next_column, opposite] = 1.0


@internal_kernel
def _find_next_grid_crossing(start: float, delta: float, t: float) -> float:
    """Return the smallest u > `t` for which ``start + u * delta`` is an integer, or inf."""
    if delta == 0.0:
        return np.inf
    position = start + t * delta
    if delta > 0:
        return (math.floor(position + _GRID_TOLERANCE_PATCHES) + 1 - start) / delta
    return (math.ceil(position - _GRID_TOLERANCE_PATCHES) - 1 - start) / delta


@kernel
def _traverse_chains(xy: Floats, chains: Chains, accumulator: _PatchAccumulator) -> None:
    """Split each chain at the grid lines, and record its segments and links. `xy` is in patches."""
    last_row, last_column = accumulator.road_count.shape[0] - 1, accumulator.road_count.shape[1] - 1
    for chain in range(len(chains.start) - 1):
        x = entry_x = xy[chains.nodes[chains.start[chain]], 0]
        y = entry_y = xy[chains.nodes[chains.start[chain]], 1]
        row = linked_row = min(int(y), last_row)
        column = linked_column = min(int(x), last_column)
        length = 0.0
        for i in range(chains.start[chain] + 1, chains.start[chain + 1]):
            x0, y0 = xy[chains.nodes[i - 1], 0], xy[chains.nodes[i - 1], 1]
            dx, dy = xy[chains.nodes[i], 0] - x0, xy[chains.nodes[i], 1] - y0
            t, edge_length = 0.0, math.sqrt(dx * dx + dy * dy)
            while t < 1.0:
                next_t = min(_find_next_grid_crossing(x0, dx, t), _find_next_grid_crossing(y0, dy, t), 1.0)
                next_row = min(int(y0 + dy * (t + next_t) / 2), last_row)
                next_column = min(int(x0 + dx * (t + next_t) / 2), last_column)
                if next_row != row or next_column != column:
                    _record_segment(accumulator, row, column, entry_x, entry_y, x, y, length)
                    row, column, entry_x, entry_y, length = next_row, next_column, x, y, 0.0
                length += (next_t - t) * edge_length
                if length >= _MIN_OVERLAP_PATCHES:
                    _record_link(accumulator, linked_row, linked_column, row, column)
                    linked_row, linked_column = row, column
                t, x, y = next_t, x0 + dx * next_t, y0 + dy * next_t
        _record_segment(accumulator, row, column, entry_x, entry_y, x, y, length)
        _record_link(accumulator, linked_row, linked_column, min(int(y), last_row), min(int(x), last_column))


@kernel
def _fill_nearest_axes(segments: Floats, min_distances: Floats, axes: Floats32) -> None:
    """Fill `axes` from `segments`, whose coordinates are in patches with the patch centres at integers."""
    for i in range(len(segments)):
        x0, y0, x1, y1 = segments[i, 0, 0], segments[i, 0, 1], segments[i, 1, 0], segments[i, 1, 1]
        dx, dy = x1 - x0, y1 - y0
        squared_length = dx * dx + dy * dy
        for row in range(max(math.floor(min(y0, y1)), 0), min(math.ceil(max(y0, y1)) + 1, axes.shape[0])):
            for column in range(max(math.floor(min(x0, x1)), 0), min(math.ceil(max(x0, x1)) + 1, axes.shape[1])):
                distance, t = project_to_segment(column - x0, row - y0, dx, dy)
                if distance < min_distances[row, column] and squared_length > 0:
                    min_distances[row, column], axes[row, column, 4] = distance, 1.0
                    axes[row, column, 0], axes[row, column, 1] = x0 + t * dx - column, y0 + t * dy - row
                    axes[row, column, 2] = (dx * dx - dy * dy) / squared_length
                    axes[row, column, 3] = 2 * dx * dy / squared_length
