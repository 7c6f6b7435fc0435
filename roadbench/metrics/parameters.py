"""The parameters of each metric. Their field names appear in protocol signatures.

Unless stated otherwise, lengths are in metres, or in pixels if the protocol's frame is ``pixels``.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ChainAplsParameters:
    """APLS with control points spaced along each chain, as in the SpaceNet challenge's Java scorer.

    Attributes
    ----------
    spacing
        The maximum distance between control points along a chain.
    snap_radius
        The maximum distance from a control point to its match in the other graph.
    same_point
        The distance below which two points are merged.
    max_sources, seed
        With more than `max_sources` matched control points, paths start from a random sample of that size.
    over_tiles
        The rule that aggregates per-tile scores.
    """

    spacing: float = 50.0
    snap_radius: float = 4.0
    same_point: float = 0.031
    max_sources: int = 4096
    seed: int = 0
    over_tiles: Literal["mean", "mean of cities"] = "mean"


@dataclass(frozen=True)
class DenseAplsParameters:
    """APLS on graphs subdivided into 2 m steps, as in Sat2Graph's Go scorer.

    Attributes
    ----------
    long_chain_nodes, spacing_nodes
        A chain of more than `long_chain_nodes` nodes gets a control point about every `spacing_nodes` nodes.
    min_path
        Pairs of matched points count only if their path is longer than this.
    claim_hops
        A match excludes the nodes within this many edges from later matches.
    tile_size, margin
        Control points lie in a square of `tile_size`, more than `margin` from its border.
    seed
        The seed of the order in which control points are matched.
    over_tiles
        The rule that aggregates per-tile scores.
    """

    long_chain_nodes: int
    spacing_nodes: int
    min_path: float
    claim_hops: int
    tile_size: float
    margin: float
    seed: int = 0
    over_tiles: Literal["mean"] = "mean"


@dataclass(frozen=True)
class TopoParameters:
    """TOPO. Its lengths are in degrees, as in Sat2Graph: 1e-5 is 1.11 m.

    Attributes
    ----------
    radius_deg, step_deg
        The maximum path length from a seed to a sample, and the spacing of samples.
    match_deg
        The maximum distance between matched samples, and from a seed to the proposal.
    over_tiles
        The rule that aggregates per-tile scores.
    """

    radius_deg: float = 1.5e-3
    step_deg: float = 5e-5
    match_deg: float = 1e-4
    over_tiles: Literal["mean", "F1 of means"] = "mean"


@dataclass(frozen=True)
class GeoParameters:
    """GEO. Its lengths are TOPO's, in degrees: 1e-5 is 1.11 m.

    Attributes
    ----------
    step_deg
        The spacing of samples along the roads.
    match_deg
        The maximum distance between matched samples.
    over_tiles
        The rule that aggregates per-tile scores.
    """

    step_deg: float = TopoParameters.step_deg
    match_deg: float = TopoParameters.match_deg
    over_tiles: Literal["mean"] = "mean"


@dataclass(frozen=True)
class JunctionParameters:
    """RoadTracer's junction metric.

    Attributes
    ----------
    cluster_radius
        Connected junctions within this distance form one cluster.
    match_radius
        The maximum distance between matched clusters, and the path length at which an arm's bearing is measured.
    border
        Clusters within this distance of the window's border are not counted.
    over_tiles
        The rule that aggregates per-tile scores.
    """

    cluster_radius: float
    match_radius: float
    border: float = 0.0
    over_tiles: Literal["pooled", "mean"] = "pooled"
