"""Deciding which pixels of a mask are road, from its values and the user's options."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit

from roadbench._utils.typing import Bools, Maps
from roadbench.errors import GraphError, format_truncated_list
from roadbench.graph.mask_statistics import (
    FAINT_LIMIT,
    count_intermediate_blocks,
    has_classes,
    is_noise,
    is_peak_value,
    list_levels,
)
from roadbench.graph.skeleton import compute_mean_width_px

MAX_ROAD_FRACTION = 0.7
"""A mask with more road is inverted, or a failed prediction."""

_MAX_UNCHECKED_SIDE_PX = 64  # A single road can cover a mask this small.
_INVERTED_WIDTH_RANGE_PX = (0.9, 64.0)
_MAX_CLASS_COUNT = 32
_MAX_OVERSHOOT = 0.25  # Bicubic resampling takes probabilities this far outside 0..1.
_MAX_INTERMEDIATE_BLOCK_COUNT = 8  # Antialiasing leaves a few in acute corners.
_MIN_ROAD_PIXEL_COUNT = 256
_MAX_INTERMEDIATE_FRACTION = 0.5
_THRESHOLD_RANGE = (1e-4, 1 - 1e-4)
_THRESHOLD_OPTION = "--threshold (the setting `threshold`)"
_VALUES_OPTION = "--mask-values (the setting `mask_values`)"


@dataclass(frozen=True)
class RoadMap:
    """An interpreted mask.

    Attributes
    ----------
    is_road
        The (height, width) decision for each pixel.
    description
        How the values were interpreted.
    probabilities, threshold
        For a probability map, its values as floats in 0..1 or as uint8, and the decision threshold in 0..1.
    is_8_bit_probability
        Whether the values were taken as probabilities in 0..255.
    """

    is_road: Bools
    description: str
    probabilities: Maps | None = None
    threshold: float = 0.5
    is_8_bit_probability: bool = False

    @cached_property
    def coverage(self) -> float:
        """The fraction of pixels that are road, or 0 if the mask is too small for that to indicate an error."""
        is_small = min(self.is_road.shape) <= _MAX_UNCHECKED_SIDE_PX
        return 0.0 if is_small else np.count_nonzero(self.is_road) / self.is_road.size


def interpret_mask(
    mask: ArrayLike,
    mask_values: tuple[int, ...] | None = None,
    threshold: float | None = None,
    *,
    nodata: float | None = None,
    is_lossy: bool = False,
    are_options_shared: bool = False,
) -> RoadMap:
    """Decide which pixels of a mask are road.

    1. NaN, masked and `nodata` pixels are not road.
    2. `mask_values` selects classes.
    3. Of two values, the higher is road. Beside small labels, 255 is ignored. A 0/255 mask stays binary after
       antialiasing or lossy compression.
    4. `threshold` applies to the values as they are.
    5. Other values are probabilities in 0..1, 0..255 or 0..65535. Anything else is ambiguous.

    Parameters
    ----------
    mask
        A 2-D array, which may be a masked array.
    mask_values, threshold
        As in `RoadGraph.from_mask`.
    nodata
        The value that the file declares as nodata.
    is_lossy
        Whether the file was compressed with loss, so that its values cannot be classes.
    are_options_shared
        Whether the options may be meant for another file, as when they apply to both truth and proposal.
        They then leave a binary mask unchanged, and `mask_values` a probability map.

    Raises
    ------
    GraphError
        If the mask is invalid, ambiguous or inverted. The message lists its values and names the option to pass.
    """
    values = _fill_invalid(mask, nodata, mask_values)  # 1
    if threshold is not None and not np.isfinite(threshold):
        raise GraphError(f"threshold={threshold} must be finite.")
    levels = list_levels(values)
    binary_map = _read_binary(values, levels, is_lossy)
    if are_options_shared and mask_values is not None:
        is_boolean = np.asarray(mask).dtype == bool
        mask_values = _resolve_shared_values(values, levels, mask_values, nodata, is_boolean)
    if mask_values is not None:
        is_road = np.isin(values, mask_values)  # 2
        if is_lossy and binary_map is not None and levels[-1] > FAINT_LIMIT:
            is_road = np.isin(binary_map.is_road * np.uint8(255), mask_values)
        road_map = RoadMap(is_road, f"road is {format_truncated_list(mask_values)}, of {_format_levels(levels)}")
        # With shared options, 0 selects the dark roads of an inverted mask, but not the background of the other file.
        if not (are_options_shared and binary_map and 0 in mask_values and road_map.coverage > MAX_ROAD_FRACTION):
            return road_map
    if binary_map is not None and (threshold is None or (are_options_shared and _is_full_scale(levels, threshold))):
        road_map = binary_map  # 3
    elif threshold is not None:
        road_map = _apply_threshold(values, levels, threshold, is_lossy)  # 4
        road_map = road_map if binary_map is None else replace(road_map, probabilities=None)
    else:
        road_map = _read_probabilities(values, levels, is_lossy)  # 5
    _check_not_inverted(road_map, levels)
    return road_map


def _fill_invalid(mask: ArrayLike, nodata: float | None, mask_values: tuple[int, ...] | None) -> NDArray[Any]:
    """Return `mask` with its invalid pixels set to the background value, as uint8 if that loses nothing."""
    values = np.asarray(mask)
    if values.ndim != 2:
        raise GraphError(f"mask must be a 2-D array; got shape {values.shape}.")
    if values.dtype.kind not in "biuf":
        raise GraphError(f"mask must hold booleans or real numbers; got dtype {values.dtype}.")
    is_invalid = np.ma.getmask(mask) | (np.isnan(values) if values.dtype.kind == "f" else False)
    if nodata and nodata not in (mask_values or ()) and (is_nodata := values == nodata).any():
        if nodata in (1, 255) and mask_values is None and not is_nodata.all() and not values[~is_nodata].any():
            raise GraphError(
                f"the mask holds only 0 and {nodata:g}, and declares {nodata:g} as nodata. Pass {_VALUES_OPTION}: "
                f"{nodata:g} if those pixels are road, or the value that road has in the other tiles."
            )
        # A probability map that inherited its image's nodata value has that value along the middle of its roads.
        if not (nodata in (1, 255) and is_peak_value(values, is_nodata, nodata)):
            is_invalid = is_invalid | is_nodata
    if np.any(is_invalid):
        values = np.where(is_invalid, values.min(where=~is_invalid, initial=0), values)
    if values.dtype.kind == "f" and np.isinf(values).any():
        values = np.nan_to_num(values)
    if values.dtype != np.uint8 and values.min(initial=0) >= 0 and values.max(initial=0) <= 255:
        integers = values.astype(np.uint8)
        return integers if np.array_equal(integers, values) else values
    return values


def _read_binary(values: NDArray[Any], levels: NDArray[Any], is_lossy: bool) -> RoadMap | None:
    """Apply rule 3, or return None if the mask is not binary."""
    is_8_bit = values.dtype == np.uint8
    if len(levels) <= 1:
        is_full = len(levels) and (levels[0] == 1 or levels[0] > (127 if is_8_bit or levels[0] > 1 else 0.5))
        return RoadMap(np.full(values.shape, bool(is_full)), "all road" if is_full else "no road")
    low, high = levels[0], levels[-1]
    if is_lossy and high < FAINT_LIMIT:
        return None
    if len(levels) == 2:
        is_road = values == high
        is_faint = high <= 0 or (low >= 0 and high < 0.5) or (is_8_bit and 1 < high < FAINT_LIMIT and is_noise(values))
        if is_faint or (high == 1 and is_8_bit and _is_dense_noise(values)):
            return RoadMap(np.zeros_like(is_road), "no road")
        return RoadMap(is_road | (0.5 <= low < 1), f"binary, road is {high:g}")
    if not is_8_bit or high < 255 - FAINT_LIMIT:
        return None
    if high == 255 and levels[-2] < FAINT_LIMIT and not is_lossy:
        labels = np.where(values == 255, low, values)
        if not is_noise(labels):
            return (
                RoadMap(values == levels[1], f"binary, road is {levels[1]}, 255 is ignored")
                if len(levels) == 3
                else None
            )
        return RoadMap(values == 255, "binary, road is 255")
    if _is_class_mask(values, levels, is_lossy) or count_intermediate_blocks(values) > _MAX_INTERMEDIATE_BLOCK_COUNT:
        return None
    return RoadMap(values > 127, "binary, road is above 127")


def _is_dense_noise(values: NDArray[Any]) -> bool:
    """Return whether a 0/1 array is the rounding noise of faint 8-bit probabilities, which could percolate."""
    is_large = min(values.shape) > _MAX_UNCHECKED_SIDE_PX
    return is_large and 1 - MAX_ROAD_FRACTION < values.mean() < MAX_ROAD_FRACTION and is_noise(values)


def _is_class_mask(values: NDArray[Any], levels: NDArray[Any], is_lossy: bool) -> bool:
    return not is_lossy and _has_label_values(levels) and has_classes(values, levels)


def _has_label_values(levels: NDArray[Any]) -> bool:
    return len(levels) <= _MAX_CLASS_COUNT and bool((levels % 1 == 0).all())


def _resolve_shared_values(
    values: NDArray[Any], levels: NDArray[Any], mask_values: tuple[int, ...], nodata: float | None, is_boolean: bool
) -> tuple[int, ...] | None:
    """Return `mask_values`, or None for a probability map or a binary mask that they do not describe."""
    if 0 in mask_values:
        return mask_values
    if is_boolean or not _has_label_values(levels):
        return None
    if levels.tolist() in ([0, 1], [0, 1, 255]) and 1 not in mask_values:
        listed = ",".join(map(str, mask_values))
        raise GraphError(
            f"the mask has {_format_levels(levels)}, and mask_values={listed} applies to both sides. It may be binary, "
            f"or have no road. Name the side: --mask-values proposal:{listed}, truth:{listed}, or both."
        )
    is_0_or_255 = levels.tolist() in ([255], [0, 255]) and nodata != 255
    has_soft_edges = len(levels) > 3 and levels[-2] >= FAINT_LIMIT and not has_classes(values, levels)
    return None if (is_0_or_255 and 255 not in mask_values) or has_soft_edges else mask_values


def _is_full_scale(levels: NDArray[Any], threshold: float) -> bool:
    """Return whether a binary mask is 0/1 or 0/255, and `threshold` is not a choice among its intermediate values."""
    if len(levels) <= 3:
        return bool(len(levels)) and levels[-1] in (1, 255)
    return not FAINT_LIMIT <= threshold <= 255


def _apply_threshold(values: NDArray[Any], levels: NDArray[Any], threshold: float, is_lossy: bool) -> RoadMap:
    """Apply rule 4."""
    is_road, description = values >= threshold, f"road is at least {threshold:g}"
    if len(levels) <= 2 or _is_class_mask(values, levels, is_lossy):
        return RoadMap(is_road, description)
    low, high, is_integer = levels[0], levels[-1], values.dtype.kind != "f"
    is_unit_range = not is_integer and low >= -_MAX_OVERSHOOT and high <= 1 + _MAX_OVERSHOOT
    if (is_unit_range and threshold > 1) or (low >= 0 and (is_integer or high > FAINT_LIMIT) and 0 < threshold < 1):
        raise GraphError(
            f"threshold={threshold:g} is not in the range of the mask, which has {_format_levels(levels)}. "
            "Give it in the mask's own range."
        )
    if not is_unit_range and low < 0:
        logits = values.astype(np.float32, copy=False) if high < np.finfo(np.float32).max else values
        probabilities, unit_threshold = expit(logits), expit(threshold)
    else:
        scales = (scale for scale in (100, 255, 65535) if high <= scale and threshold < scale)
        scale = 1 if is_unit_range else next(scales, high)
        is_scaled = scale == 255 and values.dtype == np.uint8
        probabilities, unit_threshold = values if is_scaled else values / np.float32(scale), threshold / scale
    if not _THRESHOLD_RANGE[0] < unit_threshold < _THRESHOLD_RANGE[1]:
        return RoadMap(is_road, description)
    return RoadMap(is_road, description, probabilities, float(unit_threshold))


def _read_probabilities(values: NDArray[Any], levels: NDArray[Any], is_lossy: bool) -> RoadMap:
    """Apply rule 5."""
    low, high = levels[0], levels[-1]
    if _is_class_mask(values, levels, is_lossy):
        raise GraphError(
            f"the mask has {_format_levels(levels)}, which look like classes. Pass those that are road as "
            f"{_VALUES_OPTION}; or if they are probabilities, pass {_THRESHOLD_OPTION}."
        )
    if low >= -_MAX_OVERSHOOT and high <= 1 + _MAX_OVERSHOOT:
        return RoadMap(values >= 0.5, "probabilities in 0..1", values)
    if values.dtype == np.uint16 and high > 65535 / 2:
        return RoadMap(values > 65535 / 2, "probabilities in 0..65535", values / np.float32(65535))
    # Floats up to 100 may be positive logits, distances or percentages.
    if low < 0 or high > 255 or (values.dtype != np.uint8 and high <= 100):
        kind = "logits, for which 0 is the usual threshold" if low < 0 else "imagery, or in an unknown range"
        raise GraphError(
            f"the mask has {_format_levels(levels)}, so it does not hold probabilities. It may be {kind}. "
            f"Pass the lowest value that is road as {_THRESHOLD_OPTION}."
        )
    is_intermediate = (values >= FAINT_LIMIT) & (values <= 255 - FAINT_LIMIT)
    if high > 127 and np.count_nonzero(is_intermediate) > _MAX_INTERMEDIATE_FRACTION * values.size:
        raise GraphError(
            f"it looks like a photograph, not a mask: it has {_format_levels(levels)}, and most pixels are neither "
            f"dark nor bright. If it holds probabilities, pass {_THRESHOLD_OPTION}."
        )
    if high <= 100 and np.count_nonzero(is_high := values >= 50) >= _MIN_ROAD_PIXEL_COUNT and not is_noise(is_high):
        raise GraphError(
            f"the mask has {_format_levels(levels)}, so its range may be 0..100 or 0..255. "
            f"Pass {_THRESHOLD_OPTION}: 50 for the first, 128 for the second."
        )
    probabilities = values if values.dtype == np.uint8 else values / np.float32(255)
    return RoadMap(values >= 255 / 2, "probabilities in 0..255", probabilities, is_8_bit_probability=True)


def _check_not_inverted(road_map: RoadMap, levels: NDArray[Any]) -> None:
    """Raise `GraphError` if the mask is mostly road, and the rest has the shape of roads."""
    if not MAX_ROAD_FRACTION < road_map.coverage < 1:
        return
    is_background = ~road_map.is_road
    width_px, (min_width_px, max_width_px) = compute_mean_width_px(is_background), _INVERTED_WIDTH_RANGE_PX
    is_elongated = np.count_nonzero(is_background) / width_px > min(is_background.shape) / 2
    if min_width_px < width_px < max_width_px and is_elongated and not is_noise(is_background):
        raise GraphError(
            f"{road_map.coverage:.0%} of the mask is road, and the rest forms lines; it has {_format_levels(levels)}. "
            f"If its roads are dark, invert it. For a binary mask, pass the value of road as {_VALUES_OPTION}."
        )


def _format_levels(levels: NDArray[Any]) -> str:
    if len(levels) > _MAX_CLASS_COUNT:
        return f"values from {levels[0]:g} to {levels[-1]:g}"
    return f"the values {format_truncated_list((f'{level:g}' for level in levels), _MAX_CLASS_COUNT)}"
