import numpy as np
import pytest

from roadbench.methods.rl_tracer.episodes import EpisodeBatch
from roadbench.methods.rl_tracer.replay import PrioritizedReplay, compute_capacity_per_agent
from roadbench.methods.rl_tracer.settings import TracerSettings
from roadbench.methods.rl_tracer.state import RUNNING, TERMINATED, TRUNCATED
from tests.graphs import CROSSROADS
from tests.methods.rl_tracer.scenes import NOISE_SCENES

SETTINGS = TracerSettings(agents=4, replay_capacity=128, n_step=3, episode_steps=12, failure_window=3, undo_steps=2)
CAPACITY_PER_AGENT = compute_capacity_per_agent(SETTINGS)


@pytest.fixture(scope="module")
def recorded_episodes():
    """A replay buffer that has wrapped around, and a complete log of observations, states and actions by time."""
    rng = np.random.default_rng(0)
    episodes = EpisodeBatch(NOISE_SCENES, [CROSSROADS], SETTINGS, 4, CAPACITY_PER_AGENT + SETTINGS.n_step)
    episodes.reset(episodes.sample_start_nodes(rng))
    replay, log = PrioritizedReplay(episodes, SETTINGS), {}
    for _ in range(300):
        actions = np.where(rng.random(4) < 0.2, rng.integers(17, size=4), episodes.select_oracle_actions())
        log[episodes.time] = {"observations": episodes.observe(), "states": episodes.states.copy(), "actions": actions}
        episodes.step(actions, rng)
        replay.add_transitions()
    log[episodes.time] = {"observations": episodes.observe(), "states": episodes.states.copy()}
    return replay, log


def test_sampled_transitions_match_logged_observations_and_naive_returns(recorded_episodes):
    (replay, log), outcomes = recorded_episodes, set()
    batch = replay.sample_batch(600, 0.5, np.random.default_rng(1))
    for i, (wrapped_time, agent) in enumerate(zip(*np.divmod(batch.slots, SETTINGS.agents), strict=True)):
        time = max(t for t in log if t % CAPACITY_PER_AGENT == wrapped_time and t + SETTINGS.n_step in log)
        next_time, expected_return, discount = time, 0.0, 1.0
        while next_time < time + SETTINGS.n_step and log[next_time]["states"]["outcome"][agent] == RUNNING:
            next_time += 1
            expected_return += discount * log[next_time]["states"]["reward"][agent]
            discount *= SETTINGS.discount
        outcomes.add(outcome := log[next_time]["states"]["outcome"][agent])
        assert next_time > time
        assert batch.actions[i] == log[time]["actions"][agent]
        assert batch.returns[i] == pytest.approx(expected_return, abs=1e-4)
        assert batch.discounts[i] == pytest.approx(discount * (outcome != TERMINATED), abs=1e-4)
        for observations, t in ((batch.observations, time), (batch.next_observations, next_time)):
            assert all((observations[name][i] == log[t]["observations"][name][agent]).all() for name in observations)
    assert outcomes == {RUNNING, TERMINATED, TRUNCATED}


def test_sampling_is_proportional_to_priority_with_importance_weights(recorded_episodes):
    replay, rng = recorded_episodes[0], np.random.default_rng(2)
    slots = np.flatnonzero(replay.priorities)
    replay.update_priorities(slots, td_errors := rng.normal(0, 3, len(slots)))
    probabilities = (np.abs(td_errors) + 0.01) ** SETTINGS.priority_exponent
    probabilities /= probabilities.sum()
    batch = replay.sample_batch(5000, 0.7, rng)
    np.testing.assert_allclose(np.bincount(batch.slots, minlength=128)[slots] / 5000, probabilities, atol=2 / 5000)
    weights = (len(slots) * probabilities[slots.searchsorted(batch.slots)]) ** -0.7
    np.testing.assert_allclose(batch.importance_weights, weights / weights.max())
