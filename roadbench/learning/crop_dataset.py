"""Augmented crops as a torch dataset, for a user's own training loop."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from torch.utils.data._utils.collate import default_collate_fn_map

from roadbench.errors import DatasetError, SettingsError
from roadbench.graph import RoadGraph
from roadbench.graph.clipping import clip_graph
from roadbench.learning.data import Batches, Labeller, Labels, road_mask
from roadbench.learning.settings import SupervisedSettings
from roadbench.plugin import Tile

_AUGMENTATION_SETTINGS = ("road_crops", "free_rotation", "scale_jitter", "zoom")


def _collate_graphs(graphs: Sequence[RoadGraph], **_: Any) -> list[RoadGraph]:
    return list(graphs)


# This is torch's documented way to extend `default_collate`. Graphs differ in size, so they cannot be stacked.
default_collate_fn_map[RoadGraph] = _collate_graphs


class CropDataset(Dataset[dict[str, Any]]):
    """Randomly positioned, rotated, flipped and scaled crops of tiles, as the built-in methods are trained on.

    A sample has ``image``, (3, crop_px, crop_px) float32 in 0..1; ``mask``, (1, crop_px, crop_px) float32 road
    coverage in 0..1; and ``graph``, a `RoadGraph` in the crop's pixels. A `DataLoader` stacks the tensors and lists the
    graphs.

    A sample depends only on `seed`, its index, the distributed rank, and how often that index has been read. Every
    epoch therefore has new samples, and the same ones with any number of workers.

    Parameters
    ----------
    tiles
        The tiles to crop, such as ``load_dataset(...).train``.
    crop_px
        The side of a sample. A smaller tile is padded with black.
    sample_count
        The length of an epoch. By default, as many crops as have the area of `tiles`.
    seed
        The random seed.
    road_width_px
        The width of roads in ``mask``.
    labeller
        Maps a crop's roads, in pixels, and its shape to named arrays, which replace ``mask``.
    include_graph
        Whether samples have ``graph``. Without it they hold only tensors.
    **augmentation
        ``road_crops``, ``free_rotation``, ``scale_jitter`` and ``zoom``, as in `SupervisedSettings`.
    """

    def __init__(
        self,
        tiles: Sequence[Tile],
        crop_px: int = 256,
        *,
        sample_count: int | None = None,
        seed: int = 0,
        road_width_px: float = 5.0,
        labeller: Labeller | None = None,
        include_graph: bool = True,
        **augmentation: float,
    ) -> None:
        if not isinstance(tiles, Sequence) or not tiles:
            raise DatasetError("tiles must be a non-empty sequence of Tile, such as load_dataset(...).train.")
        if unknown_names := sorted(augmentation.keys() - set(_AUGMENTATION_SETTINGS)):
            raise SettingsError(f"CropDataset has no parameter {unknown_names[0]!r}.")
        for name, value, minimum in (("crop_px", crop_px, 1), ("sample_count", sample_count, 1), ("seed", seed, 0)):
            if value is not None and not (isinstance(value, int | np.integer) and value >= minimum):
                raise SettingsError(f"{name} must be an integer of at least {minimum}; got {value!r}.")
        settings = SupervisedSettings.resolve({"road_width_px": road_width_px, **augmentation}, "CropDataset")
        # The limits of `crop_px` in the settings are those of the built-in networks.
        settings = settings.model_copy(update={"crop_px": crop_px})
        self._batches = Batches(tiles, settings, labeller or partial(_create_mask, road_width_px), seed)
        self._include_graph = include_graph
        self._rank = torch.distributed.get_rank() if _is_distributed() else 0
        sample_count = sample_count or math.ceil(sum(math.prod(tile.image.shape[:2]) for tile in tiles) / crop_px**2)
        # Workers have copies of this object, so the counts are in shared memory.
        self._read_counts = torch.zeros(sample_count, dtype=torch.int64, device="cpu").share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._read_counts.share_memory_()  # A deep copy or a plain pickle has private memory.

    def __len__(self) -> int:
        return len(self._read_counts)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass yield the samples of `epoch`, for example when training resumes."""
        if epoch < 0:
            raise SettingsError(f"epoch must be at least 0; got {epoch}.")
        self._read_counts.fill_(epoch)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index, batches = range(len(self))[index], self._batches
        epoch, crop_px = int(self._read_counts[index]), batches.settings.crop_px
        self._read_counts[index] = epoch + 1
        image, graph_px = batches.crop(np.random.default_rng([batches.seed, self._rank, epoch, index]))
        labels = batches.labeller(graph_px, (crop_px, crop_px))
        sample: dict[str, Any] = {
            "image": torch.from_numpy(image).permute(2, 0, 1).contiguous().float().div_(255),
            **{name: torch.from_numpy(np.array(values)) for name, values in labels.items()},
        }
        if self._include_graph:
            sample["graph"] = clip_graph(graph_px, (0, 0, crop_px, crop_px))
        return sample


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _create_mask(width_px: float, graph_px: RoadGraph, shape: tuple[int, int]) -> Labels:
    return {"mask": road_mask(graph_px, shape, width_px)[None]}
