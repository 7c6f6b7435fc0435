import numpy as np
import pytest

from roadbench.datasets.no_data import clip_to_valid_pixels
from tests.graphs import get_degrees, make_graph

ROADS = make_graph([(0, 50), (60, 50), (200, 50)], [(60, 50), (60, 120)])
ALL_VALID = np.ones((120, 200), bool)


def make_image():
    return np.full((120, 200, 3), 90, np.uint8)


@pytest.mark.parametrize("level", [0, 252, 255])
@pytest.mark.parametrize("pixel_size_m", [0.5, 1, 2])
def test_roads_end_at_untagged_fill(level, pixel_size_m):
    image = make_image()
    image[:, 130:] = level
    clipped = clip_to_valid_pixels(ROADS.transformed(pixel_size_m), image, ALL_VALID, pixel_size_m)
    assert clipped.length_m == pytest.approx((130 + 70) * pixel_size_m, abs=0.5 * pixel_size_m)
    assert sorted(get_degrees(clipped)) == [1, 1, 1, 3]


def test_saturated_roads_and_interior_regions_are_valid():
    image = make_image()
    image[30:80, 100:150] = image[ROADS.to_mask((120, 200), width_px=20)] = 255
    assert clip_to_valid_pixels(ROADS, image, ALL_VALID, 1) is ROADS


def test_tagged_region_cuts_a_road_but_tagged_speckle_does_not():
    is_valid = np.random.default_rng(0).random((120, 200)) > 0.2
    assert clip_to_valid_pixels(ROADS, make_image(), is_valid, 1) is ROADS
    is_valid[30:80, 100:150] = False
    clipped = clip_to_valid_pixels(ROADS, make_image(), is_valid, 1)
    assert (len(clipped.edges), clipped.length_m) == (4, pytest.approx(ROADS.length_m - 50))


def test_blank_tile_has_no_road():
    assert clip_to_valid_pixels(ROADS, np.full((120, 200, 3), 255, np.uint8), ALL_VALID, 1).is_empty
