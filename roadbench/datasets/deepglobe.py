"""The DeepGlobe road extraction benchmark, which is labelled by masks."""

from pathlib import Path

from roadbench.datasets.base import Benchmark, EntriesBySplit, index_by_name
from roadbench.datasets.image_labels import MASK_LABELS_NOTE, MaskSettings, create_mask_entry
from roadbench.datasets.splits import SPLITS, drop_test_copies, read_split, split_by_seed
from roadbench.errors import DatasetError
from roadbench.plugin import Tile

_MASK_SUFFIX = "_mask.png"
_ID_FILE_NAMES = ("train.txt", "val.txt")
_SPLIT_SEED = 0
_SEEDED_NOTE = "DeepGlobe has no official labelled test split; this one is seeded."


class DeepGlobeSettings(MaskSettings):
    """Settings of the ``deepglobe`` dataset."""

    split_file: Path | None = None
    """JSON with the `train`, `validation` and `test` ids. By default train.txt and val.txt, or a seeded split."""


class DeepGlobe(Benchmark):
    """DeepGlobe roads. All splits come from the challenge's ``train`` directory, the only one with masks."""

    name, side_px, pixel_size_m, settings_type = "deepglobe", 1024, 0.5, DeepGlobeSettings
    instructions = (
        "It must contain train/ID_sat.jpg and train/ID_mask.png. A common mirror is Kaggle's "
        "balraj98/deepglobe-road-extraction-dataset; read the DeepGlobe challenge's terms there."
    )

    def list_entries(self, root: Path, files: list[Path]) -> EntriesBySplit:
        paths = index_by_name(files)
        masks = {name.removesuffix(_MASK_SUFFIX): path for name, path in paths.items() if name.endswith(_MASK_SUFFIX)}
        if not masks:
            return {split: [] for split in SPLITS}
        ids_by_split, note = self._select_split(root, masks)
        self.expected_counts = {split: len(tile_ids) for split, tile_ids in ids_by_split.items()}
        self.notes = (note, MASK_LABELS_NOTE)
        options = self.settings.get_read_options()
        return {
            split: [
                create_mask_entry(tile_id, image_path, masks.get(tile_id), self.pixel_size_m, options)
                for tile_id in tile_ids
                if (image_path := paths.get(f"{tile_id}_sat.jpg")) or tile_id in masks
            ]
            for split, tile_ids in ids_by_split.items()
        }

    def remove_known_leaks(self, tiles: dict[str, list[Tile]]) -> tuple[dict[str, list[Tile]], tuple[str, ...]]:
        return drop_test_copies(tiles) if self.notes[0] == _SEEDED_NOTE and not self.recorded_split else (tiles, ())

    def _select_split(self, root: Path, masks: dict[str, Path]) -> tuple[dict[str, list[str]], str]:
        """Return the ids of each split, from ``split_file``, the id files or a seed, and a note that says which."""
        if (split_file := self.settings.split_file) is not None:
            return read_split(split_file), f"Split by {split_file.name}."
        for directory in (root, next(iter(masks.values())).parent.parent):
            if all((directory / name).is_file() for name in _ID_FILE_NAMES):
                train_ids, test_ids = (_read_tile_ids(directory / name) for name in _ID_FILE_NAMES)
                return {"train": train_ids, "validation": [], "test": test_ids}, "val.txt serves as the test split."
        return split_by_seed(masks, _SPLIT_SEED), _SEEDED_NOTE


def _read_tile_ids(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig").split()
    except ValueError as error:
        raise DatasetError(f"Cannot decode {path}. Save it as UTF-8.") from error
