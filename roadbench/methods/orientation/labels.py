"""The orientation class of each cell, and the labels of a crop."""

import math

import numpy as np

from roadbench._utils.typing import Ints
from roadbench.graph import RoadGraph
from roadbench.graph.simplify import simplify_graph
from roadbench.graph.topology import build_adjacency, find_chains
from roadbench.learning import Labels, road_mask

BACKGROUND = 36
"""The class of cells away from roads. Classes 0 to 35 are directions."""
CLASS_COUNT = BACKGROUND + 1
_CLASS_WIDTH_DEGREES = 360 // BACKGROUND
_SIMPLIFY_TOLERANCE_PX = 1.2  # The paper's 4 px at 0.3 m/px.


def rasterize_orientation(graph_px: RoadGraph, shape: tuple[int, int], stride: int, radius_cells: float) -> Ints:
    """Return the class of each cell of side `stride` in an image of (height, width) `shape`.

    A road between junctions is directed towards the end that is nearer to the image's origin. Its class is its angle
    from the x axis towards the y axis, in steps of 10 degrees. Each segment covers the cells within `radius_cells` of
    its line and of its bounding box, and overwrites earlier segments.
    """
    graph = simplify_graph(graph_px, _SIMPLIFY_TOLERANCE_PX).transformed(1 / stride)
    chains = find_chains(build_adjacency(len(graph.nodes), graph.edges))
    origin_distances = np.hypot(*graph.nodes.T)
    is_reversed = origin_distances[chains.first] < origin_distances[chains.last]
    edges = chains.build_edges(np.ones(len(chains.nodes), bool))
    edges = np.where(is_reversed.repeat(np.diff(chains.start) - 1)[:, None], edges[:, ::-1], edges)
    classes = np.full((shape[0] // stride, shape[1] // stride), BACKGROUND)
    rows, columns = (np.arange(size) for size in classes.shape)
    for (x0, y0), (x1, y1) in (graph.nodes[edges] - 0.5).tolist():
        row_slice, column_slice = (
            slice(max(math.ceil(min(ends) - radius_cells), 0), max(math.floor(max(ends) + radius_cells) + 1, 0))
            for ends in ((y0, y1), (x0, x1))
        )
        angle = math.atan2(y1 - y0, x1 - x0)
        offsets = (rows[row_slice, None] - y0) * math.cos(angle) - (columns[column_slice] - x0) * math.sin(angle)
        direction_class = int(math.degrees(angle) // _CLASS_WIDTH_DEGREES) % BACKGROUND
        classes[row_slice, column_slice][np.abs(offsets) <= radius_cells] = direction_class
    return classes


def make_labels(width_px: float, radius_cells: float, graph_px: RoadGraph, shape: tuple[int, int]) -> Labels:
    """Create the anti-aliased mask, and the orientation at stride 4."""
    return {
        "mask": road_mask(graph_px, shape, width_px),
        "orientation_4": rasterize_orientation(graph_px, shape, 4, radius_cells),
    }


def make_paper_labels(width_px: float, radius_cells: float, graph_px: RoadGraph, shape: tuple[int, int]) -> Labels:
    """Create the binary mask and the orientation at strides 1, 2 and 4."""
    labels: Labels = {}
    for stride in (1, 2, 4):
        coverage = road_mask(
            graph_px.transformed(1 / stride), (shape[0] // stride, shape[1] // stride), width_px / stride
        )
        labels[f"mask_{stride}"] = (coverage >= 0.5).astype(np.float32)
        labels[f"orientation_{stride}"] = rasterize_orientation(graph_px, shape, stride, radius_cells)
    return labels
