"""Synthetic scenes and single-agent episodes for the tracer's tests."""

import numpy as np
import pytest

from roadbench.methods.rl_tracer.episodes import EpisodeBatch
from roadbench.methods.rl_tracer.observation import make_scenes
from roadbench.methods.rl_tracer.settings import TracerSettings
from tests.graphs import make_graph

EAST, NORTH_EAST, NORTH, WEST = 1, 3, 5, 9
STRAIGHT_ROAD = make_graph([(0, 100), (200, 100)])
_rng = np.random.default_rng(0)
NOISE_SCENES = make_scenes(
    [_rng.integers(256, size=(200, 200, 3), dtype=np.uint8)], [_rng.integers(256, size=(2, 200, 200), dtype=np.uint8)]
)


def start_episode(graph, xy_px, **overrides):
    settings = TracerSettings(**{"step_px": 10, "view_px": 64} | overrides)
    episodes = EpisodeBatch(NOISE_SCENES, [graph], settings, agent_count=1)
    episodes.reset(np.hypot(*(episodes.truth.xy_px - xy_px).T).argmin()[None])
    return episodes


def take_actions(episodes, *actions):
    """Return the reward of the last action, for approximate comparison."""
    rng = np.random.default_rng(0)
    for action in actions:
        episodes.step(np.array([action]), rng)
    return pytest.approx(float(episodes.states["reward"][0]), abs=1e-3)
