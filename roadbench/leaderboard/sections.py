"""Convert standings to titled tables of formatted cells, independent of the output format."""

import math
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import NamedTuple

import pandas as pd

from roadbench._utils.text import format_duration, format_percent, get_score_title
from roadbench.leaderboard.grouping import GroupKey
from roadbench.leaderboard.loading import published
from roadbench.leaderboard.ranking import Board, BoardMetadata, Estimate, Row, Standings, get_estimate
from roadbench.metrics import SCORES, get_protocol
from roadbench.metrics.protocols import STANDARD_V1

_LABEL_TITLES = {"rank": "#", "method": "Method"}
_COST_TITLES = {
    "budget": "Budget",
    "train_s": "Training",
    "train_flop": "Operations",
    "predict_s": "Prediction",
    "parameters": "Parameters",
    "hardware": "Hardware",
}
_FLOP_UNITS = ((1e18, "EFLOP"), (1e15, "PFLOP"), (1e12, "TFLOP"), (1e9, "GFLOP"))
_TIE_MARK = "†"
_LEGEND = "Percent: mean ± standard deviation over seeds [95% interval over tiles and seeds]."
_TEST_LEGEND = (
    f"{_TIE_MARK} The highest score of a column, and those that cannot be told from it. A score is bold only if it is "
    "significantly above all others (paired permutation test at 5%, corrected for all pairs of rows)."
)
_VERSION_1_NOTE = (
    "Scored under version 1 of standard, and not comparable with version {version}. "
    "Rescoring needs the runs' truth and predictions directories."
)
_TRAINED_ELSEWHERE_NOTE = (
    "Weights that were trained elsewhere had other data and an unknown budget. "
    "Their training images could not be checked against the test tiles."
)
_FINE_TUNED_NOTE = "The budget and training costs of a fine-tuned row exclude those of its parent."
_PUBLISHED_NOTE = (
    "As printed in their sources, for the whole benchmark under each paper's own labels and scripts. "
    "They were not measured here, and cannot be ranked with the measured rows."
)


class Cell(NamedTuple):
    """A table cell: its text, its sort value if it is numeric, and whether it significantly leads its column."""

    text: str
    number: float | None = None
    is_best: bool = False


@dataclass(frozen=True)
class Section:
    """One table. `columns` maps column names to titles, in the order of each row's cells; a ranking has a `board`."""

    title: str
    columns: dict[str, str]
    rows: list[list[Cell]]
    notes: list[str]
    board: Board | None = None
    is_published: bool = False

    @property
    def header(self) -> list[str]:
        """The column titles."""
        return list(self.columns.values())

    @property
    def numeric_indices(self) -> list[int]:
        """The indices of the columns that contain a number."""
        return [i for i in range(len(self.columns)) if any(row[i].number is not None for row in self.rows)]

    def select_columns(self, names: Container[str]) -> "Section":
        """Return a copy with only the columns in `names`, in their current order."""
        indices = [index for index, name in enumerate(self.columns) if name in names]
        columns = {name: title for name, title in self.columns.items() if name in names}
        return replace(self, columns=columns, rows=[[row[index] for index in indices] for row in self.rows])

    def split_costs(self) -> list["Section"]:
        """Split a ranking into a table of scores and a table of costs, for narrow output. Others stay whole."""
        if self.board is None:
            return [self]
        scores = self.select_columns({*_LABEL_TITLES, *self.board.score_names})
        costs = self.select_columns({*_LABEL_TITLES, "seeds", *_COST_TITLES})
        return [replace(scores, notes=[]), replace(costs, title="")]


def build_sections(standings: Standings, with_published: bool = True) -> list[Section]:
    """Return each board's ranking and city table, followed by the published scores if `with_published` is set."""
    sections = []
    for board in standings.boards:
        sections.append(_build_ranking_section(board))
        if len(board.city_tile_counts) > 1 and board.score_names:
            sections.append(_build_city_section(board))
    if with_published:
        tables = (published(board.metadata.dataset) for board in standings.boards)
        tables_by_benchmark = {table["dataset"].iloc[0]: table for table in tables if len(table)}
        sections += [_build_published_section(name, table) for name, table in tables_by_benchmark.items()]
    return sections


def format_row_labels(board: Board) -> list[str]:
    """Return a label for each of ``board.rows``.

    A run's name replaces its method and settings, unless several finished rows have that name. Finished rows with equal
    labels also get the names of their runs.
    """
    name_counts = Counter(row["key"].name for row in board.ranked_rows)
    labels = [_format_key(row["key"], board, name_counts[row["key"].name] <= 1) for row in board.rows]
    counts = Counter(labels[: len(board.ranked_rows)])
    return [
        f"{label} in {row['run_names']}" if counts[label] > 1 else label
        for label, row in zip(labels, board.rows, strict=True)
    ]


def _format_key(key: GroupKey, board: Board, is_name_unique: bool) -> str:
    """Format `key`, with the version if `board` has several of that method. A name never hides the weights' origin."""
    version = f"v{key.version}" if len(board.versions_by_method[key.method]) > 1 else ""
    label = " ".join(filter(None, (key.method, version, f"({key.preset})", key.changes)))
    if key.name:
        label = key.name if is_name_unique else f"{key.name}: {label}"
    return ", ".join(filter(None, (label, key.parent, key.reuse)))


def _format_title(metadata: BoardMetadata) -> str:
    datasets = metadata.display_name or metadata.dataset
    if metadata.trained_on:
        datasets = f"Trained on {metadata.trained_on}, tested on {datasets}"
    subset = " (a subset, not the benchmark)" if metadata.subset else ""
    tiles = f", {metadata.tiles} test tiles, protocol {metadata.protocol}" if metadata.tiles else ""
    return f"{datasets}{subset}{tiles}{' version 1' * (metadata.signature == STANDARD_V1.signature)}"


def _format_flop(flop: float) -> str:
    scale, unit = next((unit for unit in _FLOP_UNITS if flop >= unit[0]), _FLOP_UNITS[-1])
    return f"{flop / scale:.4g} {unit}"


def _make_number_cell(value: float, text: str) -> Cell:
    return Cell("-") if math.isnan(value) else Cell(text, value)


def _make_score_cell(score: Estimate) -> Cell:
    sd = "" if math.isnan(score.sd) else f" ± {format_percent(score.sd, 1)}"
    interval = f"[{format_percent(score.low, 1)}, {format_percent(score.high, 1)}]"
    text = f"{format_percent(score.mean, 1)}{sd}{_TIE_MARK * score.is_tied} {interval}"
    return Cell("-") if math.isnan(score.mean) else Cell(text, score.mean, score.is_best)


def _make_rank_cell(row: Row, ranking_score: str | None) -> Cell:
    if row["status"] == "failed":
        return Cell("failed")
    is_tied = ranking_score is not None and get_estimate(row, ranking_score).is_tied
    return Cell(f"{row['rank']}{_TIE_MARK * is_tied}", row["rank"])


def _make_budget_cell(key: GroupKey) -> Cell:
    if key.budget_flop is not None:
        return Cell(_format_flop(key.budget_flop), key.budget_flop)
    return Cell(format_duration(key.budget_s), key.budget_s)


def _build_ranking_section(board: Board) -> Section:
    score_titles = {name: get_score_title(name) for name in board.score_names}
    columns = _LABEL_TITLES | {"seeds": "Seeds"} | score_titles | _COST_TITLES
    labels, rows = format_row_labels(board), []
    for row, label in zip(board.rows, labels, strict=True):
        details = row["details"]
        cells = {
            "rank": _make_rank_cell(row, board.ranking_score),
            "method": Cell(label),
            "seeds": Cell(row["seeds"] or "-"),
            **{name: _make_score_cell(get_estimate(row, name)) for name in score_titles},
            "budget": _make_budget_cell(row["key"]),
            "train_s": _make_number_cell(details.train_s, format_duration(details.train_s)),
            "train_flop": _make_number_cell(details.train_flop, _format_flop(details.train_flop)),
            "predict_s": _make_number_cell(details.predict_s, format_duration(details.predict_s)),
            "parameters": _make_number_cell(details.parameters, f"{details.parameters / 1e6:.2f} M"),
            "hardware": Cell(row["key"].hardware or "-"),
        }
        rows.append([cells[name] for name in columns])
    return Section(_format_title(board.metadata), columns, rows, _list_ranking_notes(board, labels), board)


def _list_ranking_notes(board: Board, labels: list[str]) -> list[str]:
    """Return the dataset's notes, each row's failure, conflict or unscored tiles, and the legends."""
    metadata = board.metadata
    notes = [metadata.notes] if metadata.notes else []
    if metadata.signature == STANDARD_V1.signature:
        notes.append(_VERSION_1_NOTE.format(version=get_protocol().version))
    for row, label in zip(board.rows, labels, strict=True):
        details = row["details"]
        if row["status"] == "failed":
            notes.append(f"{label}, seed {row['seeds']}, failed: {row['error']}")
        elif row["key"] in board.ambiguous_keys:
            notes.append(
                f"{label} is not merged with the runs of the same label: a seed's predictions or the settings differ."
            )
        if details.missing:
            notes.append(f"{label} has no prediction for {details.missing} tiles, which are scored as empty.")
        if details.left_out:
            notes.append(f"The protocol's rule leaves up to {details.left_out} tiles out of a score of {label}.")
    records = [row["runs"][0].record for row in board.ranked_rows]
    if any(record.published or (record.parent and record.parent.published) for record in records):
        notes.append(_TRAINED_ELSEWHERE_NOTE)
    if any(record.parent for record in records):
        notes.append(_FINE_TUNED_NOTE)
    if metadata.fingerprint:
        legend = f"{_LEGEND} {_TEST_LEGEND}" if len(board.ranked_rows) > 1 else _LEGEND
        notes += [legend, f"Fingerprint: {metadata.fingerprint}. Signature: {metadata.signature}"]
    return notes


def _build_city_section(board: Board) -> Section:
    """Tabulate the board's first score by city. Cities are not tested, so no cell is bold."""
    score_name, tile_counts = board.score_names[0], board.city_tile_counts
    rows = []
    for row, label in zip(board.ranked_rows, format_row_labels(board), strict=False):
        scores = (row["city_scores"][city][score_name] for city in tile_counts)
        rows.append([Cell(label), *(_make_number_cell(score, format_percent(score, 1)) for score in scores)])
    # The prefix keeps a city named "method" from replacing that column.
    columns = {"method": "Method"} | {f"city.{city}": f"{city} ({count})" for city, count in tile_counts.items()}
    return Section(f"{get_score_title(score_name)} by city: {_format_title(board.metadata)}", columns, rows, [])


def _build_published_section(benchmark: str, table: pd.DataFrame) -> Section:
    score_titles = {name: get_score_title(name) for name in SCORES if table[name].notna().any()}
    columns = {"method": "Method", "backbone": "Backbone", **score_titles, "source": "Source"}
    rows = [
        [
            _make_number_cell(row[name], format_percent(row[name])) if name in score_titles else Cell(row[name])
            for name in columns
        ]
        for row in table.to_dict("records")
    ]
    return Section(f"Published figures: {benchmark}", columns, rows, [_PUBLISHED_NOTE], is_published=True)
