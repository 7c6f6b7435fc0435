"""Measure the tracer's environment and replay buffer, and run ablations on a run's validation tiles."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import pin_to_one_core
from roadbench import RoadGraph, runs
from roadbench._utils.typing import Pixels
from roadbench.datasets.loading import open_dataset
from roadbench.formats import read_graphs
from roadbench.learning import Inference
from roadbench.methods.rl_tracer.environment import TracingVectorEnv
from roadbench.methods.rl_tracer.episodes import EpisodeBatch
from roadbench.methods.rl_tracer.observation import Scenes
from roadbench.methods.rl_tracer.oracle import trace_with_oracle
from roadbench.methods.rl_tracer.replay import PrioritizedReplay, compute_capacity_per_agent
from roadbench.methods.rl_tracer.segmenter import make_labels
from roadbench.methods.rl_tracer.settings import TracerSettings
from roadbench.metrics import apls, evaluate
from roadbench.plugin import Method, Tile, installed

PREDICTION_ABLATIONS = ({}, {"decoder": "skeleton"}, {"stop_off_road": 0}, {"clean_up": False}, {"q_views": 1})
TRAINING_ABLATIONS = ({}, {"greedy_fill": 0}, {"consistency_every": 0}, {"dueling": False}, {"swerve": 0})
ORACLE_TILE_SHAPE = (400, 400)
ENVIRONMENT_TILE_COUNT = 60
ENVIRONMENT_STEP_COUNT = 2000
SCENE_BYTES_PER_PIXEL = 5


def main() -> None:
    """Print the measurements and the scores of the ablations."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run of rl_tracer")
    parser.add_argument("data", type=Path, help="its data directory")
    parser.add_argument("graphs", type=Path, help="a directory of graphs of 400 px tiles, for the reward-greedy policy")
    parser.add_argument("--updates", type=int, default=4000, help="the number of updates in each training ablation")
    options = parser.parse_args()
    pin_to_one_core()
    record = runs.read_record(options.run)
    splits = open_dataset(installed(), record.dataset.name, record.dataset.settings).load(options.data)

    def load_tracer(**overrides: object) -> Any:
        return runs.load_method(options.run, settings=overrides, device="cpu")

    def train_new_agent(overrides: dict[str, Any], *, with_perfect_masks: bool = False) -> Method:
        tracer = load_tracer(validations=0)
        tracer.settings = tracer.settings.model_copy(update={"updates": options.updates} | overrides)
        if with_perfect_masks:
            _replace_segmenter_with_labels(tracer, [*splits.train, *splits.validation])
        tracer.train_agent(splits.train, [], tracer.context)
        return tracer

    graphs = read_graphs(options.graphs).values()
    scores = [apls(graph, trace_with_oracle(graph, ORACLE_TILE_SHAPE, TracerSettings())).score for graph in graphs]
    print(f"reward-greedy policy on {len(graphs)} graphs: APLS {np.mean(scores):.3f}")
    _measure_environment(*load_tracer().build_scenes(splits.train[:ENVIRONMENT_TILE_COUNT], np.inf))
    for overrides in PREDICTION_ABLATIONS:
        _print_scores(f"stored agent, {overrides}", load_tracer(**overrides), splits.validation)
    for overrides in ({"updates": 0}, *TRAINING_ABLATIONS):
        _print_scores(f"new agent, {overrides}", train_new_agent(overrides), splits.validation)
    _print_scores("new agent, perfect masks", train_new_agent({}, with_perfect_masks=True), splits.validation)


def _print_scores(label: str, method: Method, tiles: Sequence[Tile]) -> None:
    proposals = {tile.id: method.predict(tile.image, tile.pixel_size_m) for tile in tiles}
    scores = evaluate({tile.id: tile.graph for tile in tiles}, proposals).summary.scores
    print(f"{label}: APLS {scores['apls']:.3f}, TOPO F1 {scores['topo_f1']:.3f}", flush=True)


def _measure_environment(scenes: Scenes, graphs_px: Sequence[RoadGraph]) -> None:
    """Print the step rate of the environment and the memory of the replay buffer."""
    settings = TracerSettings(view_px=64, replay_capacity=1_000_000)
    environment, durations_s = TracingVectorEnv(scenes, graphs_px, settings), []
    environment.reset(seed=0)
    for _ in range(ENVIRONMENT_STEP_COUNT):  # The oracle's episodes are long, so their trails are slowest to render.
        actions, start_time = environment.episodes.select_oracle_actions(), time.perf_counter()
        environment.step(actions)
        durations_s.append(time.perf_counter() - start_time)
    print(f"steps per second with 64 px observations: {settings.agents / np.mean(durations_s[1:]):,.0f}")
    retained_states = compute_capacity_per_agent(settings) + settings.n_step
    episodes = EpisodeBatch(scenes, graphs_px, settings, settings.agents, retained_states)
    sum_tree_bytes = 2 * PrioritizedReplay(episodes, settings).priorities.nbytes
    replay_mb = (episodes.steps.nbytes + episodes.visits.nbytes + sum_tree_bytes) / 1e6
    scenes_mb = SCENE_BYTES_PER_PIXEL * settings.scene_megapixels
    print(f"one million transitions: {replay_mb:.0f} MB, and at most {scenes_mb:.0f} MB of scenes")


def _replace_segmenter_with_labels(tracer: Any, tiles: Sequence[Tile]) -> None:
    """Make ``tracer.infer`` return the rasterized ground truth of `tiles`."""
    graphs_by_image = {tile.image.tobytes(): tile.graph for tile in tiles}

    def infer(image: Pixels, view_count: int) -> Inference:
        labels = make_labels(tracer.settings.road_width_px, graphs_by_image[image.tobytes()], image.shape[:2])
        return Inference((255 * labels["masks"]).astype(np.uint8))

    tracer.infer = infer


if __name__ == "__main__":
    main()
