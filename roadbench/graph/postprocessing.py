"""Post-processing of traced roads, and the tracing of probability maps that applies it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from roadbench._utils.tensors import convert_tensor
from roadbench._utils.typing import Floats, Maps
from roadbench.errors import GraphError
from roadbench.graph.base import BaseGraph
from roadbench.graph.clipping import clip_graph, is_within_box
from roadbench.graph.gap_closing import (
    Evidence,
    bridge_gaps,
    extend_to_border,
    find_dead_ends,
    join_crossings,
    shorten_slanted_exits,
)
from roadbench.graph.simplify import drop_fragments, merge_junctions, open_small_loops, prune_spurs, simplify_graph
from roadbench.graph.skeleton import trace_centrelines
from roadbench.graph.subdivision import subdivide_edges

_MAX_NODE_WEIGHT = 8.0
_PROBABILITY_EPSILON = 1e-6
_MAX_OVERSHOOT = 0.25  # Bicubic upsampling takes probabilities slightly outside 0..1.
_UINT8_EPSILON = 0.25  # In grey levels; keeps the log-odds of 0 and 255 finite.
_BORDER_MARGIN_PX = 1.0
_PRUNING_PASS_COUNT = 2  # Removing both branches of a fork leaves a new spur.
_OUTPUT_TOLERANCE_PX = 0.3
_EVIDENCE_CELL_PX = 2
_TRACING_THRESHOLD_RATIO = 0.25
_TRACING_TOLERANCE_PX = 0.5
_NODE_SPACING_PX = 4.0


@dataclass(frozen=True)
class Finish:
    """The thresholds of `finish`, in pixels.

    In a weighted length, each pixel counts for ``clip(logit(probability) - logit(threshold) + base, 0, 8)``, so a
    short road survives if its probability is high.

    Parameters
    ----------
    stub
        The minimum weighted length of a dead-end branch before gaps are bridged.
    reach, allowance
        The maximum length and the maximum cost of an edge that bridges a gap.
    loop
        The minimum weighted length of a cycle.
    junction
        The minimum length of a road between two junctions.
    border
        The maximum distance by which a dead end is extended to the image border.
    spur, fragment
        The minimum weighted length of a dead-end branch, and of a connected component.
    cut_spur, cut_fragment
        The same for those that touch the image border, and so may continue outside the image.
    slant
        The offset for `shorten_slanted_exits`. A thinned mask needs none: its skeleton already bends to the border.
    base
        The weight of a pixel whose probability equals the threshold.
    """

    stub: float = 12.0
    reach: float = 56.0
    allowance: float = 18.0
    loop: float = 130.0
    junction: float = 5.6
    border: float = 12.0
    spur: float = 160.0
    cut_spur: float = 15.0
    fragment: float = 800.0
    cut_fragment: float = 128.0
    slant: float = 0.0
    base: float = 0.5


def finish[G: BaseGraph](graph: G, evidence: Evidence, shape: tuple[float, float], limits: Finish) -> G:
    """Close the gaps in a traced graph and remove its artefacts.

    1. Remove stubs, so that the remaining dead ends point along their roads.
    2. Bridge gaps by direction and probability, and add junctions at crossings that are not overpasses.
    3. Open small loops, and merge nearby junctions.
    4. Extend dead ends to the image border.
    5. Remove spurs and fragments of low weighted length.
    6. Shorten roads that leave the image at a slant.

    Parameters
    ----------
    graph
        The traced roads in pixels, with nodes a few pixels apart.
    evidence
        The network's road probabilities and overpass mask.
    shape
        The image's (height, width).
    limits
        The thresholds of the steps above.

    Returns
    -------
    RoadGraph
        The simplified graph in pixels, clipped to the image.
    """
    image_box = (0, 0, shape[1], shape[0])
    road, overpass = (convert_tensor(values, ndim=2) for values in (evidence.road, evidence.overpass))
    evidence = Evidence(np.asarray(road, np.float32), np.asarray(overpass, bool), *map(float, evidence[2:]))

    def compute_weights(graph: G) -> Floats:
        probabilities = evidence.road[evidence.cells(graph.nodes)].astype(float)
        probabilities = probabilities.clip(_PROBABILITY_EPSILON, 1 - _PROBABILITY_EPSILON)
        logits: Floats = np.log(probabilities / (1 - probabilities))
        threshold_logit = math.log(evidence.threshold / (1 - evidence.threshold))
        return (logits - threshold_logit + limits.base).clip(0, _MAX_NODE_WEIGHT)

    def select_limits(graph: G, interior_limit: float, border_limit: float) -> Floats:
        return np.where(is_within_box(graph.nodes, image_box, _BORDER_MARGIN_PX), interior_limit, border_limit)

    graph = prune_spurs(graph, limits.stub, compute_weights(graph))  # 1
    graph = bridge_gaps(graph, *find_dead_ends(graph), evidence, limits.reach, limits.allowance)  # 2
    graph = join_crossings(graph, evidence)
    graph = merge_junctions(open_small_loops(graph, limits.loop, compute_weights(graph)), limits.junction)  # 3
    graph = extend_to_border(graph, shape, limits.border)  # 4
    for _ in range(_PRUNING_PASS_COUNT):  # 5
        graph = prune_spurs(graph, select_limits(graph, limits.spur, limits.cut_spur), compute_weights(graph))
    graph = drop_fragments(graph, select_limits(graph, limits.fragment, limits.cut_fragment), compute_weights(graph))
    graph = clip_graph(simplify_graph(graph, _OUTPUT_TOLERANCE_PX), image_box)
    return shorten_slanted_exits(graph, shape, limits.slant) if limits.slant else graph  # 6


def pixel_evidence(road: Maps, threshold: float) -> Evidence:
    """Build the evidence for `finish` from per-pixel probabilities.

    Parameters
    ----------
    road
        (height, width) road probabilities, as floats in 0..1 or as uint8, in an array or a tensor.
    threshold
        The decision threshold, in 0..1.

    Returns
    -------
    Evidence
        The probabilities at every second pixel, with no overpasses.
    """
    return _sample_evidence(validate_probabilities(road), threshold, _EVIDENCE_CELL_PX, 1.0)


def validate_probabilities(road: Any) -> Maps:
    """Convert an array or tensor to a 2-D array. Raise `GraphError` if its shape or range is not that of `road`."""
    values = np.asarray(convert_tensor(road, ndim=2))
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        raise GraphError(
            f"road must be one (height, width) map of numbers; got shape={values.shape}, dtype={values.dtype}. "
            "Select one image and its road channel."
        )
    if values.dtype != np.uint8 and values.size:
        low, high = float(np.fmin.reduce(values, axis=None)), float(np.fmax.reduce(values, axis=None))
        if low < -_MAX_OVERSHOOT or high > 1 + _MAX_OVERSHOOT:
            raise GraphError(
                f"road must hold probabilities in 0..1, or be uint8; got values from {low:g} to {high:g}. "
                "Apply a sigmoid to logits."
            )
    return values


def trace_probabilities(road: Maps, threshold: float, pixel_size_m: float | None) -> BaseGraph:
    """Trace a probability map, and apply `finish` with its default thresholds as metres.

    The result is in metres. If `pixel_size_m` is None, it and all thresholds are in pixels, as in `trace_centrelines`.
    """
    scale = pixel_size_m or 1.0
    is_candidate = road >= _TRACING_THRESHOLD_RATIO * threshold * (255 if road.dtype == np.uint8 else 1)
    centrelines = simplify_graph(trace_centrelines(is_candidate, pixel_size_m), _TRACING_TOLERANCE_PX / min(scale, 1))
    graph = subdivide_edges(centrelines.transformed(scale), _NODE_SPACING_PX)
    evidence = _sample_evidence(road, threshold, max(int(_EVIDENCE_CELL_PX / scale), 1), scale)
    return finish(graph, evidence, (road.shape[0] * scale, road.shape[1] * scale), Finish())


def _sample_evidence(road: Maps, threshold: float, stride_px: int, scale: float) -> Evidence:
    probabilities = road[::stride_px, ::stride_px].astype(np.float32)
    if road.dtype == np.uint8:
        probabilities = probabilities.clip(_UINT8_EPSILON, 255 - _UINT8_EPSILON) / 255
    return Evidence(probabilities, np.zeros(probabilities.shape, bool), float(stride_px * scale), float(threshold))
