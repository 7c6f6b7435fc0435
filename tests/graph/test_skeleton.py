import numpy as np
import pytest
from scipy import ndimage

from roadbench import RoadGraph
from roadbench.datasets.demo import generate_tile
from roadbench.errors import GraphError
from roadbench.graph import skeleton
from roadbench.metrics import apls, topo
from tests.graphs import CROSSROADS, get_degrees, make_graph


@pytest.mark.parametrize("width", [1.5, 3, 7, 15])
def test_crossing_is_one_junction_and_roads_reach_border(width):
    truth = make_graph([(0, 80), (100, 100.5), (200, 121)], [(80, 0), (100, 100.5), (120, 200)])
    graph = RoadGraph.from_mask(truth.to_mask((200, 200), width_px=width))
    assert get_degrees(graph) == [1, 1, 1, 1, 4]
    assert apls(truth, graph).score > 0.98


def test_nodes_are_xy_at_pixel_centres():
    mask = np.zeros((20, 100), bool)
    mask[4:7] = True
    assert RoadGraph.from_mask(mask, pixel_size_m=0.5).nodes.tolist() == [[0, 2.75], [50, 2.75]]
    assert (make_graph([(0, 2.75), (50, 2.75)]).to_mask((20, 100), pixel_size_m=0.5) == mask).all()


def test_mask_encodings_give_equal_graphs():
    mask = CROSSROADS.to_mask((200, 200), width_px=5)
    for values in (mask.astype(np.uint8), mask * 255, np.where(mask, 0.8, 0.3), np.where(mask, 240, 20)):
        assert RoadGraph.from_mask(values) == RoadGraph.from_mask(mask)
    assert RoadGraph.from_mask(np.full((9, 9), 0.3)).is_empty
    assert RoadGraph.from_mask((mask * np.linspace(0, 45, 200)).astype(np.uint8)).is_empty


def test_small_holes_create_no_loops():
    mask = CROSSROADS.to_mask((200, 200), width_px=9)
    mask[100:102, 30:33] = mask[150, 99] = False
    assert get_degrees(RoadGraph.from_mask(mask)) == [1, 1, 1, 1, 4]


def test_block_size_does_not_affect_graph(monkeypatch):
    truth = generate_tile("town", 400, np.random.default_rng(0)).graph
    mask = truth.to_mask((400, 400), width_px=7)
    expected = RoadGraph.from_mask(mask)
    assert topo(truth, expected).recall > 0.95
    monkeypatch.setattr(skeleton, "_BLOCK_PX", 150)
    assert RoadGraph.from_mask(mask) == expected


@pytest.mark.parametrize("mask", [np.zeros((4, 4, 3)), np.full((4, 4), "a")])
def test_invalid_mask_is_rejected(mask):
    with pytest.raises(GraphError, match="mask"):
        RoadGraph.from_mask(mask)


@pytest.mark.parametrize("blur_m", [0, 1])
@pytest.mark.parametrize(("pixel_size_m", "width_m"), [(0.25, 14), (0.5, 24), (1, 30), (2, 8)])
def test_wide_roads_are_traced_at_any_pixel_size(pixel_size_m, width_m, blur_m):
    truth = make_graph([(0, 70), (90, 75), (160, 79)], [(85, 0), (90, 75), (95, 160)])
    shape = (round(160 / pixel_size_m),) * 2
    mask = truth.to_mask(shape, width_px=width_m / pixel_size_m, pixel_size_m=pixel_size_m)
    graph = RoadGraph.from_mask(ndimage.gaussian_filter(mask * 1.0, blur_m / pixel_size_m), pixel_size_m=pixel_size_m)
    assert apls(truth, graph).score > 0.97


@pytest.mark.parametrize("blur_px", [0, 1])
@pytest.mark.parametrize("is_round", [False, True])
def test_solid_patch_leaves_distant_roads_unchanged(is_round, blur_px):
    lines = [[(10, offset), (170, offset)] for offset in range(30, 160, 20)]
    mask = make_graph(*lines, *(np.flip(line, 1) for line in lines)).to_mask((450, 450), width_px=5)
    offsets = np.abs(np.indices(mask.shape) - 320)
    is_patch = (np.hypot(*offsets) if is_round else offsets.max(axis=0)) < 120
    expected, graph = (RoadGraph.from_mask(ndimage.gaussian_filter(m * 1.0, blur_px)) for m in (mask, mask | is_patch))
    assert topo(expected, graph).recall > 0.99


@pytest.mark.parametrize("road_fraction", [0, 0.4, 0.7, 1])
def test_hole_filling_matches_pixel_labelling(road_fraction):
    is_road = np.random.default_rng(0).random((40, 50)) < road_fraction
    labels, _ = ndimage.label(~is_road)
    assert (skeleton._fill_holes(is_road, 6) == is_road | (np.bincount(labels.ravel()) < 6)[labels]).all()
