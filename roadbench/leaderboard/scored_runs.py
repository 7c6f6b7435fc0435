"""Load a run's per-tile scores, or compute them from its graphs. Both are checked against the run's record."""

import hashlib
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from roadbench._utils.typing import Floats
from roadbench.errors import RunError
from roadbench.formats.score_tables import unescape_csv_formula
from roadbench.leaderboard.samples import compute_weighted_scores
from roadbench.metrics import Evaluation, Protocol, evaluate, get_protocol
from roadbench.metrics.evaluation import TILE_COLUMNS
from roadbench.metrics.protocols import STANDARD_V1
from roadbench.runs.record import PLUGIN_PREFIX, RECORD_FILE, Record, Scored, get_scores_filename
from roadbench.runs.storage import (
    PREDICTION_DIRECTORY,
    TRUTH_DIRECTORY,
    UNCLIPPED_PREFIX,
    get_dataset_protocol,
    get_graph_paths,
    get_run_directory,
    hash_entry,
)

GRAPH_DIRECTORIES = [
    prefix + name for prefix in ("", UNCLIPPED_PREFIX) for name in (PREDICTION_DIRECTORY, TRUTH_DIRECTORY)
]
_RUNS_PER_BATCH = 50  # Keeps the parser's buffers small enough to be reused.
_SUMMARY_TOLERANCE = 1e-9  # In score units; allows for the order of summation and a spreadsheet's 15 digits.
_RESCORING_TOLERANCE = 1e-6  # In score units; allows for other machines and library versions.


@dataclass(frozen=True)
class ScoredRun:
    """A run with its scores under one protocol. Each array in `tile_scores` follows the sorted `tile_ids`.

    `is_rescored` is True if the scores were computed from the run's graphs, which were verified first.
    """

    directory: Path
    record: Record
    protocol: Protocol
    summary: Scored
    tile_ids: tuple[str, ...]
    tile_scores: dict[str, Floats]
    is_rescored: bool = False

    @property
    def scores(self) -> dict[str, float | None]:
        """The aggregate scores, including plugin metrics if the protocol is ``standard``."""
        metrics = self.record.metrics.items() if self.protocol.name == "standard" else ()
        return self.summary.scores | {PLUGIN_PREFIX + name: metric.score for name, metric in metrics}

    @property
    def scores_path(self) -> Path:
        """The CSV file of per-tile scores under `protocol`."""
        return self.directory / get_scores_filename(self.protocol.name)

    @property
    def has_predictions(self) -> bool:
        """Whether `directory` contains the predicted graphs."""
        return (self.directory / PREDICTION_DIRECTORY).is_dir()


def load_tile_scores(
    records: Mapping[Path, Record], protocol_name: str, scheduler: str | None = None, *, upgrade: bool = True
) -> list[ScoredRun]:
    """Load each run's per-tile scores under a protocol, rescoring its graphs if it has not stored them.

    A run with scores under version 1 of ``standard`` is rescored if `upgrade` is set and it has its graphs. Otherwise
    its `ScoredRun.protocol` is version 1. Nothing is written.
    """
    loaded = []
    for path, record in records.items():
        requested = get_dataset_protocol(record.dataset, protocol_name)
        protocol = _get_record_protocol(record) if protocol_name == "standard" else requested
        summaries = (record, *record.other_protocols)
        summary = next((summary for summary in summaries if summary.signature == protocol.signature), None)
        tile_ids = tuple(sorted(record.dataset.split.get("test", ())))
        run = ScoredRun(get_run_directory(path), record, protocol, summary or record, tile_ids, {})
        needs_rescoring = summary is None or (protocol is STANDARD_V1 and upgrade and run.has_predictions)
        loaded.append((run, summary is not None, requested if needs_rescoring else None))
    stored_runs = [run for run, is_stored, _ in loaded if is_stored]
    for start in range(0, len(stored_runs), _RUNS_PER_BATCH):
        batch = stored_runs[start : start + _RUNS_PER_BATCH]
        _read_score_files(batch)
        _verify_summaries(batch)
    return [_rescore_run(run, protocol, scheduler) if protocol else run for run, _, protocol in loaded]


def verify_graphs(run: ScoredRun, scheduler: str | None = None) -> None:
    """Raise `RunError` unless the graphs of `run` match its record: by hash, or else by reproducing its scores."""
    record, hint = run.record, "Restore the original files, or omit this run."
    if PREDICTION_DIRECTORY in record.file_sha256:
        for name in GRAPH_DIRECTORIES:
            path = run.directory / name
            if (hash_entry(path) if path.exists() else None) != record.file_sha256.get(name):
                raise RunError(f"{path} does not match the hash in its record. {hint}")
    elif (protocol := _get_record_protocol(record)).signature == record.signature:
        scores = _score_graphs(run, protocol, scheduler).summary.scores
        if mismatch := _describe_mismatch(scores, record.scores, _RESCORING_TOLERANCE):
            raise RunError(f"The graphs in {run.directory} do not match its record: {mismatch}. {hint}")


def _get_record_protocol(record: Record) -> Protocol:
    """Return the version of ``standard`` that scored `record`, or the current one if that version is unknown."""
    return STANDARD_V1 if record.signature == STANDARD_V1.signature else get_protocol()


def _describe_mismatch(
    scores: Mapping[str, float | None], expected_scores: Mapping[str, float | None], tolerance: float
) -> str | None:
    """Describe the first of `expected_scores` that differs from `scores`. None, NaN and absent are all undefined."""
    for name, expected_score in expected_scores.items():
        actual, expected = (math.nan if score is None else score for score in (scores.get(name), expected_score))
        if not (abs(actual - expected) <= tolerance or (math.isnan(actual) and math.isnan(expected))):
            return f"{name} is {actual:.9g}, but the record has {expected:.9g}"
    return None


def _score_graphs(run: ScoredRun, protocol: Protocol, scheduler: str | None) -> Evaluation:
    return evaluate(*get_graph_paths(run.directory, run.tile_ids, protocol), protocol, scheduler=scheduler)


def _rescore_run(run: ScoredRun, protocol: Protocol, scheduler: str | None) -> ScoredRun:
    """Return a copy of `run` with scores under `protocol`. Its loaded scores of plugin metrics are kept."""
    if not run.has_predictions:
        raise RunError(
            f"{run.directory} has no scores under {protocol.signature}, and no predictions to score. "
            "Pass the complete run directory, or omit this run."
        )
    verify_graphs(run, scheduler)
    result = _score_graphs(run, protocol, scheduler)
    tile_scores = {name: np.array([result.rows[tile_id][name] for tile_id in run.tile_ids]) for name in TILE_COLUMNS}
    summary = Scored(**vars(result.summary))
    return replace(run, protocol=protocol, summary=summary, tile_scores=run.tile_scores | tile_scores, is_rescored=True)


def _verify_summaries(runs: Sequence[ScoredRun]) -> None:
    """Raise `RunError` unless each run's per-tile scores aggregate to the scores in its record."""
    batches: dict[tuple[str, tuple[str, ...]], list[ScoredRun]] = {}
    for run in runs:
        batches.setdefault((run.protocol.signature, run.tile_ids), []).append(run)
    for (_, tile_ids), batch in batches.items():
        tile_scores, weights = [run.tile_scores for run in batch], np.ones((1, len(tile_ids)))
        scores = compute_weighted_scores(tile_ids, tile_scores, batch[0].protocol, weights)
        for index, run in enumerate(batch):
            run_scores = {name: values[index, 0] for name, values in scores.items()}
            if mismatch := _describe_mismatch(run_scores, run.scores, _SUMMARY_TOLERANCE):
                raise RunError(f"{run.scores_path} does not match its record: {mismatch}. Restore the original files.")


def _read_score_files(runs: Sequence[ScoredRun]) -> None:
    """Fill each run's `tile_scores`. Files with equal headers are parsed together, as parser start-up dominates."""
    batches: dict[bytes, list[tuple[ScoredRun, bytes]]] = {}
    for run in runs:
        if not (path := run.scores_path).is_file():
            raise RunError(f"{path} does not exist. Copy it to the directory of the run's {RECORD_FILE}.")
        content, expected_hash = path.read_bytes(), run.record.file_sha256.get(path.name)
        if expected_hash and hashlib.sha256(content).hexdigest() != expected_hash:
            raise RunError(f"{path} does not match the hash in its record. Restore the original file.")
        header, _, body = content.partition(b"\n")
        batches.setdefault(header, []).append((run, body))
    for header, batch in batches.items():
        _parse_or_bisect(header, batch)


def _parse_or_bisect(header: bytes, batch: Sequence[tuple[ScoredRun, bytes]]) -> None:
    """Parse `batch`. On an error, bisect it so that the message names the invalid file."""
    try:
        _parse_batch(header, batch)
    except (ValueError, KeyError, IndexError) as error:
        if len(batch) == 1:
            ((run, _),) = batch
            raise RunError(
                f"{run.scores_path} is not a valid score file for its record ({type(error).__name__}: {error}). "
                "Restore the original file."
            ) from error
        middle = len(batch) // 2
        _parse_or_bisect(header, batch[:middle])
        _parse_or_bisect(header, batch[middle:])


def _parse_batch(header: bytes, batch: Sequence[tuple[ScoredRun, bytes]]) -> None:
    """Parse the concatenated CSV bodies in `batch`, and store each run's rows in its `tile_scores`."""
    buffer = io.BytesIO(b"\n".join([header, *(body for _, body in batch)]))
    table = pd.read_csv(buffer, dtype={"tile": str}, keep_default_na=False, na_values=[""], low_memory=False)
    codes, escaped_ids = pd.factorize(table["tile"].fillna(""))
    unique_ids = np.array([unescape_csv_formula(tile_id) for tile_id in escaped_ids], object)
    sort_keys = unique_ids.argsort().argsort()[codes]  # Integer ranks sort faster than the strings.
    undefined = np.full(len(table), np.nan)  # Files from before a metric was added lack its columns.
    columns = dict.fromkeys(TILE_COLUMNS, undefined) | {
        name: table[name].to_numpy(float) for name in table.columns.drop("tile")
    }
    start = 0
    for run, _ in batch:
        row_indices = start + sort_keys[start : start + len(run.tile_ids)].argsort(kind="stable")
        if tuple(unique_ids[codes[row_indices]].tolist()) != run.tile_ids:
            raise ValueError("the tile column differs from the record's test split")
        run.tile_scores.update({name: column[row_indices] for name, column in columns.items()})
        start += len(row_indices)
    if start < len(table):
        raise ValueError(f"expected {start} rows, got {len(table)}")
