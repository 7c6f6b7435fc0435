"""The benchmarks in Sat2Graph's format: PNG tiles and adjacency pickles at 1 m/px."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from roadbench.datasets.base import Benchmark, EntriesBySplit, TileEntry, index_by_name
from roadbench.datasets.cache import ConvertedTile, TileSource
from roadbench.datasets.discovery import CITYSCALE_TILE_COUNT, get_globalscale_set
from roadbench.datasets.image_labels import read_pixels
from roadbench.datasets.spacenet import SPACENET_TILE_COUNTS, SplitSettings
from roadbench.datasets.spacenet.chips import parse_city
from roadbench.datasets.splits import SPLITS, drop_test_copies, load_spacenet_split
from roadbench.formats import read_graph
from roadbench.formats.frame_detection import AS_IS, FLIPPED, SPACENET_TILE_PX, apply_frame
from roadbench.formats.pairing import GroundTruth
from roadbench.graph import RoadGraph
from roadbench.graph.clipping import clip_graph
from roadbench.plugin import Settings, Tile

_DOWNLOAD_INSTRUCTIONS = (
    "Download it through github.com/songtaohe/Sat2Graph or https://cloud.tsinghua.edu.cn/d/d32cb7d4b19046ed9a42/. "
    "Sat2Graph allows only non-commercial academic use."
)
# Global-Scale numbers its train, validation and in-domain test regions consecutively.
_FIRST_VALIDATION_NUMBER, _FIRST_TEST_NUMBER = 2375, 2714
_REGION_SIDE_PX = 2048
_GLOBALSCALE_TEST_COUNTS = {"in-domain": 624, "out-of-domain": 130}


class Sat2GraphSettings(SplitSettings):
    """Settings of the ``spacenet-sat2graph`` dataset."""

    labels: Literal["gt_graph", "gt_graph_dense"] = "gt_graph"
    """The ground-truth graphs: SAM-Road scores against gt_graph, and DeH4R against gt_graph_dense."""


class SpaceNetSat2Graph(Benchmark):
    """SpaceNet as preprocessed by Sat2Graph. Its graphs are stored with the y axis flipped."""

    name, side_px, protocol = "spacenet-sat2graph", SPACENET_TILE_PX, "spacenet"
    expected_counts, settings_type = SPACENET_TILE_COUNTS, Sat2GraphSettings
    instructions = f"It must contain RGB_1.0_meter/ID__rgb.png and ID__gt_graph.p. {_DOWNLOAD_INSTRUCTIONS}"

    def city(self, tile_id: str) -> str | None:
        return parse_city(tile_id)

    def list_entries(self, root: Path, files: list[Path]) -> EntriesBySplit:
        paths = index_by_name(files)
        names = ("rgb.png", f"{self.settings.labels}.p")
        tile_ids = load_spacenet_split(self.settings.split_file, [files[0].parent, root, root.resolve().parent])
        return {
            split: [
                _create_entry(tile_id, image_path, label_path, FLIPPED, self.side_px)
                for tile_id in tile_ids[split]
                for image_path, label_path in [[paths.get(f"{tile_id}__{name}".lower()) for name in names]]
                if image_path or label_path
            ]
            for split in SPLITS
        }


class CityScale(Benchmark):
    """City-Scale, split by Sat2Graph's rule on the region number."""

    name, side_px, protocol = "cityscale", _REGION_SIDE_PX, "cityscale"
    expected_counts = {"train": 144, "validation": 9, "test": 27}  # noqa: RUF012
    instructions = f"It must contain 20cities/region_N_sat.png and region_N_graph_gt.pickle. {_DOWNLOAD_INSTRUCTIONS}"

    def list_entries(self, root: Path, files: list[Path]) -> EntriesBySplit:
        paths, entries = index_by_name(files), {split: list[TileEntry]() for split in SPLITS}
        for number in range(CITYSCALE_TILE_COUNT):
            split = "train" if number % 10 < 8 else "validation" if number % 20 == 18 else "test"
            if entry := _find_region(paths, number, str(number), split):
                entries[split].append(entry)
        return entries


class GlobalScaleSettings(Settings):
    """Settings of the ``globalscale`` dataset."""

    test_set: Literal["in-domain", "out-of-domain"] = "in-domain"
    """The test set to score."""


class GlobalScale(Benchmark):
    """Global-Scale. ``train`` contains all three splits; ``val`` and ``in-domain-test`` are copies numbered from 0."""

    name, side_px, protocol, settings_type = "globalscale", _REGION_SIDE_PX, "cityscale", GlobalScaleSettings
    instructions = (
        "It must contain train/, val/, in-domain-test/ and out_of_domain/, with region_N_sat.png and "
        "region_N_graph_gt.pickle. To score out_of_domain/, pass --set dataset.test_set=out-of-domain. "
        "Download it from https://pan.baidu.com/s/18HFMWV1VESFxZg25nCH4kw?pwd=fnku. "
        "It states no licence; its imagery is Google's and its labels are OpenStreetMap's."
    )

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self._is_in_domain = settings.test_set == "in-domain"
        self.expected_counts = {
            "train": _FIRST_VALIDATION_NUMBER,
            "validation": _FIRST_TEST_NUMBER - _FIRST_VALIDATION_NUMBER,
            "test": _GLOBALSCALE_TEST_COUNTS[settings.test_set],
        }

    def list_entries(self, root: Path, files: list[Path]) -> EntriesBySplit:
        set_names = ("train", "validation", "in-domain", "out-of-domain")
        files_by_set: dict[str, list[Path]] = {name: [] for name in set_names}
        for path in files:
            files_by_set[get_globalscale_set(path)].append(path)
        combined, validation, in_domain, out_of_domain = map(index_by_name, files_by_set.values())
        return {
            "train": self._list_split("train", 0, combined, {}),
            "validation": self._list_split("validation", _FIRST_VALIDATION_NUMBER, combined, validation),
            "test": self._list_split("test", _FIRST_TEST_NUMBER, combined, in_domain)
            if self._is_in_domain
            else self._list_split("test", 0, out_of_domain, {}),
        }

    def _list_split(
        self, split: str, first_number: int, paths: Mapping[str, Path], copy_paths: Mapping[str, Path]
    ) -> list[TileEntry]:
        """Look up each region in `paths`, then in `copy_paths` under either numbering. Prefer one with imagery."""
        entries = []
        for index in range(self.expected_counts[split]):
            number = first_number + index
            lookups = ((paths, number), (copy_paths, number), (copy_paths, index))
            if candidates := [entry for lookup in lookups if (entry := _find_region(*lookup, str(number), split))]:
                entries.append(min(candidates, key=lambda entry: (entry.source is None, entry.load_graph is None)))
        return entries

    def remove_known_leaks(self, tiles: dict[str, list[Tile]]) -> tuple[dict[str, list[Tile]], tuple[str, ...]]:
        return drop_test_copies(tiles, ("identical",) if self.recorded_split else ("identical", "copy"))

    def load_ground_truth(self, data_dir: Path | None) -> GroundTruth:
        truth = super().load_ground_truth(data_dir)
        aliases = {tile_id: str(int(tile_id) - _FIRST_TEST_NUMBER) for tile_id in truth.graphs if self._is_in_domain}
        return replace(truth, aliases=aliases)


def _find_region(paths: Mapping[str, Path], file_number: int, tile_id: str, split: str) -> TileEntry | None:
    """Return the entry for the files ``region_{file_number}_*``, or None if there are none."""
    prefix = f"region_{file_number}_"
    # The papers train on the refined graphs and test on the original OpenStreetMap ones.
    refined_path = None if split == "test" else paths.get(f"{prefix}refine_gt_graph.p")
    label_path = refined_path or paths.get(f"{prefix}graph_gt.pickle")
    image_path = paths.get(f"{prefix}sat.png") or paths.get(f"{prefix}sat.jpg")
    return _create_entry(tile_id, image_path, label_path, AS_IS, _REGION_SIDE_PX) if image_path or label_path else None


def _create_entry(
    tile_id: str, image_path: Path | None, label_path: Path | None, frame: str, side_px: int
) -> TileEntry:
    if label_path is None:
        return TileEntry(tile_id)
    source = None
    if image_path is not None:
        source = TileSource(tile_id, (image_path, label_path), partial(_convert_tile, frame), f"sat2graph 2 {frame}")
    load_graph = partial(_read_clipped_labels, frame, label_path, image_path, side_px)
    return TileEntry(tile_id, load_graph, source, partial(_read_labels, frame, label_path))


def _read_labels(frame: str, label_path: Path) -> RoadGraph:
    return apply_frame(read_graph(label_path, pixel_size_m=1.0), frame)


def _read_clipped_labels(frame: str, label_path: Path, image_path: Path | None, side_px: int) -> RoadGraph:
    """Read labels clipped to their image or, if it is missing, to the published `side_px`."""
    width_px = height_px = side_px
    if image_path is not None:
        from PIL import Image  # It reads a header without the start-up time of GDAL.

        with suppress(OSError), Image.open(image_path, formats=("PNG", "JPEG")) as image:
            width_px, height_px = image.size
    return clip_graph(_read_labels(frame, label_path), (0, 0, width_px, height_px))


def _convert_tile(frame: str, image_path: Path, label_path: Path) -> ConvertedTile:
    image, graph = read_pixels(image_path), _read_labels(frame, label_path)
    return ConvertedTile(image, clip_graph(graph, (0, 0, image.shape[1], image.shape[0])), graph)
