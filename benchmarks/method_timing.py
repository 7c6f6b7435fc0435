"""Time one method's training step and prediction under its ``gpu`` preset, and print the figures as JSON.

It uses only public names, so it also times an earlier release whose source is first on ``PYTHONPATH``.
"""

import argparse
import itertools
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from roadbench.metrics import apls
from roadbench.plugin import Context, installed

_MAX_PREDICTION_S = 15.0
_WARMUP_TILE_COUNT = 5
_FULL_SIZE = {"tile_px": 400, "tile_count": 382, "settings": {"steps": 300, "updates": 150, "greedy_fill": 5000}}
_TINY_SIZE = {
    "tile_px": 96,
    "tile_count": 2,
    "settings": {"steps": 20, "crop_px": 64, "batch_size": 2, "views": 1, "encoder_blocks": (1,) * 4}
    | {"updates": 0, "q_encoder": "small", "view_px": 32, "q_views": 1},
}


def time_method(name: str, device: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Train on synthetic tiles from random weights, then predict. On a CPU the sizes are tiny."""
    size: dict[str, Any] = _TINY_SIZE if device == "cpu" else _FULL_SIZE
    demo_type, method_type = installed().dataset("demo"), installed().method(name)
    splits = demo_type(demo_type.settings_type(size_px=size["tile_px"], train_tiles=24, test_tiles=8)).load(None)
    changes = {"pretrained": False, "validations": 0, "checkpoint_s": 3600} | size["settings"] | overrides
    changes = {key: value for key, value in changes.items() if key in method_type.settings_type.model_fields}
    settings = method_type.settings_type(**{**method_type.preset("gpu", "demo"), **changes})
    with tempfile.TemporaryDirectory() as directory:
        method = method_type(settings, Context(device, 0, None, Path(directory)))
        start_time = time.perf_counter()
        method.train(splits.train, splits.validation)
        figures = {"train_s": time.perf_counter() - start_time}
        for key, stem in (("step_ms", "training"), ("q_update_ms", "agent")):
            if (path := Path(directory, f"{stem}.csv")).exists():
                intervals = pd.read_csv(path)[["seconds", "step"]].diff().dropna()
                figures[key] = 1000 * float((intervals["seconds"] / intervals["step"]).median())

    warmup_tiles = splits.test[: min(_WARMUP_TILE_COUNT, size["tile_count"])]
    scores = [apls(tile.graph, method.predict(tile.image, 1.0)).score for tile in warmup_tiles]
    images = [(tile.image, 1.0) for tile in itertools.islice(itertools.cycle(splits.test), size["tile_count"])]
    predict_images = getattr(method, "predict_images", partial(itertools.starmap, method.predict))
    tile_count, start_time = 0, time.perf_counter()
    for _ in predict_images(images):
        tile_count += 1
        if time.perf_counter() - start_time > _MAX_PREDICTION_S:
            break
    figures["predict_ms"] = 1000 * (time.perf_counter() - start_time) / tile_count
    return figures | {"apls": float(np.mean(scores)), "rasterizer": method.facts().get("rasterizer")}


def main() -> None:
    """Print the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method")
    parser.add_argument("device")
    parser.add_argument("settings", nargs="?", default="{}", type=json.loads, help="a JSON object of overrides")
    options = parser.parse_args()
    print(json.dumps(time_method(options.method, options.device, options.settings)))


if __name__ == "__main__":
    main()
