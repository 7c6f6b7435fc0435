import numpy as np
import pytest
from scipy import ndimage
from scipy.special import logit

from roadbench import RoadGraph
from roadbench.errors import GraphError
from roadbench.graph.finishing import graph_from_probabilities
from roadbench.graph.mask_values import interpret_mask
from roadbench.metrics import apls
from tests.graphs import make_graph

SHAPE = (200, 200)
TRUTH = make_graph([(0, 70), (90, 80), (200, 95)], [(80, 0), (90, 80), (110, 200)])
IS_ROAD = TRUTH.to_mask(SHAPE, width_px=7)
IS_CORNER = np.zeros(SHAPE, bool)
IS_CORNER[150:, :40] = True
IS_RIGHT = np.arange(200) > 120
NOISE = np.random.default_rng(0).random(SHAPE)
PROBABILITIES = ndimage.gaussian_filter(IS_ROAD * 0.98, 1.5) + 0.01 * NOISE + 0.001
BLOBS = ndimage.gaussian_filter(NOISE, 6)
BLOBS = (BLOBS - BLOBS.min()) / np.ptp(BLOBS)
CLASSES = np.where(IS_CORNER, 3, IS_ROAD * (1 + IS_RIGHT))


def to_uint8(values):
    return np.round(values).astype(np.uint8)


BINARY_MASKS = {
    "0/1 float": IS_ROAD * 1.0,
    "0/65535": IS_ROAD * np.uint16(65535),
    "0/38": IS_ROAD * 38,
    "1/2": IS_ROAD + 1,
    "-1/1": IS_ROAD * 2 - 1,
    "ignored region": np.where(IS_CORNER, 255, IS_ROAD),
    "one ignored pixel": np.where(NOISE[~IS_ROAD].max() == NOISE, 255, IS_ROAD),
    "stray ones": np.where(IS_ROAD, 255, NOISE > 0.999),
    "NaN": np.where(IS_CORNER, np.nan, IS_ROAD),
    "masked": np.ma.masked_array(np.where(IS_CORNER, 77, IS_ROAD), IS_CORNER),
    "compression noise": to_uint8(np.where(IS_ROAD, 255 - 20 * NOISE, 20 * NOISE)),
}


@pytest.mark.parametrize("name", BINARY_MASKS)
def test_binary_encodings_give_equal_graphs(name):
    assert RoadGraph.from_mask(BINARY_MASKS[name]) == RoadGraph.from_mask(IS_ROAD)


@pytest.mark.parametrize("factor", [2, 4])
def test_antialiased_mask_is_binary(factor):
    fine = TRUTH.to_mask((200 * factor,) * 2, width_px=7 * factor, pixel_size_m=1 / factor)
    road_map = interpret_mask(to_uint8(fine.reshape(200, factor, 200, factor).mean(axis=(1, 3)) * 255))
    assert road_map.probabilities is None
    assert (road_map.is_road == IS_ROAD).mean() > 0.995


@pytest.mark.parametrize(
    "mask",
    [
        0.3 * NOISE,
        0.45 * PROBABILITIES,
        0.2 * IS_ROAD,
        *(to_uint8(high * NOISE) for high in (1, 2, 6, 40, 90)),
        *(to_uint8(high * BLOBS) for high in (4, 12, 45)),
        to_uint8(30 * PROBABILITIES),
        np.full(SHAPE, np.nan),
        np.where(IS_CORNER, -9999.0, 0),
    ],
)
def test_faint_probabilities_have_no_road(mask):
    assert RoadGraph.from_mask(mask).is_empty


@pytest.mark.parametrize(
    ("mask", "message", "options"),
    [
        (CLASSES, "values 0, 1, 2, 3.*--mask-values", {"mask_values": [1, 2]}),
        (np.where(IS_CORNER, 255, CLASSES), "values 0, 1, 2, 255.*--mask-values", {"mask_values": [1, 2]}),
        (np.where(IS_CORNER, 128, IS_ROAD * 255), "values 0, 128, 255.*--mask-values", {"mask_values": [255]}),
        (CLASSES * 85, "values 0, 85, 170, 255.*--mask-values", {"mask_values": [85, 170]}),
        (logit(PROBABILITIES), "logits.*--threshold", {"threshold": 0}),
        (to_uint8(100 * PROBABILITIES), r"0\.\.100 or 0\.\.255.*--threshold", {"threshold": 50}),
        (np.round(1000 * PROBABILITIES).astype(np.uint16), "unknown range.*--threshold", {"threshold": 500}),
        (~IS_ROAD, "invert it.*--mask-values", {"mask_values": [0]}),
    ],
)
def test_ambiguous_mask_is_refused_until_named_option_is_given(mask, message, options):
    with pytest.raises(GraphError, match=message):
        RoadGraph.from_mask(mask)
    assert apls(TRUTH, RoadGraph.from_mask(mask, **options)).score > 0.97


def test_greyscale_photograph_is_refused():
    with pytest.raises(GraphError, match="photograph, not a mask"):
        RoadGraph.from_mask(to_uint8(40 + 150 * BLOBS + 20 * NOISE))


@pytest.mark.parametrize(("mask", "threshold"), [(PROBABILITIES, 128), (to_uint8(255 * PROBABILITIES), 0.5)])
def test_threshold_in_another_range_is_refused(mask, threshold):
    with pytest.raises(GraphError, match=f"threshold={threshold} is not in the range"):
        RoadGraph.from_mask(mask, threshold=threshold)


@pytest.mark.parametrize("convert", [np.float16, np.float64, lambda values: to_uint8(255 * values)])
def test_probabilities_get_graph_step_of_methods(convert):
    probabilities = PROBABILITIES.copy()
    probabilities[:, 140:155] *= 0.3
    graph = RoadGraph.from_mask(convert(probabilities))
    assert graph == graph_from_probabilities(convert(probabilities))
    assert apls(TRUTH, graph).score > 0.97 > apls(TRUTH, RoadGraph.from_mask(probabilities > 0.5)).score


@pytest.mark.parametrize(
    ("mask", "mask_values", "threshold"),
    [
        (IS_ROAD * 255, (1, 2), None),
        (IS_ROAD * 255, (0,), None),
        (IS_ROAD * 255, None, 0),
        (IS_ROAD, None, 128),
        (BINARY_MASKS["compression noise"], None, 0.3),
        (BINARY_MASKS["compression noise"], None, 50),
        (BINARY_MASKS["compression noise"], None, 500),
        (PROBABILITIES, (1, 2), None),
        (to_uint8(255 * PROBABILITIES), (1, 2), None),
    ],
)
def test_options_for_other_file_leave_mask_unchanged(mask, mask_values, threshold):
    road_map = interpret_mask(mask, mask_values, threshold, are_options_shared=True)
    expected = interpret_mask(mask)
    assert (road_map.is_road == expected.is_road).all()
    assert (road_map.probabilities is None) == (expected.probabilities is None)


def test_tile_without_selected_class_has_no_road():
    assert RoadGraph.from_mask(IS_ROAD * 255, mask_values=[1]).is_empty
    assert not interpret_mask(IS_ROAD * 3, (1,), are_options_shared=True).is_road.any()


@pytest.mark.parametrize(
    "mask", [np.full(SHAPE, 255), np.ones(SHAPE, bool), 0.9 + 0.1 * NOISE, ~IS_CORNER * 1, NOISE > 0.2]
)
def test_saturated_mask_scores_as_failure(mask):
    graph = RoadGraph.from_mask(mask)
    assert apls(TRUTH, graph).score < 0.05
    assert apls(RoadGraph(), graph).score == 0
