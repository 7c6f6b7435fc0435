"""Evaluation of a set of tiles under one or more protocols."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np

from roadbench._utils.parallel import parallel_map
from roadbench._utils.progress import track_progress
from roadbench.errors import DatasetError, GraphError, ProtocolError, format_truncated_list
from roadbench.graph import RoadGraph
from roadbench.graph.reading import Reading
from roadbench.metrics._apls.score import score_apls
from roadbench.metrics._geo import score_geo
from roadbench.metrics._junctions import score_junctions
from roadbench.metrics._topo.score import score_topo
from roadbench.metrics.aggregation import JUNCTION_COUNTS, compute_scores_from_sums, compute_tile_terms
from roadbench.metrics.alignment import GraphInput, GraphPair, load_graph_pair, warn_if_clipped
from roadbench.metrics.coordinates import convert_to_protocol_frame
from roadbench.metrics.precompile import compile_metrics_in_parallel
from roadbench.metrics.protocols import SCORES, Protocol, get_protocol

if TYPE_CHECKING:
    import pandas as pd

TILE_COLUMNS = (*SCORES, "apls_truth_to_proposal", "apls_proposal_to_truth", *JUNCTION_COUNTS)
_MAX_LISTED_TILES = 50

Row = dict[str, float]
ReadingPair = tuple[Reading | None, Reading | None]


@dataclass(frozen=True)
class Summary:
    """A protocol's aggregate scores for a set of tiles.

    Attributes
    ----------
    tiles
        The number of tiles.
    scores
        By the names in `SCORES`; None where the protocol lacks the metric or excluded every tile.
    left_out
        For each of the protocol's metrics, the number of tiles that its aggregation rule excluded.
    """

    protocol: str
    signature: str
    tiles: int
    scores: dict[str, float | None]
    left_out: dict[str, int]


@dataclass(frozen=True)
class Evaluation:
    """The per-tile scores of one protocol, and their summary.

    Attributes
    ----------
    rows
        The `TILE_COLUMNS` by tile id; NaN where a score is undefined.
    graphs
        The aligned (truth, proposal) by tile id; empty unless `evaluate_protocols` got ``keep_graphs=True``.
    readings
        How the (truth, proposal) of each tile were read; None for a graph that is not from a file.
    """

    summary: Summary
    rows: dict[str, Row] = field(repr=False)
    graphs: dict[str, GraphPair] = field(default_factory=dict, repr=False, compare=False)
    readings: dict[str, ReadingPair] = field(default_factory=dict, repr=False, compare=False)

    @property
    def table(self) -> "pd.DataFrame":
        """The rows as a DataFrame indexed by tile."""
        import pandas as pd

        return pd.DataFrame.from_dict(self.rows, orient="index", columns=list(TILE_COLUMNS)).rename_axis("tile")


def evaluate(
    truths: Mapping[str, GraphInput],
    proposals: Mapping[str, GraphInput],
    protocol: str | Protocol = "standard",
    *,
    missing: Literal["error", "empty"] = "error",
    jobs: int | None = None,
    scheduler: str | None = None,
    pixel_size_m: float | None = None,
) -> Evaluation:
    """Score every tile of `truths`.

    Parameters
    ----------
    truths, proposals
        Graphs, paths of graph files, or functions that read graphs, by tile id. Proposals for other tiles are not read.
    protocol
        A name from `PROTOCOLS`, or the result of `get_protocol`.
    missing
        Whether a tile without a proposal is an error, or is scored as an empty prediction.
    jobs
        The maximum number of processes; by default, one per core.
    scheduler
        The address of a Dask scheduler to use instead. Its workers must see files under the same paths.
    pixel_size_m
        The pixel size of files that specify none, and of a protocol that measures in pixels.

    Returns
    -------
    Evaluation
        The per-tile scores and their summary.

    Raises
    ------
    DatasetError
        If `truths` is empty, or a tile has no proposal and `missing` is ``"error"``.
    """
    (evaluation,) = evaluate_protocols(
        truths, proposals, [protocol], missing=missing, jobs=jobs, scheduler=scheduler, pixel_size_m=pixel_size_m
    )
    warn_if_clipped([reading for reading, _ in evaluation.readings.values() if reading])
    return evaluation


def evaluate_protocols(
    truths: Mapping[str, GraphInput],
    proposals: Mapping[str, GraphInput],
    protocols: Iterable[str | Protocol],
    *,
    missing: Literal["error", "empty"] = "error",
    jobs: int | None = None,
    scheduler: str | None = None,
    pixel_size_m: float | None = None,
    keep_graphs: bool = False,
) -> list[Evaluation]:
    """Score every tile of `truths` under several protocols, reading each graph once.

    Parameters
    ----------
    truths, proposals, missing, jobs, scheduler, pixel_size_m
        See `evaluate`.
    protocols
        Names from `PROTOCOLS`, or results of `get_protocol`.
    keep_graphs
        Whether to fill `Evaluation.graphs`. This holds the graphs of all tiles in memory.

    Returns
    -------
    list of Evaluation
        One per protocol, in the order of `protocols`.
    """
    resolved_protocols = [get_protocol(protocol).with_pixel_grid(pixel_size_m) for protocol in protocols]
    if not resolved_protocols:
        raise ProtocolError("protocols is empty. Pass at least one protocol, such as 'standard'.")
    if not truths:
        raise DatasetError("truths is empty: there are no tiles to score.")
    if (missing_tiles := [tile for tile in truths if tile not in proposals]) and missing != "empty":
        raise DatasetError(
            f"No prediction for {len(missing_tiles)} of {len(truths)} tiles: "
            f"{format_truncated_list(missing_tiles, _MAX_LISTED_TILES)}. "
            "To score them as empty, pass --missing empty (in Python, missing='empty')."
        )

    tasks = [(tile, truth, proposals.get(tile, RoadGraph())) for tile, truth in truths.items()]
    score_task = partial(_read_and_score_tile, resolved_protocols, pixel_size_m, keep_graphs)
    description = f"Scoring ({', '.join(protocol.name for protocol in resolved_protocols)})"
    outputs = track_progress(parallel_map(score_task, tasks, jobs, scheduler), description, len(tasks))
    with compile_metrics_in_parallel(resolved_protocols, jobs):
        results = dict(zip(truths, outputs, strict=True))

    graphs = {tile: pair for tile, (_, pair, _) in results.items() if pair is not None}
    readings = {tile: reading_pair for tile, (*_, reading_pair) in results.items()}
    evaluations = []
    for index, protocol in enumerate(resolved_protocols):
        rows = {tile: tile_rows[index] for tile, (tile_rows, _, _) in results.items()}
        evaluations.append(Evaluation(summarize_scores(rows, protocol), rows, graphs, readings))
    return evaluations


def _read_and_score_tile(
    protocols: Sequence[Protocol],
    pixel_size_m: float | None,
    keep_graphs: bool,
    task: tuple[str, GraphInput, GraphInput],
) -> tuple[list[Row], GraphPair | None, ReadingPair]:
    """Return one row per protocol, the aligned graphs if `keep_graphs`, and their readings."""
    tile, truth, proposal = task
    try:
        pair = load_graph_pair(truth, proposal, pixel_size_m, protocols)
        rows = [score_tile(*pair, protocol) for protocol in protocols]
        return rows, pair if keep_graphs else None, (pair[0].reading, pair[1].reading)
    except GraphError as error:
        raise GraphError(f"Tile {tile}: {error}") from error


def score_tile(truth: RoadGraph, proposal: RoadGraph, protocol: Protocol) -> Row:
    """Return the `TILE_COLUMNS` of a pair from `align_graphs`, with NaN for metrics that `protocol` lacks."""
    pair = convert_to_protocol_frame(truth, proposal, protocol)
    row = dict.fromkeys(TILE_COLUMNS, math.nan)
    if protocol.apls:
        apls = score_apls(*pair, protocol)
        row["apls"] = apls.score
        row["apls_truth_to_proposal"] = apls.truth_to_proposal.score
        row["apls_proposal_to_truth"] = apls.proposal_to_truth.score
    if protocol.topo:
        topo = score_topo(*pair, protocol)
        row.update(topo_precision=topo.precision, topo_recall=topo.recall, topo_f1=topo.f1)
    if protocol.junction:
        junctions = score_junctions(*pair, protocol)
        row["junction_f1"] = junctions.f1
        row.update(zip(JUNCTION_COUNTS, (junctions.total, junctions.correct, junctions.extra), strict=True))
    if protocol.geo:
        geo = score_geo(*pair, protocol)
        row.update(geo_precision=geo.precision, geo_recall=geo.recall, geo_f1=geo.f1)
    return row


def summarize_scores(rows: Mapping[str, Row], protocol: Protocol) -> Summary:
    """Aggregate per-tile `rows` by the rules of `protocol`."""
    columns = {name: np.array([row[name] for row in rows.values()], float) for name in TILE_COLUMNS}
    sums = {
        metric: np.array([math.fsum(term) for term in terms.T])
        for metric, terms in compute_tile_terms(list(rows), columns, protocol).items()
    }
    scores, tile_counts = compute_scores_from_sums(sums, protocol)
    return Summary(
        protocol.name,
        protocol.signature,
        len(rows),
        {name: None if np.isnan(scores.get(name, np.nan)) else float(scores[name]) for name in SCORES},
        {metric: len(rows) - int(count) for metric, count in tile_counts.items()},
    )
