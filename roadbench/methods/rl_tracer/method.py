"""The tracer as a roadbench method: stage 1 trains the segmenter, and stage 2 the agent."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from roadbench._utils.typing import Floats32, Pixels
from roadbench.errors import MethodError
from roadbench.graph import RoadGraph
from roadbench.graph.finishing import Finish
from roadbench.learning.data import Labeller
from roadbench.learning.loader import Tensors
from roadbench.learning.precision import DTYPES, autocast
from roadbench.learning.settings import PREDICTION_SETTINGS
from roadbench.learning.supervised import SupervisedMethod
from roadbench.learning.tracing.method import SegmentedCrop, TracingMethod, clean_up_graph
from roadbench.learning.views import View
from roadbench.learning.windows import Inference
from roadbench.methods.rl_tracer.animation import save_episode_animation
from roadbench.methods.rl_tracer.augmentation import SQUARE_SYMMETRIES, compute_transformed_q_values
from roadbench.methods.rl_tracer.dqn import DqnTrainer
from roadbench.methods.rl_tracer.graph_builder import build_trail_graph
from roadbench.methods.rl_tracer.inference import trace_scene
from roadbench.methods.rl_tracer.observation import Observations, Scenes, make_scenes
from roadbench.methods.rl_tracer.q_network import REWARD_SCALE, QNetwork, convert_to_tensors
from roadbench.methods.rl_tracer.segmenter import DDRNet, compute_losses, make_labels
from roadbench.methods.rl_tracer.settings import PRESETS, TracerSettings
from roadbench.plugin import Context, Tile

_PREDICTION_SETTINGS = PREDICTION_SETTINGS | {"decoder", "stop_off_road", "clean_up", "q_views"}
_OBSERVATION_SETTINGS = frozenset({"directions", "step_px", "view_px", "view_stride", "history"})
_Q_NETWORK_SETTINGS = frozenset({"q_encoder", "transformer_layers", "mlp_layers", "dueling"})
_FINISH = Finish(reach=16.0)  # Longer gaps are left to the agent.


class RlTracer(TracingMethod[TracerSettings]):
    """A segmenter and a Q-network. The maps are the road and junction probabilities, scaled to 0..255."""

    settings_type = TracerSettings
    brief_settings = {**SupervisedMethod.brief_settings, "updates": 400, "greedy_fill": 20_000}  # noqa: RUF012

    @classmethod
    def preset(cls, name: str, dataset: str) -> Mapping[str, Any]:
        return PRESETS[name]

    @classmethod
    def training_settings(cls) -> frozenset[str]:
        return frozenset(TracerSettings.model_fields) - _PREDICTION_SETTINGS

    @classmethod
    def architecture_settings(cls) -> frozenset[str]:
        return super().architecture_settings() | _OBSERVATION_SETTINGS | _Q_NETWORK_SETTINGS

    def build(self, pretrained: bool) -> nn.Module:
        return DDRNet(self.settings, pretrained)

    def labeller(self) -> Labeller:
        return partial(make_labels, self.settings.road_width_px)

    def losses(self, outputs: Tensors, batch: Tensors) -> Tensors:
        return compute_losses(outputs["masks"], batch["masks"], self.settings.cldice)

    def maps(self, outputs: Tensors, view: View) -> Tensor:
        return 255 * outputs["masks"].sigmoid() + 0.5  # The cast to `map_type` truncates.

    def build_agent(self, pretrained: bool) -> nn.Module:
        return QNetwork(self.settings, pretrained)

    def create_trainer(self, agent: nn.Module, crops: Sequence[SegmentedCrop]) -> DqnTrainer:
        return DqnTrainer(agent, *_stack_crops(crops), self.settings, self.context.seed, self.precision)

    def train_agent(self, train: Sequence[Tile], validation: Sequence[Tile], context: Context) -> None:
        super().train_agent(train, validation, context)
        if self.context.folder is not None and self.settings.updates != 0:
            scenes, graphs_px = self.build_scenes([tile for tile in validation if tile.graph.length_m] or train, 0)
            path = self.context.folder / "episode.gif"
            save_episode_animation(path, scenes, graphs_px, self.compute_q_values, self.settings)

    def build_scenes(self, tiles: Sequence[Tile], timeout_s: float) -> tuple[Scenes, list[RoadGraph]]:
        """Return the result of `segment_crops` as scenes, and the ground truth of each in pixels."""
        return _stack_crops(self.segment_crops(tiles, timeout_s))

    @torch.inference_mode()
    def compute_q_values(self, observations: Observations) -> Floats32:
        """Return the (batch, action_count) Q-values of `observations` in reward units, averaged over `q_views`."""
        assert self.agent is not None
        matrices, direction_count = SQUARE_SYMMETRIES[: self.settings.q_views], self.settings.directions
        windows, histories = convert_to_tensors(observations, self.device)
        windows = windows.to(DTYPES[self.precision])  # One cast here is cheaper than autocast on every view.
        with autocast(self.precision, self.device):
            view_q = compute_transformed_q_values(self.agent.eval(), windows, histories, matrices, direction_count)
        q_values: Floats32 = (view_q.mean(dim=0) * REWARD_SCALE).cpu().numpy()
        if not np.isfinite(q_values).all():
            raise MethodError(
                f"The Q-network's output is not finite with precision={self.precision}. "
                "Use --set precision=fp32, or retrain."
            )
        return q_values

    def create_decoder(self, inference: Inference, image: Pixels, pixel_size_m: float) -> Callable[[float], RoadGraph]:
        settings, maps, shape = self.settings, inference.maps, inference.maps.shape[1:]
        if self.agent is None or settings.decoder == "skeleton":
            return super().create_decoder(inference, image, pixel_size_m)
        scenes = make_scenes([self.zoom_image(image)], [maps])
        steps = trace_scene(scenes, lambda observations: self.compute_q_values(observations).argmax(axis=1), settings)
        trails_px = build_trail_graph(steps, shape, settings.step_px)

        def decode(threshold: float) -> RoadGraph:
            graph_px = clean_up_graph(trails_px, maps[0], threshold, _FINISH) if settings.clean_up else trails_px
            return self.convert_to_metres(graph_px, image, pixel_size_m)

        return decode


def _stack_crops(crops: Sequence[SegmentedCrop]) -> tuple[Scenes, list[RoadGraph]]:
    images, maps, graphs_px = zip(*crops, strict=True)
    return make_scenes(images, maps), list(graphs_px)
