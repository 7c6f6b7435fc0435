from itertools import product

import pytest

from roadbench.datasets.spatial_split import split_spatially
from roadbench.datasets.splits import split_by_seed
from roadbench.errors import DatasetError
from roadbench.graph import Georeference
from roadbench.plugin.leaks import Footprint


def make_grid(side_count, stride_m):
    """Return the footprints of 100 m tiles by ``{x}_{y}``, their offset in metres."""
    return {
        f"{x}_{y}": Footprint(Georeference("EPSG:32619", (1, 0, 500_000 + x, 0, -1, 4_700_000 - y)), (100, 100), 1)
        for x, y in product(range(0, side_count * stride_m, stride_m), repeat=2)
    }


def get_distance_m(first_id, second_id):
    return max(abs(int(a) - int(b)) for a, b in zip(first_id.split("_"), second_id.split("_"), strict=True))


@pytest.mark.parametrize(("side_count", "stride_m"), [(3, 50), (10, 25), (10, 50), (10, 99)])
@pytest.mark.parametrize("seed", range(3))
def test_no_test_pixel_is_trained_on(side_count, stride_m, seed):
    ids = split_spatially(make_grid(side_count, stride_m), seed)
    assert min(get_distance_m(*pair) for pair in product(ids["test"], ids["train"] + ids["validation"])) >= 100
    assert len(ids["test"]) == len(ids["validation"]) == round(side_count**2 / 10)
    assert len(ids["train"]) >= side_count**2 / (2 if stride_m > 50 else 10)


def test_adjacent_tiles_are_all_used_and_held_out_in_a_block():
    ids = split_spatially(make_grid(10, 100), 0)
    assert [len(split_ids) for split_ids in ids.values()] == [80, 10, 10]
    assert max(get_distance_m(*pair) for pair in product(ids["test"], repeat=2)) == 300


def test_separate_tiles_are_split_as_without_a_georeference():
    footprints = make_grid(5, 500)
    assert split_spatially(footprints, 3) == split_by_seed(footprints, 3)


def test_inseparable_tiles_are_rejected():
    with pytest.raises(DatasetError, match="overlap so much"):
        split_spatially(make_grid(3, 10), 0)
