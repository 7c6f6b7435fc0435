"""Figures that locate each metric's errors between a proposal and the ground truth."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from roadbench._utils.filesystem import atomic_write
from roadbench._utils.typing import Floats, Pixels
from roadbench.errors import FormatError
from roadbench.graph import RoadGraph
from roadbench.metrics import AplsResult, GeoResult, JunctionResult, Protocol, TopoResult, apls, geo, junction_f1, topo
from roadbench.metrics.alignment import align_graphs
from roadbench.plotting.overlay import PROPOSAL_COLOR, TRUTH_COLOR

_MISSED_COLOR, _FALSE_COLOR, _MATCHED_COLOR = "#e6194b", "#911eb4", "#3cb44b"
_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")
_PANEL_WIDTH_IN, _PANEL_HEIGHT_IN = 7, 8.2
_DPI = 110
_WORST_PATH_COUNT = 3  # Per APLS direction.
_MIN_GOOD_SEED_SCORE = 0.8


def save_error_map(
    path: Path,
    truth: RoadGraph,
    proposal: RoadGraph,
    protocol: Protocol,
    image: Pixels | None = None,
    pixel_size_m: float = 1.0,
) -> None:
    """Save a figure to `path` with one panel per metric of `protocol`, marking that metric's errors."""
    if path.suffix.lower() not in _SUFFIXES:
        raise FormatError(f"Cannot write {path}: the file name must end in one of {', '.join(_SUFFIXES)}.")
    truth, proposal = align_graphs(truth, proposal)
    figure = Figure(figsize=(_PANEL_WIDTH_IN * len(protocol.metrics), _PANEL_HEIGHT_IN), layout="constrained")
    figure.suptitle(protocol.signature)
    for metric, axes in zip(protocol.metrics, figure.subplots(1, len(protocol.metrics), squeeze=False)[0], strict=True):
        if image is not None:
            axes.imshow(image, extent=(0, image.shape[1] * pixel_size_m, image.shape[0] * pixel_size_m, 0), alpha=0.6)
        for label, graph, color, width in (
            ("truth", truth, TRUTH_COLOR, 3),
            ("proposal", proposal, PROPOSAL_COLOR, 1.2),
        ):
            axes.add_collection(LineCollection(list(graph.segments), colors=color, linewidths=width, label=label))
        if metric == "apls":
            _draw_apls(axes, apls(truth, proposal, protocol))
        elif metric == "topo":
            _draw_topo(axes, topo(truth, proposal, protocol))
        elif metric == "geo":
            _draw_geo(axes, geo(truth, proposal, protocol))
        else:
            _draw_junctions(axes, junction_f1(truth, proposal, protocol))
        axes.autoscale_view()
        axes.yaxis.set_inverted(True)
        axes.set(aspect="equal", xlabel="metres")
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=2, frameon=False)
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, dpi=_DPI, bbox_inches="tight")


def _format_score(score: float) -> str:
    return "undefined" if math.isnan(score) else f"{100 * score:.1f}"


def _format_f1(result: TopoResult | GeoResult | JunctionResult) -> str:
    f1, precision, recall = map(_format_score, (result.f1, result.precision, result.recall))
    return f"F1 {f1} (precision {precision}, recall {recall})"


def _draw_markers(axes: Axes, points: Floats, label: str, color: str, marker: Any) -> None:
    axes.scatter(
        points[:, 0], points[:, 1], s=28, color=color, marker=marker, zorder=3, label=f"{label} ({len(points)})"
    )


def _draw_apls(axes: Axes, result: AplsResult) -> None:
    forward, backward = result.truth_to_proposal, result.proposal_to_truth
    axes.set_title(
        f"APLS {_format_score(result.score)} "
        f"(truth to proposal {_format_score(forward.score)}, back {_format_score(backward.score)})"
    )
    for direction, side, color in ((forward, "true", _MISSED_COLOR), (backward, "proposed", _FALSE_COLOR)):
        _draw_markers(axes, direction.unmatched, f"unmatched {side} control points", color, "x")
        for rank, path in enumerate(direction.worst_paths[:_WORST_PATH_COUNT]):
            xs, ys = zip(path.start, path.end, strict=True)
            axes.plot(xs, ys, "o--", color=color, markersize=4, label=None if rank else f"worst {side} routes")
            other_length_text = "no route" if math.isinf(path.other_length_m) else f"{path.other_length_m:.0f} m"
            label_style = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
            text = f"{path.length_m:.0f} m → {other_length_text}"
            axes.annotate(
                text,
                (np.mean(xs), np.mean(ys)),
                (6, 6),
                textcoords="offset points",
                color=color,
                fontsize=8,
                bbox=label_style,
            )


def _draw_topo(axes: Axes, result: TopoResult) -> None:
    axes.set_title(f"TOPO {_format_f1(result)}")
    is_good = result.kept & (np.minimum(result.seed_precision, result.seed_recall) >= _MIN_GOOD_SEED_SCORE)
    good_label = f"seeds with precision and recall of {100 * _MIN_GOOD_SEED_SCORE:.0f} or more"
    _draw_markers(axes, result.seeds[is_good], good_label, _MATCHED_COLOR, ".")
    _draw_markers(axes, result.seeds[result.paired & ~is_good], "other paired seeds", _FALSE_COLOR, ".")
    _draw_markers(axes, result.seeds[~result.paired], "unpaired seeds", _MISSED_COLOR, "x")


def _draw_geo(axes: Axes, result: GeoResult) -> None:
    axes.set_title(f"GEO {_format_f1(result)}")
    _draw_markers(axes, result.missed, "unmatched true samples", _MISSED_COLOR, ".")
    _draw_markers(axes, result.false, "unmatched proposed samples", _FALSE_COLOR, ".")


def _draw_junctions(axes: Axes, result: JunctionResult) -> None:
    axes.set_title(f"Junction {_format_f1(result)}")
    _draw_markers(axes, result.found, "found", _MATCHED_COLOR, "o")
    _draw_markers(axes, result.missed, "missed", _MISSED_COLOR, "X")
    _draw_markers(axes, result.false, "false", _FALSE_COLOR, "P")
