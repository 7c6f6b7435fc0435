import numpy as np
import pytest
import torch

from roadbench.methods.orientation.labels import BACKGROUND, rasterize_orientation
from roadbench.methods.orientation.method import compute_iou_loss
from roadbench.methods.orientation.network import HourglassNetwork
from tests.graphs import make_graph


@pytest.mark.parametrize(
    ("road", "expected_class"),
    [
        ([(0, 32), (64, 32)], 18),
        ([(32, 0), (32, 64)], 27),
        ([(4, 4), (60, 60)], 22),
        ([(10, 54), (62, 2)], 13),
        ([(2, 62), (54, 10)], 31),
    ],
)
def test_road_is_directed_towards_the_origin_in_either_node_order(road, expected_class):
    for points in (road, road[::-1]):
        classes = rasterize_orientation(make_graph(points), (64, 64), 2, 3.0)
        assert np.unique(classes).tolist() == [expected_class, BACKGROUND]


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_labelled_band_has_the_same_cell_count_at_every_stride(stride):
    classes = rasterize_orientation(make_graph([(-16, 32), (200, 32)], [(-15, -15), (90, -15)]), (64, 96), stride, 3.0)
    assert classes.shape == (64 // stride, 96 // stride)
    assert (classes != BACKGROUND).sum(axis=0).tolist() == [6] * (96 // stride)


def test_iou_loss_averages_road_and_background():
    target = torch.tensor([[[1.0, 1.0, 0.0, 0.0]]])
    assert compute_iou_loss(100 * (2 * target[:, None] - 1), target) == pytest.approx(0)
    logits = torch.tensor([[[[100.0, -100.0, -100.0, -100.0]]]])
    assert compute_iou_loss(logits, target) == pytest.approx(1 - (1 / 2 + 2 / 3) / 2)


def test_hourglass_network_has_29_million_parameters():
    with torch.device("meta"):
        network = HourglassNetwork()
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(29.0e6, rel=0.01)
