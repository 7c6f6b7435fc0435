"""APLS, TOPO, GEO and junction-F1 under named protocols."""

from roadbench.metrics.api import apls, geo, junction_f1, topo
from roadbench.metrics.evaluation import Evaluation, Summary, evaluate, evaluate_protocols
from roadbench.metrics.explain import (
    ERROR_KINDS,
    Explanation,
    TileExplanations,
    explain_apls,
    explain_tiles,
    locate_errors,
    repair_proposal,
)
from roadbench.metrics.protocols import PROTOCOLS, SCORES, Protocol, get_protocol
from roadbench.metrics.results import AplsDirection, AplsResult, GeoResult, JunctionResult, PathError, TopoResult

__all__ = [
    "ERROR_KINDS",
    "PROTOCOLS",
    "SCORES",
    "AplsDirection",
    "AplsResult",
    "Evaluation",
    "Explanation",
    "GeoResult",
    "JunctionResult",
    "PathError",
    "Protocol",
    "Summary",
    "TileExplanations",
    "TopoResult",
    "apls",
    "evaluate",
    "evaluate_protocols",
    "explain_apls",
    "explain_tiles",
    "geo",
    "get_protocol",
    "junction_f1",
    "locate_errors",
    "repair_proposal",
    "topo",
]
