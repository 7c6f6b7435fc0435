"""RoadTracer as a roadbench method."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from roadbench._utils.typing import Ints, Pixels
from roadbench.graph import RoadGraph
from roadbench.graph.finishing import Finish
from roadbench.learning import Inference, Labeller, Labels, Tensors, View, mask_loss, road_mask
from roadbench.learning.precision import autocast
from roadbench.learning.schedule import Schedule
from roadbench.learning.settings import PREDICTION_SETTINGS
from roadbench.learning.supervised import LinkNetMethod
from roadbench.learning.tracing.method import SegmentedCrop, TracingMethod, clean_up_graph
from roadbench.methods.roadtracer.networks import PaperNetwork, Segmenter, SmallClassifier
from roadbench.methods.roadtracer.search import GraphSearch
from roadbench.methods.roadtracer.settings import RoadTracerSettings, get_preset
from roadbench.methods.roadtracer.trainer import ClassifierTrainer, Scene, select_actions
from roadbench.plugin import Tile

_SEARCH_SETTINGS = frozenset(
    {"walk_threshold", "start_threshold", "start_clearance_steps", "join_steps", "retry_after_join", "clean_up"}
)
_CLASSIFIER_SETTINGS = frozenset(
    {"classifier", "classifier_width", "view_px", "view_stride", "line_width_px", "step_px"}
)
_BRIEF_SETTINGS = {"steps": 80, "crop_px": 96, "batch_size": 8, "updates": 300, "view_px": 32, "searches": 32}
_MAX_BATCH_PIXELS = 2**20  # Of the windows in one forward pass.


class RoadTracer(TracingMethod[RoadTracerSettings], LinkNetMethod[RoadTracerSettings]):
    """Its one map is road probability: a segmenter's, or with ``classifier=paper`` that of the classifier's head."""

    settings_type = RoadTracerSettings
    brief_settings: ClassVar[Mapping[str, Any]] = {**TracingMethod.brief_settings, **_BRIEF_SETTINGS}
    consistency_output = "mask"

    @classmethod
    def preset(cls, name: str, dataset: str) -> Mapping[str, Any]:
        return get_preset(name, dataset)

    @classmethod
    def training_settings(cls) -> frozenset[str]:
        return frozenset(RoadTracerSettings.model_fields) - PREDICTION_SETTINGS - _SEARCH_SETTINGS

    @classmethod
    def architecture_settings(cls) -> frozenset[str]:
        return super().architecture_settings() | _CLASSIFIER_SETTINGS

    @property
    def classifier(self) -> nn.Module | None:
        """The step classifier, or None while the segmenter trains."""
        return self.network.classifier if isinstance(self.network, PaperNetwork) else self.agent

    def build(self, pretrained: bool) -> nn.Module:
        is_paper = self.settings.classifier == "paper"
        return PaperNetwork(self.settings) if is_paper else Segmenter(self.settings, pretrained)

    def build_agent(self, pretrained: bool) -> nn.Module | None:
        return None if self.settings.classifier == "paper" else SmallClassifier(self.settings)

    def labeller(self) -> Labeller:
        return partial(_make_labels, self.settings.road_width_px)

    def losses(self, outputs: Tensors, batch: Tensors) -> Tensors:
        return {"mask": mask_loss(outputs["mask"][:, 0], batch["mask"])}

    def maps(self, outputs: Tensors, view: View) -> Tensor:
        return 255 * outputs["mask"].sigmoid() + 0.5  # The cast to `map_type` truncates.

    def create_trainer(self, agent: nn.Module, crops: Sequence[SegmentedCrop]) -> ClassifierTrainer:
        scenes = cycle([(crop.maps[0, ..., None], crop.graph_px) for crop in crops])
        return ClassifierTrainer(agent, scenes, self.settings, self.context.seed, self.precision)

    def train(self, train: Sequence[Tile], validation: Sequence[Tile]) -> None:
        if self.settings.classifier == "paper":
            self._train_paper_classifier(train, validation)
        else:
            super().train(train, validation)

    def _train_paper_classifier(self, train: Sequence[Tile], validation: Sequence[Tile]) -> None:
        settings, context, tiles = self.settings, self.context, self.select_validation_tiles(validation)

        def generate_scenes() -> Iterator[Scene]:
            while True:  # Unlike `cycle`, this keeps no images in memory.
                yield from ((self.zoom_image(image), graph_px) for image, graph_px in self.iterate_road_crops(train))

        def validate() -> float:
            self.network.train()  # Inference reloads the weights of a network in training mode.
            return self.compute_mean_apls(tiles, self.infer_images((tile.image for tile in tiles), 1))

        torch.manual_seed(context.seed)
        if not self._is_fine_tuning:
            self._set_network(self.build(pretrained=False))
        assert self.classifier is not None
        trainer = ClassifierTrainer(self.classifier, generate_scenes(), settings, context.seed, self.precision)
        schedule = Schedule.create(settings.steps, settings.default_steps, context.budget_s, context.budget_flop)
        last_row = self.run_trainer(trainer, schedule, validate, "training")
        self._runtime = None  # It holds a copy of earlier weights.
        self._step_count, self._train_flop = int(last_row["step"]), last_row["flop"]

    def calibrate(self, validation: Sequence[Tile]) -> None:
        if self.settings.clean_up:  # Nothing else uses the threshold.
            super().calibrate(validation)

    def create_decoder(self, inference: Inference, image: Pixels, pixel_size_m: float) -> Callable[[float], RoadGraph]:
        settings, classifier, road = self.settings, self.classifier, inference.maps[0]
        if classifier is None:
            return super().create_decoder(inference, image, pixel_size_m)
        layers = self.zoom_image(image) if settings.classifier == "paper" else road[..., None]
        graph_search = GraphSearch.from_probabilities(layers, road, settings)
        traced_px = graph_search.run(lambda agents: self._classify(classifier, graph_search.render_windows(agents)))

        def decode(threshold: float) -> RoadGraph:
            graph_px = clean_up_graph(traced_px, road, threshold, Finish()) if settings.clean_up else traced_px
            return self.convert_to_metres(graph_px, image, pixel_size_m)

        return decode

    @torch.inference_mode()
    def _classify(self, classifier: nn.Module, windows: Pixels) -> Ints:
        """Return the action for each window. No layer of a classifier depends on the training mode."""
        batches = torch.from_numpy(windows).to(self.device).split(_MAX_BATCH_PIXELS // windows[0, ..., 0].size)
        with autocast(self.precision, self.device):
            return np.concatenate(
                [select_actions(classifier(batch), self.settings.walk_threshold) for batch in batches]
            )


def _make_labels(width_px: float, graph_px: RoadGraph, shape: tuple[int, int]) -> Labels:
    return {"mask": road_mask(graph_px, shape, width_px)}
