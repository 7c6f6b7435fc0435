"""The signatures of the tiles that a run's weights have seen, by which later runs detect leaks without the imagery."""

import base64
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Self

import numpy as np

from roadbench._utils.filesystem import hash_file, write_text
from roadbench.errors import DatasetError, RunError, format_truncated_list
from roadbench.graph import Georeference, RoadGraph
from roadbench.plugin import Splits, Tile
from roadbench.plugin.dataset import LeakKind, find_leaks
from roadbench.plugin.leaks import Footprint
from roadbench.runs.record import SCHEMA_VERSION, FrozenModel, Record, read_json_model

TRAINING_TILES_FILE = "training-tiles.json"

_PLACEHOLDER_IMAGE = np.zeros((1, 1, 3), np.uint8)
_LEAK_VERBS: dict[LeakKind, str] = {"identical": "are identical to", "copy": "are copies of", "overlap": "overlap"}


class TileSignature(FrozenModel):
    """The fields of a `Tile` that `find_leaks` compares. `texture` is the square array in base64."""

    id: str
    digest: str
    texture: str
    footprint: tuple[tuple[str, tuple[float, ...], bool], tuple[int, ...], float] | None

    @classmethod
    def from_tile(cls, tile: Tile) -> Self:
        """Compute the signature of `tile`."""
        footprint = astuple(tile.footprint) if tile.footprint else None
        texture = base64.b64encode(tile.texture.tobytes()).decode()
        return cls(id=tile.id, digest=tile.digest, texture=texture, footprint=footprint)

    def to_tile(self) -> Tile:
        """Return a tile that has this signature, and no pixels or roads."""
        tile = Tile(self.id, _PLACEHOLDER_IMAGE, RoadGraph(), digest=self.digest)
        texture = np.frombuffer(base64.b64decode(self.texture), np.int8)
        tile.texture = texture.reshape(round(texture.size**0.5), -1)
        tile.footprint = self.footprint and Footprint(Georeference(*self.footprint[0]), *self.footprint[1:])
        return tile


class TrainingTiles(FrozenModel):
    """The train and validation tiles of one dataset, identified by its registered name and its fingerprint."""

    dataset: str
    fingerprint: str
    tiles: list[TileSignature]

    @classmethod
    def from_splits(cls, dataset: str, splits: Splits) -> Self:
        """Compute the signatures of the train and validation tiles of `splits`."""
        tiles = [TileSignature.from_tile(tile) for tile in (*splits.train, *splits.validation)]
        return cls(dataset=dataset, fingerprint=splits.fingerprint, tiles=tiles)


class _TrainingTilesFile(FrozenModel):
    schema_version: int = SCHEMA_VERSION
    datasets: list[TrainingTiles]


def save_training_tiles(directory: Path, datasets: Sequence[TrainingTiles]) -> None:
    """Write `TRAINING_TILES_FILE`, with one entry per fingerprint."""
    document = _TrainingTilesFile(datasets=list({entry.fingerprint: entry for entry in datasets}.values()))
    write_text(directory / TRAINING_TILES_FILE, document.model_dump_json() + "\n")


def load_training_tiles(directory: Path, record: Record) -> list[TrainingTiles] | None:
    """Read the tiles that the run in `directory` and its ancestors used. Return None if its format has no list."""
    if (expected_hash := record.file_sha256.get(TRAINING_TILES_FILE)) is None:
        return None
    if not (path := directory / TRAINING_TILES_FILE).is_file() or hash_file(path) != expected_hash:
        raise RunError(f"{path} is missing, or does not match the hash in its record. Copy the whole run directory.")
    return read_json_model(path, _TrainingTilesFile).datasets


def check_test_tiles(training: TrainingTiles, test_dataset: str, test_splits: Splits, origin: str) -> list[str]:
    """Raise `DatasetError` if a test tile shows pixels of `training`, whose `origin` the message names.

    Within one dataset, the kinds in `Splits.tolerated_leaks` are returned as notes instead.
    """
    # The roles are swapped, because `find_leaks` reads the pixels of its first argument only.
    leaks = find_leaks(test_splits.test, [signature.to_tile() for signature in training.tiles])
    notes = []
    for kind, pairs in leaks.items():
        if not pairs:
            continue
        if training.dataset != test_dataset or kind not in test_splits.tolerated_leaks:
            names = format_truncated_list(f"{test_tile.id} = {training_tile.id}" for test_tile, training_tile in pairs)
            raise DatasetError(
                f"These test tiles {_LEAK_VERBS[kind]} train or validation tiles of {origin}: {names}. "
                "Test on other tiles."
            )
        notes.append(
            f"Some test tiles {_LEAK_VERBS[kind]} tiles that the weights have seen, which inflates the scores."
        )
    return notes
