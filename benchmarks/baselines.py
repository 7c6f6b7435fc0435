"""Lower bounds for the benchmark suite: the time of a parser alone, or of a network at the matrix speed."""

import csv
import json
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyogrio.raw
import shapely
import torch
from PIL import Image
from skimage.morphology import skeletonize

from benchmarks.timing import measure_wall_time
from roadbench.learning import SupervisedMethod
from roadbench.learning.flop import count_flop
from roadbench.learning.precision import DTYPES
from roadbench.plugin import Tile

Image.MAX_IMAGE_PIXELS = None
_MATRIX_SIDE = 2048

PARSERS: dict[str, Callable[[Path], object]] = {
    ".json": lambda path: json.loads(path.read_bytes()),
    ".geojson": lambda path: json.loads(path.read_bytes()),
    ".p": lambda path: pickle.loads(path.read_bytes()),  # Only files that the benchmark has just written.
    ".graph": lambda path: np.loadtxt(path),
    ".csv": lambda path: shapely.from_wkt([row[1] for row in csv.reader(path.read_text().splitlines()[1:])]),
    ".gpkg": lambda path: shapely.from_wkb(pyogrio.raw.read(path)[2]),
    ".graphml": ElementTree.parse,
    ".png": lambda path: skeletonize(np.asarray(Image.open(path)) > 0),
}


def measure_matrix_flop_per_s(precision: str) -> float:
    """Return the speed of a large matrix product in `precision`, on all cores."""
    matrix = torch.randn(_MATRIX_SIDE, _MATRIX_SIDE).to(DTYPES[precision])
    return 2 * _MATRIX_SIDE**3 / measure_wall_time(lambda: matrix @ matrix)


def count_view_flop(method: SupervisedMethod, image: np.ndarray) -> float:
    """Return the operations of the method's network on one view of `image`, without overlapping windows."""
    crop = torch.empty(1, 3, method.settings.crop_px, method.settings.crop_px, device="meta")
    return count_flop(method.network, crop, training=False) * image.size / crop.numel()


@contextmanager
def count_eager_flop(network: torch.nn.Module | None) -> Iterator[list[float]]:
    """Yield a list that holds, after the block, the operations of each call of `network` in it."""
    calls: list[list[torch.Tensor]] = []
    flop_counts: list[float] = []
    hook = network and network.register_forward_pre_hook(lambda _, inputs: calls.append([x.to("meta") for x in inputs]))
    yield flop_counts
    if hook and calls:
        hook.remove()
        flop_per_sample = count_flop(network, *calls[0], training=False) / len(calls[0][0])
        flop_counts += [flop_per_sample * len(inputs[0]) for inputs in calls]


def measure_training_step(method: SupervisedMethod, tile: Tile) -> tuple[float, float]:
    """Train `method` on `tile`, and return a step's mean time and that of its operations at the matrix speed."""
    method.train([tile], [tile])
    history = pd.read_csv(method.context.folder / "training.csv")[["seconds", "flop", "step"]]
    duration_s, flop, step_count = history.iloc[-1] - history.iloc[0]
    return duration_s / step_count, flop / step_count / measure_matrix_flop_per_s(method.precision)
