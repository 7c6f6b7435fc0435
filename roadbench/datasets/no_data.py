"""Removing the labels that lie on no-data, where no method can see a road."""

import math

import numpy as np

from roadbench._utils.typing import Bools, Pixels
from roadbench.graph import RoadGraph
from roadbench.graph.topology import compact_arrays
from roadbench.plugin.leaks import MAX_BLACK_LEVEL, MIN_WHITE_LEVEL

_MAX_GRID_SIDE_PX = 4096  # A larger image is subsampled, to bound memory.
_MIN_TAGGED_SIDE_M = 8.0  # With nodata=0, every black shadow pixel is tagged, and must not cut a road.
_MIN_FILL_SIDE_M = 32.0  # Wider than a saturated road.
_MIN_PIECE_LENGTH_M = 3.0
_SAMPLES_PER_CELL = 2


def clip_to_valid_pixels(graph: RoadGraph, image: Pixels, is_valid: Bools, pixel_size_m: float) -> RoadGraph:
    """Remove the parts of `graph` that lie on no-data.

    No-data is a region that the file tags as such and that is at least 8 m wide, or an untagged white or black
    region that is at least 32 m wide and touches the image's border.

    Parameters
    ----------
    graph
        Roads within the image, in metres.
    image, is_valid
        As returned by `RasterReader.read`.
    pixel_size_m
        The pixel size of `image`.

    Returns
    -------
    RoadGraph
        The clipped graph, or `graph` itself if none of it lies on no-data.
    """
    if graph.is_empty:
        return graph
    is_no_data, step = detect_no_data(image, is_valid, pixel_size_m)
    return _clip_by_mask(graph, is_no_data, step * pixel_size_m) if is_no_data.any() else graph


def detect_no_data(image: Pixels, is_valid: Bools, pixel_size_m: float) -> tuple[Bools, int]:
    """Return a mask of the no-data that `clip_to_valid_pixels` describes at every step-th pixel, and that step."""
    from scipy import ndimage

    step = math.ceil(max(is_valid.shape) / _MAX_GRID_SIDE_PX)
    image, is_valid, cell_size_m = image[::step, ::step], is_valid[::step, ::step], step * pixel_size_m
    is_no_data = np.zeros_like(is_valid, subok=False)
    if not is_valid.all():
        is_no_data |= _remove_narrow_regions(~is_valid, _MIN_TAGGED_SIDE_M / cell_size_m)
    border = (np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1])
    side_px = _MIN_FILL_SIDE_M / cell_size_m
    for low, high in ((0, MAX_BLACK_LEVEL), (MIN_WHITE_LEVEL, 255)):

        def is_fill(pixels: Pixels, low: int = low, high: int = high) -> Bools:
            is_in_range = (pixels >= low) & (pixels <= high)
            return is_in_range[..., 0] & is_in_range[..., 1] & is_in_range[..., 2]

        if sum(np.count_nonzero(is_fill(image[side])) for side in border) >= side_px:
            labels, _ = ndimage.label(_remove_narrow_regions(is_fill(image), side_px))
            border_labels = np.unique(np.concatenate([labels[side] for side in border]))
            is_no_data |= np.isin(labels, border_labels[border_labels > 0])
    return is_no_data, step


def _remove_narrow_regions(mask: Bools, side_px: float) -> Bools:
    """Open `mask` with a square of `side_px`, up to half of which may lie outside the image."""
    from scipy import ndimage

    size = 2 * round(side_px / 2) + 1
    opened: Bools = ndimage.maximum_filter(ndimage.minimum_filter(mask, size, mode="nearest"), size, mode="nearest")
    return opened


def _clip_by_mask(graph: RoadGraph, is_no_data: Bools, cell_size_m: float) -> RoadGraph:
    """Divide each edge into short intervals, and keep each run of intervals whose midpoints are valid."""
    segments, lengths_m = graph.segments, graph.edge_lengths_m
    counts = np.ceil(lengths_m * _SAMPLES_PER_CELL / cell_size_m).astype(int).clip(1)
    edge_indices = np.arange(len(counts)).repeat(counts)
    ranks = np.arange(len(edge_indices)) - (counts.cumsum() - counts)[edge_indices]
    origins, steps = segments[edge_indices, 0], ((segments[:, 1] - segments[:, 0]) / counts[:, None])[edge_indices]
    cells = ((origins + (ranks[:, None] + 0.5) * steps) / cell_size_m).astype(int)
    columns, rows = cells.clip(0, np.subtract(is_no_data.shape[::-1], 1)).T
    if (is_kept := ~is_no_data[rows, columns]).all():
        return graph
    is_first, is_last = ranks == 0, ranks == counts[edge_indices] - 1
    starts = np.flatnonzero(is_kept & (is_first | ~np.roll(is_kept, 1)))
    ends = np.flatnonzero(is_kept & (is_last | ~np.roll(is_kept, -1)))
    intervals = np.column_stack((starts, ends))
    cut_points = origins[intervals] + (ranks[intervals] + np.array([0, 1]))[..., None] * steps[intervals]
    is_original = np.column_stack((is_first[starts], is_last[ends]))
    cut_indices = len(graph.nodes) + np.arange(intervals.size).reshape(-1, 2)
    edges = np.where(is_original, graph.edges[edge_indices[starts]], cut_indices)
    # An edge along the ragged border of no-data leaves isolated slivers.
    is_sliver = ~is_original.any(axis=1) & (np.hypot(*(cut_points[:, 1] - cut_points[:, 0]).T) < _MIN_PIECE_LENGTH_M)
    nodes = np.concatenate((graph.nodes, cut_points.reshape(-1, 2)))
    return RoadGraph(*compact_arrays(nodes, edges[~is_sliver]), graph.georeference)
