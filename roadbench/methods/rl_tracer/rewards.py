"""The state transition and reward of each action (Equations 3.1 to 3.3 of the thesis)."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roadbench._utils.jit import internal_kernel
from roadbench._utils.typing import Floats
from roadbench.learning.tracing.ground_truth import (
    GroundTruth,
    SearchBuffers,
    compute_arc_length,
    compute_road_distance,
    find_nearest_candidate,
    find_nearest_node,
    find_shortest_paths,
)
from roadbench.learning.tracing.search import NO_INDEX
from roadbench.methods.rl_tracer.settings import TracerSettings
from roadbench.methods.rl_tracer.state import BACKTRACK, RUNNING, TERMINATED, Step, Steps, compute_action_offsets

Visits = NDArray[np.int16]
"""For each arc of the agent's scene, the `step_number` of its first traversal, or 0."""

NO_BORDER_STEP = -100
"""The initial `border_step`; it must be below ``-_BORDER_WINDOW_STEPS``."""

# A length in moves is a multiple of `step_px`. At 10 px these equal the thesis's released configuration.
_MAX_PATH_MOVES = 3.0
_MIN_DIVERGENCE_MOVES = 1.5
_MIN_UNVISITED_MOVES = 2.0
_UNVISITED_SEARCH_MOVES = 4.0
_ADJACENT_UNVISITED_MOVES = 1.0

_DIVERGENCE_DISTANCE_FRACTION = 0.6  # Of the summed distances to the reachable node and to the nearest node.
_REVISIT_FRACTION = 0.5  # Of the traversed length.
_BORDER_WINDOW_STEPS = 5
_GRACE_STEPS = 4


class EnvironmentConfig(NamedTuple):
    """The subset of `TracerSettings` that kernels read, and the offset of each action."""

    action_offsets_px: Floats
    step_px: float
    distance_weight: float
    length_weight: float
    divergence_penalty: float
    revisit_penalty: float
    backtrack_penalty: float
    failure_reward: float
    full_reset: float
    failure_window: int
    episode_steps: int
    undo_steps: int


def build_environment_config(settings: TracerSettings) -> EnvironmentConfig:
    """Copy the fields of `EnvironmentConfig` from `settings`."""
    offsets_px = compute_action_offsets(settings.directions, settings.step_px)
    return EnvironmentConfig(offsets_px, *(getattr(settings, name) for name in EnvironmentConfig._fields[1:]))


@internal_kernel
def find_reachable_nodes(truth: GroundTruth, search: SearchBuffers, config: EnvironmentConfig, state: Step) -> int:
    """Fill `search` with the nodes that a move from `state` can match without diverging, and return their count."""
    return find_shortest_paths(truth, search, state.node, _MAX_PATH_MOVES * config.step_px)


@internal_kernel
def _get_first_arc(truth: GroundTruth, scene: int) -> int:
    """Return the arc that index 0 of `Visits` refers to."""
    return int(truth.arcs.start[truth.scene_start[scene]])


@internal_kernel
def apply_move(
    truth: GroundTruth,
    search: SearchBuffers,
    reachable_count: int,
    visits: Visits,
    size_px: Floats,
    config: EnvironmentConfig,
    state: Step,
    next_state: Step,
) -> None:
    """Complete `next_state`, a copy of `state` with a move as its action. Call `find_reachable_nodes` first.

    1. The move is clipped to `size_px`. A second clip within `_BORDER_WINDOW_STEPS` costs `backtrack_penalty`.
    2. The position is matched to the nearest reachable node. If an unreachable node is clearly nearer, it is matched
       to that one instead, which is a divergence.
    3. The move is a revisit if it traverses no road, or over `_REVISIT_FRACTION` of that road was already visited.
    """
    x = state.x + config.action_offsets_px[next_state.action, 0]
    y = state.y + config.action_offsets_px[next_state.action, 1]
    next_state.x, next_state.y = min(max(x, 0.0), size_px[0]), min(max(y, 0.0), size_px[1])  # 1
    is_repeated_clip = False
    if not (0.0 <= x <= size_px[0] and 0.0 <= y <= size_px[1]):
        is_repeated_clip = next_state.step_number - state.border_step <= _BORDER_WINDOW_STEPS
        next_state.border_step = next_state.step_number

    reachable, reachable_px = find_nearest_candidate(  # 2
        truth, search.nodes, reachable_count, state.scene, next_state.x, next_state.y
    )
    nearest, nearest_px = find_nearest_node(truth, state.scene, next_state.x, next_state.y, reachable_px)
    xy = truth.xy_px
    separation_px = math.hypot(xy[reachable, 0] - xy[nearest, 0], xy[reachable, 1] - xy[nearest, 1])
    is_clearly_nearer = reachable_px > _DIVERGENCE_DISTANCE_FRACTION * (reachable_px + nearest_px)
    next_state.diverged = separation_px > _MIN_DIVERGENCE_MOVES * config.step_px and is_clearly_nearer
    next_state.node = nearest if next_state.diverged else reachable
    reward = -config.distance_weight * compute_road_distance(truth, next_state.node, next_state.x, next_state.y)
    if next_state.diverged:
        reward -= config.divergence_penalty
    else:
        slot, first_arc = search.node_slot[reachable], _get_first_arc(truth, state.scene)
        traversed_px, revisited_px, arc = search.distance_px[slot], 0.0, search.incoming_arc[slot]
        while arc != NO_INDEX:
            revisited_px += compute_arc_length(truth, arc) if visits[arc - first_arc] else 0.0
            arc = search.incoming_arc[search.node_slot[truth.arcs.tail[arc]]]
        reward += config.length_weight * min(traversed_px, config.step_px)
        if traversed_px == 0.0 or revisited_px > _REVISIT_FRACTION * traversed_px:  # 3
            # Directly after a backtrack, the penalty is the mean of `revisit_penalty` and `backtrack_penalty`.
            surcharge = (config.backtrack_penalty - config.revisit_penalty) / 2 if state.action == BACKTRACK else 0.0
            reward -= config.revisit_penalty + surcharge
    next_state.reward = -config.backtrack_penalty if is_repeated_clip else max(reward, -config.backtrack_penalty)
    next_state.grace_steps, next_state.outcome = 0, RUNNING


@internal_kernel
def mark_visited(truth: GroundTruth, search: SearchBuffers, visits: Visits, next_state: Step) -> None:
    """Record in `visits` the arcs that the last `apply_move` traversed. A divergence traverses none."""
    arc = NO_INDEX if next_state.diverged else search.incoming_arc[search.node_slot[next_state.node]]
    first_arc = _get_first_arc(truth, next_state.scene)
    while arc != NO_INDEX:
        if not visits[arc - first_arc]:
            visits[arc - first_arc] = visits[truth.arcs.reverse[arc] - first_arc] = next_state.step_number
        arc = search.incoming_arc[search.node_slot[truth.arcs.tail[arc]]]


@internal_kernel
def apply_backtrack(
    truth: GroundTruth,
    search: SearchBuffers,
    visits: Visits,
    config: EnvironmentConfig,
    steps: Steps,
    state: Step,
    next_state: Step,
) -> None:
    """Complete `next_state`, a copy of `state`, for a backtrack. By default it costs the distance to the road.

    1. If it approaches unvisited road, the cost is halved.
    2. If it leaves adjacent unvisited road, the cost is `backtrack_penalty`. A backtrack that undoes a divergence is
       exempt, and so are the `_GRACE_STEPS` backtracks after it.
    3. At the start position it terminates the episode if no unvisited road is in range, and otherwise costs
       `backtrack_penalty`.
    """
    unvisited_px = _compute_distance_to_unvisited(truth, search, visits, config, state)
    next_state.diverged, next_state.outcome = False, RUNNING
    if state.parent_row != NO_INDEX:
        parent = steps[state.parent_row]
        next_state.x, next_state.y, next_state.node = parent.x, parent.y, parent.node
        next_state.parent_row, next_state.diverged = parent.parent_row, parent.diverged
    next_state.reward = -compute_road_distance(truth, next_state.node, next_state.x, next_state.y)
    next_state.grace_steps = _GRACE_STEPS if state.diverged else max(state.grace_steps - 1, 0)
    if state.parent_row == NO_INDEX:  # 3
        if unvisited_px == np.inf:
            next_state.outcome = TERMINATED
        else:
            next_state.reward = -config.backtrack_penalty
    elif unvisited_px < np.inf:
        is_adjacent = unvisited_px <= _ADJACENT_UNVISITED_MOVES * config.step_px
        if _compute_distance_to_unvisited(truth, search, visits, config, next_state) < unvisited_px:  # 1
            next_state.reward /= 2
        elif is_adjacent and not state.diverged and not state.grace_steps:  # 2
            next_state.reward = -config.backtrack_penalty
    next_state.reward = max(next_state.reward, -config.backtrack_penalty)


@internal_kernel
def _compute_distance_to_unvisited(
    truth: GroundTruth, search: SearchBuffers, visits: Visits, config: EnvironmentConfig, state: Step
) -> float:
    """Return the path length from `state` to the nearest unvisited path of at least `_MIN_UNVISITED_MOVES`, or inf."""
    min_length_px, first_arc = _MIN_UNVISITED_MOVES * config.step_px, _get_first_arc(truth, state.scene)
    max_distance_px, distance_px = _UNVISITED_SEARCH_MOVES * config.step_px + min_length_px, np.inf
    slot_count = find_shortest_paths(truth, search, state.node, max_distance_px)
    search.unvisited_px[:slot_count] = 0.0
    for slot in range(1, slot_count):
        arc = search.incoming_arc[slot]
        if not visits[arc - first_arc]:
            tail_slot = search.node_slot[truth.arcs.tail[arc]]
            search.unvisited_px[slot] = search.unvisited_px[tail_slot] + compute_arc_length(truth, arc)
            if search.unvisited_px[slot] >= min_length_px:
                distance_px = min(distance_px, search.distance_px[slot] - search.unvisited_px[slot])
    return distance_px
