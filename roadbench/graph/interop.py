"""Vectorized constructors of `RoadGraph`, for file readers."""

from roadbench._utils.typing import Floats, Ints
from roadbench.graph.conversion import join_polylines
from roadbench.graph.road_graph import RoadGraph


def from_vertices(vertices: Floats, line_indices: Ints) -> RoadGraph:
    """Build a graph from concatenated polylines, where ``vertices[k]`` is on line ``line_indices[k]``."""
    return RoadGraph(*join_polylines(vertices, line_indices))
