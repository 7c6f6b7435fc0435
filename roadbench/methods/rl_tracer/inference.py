"""Tracing of an image without ground truth: snapping, forced backtracks and the stopping criterion."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Bools, Floats, Ints, Pixels
from roadbench.learning.tracing.search import (
    MAX_AGENTS,
    MIN_ROAD_PROBABILITY_UINT8,
    NO_INDEX,
    STEP_COUNT,
    Search,
    append_step,
    compute_cell_range,
    create_search,
    find_nearest_trail,
    find_start_points,
    start_agents,
)
from roadbench.methods.rl_tracer.observation import (
    Observations,
    Scenes,
    allocate_observations,
    compute_window_origin,
    draw_step,
    fill_action_history,
    fill_window,
)
from roadbench.methods.rl_tracer.settings import TracerSettings
from roadbench.methods.rl_tracer.state import BACKTRACK, NO_ACTION, STEP_DTYPE, Steps, compute_action_offsets

_MIN_START_PROBABILITY_UINT8 = 128
_WINDOW_MARGIN_PX = 4  # Covers the radius of a drawn trail and the rounding of the window's origin.
_MAX_MOVES_PER_POSITION = 4
_OTHER_TRAIL_AGE_STEPS = 40  # Other agents' trails are drawn as this much older than the agent's first step.

# A length in moves is a multiple of `step_px`.
_SNAP_RADIUS_MOVES = 0.6
_TRAIL_CLEARANCE_MOVES = 1.2


class _TraceState(NamedTuple):
    """The state that the agent's rules add to a `Search`.

    Attributes
    ----------
    start_row, is_kept, move_count
        By row: the first row of its episode, whether it is in the output, and the number of moves made from it.
    forced_backtracks
        By agent: the number of next actions that are replaced by `BACKTRACK`.
    """

    scenes: Scenes
    action_offsets_px: Floats
    stop_off_road: int
    start_row: Ints
    is_kept: Bools
    move_count: Ints
    forced_backtracks: Ints


def trace_scene(scenes: Scenes, policy: Callable[[Observations], Ints], settings: TracerSettings) -> Steps:
    """Trace the roads of one scene.

    1. Agents start at peaks of the road probability that are clear of all trails and of other agents.
    2. A move that ends near a trail is snapped to it, which closes a cycle, and is followed by a forced backtrack.
       A move along a trail becomes a backtrack, and so does any move beyond `_MAX_MOVES_PER_POSITION`.
    3. After `stop_off_road` consecutive moves that end off the road, those moves are discarded and backtracked.
    4. An agent stops when it backtracks from its start. The total step count is limited in proportion to road area.

    Parameters
    ----------
    scenes
        Exactly one scene.
    policy
        A function from a batch of observations to an action for each.
    settings
        The action space, the observation size and `stop_off_road`.

    Returns
    -------
    Steps
        The moves that were not discarded.
    """
    road, step_px = scenes.probabilities[0, 0], settings.step_px
    search = create_search(
        road.shape,
        *find_start_points(road, _MIN_START_PROBABILITY_UINT8),
        STEP_DTYPE,
        step_px=step_px,
        max_step_px=step_px,
        trail_clearance_px=_TRAIL_CLEARANCE_MOVES * step_px,
    )
    trace = _TraceState(
        scenes=scenes,
        action_offsets_px=compute_action_offsets(settings.directions, step_px),
        stop_off_road=settings.stop_off_road,
        start_row=np.arange(len(search.steps)),  # A start is its own first row.
        is_kept=np.zeros(len(search.steps), bool),
        move_count=np.zeros(len(search.steps), np.int64),
        forced_backtracks=np.zeros(MAX_AGENTS, np.int64),
    )
    search.steps["action"] = NO_ACTION  # Every row except a start overwrites it.
    while len(agents := start_agents(search)):
        observations = allocate_observations(len(agents), settings)
        _render_batch(search, trace, agents, settings.view_stride, observations["window"], observations["history"])
        _apply_actions(search, trace, agents, policy(observations))
    return search.steps[trace.is_kept]


@kernel
def _apply_actions(search: Search, trace: _TraceState, agents: Ints, actions: Ints) -> None:
    for i in range(len(agents)):
        _apply_action(search, trace, agents[i], actions[i])


@internal_kernel
def _apply_action(search: Search, trace: _TraceState, agent: int, action: int) -> None:
    """Append the step that `action` leads to, subject to rules 2 to 4."""
    row, next_row, size_px = search.current_row[agent], search.counters[STEP_COUNT], trace.scenes.size[0]
    state, next_state = search.steps[row], search.steps[next_row]
    x = min(max(state.x + trace.action_offsets_px[action, 0], 0.0), size_px[0])
    y = min(max(state.y + trace.action_offsets_px[action, 1], 0.0), size_px[1])
    snap_radius_px = _SNAP_RADIUS_MOVES * search.step_px
    if trace.forced_backtracks[agent]:
        action, trace.forced_backtracks[agent] = BACKTRACK, trace.forced_backtracks[agent] - 1
    elif action != BACKTRACK:  # 2
        distance_px, trail_x, trail_y = find_nearest_trail(search, x, y, snap_radius_px)
        if trace.move_count[state.node] == _MAX_MOVES_PER_POSITION:
            action = BACKTRACK
        elif distance_px < snap_radius_px:
            middle_x, middle_y = (state.x + trail_x) / 2, (state.y + trail_y) / 2
            if find_nearest_trail(search, middle_x, middle_y, snap_radius_px)[0] < snap_radius_px / 2:
                action = BACKTRACK
            else:
                x, y, trace.forced_backtracks[agent] = trail_x, trail_y, 1
    if action == BACKTRACK and state.parent_row == NO_INDEX:  # 4
        search.current_row[agent], trace.forced_backtracks[agent] = NO_INDEX, 0
        return
    if action == BACKTRACK:
        parent = search.steps[state.parent_row]
        next_state.x, next_state.y = parent.x, parent.y
        next_state.parent_row, next_state.node = parent.parent_row, parent.node
    else:
        next_state.x, next_state.y, next_state.parent_row, next_state.node = x, y, row, next_row
        trace.move_count[state.node] += 1
    next_state.from_x, next_state.from_y, next_state.previous_row = state.x, state.y, row
    next_state.step_number, next_state.action = state.step_number + 1, action
    append_step(search, action != BACKTRACK)
    trace.start_row[next_row], trace.is_kept[next_row] = trace.start_row[row], action != BACKTRACK
    search.current_row[agent] = next_row
    if action != BACKTRACK and trace.stop_off_road and not trace.forced_backtracks[agent]:  # 3
        _discard_off_road_moves(search, trace, agent)


@internal_kernel
def _discard_off_road_moves(search: Search, trace: _TraceState, agent: int) -> None:
    """Discard and backtrack the last `stop_off_road` steps of `agent` if all are moves that end off the road."""
    road, row = trace.scenes.probabilities[0, 0], search.current_row[agent]
    for _ in range(trace.stop_off_road):
        state = search.steps[row]
        y, x = min(int(state.y), road.shape[0] - 1), min(int(state.x), road.shape[1] - 1)
        if state.action <= BACKTRACK or road[y, x] >= MIN_ROAD_PROBABILITY_UINT8:
            return
        row = state.previous_row
    row, trace.forced_backtracks[agent] = search.current_row[agent], trace.stop_off_road
    for _ in range(trace.stop_off_road):
        trace.is_kept[row], row = False, search.steps[row].previous_row


@kernel
def _render_batch(
    search: Search, trace: _TraceState, agents: Ints, stride: int, windows: Pixels, histories: Ints
) -> None:
    """Render the observations of `agents`, each with the trails of all agents."""
    side_px = windows.shape[1] * stride
    canvas = np.zeros((2, windows.shape[1], windows.shape[1]), np.int32)
    for i in range(len(agents)):
        current_row = search.current_row[agents[i]]
        state = search.steps[current_row]
        left_px, top_px = compute_window_origin(state.x, state.y, side_px)
        fill_action_history(search.steps, current_row, histories[i])
        top, bottom, left, right = compute_cell_range(search, state.x, state.y, side_px / 2 + _WINDOW_MARGIN_PX)
        for cell_y in range(top, bottom):
            for cell_x in range(left, right):
                row = search.cell_head[cell_y, cell_x]
                while row != NO_INDEX:
                    is_same_episode = trace.start_row[row] == trace.start_row[current_row]
                    value = search.steps[row].step_number + _OTHER_TRAIL_AGE_STEPS if is_same_episode else 1
                    draw_step(canvas, left_px, top_px, stride, search.steps[row], value)
                    row = search.next_in_cell[row]
        fill_window(trace.scenes, 0, left_px, top_px, stride, canvas, windows[i])
