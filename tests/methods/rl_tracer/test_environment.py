import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from roadbench import RoadGraph
from roadbench.errors import DatasetError
from roadbench.methods.rl_tracer.environment import TracingEnv, TracingVectorEnv
from roadbench.methods.rl_tracer.settings import TracerSettings
from roadbench.methods.rl_tracer.state import BACKTRACK, TERMINATED, TRUNCATED
from tests.graphs import CROSSROADS
from tests.methods.rl_tracer.scenes import EAST, NOISE_SCENES, NORTH, STRAIGHT_ROAD, start_episode, take_actions


def test_episode_is_truncated_at_episode_steps():
    episodes = start_episode(STRAIGHT_ROAD, (0, 100), episode_steps=3)
    assert (take_actions(episodes, EAST, EAST, EAST), episodes.states["outcome"][0]) == (10, TRUNCATED)


def test_failed_episode_resumes_from_earlier_state():
    episodes = start_episode(STRAIGHT_ROAD, (0, 100), failure_window=2, failure_reward=-30, undo_steps=3, full_reset=0)
    take_actions(episodes, EAST, EAST)
    expected_observations = episodes.observe()
    assert (take_actions(episodes, EAST, NORTH, NORTH), episodes.states["outcome"][0]) == (-82.5, TERMINATED)
    take_actions(episodes, BACKTRACK)
    np.testing.assert_equal(episodes.observe(), expected_observations)
    assert take_actions(episodes, EAST) == 10  # The road of the undone steps is unvisited again.


def test_observation_contains_image_trail_and_action_history():
    episodes = start_episode(STRAIGHT_ROAD, (100, 100))
    take_actions(episodes, EAST, EAST, EAST, BACKTRACK)
    (window,), (history,) = episodes.observe().values()
    assert (window[..., :3] == NOISE_SCENES.pixels[0, 68:132, 88:152]).all()
    assert (window[..., 5:].transpose(2, 0, 1) == NOISE_SCENES.probabilities[0, :, 68:132, 88:152]).all()
    assert window[32, [7, 17, 27, 37, 47], 3:5].tolist() == [[0, 0], [51, 0], [153, 0], [255, 255], [0, 0]]
    assert history.tolist() == [2, 2, 2, 1]


@pytest.mark.filterwarnings("ignore:.*render modes")
def test_single_environment_passes_gymnasium_checker():
    check_env(TracingEnv(NOISE_SCENES, [CROSSROADS], TracerSettings()))


def test_vector_environment_autoresets_on_next_step():
    environment = TracingVectorEnv(NOISE_SCENES, [CROSSROADS], TracerSettings(agents=5, episode_steps=2))
    environment.reset(seed=0)
    results = [environment.step(np.full(5, EAST)) for _ in range(3)]
    assert [(terminated | truncated).all() for _, _, terminated, truncated, _ in results] == [False, True, False]
    observations, rewards, *_ = results[-1]
    assert observations in environment.observation_space
    assert not rewards.any()


def test_vector_environment_rejects_invalid_use():
    with pytest.raises(DatasetError, match="no roads"):
        TracingVectorEnv(NOISE_SCENES, [RoadGraph()], TracerSettings())
    environment = TracingVectorEnv(NOISE_SCENES, [CROSSROADS], TracerSettings(agents=1))
    with pytest.raises(gymnasium.error.ResetNeeded, match="before reset"):
        environment.step([EAST])
    environment.reset(seed=0)
    with pytest.raises(gymnasium.error.InvalidAction, match=r"got \[17\]"):
        environment.step([17])
