"""The base classes of published baselines that have two variants: the publication's, and one on a timm encoder."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import model_validator
from torch import Tensor

from roadbench._utils.typing import Maps
from roadbench.graph import RoadGraph
from roadbench.graph.finishing import graph_from_probabilities
from roadbench.graph.simplify import simplify_graph
from roadbench.graph.skeleton import trace_centrelines
from roadbench.learning.loader import Tensors
from roadbench.learning.settings import LinkNetSettings
from roadbench.learning.supervised import LinkNetMethod
from roadbench.learning.views import View

_PAPER_ENCODER_STRIDE = 32
_SKELETON_TOLERANCE_PX = 0.75
_PAPER_PRESET = {
    "variant": "paper",
    "pretrained": False,
    "encoder_stride": _PAPER_ENCODER_STRIDE,
    "occlusion": 0.0,
    "teacher_weight": 0.0,
    "scale_jitter": 0.0,
    "validations": 15,
    "views": 1,
}


class BaselineSettings(LinkNetSettings):
    """The defaults are the ``cpu`` preset."""

    variant: Literal["roadbench", "paper"] = "roadbench"
    """`paper` is the publication's network, labels and losses. It has no timm encoder, and needs encoder_stride=32."""

    @model_validator(mode="after")
    def _validate_encoder_stride(self) -> Self:
        if self.variant == "paper" and self.encoder_stride != _PAPER_ENCODER_STRIDE:
            raise ValueError(f"variant=paper needs encoder_stride={_PAPER_ENCODER_STRIDE}; got {self.encoder_stride}")
        return self


class BaselineMethod[S: BaselineSettings](LinkNetMethod[S]):
    """A method whose first map is the probability of road.

    Attributes
    ----------
    presets
        The method's changes to the shared presets, by name.
    """

    presets: ClassVar[Mapping[str, Mapping[str, Any]]]
    brief_settings: ClassVar[Mapping[str, Any]] = {**LinkNetMethod.brief_settings, "crop_px": 96, "batch_size": 4}
    map_type = np.float16  # The maps are most of the memory on a large image.

    @classmethod
    def preset(cls, name: str, dataset: str) -> Mapping[str, Any]:
        return {**(_PAPER_PRESET if name == "paper" else super().preset(name, dataset)), **cls.presets.get(name, {})}

    @classmethod
    def training_settings(cls) -> frozenset[str]:
        return super().training_settings() | {"variant"}

    @classmethod
    def architecture_settings(cls) -> frozenset[str]:
        return super().architecture_settings() | {"variant"}

    def road_probability(self, maps: Maps) -> Maps:
        probability: Maps = maps[0]
        return probability


class MaskSettings(BaselineSettings):
    """The defaults are the ``cpu`` preset."""

    decoder: Literal["roadbench", "skeleton"] = "roadbench"
    """`skeleton` thins the mask at the threshold. `roadbench` also bridges gaps and prunes by confidence."""


class MaskMethod[S: MaskSettings](BaselineMethod[S]):
    """A baseline whose graph comes from the output ``mask``, a road logit for each pixel."""

    consistency_output = "mask"

    @property
    def stride(self) -> int:
        return 1

    def maps(self, outputs: Tensors, view: View) -> Tensor:
        return outputs["mask"].sigmoid()

    def decode(self, maps: Maps, shape: tuple[int, int], threshold: float) -> RoadGraph:
        if self.settings.decoder == "roadbench":
            return graph_from_probabilities(maps[0], threshold)
        skeleton = simplify_graph(trace_centrelines(maps[0] >= threshold), _SKELETON_TOLERANCE_PX)
        return RoadGraph(skeleton.nodes, skeleton.edges)


def to_binary_logit(class_logits: Tensor) -> Tensor:
    """Convert (batch, 2 n, ...) logits, in pairs of (yes, no), to the n logits whose sigmoid is the pairs' softmax."""
    return class_logits[:, 0::2] - class_logits[:, 1::2]
