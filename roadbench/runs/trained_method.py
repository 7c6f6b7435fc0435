"""Creating a trained method in any process, and calling it with its failures attributed to an image."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

import roadbench
from roadbench._utils.typing import Pixels
from roadbench.errors import MethodError, RunError, format_exception
from roadbench.graph import RoadGraph
from roadbench.plugin import Context, Method, MethodSpec, Prediction, Settings, installed
from roadbench.runs import hardware


@dataclass(frozen=True)
class MethodFactory:
    """A picklable description of a trained method. It holds the weights, so a worker needs no access to the run."""

    spec: MethodSpec
    method_type: type[Method]
    settings: Settings
    state: Mapping[str, NDArray[Any]]
    seed: int
    roadbench_version: str = field(default_factory=lambda: str(roadbench.__version__))

    def create_method(self, device: str) -> Method:
        """Create the method on `device`, and load its state."""
        method = self.method_type(self.settings, Context(hardware.select_device(device), self.seed))
        method.load_state(self.state)
        return method

    def create_remote_method(self, device: str) -> Method:
        """Call `create_method` on another machine, whose code must have the same versions to give the same graphs."""
        worker_spec = installed().methods.get(self.spec.name)
        is_same_class = worker_spec is not None and worker_spec.target == self.spec.target
        for name, version, expected_version in (
            ("roadbench", roadbench.__version__, self.roadbench_version),
            (self.spec.name, (worker_spec if worker_spec and is_same_class else self.spec).version, self.spec.version),
        ):
            if version != expected_version:
                raise RunError(f"A worker has {name} {version}; expected {expected_version}. Install that version.")
        return self.create_method(device)


def predict_graph(method: Method, image: Pixels, pixel_size_m: float, image_name: str) -> RoadGraph:
    """Call `method.predict`. A failure raises `MethodError`, so that it is never scored as an empty graph."""
    with _wrap_prediction_errors(deque([image_name])):
        graph = method.predict(image, pixel_size_m)
    _check_graph_type(graph, image_name)
    return graph


def predict_graphs(method: Method, images: Iterable[tuple[str, Pixels, float]]) -> Iterator[Prediction]:
    """Yield the prediction for each (name, pixels, pixel_size_m) in `images`, from `method.predict_images`.

    A failure of the method raises `MethodError` with the image's name. An error from `images` is raised unchanged,
    after the predictions for the images before it.
    """
    pending_names: deque[str] = deque()
    read_errors: list[Exception] = []

    def generate_arguments() -> Iterator[tuple[Pixels, float]]:
        try:
            for name, pixels, pixel_size_m in images:
                pending_names.append(name)
                yield pixels, pixel_size_m
        except Exception as error:
            read_errors.append(error)

    def generate_predictions() -> Iterator[Prediction]:
        with _wrap_prediction_errors(pending_names):
            yield from method.predict_images(arguments)

    arguments = generate_arguments()
    for prediction in generate_predictions():
        if not pending_names:
            raise MethodError("predict_images must yield one Prediction for each image; got more.")
        name = pending_names.popleft()
        if not isinstance(prediction, Prediction):
            raise MethodError(f"predict_images must yield a Prediction; got {type(prediction).__name__} for {name}.")
        _check_graph_type(prediction.graph, name)
        yield prediction
    if pending_names or next(arguments, None) is not None:
        raise MethodError(f"predict_images yielded no Prediction for {pending_names[0]}.")
    if read_errors:
        raise read_errors[0]


@contextmanager
def _wrap_prediction_errors(pending_names: deque[str]) -> Iterator[None]:
    """Raise any failure as a `MethodError` for the first image that has no result yet."""
    try:
        yield
    except (Exception, SystemExit) as error:
        location = f" on {pending_names[0]}" if pending_names else ""
        raise MethodError(f"The method failed{location} ({format_exception(error)}).") from error


def _check_graph_type(graph: object, image_name: str) -> None:
    if not isinstance(graph, RoadGraph):
        raise MethodError(f"predict must return a RoadGraph; got {type(graph).__name__} for {image_name}.")
