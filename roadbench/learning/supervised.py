"""The base classes of methods that consist of a network, its labels and losses, and a decoder."""

import math
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from roadbench._utils.typing import Floats, Maps, Pixels
from roadbench.graph import RoadGraph
from roadbench.graph.clipping import clip_graph
from roadbench.learning.checkpoint import export_weights, load_weights, move_to_device
from roadbench.learning.data import Batches, Labeller
from roadbench.learning.history import save_threshold_scores, save_training_history
from roadbench.learning.loader import Tensors
from roadbench.learning.mean_teacher import Teacher
from roadbench.learning.precision import choose_precision
from roadbench.learning.runtime import Runtime
from roadbench.learning.settings import (
    ARCHITECTURE_SETTINGS,
    GPU_PRESET,
    PREDICTION_SETTINGS,
    LinkNetSettings,
    SupervisedSettings,
    get_paper_preset,
)
from roadbench.learning.trainer import fit
from roadbench.learning.views import View, ViewAverager
from roadbench.learning.windows import Inference, get_zoomed_shape, infer_in_windows
from roadbench.metrics import apls, topo
from roadbench.metrics.precompile import compile_metrics_in_parallel
from roadbench.plotting.overlay import draw_overlay
from roadbench.plugin import Context, Method, Prediction, Settings, Tile

_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98)
_PRIOR_THRESHOLD_INDEX = _THRESHOLDS.index(0.4)
_PRIOR_WEIGHT = 0.05
_MAX_TILE_GAIN = 0.1
_TRAINING_THRESHOLD = 0.5
_CPU_VALIDATION_PIXELS = 2_000_000  # Validation during training counts against the budget.
_GPU_VALIDATION_PIXELS = 40_000_000
_CALIBRATION_PIXELS = 100_000_000
_WARMUP_IMAGE_PX = 64
_TRACKED_OVERLAY_COUNT = 4


class SupervisedMethod[S: SupervisedSettings](Method):
    """A method that trains on the shared loop, selects its threshold on validation tiles, and predicts in windows.

    A subclass implements `stride`, `build`, `labeller`, `losses`, `maps` and `decode`.

    Attributes
    ----------
    query_labels
        The labels that the network also takes in training, as keyword arguments: points at which to sample features.
    window_runner
        If set, it is called in place of `infer_windows`, to run the windows in other processes.
    """

    settings_type: ClassVar[type[Settings]] = SupervisedSettings
    brief_settings: ClassVar[Mapping[str, Any]] = {"steps": 120, "validations": 0, "views": 1}
    trains_in_parallel: ClassVar[bool] = True
    map_type: ClassVar[type[np.number[Any]]] = np.float32
    query_labels: ClassVar[tuple[str, ...]] = ()
    settings: S
    network: nn.Module

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__(settings, context)
        self.device = torch.device(context.device)
        self.precision = choose_precision(settings.precision, self.device)
        self.threshold = settings.threshold or _TRAINING_THRESHOLD
        self.window_runner: Callable[[Iterable[Pixels], int], Iterator[Inference]] | None = None
        self._is_fine_tuning = False
        self._step_count: int | None = None
        self._train_flop = math.nan
        self._runtime: Runtime | None = None

    @property
    @abstractmethod
    def stride(self) -> int:
        """The side in pixels of a cell of `maps`."""

    @abstractmethod
    def build(self, pretrained: bool) -> nn.Module:
        """Create the network, which maps images to named tensors. Load its encoder's weights if `pretrained`."""

    @abstractmethod
    def labeller(self) -> Labeller:
        """Return a picklable function from a crop's roads, in pixels, and its shape to named arrays."""

    @abstractmethod
    def losses(self, outputs: Tensors, batch: Tensors) -> Tensors:
        """Return the named loss terms of the network's `outputs` against the labels in `batch`."""

    @abstractmethod
    def maps(self, outputs: Tensors, view: View) -> Tensor:
        """Return (batch, channels, rows, columns) values that can be averaged over views. All zeros is no road."""

    @abstractmethod
    def decode(self, maps: Maps, shape: tuple[int, int], threshold: float) -> RoadGraph:
        """Convert the `maps` of an image of (height, width) `shape` to a graph in pixels."""

    def road_probability(self, maps: Maps) -> Maps | None:
        """Return the (rows, columns) probability of road in `maps`, or None if the method has none."""
        return None

    def features(self, outputs: Tensors) -> Tensor | None:
        """Return the (batch, channels, rows, columns) features that the decoder queries, if any.

        Their stride must divide ``encoder_stride``. They come from the unflipped view alone.
        """
        return None

    @classmethod
    def preset(cls, name: str, dataset: str) -> Mapping[str, Any]:
        return {"cpu": {}, "gpu": GPU_PRESET, "paper": get_paper_preset(dataset)}[name]

    @classmethod
    def training_settings(cls) -> frozenset[str]:
        return frozenset(LinkNetSettings.model_fields.keys() & cls.settings_type.model_fields) - PREDICTION_SETTINGS

    @classmethod
    def architecture_settings(cls) -> frozenset[str]:
        return ARCHITECTURE_SETTINGS

    def initialize_from(self, state: Mapping[str, NDArray[Any]]) -> None:
        self.load_state(state)
        self._is_fine_tuning = True

    def teacher(self) -> Teacher | None:
        """Create the mean teacher of the new network, if the method has one."""
        return None

    def train(self, train: Sequence[Tile], validation: Sequence[Tile]) -> None:
        self.train_network(train, validation, self.context)

    def train_network(self, train: Sequence[Tile], validation: Sequence[Tile], context: Context) -> None:
        """Train the network within the budget of `context`, and write its history to that directory."""
        torch.manual_seed(context.seed)
        if not self._is_fine_tuning:
            self._set_network(self.build(self.settings.pretrained))
        validation_tiles = self.select_validation_tiles(validation)
        graphs: list[RoadGraph] = []

        def validate() -> float:
            inferences = self.infer_images((tile.image for tile in validation_tiles), 1)
            graphs[:] = self._decode_tiles(validation_tiles, inferences)
            return _compute_mean_apls(validation_tiles, graphs)

        def draw_overlays() -> dict[str, Pixels]:
            return {
                f"validation/{tile.id}": np.asarray(draw_overlay(tile.image, tile.pixel_size_m, graph, tile.graph))
                for tile, graph in zip(validation_tiles[:_TRACKED_OVERLAY_COUNT], graphs, strict=False)
            }

        if self.settings.validations:
            with compile_metrics_in_parallel():
                self._warm_up(validation_tiles[0])
        batches = Batches(train, self.settings, self.labeller(), context.seed)
        history = fit(
            self.network,
            batches,
            self.losses,
            validate,
            self.settings,
            context,
            self.precision,
            self.teacher(),
            query_labels=self.query_labels,
            draw_overlays=draw_overlays,
        )
        self._runtime = None
        self._step_count, self._train_flop = int(history[-1]["step"]), history[-1].get("flop", math.nan)
        if context.folder is not None:
            save_training_history(history, context.folder / "training", ["loss"])

    def select_validation_tiles(self, validation: Sequence[Tile]) -> Sequence[Tile]:
        """Select the tiles that are scored during training."""
        is_cpu = self.device.type == "cpu"
        return _subsample_tiles(validation, _CPU_VALIDATION_PIXELS if is_cpu else _GPU_VALIDATION_PIXELS)

    def compute_mean_apls(self, tiles: Sequence[Tile], inferences: Iterable[Inference]) -> float:
        """Decode each tile's inference at the current threshold, and return the mean APLS."""
        return _compute_mean_apls(tiles, self._decode_tiles(tiles, inferences))

    def calibrate(self, validation: Sequence[Tile]) -> None:
        tiles = _subsample_tiles(validation, _CALIBRATION_PIXELS)
        scores = np.zeros((len(tiles), len(_THRESHOLDS), 2))
        inferences = self.infer_images((tile.image for tile in tiles), self.settings.views)
        for tile, inference, tile_scores in zip(tiles, inferences, scores, strict=True):
            decode = self.create_decoder(inference, tile.image, tile.pixel_size_m)
            for index, threshold in enumerate(_THRESHOLDS):
                graph = decode(threshold)
                tile_scores[index] = apls(tile.graph, graph).score, topo(tile.graph, graph).f1
        best_index = select_threshold_index(scores.sum(axis=2), _PRIOR_THRESHOLD_INDEX)
        self.threshold = self.settings.threshold or _THRESHOLDS[best_index]
        if self.context.folder is not None:
            rows = [
                {"threshold": threshold, "apls": mean_apls, "topo_f1": mean_f1}
                for threshold, (mean_apls, mean_f1) in zip(_THRESHOLDS, scores.mean(axis=0), strict=True)
            ]
            save_threshold_scores(rows, self.threshold, self.context.folder)

    def predict(self, image: Pixels, pixel_size_m: float) -> RoadGraph:
        return self.create_decoder(self.infer(image, self.settings.views), image, pixel_size_m)(self.threshold)

    def predict_images(self, images: Iterable[tuple[Pixels, float]]) -> Iterator[Prediction]:
        if type(self).predict is not SupervisedMethod.predict:  # Batching would bypass the override.
            yield from super().predict_images(images)
            return
        pending_images: deque[tuple[Pixels, float]] = deque()

        def generate_images() -> Iterator[Pixels]:
            for pair in images:
                pending_images.append(pair)
                yield pair[0]

        for inference in self.infer_images(generate_images(), self.settings.views):
            image, pixel_size_m = pending_images.popleft()
            graph = self.create_decoder(inference, image, pixel_size_m)(self.threshold)
            cell_size_m = self.stride * pixel_size_m / self.settings.zoom
            yield Prediction(graph, self.road_probability(inference.maps), cell_size_m)

    def infer(self, image: Pixels, view_count: int) -> Inference:
        """Return the stitched `maps` of an image, averaged over at most `view_count` views, and its `features`."""
        (inference,) = self.infer_images([image], view_count)
        return inference

    def infer_images(self, images: Iterable[Pixels], view_count: int) -> Iterator[Inference]:
        """Yield the result of `infer` for each image. The network runs ahead while the caller uses a result."""
        run_windows = self.window_runner or self.infer_windows
        return infer_in_windows(images, lambda windows: run_windows(windows, view_count), self.settings, self.map_type)

    def infer_windows(self, windows: Iterable[Pixels], view_count: int) -> Iterator[Inference]:
        """Yield the result for each window, whose sides are multiples of ``encoder_stride``."""
        if self._runtime is None or self._runtime.network is not self.network:
            self._runtime = Runtime(self.network, self.settings, self.device, self.precision)
        compute_probability = self.road_probability if self.settings.adaptive_views else lambda maps: None
        average_views = ViewAverager(self._runtime, self.maps, self.features, compute_probability, self.device)
        return self._runtime.map_batches(lambda batch: average_views(batch, view_count), windows)

    def create_decoder(self, inference: Inference, image: Pixels, pixel_size_m: float) -> Callable[[float], RoadGraph]:
        """Return the function from a threshold to the image's graph in metres.

        Override it to query ``inference.features``, or to share work between thresholds.
        """
        maps, shape = inference.maps, get_zoomed_shape(image, self.settings.zoom)
        return lambda threshold: self.convert_to_metres(self.decode(maps, shape, threshold), image, pixel_size_m)

    def convert_to_metres(self, graph_px: RoadGraph, image: Pixels, pixel_size_m: float) -> RoadGraph:
        """Scale a graph from the network's pixels to metres, and clip it to `image`."""
        graph = graph_px.transformed(pixel_size_m / self.settings.zoom)
        return clip_graph(graph, (0, 0, image.shape[1] * pixel_size_m, image.shape[0] * pixel_size_m))

    def state(self) -> dict[str, NDArray[Any]]:
        return {**export_weights(self.network), "threshold": np.array(self.threshold)}

    def load_state(self, state: Mapping[str, NDArray[Any]]) -> None:
        weights = {name: value for name, value in state.items() if name != "threshold"}
        self._set_network(load_weights(self.build(pretrained=False), weights))
        self.threshold = self.settings.threshold or state["threshold"].item()

    def facts(self) -> dict[str, str | int | float]:
        cost: dict[str, int | float] = {} if self._step_count is None else {"steps": self._step_count}
        cost |= {} if math.isnan(self._train_flop) else {"train_flop": self._train_flop}
        parameter_count = sum(parameter.numel() for parameter in self.network.parameters())
        return {"parameters": parameter_count, "precision": self.precision, "threshold": self.threshold, **cost}

    def _decode_tiles(self, tiles: Sequence[Tile], inferences: Iterable[Inference]) -> list[RoadGraph]:
        return [
            self.create_decoder(inference, tile.image, tile.pixel_size_m)(self.threshold)
            for tile, inference in zip(tiles, inferences, strict=True)
        ]

    def _set_network(self, network: nn.Module) -> None:
        self.network = move_to_device(network, self.device)

    def _warm_up(self, tile: Tile) -> None:
        """Compile the decoder and the metric before the budget starts."""
        image = tile.image[:_WARMUP_IMAGE_PX, :_WARMUP_IMAGE_PX]
        self.create_decoder(self.infer(image, 1), image, tile.pixel_size_m)(self.threshold)
        apls(tile.graph, tile.graph)


class LinkNetMethod[S: LinkNetSettings](SupervisedMethod[S]):
    """The training that PaLiS and its D-LinkNet baseline share, so that they differ only in what they predict.

    Attributes
    ----------
    consistency_output
        The output that also learns from a mean teacher under the ``cpu`` preset.
    """

    consistency_output: ClassVar[str]

    @classmethod
    def preset(cls, name: str, dataset: str) -> Mapping[str, Any]:
        no_teacher = {} if name == "cpu" else {"occlusion": 0.0, "teacher_weight": 0.0}
        return {**super().preset(name, dataset), **no_teacher}

    def teacher(self) -> Teacher | None:
        is_enabled = self.settings.occlusion or self.settings.teacher_weight
        return Teacher(self.network, self.consistency_output, self.settings) if is_enabled else None


def select_threshold_index(scores: Floats, default_index: int) -> int:
    """Return the column of `scores` (tile_count, threshold_count) with the highest smoothed gain.

    A tile with almost no road scores either 0 or 1, so each tile's gain over its median is clipped to
    `_MAX_TILE_GAIN`. The penalty ``_PRIOR_WEIGHT * (index - default_index) ** 2`` is then subtracted.
    """
    gains = (scores - np.median(scores, axis=1, keepdims=True)).clip(-_MAX_TILE_GAIN, _MAX_TILE_GAIN).sum(axis=0)
    smoothed_gains = np.convolve(np.pad(gains, 1, mode="edge"), (0.25, 0.5, 0.25), mode="valid")
    return int((smoothed_gains - _PRIOR_WEIGHT * (np.arange(len(gains)) - default_index) ** 2).argmax())


def _compute_mean_apls(tiles: Sequence[Tile], graphs: Sequence[RoadGraph]) -> float:
    return float(np.mean([apls(tile.graph, graph).score for tile, graph in zip(tiles, graphs, strict=True)]))


def _subsample_tiles(tiles: Sequence[Tile], max_pixel_count: int) -> Sequence[Tile]:
    """Select evenly spaced tiles with about `max_pixel_count` pixels in total, and at least one tile."""
    pixel_count = sum(tile.image.size // 3 for tile in tiles)
    return tiles[:: max(round(pixel_count / max_pixel_count), 1)]
