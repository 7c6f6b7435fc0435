"""The settings that all supervised methods have."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from roadbench.plugin import Settings

Fraction = Annotated[float, Field(ge=0, le=1)]


class SupervisedSettings(Settings):
    """Network, samples, schedule and inference. The defaults suit a CPU."""

    encoder: str = Field("tf_efficientnetv2_b0.in1k", pattern=r"^[\w.]+$")
    """A timm model with feature maps at strides 4, 8 and 16."""
    pretrained: bool = True
    """Start the encoder from ImageNet weights."""
    encoder_weights: str | None = None
    """A local safetensors file of those weights, in place of the download."""
    encoder_stride: Literal[16, 32] = 16
    """The stride of the encoder's last stage."""
    encoder_blocks: tuple[PositiveInt, ...] = ()
    """How many blocks each stage of a ResNet or EfficientNet keeps; [] keeps all."""
    decoder_width: NonNegativeInt = 96
    """The channels of a slim centre and decoder; 0 gives D-LinkNet's own."""

    crop_px: int = Field(160, ge=64, le=4096, multiple_of=32)
    """The side of a training sample."""
    batch_size: int = Field(8, ge=1)
    """Samples in a step."""
    zoom: float = Field(1.0, ge=0.25, le=4)
    """How much imagery is enlarged before the network sees it."""
    road_crops: Fraction = 0.7
    """The fraction of samples that are centered near a road."""
    free_rotation: Fraction = 0.5
    """The fraction rotated by any angle; the others by multiples of 90 degrees. All may be flipped."""
    scale_jitter: Fraction = 0.15
    """The largest change in log scale of a freely rotated sample."""
    colour_jitter: Fraction = 0.15
    """The standard deviation of random changes to brightness, contrast and tint."""
    road_width_px: PositiveFloat = 5.0
    """The width of roads in target masks."""

    steps: PositiveInt | None = None
    """Train for this many steps, or until --budget runs out if that is sooner."""
    default_steps: PositiveInt = 4000
    """The length of training when neither `steps` nor --budget is given."""
    learning_rate: PositiveFloat = 2e-3
    """AdamW's peak learning rate."""
    encoder_rate: NonNegativeFloat = 1.0
    """The encoder's learning rate, as a fraction of `learning_rate`."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` takes half precision where the hardware is faster with it."""
    compile: bool = False
    """On one CUDA device, compile the network and losses with torch.compile before the budget starts."""
    cuda_graph: bool = False
    """On one CUDA device, replay training steps and small prediction windows as CUDA graphs."""
    validations: NonNegativeInt = 4
    """How often training pauses to measure validation APLS."""

    checkpoint_s: PositiveFloat = 20.0
    """How often the state of training is saved, so that a killed run can resume."""
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The probability above which a cell is road; by default chosen on validation tiles."""
    views: Literal[1, 2, 4, 8] = 4
    """How many flipped and rotated views are averaged in prediction."""
    adaptive_views: bool = True
    """Use one view, or half of them, in a window whose roads are clear."""
    window_px: int = Field(1024, ge=512, multiple_of=32)
    """Larger images pass through the network in overlapping windows of this side."""


class LinkNetSettings(SupervisedSettings):
    """The ``cpu`` preset of PaLiS and D-LinkNet: large steps, which suit ten minutes on two cores."""

    crop_px: int = Field(192, ge=64, le=4096, multiple_of=32)
    """The side of a training sample."""
    batch_size: int = Field(12, ge=1)
    """Samples in a step."""
    road_crops: Fraction = 0.5
    """The fraction of samples that are centered near a road."""
    occlusion: Fraction = 0.5
    """The probability that a sample is partly occluded by another, and that it is blended with another."""
    teacher_weight: NonNegativeFloat = 4.0
    """The weight of the consistency loss against a mean teacher, which sees no occlusion; 0 disables it."""
    default_steps: PositiveInt = 2000
    """The length of training when neither `steps` nor --budget is given."""


PREDICTION_SETTINGS = frozenset(
    {"threshold", "views", "adaptive_views", "window_px", "zoom", "precision", "cuda_graph"}
)
"""The shared settings that may change when stored weights are reused."""

ARCHITECTURE_SETTINGS = frozenset({"encoder", "encoder_stride", "encoder_blocks", "decoder_width", "zoom"})
"""The shared settings that a fine-tuned run inherits."""

FULL_NETWORK: dict[str, Any] = {
    "encoder": "resnet34.tv_in1k",
    "encoder_stride": 32,
    "decoder_width": 0,
}

GPU_PRESET: dict[str, Any] = FULL_NETWORK | {
    "crop_px": 384,
    "batch_size": 16,
    "road_crops": 0.5,
    "free_rotation": 0.7,
    "colour_jitter": 0.2,
    "default_steps": 20000,
    "learning_rate": 1e-3,
    "encoder_rate": 0.4,
    "validations": 20,
    "window_px": 2048,
}


def get_paper_preset(dataset: str) -> dict[str, Any]:
    """Return the training settings of the PaLiS paper, which its D-LinkNet baseline shares."""
    is_spacenet = dataset.startswith("spacenet")
    return FULL_NETWORK | {
        "crop_px": 512,
        "batch_size": 8,
        "zoom": 512 / 400 if is_spacenet else 1.0,
        "road_crops": 0.0,
        "free_rotation": 0.0,
        "colour_jitter": 0.0,
        "road_width_px": 3.0,
        "default_steps": 6000 if is_spacenet else 15000,
        "learning_rate": 4e-4,
        "weight_decay": 1e-4,
        "validations": 15,
        "views": 1,
        "window_px": 2048,
    }
