import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from roadbench import RoadGraph
from roadbench.errors import DatasetError
from roadbench.graph import Georeference
from roadbench.plugin import Splits, Tile
from tests.graphs import make_graph

ROADS = make_graph([(0, 30), (90, 30), (128, 30)], [(90, 30), (90, 96)])


def make_image(seed, noise_level=40):
    """Return blotchy ground with `ROADS` on it."""
    blotches = np.random.default_rng(seed).integers(80, 81 + noise_level, (24, 32, 3), np.uint8)
    image = np.array(Image.fromarray(blotches).resize((128, 96), Image.Resampling.BICUBIC))
    image[ROADS.to_mask((96, 128), width_px=7)] = 230
    return image


def encode_jpeg(image, quality):
    Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def make_splits(train_image, test_image, graph=ROADS):
    return Splits([Tile("a", train_image, graph), Tile("b", make_image(99), ROADS)], [], [Tile("c", test_image, graph)])


def make_located_tile(seed, east, north=4_700_000, crs="EPSG:32619"):
    return Tile(str(seed), make_image(seed), ROADS.to_frame(Georeference(crs, (1, 0, east, 0, -1, north))))


@pytest.mark.parametrize(
    "transform",
    [
        np.copy,
        np.fliplr,
        np.flipud,
        np.rot90,
        lambda image: np.rot90(image, 2),
        lambda image: encode_jpeg(image, 50),
        lambda image: encode_jpeg(image.swapaxes(0, 1), 75),
        lambda image: np.asarray(Image.fromarray(image).resize((1500, 1125))),
        lambda image: image // 2 + 20,
    ],
)
def test_copy_of_train_image_is_rejected(transform):
    with pytest.raises(DatasetError, match=r"also used for training.*a = c\."):
        make_splits(make_image(0), transform(make_image(0)))


def test_equal_roads_on_different_ground_are_no_leak():
    assert not make_splits(make_image(0), make_image(1)).notes
    assert not make_splits(make_image(0, noise_level=0), make_image(0, noise_level=0) + np.uint8(1)).notes


def test_featureless_tiles_are_no_leak():
    rows, columns = np.indices((96, 128))
    ramp = np.dstack([rows + columns] * 3).astype(np.uint8)
    green = np.full((96, 128, 3), (20, 90, 40), np.uint8)
    for image in (ramp, green, green * 0):
        assert not make_splits(image, image.copy(), RoadGraph()).notes
        assert not make_splits(image, np.fliplr(image), RoadGraph()).notes
    first, second = (np.where((rows + columns > 60)[..., None], np.uint8(255), make_image(seed)) for seed in (0, 1))
    assert not make_splits(first, second).notes


def test_overlapping_footprints_are_rejected_but_adjacent_ones_are_not():
    train = [make_located_tile(0, 500_000), make_located_tile(1, 400_000)]
    assert not Splits(train, [], [make_located_tile(2, 500_128)]).notes
    with pytest.raises(DatasetError, match=r"overlap the footprints.*training: 0 = 2\."):
        Splits(train, [], [make_located_tile(2, 500_127)])


def test_overlap_is_detected_across_coordinate_systems():
    train = make_located_tile(0, 500_000)
    ((east, north),) = train.graph.georeference.to_crs(np.array([[60.0, 40.0]]), "EPSG:3857")
    assert not Splits([train], [], [make_located_tile(1, east + 500, north, "EPSG:3857")]).notes
    with pytest.raises(DatasetError, match="overlap"):
        Splits([train], [], [make_located_tile(1, east, north, "EPSG:3857")])


def test_one_georeference_on_unrelated_images_is_a_placeholder():
    assert not Splits([make_located_tile(0, 0)], [make_located_tile(1, 0)], [make_located_tile(2, 0)]).notes


def test_tolerated_overlap_is_noted_once():
    splits = Splits([make_located_tile(0, 0)], [], [make_located_tile(1, 50)], tolerated_leaks=("overlap",))
    (note,) = replace(splits, subset=True).notes
    assert "overlap" in note


def test_dataset_without_roads_is_rejected():
    with pytest.raises(DatasetError, match="has no road"):
        Splits([Tile("a", make_image(0), RoadGraph())], [], [Tile("b", make_image(1), RoadGraph())])
