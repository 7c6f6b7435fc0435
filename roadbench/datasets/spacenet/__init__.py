"""SpaceNet 3 roads: the official files, converted to the papers' 400 px tiles and split."""

from functools import cache, partial
from pathlib import Path

from roadbench.datasets.base import Benchmark, EntriesBySplit, TileEntry
from roadbench.datasets.cache import ConvertedTile, TileSource
from roadbench.datasets.spacenet.chips import (
    CONVERSION_KEY,
    convert_chip,
    convert_chip_image,
    group_chips,
    parse_city,
    read_chip_frame,
    read_chip_graph,
)
from roadbench.datasets.spacenet.download import count_cached_chips, create_remote_sources
from roadbench.datasets.spacenet.grid import infer_grid_origin, read_graph_on_grid
from roadbench.datasets.splits import REQUIRED_SPLITS, SPLITS, load_spacenet_split
from roadbench.errors import DatasetError
from roadbench.formats.frame_detection import SPACENET_CHIP_PX, SPACENET_TILE_PX
from roadbench.formats.pairing import GroundTruth
from roadbench.formats.registry import LazyGraph, list_lazy_graphs
from roadbench.formats.tile_ids import normalize_tile_id
from roadbench.graph import RoadGraph
from roadbench.plugin import Settings

SPACENET_TILE_COUNTS = {"train": 2040, "validation": 127, "test": 382}


class SplitSettings(Settings):
    """Settings shared by the ``spacenet`` and ``spacenet-sat2graph`` datasets."""

    split_file: Path | None = None
    """JSON with `train`, `validation` and `test` ids. By default data_split.json in --data-dir, or the papers'."""


class SpaceNetSettings(SplitSettings):
    """Settings of the ``spacenet`` dataset."""

    bucket: str = "s3://spacenet-dataset"
    """The bucket to download from if there is no --data-dir: s3://NAME, or https://HOST/NAME for a mirror."""


class SpaceNet(Benchmark):
    """The split's chips at any depth under the data directory or, without one, in the S3 bucket."""

    name, side_px, protocol = "spacenet", SPACENET_TILE_PX, "spacenet"
    expected_counts, settings_type = SPACENET_TILE_COUNTS, SpaceNetSettings
    instructions = (
        "It must contain SpaceNet 3's files under their official names, such as "
        "SN3_roads_train_AOI_2_Vegas_PS-RGB_img1.tif and SN3_roads_train_AOI_2_Vegas_geojson_roads_img1.geojson. "
        "Without --data-dir they are downloaded (CC BY-SA 4.0) from s3://spacenet-dataset."
    )

    def list_entries(self, root: Path, files: list[Path]) -> EntriesBySplit:
        chips = group_chips((path.name, path) for path in files)
        csv_graphs = {
            normalize_tile_id(image_id): (path, graph)
            for path in reversed(files)
            if path.suffix.lower() == ".csv"
            for image_id, graph in list_lazy_graphs(path).items()
        }

        @cache
        def find_grid_origin(city: str | None) -> tuple[float, float] | None:
            return infer_grid_origin(
                [path for key, (path, _) in sorted(chips.items()) if path and parse_city(key) == city]
            )

        def find_entry(chip_id: str) -> TileEntry | None:
            label_path, image_paths = chips.get(chip_id, (None, []))
            if label_path and image_paths:
                source = TileSource(chip_id, (label_path, *image_paths), convert_chip, CONVERSION_KEY)
                return TileEntry(chip_id, partial(read_chip_graph, label_path, image_paths[0]), source)
            if (key := normalize_tile_id(chip_id)) in csv_graphs:
                return _create_csv_entry(chip_id, *csv_graphs[key], image_paths)
            if label_path is None:
                return TileEntry(chip_id) if image_paths else None
            if origin_deg := find_grid_origin(parse_city(chip_id)):
                return TileEntry(chip_id, partial(read_graph_on_grid, label_path, origin_deg))
            return TileEntry(chip_id, LazyGraph(label_path))  # Only georeferenced predictions can be scored.

        chip_ids = load_spacenet_split(self.settings.split_file, [root, root.resolve().parent])
        return {split: [entry for chip_id in chip_ids[split] if (entry := find_entry(chip_id))] for split in SPLITS}

    def find_sources(self, data_dir: Path | None) -> dict[str, list[TileSource]]:
        if data_dir is not None:
            return super().find_sources(data_dir)
        sources = {"train": [], "validation": [], **self._create_remote_sources(self.select_splits(SPLITS))}
        for split in self.select_splits(REQUIRED_SPLITS):
            if not sources[split]:
                raise DatasetError(
                    f"{self.settings.bucket} has no labelled chip of the {split} split. Check dataset.bucket."
                )
        return sources

    def load_ground_truth(self, data_dir: Path | None) -> GroundTruth:
        if data_dir is not None:
            return super().load_ground_truth(data_dir)
        splits = self.build_splits({"train": [], "validation": [], **self._create_remote_sources(("test",))})
        return self.build_ground_truth([TileEntry(tile.id, tile.get_graph) for tile in splits.test])

    def city(self, tile_id: str) -> str | None:
        return parse_city(tile_id)

    def describe_cache(self) -> str | None:
        chip_count = count_cached_chips(self.settings.bucket)
        return f"{chip_count:,} downloaded chips" if chip_count else None

    def _create_remote_sources(self, splits: tuple[str, ...]) -> dict[str, list[TileSource]]:
        chip_ids = load_spacenet_split(self.settings.split_file, [])
        requested_ids = {split: self.apply_limit(chip_ids[split]) for split in splits}
        return create_remote_sources(self.settings.bucket, requested_ids, self.confirm)


def _create_csv_entry(chip_id: str, csv_path: Path, load_graph: LazyGraph, image_paths: list[Path]) -> TileEntry:
    """Create the entry of a chip whose labels are rows of `csv_path`."""
    key = f"{CONVERSION_KEY} csv {chip_id}"
    source = TileSource(chip_id, (csv_path, *image_paths), partial(_convert_csv_chip, load_graph), key)
    return TileEntry(chip_id, partial(_read_csv_graph, load_graph), source if image_paths else None)


def _convert_csv_chip(load_graph: LazyGraph, csv_path: Path, *image_paths: Path) -> ConvertedTile:
    graph = _read_csv_graph(load_graph).to_frame(read_chip_frame(image_paths[0]))
    return ConvertedTile(convert_chip_image(*image_paths)[0], graph)


def _read_csv_graph(load_graph: LazyGraph) -> RoadGraph:
    """Read a graph of the challenge's CSV, and scale it from chip pixels to tile pixels."""
    graph = load_graph()
    return RoadGraph(graph.nodes / (SPACENET_CHIP_PX / SPACENET_TILE_PX), graph.edges)
