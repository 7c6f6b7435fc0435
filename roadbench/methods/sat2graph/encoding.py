"""The graph-tensor encoding: a vertex has one slot for each 60-degree sector, with the vector of its edge there."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from roadbench._utils.typing import Floats, Floats32, Ints, Maps
from roadbench.graph import RoadGraph
from roadbench.graph.geometry import compact_graph, subdivide_edges
from roadbench.graph.topology import build_adjacency, find_chains
from roadbench.learning import Labels, Tensors, View, road_mask

SLOT_COUNT = 6
VECTOR_UNIT_PX = 25.0
DENSE_STRIDE = 4
DENSE_EDGE_PX = 12
"""The length of road that an edge of the dense encoding spans."""

# The channels of the maps. A slot's vector is multiplied by its probability, so that views average correctly.
ROAD, VERTEX = 0, 1
_SLOTS, _WEIGHTED_VECTORS, OFFSETS = slice(2, 8), slice(8, 20), slice(20, 22)

_SECTOR_RAD = 2 * math.pi / SLOT_COUNT
_PAPER_SPACING_PX = 20.0
_PAPER_SQUARE = np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)])
_MIN_LOOP_EDGE_COUNT = 3
_PROBABILITY_EPSILON = 1e-3

# The dense encoding, by distance from a cell's center. A target falls linearly from 1 to 0 over its range.
_ROAD_RANGE_PX = (2.5, 4.5)
_KEYPOINT_RANGE_PX = (3.0, 6.0)
_KEYPOINT_CAPTURE_PX = 4.0
_SUPERVISION_RADIUS_PX = 7.0


class Slots(NamedTuple):
    """The (n, 6) probabilities and (n, 6, 2) vectors in pixels of n vertices."""

    probabilities: Floats
    vectors_px: Floats

    @property
    def lengths_px(self) -> Floats:
        """The (n, 6) lengths of the vectors."""
        return np.hypot(self.vectors_px[..., 0], self.vectors_px[..., 1])


def read_slots(maps: Maps, rows: Ints, columns: Ints) -> Slots:
    """Return the slots of the given cells of `maps`."""
    probabilities, weighted_vectors = (
        maps[part, rows, columns].T.astype(float) for part in (_SLOTS, _WEIGHTED_VECTORS)
    )
    vectors = weighted_vectors.reshape(-1, 2, SLOT_COUNT).swapaxes(1, 2)
    return Slots(probabilities, VECTOR_UNIT_PX * vectors / np.maximum(probabilities, _PROBABILITY_EPSILON)[..., None])


def get_slot_directions() -> Tensor:
    """Return the (2, 6) x and y of the unit vector in the middle of each slot's sector."""
    angles = (torch.arange(SLOT_COUNT) + 0.5) * _SECTOR_RAD - math.pi
    return torch.stack((angles.sin(), angles.cos()))


def compute_maps(outputs: Tensors, view: View) -> Tensor:
    """Convert the network's `outputs` for `view` to maps whose vectors and slots are in the image's orientation."""

    def invert_view(vectors: Tensor) -> tuple[Tensor, Tensor]:
        x, y = vectors.chunk(2, dim=1)[:: -1 if view[2] else 1]
        return -x if view[0] else x, -y if view[1] else y

    probabilities = outputs["slots"].sigmoid().contiguous()
    x, y = invert_view(outputs["vectors"].contiguous())
    slot_maps = [probabilities, probabilities * x, probabilities * y]
    if any(view):  # Swapping the axes does not map sectors onto sectors, so each vector selects its new slot.
        slots = ((torch.atan2(x, y) + math.pi) / _SECTOR_RAD).nan_to_num().long() % SLOT_COUNT
        slot_maps = [torch.zeros_like(values).scatter_add_(1, slots, values) for values in slot_maps]
    offsets = invert_view(outputs["offsets"]) if "offsets" in outputs else ()
    return torch.cat((outputs["road"].sigmoid(), outputs["vertices"].sigmoid(), *slot_maps, *offsets), dim=1)


def make_paper_labels(width_px: float, graph_px: RoadGraph, shape: tuple[int, int]) -> Labels:
    """Encode `graph_px` at stride 1, with a 3 x 3 square at each of its vertices, which are about 20 px apart."""
    graph = _resample_chains(graph_px)
    pixels = np.floor(graph.nodes).astype(np.int64)
    arcs = build_adjacency(len(pixels), graph.edges)
    table = _fill_slots(len(pixels), arcs.tail, (pixels[arcs.head] - pixels[arcs.tail]).astype(float))
    square_pixels = (pixels[:, None] + _PAPER_SQUARE).reshape(-1, 2)
    is_inside = ((square_pixels >= 0) & (square_pixels < shape[::-1])).all(axis=1)
    columns, rows = square_pixels[is_inside].T
    vertices, slots = np.zeros(shape, np.float32), np.zeros((3 * SLOT_COUNT, *shape), np.float32)
    vertices[rows, columns] = 1
    slots[:, rows, columns] = table.repeat(len(_PAPER_SQUARE), axis=1)[:, is_inside]
    road = road_mask(graph_px, shape, width_px)
    return {"road": road, "vertices": vertices, "slots": slots[:SLOT_COUNT], "vectors": slots[SLOT_COUNT:]}


def make_dense_labels(width_px: float, graph_px: RoadGraph, shape: tuple[int, int]) -> Labels:
    """Encode `graph_px` at stride 4, with every point of a road as a vertex.

    An image does not show where the paper's vertices lie along a road, so most of its targets cannot be predicted.
    Here each cell near a road describes the nearest point of it: its ``offsets`` in cells, and its edges to the points
    `DENSE_EDGE_PX` along the road, or to a nearer keypoint. Keypoints are junctions and dead ends, and make up
    ``vertices``. ``is_supervised`` marks the cells whose slots and offsets are defined.
    """
    graph = subdivide_edges(compact_graph(graph_px.nodes, graph_px.edges), 1.0)
    arcs = build_adjacency(len(graph.nodes), graph.edges)
    chains = find_chains(arcs)
    # Chains are concatenated on one axis of arc length, along which each entry looks both ways.
    points, chain_indices = graph.nodes[chains.nodes], chains.chain_indices
    arc_lengths = np.hypot(*np.diff(points, axis=0, prepend=points[:1]).T).cumsum() + chain_indices
    bounds = arc_lengths[chains.start[chain_indices]], arc_lengths[chains.start[chain_indices + 1] - 1]
    tip_lengths = np.clip(arc_lengths + np.array([[-DENSE_EDGE_PX], [DENSE_EDGE_PX]]), *bounds)
    tips = points[arc_lengths.searchsorted(tip_lengths)]
    table = _fill_slots(len(graph.nodes) + 1, np.tile(chains.nodes, 2), (tips - points).reshape(-1, 2))

    rows, columns = (math.ceil(size / DENSE_STRIDE) for size in shape)
    centers = (np.indices((rows, columns))[::-1].reshape(2, -1).T + 0.5) * DENSE_STRIDE
    # A cell without a road in range gets the index past the last node, whose slots are empty.
    road_distances, node_indices = KDTree(graph.nodes).query(centers, distance_upper_bound=_SUPERVISION_RADIUS_PX)
    is_supervised = np.isfinite(road_distances)
    keypoints = np.flatnonzero(arcs.degree != 2)
    keypoint_distances, keypoint_indices = KDTree(graph.nodes[keypoints]).query(
        centers, distance_upper_bound=_KEYPOINT_RANGE_PX[1]
    )
    is_captured = keypoint_distances <= _KEYPOINT_CAPTURE_PX
    node_indices[is_captured] = keypoints[keypoint_indices[is_captured]]
    offsets = np.zeros(centers.shape, np.float32)
    offsets[is_supervised] = (graph.nodes[node_indices[is_supervised]] - centers[is_supervised]) / DENSE_STRIDE
    slots = table[:, node_indices].reshape(-1, rows, columns)
    return {
        "mask": road_mask(graph_px, shape, width_px),
        "road": np.interp(road_distances, _ROAD_RANGE_PX, (1, 0)).astype(np.float32).reshape(rows, columns),
        "vertices": np.interp(keypoint_distances, _KEYPOINT_RANGE_PX, (1, 0)).astype(np.float32).reshape(rows, columns),
        "is_supervised": is_supervised.reshape(rows, columns),
        "offsets": offsets.T.reshape(2, rows, columns),
        "slots": slots[:SLOT_COUNT],
        "vectors": slots[SLOT_COUNT:],
    }


def _fill_slots(vertex_count: int, vertex_indices: Ints, vectors_px: Floats) -> Floats32:
    """Return the (18, `vertex_count`) presence, x and y of each slot. A later edge overwrites an earlier one."""
    is_edge = vectors_px.any(axis=1)
    vertex_indices, (x, y) = vertex_indices[is_edge], vectors_px[is_edge].T / VECTOR_UNIT_PX
    slots = ((np.arctan2(x, y) + math.pi) / _SECTOR_RAD).astype(np.int64) % SLOT_COUNT
    table = np.zeros((3, SLOT_COUNT, vertex_count), np.float32)
    table[:, slots, vertex_indices] = np.ones(len(x)), x, y
    return table.reshape(3 * SLOT_COUNT, vertex_count)


def _resample_chains(graph_px: RoadGraph) -> RoadGraph:
    """Replace each road between keypoints with equal edges of about `_PAPER_SPACING_PX`."""
    chains = find_chains(build_adjacency(len(graph_px.nodes), graph_px.edges))
    arc_lengths, nodes = chains.compute_offsets(graph_px.nodes), graph_px.nodes.tolist()
    edges: list[tuple[int, int]] = []
    for start, end in zip(chains.start[:-1], chains.start[1:], strict=True):
        path, lengths = chains.nodes[start:end], arc_lengths[start:end]
        edge_count = max(round(lengths[-1] / _PAPER_SPACING_PX), _MIN_LOOP_EDGE_COUNT if path[0] == path[-1] else 1)
        samples = np.linspace(0, lengths[-1], edge_count + 1)[1:-1]
        indices = [path[0], *range(len(nodes), len(nodes) + len(samples)), path[-1]]
        nodes += zip(*(np.interp(samples, lengths, axis) for axis in graph_px.nodes[path].T), strict=True)
        edges += pairwise(indices)
    return compact_graph(np.array(nodes, float).reshape(-1, 2), np.array(edges, np.int64).reshape(-1, 2))
