"""What a reader takes and returns: a graph in the file's own coordinates, and what the file states about them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from roadbench._utils.typing import Bools, Floats
from roadbench.graph import Georeference, RoadGraph
from roadbench.graph.reading import Unit

AffineCoefficients = tuple[float, float, float, float, float, float]
"""(a, b, c, d, e, f), which map (x, y) to (a x + b y + c, d x + e y + f)."""


@dataclass(frozen=True)
class ReadOptions:
    """Selects the roads in a file. A reader ignores the options of other formats.

    Attributes
    ----------
    layer, where
        A vector file's layer, and an SQL filter on its features' attributes.
    mask_values
        The values of a class mask that are road.
    threshold
        The value, in the file's own range, at or above which a pixel is road.
    band
        The band or page of a mask, counted from 1.
    is_8_bit_probability
        Whether other masks of the same set hold probabilities in 0..255. `pair_files` sets it.
    """

    layer: str | None = None
    where: str | None = None
    mask_values: tuple[int, ...] | None = None
    threshold: float | None = None
    band: int | None = None
    is_8_bit_probability: bool | None = None


class SharedReadOptions(ReadOptions):
    """Options whose `mask_values` and `threshold` were given for both sides of a pair, and may fit only the other."""


@dataclass(frozen=True)
class PairOptions:
    """The `ReadOptions` of a pair. An option in `truth` or `proposal` replaces the `shared` one for that side."""

    shared: ReadOptions = ReadOptions()
    truth: ReadOptions = ReadOptions()
    proposal: ReadOptions = ReadOptions()

    def get_side_options(self, role: Literal["truth", "proposal"]) -> ReadOptions:
        """Return the options that apply to `role`."""
        side = getattr(self, role)
        options = replace(self.shared, **{name: value for name, value in vars(side).items() if value is not None})
        if side.mask_values is None and side.threshold is None:
            return SharedReadOptions(**vars(options))
        return replace(options, mask_values=side.mask_values, threshold=side.threshold)


@dataclass(frozen=True)
class StatedCoordinates:
    """What a file states about its coordinates. None means that it states nothing; a reader never guesses.

    Attributes
    ----------
    crs
        The coordinate reference system: of the coordinates, or for a raster of the result of `transform`.
    is_crs_implied
        Whether `crs` is only the format's default, as in GeoJSON, which files in pixels often disregard.
    unit
        The unit of coordinates that are not in `crs`: pixels for a raster or a ``WKT_Pix`` column, and metres for
        roadbench's own output.
    transform
        A raster's map from pixels to `crs`, or to an unnamed system if `crs` is None.
    shape
        A raster's (height, width).
    frame
        The tile frame that roadbench stored in the file. If `crs` is None, the coordinates are already in it.
    implied_pixel_size_m
        The scale that the format implies where nothing states one: 1 for JSON, and 0.31 for a SpaceNet chip's rows.
    footprint_wkt
        The polygons in which a prediction searched for roads: in `frame`, or else in the file's coordinates.
    """

    crs: str | None = None
    is_crs_implied: bool = False
    unit: Unit = None
    transform: AffineCoefficients | None = None
    shape: tuple[int, int] | None = None
    frame: Georeference | None = None
    implied_pixel_size_m: float | None = None
    footprint_wkt: str | None = None


@dataclass(frozen=True)
class GraphSource:
    """The content of a file, before any scaling or projection.

    Attributes
    ----------
    graph
        The roads, with nodes in the file's coordinates and no georeference. For a mask it is a function from the
        pixel size in metres to that graph, because tracing works in metres.
    stated
        What the file states about the coordinates.
    skipped
        How many features were left out, by reason, such as ``{"point": 2, "railway": 1}``.
    description
        How the content was interpreted, such as ``layer lines`` or ``probabilities in 0..255``.
    confidences
        For each edge, the attribute ``confidence`` of its feature, or NaN. None if the file has no such attribute.
    compute_valid_mask
        For a raster, a function that returns the mask of its pixels that are not nodata.
    is_8_bit_probability
        Whether the file is a mask that holds probabilities in 0..255.
    is_benchmark_tile
        Whether the file is named as a SpaceNet chip.
    """

    graph: RoadGraph | Callable[[float], RoadGraph]
    stated: StatedCoordinates = field(default_factory=StatedCoordinates)
    skipped: Mapping[str, int] = field(default_factory=dict)
    description: str = ""
    confidences: Floats | None = field(default=None, compare=False)
    compute_valid_mask: Callable[[], Bools] | None = field(default=None, compare=False)
    is_8_bit_probability: bool = False
    is_benchmark_tile: bool = False


Reader = Callable[[Path, ReadOptions], GraphSource]
