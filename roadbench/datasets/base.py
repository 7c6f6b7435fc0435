"""The base class of published benchmarks: file lookup, subset detection and label-only loading."""

import logging
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

from roadbench.datasets.cache import TileSource, load_tiles
from roadbench.datasets.discovery import check_data_directory, group_by_benchmark, list_files, summarize_files
from roadbench.datasets.splits import REQUIRED_SPLITS, SPLITS, get_tolerated_leaks
from roadbench.errors import DatasetError, format_truncated_list
from roadbench.formats.pairing import GroundTruth
from roadbench.graph import RoadGraph
from roadbench.plugin import Dataset, Splits, Tile

_MAX_PARENT_FILE_COUNT = 50_000
# The parent is searched only from these directories: the siblings of any other may be unrelated copies of the data.
_LAYOUT_DIRECTORY_PATTERN = re.compile(
    r"(train|val|valid|test)(_labels|sat)?|in.domain.test|out.of.domain|imagery|graphs|ps-rgb|rgb-pansharpen|geojson.*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class TileEntry:
    """A tile on disk.

    Attributes
    ----------
    load_graph
        Reads `Tile.graph`; None if the tile has imagery but no labels.
    source
        None if the imagery or the labels are missing.
    load_unclipped_graph
        Reads `Tile.unclipped_graph`; None if the dataset's graphs are not clipped.
    """

    id: str
    load_graph: Callable[[], RoadGraph] | None = None
    source: TileSource | None = None
    load_unclipped_graph: Callable[[], RoadGraph] | None = None


EntriesBySplit = Mapping[str, Sequence[TileEntry]]


class Benchmark(Dataset):
    """A dataset with a published layout and split.

    Attributes
    ----------
    name
        The registered dataset name.
    instructions
        The expected layout, download location and licence, appended to error messages.
    side_px
        The side of a test tile.
    expected_counts
        The tile count of each complete split. Splits without a fixed count are omitted.
    notes
        Added to the record of every run.
    """

    name: ClassVar[str]
    instructions: ClassVar[str]
    side_px: ClassVar[int]
    pixel_size_m: ClassVar[float] = 1.0
    expected_counts: Mapping[str, int]
    notes: tuple[str, ...] = ()

    @abstractmethod
    def list_entries(self, root: Path, files: list[Path]) -> EntriesBySplit:
        """Assign the benchmark's `files` under `root` to the three splits."""

    def load(self, data_dir: Path | None) -> Splits:
        return self.build_splits(self.find_sources(data_dir))

    def find_sources(self, data_dir: Path | None) -> dict[str, list[TileSource]]:
        """Locate each split's imagery without reading it. Raise `DatasetError` if a required split has none."""
        required_splits = self.select_splits(REQUIRED_SPLITS)
        entries = self._find_entries(data_dir, partial(_has_imagery, required_splits))
        entries = {split: entries[split] if split in self.select_splits(SPLITS) else [] for split in SPLITS}
        sources = {split: [entry.source for entry in entries[split] if entry.source] for split in SPLITS}
        _warn_unlabelled([entry for split in SPLITS for entry in entries[split]])
        for split in required_splits:
            if not sources[split]:
                count = len(_select_labelled(entries[split]))
                content = f"{count} tiles with labels but no imagery" if count else "no labelled tile"
                raise DatasetError(f"{data_dir} contains {content} of {self.name}'s {split} split. {self.instructions}")
        return sources

    def build_splits(self, sources: Mapping[str, Sequence[TileSource]]) -> Splits:
        """Load at most `limit` tiles of each split, and mark the result as a subset if any are missing."""
        tiles = load_tiles({split: self.apply_limit(split_sources) for split, split_sources in sources.items()})
        tile_counts = {split: len(tiles[split]) for split in self.select_splits(SPLITS)}
        is_subset, notes = self._detect_subset(tile_counts)
        tiles, leak_notes = self.remove_known_leaks(tiles)
        # Removing overlapping tiles from a published split would make the scores incomparable with the papers'.
        tolerated_leaks = get_tolerated_leaks(self, "overlap")
        notes = (*notes, *leak_notes)
        return Splits(tiles["train"], tiles["validation"], tiles["test"], is_subset, notes, tolerated_leaks)

    def remove_known_leaks(self, tiles: dict[str, list[Tile]]) -> tuple[dict[str, list[Tile]], tuple[str, ...]]:
        """Return `tiles` without published duplicates of test images, and notes. `Splits` rejects any that remain."""
        return tiles, ()

    def load_ground_truth(self, data_dir: Path | None) -> GroundTruth:
        entries = self._find_entries(data_dir, lambda entries: bool(_select_labelled(entries["test"])))["test"]
        _warn_unlabelled(entries)
        if not (test_entries := _select_labelled(entries)):
            raise DatasetError(f"{data_dir} contains no labels of {self.name}'s test split. {self.instructions}")
        return self.build_ground_truth(self.apply_limit(test_entries))

    def build_ground_truth(self, test_entries: Sequence[TileEntry]) -> GroundTruth:
        """Wrap `test_entries` for scoring. Their graphs are read only up to the first that has a road."""
        is_subset, notes = self._detect_subset({"test": len(test_entries)})
        graphs = {entry.id: entry.load_graph for entry in test_entries if entry.load_graph}
        if all(load_graph().is_empty for load_graph in graphs.values()):
            raise DatasetError(f"The {len(graphs)} test tiles of {self.name} have no road. Check their label files.")
        unclipped = {entry.id: entry.load_unclipped_graph for entry in test_entries if entry.load_unclipped_graph}
        return GroundTruth(
            graphs, self.pixel_size_m, self.side_px, subset=is_subset, notes=notes, unclipped_graphs=unclipped
        )

    def _detect_subset(self, tile_counts: Mapping[str, int]) -> tuple[bool, tuple[str, ...]]:
        """Return whether `tile_counts` differs from `expected_counts`, and the notes for the record."""
        counts = {split: count for split, count in tile_counts.items() if split in self.expected_counts}
        if all(count == self.expected_counts[split] for split, count in counts.items()):
            return False, self.notes
        summary = ", ".join(f"{count} of {self.expected_counts[split]} {split}" for split, count in counts.items())
        return True, (f"A subset of the benchmark: {summary} tiles.", *self.notes)

    def _find_entries(self, data_dir: Path | None, is_sufficient: Callable[[EntriesBySplit], bool]) -> EntriesBySplit:
        """Search `data_dir`, and then its parent if `data_dir` is an insufficient subdirectory of the layout."""
        if data_dir is None:
            raise DatasetError(f"The dataset {self.name} requires --data-dir. {self.instructions}")
        check_data_directory(data_dir)
        files_by_benchmark = group_by_benchmark(list_files(data_dir))
        if self.name not in files_by_benchmark:
            hint = ""
            if other_name := next(iter(files_by_benchmark), None):
                hint = (
                    f"It looks like {other_name} ({summarize_files(files_by_benchmark[other_name])}): use that name. "
                )
            raise DatasetError(f"There are no files of {self.name} under {data_dir}. {hint}{self.instructions}")
        files = files_by_benchmark[self.name]
        entries = self.list_entries(data_dir, files)
        if not is_sufficient(entries) and _LAYOUT_DIRECTORY_PATTERN.fullmatch(data_dir.resolve().name):
            parent = data_dir.resolve().parent
            parent_files = group_by_benchmark(list_files(parent, _MAX_PARENT_FILE_COUNT)).get(self.name, [])
            if len(parent_files) > len(files):
                parent_entries = self.list_entries(parent, parent_files)
                return parent_entries if is_sufficient(parent_entries) else entries
        return entries


def _select_labelled(entries: Sequence[TileEntry]) -> list[TileEntry]:
    return [entry for entry in entries if entry.load_graph]


def _warn_unlabelled(entries: Sequence[TileEntry]) -> None:
    if tile_ids := [entry.id for entry in entries if not entry.load_graph]:
        logging.getLogger("roadbench").warning(
            "Skipping %d tiles that have imagery but no labels: %s.", len(tile_ids), format_truncated_list(tile_ids)
        )


def _has_imagery(splits: Sequence[str], entries: EntriesBySplit) -> bool:
    return all(any(entry.source for entry in entries[split]) for split in splits)


def index_by_name(files: Sequence[Path]) -> dict[str, Path]:
    """Map each lower-case file name to its first path. Files of one name must have the same size."""
    paths_by_name: dict[str, Path] = {}
    for path in files:
        if (first := paths_by_name.setdefault(path.name.lower(), path)).stat().st_size != path.stat().st_size:
            raise DatasetError(
                f"These files have the same name but different sizes: {format_truncated_list([first, path])}. "
                "Pass a --data-dir that contains only one of them."
            )
    return paths_by_name
