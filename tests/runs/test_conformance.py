import numpy as np
import pytest

from roadbench import RoadGraph
from roadbench.plugin import Method
from roadbench.plugin.scaffold import create_plugin
from roadbench.runs import check_method


@pytest.fixture(scope="module")
def scaffold(tmp_path_factory):
    directory = create_plugin("my_net", tmp_path_factory.mktemp("new") / "package")
    exec((directory / "roadbench_my_net/method.py").read_text(), namespace := {"__name__": __name__})
    return namespace["MyNet"]


def get_errors(method):
    return {check: error for check, error in check_method(method).errors.items() if error}


def test_scaffold_passes_all_checks(scaffold):
    report = check_method(scaffold)
    assert (report.passed, len(report.errors)) == (True, 7), report


def test_swapped_axes_fail_axes_check(scaffold):
    class Swapped(scaffold):
        def predict(self, image, pixel_size_m):
            graph = super().predict(image, pixel_size_m)
            return RoadGraph(graph.nodes[:, ::-1], graph.edges)

    assert "A node is (x, y)" in get_errors(Swapped)["axes"]


def test_pixel_coordinates_fail_metres_check(scaffold):
    class InPixels(scaffold):
        def predict(self, image, pixel_size_m):
            return super().predict(image, 1.0)

    assert {check: "not pixels" in error for check, error in get_errors(InPixels).items()} == {"metres": True}


@pytest.mark.parametrize(
    "load_state",
    [
        lambda self, state: None,
        lambda self, state: vars(self).update(road_probabilities=state["road_probabilities"] / 2),
    ],
)
def test_incomplete_state_fails_serialization_check(scaffold, load_state):
    errors = get_errors(type("IncompleteState", (scaffold,), {"load_state": load_state}))
    assert {check: "load_state()" in error for check, error in errors.items()} == {"save and load": True}


def test_unseeded_training_and_size_constraints_fail_their_checks(scaffold):
    class NonConforming(scaffold):
        def train(self, train, validation):
            super().train(train, validation)
            self.road_probabilities *= np.random.default_rng().uniform(0.8, 1.2, 4096)

        def predict(self, image, pixel_size_m):
            image.reshape(-1, 32)
            return super().predict(image, pixel_size_m)

    assert get_errors(NonConforming).keys() == {"blank and odd-sized images", "repeatability"}


def test_empty_or_invalid_prediction_fails_graph_check():
    for result, message in ((RoadGraph(), "Every predicted graph is empty"), ([], "must return a RoadGraph")):
        method_type = type("ConstantMethod", (Method,), {"predict": lambda *_, result=result: result})
        assert message in get_errors(method_type)["valid graphs"]
