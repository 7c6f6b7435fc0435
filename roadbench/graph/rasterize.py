"""Rasterizing segments to distance maps."""

import math

import numpy as np

from roadbench._utils.jit import kernel
from roadbench._utils.typing import Floats, Floats32
from roadbench.graph.spatial_index import project_to_segment


def compute_distance_map(segments_px: Floats, shape: tuple[int, int], max_distance_px: float) -> Floats32:
    """Return each pixel centre's distance to the nearest of (m, 2, 2) `segments_px`, capped at `max_distance_px`."""
    distances = np.full(shape, max_distance_px, dtype=np.float32)
    _draw_segments(np.array(segments_px, order="C"), float(max_distance_px), distances)
    return distances


@kernel
def _draw_segments(segments: Floats, radius: float, distances: Floats32) -> None:
    height, width = distances.shape
    for k in range(len(segments)):
        x0, y0 = segments[k, 0, 0] - 0.5, segments[k, 0, 1] - 0.5
        dx, dy = segments[k, 1, 0] - 0.5 - x0, segments[k, 1, 1] - 0.5 - y0
        top, bottom = math.ceil(y0 + min(dy, 0.0) - radius), math.floor(y0 + max(dy, 0.0) + radius)
        for row in range(max(top, 0), min(bottom + 1, height)):
            # Only the interval [t0, t1] of the segment is within `radius` of this row.
            t0, t1 = 0.0, 1.0
            if dy != 0.0:
                t0 = min(max((row - radius - y0) / dy, 0.0), 1.0)
                t1 = min(max((row + radius - y0) / dy, 0.0), 1.0)
            left = math.ceil(x0 + min(t0 * dx, t1 * dx) - radius)
            right = math.floor(x0 + max(t0 * dx, t1 * dx) + radius)
            for column in range(max(left, 0), min(right + 1, width)):
                distance, _ = project_to_segment(column - x0, row - y0, dx, dy)
                if distance < distances[row, column]:
                    distances[row, column] = distance
