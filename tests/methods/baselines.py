"""What the tests of the published baselines share."""

import numpy as np
import torch

from roadbench import read_graph
from roadbench.metrics import apls
from roadbench.plugin import Context, installed
from tests.shared import PARITY_DIRECTORY

SPACENET_SHAPE = (400, 400)


def create_method(name, preset="cpu", **changes):
    method_type = installed().method(name)
    return method_type(
        method_type.settings_type(**{**method_type.preset(preset, "spacenet"), **changes}), Context("cpu")
    )


def compute_perfect_maps(method, graph, shape, view=(False, False, False)):
    """Return the (channels, rows, columns) maps of a network whose outputs for `graph` equal its labels."""
    labels = {name.removesuffix("_1"): array for name, array in method.labeller()(graph, shape).items()}
    outputs = {name: torch.tensor(array).float().reshape(1, -1, *array.shape[-2:]) for name, array in labels.items()}
    outputs |= {name: outputs[name].logit() for name in outputs.keys() & {"mask", "road", "vertices", "slots"}}
    return method.maps(outputs, view)[0]


def decode_perfect_maps(method, graph, shape):
    maps = compute_perfect_maps(method, graph, shape).numpy().astype(method.map_type)
    return method.decode(maps, shape, method.threshold)


def compute_spacenet_round_trip_apls(method, step=1):
    """Return the mean APLS of perfect output on every `step`-th SpaceNet test graph."""
    graphs = map(read_graph, sorted((PARITY_DIRECTORY / "spacenet-test/truth").iterdir())[::step])
    return np.mean([apls(graph, decode_perfect_maps(method, graph, SPACENET_SHAPE)).score for graph in graphs])
