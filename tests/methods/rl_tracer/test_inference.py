import numpy as np
import pytest

from roadbench.methods.rl_tracer.graph_builder import build_trail_graph
from roadbench.methods.rl_tracer.inference import trace_scene
from roadbench.methods.rl_tracer.observation import make_scenes
from roadbench.methods.rl_tracer.settings import TracerSettings
from roadbench.methods.rl_tracer.state import BACKTRACK
from tests.methods.rl_tracer.scenes import EAST, NOISE_SCENES


@pytest.mark.parametrize("actions", [[BACKTRACK], [EAST], range(17)], ids=["backtrack", "east", "random"])
def test_tracing_terminates_inside_image_under_any_policy(actions):
    rng = np.random.default_rng(0)
    scenes = make_scenes([NOISE_SCENES.pixels[0]], [np.full((2, 200, 200), 255, np.uint8)])
    steps = trace_scene(scenes, lambda observations: rng.choice(actions, len(observations["window"])), TracerSettings())
    nodes = build_trail_graph(steps, (200, 200), 8).nodes
    assert len(steps) < 200 * 200
    assert (len(nodes) == 0) == (actions == [BACKTRACK])
    assert ((nodes >= 0) & (nodes <= 200)).all()
