"""Spatial statistics that distinguish labels, antialiased masks, probabilities and noise."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roadbench._utils.typing import Bools

FAINT_LIMIT = 32
"""An 8-bit value within this distance of 0 or 255 may be compression noise."""

_MAX_EXACT_LEVEL_COUNT = 256
_LEVEL_SAMPLE_COUNT = 4096
_MIN_NOISE_CHANGE_RATIO = 0.9  # Lines of 1 px give 0.75, and independent pixels give 1.
_MIN_FLAT_FRACTION = 0.3
_MIN_FLAT_PIXEL_COUNT = 16
_MAX_THIN_CLASS_COUNT = 8


def list_levels(values: NDArray[Any]) -> NDArray[Any]:
    """Return the sorted distinct values. If there are over 256, return at least that many, with both extremes."""
    if values.dtype == np.uint8:
        # Only the first value of each run is counted, which is several times faster on a mask.
        flat = values.ravel()
        return np.flatnonzero(np.bincount(np.concatenate((flat[:1], flat[1:][flat[1:] != flat[:-1]]))))
    sample = np.unique(values.ravel()[:: max(values.size // _LEVEL_SAMPLE_COUNT, 1)])
    if len(sample) > _MAX_EXACT_LEVEL_COUNT:
        return np.union1d(sample, (values.min(), values.max()))
    return np.unique(values)


def is_noise(values: NDArray[Any]) -> bool:
    """Return whether neighbouring pixels of an 8-bit or boolean array differ as often as random pairs do."""
    frequencies = np.bincount(values.ravel()) / values.size
    pairs = [*_iterate_neighbours(values), (values[1:, 1:], values[:-1, :-1]), (values[1:, :-1], values[:-1, 1:])]
    change_rate = sum(np.count_nonzero(a != b) for a, b in pairs) / sum(a.size for a, _ in pairs)
    return bool(change_rate > _MIN_NOISE_CHANGE_RATIO * (1 - frequencies @ frequencies))


def has_classes(values: NDArray[Any], levels: NDArray[Any]) -> bool:
    """Return whether `values`, whose three or more distinct integers are `levels`, are labels and not a gradation.

    A class is a value below 255 that forms flat regions with abrupt edges. The steps of a gradation are either
    narrow or one level high.
    """
    indices = levels.searchsorted(values).astype(np.uint8)
    if levels[-1] == 255 and levels[-2] < FAINT_LIMIT:  # The ignored value is not evidence of classes.
        indices[indices == len(levels) - 1] = 0
    if is_noise(indices):
        return False
    if len(levels) == 3:
        return True
    edge_counts, abrupt_counts = np.zeros((2, len(levels)), np.int64)
    for a, b in _iterate_neighbours(indices):
        is_edge = a != b
        upper, lower = np.maximum(a[is_edge], b[is_edge]), np.minimum(a[is_edge], b[is_edge])
        edge_counts += np.bincount(upper, minlength=len(levels))
        abrupt_counts += np.bincount(upper[levels[upper] - levels[lower] > 1], minlength=len(levels))
    is_class = (abrupt_counts > edge_counts / 2) & ((levels <= 255 - FAINT_LIMIT) | (levels > 255))
    if len(levels) > _MAX_THIN_CLASS_COUNT or levels[-2] >= FAINT_LIMIT:
        corner = indices[:-1, :-1]
        is_flat = (corner == indices[1:, :-1]) & (corner == indices[:-1, 1:])
        flat_counts = np.bincount(corner[is_flat], minlength=len(levels))
        pixel_counts = np.bincount(corner.ravel(), minlength=len(levels))
        is_class &= flat_counts >= np.maximum(_MIN_FLAT_FRACTION * pixel_counts, _MIN_FLAT_PIXEL_COUNT)
    return bool(is_class.any())


def count_intermediate_blocks(values: NDArray[np.uint8]) -> int:
    """Count the 3 x 3 blocks that are neither dark nor bright. Antialiased edges and ringing are narrower."""
    is_intermediate = (values >= FAINT_LIMIT) & (values <= 255 - FAINT_LIMIT)
    rows = is_intermediate[2:] & is_intermediate[1:-1] & is_intermediate[:-2]
    return int(np.count_nonzero(rows[:, 2:] & rows[:, 1:-1] & rows[:, :-2]))


def is_peak_value(values: NDArray[Any], is_selected: Bools, full_scale: float) -> bool:
    """Return whether most pixels beside the selected ones lie between half of `full_scale` and `full_scale`."""
    pairs = zip(_iterate_neighbours(values), _iterate_neighbours(is_selected), strict=True)
    border = np.concatenate([np.where(is_a, b, a)[is_a != is_b] for (a, b), (is_a, is_b) in pairs])
    return bool(np.count_nonzero((border > full_scale / 2) & (border < full_scale)) > len(border) / 2)


def _iterate_neighbours(values: NDArray[Any]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    yield values[1:], values[:-1]
    yield values[:, 1:], values[:, :-1]
