"""The settings and presets of SAM-Road."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from roadbench.learning.settings import Fraction, LinkNetSettings

Probability = Annotated[float, Field(gt=0, lt=1)]


class SamRoadSettings(LinkNetSettings):
    """The defaults are the ``cpu`` preset."""

    encoder: str = Field("tf_efficientnetv2_b0.in1k", pattern=r"^[\w.]+$")
    """A timm model with feature maps, under D-LinkNet's decoder; or a samvit model, under the paper's."""
    mask_dice: bool = True
    """Add Dice terms to the cross-entropies of the masks."""
    keypoint_radius_px: float = Field(4.0, gt=0, le=8)
    """The radius of junctions and dead ends in the target mask."""

    scorer_width: int = Field(64, ge=4, multiple_of=4)
    """The channels of the edge scorer's transformer."""
    scorer_depth: PositiveInt = 2
    """Its layers."""
    scorer_dropout: float = Field(0.0, ge=0, lt=1)
    """Its dropout probability."""
    polar_offsets: bool = True
    """Give the scorer each pair's direction and log-distance, in place of the offset in pixels."""
    source_count: PositiveInt = 32
    """The vertices of a sample whose pairs are scored in training."""
    target_count: int = Field(8, ge=1, le=64)
    """How many of its nearest vertices each vertex is paired with."""
    vertex_spacing_px: float = Field(10.0, ge=4, le=64)
    """The suppression radius between vertices."""
    pair_radius_px: float = Field(40.0, ge=8, le=256)
    """The maximum distance between the vertices of a pair."""
    keypoint_dropout: Fraction = 0.3
    """The probability that training does not force a vertex onto a junction or dead end."""

    decoder: Literal["roadbench", "paper", "skeleton"] = "roadbench"
    """`paper` prunes nothing; `skeleton` thins the road mask as dlinknet does, without the edge scorer."""
    keypoint_threshold: Probability = 0.3
    """The probability above which a pixel may be a junction or dead end. `threshold` is that of roads."""
    edge_threshold: Probability = 0.5
    """The score above which a pair is an edge."""
    windows_per_side: int = Field(16, ge=1, le=64)
    """With a samvit encoder, the prediction windows along each side; more if they would overlap by less than half."""

    @property
    def has_sam_encoder(self) -> bool:
        """Whether the encoder is SAM's vision transformer, which takes windows of `crop_px` only."""
        return self.encoder.startswith("samvit_")

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.pair_radius_px < 2 * self.vertex_spacing_px:
            raise ValueError(
                f"pair_radius_px={self.pair_radius_px:g} must be at least twice "
                f"vertex_spacing_px={self.vertex_spacing_px:g}, which is the largest distance between adjacent vertices"
            )
        if self.has_sam_encoder and (self.encoder_stride != 16 or self.encoder_blocks):
            raise ValueError(f"encoder={self.encoder} needs encoder_stride=16 and encoder_blocks=[]")
        return self


GPU_PRESET: dict[str, Any] = {"scorer_width": 128, "scorer_depth": 3, "source_count": 128}

_PAPER_PRESET: dict[str, Any] = {
    "encoder": "samvit_base_patch16.sa1b",
    "encoder_stride": 16,
    "zoom": 1.0,
    "road_crops": 0.0,
    "free_rotation": 0.0,
    "colour_jitter": 0.0,
    "occlusion": 0.0,
    "teacher_weight": 0.0,
    "road_width_px": 3.0,
    "keypoint_radius_px": 3.0,
    "mask_dice": False,
    "learning_rate": 1e-3,
    "encoder_rate": 0.1,
    "weight_decay": 0.0,
    "validations": 10,
    "scorer_width": 128,
    "scorer_depth": 3,
    "scorer_dropout": 0.1,
    "polar_offsets": False,
    "target_count": 16,
    "vertex_spacing_px": 16.0,
    "pair_radius_px": 64.0,
    "keypoint_dropout": 0.0,
    "decoder": "paper",
    "views": 1,
}
CITYSCALE_PRESET = _PAPER_PRESET | {
    "crop_px": 512,
    "batch_size": 16,
    "default_steps": 25000,  # 10 epochs of 40,000 crops.
    "source_count": 512,
    "keypoint_threshold": 0.248,
    "edge_threshold": 0.5,
}
SPACENET_PRESET = _PAPER_PRESET | {
    "crop_px": 256,
    "batch_size": 64,
    "default_steps": 39690,  # 30 epochs of 84,667 crops.
    "source_count": 128,
    "keypoint_threshold": 0.195,
    "edge_threshold": 0.705,
}
