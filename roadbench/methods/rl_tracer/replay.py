"""Prioritized replay (Schaul et al., 2016) over the ring buffer of an `EpisodeBatch`."""

from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import kernel
from roadbench._utils.typing import Floats, Ints
from roadbench.methods.rl_tracer.episodes import EpisodeBatch
from roadbench.methods.rl_tracer.observation import Observations
from roadbench.methods.rl_tracer.settings import TracerSettings
from roadbench.methods.rl_tracer.state import RUNNING, TERMINATED, Steps

_PRIORITY_EPSILON = 1e-2  # Added to each absolute error, so that no transition has probability 0.


class TransitionBatch(NamedTuple):
    """Sampled n-step transitions. The TD target is ``returns + discounts * value(next_observations)``."""

    slots: Ints
    observations: Observations
    actions: Ints
    returns: Floats
    discounts: Floats
    next_observations: Observations
    importance_weights: Floats


def compute_capacity_per_agent(settings: TracerSettings) -> int:
    """Return `replay_capacity` divided by `agents`, rounded up."""
    return -(-settings.replay_capacity // settings.agents)


class PrioritizedReplay:
    """The priorities of the most recent transitions. Observations are not stored, but rendered when sampled.

    Parameters
    ----------
    episodes
        The source of transitions. It must retain ``compute_capacity_per_agent(settings) + settings.n_step`` states.
    settings
        The capacity, priority exponent, discount and return length.
    """

    def __init__(self, episodes: EpisodeBatch, settings: TracerSettings) -> None:
        self.episodes, self.settings = episodes, settings
        self._capacity_per_agent = compute_capacity_per_agent(settings)
        self._leaf_count = 1 << (self._capacity_per_agent * settings.agents - 1).bit_length()
        self._sum_tree = np.zeros(2 * self._leaf_count)  # Node k is the sum of nodes 2 k and 2 k + 1; the root is 1.
        self._start_time, self._max_priority = episodes.time, 1.0

    @property
    def priorities(self) -> Floats:
        """The priority of each slot. Agent a's transition from time t has slot ``(t % capacity) * agents + a``."""
        return self._sum_tree[self._leaf_count :]

    def add_transitions(self) -> None:
        """Add the transitions from `n_step` steps ago, with the maximum priority. Call this after every step."""
        time, steps = self.episodes.time - self.settings.n_step, self.episodes.steps
        if time >= self._start_time:
            was_running = steps["outcome"][:, time % steps.shape[1]] == RUNNING
            slots = time % self._capacity_per_agent * len(steps) + np.arange(len(steps))
            _set_leaves(self._sum_tree, slots, was_running * self._max_priority)

    def sample_batch(self, batch_size: int, beta: float, rng: np.random.Generator) -> TransitionBatch:
        """Sample in proportion to priority, from `batch_size` equal strata. `beta` is the importance exponent."""
        settings, steps, newest_time = self.settings, self.episodes.steps, self.episodes.time - self.settings.n_step
        prefix_sums = (np.arange(batch_size) + rng.random(batch_size)) / batch_size * self._sum_tree[1]
        slots = _find_leaves(self._sum_tree, prefix_sums)
        wrapped_times, agents = np.divmod(slots, settings.agents)
        times = newest_time - (newest_time - wrapped_times) % self._capacity_per_agent
        returns, discounts, next_times = _compute_returns(steps, agents, times, settings.n_step, settings.discount)
        weights = self.priorities[slots] ** -beta
        return TransitionBatch(
            slots=slots,
            observations=self.episodes.observe(agents, times),
            actions=steps["action"][agents, (times + 1) % steps.shape[1]].astype(np.int64),
            returns=returns,
            discounts=discounts,
            next_observations=self.episodes.observe(agents, next_times),
            importance_weights=weights / weights.max(),
        )

    def update_priorities(self, slots: Ints, td_errors: Floats) -> None:
        """Set the priorities of `slots` from their temporal-difference errors."""
        priorities = (np.abs(td_errors, dtype=np.float64) + _PRIORITY_EPSILON) ** self.settings.priority_exponent
        self._max_priority = max(self._max_priority, float(priorities.max()))
        _set_leaves(self._sum_tree, slots, priorities)


@kernel
def _set_leaves(sum_tree: Floats, slots: Ints, priorities: Floats) -> None:
    for i in range(len(slots)):
        node = len(sum_tree) // 2 + slots[i]
        sum_tree[node] = priorities[i]
        while node > 1:
            node //= 2
            sum_tree[node] = sum_tree[2 * node] + sum_tree[2 * node + 1]


@kernel
def _find_leaves(sum_tree: Floats, prefix_sums: Floats) -> Ints:
    """Return the slot at which the cumulative priority exceeds each of `prefix_sums`."""
    slots = np.empty(len(prefix_sums), np.int64)
    for i in range(len(prefix_sums)):
        node, remainder = 1, prefix_sums[i]
        while node < len(sum_tree) // 2:
            node *= 2
            if remainder >= sum_tree[node] and sum_tree[node + 1] > 0.0:  # Rounding must not select an empty slot.
                remainder, node = remainder - sum_tree[node], node + 1
        slots[i] = node - len(sum_tree) // 2
    return slots


@kernel
def _compute_returns(steps: Steps, agents: Ints, times: Ints, n_step: int, gamma: float) -> tuple[Floats, Floats, Ints]:
    """Return the n-step returns, and the discounts and times of the bootstrap states.

    The discount is 0 after termination, but not after truncation.
    """
    returns, discounts, next_times = np.zeros(len(agents)), np.ones(len(agents)), times.copy()
    for i in range(len(agents)):
        for _ in range(n_step):
            next_times[i] += 1
            state = steps[agents[i], next_times[i] % steps.shape[1]]
            returns[i] += discounts[i] * state.reward
            discounts[i] *= 0.0 if state.outcome == TERMINATED else gamma
            if state.outcome != RUNNING:
                break
    return returns, discounts, next_times
