"""A spatial hash of segments or points, which kernels can query."""

import math
from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Floats, Ints

_COLUMN_HASH_MULTIPLIER = 40503  # 2**16 divided by the golden ratio.
_MIN_BUCKET_COUNT = 64


class Grid(NamedTuple):
    """Items hashed by square cell. Memory is proportional to their total length, not their extent.

    Hash collisions add false candidates, so callers must check the distance.

    Attributes
    ----------
    cell_size
        The side of one cell.
    padding
        The maximum distance from a point of an item to the position under which it is indexed.
    start, items
        Bucket b holds the item indices ``items[start[b]:start[b + 1]]``.
    is_listed
        A work buffer for `query_grid`; all zeros between queries.
    candidates
        The output buffer of `query_grid`.
    """

    cell_size: float
    padding: float
    start: Ints
    items: Ints
    is_listed: Ints
    candidates: Ints


def build_segment_grid(a: Floats, b: Floats, cell: float) -> Grid:
    """Index the segments from ``a[k]`` to ``b[k]``."""
    start, items = _fill_buckets(np.array(a, order="C"), np.array(b, order="C"), float(cell))
    padding = 0.0 if a is b else cell / 2
    return Grid(float(cell), padding, start, items, np.zeros(len(a), np.int64), np.empty(len(a), np.int64))


def build_point_grid(points: Floats, cell: float) -> Grid:
    """Index (n, 2) `points`."""
    return build_segment_grid(points, points, cell)


@internal_kernel
def _hash_cell(column: int, row: int, bucket_count: int) -> int:
    return (column * _COLUMN_HASH_MULTIPLIER + row) & (bucket_count - 1)


@kernel
def _fill_buckets(a: Floats, b: Floats, cell: float) -> tuple[Ints, Ints]:
    # Each segment is split into pieces no longer than `cell`, and each piece is indexed by its midpoint.
    piece_counts = np.empty(len(a), np.int64)
    entry_count = 0
    for k in range(len(a)):
        piece_counts[k] = int(math.sqrt((b[k, 0] - a[k, 0]) ** 2 + (b[k, 1] - a[k, 1]) ** 2) / cell) + 1
        entry_count += piece_counts[k]
    bucket_count = _MIN_BUCKET_COUNT
    while bucket_count < entry_count:
        bucket_count *= 2
    start = np.zeros(bucket_count + 1, np.int64)
    entry_buckets, items = np.empty(entry_count, np.int64), np.empty(entry_count, np.int64)
    entry = 0
    for k in range(len(a)):
        for piece in range(piece_counts[k]):
            t = (piece + 0.5) / piece_counts[k]
            x, y = a[k, 0] + t * (b[k, 0] - a[k, 0]), a[k, 1] + t * (b[k, 1] - a[k, 1])
            entry_buckets[entry] = _hash_cell(math.floor(x / cell), math.floor(y / cell), bucket_count)
            start[entry_buckets[entry]] += 1
            entry += 1
    for bucket in range(bucket_count):
        start[bucket + 1] += start[bucket]
    for k in range(len(a) - 1, -1, -1):
        for _ in range(piece_counts[k]):
            entry -= 1
            start[entry_buckets[entry]] -= 1
            items[start[entry_buckets[entry]]] = k
    return start, items


@internal_kernel
def query_grid(grid: Grid, x: float, y: float, radius: float) -> int:
    """Write to ``grid.candidates`` a superset of the items within `radius` of (x, y) on both axes; return the count."""
    padded_radius = radius + grid.padding
    if (padded_radius / grid.cell_size) ** 2 > len(grid.candidates):
        for item in range(len(grid.candidates)):
            grid.candidates[item] = item
        return len(grid.candidates)
    count = 0
    for column in range(
        math.floor((x - padded_radius) / grid.cell_size), math.floor((x + padded_radius) / grid.cell_size) + 1
    ):
        for row in range(
            math.floor((y - padded_radius) / grid.cell_size), math.floor((y + padded_radius) / grid.cell_size) + 1
        ):
            bucket = _hash_cell(column, row, len(grid.start) - 1)
            for entry in range(grid.start[bucket], grid.start[bucket + 1]):
                item = grid.items[entry]
                if not grid.is_listed[item]:
                    grid.is_listed[item], grid.candidates[count] = 1, item
                    count += 1
    for entry in range(count):
        grid.is_listed[grid.candidates[entry]] = 0
    return count


@internal_kernel
def project_to_segment(x: float, y: float, dx: float, dy: float) -> tuple[float, float]:
    """Find the closest point to (x, y) on the segment from the origin to (dx, dy).

    Returns its distance from (x, y), and its fraction along the segment.
    """
    # Dividing twice reproduces the rounding of the TOPO reference script, which decides an edge's orientation.
    length = math.sqrt(dx * dx + dy * dy)
    t = (x * dx + y * dy) / length / length if length > 0.0 else 0.0
    t = 0.0 if t < 0.0 else 1.0 if t > 1.0 else t
    x, y = x - t * dx, y - t * dy
    return math.sqrt(x * x + y * y), t
