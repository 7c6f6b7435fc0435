"""The step from an interpreted mask to a graph."""

import math

from roadbench.errors import GraphError
from roadbench.graph.base import BaseGraph
from roadbench.graph.mask_values import MAX_ROAD_FRACTION, RoadMap
from roadbench.graph.postprocessing import trace_probabilities
from roadbench.graph.simplify import simplify_graph
from roadbench.graph.skeleton import trace_centrelines

_SIMPLIFY_TOLERANCE_PX = 0.75
_SATURATED_FRACTION = 0.95


def trace_road_map(road_map: RoadMap, pixel_size_m: float) -> BaseGraph:
    """Return the centrelines of `road_map` in pixels, traced with limits in metres.

    A mask that is nearly all road has no centrelines, and an empty graph would score 1 on a tile without roads.
    It becomes its outline, which scores as false road against any truth.
    """
    if not 0 < pixel_size_m < math.inf:
        raise GraphError(f"pixel_size_m={pixel_size_m} must be positive and finite.")
    if not road_map.is_road.any():
        return BaseGraph()
    if road_map.coverage < _SATURATED_FRACTION:
        if road_map.probabilities is None:
            graph = simplify_graph(trace_centrelines(road_map.is_road, pixel_size_m), _SIMPLIFY_TOLERANCE_PX)
        else:
            graph_m = trace_probabilities(road_map.probabilities, road_map.threshold, pixel_size_m)
            graph = BaseGraph(graph_m.nodes / pixel_size_m, graph_m.edges)
        if not graph.is_empty or road_map.coverage <= MAX_ROAD_FRACTION:
            return graph
    height, width = road_map.is_road.shape
    return BaseGraph([(0, 0), (width, 0), (width, height), (0, height)], [(0, 1), (1, 2), (2, 3), (3, 0)])
