"""The base class of methods in which stage 1 trains a segmenter, and stage 2 an agent that traces on its maps."""

import logging
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from roadbench._utils.typing import Maps, Pixels
from roadbench.errors import DatasetError
from roadbench.graph import RoadGraph
from roadbench.graph.clipping import clip_graph
from roadbench.graph.finishing import Finish, finish, graph_from_probabilities, pixel_evidence
from roadbench.graph.geometry import subdivide_edges
from roadbench.graph.simplify import smooth_graph
from roadbench.learning.checkpoint import Checkpoint, export_weights, load_weights, move_to_device
from roadbench.learning.data import warp_image
from roadbench.learning.flop import count_flop
from roadbench.learning.history import save_training_history
from roadbench.learning.schedule import Schedule
from roadbench.learning.supervised import SupervisedMethod
from roadbench.learning.tracing.settings import TracingSettings
from roadbench.learning.tracing.trainer import AgentTrainer
from roadbench.learning.windows import get_zoomed_shape
from roadbench.plugin import Context, Tile

logger = logging.getLogger("roadbench")

_AGENT_KEY_PREFIX = "agent."
_CLEANUP_NODE_SPACING_PX = 4.0
_MIN_SCENE_ROAD_LENGTH_PX = 1
# Fractions of stage 2's budget.
_MAX_SEGMENTATION_FRACTION = 0.1
_MIN_UPDATE_FRACTION = 0.25


class SegmentedCrop(NamedTuple):
    """Part of a train tile at the network's scale, with the segmenter's maps and the ground truth."""

    image: Pixels
    maps: Maps
    graph_px: RoadGraph


class TracingMethod[S: TracingSettings](SupervisedMethod[S]):
    """A segmenter and an agent. The maps have a cell per pixel; the first is road probability, scaled to 0..255."""

    trains_in_parallel: ClassVar[bool] = False
    map_type: ClassVar[type[np.number[Any]]] = np.uint8

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__(settings, context)
        self.agent: nn.Module | None = None
        self._update_count: int | None = None

    @abstractmethod
    def build_agent(self, pretrained: bool) -> nn.Module | None:
        """Create the network that stage 2 trains, or return None if the settings have no such stage."""

    @abstractmethod
    def create_trainer(self, agent: nn.Module, crops: Sequence[SegmentedCrop]) -> AgentTrainer:
        """Create the trainer of stage 2."""

    @property
    def stride(self) -> int:
        return 1

    def road_probability(self, maps: Maps) -> Maps:
        probability: Maps = np.divide(maps[0], 255, dtype=np.float16)
        return probability

    def decode(self, maps: Maps, shape: tuple[int, int], threshold: float) -> RoadGraph:
        return graph_from_probabilities(maps[0], threshold)

    def train(self, train: Sequence[Tile], validation: Sequence[Tile]) -> None:
        # Building an agent now makes invalid settings or weights raise before stage 1.
        agent = self.agent if self._is_fine_tuning else self.build_agent(self.settings.pretrained)
        self.agent = None  # Stage 1 validates the segmenter's skeleton.
        logger.info("Stage 1 of 2: the segmenter.")
        self.train_network(train, validation, _scale_budget(self.context, self.settings.segmenter_share))
        self.agent = agent
        logger.info("Stage 2 of 2: the agent.")
        self.train_agent(train, validation, _scale_budget(self.context, 1 - self.settings.segmenter_share))

    def train_agent(self, train: Sequence[Tile], validation: Sequence[Tile], context: Context) -> None:
        """Train the agent on the output of the frozen segmenter. It is a new one, except in fine-tuning.

        Parameters
        ----------
        train
            The tiles that are traced.
        validation
            The tiles of the validation curve.
        context
            Supplies the budget for segmentation and updates.
        """
        settings, start_time = self.settings, time.perf_counter()
        budget_s, budget_flop = context.budget_s, context.budget_flop
        torch.manual_seed(self.context.seed)
        agent = self.agent if self._is_fine_tuning else self.build_agent(settings.pretrained)
        assert agent is not None
        self.agent = move_to_device(agent, self.device)
        if settings.updates == 0:
            return
        # With a fixed number of updates, the scenes must not depend on wall time.
        timeout_s = budget_s * _MAX_SEGMENTATION_FRACTION if budget_s and not settings.updates else np.inf
        sample = torch.empty(1, 3, settings.crop_px, settings.crop_px, device="meta")
        flop_per_pixel = count_flop(self.network, sample, training=False) / settings.crop_px**2
        max_pixel_count = (budget_flop or np.inf) * _MAX_SEGMENTATION_FRACTION / flop_per_pixel
        crops = self.segment_crops(train, timeout_s, max_pixel_count)
        trainer, pixel_count = self.create_trainer(agent, crops), sum(crop.maps[0].size for crop in crops)
        del crops  # The trainer keeps what it needs.
        tiles = self.select_validation_tiles(validation) if settings.validations else []
        inferences = [self.infer(tile.image, 1) for tile in tiles]
        remaining_s = budget_s and max(budget_s - (time.perf_counter() - start_time), budget_s * _MIN_UPDATE_FRACTION)
        schedule = Schedule.create(settings.updates, settings.default_updates, remaining_s, budget_flop)
        schedule.spent_flop = flop_per_pixel * pixel_count
        last_row = self.run_trainer(trainer, schedule, lambda: self.compute_mean_apls(tiles, inferences), "agent")
        self._update_count = int(last_row["step"])
        self._train_flop += last_row.get("flop", np.nan)

    def run_trainer(
        self, trainer: AgentTrainer, schedule: Schedule, validate: Callable[[], float], name: str
    ) -> dict[str, float]:
        """Run `trainer`, with `name` as the stem of its checkpoint and history files. Return the history's last row."""
        checkpoint = Checkpoint(self.context.checkpoints, name, self.settings.checkpoint_s)
        history = trainer.fit(schedule, validate, checkpoint, self.context.tracker)
        if self.context.folder is not None:
            save_training_history(history, self.context.folder / name, trainer.plotted_columns)
        return history[-1]

    def segment_crops(
        self, tiles: Sequence[Tile], timeout_s: float, max_pixel_count: float = np.inf
    ) -> list[SegmentedCrop]:
        """Segment the crops of `iterate_road_crops`, up to `scene_megapixels` in total.

        After `timeout_s` or `max_pixel_count` pixels, no further crop is segmented. At least one always is.
        """
        crops, pixel_count, deadline = [], 0, time.perf_counter() + timeout_s
        max_pixel_count = min(self.settings.scene_megapixels * 1e6, max_pixel_count)
        for image, graph_px in self.iterate_road_crops(tiles):
            crops.append(SegmentedCrop(self.zoom_image(image), self.infer(image, 1).maps, graph_px))
            pixel_count += crops[-1].maps[0].size
            if pixel_count >= max_pixel_count or time.perf_counter() >= deadline:
                break
        return crops

    def iterate_road_crops(self, tiles: Sequence[Tile]) -> Iterator[tuple[Pixels, RoadGraph]]:
        """Split `tiles` into crops of at most `scene_px` after zooming, and yield those with road in a seeded order.

        The image is not yet zoomed; the graph is in zoomed pixels. `DatasetError` is raised if no crop has a road.
        """

        def split_axis(length_px: int) -> Iterator[tuple[int, int]]:
            crop_count = int(np.ceil(length_px * self.settings.zoom / self.settings.scene_px))
            return pairwise(length_px * i // crop_count for i in range(crop_count + 1))

        crops = [(tile, *bounds) for tile in tiles for bounds in product(*map(split_axis, tile.image.shape[:2]))]
        has_road = False
        for i in np.random.default_rng(self.context.seed).permutation(len(crops)):
            tile, (top, bottom), (left, right) = crops[i]
            graph_px = tile.graph.transformed(1 / tile.pixel_size_m, (-left, -top))
            graph_px = clip_graph(graph_px, (0, 0, right - left, bottom - top))
            if graph_px.length_m > _MIN_SCENE_ROAD_LENGTH_PX:
                has_road = True
                yield np.array(tile.image[top:bottom, left:right]), graph_px.transformed(self.settings.zoom)
        if not has_road:
            raise DatasetError("The training tiles contain no roads. The tracer needs at least one labelled road.")

    def zoom_image(self, image: Pixels) -> Pixels:
        """Resample `image` to the network's scale."""
        zoom = self.settings.zoom
        return image if zoom == 1 else warp_image(image, np.eye(2) / zoom, np.zeros(2), get_zoomed_shape(image, zoom))

    def state(self) -> dict[str, NDArray[Any]]:
        return super().state() | ({} if self.agent is None else export_weights(self.agent, _AGENT_KEY_PREFIX))

    def load_state(self, state: Mapping[str, NDArray[Any]]) -> None:
        prefix = _AGENT_KEY_PREFIX
        super().load_state({key: array for key, array in state.items() if not key.startswith(prefix)})
        if (agent := self.build_agent(pretrained=False)) is not None:
            weights = {key.removeprefix(prefix): array for key, array in state.items() if key.startswith(prefix)}
            self.agent = move_to_device(load_weights(agent, weights), self.device)

    def facts(self) -> dict[str, str | int | float]:
        facts = super().facts() | ({} if self._update_count is None else {"updates": self._update_count})
        agent_parameter_count = 0 if self.agent is None else sum(tensor.numel() for tensor in self.agent.parameters())
        return facts | {"parameters": int(facts["parameters"]) + agent_parameter_count}


def clean_up_graph(graph_px: RoadGraph, road: Maps, threshold: float, limits: Finish) -> RoadGraph:
    """Smooth a traced graph, and apply `finish` with the per-pixel probabilities `road` as evidence."""
    graph_px = subdivide_edges(smooth_graph(graph_px), _CLEANUP_NODE_SPACING_PX)
    return finish(graph_px, pixel_evidence(road, threshold), (road.shape[0], road.shape[1]), limits)


def _scale_budget(context: Context, fraction: float) -> Context:
    budget_s, budget_flop = (budget and budget * fraction for budget in (context.budget_s, context.budget_flop))
    return replace(context, budget_s=budget_s, budget_flop=budget_flop)
