"""Training of a step classifier on the labels of searches that its own choices drive."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from roadbench._utils.typing import Floats32, Ints, Pixels
from roadbench.errors import MethodError
from roadbench.graph import RoadGraph
from roadbench.learning import Tensors, mean_where, road_mask
from roadbench.learning.flop import count_flop
from roadbench.learning.precision import autocast
from roadbench.learning.schedule import compute_learning_rate_factor
from roadbench.learning.tracing.ground_truth import build_ground_truth
from roadbench.learning.tracing.search import start_agents
from roadbench.learning.tracing.trainer import AgentTrainer
from roadbench.methods.roadtracer.networks import ROAD_MAP_STRIDE
from roadbench.methods.roadtracer.oracle import Oracle
from roadbench.methods.roadtracer.search import STOP, GraphSearch, find_road_peaks
from roadbench.methods.roadtracer.settings import RoadTracerSettings

Scene = tuple[Pixels, RoadGraph]
"""The (height, width, channels) input of the classifier, and the ground truth in pixels."""

_ANGLE_LOSS_WEIGHT = 50.0
_ROAD_LOSS_WEIGHT = 5.0
_SMALL_MAX_GRADIENT_NORM = 5.0
_PAPER_DECAY_INTERVAL = 100 / 399  # The fraction of training between divisions of the learning rate.
_PAPER_DECAY_FACTOR = 0.1
_NODES_PER_START_POINT = 8
_ROAD_PIXELS_PER_LENGTH_PX = 2.0  # For the step limit of a search.


class _Selection(NamedTuple):
    """The agents of one search that are part of a batch."""

    oracle: Oracle
    graph_px: RoadGraph
    agents: Ints


def select_actions(outputs: Tensors, walk_threshold: float) -> Ints:
    """Return the best bucket of each row of a classifier's `outputs`, or `STOP` if walk is at most `walk_threshold`."""
    action_logits, angle_logits = (outputs[name].detach().float().cpu() for name in ("action", "angles"))
    if not (action_logits.isfinite().all() and angle_logits.isfinite().all()):
        raise MethodError("The step classifier's output is not finite. Use --set precision=fp32, or retrain.")
    return angle_logits.argmax(dim=1).where(action_logits.softmax(dim=1)[:, 0] > walk_threshold, STOP).numpy()


def compute_losses(outputs: Tensors, angle_labels: Tensor, road_labels: Tensor | None) -> Tensors:
    """Return the publication's weighted loss terms. An all-zero row of `angle_labels` is the label stop."""
    is_walk = angle_labels.any(dim=1)
    terms = {
        "angle": _ANGLE_LOSS_WEIGHT * mean_where((outputs["angles"].float().sigmoid() - angle_labels) ** 2, is_walk),
        "action": F.cross_entropy(outputs["action"].float(), (~is_walk).long()),
    }
    if road_labels is not None:
        terms["road"] = _ROAD_LOSS_WEIGHT * F.mse_loss(outputs["road"][:, 0].float().sigmoid(), road_labels)
    return terms


class ClassifierTrainer(AgentTrainer):
    """Each update labels current vertices of random searches, learns from them, and applies the network's actions.

    Parameters
    ----------
    classifier
        The network, which is trained in place.
    scenes
        An endless supply of scenes that contain road.
    settings
        The hyperparameters.
    seed
        The seed of start points, augmentation and the selection of searches.
    precision
        ``fp32``, ``bf16`` or ``fp16``.
    """

    plotted_columns = ("loss", "angle", "action")

    def __init__(
        self, classifier: nn.Module, scenes: Iterator[Scene], settings: RoadTracerSettings, seed: int, precision: str
    ) -> None:
        self.settings, self.scenes, self.rng = settings, scenes, np.random.default_rng(seed)
        self._is_paper = settings.classifier == "paper"
        max_gradient_norm = math.inf if self._is_paper else _SMALL_MAX_GRADIENT_NORM
        super().__init__(classifier, settings.weight_decay, max_gradient_norm, settings.validations, precision)
        self.learning_rate_setting = "learning_rate" if self._is_paper else "classifier_learning_rate"
        self._batch_size = settings.batch_size if self._is_paper else settings.classifier_batch_size
        self._searches = {0: self._start_search()}  # The others start when they are first selected.
        oracle, _, agents = self._select_agents(0)
        window = torch.from_numpy(oracle.graph_search.render_windows(agents[:1]))
        self._window_flop = count_flop(classifier, window, training=True)

    def update(self, update_number: int, progress: float) -> dict[str, float]:
        settings, selections = self.settings, self._select_batch()
        windows = [oracle.graph_search.render_windows(agents) for oracle, _, agents in selections]
        angle_labels = [oracle.compute_labels(agents) for oracle, _, agents in selections]
        road_labels = self._to_tensor(list(map(self._draw_road_labels, selections))) if self._is_paper else None
        with autocast(self.precision, self.device):
            outputs = self.network.train()(self._to_tensor(windows))
        terms = compute_losses(outputs, self._to_tensor(angle_labels), road_labels)
        self.optimizer.param_groups[0]["lr"] = self._compute_learning_rate(progress)
        self.samples["loss"].append(self.step_optimizer(torch.stack(list(terms.values())).sum()))
        for name, term in terms.items():
            self.samples[name].append(term.item())
        actions = select_actions(outputs, settings.walk_threshold)
        self.pending_flop += len(actions) * self._window_flop
        for oracle, _, agents in selections:
            oracle.graph_search.apply_actions(agents, actions[: len(agents)])
            actions = actions[len(agents) :]
        return {}

    def _compute_learning_rate(self, progress: float) -> float:
        if self._is_paper:
            return self.settings.learning_rate * _PAPER_DECAY_FACTOR ** int(progress / _PAPER_DECAY_INTERVAL)
        return self.settings.classifier_learning_rate * compute_learning_rate_factor(progress)

    def _select_batch(self) -> list[_Selection]:
        """Select active agents from distinct random searches, up to the batch size."""
        selections, remaining_count = [], self._batch_size
        for index in self.rng.permutation(self.settings.searches).tolist():
            oracle, graph_px, agents = self._select_agents(index)
            selections.append(_Selection(oracle, graph_px, agents[:remaining_count]))
            if (remaining_count := remaining_count - len(agents)) <= 0:
                break
        return selections

    def _select_agents(self, index: int) -> _Selection:
        """Return the active agents of search `index`, which is first replaced if it has ended."""
        while index not in self._searches or not len(
            agents := start_agents(self._searches[index][0].graph_search.search)
        ):
            self._searches[index] = self._start_search()
        return _Selection(*self._searches[index], agents)

    def _start_search(self) -> tuple[Oracle, RoadGraph]:
        """Start a search of the next scene, from the peaks of its road map or else from its ground truth, shuffled.

        Starts on ground truth that the map does not show would teach the small classifier to walk in empty windows.
        """
        settings, (layers, graph_px) = self.settings, next(self.scenes)
        if settings.flip_scenes:
            layers, graph_px = _flip_scene(layers, graph_px, self.rng)
        truth = build_ground_truth([graph_px])
        peaks_xy = np.empty((0, 2)) if self._is_paper else find_road_peaks(layers[..., 0], settings)[0][:, :2]
        start_xy = self.rng.permutation(peaks_xy if len(peaks_xy) else truth.xy_px[::_NODES_PER_START_POINT])
        start_points = np.column_stack((start_xy, np.ones(len(start_xy))))
        # The constant leaves capacity for a step after the first starts, however short the road is.
        road_pixel_count = _ROAD_PIXELS_PER_LENGTH_PX * graph_px.length_m + settings.step_px
        graph_search = GraphSearch(layers, start_points, road_pixel_count, settings, settings.agents)
        return Oracle(graph_search, truth), graph_px

    def _draw_road_labels(self, selection: _Selection) -> Floats32:
        """Draw the ground truth in each agent's window at the scale of the road map, with lines of one cell."""
        shape = (self.settings.view_px // ROAD_MAP_STRIDE,) * 2
        origins = selection.oracle.graph_search.compute_window_origins(selection.agents) / ROAD_MAP_STRIDE
        graphs = (selection.graph_px.transformed(1 / ROAD_MAP_STRIDE, -origin) for origin in origins)
        return np.stack([road_mask(graph, shape, 1.0) for graph in graphs])

    def _to_tensor(self, arrays: list[Pixels] | list[Floats32]) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(self.device)


def _flip_scene(layers: Pixels, graph_px: RoadGraph, rng: np.random.Generator) -> Scene:
    """Apply a random symmetry of the square."""
    is_x_flipped, is_y_flipped, is_transposed = rng.random(3) < 0.5
    nodes = np.where((is_x_flipped, is_y_flipped), layers.shape[1::-1] - graph_px.nodes, graph_px.nodes)
    layers = layers[:: -1 if is_y_flipped else 1, :: -1 if is_x_flipped else 1]
    if is_transposed:
        layers, nodes = layers.swapaxes(0, 1), nodes[:, ::-1]
    return layers, RoadGraph(nodes, graph_px.edges)
