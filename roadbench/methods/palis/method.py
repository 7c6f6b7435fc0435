"""PaLiS as a roadbench method."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from roadbench._utils.typing import Maps
from roadbench.graph import RoadGraph
from roadbench.learning import Labeller, Tensors, View, turned
from roadbench.learning.settings import PREDICTION_SETTINGS
from roadbench.learning.supervised import LinkNetMethod
from roadbench.methods.palis.decoder import decode
from roadbench.methods.palis.losses import compute_losses, make_labels
from roadbench.methods.palis.network import PalisNetwork, axes_to_endpoints, decode_axes
from roadbench.methods.palis.paper_decoder import decode_algorithm_1, decode_links
from roadbench.methods.palis.patches import NEIGHBOURS, Patches
from roadbench.methods.palis.rasterizer import MAX_KERNEL_ERROR, choose_backend
from roadbench.methods.palis.settings import PRESETS, PalisSettings
from roadbench.plugin import Tile

_PREDICTION_SETTINGS = PREDICTION_SETTINGS | {"decoder", "tau_d", "tau_a"}


class Palis(LinkNetMethod[PalisSettings]):
    """Its maps are the I, X and T probabilities, the five values of `decode_axes`, and any links."""

    settings_type = PalisSettings
    consistency_output = "classes"

    @classmethod
    def preset(cls, name: str, dataset: str) -> Mapping[str, Any]:
        return {**super().preset(name, dataset), **PRESETS[name]}

    @classmethod
    def training_settings(cls) -> frozenset[str]:
        return frozenset(PalisSettings.model_fields) - _PREDICTION_SETTINGS

    @classmethod
    def architecture_settings(cls) -> frozenset[str]:
        return super().architecture_settings() | {"patch_px", "head_depth", "segment_form", "auxiliary", "connectivity"}

    @classmethod
    def diagnose(cls, device: str) -> Mapping[str, str]:
        if not device.startswith("cuda") or not find_spec("pycuda"):
            return {"rasterizer": "torch; the CUDA kernels need a GPU and PyCUDA, and were not checked"}
        choose_backend("pycuda", torch.device(device))
        return {"rasterizer": f"PyCUDA, within {MAX_KERNEL_ERROR:.0e} of torch"}

    @property
    def stride(self) -> int:
        return self.settings.patch_px

    @cached_property
    def backend(self) -> str:
        """The rasterizer that training uses."""
        return choose_backend(self.settings.rasterizer, self.device)

    def train(self, train: Sequence[Tile], validation: Sequence[Tile]) -> None:
        _ = self.backend  # Compile and check the kernels before the budget starts and before the step is traced.
        super().train(train, validation)

    def build(self, pretrained: bool) -> nn.Module:
        return PalisNetwork(self.settings, pretrained)

    def labeller(self) -> Labeller:
        return partial(make_labels, self.settings)

    def losses(self, outputs: Tensors, batch: Tensors) -> Tensors:
        return compute_losses(self.settings, outputs, batch, self.backend)

    def maps(self, outputs: Tensors, view: View) -> Tensor:
        x, y, cos, sin, half_length = decode_axes(outputs["segments"].permute(0, 2, 3, 1)).unbind(-1)
        sign_x, sign_y, is_swapped = (-1 if view[0] else 1), (-1 if view[1] else 1), view[2]
        if is_swapped:
            x, y, cos = y, x, -cos
        axes = torch.stack((x * sign_x, y * sign_y, cos, sin * sign_x * sign_y, half_length), dim=1)
        parts = [outputs["classes"].softmax(dim=1)[:, 1:], axes]
        if "links" in outputs:
            parts.append(outputs["links"].sigmoid()[:, [NEIGHBOURS.index(turned(step, view)) for step in NEIGHBOURS]])
        return torch.cat(parts, dim=1)

    def road_probability(self, maps: Maps) -> Maps:
        probability: Maps = maps[:3].sum(axis=0).clip(0, 1)
        return probability

    def to_patches(self, maps: Maps, shape: tuple[int, int]) -> Patches:
        """Convert the network's maps to the representation that the decoders take."""
        cells = np.moveaxis(maps, 0, -1)
        classes = np.concatenate((1 - cells[..., :3].sum(axis=-1, keepdims=True), cells[..., :3]), axis=-1)
        segments = axes_to_endpoints(torch.from_numpy(cells[..., 3:8])).numpy() * np.float32(self.stride)
        return Patches(classes, segments, shape, self.stride, cells[..., 8:] if len(maps) > 8 else None)

    def decode(self, maps: Maps, shape: tuple[int, int], threshold: float) -> RoadGraph:
        patches, settings = self.to_patches(maps, shape), self.settings
        if settings.connectivity == "learned":
            return decode_links(patches, threshold)
        if settings.decoder == "paper":
            return decode_algorithm_1(patches, threshold, settings.tau_d, settings.tau_a)
        return decode(patches, threshold)

    def facts(self) -> dict[str, str | int | float]:
        return super().facts() | {"rasterizer": self.backend}
