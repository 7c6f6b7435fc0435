"""Sat2Graph and Seg-DLA as roadbench methods."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from roadbench._utils.typing import Maps
from roadbench.graph import RoadGraph
from roadbench.learning import Labeller, Labels, Tensors, View, mask_loss, road_mask
from roadbench.learning.baselines import BaselineMethod, BaselineSettings, MaskMethod, MaskSettings
from roadbench.methods.sat2graph.decoder import decode_dense
from roadbench.methods.sat2graph.encoding import DENSE_STRIDE, compute_maps, make_dense_labels, make_paper_labels
from roadbench.methods.sat2graph.losses import compute_dense_losses, compute_paper_losses
from roadbench.methods.sat2graph.network import DenseNetwork, PaperNetwork, SegmentationNetwork
from roadbench.methods.sat2graph.paper_decoder import decode_paper

_GPU_PRESET: dict[str, Any] = {"decoder_width": 128}
_PAPER_PRESET: dict[str, Any] = {
    "crop_px": 352,
    "batch_size": 2,
    "road_crops": 0.8,
    "free_rotation": 2 / 3,
    "colour_jitter": 0.1,
    "default_steps": 300000,
    "learning_rate": 1e-3,
    "weight_decay": 0.0,
}
_PAPER_SPACENET_PRESET = {"min_component_px": 100.0, "min_spur_px": 25.0}
_SAT2GRAPH_PRESETS = {"gpu": _GPU_PRESET, "paper": _PAPER_PRESET | {"threshold": 0.05}}
_SEG_DLA_PRESETS = {"gpu": _GPU_PRESET, "paper": {**_PAPER_PRESET, "decoder": "skeleton"}}


class Sat2GraphSettings(BaselineSettings):
    """The defaults are the ``cpu`` preset."""

    min_component_px: NonNegativeFloat = 200.0
    """With variant=paper, connected components of at most this length are removed."""
    min_spur_px: NonNegativeFloat = 50.0
    """With variant=paper, shorter dead-end branches are removed."""


class Sat2Graph(BaselineMethod[Sat2GraphSettings]):
    """Its maps are those of `compute_maps`."""

    settings_type = Sat2GraphSettings
    presets = _SAT2GRAPH_PRESETS
    consistency_output = "road"

    @classmethod
    def preset(cls, name: str, dataset: str) -> Mapping[str, Any]:
        is_spacenet_paper = name == "paper" and dataset.startswith("spacenet")
        return {**super().preset(name, dataset), **(_PAPER_SPACENET_PRESET if is_spacenet_paper else {})}

    @property
    def _is_paper(self) -> bool:
        return self.settings.variant == "paper"

    @property
    def stride(self) -> int:
        return 1 if self._is_paper else DENSE_STRIDE

    def build(self, pretrained: bool) -> nn.Module:
        return PaperNetwork() if self._is_paper else DenseNetwork(self.settings, pretrained)

    def labeller(self) -> Labeller:
        return partial(make_paper_labels if self._is_paper else make_dense_labels, self.settings.road_width_px)

    def losses(self, outputs: Tensors, batch: Tensors) -> Tensors:
        return (compute_paper_losses if self._is_paper else compute_dense_losses)(outputs, batch)

    def maps(self, outputs: Tensors, view: View) -> Tensor:
        return compute_maps(outputs, view)

    def decode(self, maps: Maps, shape: tuple[int, int], threshold: float) -> RoadGraph:
        if self._is_paper:
            return decode_paper(maps, threshold, self.settings.min_component_px, self.settings.min_spur_px)
        return decode_dense(maps, shape, threshold)


def _make_mask_labels(width_px: float, graph_px: RoadGraph, shape: tuple[int, int]) -> Labels:
    return {"mask": road_mask(graph_px, shape, width_px)}


class SegDla(MaskMethod[MaskSettings]):
    """Its one map is each pixel's probability of road."""

    settings_type = MaskSettings
    presets = _SEG_DLA_PRESETS

    def build(self, pretrained: bool) -> nn.Module:
        return SegmentationNetwork(self.settings, pretrained)

    def labeller(self) -> Labeller:
        return partial(_make_mask_labels, self.settings.road_width_px)

    def losses(self, outputs: Tensors, batch: Tensors) -> Tensors:
        return {"mask": mask_loss(outputs["mask"][:, 0], batch["mask"], with_dice=self.settings.variant != "paper")}
