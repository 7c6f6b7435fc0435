"""Render the self-contained HTML report, and build the JSON data that ``templates/report.js`` draws."""

import base64
import hashlib
import math
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from scipy.spatial import KDTree

from roadbench._utils.text import get_score_title
from roadbench._utils.typing import Floats
from roadbench.formats import read_graph
from roadbench.graph import RoadGraph
from roadbench.graph.conversion import list_polylines
from roadbench.graph.geometry import compact_graph, subdivide_edges
from roadbench.graph.simplify import simplify_graph
from roadbench.leaderboard.grouping import average_tile_scores
from roadbench.leaderboard.ranking import Board, Row
from roadbench.leaderboard.scored_runs import ScoredRun, verify_graphs
from roadbench.leaderboard.sections import Section, format_row_labels
from roadbench.metrics import junction_f1
from roadbench.metrics.parameters import ChainAplsParameters
from roadbench.plotting.overlay import read_ground_size_m
from roadbench.runs.storage import IMAGE_DIRECTORY, get_graph_paths

_MAX_CHART_ROWS = 12
_CHART_DECIMALS = 4
_COST_NAMES = ("train_s", "train_flop", "predict_s", "parameters")
_ERROR_SEGMENT_LENGTH_M = 2.0  # The resolution at which a road is classified as missed or false.
_PATH_TOLERANCE_M = 0.2


def render_html(sections: Sequence[Section], viewer_tile_count: int) -> str:
    """Return the page. Its Content Security Policy allows only the embedded script, and no network requests."""
    page, style, script = (
        (files("roadbench.leaderboard") / "templates" / f"report.{extension}").read_text("utf-8")
        for extension in ("html", "css", "js")
    )
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).from_string(page)
    boards = (section.board for section in sections)
    return template.render(
        sections=sections,
        charts=[_build_chart(board, viewer_tile_count) if board and board.ranked_rows else None for board in boards],
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _build_chart(board: Board, viewer_tile_count: int) -> dict[str, Any]:
    """Return the data of the charts and the tile viewer for the top rows of `board`."""
    rows = board.ranked_rows[:_MAX_CHART_ROWS]
    runs = [run for row in rows for run in row["runs"]]
    score_names = [name for name in board.score_names if all(name in run.tile_scores for run in runs)]
    first_seeds, labels = [row["runs"][0] for row in rows], format_row_labels(board)
    return {
        "scoreTitles": [[name, get_score_title(name)] for name in score_names],
        "tileIds": runs[0].tile_ids,
        "methods": [_build_chart_series(row, label, score_names) for row, label in zip(rows, labels, strict=False)],
        "omittedRowCount": len(board.ranked_rows) - len(rows),
        "tileViews": _build_tile_views(first_seeds, score_names[0], viewer_tile_count) if score_names else [],
    }


def _build_chart_series(row: Row, label: str, score_names: Sequence[str]) -> dict[str, Any]:
    scores = {name: row["scores"][name] for name in score_names}
    return {
        "name": label,
        "costs": {name: _round_or_none(getattr(row["details"], name)) for name in _COST_NAMES},
        "scores": {
            name: {field: _round_or_none(getattr(score, field)) for field in ("mean", "low", "high")}
            for name, score in scores.items()
        },
        "tileScores": {name: [*map(_round_or_none, average_tile_scores(row["runs"], name))] for name in score_names},
    }


def _round_or_none(value: float) -> float | None:
    """Round `value`, and map NaN, which JSON cannot represent, to None."""
    return None if math.isnan(value) else round(value, _CHART_DECIMALS)


def _build_tile_views(runs: Sequence[ScoredRun], score_name: str, tile_count: int) -> list[dict[str, Any]]:
    """Return the image and overlays of the `tile_count` tiles with the lowest mean score over `runs`.

    The overlay is None for a run whose directory has no graphs.
    """
    graph_paths = [
        get_graph_paths(run.directory, run.tile_ids, run.protocol) if run.has_predictions else None for run in runs
    ]
    if not any(graph_paths) or not tile_count:
        return []
    for run in runs:
        if run.has_predictions and not run.is_rescored:
            verify_graphs(run)
    truth_paths = next(paths[0] for paths in graph_paths if paths)
    mean_scores = np.mean([np.nan_to_num(run.tile_scores[score_name]) for run in runs], axis=0)
    views = []
    for tile_index in mean_scores.argsort(kind="stable")[:tile_count]:
        tile_id = runs[0].tile_ids[tile_index]
        truth = read_graph(truth_paths[tile_id])
        proposals = [read_graph(paths[1][tile_id]) if paths else None for paths in graph_paths]
        image_paths = (run.directory / IMAGE_DIRECTORY / f"{tile_id}.jpg" for run in runs)
        if image_path := next((path for path in image_paths if path.is_file()), None):
            view_box = (0, 0, *read_ground_size_m(image_path))
        else:  # The unit square keeps the box non-empty if all graphs are empty.
            nodes = np.concatenate([[[0, 0], [1, 1]], truth.nodes, *(graph.nodes for graph in proposals if graph)])
            view_box = (*nodes.min(axis=0), *np.ptp(nodes, axis=0))
        overlays = [
            _build_overlay(truth, proposal, run.tile_scores[score_name][tile_index]) if proposal else None
            for run, proposal in zip(runs, proposals, strict=True)
        ]
        views.append(
            {
                "tileId": tile_id,
                "viewBox": view_box,
                "image": image_path and base64.b64encode(image_path.read_bytes()).decode(),
                "truth": _format_graph_path(truth),
                "overlays": overlays,
            }
        )
    return views


def _build_overlay(truth: RoadGraph, proposal: RoadGraph, score: float) -> dict[str, Any]:
    """Return the SVG path data of `proposal` and its errors by layer name, and its `score`."""
    dense_truth, dense_proposal = (subdivide_edges(graph, _ERROR_SEGMENT_LENGTH_M) for graph in (truth, proposal))
    junctions = junction_f1(truth, proposal)
    return {
        "proposal": _format_graph_path(proposal),
        "missed": _format_graph_path(_select_unmatched_edges(dense_truth, dense_proposal)),
        "false": _format_graph_path(_select_unmatched_edges(dense_proposal, dense_truth)),
        "missed-junction": _format_points_path(junctions.missed),
        "false-junction": _format_points_path(junctions.false),
        "score": None if math.isnan(score) else score,
    }


def _select_unmatched_edges(graph: RoadGraph, reference: RoadGraph) -> RoadGraph:
    """Return the edges of `graph` whose midpoint is beyond the APLS snap radius of every edge end of `reference`."""
    distances_m, _ = KDTree(reference.segments.reshape(-1, 2)).query(graph.segments.mean(axis=1))
    return compact_graph(graph.nodes, graph.edges[distances_m > ChainAplsParameters().snap_radius])


def _format_graph_path(graph: RoadGraph) -> str:
    """Format `graph` as SVG path data with a precision of 0.1 m."""
    polylines = list_polylines(simplify_graph(graph, _PATH_TOLERANCE_M))
    return "".join("M" + " ".join(f"{value:g}" for value in polyline.round(1).ravel()) for polyline in polylines)


def _format_points_path(points: Floats) -> str:
    """Format `points` as SVG path data: near-zero-length segments, which round line caps draw as dots."""
    return "".join(f"M{x:.1f} {y:.1f}h0.01" for x, y in points)
