import pytest

from roadbench.datasets import load_dataset
from roadbench.errors import DatasetError, SettingsError
from tests.datasets.synthetic import create_dataset, get_tile_ids, write_image, write_mask, write_region

SMALL_DEMO = {"train_tiles": 2, "validation_tiles": 1, "test_tiles": 1, "size_px": 96}


def test_test_split_loads_without_other_splits(tmp_path):
    write_region(tmp_path, 8)
    with pytest.raises(DatasetError, match="train split"):
        load_dataset("cityscale", tmp_path)
    splits = load_dataset("cityscale", str(tmp_path), test_only=True)
    assert get_tile_ids(splits) == [[], [], ["8"]]
    assert splits.notes == ("A subset of the benchmark: 1 of 27 test tiles.",)


def test_test_only_does_not_read_train_images(tmp_path):
    for split in ("train", "test"):
        write_image(tmp_path / split / "images" / "a.png")
        write_mask(tmp_path / split / "masks" / "a.png")
    (tmp_path / "train" / "images" / "a.png").write_bytes(b"corrupt")
    assert get_tile_ids(load_dataset("folder", tmp_path, test_only=True)) == [[], [], ["a"]]
    assert not load_dataset("demo", settings=SMALL_DEMO, test_only=True).train


def test_display_name_changes_neither_settings_nor_fingerprint():
    named = create_dataset("demo", name=" Towns ", **SMALL_DEMO)
    assert (named.display_name, named.settings) == ("Towns", create_dataset("demo", **SMALL_DEMO).settings)
    assert named.load(None).fingerprint == load_dataset("demo", settings=SMALL_DEMO).fingerprint
    assert create_dataset("folder", name=2024).display_name == "2024"


@pytest.mark.parametrize("name", ["", "two\nlines", "x" * 81, ["list"]])
def test_invalid_display_name_is_rejected(name):
    with pytest.raises(SettingsError, match="must be one line"):
        load_dataset("demo", settings={"dataset.name": name})
