"""Time a stored PaLiS run's prediction, and PaLiS's training step, on the CPU beside an earlier release.

Each release runs in a process of its own, through public names, with the run's weights and settings.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from safetensors.numpy import load_file

from roadbench import RoadGraph, read_graph, write_graph
from roadbench.metrics import apls
from roadbench.plugin import Context, Tile, installed

ROOT = Path(__file__).parents[1]
LARGE_SIDE_PX = 4096
STEP_COUNT = 50


def predict_images(method: Any, images: list[np.ndarray]) -> list[RoadGraph]:
    """Predict `images` as the release's ``run`` command does."""
    if hasattr(method, "predict_images"):
        return [prediction.graph for prediction in method.predict_images((image, 1.0) for image in images)]
    return [method.predict(image, 1.0) for image in images]


def read_image(path: Path) -> np.ndarray:
    """Return an image's RGB pixels."""
    return np.array(Image.open(path).convert("RGB"))


def mirror_image(pixels: np.ndarray) -> np.ndarray:
    """Extend an image or a mask to `LARGE_SIDE_PX` by reflection."""
    padding = [(0, LARGE_SIDE_PX - length_px) for length_px in pixels.shape[:2]]
    return np.pad(pixels, padding + [(0, 0)] * (pixels.ndim - 2), "symmetric")


def measure_release(run: Path, data_directory: Path, output_directory: Path) -> dict[str, float]:
    """Return the times of the imported release in seconds, and write its graphs to `output_directory`."""
    method_type = installed().method("palis")
    settings = json.loads((run / "record.json").read_bytes())["method"]["settings"]
    settings = {name: value for name, value in settings.items() if name in method_type.settings_type.model_fields}
    method = method_type(method_type.settings_type(**settings), Context())
    method.load_state(load_file(run / "weights.safetensors"))
    paths = sorted((data_directory / "massachusetts-test/test/images").iterdir())
    whole_image = read_image(data_directory / "massachusetts-full-tiles/images/2.jpg")
    whole_graph = method.predict(whole_image[:400, :400], 1.0)  # Also loads the decoder's kernels.
    jobs = {
        f"Predicting {len(paths)} tiles": {path.stem: read_image(path) for path in paths},
        f"Predicting a {LARGE_SIDE_PX:,} px image": {"large": mirror_image(whole_image)},
    }
    times_s = {}
    for label, images in jobs.items():
        start_time = time.perf_counter()
        graphs = predict_images(method, list(images.values()))
        times_s[label] = time.perf_counter() - start_time
        for name, graph in zip(images, graphs, strict=True):
            write_graph(graph, output_directory / f"{name}.json")
    tiles = [Tile("tile", whole_image[:400, :400], whole_graph)]
    step_settings = method_type.settings_type(steps=STEP_COUNT, validations=0, pretrained=False)
    method_type(step_settings, Context(folder=output_directory)).train(tiles, tiles)
    history = pd.read_csv(output_directory / "training.csv")[["seconds", "step"]]
    duration_s, step_count = history.iloc[-1] - history.iloc[0]
    return times_s | {"A training step": duration_s / step_count}


def main() -> None:
    """Print each release's times and APLS."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run of palis")
    parser.add_argument("data", type=Path, help="the directory of real data")
    parser.add_argument("baseline", type=Path, help="a checkout of the earlier release")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(measure_release(options.run, options.data, options.worker)))
        return
    truths = {path.stem: read_graph(path) for path in (options.data / "massachusetts-test/test/masks").iterdir()}
    whole_mask = read_image(options.data / "massachusetts-full-tiles/labels/2.jpg")[..., 0] > 127
    large_truth = RoadGraph.from_mask(mirror_image(whole_mask))
    times_s, scores = {}, {}
    for name, source_directory in (("baseline", options.baseline), ("current", ROOT)):
        with tempfile.TemporaryDirectory() as directory:
            command = [sys.executable, __file__, *sys.argv[1:], "--worker", directory]
            output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source_directory)})
            times_s[name] = json.loads(output.splitlines()[-1])
            graphs = {path.stem: read_graph(path) for path in Path(directory).glob("*.json")}
        scores[name] = np.array([100 * apls(truth, graphs[tile_id]).score for tile_id, truth in truths.items()])
        large_score = 100 * apls(large_truth, graphs["large"]).score
        print(f"{name}: APLS {scores[name].mean():.2f} on the tiles, {large_score:.2f} on the large image")
    change = scores["current"] - scores["baseline"]
    print(f"Change on the tiles: {change.mean():+.2f}, standard error {change.std(ddof=1) / len(change) ** 0.5:.2f}")
    print(pd.DataFrame(times_s).eval("ratio = baseline / current").round(2).to_string())


if __name__ == "__main__":
    main()
