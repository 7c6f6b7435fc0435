"""Dividing a scene's usable pixels into tiles, and those into splits that are a buffer apart."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import pairwise, product

import numpy as np

from roadbench._utils.typing import Bools
from roadbench.datasets.scene.labels import GridLabels
from roadbench.datasets.scene.mosaic import Window
from roadbench.datasets.spatial_split import split_spatially
from roadbench.datasets.splits import SPLITS
from roadbench.errors import DatasetError
from roadbench.graph.clipping import clip_graph
from roadbench.plugin.leaks import Footprint

COVERAGE_CELL_PX = 8
TILE_SIDES_PX = (512, 384, 256, 192, 128)

_PREFERRED_TILE_COUNT = 16  # The least that gives two test tiles, and thus a confidence interval.
_MIN_TILE_COUNT = 6
_MIN_SIDE_PX = 64
_MIN_USABLE_FRACTION = 0.5
_MIN_RELATIVE_ROAD_DENSITY = 0.25  # Of each split, relative to the whole scene.
_ATTEMPT_COUNT = 16
_ATTEMPT_SEED_STRIDE = 2**32


@dataclass(frozen=True)
class Coverage:
    """Which pixels of `window` have both imagery and complete labels, at every `COVERAGE_CELL_PX`-th pixel."""

    labels: GridLabels
    window: Window
    is_usable: Bools

    def get_usable_window(self) -> Window:
        """Return the smallest window that contains the usable pixels."""
        rows, columns = (np.flatnonzero(self.is_usable.any(axis=axis)) for axis in (1, 0))
        if not len(rows):
            return Window(0, 0, 0, 0)
        limits = np.array([[columns[0], rows[0]], [columns[-1] + 1, rows[-1] + 1]]) * COVERAGE_CELL_PX
        return Window.enclose(limits + self.window.corners[0]).intersect(self.window)

    def is_tile(self, window: Window) -> bool:
        """Return whether `window` is large enough, and mostly usable."""
        if min(window.shape) < _MIN_SIDE_PX:
            return False
        rows, columns = (
            slice(span.start // COVERAGE_CELL_PX, span.stop // COVERAGE_CELL_PX)
            for span in window.get_slices(self.window)
        )
        return bool(self.is_usable[rows, columns].mean() >= _MIN_USABLE_FRACTION)


@dataclass(frozen=True)
class TileWindow:
    """The pixels of one tile, on the grid of index `grid_index`."""

    id: str
    grid_index: int
    window: Window


def create_tiles(coverages: Sequence[Coverage], tile_px: int | None, pixel_size_m: float) -> list[TileWindow]:
    """Divide each grid evenly into tiles of at most `tile_px`, by default the largest that give enough tiles."""
    for side_px in TILE_SIDES_PX if tile_px is None else (tile_px,):
        tiles = [tile for index, coverage in enumerate(coverages) for tile in _divide_grid(index, coverage, side_px)]
        if len(tiles) >= _PREFERRED_TILE_COUNT:
            break
    if len(tiles) < _MIN_TILE_COUNT:
        area_km2 = sum(item.is_usable.sum() for item in coverages) * (COVERAGE_CELL_PX * pixel_size_m / 1000) ** 2
        raise DatasetError(
            f"The scene is too small to split: its {area_km2:.2g} km² of labelled imagery give {len(tiles)} tiles of "
            f"up to {side_px} px at pixel_size_m={pixel_size_m:g}, and {_MIN_TILE_COUNT} are needed. Add imagery and "
            f"roads, or lower {'dataset.tile_px or ' * (side_px > TILE_SIDES_PX[-1])}dataset.pixel_size_m."
        )
    return tiles


def _divide_grid(grid_index: int, coverage: Coverage, side_px: int) -> list[TileWindow]:
    extent = coverage.get_usable_window()
    rows, columns = (
        list(pairwise(start + index * size // count for index in range(count + 1)))
        for start, size in zip((extent.top, extent.left), extent.shape, strict=True)
        for count in [max(math.ceil(size / side_px), 1)]
    )
    digit_count = len(str(max(len(rows), len(columns)) - 1))
    return [
        TileWindow(f"{coverage.labels.grid.name}_r{row:0{digit_count}}c{column:0{digit_count}}", grid_index, window)
        for (row, (top, bottom)), (column, (left, right)) in product(enumerate(rows), enumerate(columns))
        if coverage.is_tile(window := Window(left, top, right, bottom))
    ]


def split_tiles(
    tiles: Sequence[TileWindow], coverages: Sequence[Coverage], seed: int, buffer_m: float, pixel_size_m: float
) -> dict[str, list[TileWindow]]:
    """Assign `tiles` to spatial blocks, and crop train and validation tiles to `buffer_m` from the later splits."""
    footprints, lengths_px = {}, {}
    for tile in tiles:
        labels, window = coverages[tile.grid_index].labels, tile.window
        footprints[tile.id] = Footprint(labels.grid.get_tile_frame(window, pixel_size_m), window.shape, pixel_size_m)
        lengths_px[tile.id] = clip_graph(labels.graph, astuple(window)).length_m
    ids_by_split, tiles_by_id = _select_blocks(footprints, lengths_px, seed), {tile.id: tile for tile in tiles}
    splits: dict[str, list[TileWindow]] = {}
    for split in reversed(SPLITS):
        held_out: dict[int, list[Window]] = {}
        for tile in (tile for split_tiles in splits.values() for tile in split_tiles):
            held_out.setdefault(tile.grid_index, []).append(
                Window.enclose(tile.window.corners, math.ceil(buffer_m / pixel_size_m))
            )
        splits[split] = [
            replace(tile, window=window)
            for tile in map(tiles_by_id.__getitem__, ids_by_split[split])
            if coverages[tile.grid_index].is_tile(
                window := _crop_window(tile.window, held_out.get(tile.grid_index, []))
            )
        ]
        if not splits[split]:
            raise DatasetError(
                f"The scene is too small to split: no {split} tile remains outside the buffer of {buffer_m:g} m "
                "around the held-out tiles. Add imagery and roads, or lower dataset.buffer_m."
            )
    return splits


def _select_blocks(
    footprints: Mapping[str, Footprint], lengths_px: Mapping[str, float], seed: int
) -> dict[str, list[str]]:
    """Split spatially, with roads in every split: an empty prediction would score 1 on a test block in a lake."""
    min_length_px = _MIN_RELATIVE_ROAD_DENSITY * np.mean(list(lengths_px.values()))
    with_roads = {tile_id: footprints[tile_id] for tile_id, length_px in lengths_px.items() if length_px}
    if len(with_roads) < len(SPLITS):
        raise DatasetError(
            f"The scene is too small to split: only {len(with_roads)} of its {len(footprints)} tiles have roads, and "
            f"{len(SPLITS)} are needed. Add roads, or check dataset.area and dataset.where."
        )
    for attempt in range(_ATTEMPT_COUNT):
        ids_by_split = split_spatially(footprints, seed + attempt * _ATTEMPT_SEED_STRIDE)
        if all(np.mean([lengths_px[tile_id] for tile_id in ids]) >= min_length_px for ids in ids_by_split.values()):
            return ids_by_split
    ids_by_split = split_spatially(with_roads, seed)
    return ids_by_split | {"train": sorted({*ids_by_split["train"], *(footprints.keys() - with_roads.keys())})}


def _crop_window(window: Window, obstacles: Sequence[Window]) -> Window:
    """Move sides of `window` inwards until it intersects none of `obstacles`, keeping the most pixels each time."""
    overlaps = [overlap for obstacle in obstacles if (overlap := window.intersect(obstacle)).pixel_count]
    # An obstacle along a side comes first, because avoiding it may also avoid one at a corner.
    for overlap in sorted(overlaps, key=lambda overlap: -overlap.pixel_count):
        if window.intersect(overlap).pixel_count:
            sides = {"left": overlap.right, "top": overlap.bottom, "right": overlap.left, "bottom": overlap.top}
            candidates = [replace(window, **{side: position}) for side, position in sides.items()]
            window = max(candidates, key=lambda candidate: candidate.pixel_count)
    return window
