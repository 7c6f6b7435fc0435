"""The fixed-size windows of SAM's encoder: averaging their masks, and scoring pairs in each of them."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from roadbench._utils.progress import track_progress
from roadbench._utils.typing import Floats, Ints, Maps, Pixels
from roadbench.errors import MethodError
from roadbench.graph.clipping import is_within_box
from roadbench.learning import Inference
from roadbench.learning.data import warp_image
from roadbench.learning.edges import EdgeScorer, find_neighbours
from roadbench.learning.windows import get_zoomed_shape
from roadbench.methods.sam_road.settings import SamRoadSettings


def list_window_origins(shape: tuple[int, int], settings: SamRoadSettings) -> list[tuple[int, int]]:
    """Return the (left, top) of evenly spaced, distinct windows of ``crop_px`` that cover a (height, width) image."""

    def list_starts(length_px: int) -> list[int]:
        last_start = max(length_px - settings.crop_px, 0)
        count = max(settings.windows_per_side, math.ceil(2 * last_start / settings.crop_px) + 1)
        return sorted({round(start) for start in np.linspace(0, last_start, count).tolist()})

    return [(left, top) for top in list_starts(shape[0]) for left in list_starts(shape[1])]


def average_windows(
    image: Pixels, infer_windows: Callable[[Iterable[Pixels]], Iterator[Inference]], settings: SamRoadSettings
) -> Inference:
    """Return the mean masks of the windows, and their features as (window_count, channels, rows, columns).

    The features are not stitched: they hold absolute positions, so they are comparable only within one window.
    """
    shape, size_px = get_zoomed_shape(image, settings.zoom), settings.crop_px
    origins, linear = list_window_origins(shape, settings), np.eye(2) / settings.zoom
    windows = (warp_image(image, linear, linear @ origin, (size_px, size_px)) for origin in origins)
    results = infer_windows(windows)
    if len(origins) > 1:
        results = iter(track_progress(results, "Predicting", len(origins)))
    masks, window_counts, features = np.zeros((2, *shape), np.float32), np.zeros(shape, np.uint16), []
    for (left, top), result in zip(origins, results, strict=True):
        if not np.isfinite(result.maps).all():
            raise MethodError("The masks of a window are not finite. Try --set precision=fp32.")
        region = np.s_[top : top + size_px, left : left + size_px]
        masks[:, *region] += result.maps[:, : shape[0], : shape[1]]
        window_counts[region] += 1
        features.append(result.features)
    masks /= window_counts
    return Inference(masks, np.array(features))


def score_in_windows(
    scorer: EdgeScorer,
    windows: Iterable[tuple[tuple[int, int], Maps]],
    settings: SamRoadSettings,
    vertices: Floats,
) -> tuple[Ints, Floats]:
    """Score each vertex against its neighbours in every (origin, features) window that contains it.

    Returns the distinct (source, target) pairs, and their mean scores over the windows that scored them.
    """
    keys, scores = [np.empty(0, np.int64)], [np.empty(0)]
    for origin, features in windows:
        points = vertices - origin
        box = (0, 0, features.shape[2] * scorer.stride, features.shape[1] * scorer.stride)
        members = np.flatnonzero(is_within_box(points, box))
        targets = find_neighbours(points[members], settings.target_count, settings.pair_radius_px)
        keys.append((members[:, None] * len(vertices) + members[targets])[targets >= 0])
        scores.append(scorer.score_pairs(features, points[members], targets)[targets >= 0])
    unique_keys, pair_indices, counts = np.unique(np.concatenate(keys), return_inverse=True, return_counts=True)
    pairs = np.column_stack(np.divmod(unique_keys, len(vertices)))
    return pairs, np.bincount(pair_indices, np.concatenate(scores)) / counts
