"""The ``folder`` dataset: user-supplied images with masks or graphs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import NonNegativeInt, PositiveFloat

from roadbench.datasets.cache import TileSource, load_tiles
from roadbench.datasets.discovery import group_by_benchmark, list_files
from roadbench.datasets.image_labels import LabelSettings, create_image_source, read_footprint
from roadbench.datasets.layout import NO_SPLIT, SplitFiles, classify_files
from roadbench.datasets.spatial_split import split_spatially
from roadbench.datasets.splits import SPLITS, drop_test_copies, get_tolerated_leaks, read_split
from roadbench.errors import DatasetError, format_truncated_list
from roadbench.plugin import Dataset, Splits

_LAYOUT_HINT = (
    "It must contain images/ beside masks/ or graphs/, either directly or in each of train/, test/ and optionally val/."
)
_TEST_DIRECTORY_NAMES = ("test", "testing")


class FolderSettings(LabelSettings):
    """Settings of the ``folder`` dataset."""

    pixel_size_m: PositiveFloat = 1.0
    """The pixel size of images without a georeference. Georeferenced images are resampled to it."""
    split_file: Path | None = None
    """JSON with the `train`, `validation` and `test` ids. It overrides the split directories."""
    split_seed: NonNegativeInt = 0
    """The seed of the random split, used if there are no split directories and no split file."""


class Folder(Dataset):
    """Images and labels, paired by file name."""

    settings_type = FolderSettings

    def load(self, data_dir: Path | None) -> Splits:
        if data_dir is None:
            raise DatasetError(f"The dataset folder requires --data-dir. {_LAYOUT_HINT}")
        files = _find_split_files(data_dir)
        sources = {split: self._create_sources(split_files) for split, split_files in files.items()}
        notes: tuple[str, ...] = ()
        is_seeded = False
        if self.recorded_split is not None:
            sources = _select_recorded_sources(sources, self.recorded_split)
        elif self.settings.split_file is not None:
            sources = _apply_split_file(sources, self.settings.split_file)
        elif is_seeded := sources.keys() == {"train"}:
            sources, notes = _split_by_seed(sources["train"], files["train"].images, self.settings.split_seed)
        elif "test" not in sources:
            sources["test"], notes = sources.pop("validation"), ("The validation folder serves as the test split.",)
        sources = {split: sources.get(split, []) for split in self.select_splits(SPLITS)}
        limit = self.apply_limit if self.recorded_split is None else list
        tiles = load_tiles({split: limit(sources.get(split, [])) for split in SPLITS})
        # The user did not choose a seeded split, so it is repaired instead of refused.
        tiles, leak_notes = drop_test_copies(tiles) if is_seeded else (tiles, ())
        notes = (f"From {data_dir.resolve().name}.", *notes, *leak_notes)
        return Splits(tiles["train"], tiles["validation"], tiles["test"], False, notes, get_tolerated_leaks(self))

    def _create_sources(self, files: SplitFiles) -> list[TileSource]:
        if unlabelled := [path for tile_id, path in files.images.items() if tile_id not in files.labels]:
            raise DatasetError(
                f"In {unlabelled[0].parent}, these images have no file of the same name in masks/ or graphs/: "
                f"{format_truncated_list(path.name for path in unlabelled)}. "
                f"{_format_benchmark_hint(unlabelled)}Add their labels, or remove the images."
            )
        options = self.settings.get_read_options()
        return [
            create_image_source(tile_id, path, files.labels[tile_id], self.settings.pixel_size_m, options)
            for tile_id, path in files.images.items()
        ]


def _split_by_seed(
    sources: list[TileSource], images: Mapping[str, Path], seed: int
) -> tuple[dict[str, list[TileSource]], tuple[str, ...]]:
    """Split `sources`, spatially if their `images` are georeferenced. Return the splits and the notes."""
    footprints = {tile_id: read_footprint(path) for tile_id, path in images.items()}
    ids_by_split, sources_by_id = split_spatially(footprints, seed), {source.id: source for source in sources}
    notes = [f"Split {'spatially' if any(footprints.values()) else 'at random'}, seed {seed}."]
    if unused_count := len(sources) - sum(map(len, ids_by_split.values())):
        notes.append(f"{unused_count} tiles that overlap held-out tiles were left out.")
    return {split: [sources_by_id[tile_id] for tile_id in ids] for split, ids in ids_by_split.items()}, tuple(notes)


def _apply_split_file(sources: Mapping[str, list[TileSource]], split_file: Path) -> dict[str, list[TileSource]]:
    all_sources = [source for split_sources in sources.values() for source in split_sources]
    sources_by_id = {source.id: source for source in all_sources}
    if duplicates := sorted({source.id for source in all_sources if sources_by_id[source.id] is not source}):
        raise DatasetError(
            f"split_file={split_file} is ambiguous, because these image names occur in several directories: "
            f"{format_truncated_list(duplicates)}. Rename the images."
        )
    ids_by_split = read_split(split_file)
    if unknown := [tile_id for ids in ids_by_split.values() for tile_id in ids if tile_id not in sources_by_id]:
        raise DatasetError(
            f"split_file={split_file} lists tiles that have no image: {format_truncated_list(unknown)}. "
            "Add the images, or remove the ids."
        )
    return {split: [sources_by_id[tile_id] for tile_id in ids] for split, ids in ids_by_split.items()}


def _select_recorded_sources(
    sources: Mapping[str, list[TileSource]], ids_by_split: Mapping[str, Sequence[str]]
) -> dict[str, list[TileSource]]:
    """Look up `ids_by_split`, omitting unknown ids. An id in several directories is taken from where a run took it."""
    test_directory = "test" if "test" in sources else "validation"
    directories = {
        "train": "train",
        "validation": "validation" if "validation" in sources and "test" in sources else "train",
        "test": test_directory,
    }
    selected = {}
    for split, directory in directories.items():
        candidates = {
            source.id: source for group in (*sources.values(), sources.get(directory, [])) for source in group
        }
        selected[split] = [candidates[tile_id] for tile_id in ids_by_split[split] if tile_id in candidates]
    return selected


def _format_benchmark_hint(files: list[Path]) -> str:
    name = next(iter(group_by_benchmark(files)), None)
    return f"It looks like {name}: use that name as the dataset. " if name else ""


def _find_split_files(root: Path) -> dict[str, SplitFiles]:
    """Return the splits that have images, of the shallowest labelled dataset under `root`.

    Tiles outside the split directories are the train split if there is none, or the test split of a dataset
    directory that is named ``test``.
    """
    paths = list_files(root)
    datasets = {}
    for directory, splits in (all_datasets := classify_files(root, paths)).items():
        usable = {
            split: files for split, files in splits.items() if files.images and (split != NO_SPLIT or files.labels)
        }
        if any(files.labels for files in usable.values()):
            datasets[directory] = usable
    if not datasets:
        raise DatasetError(
            f"There are no images with labels under {root}. {_format_benchmark_hint(paths)}{_LAYOUT_HINT}"
        )
    min_depth = min(len(directory.parts) for directory in datasets)
    shallowest = [directory for directory in datasets if len(directory.parts) == min_depth]
    if len(shallowest) > 1:
        raise DatasetError(
            f"There are several datasets under {root}: {format_truncated_list(shallowest)}. Pass one as --data-dir."
        )
    directory, splits = shallowest[0], datasets[shallowest[0]]
    for split, files in all_datasets[directory].items():
        if split != NO_SPLIT and files.labels and not files.images:
            raise DatasetError(f"There is no {split} directory with images in {root}, only labels. {_LAYOUT_HINT}")
    if (unsplit := splits.pop(NO_SPLIT, None)) and "train" not in splits:
        is_test = not splits and directory.resolve().name.lower() in _TEST_DIRECTORY_NAMES
        splits["test" if is_test else "train"] = unsplit
    return splits
