"""Splitting images of any size into overlapping windows, and stitching the network's results for them."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from roadbench._utils.progress import track_progress
from roadbench._utils.typing import Maps, Pixels
from roadbench.errors import MethodError
from roadbench.learning.data import warp_image
from roadbench.learning.settings import SupervisedSettings

_MARGIN_PX = 128
_MIN_WINDOWS_FOR_PROGRESS_BAR = 10


class Inference(NamedTuple):
    """The network's result for an image or a window.

    Attributes
    ----------
    maps
        The (channels, rows, columns) result of `SupervisedMethod.maps`, averaged over views.
    features
        The (channels, rows, columns) float16 result of `SupervisedMethod.features`, if the method has any.
    """

    maps: Maps
    features: Maps | None = None


class _Span(NamedTuple):
    """A window's extent along one axis, and the part of it that is kept, in pixels."""

    start: int
    end: int
    keep_start: int
    keep_end: int


class _Window(NamedTuple):
    rows: _Span
    columns: _Span
    image_shape: tuple[int, int]
    is_last: bool


def get_zoomed_shape(image: Pixels, zoom: float) -> tuple[int, int]:
    """Return the (height, width) of `image` at the network's scale."""
    return max(round(image.shape[0] * zoom), 1), max(round(image.shape[1] * zoom), 1)


def infer_in_windows(
    images: Iterable[Pixels],
    infer_windows: Callable[[Iterable[Pixels]], Iterator[Inference]],
    settings: SupervisedSettings,
    map_type: type[np.number[Any]],
) -> Iterator[Inference]:
    """Yield the stitched result of each image, with maps of `map_type`.

    Only the interior of a window is kept, where the network has context on every side. Windows start on the
    encoder's grid, so a pixel has the same features in every window that contains it.

    `infer_windows` may read ahead, into later images. An error in reading an image is raised only after the results
    of the images before it have been yielded.
    """
    pending_windows: deque[_Window] = deque()
    read_errors: list[Exception] = []

    def generate_windows() -> Iterator[Pixels]:
        try:
            for image in images:
                for window, pixels in _split_image(image, settings):
                    pending_windows.append(window)
                    yield pixels
        except Exception as error:
            read_errors.append(error)

    maps = features = None
    for result in infer_windows(generate_windows()):
        window = pending_windows.popleft()
        if not np.isfinite(result.maps).all():
            raise MethodError("The network's output is not finite. Try --set precision=fp32, or train again.")
        maps = _paste_window(maps, result.maps, window, map_type)
        if result.features is not None:
            features = _paste_window(features, result.features, window, np.float16)
        if window.is_last:
            yield Inference(maps, features)
            maps = features = None
    if read_errors:
        raise read_errors[0]


def _split_image(image: Pixels, settings: SupervisedSettings) -> Iterator[tuple[_Window, Pixels]]:
    """Yield the first window of `image` and every other one that is not entirely black."""
    image_shape = get_zoomed_shape(image, settings.zoom)
    row_spans, column_spans = (
        list(_split_axis(length_px, settings.window_px, settings.encoder_stride)) for length_px in image_shape
    )
    spans = [(rows, columns) for rows in row_spans for columns in column_spans]
    has_progress_bar = len(spans) >= _MIN_WINDOWS_FOR_PROGRESS_BAR
    previous = None  # A window is the last one only once the rest are known to be black.
    for rows, columns in track_progress(spans, "Predicting", len(spans)) if has_progress_bar else spans:
        origin = np.array([columns.start, rows.start]) / settings.zoom
        shape = (rows.end - rows.start, columns.end - columns.start)
        pixels = warp_image(image, np.eye(2) / settings.zoom, origin, shape)
        if previous is None or pixels.any():
            if previous is not None:
                yield previous
            previous = _Window(rows, columns, image_shape, is_last=False), pixels
    assert previous is not None
    yield previous[0]._replace(is_last=True), previous[1]


def _paste_window(stitched: Maps | None, values: Maps, window: _Window, dtype: type[np.number[Any]]) -> Maps:
    """Copy the interior of a window's `values` into `stitched`, which is allocated if it is None, and return it."""
    rows, columns = window.rows, window.columns
    stride = math.ceil((rows.end - rows.start) / values.shape[1])
    if stitched is None:
        stitched = np.zeros((len(values), *(math.ceil(length_px / stride) for length_px in window.image_shape)), dtype)
    target = stitched[:, *(slice(span.keep_start // stride, span.keep_end // stride) for span in (rows, columns))]
    kept = values[:, (rows.keep_start - rows.start) // stride :, (columns.keep_start - columns.start) // stride :]
    target[:] = kept[:, : target.shape[1], : target.shape[2]]
    return stitched


def _split_axis(length_px: int, window_px: int, grid_px: int) -> Iterator[_Span]:
    """Yield evenly sized windows that cover an axis, with boundaries on multiples of `grid_px`."""
    padded_px = math.ceil(length_px / grid_px) * grid_px
    interior_px = padded_px - 2 * _MARGIN_PX
    count = max(math.ceil(interior_px / (window_px - 2 * _MARGIN_PX)), 1)
    boundaries = [_MARGIN_PX + math.ceil(interior_px * index / count / grid_px) * grid_px for index in range(1, count)]
    for start, end in zip([0, *boundaries], [*boundaries, padded_px], strict=True):
        yield _Span(max(start - _MARGIN_PX, 0), min(end + _MARGIN_PX, padded_px), start, end)
