"""The compiled core of the environment: a batch of episodes, stepped synchronously and stored in a ring buffer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Floats, Ints
from roadbench.errors import DatasetError
from roadbench.graph import RoadGraph
from roadbench.learning.tracing.ground_truth import (
    GroundTruth,
    SearchBuffers,
    allocate_search_buffers,
    build_ground_truth,
)
from roadbench.learning.tracing.search import NO_INDEX
from roadbench.methods.rl_tracer.observation import Observations, Scenes, render_observations
from roadbench.methods.rl_tracer.rewards import (
    NO_BORDER_STEP,
    EnvironmentConfig,
    Visits,
    apply_backtrack,
    apply_move,
    build_environment_config,
    find_reachable_nodes,
    mark_visited,
)
from roadbench.methods.rl_tracer.settings import TracerSettings
from roadbench.methods.rl_tracer.state import (
    BACKTRACK,
    NO_ACTION,
    RUNNING,
    STEP_DTYPE,
    TERMINATED,
    TRUNCATED,
    Step,
    Steps,
)

_FAILURE_PENALTY_FACTOR = 1.5  # Times `backtrack_penalty`.
_MAX_RESUME_AGE_FACTOR = 2  # Times `episode_steps`. An older failed episode is reset, which bounds the ring buffer.


class _EnvironmentState(NamedTuple):
    """The arguments that the kernels share. The last four have one entry per agent."""

    truth: GroundTruth
    search: SearchBuffers
    config: EnvironmentConfig
    scene_sizes_px: Floats
    steps: Steps
    visits: Visits
    start_time: Ints
    has_failed: Ints


class EpisodeBatch:
    """One running episode per agent. All agents step together, so one `time` indexes all their states.

    Parameters
    ----------
    scenes
        The images in which episodes run.
    graphs_px
        The ground truth of each scene.
    settings
        The action space, rewards and episode limits.
    agent_count
        The number of concurrent episodes.
    retained_states
        The number of most recent states per agent that `observe` can render.

    Attributes
    ----------
    steps
        The (agent_count, row_count) ring buffer; the state at time t is in row ``t % row_count``. The step after
        the end of an episode ignores its action and writes the first state of the next episode.
    """

    def __init__(
        self,
        scenes: Scenes,
        graphs_px: Sequence[RoadGraph],
        settings: TracerSettings,
        agent_count: int,
        retained_states: int = 1,
    ) -> None:
        if not any(graph.length_m for graph in graphs_px):
            raise DatasetError("graphs_px contain no roads. The tracer needs at least one labelled road.")
        self.scenes, self.settings, self.truth = scenes, settings, build_ground_truth(graphs_px)
        # Rendering the oldest retained state reads all earlier steps of its episode.
        row_count = retained_states + (_MAX_RESUME_AGE_FACTOR + 1) * settings.episode_steps + 2
        max_arc_count = np.diff(self.truth.arcs.start[self.truth.scene_start]).max()
        self.steps = np.zeros((agent_count, row_count), STEP_DTYPE)
        self.visits = np.zeros((agent_count, max_arc_count), np.int16)
        self.time = 0
        self._environment = _EnvironmentState(
            truth=self.truth,
            search=allocate_search_buffers(self.truth),
            config=build_environment_config(settings),
            scene_sizes_px=scenes.size,
            steps=self.steps,
            visits=self.visits,
            start_time=np.zeros(agent_count, np.int64),
            has_failed=np.zeros(agent_count, np.int64),
        )

    @property
    def states(self) -> Steps:
        """A view of each agent's current state."""
        return self.steps[:, self.time % self.steps.shape[1]]

    def sample_start_nodes(self, rng: np.random.Generator) -> Ints:
        """Sample one ground-truth node per agent, uniformly, and thus approximately uniformly by road length."""
        return rng.integers(len(self.truth.xy_px), size=len(self.steps))

    def reset(self, start_nodes: Ints, *, keep_visits: bool = False) -> None:
        """Start a new episode at each of `start_nodes`. With `keep_visits`, visited roads stay visited."""
        self.states["outcome"] = TRUNCATED
        self._environment.has_failed[:] = 0
        visits = self.visits.copy() if keep_visits else 0
        self._advance(np.zeros(len(start_nodes), np.int64), np.array(start_nodes, np.int64), np.zeros(len(start_nodes)))
        self.visits[:] = visits

    def step(self, actions: Ints, rng: np.random.Generator) -> None:
        """Apply each agent's action, or reset or resume its episode if that has ended."""
        self._advance(np.array(actions, np.int64), self.sample_start_nodes(rng), rng.random(len(self.steps)))

    def _advance(self, actions: Ints, start_nodes: Ints, uniform_samples: Floats) -> None:
        _step_agents(self._environment, self.time, actions, start_nodes, uniform_samples)
        self.time += 1

    def observe(self, agents: Ints | None = None, times: Ints | None = None) -> Observations:
        """Render the observations of `agents` (default: all) at `times` (default: the current time)."""
        agents = np.arange(len(self.steps)) if agents is None else agents
        rows = (np.full(len(agents), self.time) if times is None else times) % self.steps.shape[1]
        return render_observations(self.scenes, self.steps, agents, rows, self.settings)

    def select_oracle_actions(self) -> Ints:
        """Return each agent's action with the highest immediate reward. This reads the ground truth."""
        actions: Ints = _compute_action_rewards(self._environment, self.time).argmax(axis=1)
        return actions


@kernel
def _step_agents(env: _EnvironmentState, time: int, actions: Ints, start_nodes: Ints, uniform_samples: Floats) -> None:
    truth, config, row_count = env.truth, env.config, env.steps.shape[1]
    row, next_row = time % row_count, (time + 1) % row_count
    for agent in range(len(actions)):
        steps, visits = env.steps[agent], env.visits[agent]
        state = steps[row]
        if state.outcome == RUNNING:
            reachable_count = find_reachable_nodes(truth, env.search, config, state)
            _apply_action(env, agent, row, next_row, actions[agent], reachable_count)
            if actions[agent] != BACKTRACK:
                mark_visited(truth, env.search, visits, steps[next_row])
            env.has_failed[agent] = _check_termination(config, steps, next_row)
        elif (
            env.has_failed[agent]
            and uniform_samples[agent] >= config.full_reset
            and state.step_number > config.undo_steps
            and time - env.start_time[agent] < _MAX_RESUME_AGE_FACTOR * config.episode_steps
        ):
            _resume_episode(config, steps, row, next_row, visits)
        else:
            env.start_time[agent], visits[:] = time, 0
            _write_initial_state(truth, start_nodes[agent], steps[next_row])


@internal_kernel
def _write_initial_state(truth: GroundTruth, node: int, state: Step) -> None:
    state.x = state.from_x = truth.xy_px[node, 0]
    state.y = state.from_y = truth.xy_px[node, 1]
    state.scene, state.node = np.searchsorted(truth.scene_start, node, side="right") - 1, node
    state.previous_row, state.parent_row, state.border_step = NO_INDEX, NO_INDEX, NO_BORDER_STEP
    state.step_number, state.action, state.reward = 0, NO_ACTION, 0.0
    state.grace_steps, state.diverged, state.outcome = 0, False, RUNNING


@internal_kernel
def _apply_action(
    env: _EnvironmentState, agent: int, row: int, next_row: int, action: int, reachable_count: int
) -> None:
    """Write to `next_row` the state that `action` leads to from `row`. `env.visits` is not updated."""
    steps, visits = env.steps[agent], env.visits[agent]
    steps[next_row] = steps[row]
    state, next_state = steps[row], steps[next_row]
    next_state.from_x, next_state.from_y, next_state.previous_row = state.x, state.y, row
    next_state.step_number, next_state.action = state.step_number + 1, action
    if action == BACKTRACK:
        apply_backtrack(env.truth, env.search, visits, env.config, steps, state, next_state)
    else:
        next_state.parent_row, size_px = row, env.scene_sizes_px[state.scene]
        apply_move(env.truth, env.search, reachable_count, visits, size_px, env.config, state, next_state)


@internal_kernel
def _check_termination(config: EnvironmentConfig, steps: Steps, row: int) -> bool:
    """Set the outcome of ``steps[row]`` on failure (low recent reward) or at the step limit. Return True on failure."""
    state, reward_sum = steps[row], 0.0
    for _ in range(min(config.failure_window, state.step_number)):
        reward_sum, row = reward_sum + steps[row].reward, steps[row].previous_row
    if state.outcome == RUNNING and reward_sum < config.failure_reward * config.failure_window:
        state.outcome, state.reward = TERMINATED, -_FAILURE_PENALTY_FACTOR * config.backtrack_penalty
        return True
    if state.outcome == RUNNING and state.step_number >= config.episode_steps:
        state.outcome = TRUNCATED
    return False


@internal_kernel
def _resume_episode(config: EnvironmentConfig, steps: Steps, row: int, next_row: int, visits: Visits) -> None:
    """Copy the state `undo_steps` before `row` to `next_row`. The undone steps stay in the buffer for replay."""
    for _ in range(config.undo_steps):
        row = steps[row].previous_row
    steps[next_row] = steps[row]
    for arc in range(len(visits)):
        if visits[arc] > steps[next_row].step_number:
            visits[arc] = 0


@kernel
def _compute_action_rewards(env: _EnvironmentState, time: int) -> Floats:
    """Return the (agent_count, action_count) immediate rewards, using the next row as temporary storage."""
    row_count = env.steps.shape[1]
    row, next_row = time % row_count, (time + 1) % row_count
    rewards = np.empty((len(env.steps), len(env.config.action_offsets_px)))
    for agent in range(len(rewards)):
        reachable_count = find_reachable_nodes(env.truth, env.search, env.config, env.steps[agent, row])
        for action in range(rewards.shape[1] - 1, -1, -1):  # BACKTRACK overwrites `env.search`, so it comes last.
            _apply_action(env, agent, row, next_row, action, reachable_count)
            rewards[agent, action] = env.steps[agent, next_row].reward
    return rewards
