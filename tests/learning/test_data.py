import numpy as np
import pytest
from scipy import ndimage

from roadbench import RoadGraph
from roadbench.learning.data import Batches, warp_image
from roadbench.learning.settings import SupervisedSettings
from roadbench.plugin import Tile
from tests.learning.samples import make_labels, make_tile


def test_warp_agrees_with_scipy():
    image = np.random.default_rng(0).integers(256, size=(50, 60, 3), dtype=np.uint8)
    linear, origin = np.array([[0.7, -0.4], [0.3, 0.9]]), np.array([20.3, 5.1])
    xs, ys = np.moveaxis(
        np.dstack(np.meshgrid(np.arange(30) + 0.5, np.arange(20) + 0.5)) @ linear.T + origin - 0.5, -1, 0
    )
    expected = ndimage.map_coordinates(image[..., 1].astype(float), [ys, xs], order=1)
    np.testing.assert_allclose(warp_image(image, linear, origin, (20, 30))[..., 1], expected, atol=1.6)
    padded = warp_image(image, np.eye(2), np.zeros(2), (64, 64))
    assert (padded == np.pad(image, ((0, 14), (0, 4), (0, 0)))).all()


@pytest.mark.parametrize("free_rotation", [0, 1])
@pytest.mark.parametrize("crop_px", [64, 256])
def test_labels_follow_the_image_through_every_augmentation(free_rotation, crop_px):
    settings = SupervisedSettings(crop_px=crop_px, free_rotation=free_rotation, scale_jitter=0, batch_size=24)
    batch = Batches([make_tile(0.5)], settings, make_labels, seed=0)[0]
    assert batch["mask"].mean() > 0.02
    error = batch["image"][..., 0] / 255 - batch["mask"]
    for slope in np.gradient(batch["mask"], axis=(1, 2)):  # Least squares for the shift between the two.
        assert abs((error * slope).sum() / (slope * slope).sum()) < 0.02
    assert np.abs(error).max() < (0.5 if free_rotation else 1.01 / 255)  # Interpolation blurs road edges.


def test_batch_depends_only_on_seed_and_step():
    first, second, other = (Batches([make_tile()], SupervisedSettings(), make_labels, seed) for seed in (1, 1, 2))
    first[0]
    assert (first[5]["image"] == second[5]["image"]).all()
    assert (first[5]["image"] != other[5]["image"]).any()
    assert (first[5]["image"] != first[6]["image"]).any()


def test_road_crops_contain_roads_unless_no_tile_has_any():
    blank = Tile("blank", np.zeros((400, 400, 3), np.uint8), RoadGraph())
    settings = SupervisedSettings(road_crops=1, batch_size=16)
    assert Batches([blank, make_tile()], settings, make_labels, 0)[0]["mask"].any(axis=(1, 2)).all()
    assert not Batches([blank], settings, make_labels, 0)[0]["mask"].any()
