"""The public interface to the post-processing that the methods share."""

from roadbench._utils.typing import Maps
from roadbench.graph.gap_closing import Evidence
from roadbench.graph.postprocessing import Finish, finish, pixel_evidence, trace_probabilities, validate_probabilities
from roadbench.graph.road_graph import RoadGraph

__all__ = ["Evidence", "Finish", "finish", "graph_from_probabilities", "pixel_evidence"]


def graph_from_probabilities(road: Maps, threshold: float = 0.5, *, pixel_size_m: float | None = None) -> RoadGraph:
    """Trace a probability map and apply `finish` with its default thresholds.

    Parameters
    ----------
    road
        (height, width) road probabilities, as floats in 0..1 or as uint8, in an array or a tensor. Leading dimensions
        of size 1 are ignored.
    threshold
        The decision threshold, in 0..1. Pixels down to a quarter of it are traced too, and survive only where they
        connect roads of higher probability.
    pixel_size_m
        If given, the thresholds count metres instead of pixels, and adapt to wide roads and solid patches, as they do
        for an imported mask.

    Returns
    -------
    RoadGraph
        The graph in pixels.
    """
    graph = trace_probabilities(validate_probabilities(road), float(threshold), pixel_size_m)
    return RoadGraph(graph.nodes / (pixel_size_m or 1.0), graph.edges)
