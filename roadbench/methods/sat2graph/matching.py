"""The search that both decoders use to match a slot with the vertex at its other end."""

import numpy as np
from scipy.spatial import KDTree

from roadbench._utils.typing import Floats, Ints

_LENGTH_EPSILON_PX = 1e-9


def find_pairs(points: Floats, candidates: Floats, radius_px: float) -> tuple[Ints, Ints, Floats]:
    """Return the index in `points`, the index in `candidates` and the distance of each pair within `radius_px`."""
    pairs = KDTree(points).sparse_distance_matrix(KDTree(candidates), radius_px, output_type="ndarray")
    return pairs["i"].astype(np.int64), pairs["j"].astype(np.int64), pairs["v"]


def compute_cosines(first: Floats, second: Floats) -> Floats:
    """Return the cosine between (..., 2) vectors, or 0 where one has no length."""
    (x0, y0), (x1, y1) = np.moveaxis(first, -1, 0), np.moveaxis(second, -1, 0)
    cosines: Floats = (x0 * x1 + y0 * y1) / np.maximum(np.hypot(x0, y0) * np.hypot(x1, y1), _LENGTH_EPSILON_PX)
    return cosines


def select_min_cost(groups: Ints, costs: Floats) -> Ints:
    """Return the index of the lowest cost in each of the `groups` that has a finite one."""
    indices = np.flatnonzero(np.isfinite(costs))
    indices = indices[np.lexsort((costs[indices], groups[indices]))]
    return indices[np.diff(groups[indices], prepend=-1) > 0]
