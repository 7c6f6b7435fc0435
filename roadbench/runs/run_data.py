"""The tiles of a run: from one dataset, or from a training dataset and the test split of another."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from roadbench.datasets.loading import load_splits
from roadbench.errors import RunError
from roadbench.plugin import Dataset, Splits
from roadbench.runs import provenance, storage
from roadbench.runs.config import build_dataset_record
from roadbench.runs.record import DatasetRecord
from roadbench.runs.training_tiles import TrainingTiles, check_test_tiles, load_training_tiles
from roadbench.runs.weights import Weights


@dataclass(frozen=True)
class DataSource:
    """A dataset with its registered name and version, and its directory."""

    name: str
    version: str
    dataset: Dataset
    data_dir: Path | None

    def get_directory_name(self) -> str | None:
        """Return the last component of `data_dir`, if there is one."""
        return self.data_dir.resolve().name if self.data_dir else None

    def load_splits(self, *, test_only: bool = False) -> Splits:
        """Load the tiles."""
        return load_splits(self.name, self.dataset, self.data_dir, test_only=test_only)

    def build_record(self, splits: Splits) -> DatasetRecord:
        """Describe `splits`, which were loaded from this source."""
        return build_dataset_record(self.name, self.version, self.dataset, splits)


@dataclass(frozen=True)
class RunData:
    """The tiles of a run, checked for leaks.

    Attributes
    ----------
    training_splits
        Its train and validation tiles are used. None if weights are tested without their training dataset.
    test_splits
        Its test tiles are used. It is `training_splits` unless there is a test dataset.
    dataset, training_dataset
        As in `Plan`.
    protocol
        The test dataset's literature protocol.
    training_tiles
        All tiles that the weights see in this run, or saw in earlier runs.
    """

    training_splits: Splits | None
    test_splits: Splits
    dataset: DatasetRecord
    training_dataset: DatasetRecord | None
    protocol: str | None
    training_tiles: list[TrainingTiles]


def load_run_data(
    training: DataSource | None, test: DataSource | None, reused: Weights | None = None, parent: Weights | None = None
) -> RunData:
    """Load the tiles of `training` and `test`, at least one of which is given.

    `reused` are weights that are not trained further, and `parent` those from which training starts. A test tile that
    either has seen raises `DatasetError`.
    """
    test_source = test or training
    assert test_source is not None
    if reused is not None and reused.published:  # No dataset trains or calibrates them.
        splits = test_source.load_splits(test_only=test is not None)
        return RunData(None, splits, test_source.build_record(splits), None, test_source.dataset.protocol, [])

    training_splits, current_tiles = None, []
    training_record = reused.record.get_training_dataset() if reused and reused.record else None
    if training is not None:
        training_splits = _load_training_splits(training, reused)
        current_tiles = [TrainingTiles.from_splits(training.name, training_splits)]
        stored_name = training_record.display_name if training_record else None
        training_record = _set_default_name(training.build_record(training_splits), stored_name)
    assert training_record is not None
    earlier_tiles = _load_earlier_tiles(reused, parent, training_splits)

    if test is None and training_splits is not None:
        test_splits, test_record = training_splits, training_record
    else:
        test_splits = test_source.load_splits(test_only=True)
        test_record = test_source.build_record(test_splits)
        if test_record.name == training_record.name:  # The heading would otherwise name "folder" twice.
            training_record = _set_default_name(training_record, training.get_directory_name() if training else None)
            test_record = _set_default_name(test_record, test_source.get_directory_name())

    weights, notes = reused or parent, list(test_record.notes)
    origins = [(entry, f"dataset={entry.dataset!r}") for entry in current_tiles]
    origins += [(entry, f"the run {weights.source} or an ancestor of it") for entry in earlier_tiles if weights]
    for entry, origin in origins:
        if entry.fingerprint != test_record.fingerprint:  # `Splits` has checked its own tiles.
            notes += check_test_tiles(entry, test_source.name, test_splits, origin)
    test_record = test_record.model_copy(update={"notes": list(dict.fromkeys(notes))})
    protocol, training_tiles = test_source.dataset.protocol, earlier_tiles + current_tiles
    if test is None:
        return RunData(training_splits, test_splits, test_record, None, protocol, training_tiles)
    pair_record = _combine_records(training_record, test_record)
    return RunData(training_splits, test_splits, pair_record, training_record, protocol, training_tiles)


def _load_training_splits(source: DataSource, reused: Weights | None) -> Splits:
    if reused is None or reused.record is None:
        return source.load_splits()
    directory = storage.get_run_directory(reused.source)
    return provenance.load_trained_splits(directory, reused.record, source.name, source.dataset, source.data_dir)


def _load_earlier_tiles(reused: Weights | None, parent: Weights | None, splits: Splits | None) -> list[TrainingTiles]:
    """Return the tiles that stored weights have seen. `splits` is this run's training dataset."""
    if (weights := reused or parent) is None or (record := weights.record) is None:
        return []
    if (tiles := load_training_tiles(storage.get_run_directory(weights.source), record)) is not None:
        return tiles
    # Earlier formats have no fine-tuning, so `splits` holds every tile if it is the run's dataset.
    if record.parent is None and splits is not None and (reused or provenance.has_same_tiles(record, splits)):
        return []
    raise RunError(
        f"The run {weights.source} has format {record.schema_version}, which does not identify its training tiles, so "
        "the test tiles cannot be checked against them. Convert it with `roadbench run --weights "
        f"{weights.source} --dataset {record.dataset.name} --data-dir DIR --out NEW`, and use NEW."
    )


def _set_default_name(record: DatasetRecord, display_name: str | None) -> DatasetRecord:
    """Return `record` with `display_name`, unless it has one."""
    return record.model_copy(update={"display_name": record.display_name or display_name})


def _combine_records(training: DatasetRecord, test: DatasetRecord) -> DatasetRecord:
    """Return `test` with the train and validation ids of `training`, and the fingerprint of the pair."""
    pair_hash = hashlib.sha256(f"{training.fingerprint} {test.fingerprint}".encode()).hexdigest()
    notes = [*test.notes, *(f"Training data: {note}" for note in training.notes)]
    if training.pixel_size_m != test.pixel_size_m:
        notes.append(f"The images are resampled from {test.pixel_size_m:g} to {training.pixel_size_m:g} m/px.")
    changes = {
        "fingerprint": pair_hash[: len(test.fingerprint)],
        "subset": training.subset or test.subset,
        "notes": notes,
        "split": training.split | {"test": test.split["test"]},
    }
    return test.model_copy(update=changes)
