"""The RoadTracer benchmark: imagery in 4096 px tiles, and one graph per city with its origin at the city centre."""

import re
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from pathlib import Path

import numpy as np

from roadbench._utils.filesystem import create_temporary_memmap
from roadbench.datasets.base import Benchmark, EntriesBySplit, TileEntry, index_by_name
from roadbench.datasets.cache import ConvertedTile, TileSource, ensure_temporary_directory
from roadbench.datasets.image_labels import read_pixels
from roadbench.errors import DatasetError
from roadbench.formats import read_graph
from roadbench.formats.pairing import GroundTruth
from roadbench.formats.tile_ids import normalize_tile_id
from roadbench.graph import RoadGraph
from roadbench.graph.clipping import clip_graph

TILE_PX = 4096
TRAIN_CITIES = (
    *("atlanta", "austin", "baltimore", "columbus", "dallas", "dc", "houston", "indianapolis", "london", "louisville"),
    *("miami", "milwaukee", "minneapolis", "nashville", "orlando", "philadelphia", "phoenix", "portland"),
    *("san antonio", "san jose", "seattle", "sf", "st louis", "tampa", "vegas"),
)
_CENTRED_TEST_CITIES = (
    *("amsterdam", "denver", "kansas city", "la", "montreal", "new york", "paris", "pittsburgh", "saltlakecity"),
    *("san diego", "tokyo", "toronto", "vancouver"),
)
TEST_WINDOWS = {"boston": (1, -1), "chicago": (-1, -2), **dict.fromkeys(_CENTRED_TEST_CITIES, (-1, -1))}
"""The (x, y) index of the top-left tile of each test city's window of 2 x 2 tiles."""

_PIXEL_SIZE_M = 0.6
_IMAGE_NAME_PATTERN = re.compile(r"(.+?)_(-?\d+)_(-?\d+)(?:_sat)?\.png")
_WINDOW_DIRECTORIES = ("testsat", "imagery_8192")  # These hold each test window as a single image.


class RoadTracer(Benchmark):
    """RoadTracer's cities. A train tile is one imagery tile; a test tile is one city's window."""

    name, side_px, pixel_size_m, protocol = "roadtracer", 2 * TILE_PX, _PIXEL_SIZE_M, "vecroad"
    window_px = (0, 0, side_px, side_px)
    expected_counts = {"test": len(TEST_WINDOWS)}  # noqa: RUF012
    instructions = (
        "It must contain imagery/CITY_X_Y_sat.png and graphs/CITY.graph. Its imagery is Google's and may not be "
        "redistributed: download it with your API key through github.com/mitroadmaps/roadtracer. "
        "Its labels are OpenStreetMap's."
    )

    def list_entries(self, root: Path, files: list[Path]) -> EntriesBySplit:
        graph_paths = _index_graphs(files)
        image_paths = {
            (normalize_tile_id(match[1]), int(match[2]), int(match[3])): path
            for path in reversed(files)  # The shallowest duplicate takes precedence.
            if (match := _IMAGE_NAME_PATTERN.fullmatch(path.name.lower())) and "mask" not in path.parent.name.lower()
        }
        train = [
            _create_entry(f"{city}_{x}_{y}", [image_path], graph_paths[city_key], (x, y), tiles_per_side=1)
            for city in TRAIN_CITIES
            for (city_key, x, y), image_path in sorted(image_paths.items())
            if city_key == normalize_tile_id(city) and city_key in graph_paths
        ]
        # The train tile count is not fixed, but each missing city lacks at least one tile.
        if missing_city_count := len(TRAIN_CITIES) - len({self.city(entry.id) for entry in train}):
            self.expected_counts = {**self.expected_counts, "train": len(train) + missing_city_count}
        test = []
        for city, (x, y) in sorted(TEST_WINDOWS.items()):
            if graph_path := graph_paths.get(city_key := normalize_tile_id(city)):
                quadrants = [image_paths.get((city_key, x + dx, y + dy)) for dy, dx in product((0, 1), (0, 1))]
                images = _find_window_images(graph_path, city_key)[:1]
                images = images or [path for path in quadrants if path and all(quadrants)]
                test.append(_create_entry(city, images, graph_path, (x, y), tiles_per_side=2))
        return {"train": train, "validation": [], "test": test}

    def city(self, tile_id: str) -> str | None:
        return tile_id.partition("_")[0]

    def load_ground_truth(self, data_dir: Path | None) -> GroundTruth:
        origins_px = {city: (x * TILE_PX, y * TILE_PX) for city, (x, y) in TEST_WINDOWS.items()}
        return replace(super().load_ground_truth(data_dir), origins_px=origins_px)


def _index_graphs(files: list[Path]) -> dict[str, Path]:
    """Index label files by normalized city name. Predictions share their suffix, so ``graphs/`` takes precedence."""
    paths = [path for path in files if path.suffix.lower() == ".graph"]
    paths = [path for path in paths if path.resolve().parent.name.lower() == "graphs"] or paths
    return {normalize_tile_id(path.stem): path for path in index_by_name(paths).values()}


def _find_window_images(graph_path: Path, city_key: str) -> list[Path]:
    root = graph_path.resolve().parent.parent
    paths = (path for name in _WINDOW_DIRECTORIES for path in (root / name).glob("*.png"))
    return [path for path in paths if normalize_tile_id(path.stem) == city_key]


def _create_entry(
    tile_id: str, image_paths: list[Path], graph_path: Path, top_left_index: tuple[int, int], tiles_per_side: int
) -> TileEntry:
    square_px = (top_left_index[0] * TILE_PX, top_left_index[1] * TILE_PX, tiles_per_side * TILE_PX)
    convert = partial(_convert_tile, square_px)
    source = TileSource(tile_id, (graph_path, *image_paths), convert, f"roadtracer 1 {square_px}", _PIXEL_SIZE_M)
    return TileEntry(tile_id, partial(_read_tile_graph, square_px, graph_path), source if image_paths else None)


@lru_cache(maxsize=1)
def _read_city_graph(path: Path, ctime_ns: int) -> RoadGraph:
    """Read a city once for its consecutive tiles. `ctime_ns` invalidates the cache when the file changes."""
    return read_graph(path, pixel_size_m=1.0)


def _read_tile_graph(square_px: tuple[int, int, int], path: Path) -> RoadGraph:
    """Clip the city graph at `path` to `square_px` (left, top, side), in metres from the square's corner."""
    left_px, top_px, side_px = square_px
    graph = _read_city_graph(path, path.stat().st_ctime_ns).transformed(offset=(-left_px, -top_px))
    return clip_graph(graph, (0, 0, side_px, side_px)).transformed(_PIXEL_SIZE_M)


def _convert_tile(square_px: tuple[int, int, int], graph_path: Path, *image_paths: Path) -> ConvertedTile:
    """Assemble a tile from one image, or from four quadrants in row-major order."""
    side_px = square_px[2]
    part_px = side_px if len(image_paths) == 1 else side_px // 2
    mosaic = create_temporary_memmap((side_px, side_px, 3), np.uint8, ensure_temporary_directory())
    for path, (top, left) in zip(image_paths, product((0, part_px), (0, part_px)), strict=False):
        if (pixels := read_pixels(path)).shape[:2] != (part_px, part_px):
            raise DatasetError(
                f"{path} is {pixels.shape[1]} x {pixels.shape[0]} px; expected {part_px} x {part_px} px. "
                "Download it again."
            )
        mosaic[top : top + part_px, left : left + part_px] = pixels
    return ConvertedTile(mosaic, _read_tile_graph(square_px, graph_path))
