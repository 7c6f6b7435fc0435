"""Verification of a finished run: its files against their hashes, and its scores against its graphs."""

import csv
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from roadbench._utils.filesystem import PathLike, is_file_name
from roadbench.errors import ProtocolError, RoadbenchError, format_truncated_list
from roadbench.formats import read_graph
from roadbench.formats.score_tables import unescape_csv_formula
from roadbench.metrics import Protocol, evaluate
from roadbench.metrics.evaluation import TILE_COLUMNS, summarize_scores
from roadbench.metrics.protocols import PROTOCOLS, STANDARD_V1, get_protocol
from roadbench.plugin import Registry, installed
from roadbench.runs import storage
from roadbench.runs.record import (
    PLAN_FILE,
    PLUGIN_PREFIX,
    Plan,
    Record,
    Scored,
    get_scores_filename,
    read_json_model,
    read_record,
)

_FIRST_HASHED_FORMAT = 3
_SCORE_TOLERANCE = 1e-6  # Allows for the rounding of other processors and libraries.

Rows = Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class Verification:
    """The result of `verify`.

    Attributes
    ----------
    errors
        The mismatch by check name, or None for a check that passed.
    unchecked
        The reason by check name, for each check that could not be made. These do not affect `passed`.
    """

    errors: dict[str, str | None] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        """Whether no check found a mismatch."""
        return not any(self.errors.values())


def verify(run: PathLike, *, jobs: int | None = None, registry: Registry | None = None) -> Verification:
    """Check a run's files against the hashes in its record, and score its stored graphs again. Nothing is written.

    Parameters
    ----------
    run
        The directory of a finished run, or its ``record.json``.
    jobs
        The maximum number of processes for scoring; by default one per core.
    registry
        The registry of plugin metrics; by default that of the installed plugins.

    Returns
    -------
    Verification
        The result of each check, and the checks that the run's format does not allow.
    """
    record = read_record(run)
    verifier = _Verifier(storage.get_run_directory(run), record, jobs)
    verifier.check_hashes()
    verifier.check_plan()
    for summary in (record, *record.other_protocols):
        verifier.check_scores(summary)
    for name in record.metrics:
        verifier.check_plugin_metric(name, registry or installed())
    return verifier.result


class _Verifier:
    """Each ``check_*`` method adds its outcome to `result`."""

    def __init__(self, directory: Path, record: Record, jobs: int | None) -> None:
        self.directory, self.record, self.jobs, self.result = directory, record, jobs, Verification()
        self.tile_ids = record.dataset.split.get("test", [])
        self.has_hashes = record.schema_version >= _FIRST_HASHED_FORMAT
        entries = (storage.WEIGHTS_FILE, storage.TRUTH_DIRECTORY, storage.PREDICTION_DIRECTORY)
        # Records are shared with only their scores. Without a list of files, that cannot be told from a loss.
        self.is_record_only = not self.has_hashes and not any((directory / name).exists() for name in entries)

    def check_hashes(self) -> None:
        record, errors = self.record, self.result.errors
        hashes = dict(record.file_sha256)
        if not self.has_hashes:
            self.result.unchecked["file hashes"] = f"Format {record.schema_version} has a hash only for the weights."
        elif not hashes:
            errors["file hashes"] = "The record has none."
        for name, expected in hashes.items():
            errors[name] = self._compare_hash(name, expected)
        if self.is_record_only and record.weights_sha256 is not None:
            self.result.unchecked[storage.WEIGHTS_FILE] = "This copy of the run has no weights."
        elif record.weights_sha256 not in (None, hashes.get(storage.WEIGHTS_FILE)):
            errors[storage.WEIGHTS_FILE] = self._compare_hash(storage.WEIGHTS_FILE, record.weights_sha256)

    def _compare_hash(self, name: str, expected: str | None) -> str | None:
        if not is_file_name(name) or not (path := self.directory / name).exists():
            return "It is missing."
        return None if storage.hash_entry(path) == expected else "It does not match the hash in the record."

    def check_plan(self) -> None:
        """Compare the record with the plan that was written before training."""
        if not (path := self.directory / PLAN_FILE).is_file():
            self.result.unchecked["recorded settings"] = f"There is no {PLAN_FILE}."
            return
        try:
            plan = read_json_model(path, Plan)
        except RoadbenchError as error:
            self.result.errors["recorded settings"] = str(error)
            return
        expected, actual = (model.model_dump(exclude={"method": {"facts"}}) for model in (plan, self.record))
        names = [name for name in expected if expected[name] != actual[name]]
        message = f"The record differs from {PLAN_FILE} in: {', '.join(names)}."
        self.result.errors["recorded settings"] = message if names else None

    def check_scores(self, summary: Scored) -> None:
        """Compare the record and the per-tile scores with those of the stored graphs, or else with each other."""
        check, filename = f"scores under {summary.protocol}", get_scores_filename(summary.protocol)
        if (protocol := _parse_signature(summary.signature)) is None or protocol.name != summary.protocol:
            self.result.unchecked[check] = f"This release has no protocol with the signature {summary.signature}."
            return
        try:
            stored_rows = self._read_rows(filename)
            if self.is_record_only:
                self.result.unchecked[f"rescoring under {protocol.name}"] = "This copy of the run has no graphs."
                rows = {i: {name: row.get(name, math.nan) for name in TILE_COLUMNS} for i, row in stored_rows.items()}
            else:
                truths, proposals = storage.get_graph_paths(self.directory, self.tile_ids, protocol)
                rows = evaluate(truths, proposals, protocol, jobs=self.jobs).rows
            actual = summarize_scores(rows, protocol)
        except (RoadbenchError, OSError, ValueError, csv.Error) as error:
            self.result.errors[check] = str(error)
            return
        messages = [
            f"The record has {name}={summary.scores.get(name)}, and the tiles give {actual.scores.get(name)}."
            for name in actual.scores | summary.scores
            if not _is_close(summary.scores.get(name), actual.scores.get(name))
        ]
        if (summary.tiles, summary.left_out) != (actual.tiles, actual.left_out):
            messages.append(f"The record's tile counts differ from {actual.tiles}, with {actual.left_out} left out.")
        self.result.errors[check] = " ".join([*messages, *_compare_rows(filename, stored_rows, rows)]) or None

    def check_plugin_metric(self, name: str, registry: Registry) -> None:
        check, stored = f"metric {name}", self.record.metrics[name]
        if stored.error is not None:
            return
        if self.is_record_only:
            self.result.unchecked[check] = "This copy of the run has no graphs."
            return
        if name not in registry.metrics or registry.metrics[name].version != stored.version:
            self.result.unchecked[check] = f"Version {stored.version} of it is not installed."
            return
        try:
            truths, proposals = (
                {tile_id: read_graph(path) for tile_id, path in paths.items()}
                for paths in storage.get_graph_paths(self.directory, self.tile_ids, get_protocol())
            )
            actual, scores = storage.compute_plugin_metric(registry, name, truths, proposals)
            rows = {tile_id: {PLUGIN_PREFIX + name: score} for tile_id, score in scores.items()}
            messages = _compare_rows(get_scores_filename(), self._read_rows(get_scores_filename()), rows)
        except (RoadbenchError, OSError, ValueError, csv.Error) as error:
            self.result.errors[check] = str(error)
            return
        if not _is_close(stored.score, actual.score):
            messages.append(f"The record has {stored.score}, and the tiles give {actual.error or actual.score}.")
        self.result.errors[check] = " ".join(messages) or None

    def _read_rows(self, filename: str) -> Rows:
        """Read a per-tile score file, which must have one row for each test tile."""
        with (self.directory / filename).open(encoding="utf-8-sig", newline="") as file:
            header, *lines = [*filter(None, csv.reader(file))] or [[]]
        if sorted(unescape_csv_formula(line[0]) for line in lines) != sorted(self.tile_ids):
            raise ValueError(f"The tiles of {filename} differ from the record's test split.")
        try:
            return {
                unescape_csv_formula(tile_id): dict(zip(header[1:], (float(c or "nan") for c in cells), strict=True))
                for tile_id, *cells in lines
            }
        except ValueError as error:
            raise ValueError(f"{filename} is not a valid score file ({error}).") from None


def _parse_signature(signature: str) -> Protocol | None:
    """Return the protocol that has `signature`, or None if this release has none."""
    name, *parts = signature.split("|")
    changes = {key: value for key, _, value in (part.partition("=") for part in parts[1:])}
    pixel_size_m, window = changes.pop("pixel_size_m", None), changes.pop("window_px", None)
    for base in (STANDARD_V1, *PROTOCOLS.values()):
        if base.name == name and parts[:1] == [f"v{base.version}"]:
            try:
                left, top, right, bottom = map(float, (window or "0,0,0,0").strip("()").split(","))
                return get_protocol(
                    base,
                    changes,
                    pixel_size_m=float(pixel_size_m) if pixel_size_m else None,
                    window_px=(left, top, right, bottom) if window else None,
                )
            except (ProtocolError, ValueError):
                break
    return None


def _compare_rows(filename: str, stored_rows: Rows, rows: Rows) -> list[str]:
    """Return a message if a score in `rows` differs from that in `stored_rows`, which were read from `filename`."""
    tile_ids = [
        tile_id
        for tile_id, row in rows.items()
        if not all(_is_close(stored_rows[tile_id].get(name), score) for name, score in row.items())
    ]
    return [f"{filename} differs from the graphs' scores on: {format_truncated_list(tile_ids)}."] if tile_ids else []


def _is_close(first: float | None, second: float | None) -> bool:
    """Return whether two scores agree. None and NaN both mean undefined."""
    if first is None or math.isnan(first):
        return second is None or math.isnan(second)
    return second is not None and abs(first - second) <= _SCORE_TOLERANCE
