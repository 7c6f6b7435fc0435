"""Comparison of stored runs with the installed method and today's data, for reusing, resuming and skipping them."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import numpy as np
from PIL import Image

from roadbench.datasets.discovery import check_data_directory
from roadbench.datasets.loading import load_splits
from roadbench.datasets.splits import load_recorded_splits
from roadbench.errors import DatasetError, RunError, format_truncated_list
from roadbench.formats import read_graph
from roadbench.metrics import topo
from roadbench.plotting.overlay import create_thumbnail
from roadbench.plugin import Dataset, Splits, Tile
from roadbench.runs.record import DatasetRecord, Plan, Record
from roadbench.runs.storage import IMAGE_DIRECTORY, TRUTH_DIRECTORY

_FIRST_SOURCE_FINGERPRINT_FORMAT = 3  # Earlier formats hashed the converted pixels and graphs.
_PLAN_FIELDS = (
    *("method.name", "method.version", "method.preset", "method.changes"),
    *("seed", "budget_s", "budget_flop", "weights_from", "processes"),
)
_RECORDED_SPLIT_NOTE = "Split as in the run whose weights are reused."
_COMPARISON_SIDE_PX = 64
_MAX_MEAN_GREY_DIFFERENCE = 2.0  # Of 255. JPEG noise averages out to below 1 at `_COMPARISON_SIDE_PX`.
_MIN_MEAN_TRUTH_F1 = 0.8  # Tracing of masks and clipping differ between releases; other tiles score far lower.


def list_plan_differences(stored: Plan, plan: Plan, splits: Splits | None = None) -> list[str]:
    """Describe each field in which `stored` specifies another run than `plan`, which trains on `splits`."""
    values: dict[str, Sequence[object]] = {
        field: (attrgetter(field)(stored), attrgetter(field)(plan)) for field in _PLAN_FIELDS
    }
    values["init_from"] = tuple(run.parent and run.parent.weights_sha256 for run in (stored, plan))
    if not has_same_data(stored, plan.dataset, splits):
        values["dataset.fingerprint"] = (stored.dataset.fingerprint, plan.dataset.fingerprint)
    return [f"{field} was {old!r} and is now {new!r}" for field, (old, new) in values.items() if old != new]


def has_same_data(stored: Plan, dataset: DatasetRecord, splits: Splits | None) -> bool:
    """Return whether `stored` has the tiles of a run that records `dataset` and trains on `splits`."""
    if stored.dataset.fingerprint == dataset.fingerprint:
        return True
    if splits is None or stored.training_dataset is not None or dataset.fingerprint != splits.fingerprint:
        return False  # A pair of datasets has only one rule for its fingerprint.
    return has_same_tiles(stored, splits)


def has_same_tiles(stored: Plan, splits: Splits) -> bool:
    """Return whether `splits` is the training dataset of `stored`, by the fingerprint of its format."""
    fingerprint = stored.get_training_dataset().fingerprint
    return fingerprint == splits.fingerprint or (
        _has_content_fingerprint(stored) and fingerprint == splits.content_fingerprint
    )


def _has_content_fingerprint(stored: Plan) -> bool:
    """Return whether the fingerprint of `stored` depends on the libraries and the release that converted its tiles."""
    return stored.schema_version < _FIRST_SOURCE_FINGERPRINT_FORMAT


def load_trained_splits(directory: Path, record: Record, name: str, dataset: Dataset, data_dir: Path | None) -> Splits:
    """Load the tiles that the run in `directory` used, or raise `RunError` if the dataset `name` has other tiles.

    Weights from other data may have been trained on the dataset's test tiles. In formats 1 and 2 the fingerprint often
    cannot be recomputed, and the split may have followed another rule. Such a run therefore gets its recorded split,
    and its stored test images (in format 1, its true graphs) identify the data.
    """
    stored = record.get_training_dataset()
    if _has_content_fingerprint(record) or _RECORDED_SPLIT_NOTE in stored.notes:
        if data_dir is not None:
            check_data_directory(data_dir)
        try:
            splits = load_recorded_splits(dataset, data_dir, stored.split)
        except DatasetError as error:
            raise RunError(f"Cannot load the tiles of weights={directory}. {error}") from error
        notes = tuple(dict.fromkeys((*stored.notes, *splits.notes, _RECORDED_SPLIT_NOTE)))
        splits = replace(splits, subset=splits.subset or stored.subset, notes=notes)
    else:
        splits = load_splits(name, dataset, data_dir)
    if has_same_tiles(record, splits):
        return splits
    difference: str | None = f"fingerprint {stored.fingerprint}; got {splits.fingerprint}"
    if _has_content_fingerprint(record) and (stored.name, stored.pixel_size_m) == (name, splits.test[0].pixel_size_m):
        difference = _compare_stored_test_tiles(directory, splits.test)
    if difference is not None:
        raise RunError(
            f"weights={directory} was trained on other tiles ({stored.name}, {difference}). "
            "To score it on these tiles, pass them as --test-dataset and --test-data-dir."
        )
    return splits


def _compare_stored_test_tiles(directory: Path, tiles: Sequence[Tile]) -> str | None:
    """Describe how `tiles` differ from the test tiles of the run in `directory`, or return None if they agree."""
    image_paths = {tile: directory / IMAGE_DIRECTORY / f"{tile.id}.jpg" for tile in tiles}
    truth_paths = {tile: directory / TRUTH_DIRECTORY / f"{tile.id}.json" for tile in tiles}
    if all(map(Path.is_file, image_paths.values())):
        other_ids = [tile.id for tile, path in image_paths.items() if not _matches_thumbnail(tile, path)]
        return f"whose test images differ: {format_truncated_list(other_ids)}" if other_ids else None
    if all(map(Path.is_file, truth_paths.values())):
        scores = [topo(read_graph(path), tile.unclipped_graph).f1 for tile, path in truth_paths.items()]
        return "whose test labels differ" if np.mean(scores) < _MIN_MEAN_TRUTH_F1 else None
    return f"with another fingerprint, and no {IMAGE_DIRECTORY}/ or {TRUTH_DIRECTORY}/ to compare"


def _matches_thumbnail(tile: Tile, path: Path) -> bool:
    with Image.open(path, formats=["JPEG"]) as stored_image:
        stored, current = (
            np.asarray(image.convert("L").resize((_COMPARISON_SIDE_PX,) * 2, Image.Resampling.BOX), float)
            for image in (stored_image, create_thumbnail(tile.image))
        )
    return bool(np.abs(stored - current).mean() <= _MAX_MEAN_GREY_DIFFERENCE)
