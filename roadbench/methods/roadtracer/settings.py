"""The settings and presets of RoadTracer."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from roadbench.learning.settings import GPU_PRESET, LinkNetSettings
from roadbench.learning.tracing.settings import TracingSettings

_PAPER_PIXEL_SIZE_M = 0.6
_ONE_METRE_DATASETS = ("cityscale", "demo", "globalscale", "massachusetts", "spacenet", "spacenet-sat2graph")


class RoadTracerSettings(LinkNetSettings, TracingSettings):
    """The defaults are the ``cpu`` preset.

    With ``classifier=small``, the inherited fields configure the segmenter. With ``classifier=paper`` there is none,
    and `steps`, `default_steps`, `batch_size`, `learning_rate` and `weight_decay` apply to the classifier.
    """

    classifier: Literal["small", "paper"] = "small"
    """`small` reads a segmenter's road map; `paper` is the publication's network, which reads the image."""
    classifier_width: int = Field(24, ge=4, le=512)
    """The channel count of the classifier's first layer."""
    view_px: int = Field(64, ge=32, le=256, multiple_of=32)
    """The side length of the classifier's window."""
    view_stride: Literal[1, 2] = 2
    """The sampling stride of that window, in pixels."""
    line_width_px: float = Field(3.0, ge=1, le=16)
    """The width at which the graph so far is drawn in that window."""

    step_px: float = Field(8.0, ge=4, le=64)
    """The length of a step (D)."""
    walk_threshold: float = Field(0.4, gt=0, lt=1)
    """The probability of `walk` above which a vertex is extended."""
    start_threshold: float = Field(0.5, ge=0.06, lt=1)
    """The minimum road probability of a start point."""
    start_clearance_steps: float = Field(2.0, ge=1, le=16)
    """The minimum distance in steps from a start point to the graph so far."""
    join_steps: float = Field(1.5, ge=1, le=8)
    """The distance in steps from a proposed point within which a vertex ahead of it closes a loop."""
    retry_after_join: bool = True
    """Keep a vertex on the stack after it closes a loop, so that its other roads are still traced."""
    clean_up: bool = True
    """Bridge gaps, and remove spurs and fragments with a low road probability, as `dlinknet` does."""

    junction_steps: float = Field(0.5, ge=0.5, le=2)
    """The distance in steps ahead of a vertex within which the branches of a junction are its targets."""
    searches: int = Field(256, ge=1, le=4096)
    """The number of concurrent searches in training."""
    agents: int = Field(8, ge=1, le=128)
    """The maximum number of agents in each of those searches."""
    flip_scenes: bool = True
    """Mirror and transpose the scene of each of those searches at random."""
    segmenter_share: float = Field(0.85, gt=0, lt=1)
    """The fraction of --budget spent on the segmenter."""
    scene_megapixels: PositiveFloat = 100.0
    """The limit on the total area of the segmented scenes."""
    default_updates: PositiveInt = 6000
    """The number of updates when neither `updates` nor --budget is given."""
    classifier_batch_size: int = Field(64, ge=1, le=65536)
    """The number of vertices in an update of the small classifier."""
    classifier_learning_rate: PositiveFloat = 2e-3
    """The small classifier's peak learning rate."""

    @model_validator(mode="after")
    def _check_paper_view_stride(self) -> Self:
        if self.classifier == "paper" and self.view_stride != 1:
            raise ValueError(f"classifier=paper needs view_stride=1; got view_stride={self.view_stride}")
        return self


def get_preset(name: str, dataset: str) -> dict[str, Any]:
    """Return the values of preset `name` that differ from the defaults."""
    no_teacher = {"occlusion": 0.0, "teacher_weight": 0.0}
    gpu_classifier = {
        "classifier_width": 64,
        "view_px": 96,
        "classifier_batch_size": 256,
        "classifier_learning_rate": 1e-3,
        "default_updates": 20_000,
        "scene_px": 768,
        "scene_megapixels": 600.0,
        "agents": 16,
    }
    paper = {
        "classifier": "paper",
        "classifier_width": 128,
        "pretrained": False,
        "zoom": 1 / _PAPER_PIXEL_SIZE_M if dataset in _ONE_METRE_DATASETS else 1.0,
        "view_px": 256,
        "view_stride": 1,
        "line_width_px": 1.0,
        "step_px": 20.0,
        "start_threshold": 0.3,
        "start_clearance_steps": 5.0,
        "join_steps": 3.0,
        "retry_after_join": False,
        "clean_up": False,
        "junction_steps": 1.0,
        "searches": 100,
        "agents": 1,
        "flip_scenes": False,
        "scene_px": 2048,
        "batch_size": 4,
        "learning_rate": 1e-5,
        "weight_decay": 0.0,
        "default_steps": 399 * 2048,
        "views": 1,
    }
    return {"cpu": {}, "gpu": GPU_PRESET | no_teacher | gpu_classifier, "paper": no_teacher | paper}[name]
