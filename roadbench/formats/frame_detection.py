"""The pixel frames that other projects save graphs in, and detection of a frame mismatch.

A graph in the wrong frame gets a plausible low score, so a mismatch must be detected before scoring.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from roadbench._utils.typing import Floats, Ints
from roadbench.errors import FormatError
from roadbench.graph import RoadGraph
from roadbench.graph.reading import Reading

SPACENET_TILE_PX = 400
"""The side of a SpaceNet tile as resampled in the papers."""
SPACENET_CHIP_PX = 1300
"""The side of a SpaceNet image as distributed."""
SPACENET_PIXEL_SIZE_M = 0.31
"""The pixel size that the challenge's scorer assumes for a chip."""
SPACENET_CROP_MARGIN_PX = 24
"""The margin that the `CROPPED` frame removes from each side of a tile."""

AS_IS, FLIPPED, CROPPED, CHIP_PIXELS = "as-is", f"flipped={SPACENET_TILE_PX}", "cropped", "chip-pixels"
TRANSPOSED = "transposed"

_FRAME_ALIASES = {
    AS_IS: "shifted=0",
    CROPPED: f"shifted={SPACENET_CROP_MARGIN_PX}",
    CHIP_PIXELS: f"scaled={SPACENET_TILE_PX / SPACENET_CHIP_PX!r}",
}

# A mismatch requires both a minimum overlap and a minimum gain over the assumed frame.
_MIN_OVERLAP = 0.5
_MIN_OVERLAP_GAIN = 0.3
_PROPOSAL_WEIGHT = 2  # Relative to the truth's, because a proposal in the correct frame may be incomplete.
_MIN_TOTAL_LENGTH_M = 400.0  # With less road, a reflection can overlap by chance.
_MAX_GRAPH_LENGTH_M = 5e6  # Bounds the memory of `_OccupancyGrid`.

# An unknown tile side is estimated from the extent of the truth.
_COMMON_SIDES_PX = (352, 400, 512, 1024, 1300, 1500, 2048, 4096, 8192)
_EXTENT_PERCENTILE = 95
_EXTENT_TOLERANCE_PX = 8
_MAX_SIDE_TO_EXTENT_RATIO = 4
_MAX_SIDE_CANDIDATES = 3

# Scales are tried near the ratio of the two extents: the ratio itself, common pixel sizes, and ratios of common sides.
_COMMON_PIXEL_SIZES_M = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.31, 0.4, 0.5, 0.6, 0.75, 1.2, 1.5, 2.5, 3, 5)
_MIN_SCALE_MISMATCH = 1.1
_SCALE_SEARCH_FACTOR = 1.2
_MAX_SCALE_CANDIDATES = 8
_MIN_SCALED_OVERLAP = 0.6  # Higher than `_MIN_OVERLAP`, because the candidates are fitted to the data.

_CELL_SIZE_M = 3.0
_MAX_SAMPLED_CELLS = 400
_CELL_KEY_STRIDES = np.array([1 << 32, 1])  # Packs a cell's (x, y) indices into one int64 key.
_NEIGHBOUR_KEY_OFFSETS = np.array([(dx, dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1)]) @ _CELL_KEY_STRIDES


class FrameMismatch(NamedTuple):
    """A frame that aligns the proposals better than the assumed one, and the overlap (0 to 1) under each."""

    frame: str
    overlap: float
    assumed_overlap: float


def parse_frame(frame: str) -> Floats:
    """Parse a frame specification.

    Parameters
    ----------
    frame
        Comma-separated transforms, applied in order, such as ``"cropped,flipped=400"``.

    Returns
    -------
    numpy.ndarray
        The 3 x 3 affine matrix from the file's pixels to the truth's.

    Raises
    ------
    FormatError
        If a transform is unknown or has an invalid argument.
    """
    matrix = np.eye(3)
    for term in frame.lower().replace(" ", "").split(","):
        name, _, argument = _FRAME_ALIASES.get(term, term).partition("=")
        try:
            value = float(argument or math.nan)
        except ValueError:
            value = math.nan
        # NaN marks an invalid argument, including the singular scaled=0.
        transforms: dict[str, list[list[float]]] = {
            "flipped": [[1, 0, 0], [0, -1, value]],
            "mirrored": [[-1, 0, value], [0, 1, 0]],
            "transposed": [[0, 1, 0], [1, 0, 0]],
            "shifted": [[1, 0, value], [0, 1, value]],
            "scaled": [[value, 0, 0], [0, value or math.nan, 0]],
        }
        if name not in transforms:
            raise FormatError(
                f"Unknown frame {term!r}. Choose from as-is, flipped=HEIGHT, mirrored=WIDTH, transposed, cropped, "
                "chip-pixels, shifted=PIXELS and scaled=FACTOR, or join several with commas."
            )
        if not np.isfinite(transforms[name]).all():
            requirement = "a finite, non-zero number" if name == "scaled" else "a finite number"
            raise FormatError(f"Invalid frame {term!r}. Use {name}=VALUE, where VALUE is {requirement}.")
        matrix = np.array([*transforms[name], [0, 0, 1]]) @ matrix
    return matrix


def apply_frame(graph: RoadGraph, frame: str, pixel_size_m: float = 1.0) -> RoadGraph:
    """Transform a graph from `frame` to the truth's frame.

    Parameters
    ----------
    graph
        The graph as read from its file.
    frame
        A specification for `parse_frame`.
    pixel_size_m
        The pixel size that `graph` was read with, which scales the offsets in `frame`.

    Returns
    -------
    RoadGraph
        The transformed graph. A georeferenced graph is returned unchanged.
    """
    if frame == AS_IS or graph.georeference is not None:
        return graph
    matrix = parse_frame(frame)
    return RoadGraph(graph.nodes @ matrix[:2, :2].T + matrix[:2, 2] * pixel_size_m, graph.edges)


def check_frame(pairs: Sequence[tuple[RoadGraph, RoadGraph]], frame: str = AS_IS, side_px: int | None = None) -> None:
    """Raise `FormatError` if `detect_frame` finds a mismatch in `pairs`, which are from `relate_graphs`.

    Pairs whose files both state their position on the map are not checked.
    """
    readings = [(truth.reading or Reading(), proposal.reading or Reading()) for truth, proposal in pairs]
    indices = [index for index, pair in enumerate(readings) if not all(item.is_position_stated for item in pair)]
    if not indices:
        return
    # Frames count in the proposal's pixels, which need not be square, or equal on all tiles.
    pixel_sizes_m = [np.array(readings[index][1].pixel_size_m or (1.0, 1.0)) for index in indices]
    pixel_size_m = float(pixel_sizes_m[0].mean())
    square_pairs = [
        (pairs[index][0].transformed(pixel_size_m / size_m), pairs[index][1].transformed(pixel_size_m / size_m))
        for index, size_m in zip(indices, pixel_sizes_m, strict=True)
    ]
    if (mismatch := detect_frame(square_pairs, frame, pixel_size_m, side_px)) is None:
        return
    advice = f"Pass --frame {mismatch.frame} to apply that, or --frame {frame} to skip this check."
    truth_reading, proposal_reading = readings[indices[0]]
    if mismatch.frame.startswith("scaled=") and truth_reading.is_scale_stated != proposal_reading.is_scale_stated:
        scale = parse_frame(mismatch.frame)[0, 0]
        if truth_reading.is_scale_stated:
            advice += f" If the predictions are at {pixel_size_m * scale:.3g} m/px, pass that as --pixel-size."
        else:
            truth_size_m = (truth_reading.pixel_size_m or (1.0,))[0] / scale
            advice = (
                f"The truth states no scale, and seems to be at {truth_size_m:.3g} m/px. Pass its --pixel-size, or "
                f"--frame {frame} to skip this check."
            )
    raise FormatError(
        f"The predictions appear to be in another frame: their overlap with the truth is "
        f"{mismatch.assumed_overlap:.0%} under {frame!r} and {mismatch.overlap:.0%} under {mismatch.frame!r}. {advice}"
    )


def detect_frame(
    pairs: Sequence[tuple[RoadGraph, RoadGraph]],
    frame: str = AS_IS,
    pixel_size_m: float = 1.0,
    side_px: int | None = None,
) -> FrameMismatch | None:
    """Search the known frames for one that aligns the proposals with the truth much better than `frame`.

    Parameters
    ----------
    pairs
        The (truth, proposal) of a sample of tiles, with no frame applied to the proposals.
    frame
        The assumed frame of the proposals.
    pixel_size_m
        The pixel size that the proposals were read with.
    side_px
        The tile side. By default, the common sides that fit the truth's extent are tried.

    Returns
    -------
    FrameMismatch or None
        The best frame, if its overlap is at least 0.5 and exceeds that of `frame` by at least 0.3.
        None otherwise, or if the tiles total less than 400 m of road.
    """
    pairs = [pair for pair in pairs if all(0 < graph.length_m < _MAX_GRAPH_LENGTH_M for graph in pair)]
    if sum(max(truth.length_m, proposal.length_m) for truth, proposal in pairs) < _MIN_TOTAL_LENGTH_M:
        return None
    truth_grids = [_OccupancyGrid(truth) for truth, _ in pairs]

    def compute_mean_overlap(candidate: str) -> float:
        proposal_grids = (_OccupancyGrid(apply_frame(proposal, candidate, pixel_size_m)) for _, proposal in pairs)
        return float(np.mean([_compute_overlap(*grids) for grids in zip(truth_grids, proposal_grids, strict=True)]))

    assumed_overlap = compute_mean_overlap(frame)
    if assumed_overlap + _MIN_OVERLAP_GAIN > 1:
        return None
    sides_px = [side_px] if side_px else _estimate_sides_px([truth for truth, _ in pairs], pixel_size_m)
    best_overlap, best_frame = max(
        (compute_mean_overlap(candidate), candidate) for candidate in _generate_candidate_frames(sides_px)
    )
    if best_overlap >= max(_MIN_OVERLAP, assumed_overlap + _MIN_OVERLAP_GAIN):
        return FrameMismatch(best_frame, best_overlap, assumed_overlap)
    scaled_frames = (f"scaled={scale:.4g}" for scale in _estimate_scales(pairs))
    best_overlap, best_frame = max(((compute_mean_overlap(name), name) for name in scaled_frames), default=(0.0, frame))
    if best_overlap >= max(_MIN_SCALED_OVERLAP, assumed_overlap + _MIN_OVERLAP_GAIN):
        return FrameMismatch(best_frame, best_overlap, assumed_overlap)
    return None


def _estimate_scales(pairs: Sequence[tuple[RoadGraph, RoadGraph]]) -> list[float]:
    """Return the factors that could scale the proposals to the extent of their truths."""
    ratio = float(np.median([np.abs(truth.nodes).max() / np.abs(proposal.nodes).max() for truth, proposal in pairs]))
    max_length_m = max(proposal.length_m for _, proposal in pairs) * ratio
    if max(ratio, 1 / ratio) < _MIN_SCALE_MISMATCH or max_length_m > _MAX_GRAPH_LENGTH_M:
        return []
    sides_px = np.array(_COMMON_SIDES_PX)
    pixel_sizes_m = np.array(_COMMON_PIXEL_SIZES_M)
    scales = np.unique(np.concatenate((pixel_sizes_m, 1 / pixel_sizes_m, (sides_px / sides_px[:, None]).ravel())))
    distances = np.abs(np.log(scales / ratio))
    nearest = distances.argsort()[:_MAX_SCALE_CANDIDATES]
    return [ratio, *scales[nearest][distances[nearest] < math.log(_SCALE_SEARCH_FACTOR)].tolist()]


def _estimate_sides_px(truths: Sequence[RoadGraph], pixel_size_m: float) -> list[int]:
    """Return the smallest common tile sides that contain `truths`."""
    extent_px = max(float(np.percentile(truth.nodes, _EXTENT_PERCENTILE)) for truth in truths) / pixel_size_m
    min_side_px, max_side_px = extent_px - _EXTENT_TOLERANCE_PX, _MAX_SIDE_TO_EXTENT_RATIO * extent_px
    return [side_px for side_px in _COMMON_SIDES_PX if min_side_px <= side_px <= max_side_px][:_MAX_SIDE_CANDIDATES]


def _generate_candidate_frames(sides_px: Sequence[int]) -> Iterator[str]:
    yield from (AS_IS, TRANSPOSED, CROPPED, f"shifted=-{SPACENET_CROP_MARGIN_PX}")
    yield from (CHIP_PIXELS, f"scaled={SPACENET_CHIP_PX / SPACENET_TILE_PX}")
    for side_px in sides_px:
        flipped, mirrored = f"flipped={side_px}", f"mirrored={side_px}"
        yield from (flipped, mirrored, f"{flipped},{mirrored}", f"transposed,{flipped}", f"transposed,{mirrored}")
    if SPACENET_TILE_PX in sides_px:
        yield from (f"{CROPPED},{FLIPPED}", f"{CROPPED},transposed", f"{CHIP_PIXELS},transposed")


class _OccupancyGrid:
    """The sparse set of grid cells that a graph's edges pass through."""

    def __init__(self, graph: RoadGraph) -> None:
        cumulative_m = np.concatenate(([0], graph.edge_lengths_m.cumsum()))
        distances_m = np.arange(0, cumulative_m[-1], _CELL_SIZE_M)
        edge_indices = cumulative_m.searchsorted(distances_m, side="right") - 1
        start_m, end_m = cumulative_m[edge_indices], cumulative_m[edge_indices + 1]
        start_xy, end_xy = graph.nodes[graph.edges[edge_indices].T]
        xy_m = start_xy + (end_xy - start_xy) * ((distances_m - start_m) / (end_m - start_m))[:, None]
        keys: Ints = (xy_m // _CELL_SIZE_M).astype(np.int64) @ _CELL_KEY_STRIDES
        self.sorted_keys, self.sampled_keys = np.sort(keys), keys[:: len(keys) // _MAX_SAMPLED_CELLS + 1]

    def compute_coverage(self, other: "_OccupancyGrid") -> float:
        """Return the fraction of sampled cells whose 3 x 3 neighbourhood contains a cell of `other`."""
        keys = self.sampled_keys[:, None] + _NEIGHBOUR_KEY_OFFSETS
        is_occupied = other.sorted_keys.take(other.sorted_keys.searchsorted(keys), mode="clip") == keys
        return float(is_occupied.any(axis=1).mean())


def _compute_overlap(truth: _OccupancyGrid, proposal: _OccupancyGrid) -> float:
    """Return the weighted mean of the coverage in both directions."""
    weighted_sum = truth.compute_coverage(proposal) + _PROPOSAL_WEIGHT * proposal.compute_coverage(truth)
    return weighted_sum / (1 + _PROPOSAL_WEIGHT)
