"""Gymnasium interfaces to the tracing environment."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from roadbench._utils.typing import Bools, Floats
from roadbench.graph import RoadGraph
from roadbench.methods.rl_tracer.episodes import EpisodeBatch
from roadbench.methods.rl_tracer.observation import Observations, Scenes, allocate_observations
from roadbench.methods.rl_tracer.settings import TracerSettings
from roadbench.methods.rl_tracer.state import RUNNING, TERMINATED, TRUNCATED


class TracingVectorEnv(VectorEnv[Observations, Any, Any]):
    """A vector environment with next-step autoreset. A failed episode may be resumed instead of reset.

    Parameters
    ----------
    scenes
        The images in which episodes run, from `make_scenes`.
    graphs_px
        The ground truth of each scene, in pixels.
    settings
        The action space, rewards and episode limits. `settings.agents` is the number of sub-environments.
    memory
        The number of most recent states per sub-environment that `episodes.observe` can render.
    """

    def __init__(
        self, scenes: Scenes, graphs_px: Sequence[RoadGraph], settings: TracerSettings, memory: int = 1
    ) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = settings.agents
        self.episodes = EpisodeBatch(scenes, graphs_px, settings, self.num_envs, memory)
        self.single_action_space = spaces.Discrete(settings.directions + 1)
        self.single_observation_space = spaces.Dict(
            window=spaces.Box(0, 255, allocate_observations(1, settings)["window"].shape[1:], np.uint8),
            history=spaces.MultiDiscrete([settings.directions + 2] * settings.history),
        )
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observations, dict[str, Any]]:
        super().reset(seed=seed)
        self.episodes.reset(self.episodes.sample_start_nodes(self.np_random))
        return self.episodes.observe(), {}

    def step(self, actions: ArrayLike) -> tuple[Observations, Floats, Bools, Bools, dict[str, Any]]:
        if not self.episodes.time:
            raise gymnasium.error.ResetNeeded("step() was called before reset(). Call reset() first.")
        if (action_array := np.asarray(actions)) not in self.action_space:  # The kernels do not check bounds.
            raise gymnasium.error.InvalidAction(f"actions must be in {self.action_space}; got {actions!r}.")
        is_autoreset = self.episodes.states["outcome"] != RUNNING
        self.episodes.step(action_array, self.np_random)
        outcomes, rewards = self.episodes.states["outcome"], self.episodes.states["reward"].astype(float)
        rewards[is_autoreset] = 0.0
        return self.episodes.observe(), rewards, outcomes == TERMINATED, outcomes == TRUNCATED, {}


class TracingEnv(gymnasium.Env[Observations, Any]):
    """A single environment. `reset` always starts a new episode, and never resumes a failed one.

    Parameters
    ----------
    scenes
        The images in which episodes run, from `make_scenes`.
    graphs_px
        The ground truth of each scene, in pixels.
    settings
        The action space, rewards and episode limits. `settings.agents` is ignored.
    """

    def __init__(self, scenes: Scenes, graphs_px: Sequence[RoadGraph], settings: TracerSettings) -> None:
        self._vector_env = TracingVectorEnv(scenes, graphs_px, settings.model_copy(update={"agents": 1}))
        self.action_space = self._vector_env.single_action_space
        self.observation_space = self._vector_env.single_observation_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observations, dict[str, Any]]:
        super().reset(seed=seed)
        self._vector_env.np_random = self.np_random
        return {name: batch[0] for name, batch in self._vector_env.reset()[0].items()}, {}

    def step(self, action: Any) -> tuple[Observations, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, truncated, _ = self._vector_env.step([action])
        observation = {name: batch[0] for name, batch in observations.items()}
        return observation, float(rewards[0]), bool(terminated[0]), bool(truncated[0]), {}
