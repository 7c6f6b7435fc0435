from dataclasses import replace

import numpy as np
import pytest

from roadbench import RoadGraph
from roadbench.errors import FormatError, MethodError, RunError
from roadbench.plugin import Context, Method, Prediction, Settings, installed
from roadbench.runs.trained_method import MethodFactory, predict_graphs


class ReadAhead(Method):
    """Reads all images before it predicts the first, and fails on one whose pixel size is 0."""

    def predict(self, image, pixel_size_m):
        return RoadGraph([(0, 0), (1 / pixel_size_m, 0)], [(0, 1)])

    def predict_images(self, images):
        return super().predict_images(list(images))


def generate_images(*pixel_sizes_m):
    for index, pixel_size_m in enumerate(pixel_sizes_m):
        if pixel_size_m is None:
            raise FormatError("unreadable")
        yield f"image {index}", np.zeros((1, 1, 3), np.uint8), pixel_size_m


@pytest.mark.parametrize(
    ("pixel_size_m", "error_type", "message"),
    [(0, MethodError, r"failed on image 1 \(ZeroDivisionError"), (None, FormatError, "^unreadable$")],
)
def test_error_is_raised_after_earlier_predictions(pixel_size_m, error_type, message):
    predictions = predict_graphs(ReadAhead(Settings(), Context()), generate_images(0.5, pixel_size_m, 1))
    assert next(predictions).graph.length_m == 2
    with pytest.raises(error_type, match=message):
        next(predictions)


@pytest.mark.parametrize(
    ("predict_images", "message"),
    [
        (lambda images: [], "no Prediction for image 0"),
        (lambda images: [Prediction(RoadGraph()) for _ in images][:1], "no Prediction for image 1"),
        (lambda images: [Prediction(RoadGraph()) for _ in images] * 2, "got more"),
        (lambda images: [RoadGraph() for _ in images], "got RoadGraph for image 0"),
        (lambda images: [Prediction(None) for _ in images], "got NoneType for image 0"),
    ],
)
def test_invalid_results_are_rejected(predict_images, message):
    method = ReadAhead(Settings(), Context())
    method.predict_images = predict_images
    with pytest.raises(MethodError, match=message):
        list(predict_graphs(method, generate_images(1, 1)))


def test_remote_method_requires_same_versions():
    spec = installed().methods["palis"]
    factory = MethodFactory(spec, ReadAhead, Settings(), {}, 3)
    assert factory.create_remote_method("cpu").context.seed == 3
    for changes in ({"roadbench_version": "other"}, {"spec": replace(spec, version="other")}):
        with pytest.raises(RunError, match="expected other"):
            replace(factory, **changes).create_remote_method("cpu")
