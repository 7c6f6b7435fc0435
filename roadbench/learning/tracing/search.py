"""A batched search of one image by many agents: start points, the steps so far, and their spatial index.

A method supplies the rest of the loop::

    while len(agents := start_agents(search)):
        apply_actions(agents, policy(render(agents)))
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Bools, Floats, Ints, Pixels
from roadbench.graph.spatial_index import project_to_segment

NO_INDEX = -1
"""The null value of a row, node or arc index."""
MIN_ROAD_PROBABILITY_UINT8 = 13
"""A pixel below it is off the road."""
MAX_AGENTS = 128

_PEAK_BLOCK_PX = 8
_PEAK_RADIUS_PX = 3
_MIN_PEAK_FRACTION = 0.97  # Of the maximum probability within `_PEAK_RADIUS_PX`.
_GRID_CELL_PX = 32
_START_ATTEMPTS_PER_STEP = 256
_AGENT_CLEARANCE_MOVES = 12.0  # A multiple of `step_px`.
# The step limit is this factor times road pixels / `step_px`. A road over 2 px wide needs a factor below 1.
_STEP_LIMIT_FACTOR = 4

_X, _Y, _SCORE = range(3)  # The columns of `Search.start_points`.
STEP_COUNT, _START_COUNT, _START_CURSOR = range(3)  # The entries of `Search.counters`.


class Search(NamedTuple):
    """The steps of all agents in one image.

    Attributes
    ----------
    step_px, max_step_px
        The nominal length of a move, and the maximum length that spatial queries allow for.
    trail_clearance_px
        A start point nearer than this to a move is discarded.
    steps
        One record per start or step. The method's dtype has at least `x` and `y` (the position after the step),
        `from_x` and `from_y`, `parent_row` (the row to which a backtrack returns) and `node` (the row of the step
        that first reached the position).
    is_move
        By row: whether the step is part of a trail.
    cell_head, next_in_cell
        For each grid cell, a linked list of the steps that end in it.
    start_points
        (x, y, score) of the candidates in order of priority. A score of 0 marks a used or discarded one.
    current_row
        By agent: its state, or `NO_INDEX` if it is inactive.
    counters
        Mutable scalars, in an array because a tuple is immutable.
    """

    step_px: float
    max_step_px: float
    trail_clearance_px: float
    steps: NDArray[Any]
    is_move: Bools
    cell_head: Ints
    next_in_cell: Ints
    start_points: Floats
    current_row: Ints
    counters: Ints


def create_search(
    shape: tuple[int, ...],
    start_points: Floats,
    road_pixel_count: float,
    dtype: np.dtype[Any],
    *,
    step_px: float,
    max_step_px: float,
    trail_clearance_px: float,
    agent_count: int = MAX_AGENTS,
) -> Search:
    """Allocate a search of an image of (height, width) `shape`, with a step limit proportional to its road area."""
    capacity = int(_STEP_LIMIT_FACTOR * road_pixel_count / step_px) + 2 * len(start_points) + 2 * agent_count
    return Search(
        step_px=float(step_px),
        max_step_px=float(max_step_px),
        trail_clearance_px=float(trail_clearance_px),
        steps=np.zeros(capacity, dtype),
        is_move=np.zeros(capacity, bool),
        cell_head=np.full(np.floor_divide(shape, _GRID_CELL_PX) + 1, NO_INDEX),
        next_in_cell=np.zeros(capacity, np.int64),
        start_points=start_points[np.argsort(-start_points[:, _SCORE], kind="stable")],
        current_row=np.full(agent_count, NO_INDEX),
        counters=np.array([0, len(start_points), 0]),
    )


@kernel
def find_start_points(road: Pixels, min_probability_uint8: int) -> tuple[Floats, int]:
    """Return (x, y, local mean) of each block's maximum that is also a local peak, and the number of road pixels."""
    height, width, block, radius = road.shape[0], road.shape[1], _PEAK_BLOCK_PX, _PEAK_RADIUS_PX
    peaks, peak_count, road_pixel_count = np.empty(((height // block + 1) * (width // block + 1), 3)), 0, 0
    for top in range(0, height, block):
        for left in range(0, width, block):
            y, x = top, left
            for row in range(top, min(top + block, height)):
                for column in range(left, min(left + block, width)):
                    road_pixel_count += road[row, column] >= MIN_ROAD_PROBABILITY_UINT8
                    if road[row, column] > road[y, x]:
                        y, x = row, column
            if road[y, x] >= min_probability_uint8:
                neighbourhood = road[max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1]
                if road[y, x] >= _MIN_PEAK_FRACTION * neighbourhood.max():
                    peaks[peak_count, _X], peaks[peak_count, _Y] = x + 0.5, y + 0.5
                    peaks[peak_count, _SCORE] = neighbourhood.mean()
                    peak_count += 1
    return peaks[:peak_count], road_pixel_count


def start_agents(search: Search) -> Ints:
    """Start inactive agents, and return the active ones, each of which may append one step. None ends the search."""
    _start_inactive_agents(search)
    reserved_rows = 2 * len(search.current_row)  # One step and one start per agent.
    has_capacity = search.counters[STEP_COUNT] + reserved_rows <= len(search.steps)
    return np.flatnonzero((search.current_row != NO_INDEX) & has_capacity)


@kernel
def _start_inactive_agents(search: Search) -> None:
    attempts_left, is_any_active = _START_ATTEMPTS_PER_STEP, False
    for row in search.current_row:
        is_any_active |= row != NO_INDEX
    for agent in range(len(search.current_row)):
        while (
            search.current_row[agent] == NO_INDEX
            and search.counters[_START_COUNT]
            and (attempts_left > 0 or not is_any_active)
        ):
            is_any_active |= _try_start_agent(search, agent)
            attempts_left -= 1


@internal_kernel
def _try_start_agent(search: Search, agent: int) -> bool:
    """Start `agent` at the next start point, unless a trail (discard the point) or an agent (defer it) is near."""
    points, counters, cursor = search.start_points, search.counters, search.counters[_START_CURSOR]
    x, y, is_clear = points[cursor, _X], points[cursor, _Y], True
    if find_nearest_trail(search, x, y, search.trail_clearance_px)[0] < search.trail_clearance_px:
        points[cursor, _SCORE], is_clear = 0.0, False
    for row in search.current_row:
        if is_clear and row != NO_INDEX:
            distance_px = math.hypot(search.steps[row].x - x, search.steps[row].y - y)
            is_clear = distance_px > _AGENT_CLEARANCE_MOVES * search.step_px
    if is_clear:
        points[cursor, _SCORE], row = 0.0, counters[STEP_COUNT]
        state = search.steps[row]
        state.x, state.y, state.parent_row, state.node = x, y, NO_INDEX, row
        search.current_row[agent], counters[STEP_COUNT] = row, row + 1
    counters[_START_CURSOR] += 1
    if counters[_START_CURSOR] == counters[_START_COUNT]:  # Compact the deferred points for the next pass.
        deferred_count = 0
        for i in range(counters[_START_COUNT]):
            if points[i, _SCORE]:
                for column in range(points.shape[1]):
                    points[deferred_count, column] = points[i, column]
                deferred_count += 1
        counters[_START_COUNT], counters[_START_CURSOR] = deferred_count, 0
    return is_clear


@internal_kernel
def append_step(search: Search, is_move: bool) -> None:
    """Index the record that the caller wrote to the first unused row of `search.steps`, and count it."""
    row, (row_count, column_count) = search.counters[STEP_COUNT], search.cell_head.shape
    cell_y = min(max(int(search.steps[row].y) // _GRID_CELL_PX, 0), row_count - 1)
    cell_x = min(max(int(search.steps[row].x) // _GRID_CELL_PX, 0), column_count - 1)
    search.next_in_cell[row], search.cell_head[cell_y, cell_x] = search.cell_head[cell_y, cell_x], row
    search.is_move[row], search.counters[STEP_COUNT] = is_move, row + 1


@internal_kernel
def compute_cell_range(search: Search, x: float, y: float, radius_px: float) -> tuple[int, int, int, int]:
    """Return the half-open (top, bottom, left, right) range of cells that holds every step within `radius_px`."""
    extent_px, (row_count, column_count) = radius_px + search.max_step_px, search.cell_head.shape
    return (
        max(int((y - extent_px) // _GRID_CELL_PX), 0),
        min(int((y + extent_px) // _GRID_CELL_PX) + 1, row_count),
        max(int((x - extent_px) // _GRID_CELL_PX), 0),
        min(int((x + extent_px) // _GRID_CELL_PX) + 1, column_count),
    )


@internal_kernel
def find_nearest_trail(search: Search, x: float, y: float, radius_px: float) -> tuple[float, float, float]:
    """Return (distance, x, y) of the nearest point on a move, or (`radius_px`, `x`, `y`) if none is nearer."""
    min_distance_px, nearest_x, nearest_y = radius_px, x, y
    top, bottom, left, right = compute_cell_range(search, x, y, radius_px)
    for cell_y in range(top, bottom):
        for cell_x in range(left, right):
            row = search.cell_head[cell_y, cell_x]
            while row != NO_INDEX:
                step = search.steps[row]
                dx, dy = float(step.from_x - step.x), float(step.from_y - step.y)
                distance_px, t = project_to_segment(x - step.x, y - step.y, dx, dy)
                if search.is_move[row] and distance_px < min_distance_px:
                    min_distance_px, nearest_x, nearest_y = distance_px, step.x + t * dx, step.y + t * dy
                row = search.next_in_cell[row]
    return min_distance_px, nearest_x, nearest_y
