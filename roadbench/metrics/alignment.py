"""Bringing a truth and a proposal into one frame."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from roadbench.errors import GraphError
from roadbench.formats.frame_detection import SPACENET_PIXEL_SIZE_M
from roadbench.formats.map_alignment import Side
from roadbench.formats.registry import LazyGraph
from roadbench.formats.relation import CoordinateHints, relate_graphs
from roadbench.formats.scaling import get_reading
from roadbench.graph import RoadGraph
from roadbench.graph.reading import Reading, measure_outside_footprint, summarize_readings
from roadbench.metrics.protocols import Protocol

if TYPE_CHECKING:
    import networkx as nx

type GraphLike = RoadGraph | nx.Graph
type GraphInput = GraphLike | Path | Callable[[], RoadGraph]
type GraphPair = tuple[RoadGraph, RoadGraph]


def build_hints(protocols: Iterable[Protocol] = (), pixel_size_m: float | None = None) -> CoordinateHints:
    """Return the user's `pixel_size_m`, and what `protocols` define about the scale of files."""
    protocols = list(protocols)
    return CoordinateHints(
        pixel_size_m,
        next((protocol.pixel_size_m for protocol in protocols if protocol.frame == "pixels"), None),
        SPACENET_PIXEL_SIZE_M if any(protocol.name == "spacenet-challenge" for protocol in protocols) else None,
    )


def load_graph_pair(
    truth: GraphInput, proposal: GraphInput, pixel_size_m: float | None, protocols: Iterable[Protocol] = ()
) -> GraphPair:
    """Read the inputs that are paths or functions, and relate the two graphs by `relate_graphs`."""
    sides = _read_side(truth, "truth", pixel_size_m), _read_side(proposal, "proposal", pixel_size_m)
    return relate_graphs(*sides, build_hints(protocols, pixel_size_m))


def align_graphs(
    truth: GraphLike, proposal: GraphLike, protocols: Iterable[Protocol] = (), pixel_size_m: float | None = None
) -> GraphPair:
    """Convert both graphs to `RoadGraph`s in one frame, by `relate_graphs`."""
    sides = _convert_to_road_graph(truth, "truth"), _convert_to_road_graph(proposal, "proposal")
    pair = relate_graphs(*sides, build_hints(protocols, pixel_size_m))
    if pair[0].reading is not None and not get_reading(sides[0]).is_related:
        warn_if_clipped([pair[0].reading])
    return pair


def warn_if_clipped(truth_readings: list[Reading]) -> None:
    """Log how much of the truth lies outside the proposals' footprints, for callers that print no readings."""
    if measure_outside_footprint(truth_readings)["length_m"]:
        logging.getLogger("roadbench").warning("Truth: %s.", summarize_readings(truth_readings))


def _convert_to_road_graph(graph: GraphLike, role: str) -> RoadGraph:
    if isinstance(graph, RoadGraph):
        return graph
    if not hasattr(graph, "adj"):
        raise GraphError(
            f"{role} must be a RoadGraph or a NetworkX graph; got {type(graph).__name__}. "
            "Read files with roadbench.read_graph."
        )
    return RoadGraph.from_networkx(graph)


def _read_side(source: GraphInput, role: str, pixel_size_m: float | None) -> Side:
    if isinstance(source, Path | str):
        return LazyGraph(Path(source), pixel_size_m).read_source()
    return _convert_to_road_graph(source() if callable(source) else source, role)
