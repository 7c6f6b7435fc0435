from unittest.mock import Mock

import numpy as np
import pytest

from roadbench.graph.finishing import graph_from_probabilities
from roadbench.learning import SupervisedMethod, SupervisedSettings
from roadbench.learning.supervised import select_threshold_index
from roadbench.plugin import Context
from tests.learning.samples import PixelClassifier, compute_losses, make_labels, make_tile

TILE = make_tile()


def test_one_outlier_tile_does_not_select_the_threshold():
    typical, outlier = [1.0, 1.2, 1.3, 1.2, 1.1, 1.0, 0.9], [0, 0, 0, 0, 0, 2, 2]
    scores = np.array([typical] * 4 + [outlier])
    assert scores.mean(axis=0).argmax() == 5
    assert select_threshold_index(scores, default_index=3) == 2


def test_leaving_the_default_threshold_takes_many_tiles():
    rising = np.linspace(1, 1.1, 7)
    assert [select_threshold_index(np.tile(rising, (tile_count, 1)), default_index=2) for tile_count in (2, 100)] == [
        2,
        6,
    ]


class PixelMethod(SupervisedMethod):
    stride = 1

    def build(self, pretrained):
        return PixelClassifier()

    def labeller(self):
        return make_labels

    def losses(self, outputs, batch):
        return compute_losses(outputs, batch)

    def maps(self, outputs, view):
        return outputs["mask"].sigmoid()

    def road_probability(self, maps):
        return maps[0]

    def decode(self, maps, shape, threshold):
        return graph_from_probabilities(maps[0], threshold)


def train_method(method_type=PixelMethod, tracker=None, **changes):
    settings = SupervisedSettings(**{"steps": 30, "crop_px": 64, "learning_rate": 0.1, "validations": 1} | changes)
    method = method_type(settings, Context(tracker=tracker))
    method.train([TILE], [TILE])
    return method


def test_tracker_receives_losses_scores_and_overlays():
    tracker = Mock()
    train_method(tracker=tracker)
    values, step = tracker.log.call_args.args
    assert (values["validation/apls"] > 0.5, "train/loss" in values, step) == (True, True, 30)
    (images, step), _ = tracker.log_images.call_args
    assert (images["validation/a"].shape, step) == ((680, 800, 3), 30)


def test_predict_images_matches_predict_and_raises_at_the_failing_image():
    def generate_images():
        yield from pairs
        raise OSError("injected")

    method = train_method()
    pairs = [(TILE.image, 1.0), (TILE.image[::-1], 0.5), (TILE.image[:50], 2.0), (np.tile(TILE.image, (1, 6, 1)), 1.0)]
    predictions = method.predict_images(generate_images())
    for (image, pixel_size_m), prediction in zip(pairs, predictions, strict=False):
        assert prediction.graph == method.predict(image, pixel_size_m)
        assert (prediction.probabilities.shape, prediction.cell_size_m) == (image.shape[:2], pixel_size_m)
    with pytest.raises(OSError, match="injected"):
        next(predictions)


def test_predict_images_calls_an_overridden_predict():
    class Shifted(PixelMethod):
        def predict(self, image, pixel_size_m):
            return super().predict(image, pixel_size_m).transformed(offset=1)

    method = train_method(Shifted)
    assert next(method.predict_images([(TILE.image, 1.0)])).graph == method.predict(TILE.image, 1.0)


def test_fine_tuning_starts_from_the_given_state():
    state = train_method().state()
    method = PixelMethod(SupervisedSettings(steps=1, crop_px=64, learning_rate=1e-6, validations=0), Context(seed=1))
    method.initialize_from(state)
    method.train([TILE], [TILE])
    np.testing.assert_allclose(method.state()["layers.1.weight"], state["layers.1.weight"], atol=1e-5)
