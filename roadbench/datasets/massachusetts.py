"""The Massachusetts Roads benchmark, which is labelled by masks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from roadbench.datasets.base import Benchmark, EntriesBySplit, TileEntry
from roadbench.datasets.cache import TileSource
from roadbench.datasets.image_labels import MASK_LABELS_NOTE, MaskSettings, create_mask_entry
from roadbench.datasets.layout import classify_files
from roadbench.datasets.splits import SPLITS
from roadbench.plugin import Splits


class Massachusetts(Benchmark):
    """Massachusetts Roads in Mnih's layout, or repackaged with ``train`` beside ``train_labels``."""

    name, side_px, settings_type = "massachusetts", 1500, MaskSettings
    expected_counts, notes = {"train": 1108, "validation": 14, "test": 49}, (MASK_LABELS_NOTE,)
    instructions = (
        "It must contain {train,valid,test}/{sat,map}, or train beside train_labels and so on. Download it from "
        "https://www.cs.toronto.edu/~vmnih/data/, and cite Mnih's thesis (2013). It states no licence."
    )

    def list_entries(self, root: Path, files: list[Path]) -> EntriesBySplit:
        entries: dict[str, dict[str, TileEntry]] = {split: {} for split in SPLITS}
        absolute_root, options = root.resolve(), self.settings.get_read_options()
        # Classify from the grandparent, since the name of `root` or of its parent may denote the split.
        ancestor = absolute_root.parents[:2][-1]
        for splits in classify_files(ancestor, [absolute_root / path.relative_to(root) for path in files]).values():
            for split in splits.keys() & entries.keys():
                images, masks = splits[split].images, splits[split].labels
                for tile_id in sorted({*images, *masks}):
                    entry = create_mask_entry(
                        tile_id, images.get(tile_id), masks.get(tile_id), self.pixel_size_m, options
                    )
                    if not entries[split].setdefault(tile_id, entry).load_graph:
                        entries[split][tile_id] = entry
        return {split: list(entries_by_id.values()) for split, entries_by_id in entries.items()}

    def build_splits(self, sources: Mapping[str, Sequence[TileSource]]) -> Splits:
        # Some of the published train images are corrupt.
        train_sources = [replace(source, skip_if_unreadable=True) for source in sources["train"]]
        return super().build_splits({**sources, "train": train_sources})
