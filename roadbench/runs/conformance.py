"""Conformance checks of a method against the plugin interface, on a few synthetic tiles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

from roadbench._utils.typing import Pixels
from roadbench.datasets.loading import open_dataset
from roadbench.errors import MethodError, format_exception
from roadbench.formats.frame_detection import detect_frame
from roadbench.graph import RoadGraph
from roadbench.plugin import Context, Method, Registry, Settings, installed
from roadbench.runs import hardware
from roadbench.runs.config import resolve_method_settings
from roadbench.runs.storage import serialize_state
from roadbench.runs.trained_method import predict_graph

_DEMO_SETTINGS = {"train_tiles": 12, "validation_tiles": 2, "test_tiles": 4}
_BUDGET_S = 15.0
_BOUNDS_TOLERANCE_PX = 8
_STRIP_HEIGHT_PX = 96  # On a wide strip, swapped axes put roads out of bounds.
_ODD_SHAPES_PX = ((101, 97), (5, 3))
_PREREQUISITE_CHECKS = ("training", "valid graphs")


@dataclass(frozen=True)
class Report:
    """The result of `check_method`.

    Attributes
    ----------
    errors
        The error message by check name, or None for a check that passed. Skipped checks are absent.
    """

    errors: dict[str, str | None]

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return not any(self.errors.values())

    def __repr__(self) -> str:
        return "\n".join(f"{check}: {error or 'passed'}" for check, error in self.errors.items())


def check_method(
    method: str | type[Method],
    settings: Mapping[str, Any] | None = None,
    device: str = "cpu",
    registry: Registry | None = None,
) -> Report:
    """Train a method briefly, twice, and check its predictions, serialization and repeatability.

    Parameters
    ----------
    method
        An installed method's name, ``FILE.py:Class``, or a subclass of `Method`.
    settings
        Overrides of its ``cpu`` preset and its `brief_settings`.
    device
        ``auto``, ``cpu``, ``cuda``, ``cuda:N`` or ``mps``.
    registry
        The registry that resolves names; by default that of the installed plugins.

    Returns
    -------
    Report
        The result of each check. If training fails or yields no valid graph, the remaining checks are skipped.
    """
    registry = registry or installed()
    spec, method_type = registry.find_method(method)
    overrides = {**method_type.brief_settings, **(settings or {})}
    method_settings, _ = resolve_method_settings(spec, method_type, "cpu", "demo", overrides)
    context = Context(hardware.select_device(device), 0, None if method_type.brief_settings else _BUDGET_S)
    checker = _MethodChecker(method_type, method_settings, context, registry)
    checks: dict[str, Callable[[], str | None]] = {
        "training": checker.check_training,
        "valid graphs": checker.check_graphs,
        "axes": checker.check_axes,
        "metres": checker.check_units,
        "blank and odd-sized images": checker.check_edge_case_images,
        "save and load": checker.check_serialization,
        "repeatability": checker.check_repeatability,
    }
    errors: dict[str, str | None] = {}
    for name, check in checks.items():
        try:
            errors[name] = check()
        except (Exception, SystemExit) as error:
            errors[name] = f"{format_exception(error)}. Fix this exception."
        if errors[name] and name in _PREREQUISITE_CHECKS:
            break
    return Report(errors)


class _MethodChecker:
    """Each ``check_*`` method returns an error message, or None if the check passes."""

    def __init__(self, method_type: type[Method], settings: Settings, context: Context, registry: Registry) -> None:
        self.create_method = partial(method_type, settings, context)
        self.splits = open_dataset(registry, "demo", _DEMO_SETTINGS).load(None)

    def _train_method(self) -> Method:
        method = self.create_method()
        method.train(self.splits.train, self.splits.validation)
        method.calibrate(self.splits.validation)
        return method

    def _predict_test_tiles(self, method: Method) -> list[RoadGraph]:
        return [predict_graph(method, tile.image, 1.0, tile.id) for tile in self.splits.test]

    def _check_bounds(self, image: Pixels, pixel_size_m: float, hint: str) -> str | None:
        """Return an error message that ends in `hint` if the prediction extends outside `image`."""
        graph = predict_graph(self.method, image, pixel_size_m, f"a {image.shape[1]} x {image.shape[0]} px image")
        size_m, tolerance_m = np.array(image.shape[1::-1]) * pixel_size_m, _BOUNDS_TOLERANCE_PX * pixel_size_m
        if ((graph.segments >= -tolerance_m) & (graph.segments <= size_m + tolerance_m)).all():
            return None
        (left, top), (right, bottom) = graph.segments.min(axis=(0, 1)), graph.segments.max(axis=(0, 1))
        return (
            f"On an image of {size_m[0]:g} x {size_m[1]:g} m at {pixel_size_m:g} m/px, the predicted roads span "
            f"x = {left:.0f} to {right:.0f} and y = {top:.0f} to {bottom:.0f}. {hint}"
        )

    @cached_property
    def predictions(self) -> list[RoadGraph]:
        return self._predict_test_tiles(self.method)

    def check_training(self) -> None:
        self.method = self._train_method()

    def check_graphs(self) -> str | None:
        if all(graph.is_empty for graph in self.predictions):
            return "Every predicted graph is empty, so nothing can be checked. Train for more steps in brief_settings."
        if any(graph.georeference for graph in self.predictions):
            return "A predicted graph has a georeference. Return plain metres; roadbench adds the georeference."
        return None

    def check_axes(self) -> str | None:
        hint = "A node is (x, y): the column, then the row, from the top-left corner. NumPy's indices are (y, x)."
        pairs = [(tile.graph, graph) for tile, graph in zip(self.splits.test, self.predictions, strict=True)]
        if detection := detect_frame(pairs, side_px=len(self.splits.test[0].image)):
            return f"The predictions match the truth far better in the frame {detection[0]!r}. {hint}"
        errors = (self._check_bounds(tile.image[:_STRIP_HEIGHT_PX], 1.0, hint) for tile in self.splits.test)
        return next(filter(None, errors), None)

    def check_units(self) -> str | None:
        hint = "Return metres, not pixels: graph.transformed(pixel_size_m)."
        # Upsampling by 2 keeps the scene's size in metres, so a scale-sensitive method still detects roads.
        images = (tile.image.repeat(2, axis=0).repeat(2, axis=1) for tile in self.splits.test)
        return next(filter(None, (self._check_bounds(image, 0.5, hint) for image in images)), None)

    def check_edge_case_images(self) -> str | None:
        tile_image = self.splits.test[0].image
        crops = [tile_image[:height, :width] for height, width in _ODD_SHAPES_PX]
        for image in (np.zeros_like(tile_image), np.full_like(tile_image, 255), *crops):
            image.flags.writeable = False
            try:
                if message := self._check_bounds(image, 1.0, "Crop any padding from the prediction."):
                    return message
            except MethodError as error:
                return f"{error} Pad the image to the required size, and return RoadGraph() if there is no road."
        return None

    def check_serialization(self) -> str | None:
        hint = "state() must return all that train and calibrate set, as NumPy arrays, and load_state() restore it."
        try:
            restored_method = self.create_method()
            restored_method.load_state(safetensors.load(serialize_state(self.method)))
            is_equal = self._predict_test_tiles(restored_method) == self.predictions
        except Exception as error:
            return f"{format_exception(error)}. {hint}"
        return None if is_equal else f"Predictions differ after saving and loading. {hint}"

    def check_repeatability(self) -> str | None:
        if self._predict_test_tiles(self._train_method()) == self.predictions:
            return None
        return (
            "Predictions differ after retraining with the same seed. Seed every generator from self.context.seed. "
            "If training length depends on wall time, set a fixed number of steps in brief_settings."
        )
