"""The public functions that compute one metric for one pair of graphs."""

from roadbench.graph.clipping import Box
from roadbench.metrics._apls.score import score_apls
from roadbench.metrics._geo import score_geo
from roadbench.metrics._junctions import score_junctions
from roadbench.metrics._topo.score import score_topo
from roadbench.metrics.alignment import GraphLike, GraphPair, align_graphs
from roadbench.metrics.coordinates import convert_to_protocol_frame
from roadbench.metrics.protocols import Protocol, get_protocol
from roadbench.metrics.results import AplsResult, GeoResult, JunctionResult, TopoResult


def apls(
    truth: GraphLike,
    proposal: GraphLike,
    protocol: str | Protocol = "standard",
    *,
    pixel_size_m: float | None = None,
    window_px: Box | None = None,
) -> AplsResult:
    """Compute APLS, which compares the lengths of shortest paths in two road graphs.

    Parameters
    ----------
    truth, proposal
        `RoadGraph`s or NetworkX graphs, in metres.
    protocol
        A name from `PROTOCOLS`, or the result of `get_protocol`.
    pixel_size_m, window_px
        Only for protocols that measure in pixels; see `get_protocol`.

    Returns
    -------
    AplsResult
        The score, and the control points and worst paths of each direction.

    Raises
    ------
    ProtocolError
        If `protocol` is unknown or does not define APLS.
    """
    protocol = get_protocol(protocol, pixel_size_m=pixel_size_m, window_px=window_px)
    return score_apls(*_prepare_pair("apls", truth, proposal, protocol, pixel_size_m), protocol)


def topo(truth: GraphLike, proposal: GraphLike, protocol: str | Protocol = "standard") -> TopoResult:
    """Compute TOPO, which compares the roads that are reachable from seed points on the truth.

    Parameters
    ----------
    truth, proposal
        `RoadGraph`s or NetworkX graphs, in metres.
    protocol
        A name from `PROTOCOLS`, or the result of `get_protocol`.

    Returns
    -------
    TopoResult
        Precision, recall and F1, and the scores of each seed.

    Raises
    ------
    ProtocolError
        If `protocol` is unknown or does not define TOPO.
    """
    protocol = get_protocol(protocol)
    return score_topo(*_prepare_pair("topo", truth, proposal, protocol), protocol)


def geo(truth: GraphLike, proposal: GraphLike, protocol: str | Protocol = "standard") -> GeoResult:
    """Compute GEO, which matches samples along all roads one to one, regardless of connectivity.

    Parameters
    ----------
    truth, proposal
        `RoadGraph`s or NetworkX graphs, in metres.
    protocol
        A name from `PROTOCOLS`, or the result of `get_protocol`.

    Returns
    -------
    GeoResult
        Precision, recall and F1, and the positions of matched and unmatched samples.

    Raises
    ------
    ProtocolError
        If `protocol` is unknown or does not define GEO.
    """
    protocol = get_protocol(protocol)
    return score_geo(*_prepare_pair("geo", truth, proposal, protocol), protocol)


def junction_f1(
    truth: GraphLike,
    proposal: GraphLike,
    protocol: str | Protocol = "standard",
    *,
    pixel_size_m: float | None = None,
    window_px: Box | None = None,
) -> JunctionResult:
    """Compute junction F1, which compares the positions of junctions and the bearings of their arms.

    Parameters
    ----------
    truth, proposal
        `RoadGraph`s or NetworkX graphs, in metres.
    protocol
        A name from `PROTOCOLS`, or the result of `get_protocol`.
    pixel_size_m, window_px
        Only for protocols that measure in pixels; see `get_protocol`.

    Returns
    -------
    JunctionResult
        Precision, recall and F1, and the positions of matched and unmatched junctions.

    Raises
    ------
    ProtocolError
        If `protocol` is unknown or does not define the junction metric.
    """
    protocol = get_protocol(protocol, pixel_size_m=pixel_size_m, window_px=window_px)
    return score_junctions(*_prepare_pair("junction", truth, proposal, protocol, pixel_size_m), protocol)


def _prepare_pair(
    metric: str, truth: GraphLike, proposal: GraphLike, protocol: Protocol, pixel_size_m: float | None = None
) -> GraphPair:
    protocol = protocol.select_metrics(metric)  # Raises if the protocol lacks the metric.
    return convert_to_protocol_frame(*align_graphs(truth, proposal, [protocol], pixel_size_m), protocol)
