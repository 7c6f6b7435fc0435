import copy

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from roadbench import RoadGraph
from roadbench.errors import DatasetError, SettingsError
from roadbench.learning.crop_dataset import CropDataset
from roadbench.plugin import Tile

GRAPH = RoadGraph.from_linestrings([[(0, 20), (64, 30)], [(20, 0), (35, 64)]])
IMAGE = GRAPH.to_mask((128, 128), width_px=5, pixel_size_m=0.5)[..., None] * np.array([255, 128, 0], np.uint8)
TILES = [Tile("a", IMAGE, GRAPH, 0.5)]


def read_epochs(dataset, **loader_options):
    loader = DataLoader(dataset, 3, **loader_options)
    return torch.stack([torch.cat([batch["image"] for batch in loader]) for _ in range(2)])


def test_batch_has_aligned_images_masks_and_graphs():
    dataset = CropDataset(TILES, 50)
    batch = next(iter(DataLoader(dataset, len(dataset))))
    assert (batch["image"].shape, batch["mask"].shape) == ((7, 3, 50, 50), (7, 1, 50, 50))
    assert batch["mask"].mean() > 0.05
    assert (batch["image"][:, :1] - batch["mask"]).abs().mean() < 0.03
    for graph, mask in zip(batch["graph"], batch["mask"], strict=True):
        assert ((graph.nodes >= 0) & (graph.nodes <= 50)).all()
        assert (mask[0].numpy()[graph.to_mask((50, 50), width_px=2)] == 1).all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create")
@pytest.mark.parametrize("is_persistent", [False, True])
def test_epochs_differ_and_do_not_depend_on_workers(is_persistent):
    expected = read_epochs(CropDataset(TILES, 32, sample_count=6))
    assert not torch.equal(*expected)
    dataset = copy.deepcopy(CropDataset(TILES, 32, sample_count=6))
    options = {"num_workers": 2, "persistent_workers": is_persistent, "multiprocessing_context": "fork"}
    assert torch.equal(read_epochs(dataset, **options), expected)
    dataset.set_epoch(1)
    assert torch.equal(read_epochs(dataset)[0], expected[1])
    assert not torch.equal(read_epochs(CropDataset(TILES, 32, sample_count=6, seed=1)), expected)


def test_labeller_replaces_mask():
    dataset = CropDataset(TILES, 64, labeller=lambda graph, shape: {"side": np.array(shape)}, include_graph=False)
    assert [(list(sample), sample["side"].tolist()) for sample in dataset] == [(["image", "side"], [64, 64])] * 4


def test_invalid_arguments_are_named():
    with pytest.raises(DatasetError, match="non-empty"):
        CropDataset([])
    for name, value in {"crop_px": 0, "seed": -1, "zoom": 100, "batch_size": 4}.items():
        with pytest.raises(SettingsError, match=name):
            CropDataset(TILES, **{name: value})
