"""Protocols: each fixes every constant of the metrics and the rule that aggregates per-tile scores."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal

from roadbench.errors import ProtocolError, format_unknown_name
from roadbench.formats.frame_detection import SPACENET_CROP_MARGIN_PX, SPACENET_TILE_PX
from roadbench.graph.clipping import Box
from roadbench.metrics.parameters import (
    ChainAplsParameters,
    DenseAplsParameters,
    GeoParameters,
    JunctionParameters,
    TopoParameters,
)

METRICS = ("apls", "topo", "junction", "geo")
SCORES = ("apls", "topo_precision", "topo_recall", "topo_f1", "junction_f1", "geo_precision", "geo_recall", "geo_f1")

_FIELDS_ALLOWING_ZERO = {"seed", "margin", "border", "min_path", "claim_hops"}
_MAX_CONSTANT_VALUE = 1e12
_CONSTANTS_IN_EVERY_SIGNATURE = ("apls.max_sources", "apls.seed")
_SPACENET_CROP_SIDE_PX = SPACENET_TILE_PX - 2 * SPACENET_CROP_MARGIN_PX
_JAVA_PIXEL_SIZE_M = 0.31  # The Java scorer's fixed pixel size, which VecRoad's evaluation inherits.


@dataclass(frozen=True)
class Protocol:
    """A named set of metric parameters. Get one from `get_protocol`.

    Attributes
    ----------
    frame
        The transform applied to both graphs before scoring. ``canonical`` also disables the original scripts' quirks.
    apls, topo, junction, geo
        Each metric's parameters, or None if the protocol does not define it.
    pixel_size_m, window_px
        For the frame ``pixels``: the pixel size, and the (left, top, right, bottom) of the scored area.
    version
        Incremented whenever a change to roadbench changes this protocol's scores.
    """

    name: str
    summary: str
    frame: Literal["canonical", "as given", "flipped", "cropped", "pixels"]
    apls: ChainAplsParameters | DenseAplsParameters | None = None
    topo: TopoParameters | None = None
    junction: JunctionParameters | None = None
    geo: GeoParameters | None = None
    pixel_size_m: float = 1.0
    window_px: Box | None = None
    version: int = 1

    @property
    def is_legacy(self) -> bool:
        """Whether the protocol reproduces a published script, quirks included."""
        return self.frame != "canonical"

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of the metrics that the protocol defines."""
        return tuple(metric for metric in METRICS if getattr(self, metric) is not None)

    @property
    def constants(self) -> dict[str, Any]:
        """Every constant, by the name that `get_protocol` takes."""
        constants: dict[str, Any] = {}
        for metric in self.metrics:
            parameters = getattr(self, metric)
            constants |= {f"{metric}.{field.name}": getattr(parameters, field.name) for field in fields(parameters)}
        if self.frame == "pixels":
            constants |= {"pixel_size_m": self.pixel_size_m, "window_px": self.window_px}
        return constants

    def with_pixel_grid(self, pixel_size_m: float | None, window_px: Box | None = None) -> "Protocol":
        """Return a copy with `pixel_size_m` and `window_px` if the protocol measures in pixels, else the protocol."""
        return get_protocol(self, pixel_size_m=pixel_size_m, window_px=window_px) if self.frame == "pixels" else self

    def select_metrics(self, *metrics: str) -> "Protocol":
        """Return a copy that defines only `metrics`. Raise `ProtocolError` if the protocol lacks one of them."""
        for metric in metrics:
            if metric not in METRICS:
                raise ProtocolError(format_unknown_name("metric", metric, METRICS))
            if metric not in self.metrics:
                alternatives = ", ".join(name for name, protocol in PROTOCOLS.items() if metric in protocol.metrics)
                raise ProtocolError(f"Protocol {self.name!r} has no {metric} metric. Use one of: {alternatives}.")
        excluded_metrics: dict[str, Any] = {metric: None for metric in METRICS if metric not in metrics}
        return replace(self, **excluded_metrics)

    @cached_property
    def signature(self) -> str:
        """The name, version, APLS's sampling parameters and any changed constant. Compare only equal signatures."""
        defaults = PROTOCOLS[self.name].constants if self.name in PROTOCOLS else {}
        assignments = [
            f"{key}={value}".replace(" ", "")
            for key, value in self.constants.items()
            if key in _CONSTANTS_IN_EVERY_SIGNATURE or key not in defaults or defaults[key] != value
        ]
        return "|".join([self.name, f"v{self.version}", *assignments])


_SPACENET_APLS = DenseAplsParameters(
    long_chain_nodes=15,
    spacing_nodes=10,
    min_path=30.0,
    claim_hops=3,
    tile_size=float(_SPACENET_CROP_SIDE_PX),
    margin=30.0,
)
_SPACENET_TOPO = TopoParameters(over_tiles="F1 of means")

STANDARD_V1 = Protocol(
    "standard",
    "Recommended: deterministic, independent of node order and subdivision, and counts every tile.",
    "canonical",
    ChainAplsParameters(),
    TopoParameters(),
    JunctionParameters(cluster_radius=9.0, match_radius=11.7),
)
"""The protocol of stored records with a ``standard|v1`` signature. It has no GEO, and keeps redundant road."""

PROTOCOLS: Mapping[str, Protocol] = MappingProxyType(
    {
        protocol.name: protocol
        for protocol in (
            replace(STANDARD_V1, geo=GeoParameters(), version=2),
            Protocol(
                "cityscale",
                "City-Scale tables of PaLiS, Sat2Graph, RNGDet++ and SAM-Road.",
                "as given",
                DenseAplsParameters(
                    long_chain_nodes=37, spacing_nodes=25, min_path=100.0, claim_hops=4, tile_size=2048.0, margin=100.0
                ),
                TopoParameters(radius_deg=3e-3),
            ),
            Protocol(
                "spacenet",
                "SpaceNet scripts of RNGDet++ and SAM-Road, on the graphs as given.",
                "as given",
                _SPACENET_APLS,
                _SPACENET_TOPO,
            ),
            Protocol(
                "spacenet-samroad",
                f"As spacenet, in SAM-Road's frame: y becomes {SPACENET_TILE_PX} - y.",
                "flipped",
                _SPACENET_APLS,
                _SPACENET_TOPO,
            ),
            Protocol(
                "spacenet-rngdet",
                f"As spacenet, in RNGDet++'s frame: the central {_SPACENET_CROP_SIDE_PX} px.",
                "cropped",
                _SPACENET_APLS,
                _SPACENET_TOPO,
            ),
            Protocol(
                "spacenet-sat2graph",
                "Sat2Graph's SpaceNet table, with sparser control points.",
                "as given",
                replace(_SPACENET_APLS, long_chain_nodes=22, spacing_nodes=15),
                _SPACENET_TOPO,
            ),
            Protocol(
                "spacenet-challenge",
                "The SpaceNet challenge's Java scorer, in metres.",
                "as given",
                ChainAplsParameters(over_tiles="mean of cities"),
            ),
            Protocol(
                "vecroad",
                "VecRoad and the RL tracer thesis, in pixels.",
                "pixels",
                ChainAplsParameters(
                    spacing=50 / _JAVA_PIXEL_SIZE_M, snap_radius=4 / _JAVA_PIXEL_SIZE_M, same_point=0.1
                ),
                junction=JunctionParameters(cluster_radius=15.0, match_radius=19.5, border=256.0, over_tiles="mean"),
            ),
            Protocol(
                "roadtracer",
                "RoadTracer's junction metric, in pixels.",
                "pixels",
                junction=JunctionParameters(cluster_radius=85.0, match_radius=110.5, border=300.0),
            ),
        )
    }
)


def get_protocol(
    protocol: str | Protocol = "standard",
    changes: Mapping[str, float | str] | None = None,
    *,
    pixel_size_m: float | None = None,
    window_px: Box | None = None,
) -> Protocol:
    """Look up a protocol, and optionally override its constants.

    Parameters
    ----------
    protocol
        A name from `PROTOCOLS`, or a protocol.
    changes
        New values by name, such as ``{"apls.snap_radius": 6}``.
    pixel_size_m, window_px
        For protocols that measure in pixels: the pixel size, and the (left, top, right, bottom) of the scored area.

    Returns
    -------
    Protocol
        The protocol, whose signature lists every override.

    Raises
    ------
    ProtocolError
        If a name is unknown, or a value is out of range or does not apply to the protocol.
    """
    if not isinstance(protocol, Protocol):
        if protocol not in PROTOCOLS:
            raise ProtocolError(format_unknown_name("protocol", str(protocol), PROTOCOLS))
        protocol = PROTOCOLS[protocol]
    for name, argument in (("pixel_size_m", pixel_size_m), ("window_px", window_px)):
        if argument is not None and protocol.frame != "pixels":
            raise ProtocolError(
                f"{name}={argument} does not apply to protocol {protocol.name!r}, which measures in metres. Omit it."
            )
    if pixel_size_m is not None:
        protocol = replace(protocol, pixel_size_m=_parse_constant("pixel_size_m", pixel_size_m, float))
    if window_px is not None:
        protocol = replace(protocol, window_px=_parse_window(window_px))
    for key, value in (changes or {}).items():
        constant_types = {
            name: type(constant)
            for name, constant in protocol.constants.items()
            if "." in name and not isinstance(constant, str)
        }
        if key not in constant_types:
            raise ProtocolError(format_unknown_name(f"constant of {protocol.name}", key, constant_types))
        metric, name = key.split(".")
        parameters = replace(getattr(protocol, metric), **{name: _parse_constant(key, value, constant_types[key])})
        protocol = replace(protocol, **{metric: parameters})
    return protocol


def _parse_window(window_px: Box) -> Box:
    if len(window_px) != 4:
        raise ProtocolError(f"window_px must have 4 values (left, top, right, bottom); got {window_px}.")
    left, top, right, bottom = window_px
    if not (left < right and top < bottom):
        raise ProtocolError(
            f"window_px must be (left, top, right, bottom) with left < right and top < bottom; got {window_px}."
        )
    return float(left), float(top), float(right), float(bottom)


def _parse_constant(key: str, value: float | str, number_type: type[float]) -> float:
    """Convert `value` to `number_type` (int or float), and check the range of the constant `key`."""
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise ProtocolError(f"{key} must be a number; got {value!r}.")
    allows_zero = key.rpartition(".")[2] in _FIELDS_ALLOWING_ZERO
    if number < 0 or (number == 0 and not allows_zero):
        raise ProtocolError(f"{key} must be {'0 or more' if allows_zero else 'above 0'}; got {value!r}.")
    if number >= _MAX_CONSTANT_VALUE:
        raise ProtocolError(f"{key} must be below {_MAX_CONSTANT_VALUE:g}; got {value!r}.")
    if number != number_type(number):
        raise ProtocolError(f"{key} must be an integer; got {value!r}.")
    return number_type(number)
