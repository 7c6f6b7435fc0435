"""The settings of two-stage training."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from roadbench.learning.settings import SupervisedSettings


class TracingSettings(SupervisedSettings):
    """The division of training between a segmenter and the policy network that traces on its maps."""

    segmenter_share: float = Field(0.5, gt=0, lt=1)
    """The fraction of --budget spent on the segmenter."""
    scene_px: int = Field(448, ge=64)
    """The maximum side length of the scenes into which training tiles are split. An episode runs in one scene."""
    scene_megapixels: PositiveFloat = 30.0
    """The limit on the total area of the scenes, which take up to 5 bytes per pixel."""
    updates: NonNegativeInt | None = None
    """The number of updates of the network that traces, unless --budget expires first; 0 leaves it untrained."""
    default_updates: PositiveInt = 20_000
    """The number of updates when neither `updates` nor --budget is given."""
