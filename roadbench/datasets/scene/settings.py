"""The settings of the ``scene`` dataset."""

from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from roadbench.datasets.image_labels import LabelSettings


class SceneSettings(LabelSettings):
    """Settings of the ``scene`` dataset."""

    roads: Path | None = None
    """The road file, relative to --data-dir. By default the only one there."""
    area: Path | None = None
    """Polygons in which the roads are complete. By default a file named area, aoi, boundary or extent."""
    images: str | None = Field(None, min_length=1)
    """A pattern that selects the images, such as 2024/*.tif. By default all georeferenced ones."""
    bands: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    """The red, green and blue bands, such as 5,3,2. By default from each image's metadata."""
    pixel_size_m: PositiveFloat = 1.0
    """The pixel size that the images are resampled to."""
    tile_px: int | None = Field(None, ge=128, le=8192)
    """The maximum side of a tile. By default 512, or less if the scene would have fewer than 16 tiles."""
    buffer_m: float = Field(32.0, ge=0, le=10_000)
    """The minimum distance between tiles of different splits."""
    split_seed: NonNegativeInt = 0
    """Selects the blocks that are held out."""

    @field_validator("bands", mode="before")
    @classmethod
    def _parse_bands(cls, value: Any) -> Any:
        return value.split(",") if isinstance(value, str) else value
