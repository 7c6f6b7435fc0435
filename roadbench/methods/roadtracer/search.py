"""RoadTracer's depth-first search: the graph so far, its windows, and the rule that closes loops."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Floats, Ints, Pixels
from roadbench.graph import RoadGraph
from roadbench.graph.geometry import compact_graph
from roadbench.graph.spatial_index import project_to_segment
from roadbench.learning.tracing.search import (
    MAX_AGENTS,
    NO_INDEX,
    STEP_COUNT,
    Search,
    append_step,
    compute_cell_range,
    create_search,
    find_start_points,
    start_agents,
)
from roadbench.methods.roadtracer.settings import RoadTracerSettings

BUCKET_COUNT = 64
BUCKET_RAD = 2 * math.pi / BUCKET_COUNT
"""Action k is a step at the angle ``k * BUCKET_RAD - pi``, from +x towards +y."""
STOP = -1

_MAX_EXPANDED_DEGREE = 4
_MAX_DEGREE = 8
_EXCLUDED_HOPS = 6
_PARALLEL_COSINE = math.cos(math.radians(18))
_MIN_JOIN_COSINE = math.cos(math.radians(45))
_CONNECTED_VERTEX_BONUS_STEPS = 0.5

# A row is the edge from the vertex `parent_row` to the vertex `node`. A vertex is the row that created it.
_STEP_DTYPE = np.dtype(
    [("x", "f8"), ("y", "f8"), ("from_x", "f8"), ("from_y", "f8"), ("parent_row", "i8"), ("node", "i8")]
)


class TracedGraph(NamedTuple):
    """The state that RoadTracer's rules add to a `Search`.

    Attributes
    ----------
    raster
        The edges so far, drawn at the image's size.
    degree, neighbours
        Vertex v is adjacent to ``neighbours[v, :degree[v]]``.
    visit_stamp, queue
        The work buffers of `_mark_nearby_vertices`.
    """

    line_width_px: float
    join_radius_px: float
    retry_after_join: bool
    raster: Pixels
    degree: Ints
    neighbours: Ints
    visit_stamp: Ints
    queue: Ints


class GraphSearch:
    """The search of one image. Each agent's stack is the chain of parents of its current vertex.

    Parameters
    ----------
    layers
        The (height, width, channels) 8-bit input of the classifier.
    start_points, road_pixel_count, agent_count
        As in `create_search`.
    settings
        The step, the window and the rule that closes loops.
    """

    def __init__(
        self,
        layers: Pixels,
        start_points: Floats,
        road_pixel_count: float,
        settings: RoadTracerSettings,
        agent_count: int = MAX_AGENTS,
    ) -> None:
        self.layers, self.settings = _view_read_only(layers), settings
        self.search = create_search(
            layers.shape[:2],
            start_points,
            road_pixel_count,
            _STEP_DTYPE,
            step_px=settings.step_px,
            max_step_px=(1 + settings.join_steps) * settings.step_px,
            trail_clearance_px=settings.start_clearance_steps * settings.step_px,
            agent_count=agent_count,
        )
        capacity = len(self.search.steps)
        self.graph = TracedGraph(
            line_width_px=float(settings.line_width_px),
            join_radius_px=float(settings.join_steps * settings.step_px),
            retry_after_join=settings.retry_after_join,
            raster=np.zeros(layers.shape[:2], np.uint8),
            degree=np.zeros(capacity, np.int64),
            neighbours=np.zeros((capacity, _MAX_DEGREE), np.int64),
            visit_stamp=np.zeros(capacity, np.int64),
            queue=np.zeros(capacity, np.int64),
        )

    @classmethod
    def from_probabilities(cls, layers: Pixels, road: Pixels, settings: RoadTracerSettings) -> "GraphSearch":
        """Create a search that starts at the peaks of `road`, which holds probabilities scaled to 0..255."""
        return cls(layers, *find_road_peaks(road, settings), settings)

    def run(self, policy: Callable[[Ints], Ints]) -> RoadGraph:
        """Search to the end with `policy`, which maps agents to actions, and return the graph in pixels."""
        while len(agents := start_agents(self.search)):
            self.apply_actions(agents, policy(agents))
        steps = self.search.steps[: self.search.counters[STEP_COUNT]]
        edges = np.column_stack((steps["parent_row"], steps["node"]))[steps["parent_row"] != NO_INDEX]
        return compact_graph(np.column_stack((steps["x"], steps["y"])), edges)

    def compute_window_origins(self, agents: Ints) -> Ints:
        """Return the (x, y) of the top-left corner of each agent's window."""
        vertices = self.search.steps[self.search.current_row[agents]]
        centres: Ints = np.floor(np.column_stack((vertices["x"], vertices["y"])) + 0.5).astype(np.int64)
        return centres - self.settings.view_px // 2

    def render_windows(self, agents: Ints) -> Pixels:
        """Return (agent_count, side, side, channels + 1) windows of the layers, and last of the graph so far."""
        side = self.settings.view_px // self.settings.view_stride
        windows = np.zeros((len(agents), side, side, self.layers.shape[2] + 1), np.uint8)
        origins = self.compute_window_origins(agents)
        _fill_windows(self.layers, self.graph.raster, origins, self.settings.view_stride, windows)
        return windows

    def apply_actions(self, agents: Ints, actions: Ints) -> None:
        """Apply a bucket or `STOP` to the current vertex of each of `agents`."""
        _apply_actions(self.search, self.graph, agents, actions)


def find_road_peaks(road: Pixels, settings: RoadTracerSettings) -> tuple[Floats, int]:
    """Return the result of `find_start_points` at `settings.start_threshold`."""
    return find_start_points(_view_read_only(road), math.ceil(255 * settings.start_threshold))


def _view_read_only(array: Pixels) -> Pixels:
    """Return a contiguous, read-only view, so that a kernel is compiled for one type of array."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@kernel
def _fill_windows(layers: Pixels, raster: Pixels, origins: Ints, stride: int, windows: Pixels) -> None:
    height, width, channel_count = layers.shape
    for i in range(len(windows)):
        for row in range(windows.shape[1]):
            for column in range(windows.shape[2]):
                y, x = origins[i, 1] + row * stride + stride // 2, origins[i, 0] + column * stride + stride // 2
                if 0 <= y < height and 0 <= x < width:
                    for channel in range(channel_count):
                        windows[i, row, column, channel] = layers[y, x, channel]
                    windows[i, row, column, channel_count] = raster[y, x]


@kernel
def _apply_actions(search: Search, graph: TracedGraph, agents: Ints, actions: Ints) -> None:
    for i in range(len(agents)):
        vertex = search.current_row[agents[i]]
        if actions[i] == STOP or graph.degree[vertex] > _MAX_EXPANDED_DEGREE:
            vertex = search.steps[vertex].parent_row
        else:
            vertex = _walk(search, graph, vertex, actions[i] * BUCKET_RAD - math.pi)
        search.current_row[agents[i]] = vertex


@internal_kernel
def _walk(search: Search, graph: TracedGraph, vertex: int, angle_rad: float) -> int:
    """Add an edge from `vertex` to a new vertex or, if it closes a loop, to an old one. Return the stack's top."""
    source, row = search.steps[vertex], search.counters[STEP_COUNT]
    heading_x, heading_y = math.cos(angle_rad), math.sin(angle_rad)
    x, y = source.x + search.step_px * heading_x, source.y + search.step_px * heading_y
    _mark_nearby_vertices(graph, vertex, row)
    target = _find_join_target(search, graph, x, y, heading_x, heading_y)
    if target == NO_INDEX:
        target = row
        next_vertex = row if 0 <= x <= graph.raster.shape[1] and 0 <= y <= graph.raster.shape[0] else vertex
    else:
        x, y = search.steps[target].x, search.steps[target].y
        next_vertex = vertex if graph.retry_after_join else source.parent_row
    step = search.steps[row]
    step.x, step.y, step.from_x, step.from_y, step.parent_row, step.node = x, y, source.x, source.y, vertex, target
    append_step(search, True)
    for tail, head in ((vertex, target), (target, vertex)):
        graph.neighbours[tail, graph.degree[tail]] = head
        graph.degree[tail] += 1
    _draw_edge(graph, source.x, source.y, x - source.x, y - source.y)
    return int(next_vertex)


@internal_kernel
def _mark_nearby_vertices(graph: TracedGraph, source: int, stamp: int) -> None:
    """Set `visit_stamp` to `stamp` for the vertices within `_EXCLUDED_HOPS` edges of `source`."""
    graph.queue[0], graph.visit_stamp[source], level_start, queue_length = source, stamp, 0, 1
    for _ in range(_EXCLUDED_HOPS):
        level_end = queue_length
        for index in range(level_start, level_end):
            vertex = graph.queue[index]
            for k in range(graph.degree[vertex]):
                neighbour = graph.neighbours[vertex, k]
                if graph.visit_stamp[neighbour] != stamp:
                    graph.queue[queue_length], graph.visit_stamp[neighbour] = neighbour, stamp
                    queue_length += 1
        level_start = level_end


@internal_kernel
def _find_join_target(
    search: Search, graph: TracedGraph, x: float, y: float, heading_x: float, heading_y: float
) -> int:
    """Return the vertex that replaces the proposed point (x, y) to close a loop, or `NO_INDEX`.

    1. An edge is skipped if `_mark_nearby_vertices` marked an end, or if it is parallel to the heading and has no
       dead end.
    2. An end qualifies if it lies ahead of the point and within `join_radius_px` of it.
    3. The nearest wins, with a bonus for one that is not a dead end.
    """
    stamp, target, min_cost_px = search.counters[STEP_COUNT], NO_INDEX, np.inf
    top, bottom, left, right = compute_cell_range(search, x, y, graph.join_radius_px)
    for cell_y in range(top, bottom):
        for cell_x in range(left, right):
            row = search.cell_head[cell_y, cell_x]
            while row != NO_INDEX:
                edge, row = search.steps[row], search.next_in_cell[row]
                dx, dy = edge.x - edge.from_x, edge.y - edge.from_y
                is_parallel = abs(dx * heading_x + dy * heading_y) > _PARALLEL_COSINE * math.hypot(dx, dy)
                is_nearby = graph.visit_stamp[edge.node] == stamp or graph.visit_stamp[edge.parent_row] == stamp
                if is_nearby or (is_parallel and min(graph.degree[edge.node], graph.degree[edge.parent_row]) > 1):  # 1
                    continue
                for end in (edge.node, edge.parent_row):
                    dx, dy = search.steps[end].x - x, search.steps[end].y - y
                    distance_px = math.hypot(dx, dy)
                    is_ahead = dx * heading_x + dy * heading_y >= _MIN_JOIN_COSINE * distance_px
                    if is_ahead and distance_px <= graph.join_radius_px and graph.degree[end] < _MAX_DEGREE:  # 2
                        bonus_px = _CONNECTED_VERTEX_BONUS_STEPS * search.step_px * (graph.degree[end] > 1)
                        if distance_px - bonus_px < min_cost_px:  # 3
                            target, min_cost_px = end, distance_px - bonus_px
    return target


@internal_kernel
def _draw_edge(graph: TracedGraph, x: float, y: float, dx: float, dy: float) -> None:
    """Draw the anti-aliased line from (x, y) to (x + dx, y + dy) on `graph.raster`."""
    radius_px, (height, width) = graph.line_width_px / 2 + 0.5, graph.raster.shape
    top, bottom = max(int(y + min(dy, 0.0) - radius_px), 0), min(int(y + max(dy, 0.0) + radius_px) + 1, height)
    left, right = max(int(x + min(dx, 0.0) - radius_px), 0), min(int(x + max(dx, 0.0) + radius_px) + 1, width)
    for row in range(top, bottom):
        for column in range(left, right):
            level = 255 * min(radius_px - project_to_segment(column + 0.5 - x, row + 0.5 - y, dx, dy)[0], 1.0)
            if level > graph.raster[row, column]:
                graph.raster[row, column] = int(level)
