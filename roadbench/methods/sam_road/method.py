"""SAM-Road as a roadbench method."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from roadbench._utils.typing import Maps, Pixels
from roadbench.graph import RoadGraph
from roadbench.graph.finishing import graph_from_probabilities
from roadbench.graph.topology import build_adjacency
from roadbench.learning import Inference, Labeller, Labels, Tensors, View, mask_loss, road_mask
from roadbench.learning.edges import PairSampling, compute_edge_loss, sample_pairs
from roadbench.learning.settings import PREDICTION_SETTINGS
from roadbench.learning.supervised import LinkNetMethod
from roadbench.methods.sam_road.decoder import create_default_decoder, decode_paper
from roadbench.methods.sam_road.network import SamRoadNetwork, build_network
from roadbench.methods.sam_road.published import load_checkpoint
from roadbench.methods.sam_road.settings import CITYSCALE_PRESET, GPU_PRESET, SPACENET_PRESET, SamRoadSettings
from roadbench.methods.sam_road.windows import average_windows, list_window_origins, score_in_windows

_PREDICTION_SETTINGS = PREDICTION_SETTINGS | {"decoder", "keypoint_threshold", "edge_threshold", "windows_per_side"}
_ARCHITECTURE_SETTINGS = {"crop_px", "scorer_width", "scorer_depth", "polar_offsets"}  # SAM is built for `crop_px`.
_KEYPOINT_DICE_WEIGHT = 0.5  # Dice on a few small discs is noisy, and the decoder depends far more on the roads.


def make_labels(settings: SamRoadSettings, graph_px: RoadGraph, shape: tuple[int, int]) -> Labels:
    """Create the two masks and the labelled pairs of a crop of (height, width) `shape`."""
    degree = build_adjacency(len(graph_px.nodes), graph_px.edges).degree
    keypoints = np.flatnonzero((degree > 0) & (degree != 2))
    discs = RoadGraph(graph_px.nodes, np.column_stack((keypoints, keypoints)))
    sampling = PairSampling(
        settings.source_count,
        settings.target_count,
        settings.vertex_spacing_px,
        settings.pair_radius_px,
        settings.keypoint_dropout,
    )
    return {
        "keypoints": road_mask(discs, shape, 2 * settings.keypoint_radius_px),
        "road": road_mask(graph_px, shape, settings.road_width_px),
        **sample_pairs(graph_px, shape, sampling),
    }


class SamRoad(LinkNetMethod[SamRoadSettings]):
    """Its maps are each pixel's probabilities of a keypoint and of road. Its decoders query the edge scorer."""

    settings_type = SamRoadSettings
    brief_settings: ClassVar[Mapping[str, Any]] = {**LinkNetMethod.brief_settings, "crop_px": 96, "batch_size": 4}
    consistency_output = "road"
    query_labels = ("pair_points", "pair_mask")
    map_type = np.float16
    network: SamRoadNetwork

    @classmethod
    def preset(cls, name: str, dataset: str) -> Mapping[str, Any]:
        if name == "paper":
            return dict(SPACENET_PRESET if dataset.startswith("spacenet") else CITYSCALE_PRESET)
        return {**super().preset(name, dataset), **(GPU_PRESET if name == "gpu" else {})}

    @classmethod
    def training_settings(cls) -> frozenset[str]:
        return frozenset(SamRoadSettings.model_fields) - _PREDICTION_SETTINGS

    @classmethod
    def architecture_settings(cls) -> frozenset[str]:
        return super().architecture_settings() | _ARCHITECTURE_SETTINGS

    @classmethod
    def load_published(cls, source: str) -> tuple[Mapping[str, Any], Mapping[str, NDArray[Any]]]:
        return load_checkpoint(source)

    @property
    def stride(self) -> int:
        return 1

    def build(self, pretrained: bool) -> nn.Module:
        return build_network(self.settings, pretrained)

    def labeller(self) -> Labeller:
        return partial(make_labels, self.settings)

    def losses(self, outputs: Tensors, batch: Tensors) -> Tensors:
        with_dice = self.settings.mask_dice
        # The paper takes one mean over both masks.
        weights = {"keypoints": _KEYPOINT_DICE_WEIGHT, "road": 1.0} if with_dice else {"keypoints": 0.5, "road": 0.5}
        terms = {name: weights[name] * mask_loss(outputs[name][:, 0], batch[name], with_dice) for name in weights}
        return terms | {"edges": compute_edge_loss(outputs["edges"], batch)}

    def maps(self, outputs: Tensors, view: View) -> Tensor:
        return torch.cat((outputs["keypoints"], outputs["road"]), dim=1).sigmoid()

    def features(self, outputs: Tensors) -> Tensor:
        return outputs["features"]

    def road_probability(self, maps: Maps) -> Maps:
        road: Maps = maps[1]
        return road

    def infer_images(self, images: Iterable[Pixels], view_count: int) -> Iterator[Inference]:
        if not self.settings.has_sam_encoder:
            return super().infer_images(images, view_count)
        run_windows = self.window_runner or self.infer_windows
        return (
            average_windows(image, lambda windows: run_windows(windows, view_count), self.settings) for image in images
        )

    def decode(self, maps: Maps, shape: tuple[int, int], threshold: float) -> RoadGraph:
        """Thin the road mask. This is ``decoder=skeleton``; the others need features, which `create_decoder` has."""
        return graph_from_probabilities(self.road_probability(maps), threshold)

    def create_decoder(self, inference: Inference, image: Pixels, pixel_size_m: float) -> Callable[[float], RoadGraph]:
        settings, (masks, features) = self.settings, inference
        if settings.decoder == "skeleton":
            return super().create_decoder(inference, image, pixel_size_m)
        assert features is not None
        windows = [((0, 0), features)]
        if settings.has_sam_encoder:
            windows = list(zip(list_window_origins(masks.shape[1:], settings), features, strict=True))
        score_pairs = partial(score_in_windows, self.network.scorer, windows, settings)
        decode: Callable[[float], RoadGraph] = (
            partial(decode_paper, masks, score_pairs, settings)
            if settings.decoder == "paper"
            else create_default_decoder(masks, score_pairs, settings)
        )
        return lambda threshold: self.convert_to_metres(decode(threshold), image, pixel_size_m)
