"""The reward-greedy policy. It reads the ground truth, so it validates the reward function and never predicts."""

import numpy as np

from roadbench.graph import RoadGraph
from roadbench.graph.topology import label_components
from roadbench.methods.rl_tracer.episodes import EpisodeBatch
from roadbench.methods.rl_tracer.graph_builder import build_trail_graph
from roadbench.methods.rl_tracer.observation import make_scenes
from roadbench.methods.rl_tracer.settings import TracerSettings
from roadbench.methods.rl_tracer.state import RUNNING, Steps

_EPISODE_STEPS = 10_000
_MIN_COMPONENT_MOVES = 2  # A new episode starts on each unvisited component longer than this many `step_px`.


def trace_with_oracle(graph_px: RoadGraph, shape: tuple[int, int], settings: TracerSettings) -> RoadGraph:
    """Reconstruct `graph_px`, in an image of `shape` (height, width), by maximizing each immediate reward."""
    if not graph_px.length_m:
        return RoadGraph()
    settings = settings.model_copy(update={"episode_steps": _EPISODE_STEPS})
    scenes = make_scenes([np.zeros((*shape, 3), np.uint8)], [np.zeros((2, *shape), np.uint8)])
    episodes, rng = EpisodeBatch(scenes, [graph_px], settings, agent_count=1), np.random.default_rng(0)
    xy_px, arcs, steps = episodes.truth.xy_px, episodes.truth.arcs, list[Steps]()
    is_near_start = np.zeros(len(xy_px), bool)
    while True:
        unvisited_arcs = np.column_stack((arcs.tail, arcs.head))[episodes.visits[0] == 0]
        component = label_components(len(xy_px), unvisited_arcs)
        half_lengths_px = RoadGraph(xy_px, unvisited_arcs).edge_lengths_m / 2  # Each edge has two arcs.
        lengths_px = np.bincount(component[unvisited_arcs[:, 0]], half_lengths_px, len(component))
        candidates = np.flatnonzero((lengths_px[component] > _MIN_COMPONENT_MOVES * settings.step_px) & ~is_near_start)
        if not len(candidates):
            return build_trail_graph(np.concatenate(steps) if steps else episodes.states, shape, settings.step_px)
        start_node = candidates[len(candidates) // 2]
        is_near_start |= np.hypot(*(xy_px - xy_px[start_node]).T) < settings.step_px
        episodes.reset(np.array([start_node]), keep_visits=True)
        while episodes.states["outcome"][0] == RUNNING:
            episodes.step(episodes.select_oracle_actions(), rng)
            steps.append(episodes.states.copy())
