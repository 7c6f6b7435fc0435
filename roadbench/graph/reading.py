"""What a graph remembers about the file that it was read from."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from roadbench.graph.georeference import Georeference

Unit = Literal["m", "px"] | None
"""The unit of coordinates, or None if it is unknown."""

_MAX_LISTED_DESCRIPTIONS = 3


@dataclass(frozen=True)
class Reading:
    """How a file's coordinates became a graph's nodes.

    Attributes
    ----------
    description
        The interpretation, as shown to the user.
    skipped
        How many features were left out, by reason.
    unit
        ``m`` once the scale is settled. Otherwise the nodes are the file's numbers, and this is the unit that it
        states: ``px`` or None.
    implied_pixel_size_m
        For an unsettled scale, the pixel size that the format implies.
    is_scale_stated, is_position_stated
        Whether the file itself gives the scale, and the position on a map.
    pixel_size_m
        The (x, y) factors that were applied to pixel coordinates.
    shape
        The (height, width) of the raster, or of the dataset's tile.
    crs
        The file's coordinate reference system.
    map_frame
        For a raster with a transform: the map from the graph's metres to the transform's system, named or not.
    is_related
        Whether the graph has been related to the other side of its pair, which settles its scale and axes.
    footprint
        The WKT of the polygons in which a georeferenced prediction searched for roads, and their frame.
    is_benchmark_tile
        Whether the graph is the labels of a benchmark's tile, which no footprint may clip.
    footprint_lengths_m
        For a truth, the length that is scored and the length that the proposal's footprint leaves out.
    """

    description: str = ""
    skipped: Mapping[str, int] = field(default_factory=dict)
    unit: Unit = "m"
    implied_pixel_size_m: float | None = None
    is_scale_stated: bool = True
    is_position_stated: bool = False
    pixel_size_m: tuple[float, float] | None = None
    shape: tuple[int, int] | None = None
    crs: str | None = None
    map_frame: Georeference | None = None
    is_related: bool = False
    footprint: tuple[str, Georeference] | None = field(default=None, repr=False)
    is_benchmark_tile: bool = False
    footprint_lengths_m: tuple[float, float] | None = None

    @property
    def size_m(self) -> tuple[float, float] | None:
        """The raster's (width, height) on the ground, if known."""
        if self.shape is None or self.pixel_size_m is None:
            return None
        return self.shape[1] * self.pixel_size_m[0], self.shape[0] * self.pixel_size_m[1]


def count_skipped(readings: Iterable[Reading]) -> dict[str, int]:
    """Sum the features that `readings` left out, by reason."""
    counts: Counter[str] = Counter()
    for reading in readings:
        counts.update(reading.skipped)
    return {reason: count for reason, count in counts.most_common() if count}


def measure_outside_footprint(readings: Iterable[Reading]) -> dict[str, float]:
    """Return the ``length_m`` of truth that footprints left out, and its ``fraction`` on the tiles that have one."""
    pairs = [reading.footprint_lengths_m for reading in readings if reading.footprint_lengths_m]
    length_m = float(sum(outside_m for _, outside_m in pairs))
    return {"length_m": length_m, "fraction": length_m and length_m / sum(map(sum, pairs))}


def summarize_readings(readings: Iterable[Reading]) -> str:
    """Return one line with the most frequent descriptions of `readings`, and the features that were left out."""
    readings = list(readings)
    counts = Counter(reading.description for reading in readings if reading.description).most_common()
    parts = [text if len(counts) == 1 else f"{text} ({count} of {len(readings)} tiles)" for text, count in counts]
    if len(parts) > _MAX_LISTED_DESCRIPTIONS:
        parts[_MAX_LISTED_DESCRIPTIONS:] = [f"{len(parts) - _MAX_LISTED_DESCRIPTIONS} other readings"]
    parts = parts or ["no roads"]
    if (outside := measure_outside_footprint(readings))["length_m"]:
        parts.append(
            f"not scored: {outside['length_m'] / 1000:,.2f} km of road ({outside['fraction']:.1%}) outside the "
            "prediction's footprint"
        )
    if skipped := count_skipped(readings):
        parts.append(f"features left out: {', '.join(f'{count} {reason}' for reason, count in skipped.items())}")
    return "; ".join(parts)
