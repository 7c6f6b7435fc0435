"""The settings of PaLiS, its paper's ablations among them."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from roadbench.learning.settings import LinkNetSettings


class PalisSettings(LinkNetSettings):
    """The defaults are the ``cpu`` preset."""

    patch_px: Literal[4, 8, 16] = 8
    """The side of a patch (the paper's Table 4)."""
    head_depth: PositiveInt = 1
    """The 3 x 3 convolutions in each patch head."""
    segment_form: Literal["axis", "endpoints"] = "axis"
    """Predict a centre, a doubled angle and a length, or the paper's two ends."""
    supervision: Literal["mask+axis", "mask", "sorted", "unsorted"] = "mask+axis"
    """What segments learn from (Table 2): the rasterizer, that and the nearest road's axis, or L1 on their ends."""
    auxiliary: bool = True
    """Train the pixel-level mask branch too (Table 5)."""
    road_dice: bool = True
    """Add Dice terms to the cross-entropies of the classes and the mask."""
    tau_inv: PositiveFloat = 4.0
    """The rasterizer's softness (Table 6)."""
    projection_factor: float = Field(10.0, ge=1)
    """The factor on the rasterizer's decay beyond a segment's endpoints; 1 disables it (Table 6)."""
    squared_distance: bool = True
    """Square the distance in Equation 3."""
    rasterizer: Literal["auto", "pycuda", "torch"] = "auto"
    """`auto` uses PyCUDA on a GPU, if it is installed and passes a self-check."""

    connectivity: Literal["geometric", "learned"] = "geometric"
    """`learned` adds a head for links between neighbouring patches, in place of the decoder (Table 3)."""
    decoder: Literal["roadbench", "paper"] = "roadbench"
    """`paper` is Algorithm 1."""
    tau_d: PositiveFloat = 2.0
    """Algorithm 1's distance threshold, in pixels."""
    tau_a: PositiveFloat = 15.0
    """Algorithm 1's angle threshold, in degrees."""

    @model_validator(mode="after")
    def _validate_segment_form(self) -> Self:
        if self.supervision == "mask+axis" and self.segment_form != "axis":
            raise ValueError("supervision=mask+axis needs segment_form=axis")
        if self.supervision in ("sorted", "unsorted") and self.segment_form != "endpoints":
            raise ValueError(f"supervision={self.supervision} needs segment_form=endpoints")
        return self


PRESETS: dict[str, dict[str, Any]] = {
    "cpu": {},
    "gpu": {"head_depth": 4},
    "paper": {
        "head_depth": 4,
        "segment_form": "endpoints",
        "supervision": "mask",
        "road_dice": False,
        "tau_inv": 8.0,
        "squared_distance": False,
        "decoder": "paper",
    },
}
