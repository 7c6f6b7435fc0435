"""Thinning a binary road mask to a graph of centrelines."""

import math
from itertools import product

import numpy as np
from scipy import ndimage
from skimage.morphology import skeletonize

from roadbench._utils.typing import Bools, Ints
from roadbench.graph.base import BaseGraph
from roadbench.graph.clipping import clip_graph
from roadbench.graph.simplify import merge_junctions, prune_spurs, smooth_graph
from roadbench.graph.topology import compact_arrays, label_components

# Thinning shortens a road by half its width, so roads are first extended past the border.
_MIN_PADDING_PX = 8
_PADDING_WIDTH_RATIO = 0.75
_BLOCK_PX = 4096
_JUNCTION_CLUSTER_PX = 2.0  # Merges the adjacent skeleton pixels of one junction.
_SMOOTHING_ITERATION_COUNT = 4
_MAX_ROAD_WIDTH_M = 64.0
_MIN_SPUR_M = 3.0
# A solid patch contains a square whose side is this multiple of the median road width, within these limits.
_PATCH_WIDTH_RATIO = 3
_PATCH_SIDE_RANGE_M = (24, 96)
_MAX_PATCH_BIAS = 1.25  # The factor by which patches may inflate the mean road width before they are excluded.


def trace_centrelines(is_road: Bools, pixel_size_m: float | None = None) -> BaseGraph:
    """Thin `is_road` to a graph in pixels, with one node per skeleton pixel.

    Thinning leaves spurs, loops around holes, and crossings split into two junctions. These artefacts scale with
    the road width, so the mask's mean width sets the clean-up thresholds.

    With `pixel_size_m`, the limits are in metres, solid patches do not count towards the mean width, and the padding
    grows with that width. Without it, a pixel counts as a metre and the padding is constant, which suits a
    network's output, whose roads have the width of its labels.
    """
    if not is_road.any():
        return BaseGraph()
    pixels_per_m = 1 / min(pixel_size_m or 1, 1)  # The artefacts of coarser masks are still whole pixels.
    padding_px, max_width_px = _MIN_PADDING_PX, _MAX_ROAD_WIDTH_M * pixels_per_m
    padded = np.pad(is_road, padding_px, mode="edge")
    width_px = min(compute_mean_width_px(padded), max_width_px)
    if pixel_size_m is not None:
        is_patch = _find_patches(padded, pixels_per_m)
        if is_patch is not None:
            road_width_px = compute_mean_width_px(padded & ~is_patch)
            width_px = road_width_px if 0 < road_width_px * _MAX_PATCH_BIAS < width_px else width_px
        if width_px > 2 * padding_px:
            padding_px = math.ceil(width_px * _PADDING_WIDTH_RATIO)
            padded = np.pad(is_road, padding_px, mode="edge")
    graph = _build_pixel_graph(_skeletonize_blocks(padded, width_px, max_width_px))
    graph = prune_spurs(merge_junctions(graph, _JUNCTION_CLUSTER_PX), width_px)
    graph = smooth_graph(graph, _SMOOTHING_ITERATION_COUNT).transformed(offset=-padding_px)
    graph = clip_graph(merge_junctions(graph, width_px), (0, 0, is_road.shape[1], is_road.shape[0]))
    return prune_spurs(graph, _MIN_SPUR_M * pixels_per_m)


def compute_mean_width_px(is_road: Bools) -> float:
    """Return ``2 * area / perimeter``, the width of long strips."""
    boundary_px = np.count_nonzero(is_road[1:] != is_road[:-1]) + np.count_nonzero(is_road[:, 1:] != is_road[:, :-1])
    # A pixel boundary is on average 4 / pi times as long as the true perimeter.
    return float(2 * np.count_nonzero(is_road) / max(boundary_px * np.pi / 4, 1))


def _find_patches(is_road: Bools, pixels_per_m: float) -> Bools | None:
    """Return the solid regions that are far wider than the roads, or None if there are none."""
    min_side_px, max_side_px = (round(side_m * pixels_per_m) for side_m in _PATCH_SIDE_RANGE_M)
    # A patch covers 4 x 4 points of this lattice, which rules out most masks at little cost.
    stride_px = min_side_px // 4
    if not ndimage.binary_erosion(is_road[::stride_px, ::stride_px], np.ones((4, 4), bool)).any():
        return None
    scanlines = (is_road[::stride_px], is_road[:, ::stride_px].T)
    run_limits = np.concatenate([np.flatnonzero(np.diff(lines, prepend=False, append=False)) for lines in scanlines])
    median_width_px = np.median(run_limits[1::2] - run_limits[::2])
    side_px = int(np.clip(_PATCH_WIDTH_RATIO * median_width_px, min_side_px, max_side_px))
    # A morphological opening on a coarser lattice, dilated by one cell to include the patches' edges.
    cell_px = max(side_px // 8, 1)
    cell_count = side_px // cell_px | 1
    cores = ndimage.minimum_filter(is_road[::cell_px, ::cell_px], cell_count, mode="constant")
    if not cores.any():
        return None
    is_patch: Bools = ndimage.maximum_filter(cores, cell_count + 2).repeat(cell_px, 0).repeat(cell_px, 1)
    return is_patch[: is_road.shape[0], : is_road.shape[1]]


def _skeletonize_blocks(is_road: Bools, width_px: float, max_width_px: float) -> Bools:
    """Skeletonize in overlapping blocks, to bound memory. The result is zero-padded by one pixel."""
    skeleton = np.zeros(np.add(is_road.shape, 2), bool)
    interior, overlap_px = skeleton[1:-1, 1:-1], 2 * int(max_width_px)
    for top, left in product(range(0, is_road.shape[0], _BLOCK_PX), range(0, is_road.shape[1], _BLOCK_PX)):
        top_overlap, left_overlap = min(top, overlap_px), min(left, overlap_px)
        bottom, right = top + _BLOCK_PX, left + _BLOCK_PX
        block = is_road[top - top_overlap : bottom + overlap_px, left - left_overlap : right + overlap_px]
        thinned = skeletonize(_fill_holes(block, width_px**2 / 2))[top_overlap:, left_overlap:]
        interior[top:bottom, left:right] = thinned[:_BLOCK_PX, :_BLOCK_PX]
    return skeleton


def _fill_holes(is_road: Bools, min_area_px: float) -> Bools:
    """Fill background components smaller than `min_area_px`, each of which would become a loop."""
    # Labelling horizontal runs is several times faster than labelling pixels. The added column ends each row's last.
    pixels, stride = np.pad(is_road, ((0, 0), (0, 1)), constant_values=True).ravel(), is_road.shape[1] + 1
    starts, stops = np.flatnonzero(np.diff(pixels, prepend=True)).reshape(-1, 2).T
    # Each run touches a range of consecutive runs in the next row.
    first_below = stops.searchsorted(starts + stride, side="right")
    below_counts = starts.searchsorted(stops + stride) - first_below
    edges = np.column_stack((np.arange(len(starts)).repeat(below_counts), _expand_ranges(first_below, below_counts)))
    labels, lengths = label_components(len(starts), edges), stops - starts
    is_hole = np.bincount(labels, lengths)[labels] < min_area_px
    pixels[_expand_ranges(starts[is_hole], lengths[is_hole])] = True
    return pixels.reshape(-1, stride)[:, :-1]


def _expand_ranges(starts: Ints, counts: Ints) -> Ints:
    """Concatenate ``range(start, start + count)`` for each pair."""
    indices: Ints = np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)
    return indices


def _build_pixel_graph(skeleton: Bools) -> BaseGraph:
    """Connect the 8-neighbours of a zero-padded skeleton, omitting diagonals that share a 4-neighbour."""
    pixels, stride = skeleton.ravel(), skeleton.shape[1]
    indices = np.flatnonzero(pixels)
    has_right, has_below, has_left = pixels[indices + 1], pixels[indices + stride], pixels[indices - 1]
    masks_by_offset = {
        1: has_right,
        stride: has_below,
        stride + 1: pixels[indices + stride + 1] & ~has_right & ~has_below,
        stride - 1: pixels[indices + stride - 1] & ~has_left & ~has_below,
    }
    edges = [
        np.column_stack((np.flatnonzero(has_neighbour), indices.searchsorted(indices[has_neighbour] + offset)))
        for offset, has_neighbour in masks_by_offset.items()
    ]
    nodes = np.column_stack((indices % stride, indices // stride)) - 0.5
    return BaseGraph(*compact_arrays(nodes, np.concatenate(edges)))
