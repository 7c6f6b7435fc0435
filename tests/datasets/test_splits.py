import numpy as np
import pytest

from roadbench import RoadGraph
from roadbench.datasets.splits import hold_out_validation, read_split, split_by_seed
from roadbench.errors import DatasetError
from roadbench.plugin import Splits, Tile
from tests.datasets.synthetic import ROADS, get_tile_ids


def make_train_splits(graphs):
    return Splits([Tile(str(i), np.zeros((2, 2, 3), np.uint8), graph) for i, graph in enumerate(graphs)], [], [])


def test_split_by_seed_matches_stored_runs():
    tile_ids = split_by_seed(map(str, range(12)), seed=3)
    assert (len(tile_ids["train"]), tile_ids["validation"], tile_ids["test"]) == (10, ["1"], ["7"])


def test_hold_out_validation_matches_stored_runs():
    splits = hold_out_validation(make_train_splits([ROADS] * 25))
    assert get_tile_ids(splits)[1] == ["7", "22", "24"]
    assert splits.notes == ("3 of the 25 train tiles were set aside for validation.",)


@pytest.mark.parametrize("road_index", range(3))
def test_hold_out_validation_prefers_tiles_with_roads(road_index):
    splits = make_train_splits([ROADS if i == road_index else RoadGraph() for i in range(3)])
    assert get_tile_ids(hold_out_validation(splits))[1] == [str(road_index)]


def test_hold_out_validation_requires_two_tiles():
    with pytest.raises(DatasetError, match=r"at least two train tiles.*got 1"):
        hold_out_validation(make_train_splits([ROADS]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train", "JSONDecodeError"),
        ("[]", "expected an object"),
        ('{"train": []}', "'test' is missing"),
        ('{"train": "a", "test": []}', "expected a list for 'train'"),
    ],
)
def test_read_split_error_names_cause(tmp_path, content, message):
    (tmp_path / "split.json").write_text(content)
    with pytest.raises(DatasetError, match=message):
        read_split(tmp_path / "split.json")
