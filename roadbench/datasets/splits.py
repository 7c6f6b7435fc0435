"""Assigning tile ids to splits: from a JSON file, SpaceNet's pinned download, or a hash of the ids."""

import hashlib
import json
import urllib.request
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from roadbench._utils.filesystem import atomic_write
from roadbench.datasets.cache import get_cache_directory
from roadbench.errors import DatasetError, format_truncated_list
from roadbench.plugin import Dataset, Splits, Tile
from roadbench.plugin.dataset import LeakKind, find_leaks

SPLITS = ("train", "validation", "test")
REQUIRED_SPLITS = ("train", "test")

SPACENET_URL = (
    "https://raw.githubusercontent.com/htcr/sam_road/04b67c503f120ecff2b2dc5a2041ea6d300e306a/spacenet/data_split.json"
)
SPACENET_SHA256 = "ce7f3fd5256638e27e895d0a0ae7073395853a267e18a565e2919228de8654d9"

_SPACENET_FILE_NAMES = ("data_split.json", "dataset.json")
_DOWNLOAD_TIMEOUT_S = 20
_MAX_DOWNLOAD_BYTES = 2**20
_KEY_ALIASES = {"val": "validation", "valid": "validation"}
_SEEDED_FRACTION = 0.1  # Of all tiles, for each of the validation and test splits.
_VALIDATION_FRACTION = 0.12  # Of the train tiles.


def load_spacenet_split(split_file: Path | None, search_directories: Iterable[Path]) -> dict[str, list[str]]:
    """Load SpaceNet's split, downloading the published one if no local file exists.

    Parameters
    ----------
    split_file
        The file to read. If None, `search_directories`, the cache and `SPACENET_URL` are tried in that order.
    search_directories
        Directories that may contain ``data_split.json`` or ``dataset.json``.

    Returns
    -------
    dict
        The sorted chip ids of each split, in the form ``AOI_2_Vegas_230``.
    """
    cache_path = get_cache_directory() / "spacenet-split.json"
    candidates = [directory / name for directory in search_directories for name in _SPACENET_FILE_NAMES]
    path = split_file or next(filter(Path.is_file, [*candidates, cache_path]), None) or _download_split(cache_path)
    return {
        split: sorted({chip_id.replace("_img", "_") for chip_id in chip_ids})
        for split, chip_ids in read_split(path).items()
    }


def _download_split(output_path: Path) -> Path:
    advice = f"Save {SPACENET_URL} in the data directory, or pass a copy as --split-file."
    try:
        with urllib.request.urlopen(SPACENET_URL, timeout=_DOWNLOAD_TIMEOUT_S) as response:
            content = response.read(_MAX_DOWNLOAD_BYTES)
    except OSError as error:
        raise DatasetError(f"SpaceNet's split could not be downloaded ({error}). {advice}") from error
    if (checksum := hashlib.sha256(content).hexdigest()) != SPACENET_SHA256:
        raise DatasetError(f"The downloaded split has checksum {checksum}; expected {SPACENET_SHA256}. {advice}")
    with atomic_write(output_path) as temporary_path:
        temporary_path.write_bytes(content)
    return output_path


def read_split(path: Path) -> dict[str, list[str]]:
    """Read a split file, and check that no test tile is in another split.

    Parameters
    ----------
    path
        A JSON object with the lists ``train``, ``test`` and optionally ``validation`` (or ``val``, ``valid``).
        Keys are case-insensitive.

    Returns
    -------
    dict
        The tile ids of each of the three splits, in file order.
    """
    try:
        tile_ids = _parse_split(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise DatasetError(
            f"Cannot read the split file {path} ({type(error).__name__}: {error}). "
            'It must be JSON with the lists "train", "validation" and "test".'
        ) from error
    if leaked_ids := sorted({*tile_ids["train"], *tile_ids["validation"]} & {*tile_ids["test"]}):
        raise DatasetError(
            f"In {path}, these test tiles are also used for training: {format_truncated_list(leaked_ids)}. "
            "List each tile in one split only."
        )
    return tile_ids


def _parse_split(document: object) -> dict[str, list[str]]:
    if not isinstance(document, dict):
        raise ValueError(f"expected an object, got {type(document).__name__}")
    lists = {_KEY_ALIASES.get(key.lower(), key.lower()): value for key, value in document.items()}
    lists.setdefault("validation", [])
    for split in SPLITS:
        if split not in lists:
            raise ValueError(f"the key {split!r} is missing")
        if not isinstance(lists[split], list):
            raise ValueError(f"expected a list for {split!r}, got {type(lists[split]).__name__}")
    return {split: [str(tile_id).strip() for tile_id in lists[split]] for split in SPLITS}


def split_by_seed(tile_ids: Iterable[str], seed: int) -> dict[str, list[str]]:
    """Hold out 10% of `tile_ids` for testing and 10% for validation, by a hash of `seed` and each id."""
    ranked_ids = sort_by_hash(tile_ids, salt=f"{seed} ")
    count = count_seeded_held_out(len(ranked_ids))
    test, validation, train = ranked_ids[:count], ranked_ids[count : 2 * count], ranked_ids[2 * count :]
    return {"train": sorted(train), "validation": sorted(validation), "test": sorted(test)}


def count_seeded_held_out(tile_count: int) -> int:
    """Return the size of the validation split, and of the test split, in a seeded split of `tile_count` tiles."""
    if tile_count < len(SPLITS):
        raise DatasetError(f"A split needs at least three labelled images; got {tile_count}. Add more.")
    return _count_held_out(tile_count, _SEEDED_FRACTION)


def drop_test_copies(
    tiles: dict[str, list[Tile]], kinds: Sequence[LeakKind] = ("identical", "copy")
) -> tuple[dict[str, list[Tile]], tuple[str, ...]]:
    """Return `tiles` without the train and validation tiles that are leaks of `kinds`, and a note if there are any."""
    pairs = find_leaks((*tiles["train"], *tiles["validation"]), tiles["test"])
    if not (leaked := {tile for kind in kinds for tile, _ in pairs[kind]}):
        return tiles, ()
    remaining = {split: [tile for tile in split_tiles if tile not in leaked] for split, split_tiles in tiles.items()}
    return remaining, (f"{len(leaked)} tiles that repeat a test image were left out of training.",)


def get_tolerated_leaks(dataset: Dataset, *kinds: LeakKind) -> tuple[LeakKind, ...]:
    """Return `kinds` or, while `dataset` reloads a stored run's split, those that runs of format 2 did not check."""
    return kinds if dataset.recorded_split is None else ("copy", "overlap")


def hold_out_validation(splits: Splits) -> Splits:
    """Move 12% of the train tiles to the validation split.

    Tiles are selected by a hash of their ids, so every method and seed gets the same split. Tiles with roads
    are selected first.

    Parameters
    ----------
    splits
        Splits with no validation tiles and at least two train tiles.

    Returns
    -------
    Splits
        The new splits, in the original tile order, with a note that states the count.
    """
    if (train_count := len(splits.train)) < 2:
        raise DatasetError(
            f"Training needs at least two train tiles, or one and a validation tile; got {train_count}. Add more."
        )
    is_empty = {tile.id: tile.graph.is_empty for tile in splits.train}
    ranked_ids = sorted(sort_by_hash(is_empty), key=is_empty.__getitem__)
    held_out_ids = set(ranked_ids[: _count_held_out(train_count, _VALIDATION_FRACTION)])
    return replace(
        splits,
        train=[tile for tile in splits.train if tile.id not in held_out_ids],
        validation=[tile for tile in splits.train if tile.id in held_out_ids],
        notes=(*splits.notes, f"{len(held_out_ids)} of the {train_count} train tiles were set aside for validation."),
    )


def load_recorded_splits(dataset: Dataset, data_dir: Path | None, ids_by_split: Mapping[str, Sequence[str]]) -> Splits:
    """Load exactly the tiles of a stored run, whatever split `dataset` would choose today.

    Parameters
    ----------
    dataset
        The run's dataset.
    data_dir
        The value of ``--data-dir``, if any.
    ids_by_split
        The ``dataset.split`` of the run's record.

    Returns
    -------
    Splits
        The recorded tiles, in the recorded order.

    Raises
    ------
    DatasetError
        If a recorded tile is missing from the dataset.
    """
    dataset.recorded_split = ids_by_split
    splits = dataset.load(data_dir)
    tiles = {split: {tile.id: tile for tile in split_tiles} for split, split_tiles in splits.by_name.items()}
    tiles["validation"] = tiles["train"] | tiles["validation"]  # The run may have held out train tiles.
    for split in SPLITS:
        if missing_ids := [tile_id for tile_id in ids_by_split[split] if tile_id not in tiles[split]]:
            raise DatasetError(
                f"The run was trained on other tiles: data_dir={data_dir} lacks its {split} tiles "
                f"{format_truncated_list(missing_ids)}. Pass the run's --data-dir and dataset settings."
            )
    train, validation, test = ([tiles[split][tile_id] for tile_id in ids_by_split[split]] for split in SPLITS)
    return replace(
        splits, train=train, validation=validation, test=test, subset=splits.subset or len(test) < len(splits.test)
    )


def sort_by_hash(tile_ids: Iterable[str], salt: str = "") -> list[str]:
    """Order `tile_ids` pseudo-randomly, independently of their input order and of the platform."""
    return sorted(tile_ids, key=lambda tile_id: hashlib.sha256(f"{salt}{tile_id!a}".encode()).digest())


def _count_held_out(tile_count: int, fraction: float) -> int:
    return max(round(fraction * tile_count), 1)
