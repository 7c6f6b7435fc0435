"""The ``demo`` dataset: procedurally generated towns. Scores on them say nothing about real imagery."""

from pathlib import Path

import numpy as np
from pydantic import Field, PositiveInt

from roadbench.datasets.demo.rendering import render_tile
from roadbench.errors import DatasetError
from roadbench.graph import RoadGraph
from roadbench.graph.clipping import clip_graph
from roadbench.graph.simplify import prune_spurs, simplify_graph
from roadbench.plugin import Dataset, Settings, Splits, Tile

# The fingerprint depends on this version instead of the pixels, so increment it whenever a constant, the rendering or
# the order of random draws changes.
_GENERATOR_VERSION = 1

# Ranges are sampled uniformly.
_MARGIN_PX = 24  # Roads extend this far beyond the tile, so that they are rendered up to its border.
_MIN_SPUR_LENGTH_PX = 3.0
_SIMPLIFY_TOLERANCE_PX = 0.2

_BLOCK_PX = 72
_BLOCK_SCALE_RANGE = (0.7, 1.3)
_GRID_COVERAGE = 1.5  # In tile sides; above sqrt(2), so that the grid covers the tile at any rotation.
_EXTRA_GRID_LINE_COUNT = 3
_STREET_VERTEX_COUNT = 9
_STREET_REMOVAL_PROBABILITY = 0.2
_DEAD_END_PROBABILITY = 0.12
_DEAD_END_CUT_RANGE = (0.4, 0.6)  # The fraction of the street that is removed.
_WAVE_COUNT = 3
_WAVENUMBER_STD_RAD_PER_PX = 1 / 70
_WAVE_AMPLITUDE_RANGE_PX = (2, 11)

_HIGHWAY_PROBABILITY = 0.5
_HORIZONTAL_HIGHWAY_PROBABILITY = 0.5
_HIGHWAY_VERTEX_COUNT = 24
_HIGHWAY_OFFSET_RANGE = (0.2, 0.8)  # In tile sides.


class DemoSettings(Settings):
    """Settings of the ``demo`` dataset."""

    train_tiles: PositiveInt = 48
    """The number of train tiles."""
    validation_tiles: PositiveInt = 6
    """The number of validation tiles."""
    test_tiles: PositiveInt = 12
    """The number of test tiles."""
    size_px: int = Field(256, ge=96, le=4096)
    """The side of a tile, at 1 m/px."""


class Demo(Dataset):
    """Synthetic tiles, each seeded by its split and index and so independent of the run's seed."""

    settings_type = DemoSettings
    default_budget_s = 60.0

    def load(self, data_dir: Path | None) -> Splits:
        if data_dir is not None:
            raise DatasetError(f"The demo dataset reads no files; got --data-dir {data_dir}. Use --dataset folder.")
        settings = self.settings
        tile_counts = {"train": settings.train_tiles, "val": settings.validation_tiles, "test": settings.test_tiles}
        train, validation, test = (
            [
                generate_tile(f"synthetic-{split}-{i:03}", settings.size_px, np.random.default_rng([split_index, i]))
                for i in range(tile_count)
            ]
            for split_index, (split, tile_count) in enumerate(tile_counts.items())
        )
        for tile in (*train, *validation, *test):
            tile.source_digest = f"demo {_GENERATOR_VERSION} {settings.size_px}"  # The id determines the seed.
        return Splits(train, validation, test, notes=("Synthetic data.",))


def generate_tile(tile_id: str, size_px: int, rng: np.random.Generator) -> Tile:
    """Generate a town: curved streets with gaps and dead ends and, in half of the tiles, a highway overpass.

    Parameters
    ----------
    tile_id
        The id of the result.
    size_px
        The side of the square image, at 1 m/px.
    rng
        The only source of randomness.

    Returns
    -------
    Tile
        The rendered image and its graph.
    """
    streets = _generate_streets(size_px, rng)
    highway = _generate_highway(size_px, rng) if rng.random() < _HIGHWAY_PROBABILITY else RoadGraph()
    roads = RoadGraph(
        np.concatenate((streets.nodes, highway.nodes)),
        np.concatenate((streets.edges, highway.edges + len(streets.nodes))),
    )
    truth = prune_spurs(clip_graph(roads, (0, 0, size_px, size_px)), _MIN_SPUR_LENGTH_PX)
    return Tile(tile_id, render_tile(streets, highway, size_px, rng), truth)


def _generate_streets(size_px: int, rng: np.random.Generator) -> RoadGraph:
    """Warp an irregular grid with sine waves, rotate it, and centre it on the tile."""
    grid = _generate_grid(size_px, rng)
    nodes = grid.nodes
    for _ in range(_WAVE_COUNT):
        wave_vectors, phases = rng.normal(0, _WAVENUMBER_STD_RAD_PER_PX, (2, 2)), rng.uniform(0, 2 * np.pi, 2)
        nodes = nodes + rng.uniform(*_WAVE_AMPLITUDE_RANGE_PX) * np.sin(nodes @ wave_vectors + phases)
    angle = rng.uniform(0, 2 * np.pi)
    nodes = nodes @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) + size_px / 2
    bounds_px = (-_MARGIN_PX, -_MARGIN_PX, size_px + _MARGIN_PX, size_px + _MARGIN_PX)
    return simplify_graph(clip_graph(RoadGraph(nodes, grid.edges), bounds_px), _SIMPLIFY_TOLERANCE_PX)


def _generate_grid(size_px: int, rng: np.random.Generator) -> RoadGraph:
    """Generate an unevenly spaced grid around the origin, with some streets removed and some cut to dead ends."""
    line_count = int(size_px * _GRID_COVERAGE / _BLOCK_PX) + _EXTRA_GRID_LINE_COUNT
    xs, ys = (np.cumsum(rng.uniform(*_BLOCK_SCALE_RANGE, line_count)) * _BLOCK_PX for _ in range(2))
    junctions = np.stack(np.meshgrid(xs - xs.mean(), ys - ys.mean()), axis=-1)
    neighbours = ((junctions[:, :-1], junctions[:, 1:]), (junctions[:-1], junctions[1:]))
    segments = np.concatenate([np.stack(pair, axis=2).reshape(-1, 2, 2) for pair in neighbours])
    draws = rng.random(len(segments))
    is_dead_end = draws > 1 - _DEAD_END_PROBABILITY
    cut_fractions = rng.uniform(*_DEAD_END_CUT_RANGE, (is_dead_end.sum(), 1))
    segments[is_dead_end, 1] += (segments[is_dead_end, 0] - segments[is_dead_end, 1]) * cut_fractions
    segments = segments[draws > _STREET_REMOVAL_PROBABILITY]
    return RoadGraph.from_linestrings(np.linspace(start, end, _STREET_VERTEX_COUNT) for start, end in segments)


def _generate_highway(size_px: int, rng: np.random.Generator) -> RoadGraph:
    """Generate a parabola that crosses the tile horizontally or vertically."""
    along_px = np.linspace(-_MARGIN_PX, size_px + _MARGIN_PX, _HIGHWAY_VERTEX_COUNT)
    offsets_px = rng.uniform(*_HIGHWAY_OFFSET_RANGE, 3) * size_px
    across_px = np.polyval(np.polyfit([0, size_px / 2, size_px], offsets_px, 2), along_px)
    is_horizontal = rng.random() < _HORIZONTAL_HIGHWAY_PROBABILITY
    xy_px = np.column_stack((along_px, across_px) if is_horizontal else (across_px, along_px))
    return RoadGraph.from_linestrings([xy_px])
