"""Experiment tracking through the trackers of accelerate, which is an optional dependency."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from roadbench._utils.typing import Pixels
from roadbench.errors import RunError, SettingsError, format_exception, format_unknown_name

_PROJECT_NAME = "roadbench"
_IMAGE_LIST_TRACKERS = ("wandb", "swanlab")  # Their `log_images` takes a list of images for each name.


def find_tracker_type(name: str) -> Any:
    """Return accelerate's tracker class `name`. Raise `SettingsError` if it is unknown or not installed."""
    try:
        from accelerate import tracking
    except ImportError:
        raise SettingsError(f"track={name!r} needs accelerate. Install it: pip install 'roadbench[track]'.") from None
    if name not in tracking.LOGGER_TYPE_TO_CLASS:
        raise SettingsError(format_unknown_name("tracker", name, tracking.LOGGER_TYPE_TO_CLASS))
    if name in tracking.LoggerType and name not in map(str, tracking.get_available_trackers()):
        raise SettingsError(f"track={name!r} needs the package {name}. Install it: pip install {name}.")
    return tracking.LOGGER_TYPE_TO_CLASS[name]


class AccelerateTracker:
    """A `Tracker` that writes to a started tracker of accelerate. A failure to log does not stop the run."""

    def __init__(self, backend: Any) -> None:
        self._backend, self._has_warned, self._is_closed = backend, False, False
        self.last_step = 0

    def log(self, values: Mapping[str, float], step: int) -> None:
        """Log the finite `values`."""
        self.last_step = max(self.last_step, step)
        self._call_backend("log", {name: float(x) for name, x in values.items() if math.isfinite(x)}, step=step)

    def log_images(self, images: Mapping[str, Pixels], step: int) -> None:
        """Log `images`, if the tracker supports images."""
        if self._backend.name == "tensorboard":
            batches = {name: image[None] for name, image in images.items()}
            self._call_backend("log_images", batches, step=step, dataformats="NHWC")
        elif self._backend.name in _IMAGE_LIST_TRACKERS:
            self._call_backend("log_images", {name: [image] for name, image in images.items()}, step=step)
        elif hasattr(self._backend, "log_images"):
            self._call_backend("log_images", dict(images), step=step)

    def close(self) -> None:
        """Flush the log and end the tracker's run, unless that is done."""
        if not self._is_closed:
            self._call_backend("finish")
        self._is_closed = True

    def _call_backend(self, method_name: str, *args: object, **kwargs: object) -> None:
        try:
            getattr(self._backend, method_name)(*args, **kwargs)
        except Exception as error:
            if not self._has_warned:
                logging.getLogger("roadbench").warning(
                    "The tracker %s failed, so its log is incomplete (%s).", self._backend.name, format_exception(error)
                )
            self._has_warned = True


@contextmanager
def open_tracker(
    name: str | None, directory: Path, configuration: Mapping[str, Any]
) -> Iterator[AccelerateTracker | None]:
    """Yield the tracker `name`, or None if `name` is None. One that writes files appends to ``directory / name``.

    Any other tracker gets `configuration` as its hyperparameters, since it has no access to the run's record.
    """
    if name is None:
        yield None
        return
    tracker_type = find_tracker_type(name)
    from accelerate import PartialState

    try:
        PartialState()  # The trackers require it.
        writes_files = tracker_type.requires_logging_directory
        backend = tracker_type(name, directory) if writes_files else tracker_type(_PROJECT_NAME)
        backend.start()
        if not writes_files:
            backend.store_init_configuration(dict(configuration))
    except Exception as error:
        raise RunError(f"Cannot start track={name!r} ({format_exception(error)}).") from error
    tracker = AccelerateTracker(backend)
    try:
        yield tracker
    finally:
        tracker.close()
