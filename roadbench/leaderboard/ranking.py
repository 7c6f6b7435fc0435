"""Rank runs: one row per run (`leaderboard`), or one row per group of seeds with intervals (`standings`)."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple, TypedDict

import numpy as np
import pandas as pd

from roadbench.errors import RunError
from roadbench.leaderboard.grouping import GroupKey, build_group_samples, get_group_key, get_run_names, group_seeds
from roadbench.leaderboard.loading import RunSource, find_runs
from roadbench.leaderboard.samples import Sample, compute_weighted_scores
from roadbench.leaderboard.scored_runs import ScoredRun, load_tile_scores
from roadbench.leaderboard.statistics import compute_score_intervals, find_ties_with_leader
from roadbench.metrics import SCORES, Protocol, get_protocol
from roadbench.runs.record import DatasetRecord, Failure, Record
from roadbench.runs.storage import get_dataset_protocol

_STORED_PROTOCOLS = "stored"  # Accepted as a protocol name: every protocol under which a run has stored scores.
_BOARD_COLUMNS = ["dataset", "fingerprint", "signature"]  # Runs are ranked together only if these are equal.


class Estimate(NamedTuple):
    """A score's mean and standard deviation over seeds, and its 95% interval; NaN if undefined.

    `is_best` is True if the score is significantly above every other row's. If no row's is, `is_tied` is True for the
    highest score and for those that are not significantly below it.
    """

    mean: float = math.nan
    sd: float = math.nan
    low: float = math.nan
    high: float = math.nan
    is_best: bool = False
    is_tied: bool = False


class RowDetails(NamedTuple):
    """A row's mean costs (NaN if unknown), and the tiles that its protocol omits or that lack a prediction."""

    train_s: float = math.nan
    train_flop: float = math.nan
    predict_s: float = math.nan
    parameters: float = math.nan
    left_out: int = 0
    missing: int = 0


class Row(TypedDict):
    """A group of seeds, or one failed run. A failed run has no `rank`, `scores`, `city_scores` or `runs`."""

    rank: int | None
    key: GroupKey
    status: Literal["measured", "imported", "failed"]
    seeds: str
    scores: dict[str, Estimate]
    city_scores: dict[str, dict[str, float]]
    details: RowDetails
    error: str
    run_names: str
    runs: list[ScoredRun]


class BoardMetadata(NamedTuple):
    """The dataset and protocol of a `Board`. The names are table columns.

    `dataset` is the registered name of the test dataset, and `display_name` the user's name for it, if any.
    `trained_on` is empty unless the runs trained on another dataset.
    """

    dataset: str
    fingerprint: str
    protocol: str
    signature: str
    tiles: int
    subset: bool
    notes: str
    display_name: str = ""
    trained_on: str = ""

    @property
    def key(self) -> dict[str, str]:
        """The values of `_BOARD_COLUMNS`, which identify the board."""
        return {name: getattr(self, name) for name in _BOARD_COLUMNS}


@dataclass(frozen=True)
class Board:
    """The rows of one dataset fingerprint and protocol signature, in rank order with failed runs last."""

    metadata: BoardMetadata
    rows: list[Row]
    city_tile_counts: dict[str, int]

    @cached_property
    def ranked_rows(self) -> list[Row]:
        """The rows of finished runs."""
        return [row for row in self.rows if row["status"] != "failed"]

    @cached_property
    def score_names(self) -> list[str]:
        """The names of the scores that are defined in at least one row."""
        names = dict.fromkeys(name for row in self.rows for name in row["scores"])
        return [name for name in names if _is_score_defined(self.rows, name)]

    @property
    def ranking_score(self) -> str | None:
        """The name of the score that determines the rank, or None if no score is defined."""
        return next(iter(self.score_names), None)

    @cached_property
    def ambiguous_keys(self) -> set[GroupKey]:
        """The keys of several finished rows, whose runs differ in their predictions or resolved settings."""
        return {key for key, count in Counter(row["key"] for row in self.ranked_rows).items() if count > 1}

    @cached_property
    def versions_by_method(self) -> dict[str, set[str]]:
        """The versions of each method that occur in `rows`."""
        versions: dict[str, set[str]] = {}
        for row in self.rows:
            versions.setdefault(row["key"].method, set()).add(row["key"].version)
        return versions


@dataclass(frozen=True)
class Standings:
    """The result of `standings`.

    Attributes
    ----------
    boards
        One `Board` per dataset fingerprint and protocol signature.
    """

    boards: list[Board] = field(repr=False)

    @property
    def table(self) -> pd.DataFrame:
        """One row per method and settings.

        Each score is in 0..1 and has ``_sd``, ``_low``, ``_high`` and ``_tied`` columns. ``tied_with_leader`` is the
        ``_tied`` column of the score that determines the rank.
        """
        rows = [
            board.metadata._asdict() | _flatten_row(row, board.ranking_score)
            for board in self.boards
            for row in board.rows
        ]
        return pd.DataFrame(rows).astype({"rank": "Int64"})

    @property
    def cities(self) -> pd.DataFrame:
        """One row per method, settings and city, for datasets that assign tiles to cities."""
        return pd.DataFrame(
            board.metadata.key
            | {"rank": row["rank"], **row["key"]._asdict(), "city": city, "tiles": board.city_tile_counts[city]}
            | scores
            for board in self.boards
            for row in board.rows
            for city, scores in row["city_scores"].items()
        )

    def __repr__(self) -> str:
        return repr(self.table)


def leaderboard(runs: RunSource) -> pd.DataFrame:
    """Rank individual runs by APLS, within each dataset fingerprint and protocol signature.

    Parameters
    ----------
    runs
        One or more paths to search for runs, or loaded records by run directory.

    Returns
    -------
    table
        One row per finished run, with the scores in its record, in 0..1. No other file is read, so nothing is rescored
        or tested. Equal scores share a rank, and a run without APLS has no rank.
    """
    records, _ = find_runs(runs)
    if not records:
        raise RunError(f"There is no finished run in runs={runs!r}. Create one with `roadbench run`.")
    table = pd.DataFrame([_flatten_record(*item) for item in records.items()]).astype(dict.fromkeys(SCORES, float))
    ranks = table.groupby(_BOARD_COLUMNS)["apls"].transform(_compute_ranks).astype("Int64")
    table.insert(len(_BOARD_COLUMNS), "rank", ranks.where(table["apls"].notna()))
    return table.sort_values([*_BOARD_COLUMNS, "rank", "run"], ignore_index=True)


def standings(runs: RunSource, protocols: str | Iterable[str] = "standard", scheduler: str | None = None) -> Standings:
    """Rank runs with confidence intervals and ties, merging runs that differ only in their seed.

    Parameters
    ----------
    runs
        One or more paths to search for runs, or loaded records by run directory.
    protocols
        One or more protocol names; ``stored`` selects every protocol under which a run has stored scores.
        Predictions are rescored if a run has not stored scores under a named protocol. A run of version 1 of
        ``standard`` without predictions is ranked separately, under its own signature.
    scheduler
        The address of a Dask scheduler for rescoring.

    Returns
    -------
    standings
        One ranking per dataset fingerprint and protocol signature, by APLS or else the protocol's first score.
    """
    requested = [protocols] if isinstance(protocols, str) else list(protocols)
    records, failures = find_runs(runs)
    board_inputs: dict[tuple[str, ...], _BoardInputs] = {}

    def get_board_inputs(record: Record | Failure, protocol: Protocol) -> _BoardInputs:
        metadata = _build_metadata(record.dataset, protocol)
        inputs = board_inputs.setdefault(tuple(metadata.key.values()), _BoardInputs(metadata, [], [], []))
        inputs.records.append(record)
        return inputs

    for protocol_name, selected_records in _select_records(records, requested).items():
        for run in load_tile_scores(selected_records, protocol_name, scheduler):
            get_board_inputs(run.record, run.protocol).runs.append(run)
        if protocol_name in (*requested, "standard"):
            for directory, failure in failures.items():
                failed_row = _build_failed_row(directory, failure)
                get_board_inputs(failure, get_protocol(protocol_name)).failed_rows.append(failed_row)
    boards = [_build_board(*inputs) for inputs in board_inputs.values()]
    return Standings(sorted(boards, key=lambda board: (board.metadata.dataset, board.metadata.fingerprint)))


def get_estimate(row: Row, score_name: str) -> Estimate:
    """Return the estimate of a score in `row`, which is all NaN if the row lacks that score."""
    return row["scores"].get(score_name) or Estimate()


class _BoardInputs(NamedTuple):
    metadata: BoardMetadata
    runs: list[ScoredRun]
    failed_rows: list[Row]
    records: list[Record | Failure]


def _compute_ranks(scores: "pd.Series[float]") -> "pd.Series[float]":
    """Rank `scores` in descending order from 1. Ties share the lowest rank, and NaN ranks last."""
    return scores.rank(method="min", ascending=False, na_option="bottom")


def _is_score_defined(rows: Iterable[Row], score_name: str) -> bool:
    return any(not math.isnan(get_estimate(row, score_name).mean) for row in rows)


def _select_records(records: Mapping[Path, Record], requested: Sequence[str]) -> dict[str, dict[Path, Record]]:
    """Return the records to rank under each protocol, expanding ``stored`` in `requested`."""
    selected = {get_protocol(name).name: dict(records) for name in requested if name != _STORED_PROTOCOLS}
    if _STORED_PROTOCOLS in requested:
        for directory, record in records.items():
            for summary in (record, *record.other_protocols):
                selected.setdefault(summary.protocol, {})[directory] = record
    return selected or {"standard": {}}  # Failed runs need a board even if no run has finished.


def _build_metadata(dataset: DatasetRecord | str, protocol: Protocol) -> BoardMetadata:
    """Describe a board. `dataset` is only a name if the run failed before loading its tiles."""
    if isinstance(dataset, str):
        notes = "These runs failed before their tiles were known."
        return BoardMetadata(dataset, "", protocol.name, signature="", tiles=0, subset=False, notes=notes)
    return BoardMetadata(
        dataset=dataset.name,
        fingerprint=dataset.fingerprint,
        protocol=protocol.name,
        signature=get_dataset_protocol(dataset, protocol).signature,
        tiles=len(dataset.split.get("test", ())),
        subset=dataset.subset,
        notes=" ".join(dataset.notes),
    )


def _join_display_names(datasets: Iterable[DatasetRecord | str | None]) -> str:
    """Return the distinct display names that the runs of one board gave to a dataset."""
    names = {dataset.display_name for dataset in datasets if isinstance(dataset, DatasetRecord)}
    return " / ".join(sorted(filter(None, names)))


def _build_board(
    metadata: BoardMetadata, runs: list[ScoredRun], failed_rows: list[Row], records: list[Record | Failure]
) -> Board:
    """Merge the seeds in `runs`, rank the resulting rows, and append `failed_rows`. `records` are those of both."""
    metadata = metadata._replace(display_name=_join_display_names(record.dataset for record in records))
    if (training_dataset := records[0].training_dataset) is not None:
        display_name = _join_display_names(record.training_dataset for record in records)
        metadata = metadata._replace(trained_on=display_name or training_dataset.name)
    if not runs:
        return Board(metadata, failed_rows, {})
    cities = next((run.record.dataset.cities for run in runs if run.record.dataset.cities), {})
    rows = _build_rows(group_seeds(runs), cities)
    score_name = next((name for name in SCORES if _is_score_defined(rows, name)), SCORES[0])
    ranks = _compute_ranks(pd.Series([get_estimate(row, score_name).mean for row in rows]))
    for row, rank in zip(rows, ranks, strict=True):
        row["rank"] = int(rank)
    rows.sort(key=lambda row: (row["rank"], row["key"].method, row["run_names"]))
    return Board(metadata, rows + failed_rows, {city: len(tile_ids) for city, tile_ids in cities.items()})


def _build_rows(groups: Sequence[list[ScoredRun]], cities: Mapping[str, Sequence[str]]) -> list[Row]:
    """Return an unranked row per group of seeds. `cities` maps each city to its tile ids."""
    estimates = {name: _compute_estimates(sample) for name, sample in build_group_samples(groups).items()}
    run_names = get_run_names([run.directory for runs in groups for run in runs])
    return [
        _build_row(runs, {name: values[index] for name, values in estimates.items()}, city_scores, run_names)
        for index, (runs, city_scores) in enumerate(zip(groups, _compute_city_scores(groups, cities), strict=True))
    ]


def _compute_estimates(sample: Sample) -> list[Estimate]:
    """Return each group's `Estimate` of one score."""
    leader, tied_indices = find_ties_with_leader(sample)
    tied = {leader, *tied_indices} if tied_indices else set()
    numbers = np.column_stack((sample.scores, np.sqrt(sample.seed_variances), *compute_score_intervals(sample)))
    return [
        Estimate(mean, sd, low, high, index == leader and not tied, index in tied)
        for index, (mean, sd, low, high) in enumerate(numbers.tolist())
    ]


def _compute_city_scores(
    groups: Sequence[list[ScoredRun]], cities: Mapping[str, Sequence[str]]
) -> list[dict[str, dict[str, float]]]:
    """Return each group's mean scores over its seeds, by city and score name."""
    if not cities:
        return [{} for _ in groups]
    first, tile_scores = groups[0][0], [run.tile_scores for runs in groups for run in runs]
    weights = np.array([np.isin(first.tile_ids, tile_ids) for tile_ids in cities.values()], float)
    seed_counts = np.array([len(runs) for runs in groups])
    means = {
        name: (np.add.reduceat(scores, seed_counts.cumsum() - seed_counts) / seed_counts[:, None]).tolist()
        for name, scores in compute_weighted_scores(first.tile_ids, tile_scores, first.protocol, weights).items()
    }
    return [
        {city: {name: values[i][j] for name, values in means.items()} for j, city in enumerate(cities)}
        for i in range(len(groups))
    ]


def _build_row(
    runs: list[ScoredRun],
    estimates: Mapping[str, Estimate],
    city_scores: dict[str, dict[str, float]],
    run_names: Mapping[Path, str],
) -> Row:
    """Merge one group of seeds into an unranked row."""
    records, seed_scores = [run.record for run in runs], [run.scores for run in runs]
    row_estimates = {}
    for name in dict.fromkeys((*SCORES, *(name for scores in seed_scores for name in scores))):
        # The records' values are independent of the order of summation, so equal runs get equal ranks.
        mean = fmean(math.nan if (value := scores.get(name)) is None else value for scores in seed_scores)
        row_estimates[name] = Estimate() if math.isnan(mean) else estimates[name]._replace(mean=mean)
    costs, imported = [record.cost for record in records if record.cost], records[0].imported
    training_costs = costs if records[0].weights_from is None else []
    return Row(
        rank=None,
        key=get_group_key(records[0]),
        status="imported" if imported else "measured",
        seeds=" ".join(str(record.seed) for record in records if not (record.imported or record.published)),
        scores=row_estimates,
        city_scores=city_scores,
        details=RowDetails(
            train_s=_average_numbers(cost.train_s for cost in training_costs),
            train_flop=_average_numbers(cost.train_flop for cost in training_costs),
            predict_s=_average_numbers(cost.predict_s for cost in costs),
            parameters=_average_numbers(record.method.facts.get("parameters") for record in records),
            left_out=max(count for run in runs for count in (0, *run.summary.left_out.values())),
            missing=len(imported.missing) if imported else 0,
        ),
        error="",
        run_names=" ".join(run_names[run.directory] for run in runs),
        runs=runs,
    )


def _build_failed_row(directory: Path, failure: Failure) -> Row:
    return Row(
        rank=None,
        key=get_group_key(failure),
        status="failed",
        seeds=str(failure.seed),
        scores={},
        city_scores={},
        details=RowDetails(),
        error=failure.error,
        run_names=directory.name,
        runs=[],
    )


def _average_numbers(values: Iterable[object]) -> float:
    """Return the mean of the numbers among `values`, or NaN if there are none."""
    numbers = [value for value in values if isinstance(value, int | float)]
    return fmean(numbers) if numbers else math.nan


def _flatten_row(row: Row, ranking_score: str | None) -> dict[str, object]:
    """Convert `row` to the columns of `Standings.table`."""
    is_tied = ranking_score is not None and get_estimate(row, ranking_score).is_tied
    columns = {"rank": row["rank"], **row["key"]._asdict(), "status": row["status"], "seeds": row["seeds"]}
    columns["tied_with_leader"] = is_tied
    for name, score in row["scores"].items():
        columns |= {name: score.mean, f"{name}_sd": score.sd, f"{name}_low": score.low, f"{name}_high": score.high}
        columns[f"{name}_tied"] = score.is_tied
    if row["status"] != "failed":
        columns |= row["details"]._asdict()
    return columns | {"error": row["error"], "runs": row["run_names"]}


def _flatten_record(directory: Path, record: Record) -> dict[str, object]:
    """Convert `record` to the columns of `leaderboard`."""
    key = get_group_key(record)
    return {
        "dataset": record.dataset.name,
        "fingerprint": record.dataset.fingerprint,
        "signature": record.signature,
        "method": record.method.name,
        "preset": record.method.preset,
        "changes": key.changes,
        "reuse": key.reuse,
        "name": key.name,
        "parent": key.parent,
        "seed": record.seed,
        **{name: record.scores.get(name) for name in SCORES},
        "train_s": record.cost and record.cost.train_s,
        "train_flop": record.cost and record.cost.train_flop,
        "predict_s": record.cost and record.cost.predict_s,
        "tiles": record.tiles,
        "subset": record.dataset.subset,
        "notes": " ".join(record.dataset.notes),
        "display_name": record.dataset.display_name or "",
        "trained_on": record.training_dataset.get_display_name() if record.training_dataset else "",
        "run": str(directory),
    }
