"""Find the records of runs, and load published scores."""

import os
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path

import pandas as pd

from roadbench._utils.filesystem import PathLike
from roadbench.errors import RunError
from roadbench.leaderboard.scored_runs import GRAPH_DIRECTORIES
from roadbench.metrics import SCORES
from roadbench.runs.record import FAILURE_FILE, RECORD_FILE, Failure, Record, read_json_model
from roadbench.runs.storage import IMAGE_DIRECTORY, OVERLAY_DIRECTORY

RunSource = PathLike | Iterable[PathLike] | Mapping[Path, Record]
"""One or more paths to search for runs, or loaded records by run directory."""

_ARTIFACT_DIRECTORIES = {*GRAPH_DIRECTORIES, IMAGE_DIRECTORY, OVERLAY_DIRECTORY}
_PUBLISHED_DATASET_ALIASES = {"spacenet-sat2graph": "spacenet"}


def published(dataset: str | None = None) -> pd.DataFrame:
    """Load the scores reported in papers, which are never ranked with measured scores.

    Parameters
    ----------
    dataset
        The benchmark to select, or None for all.

    Returns
    -------
    table
        One row per reported result: ``method``, ``dataset``, ``backbone``, the scores in 0..1, and ``source``.
    """
    with (files("roadbench.leaderboard") / "published.csv").open(encoding="utf-8") as file:
        table = pd.read_csv(file).fillna({"backbone": ""})
    table[list(SCORES)] = (table.reindex(columns=list(SCORES)) / 100).round(6)
    return table if dataset is None else table[table["dataset"] == _PUBLISHED_DATASET_ALIASES.get(dataset, dataset)]


def find_records(paths: Iterable[PathLike]) -> dict[Path, Record]:
    """Load the records of finished runs.

    Parameters
    ----------
    paths
        Record files, or directories to search recursively. A run that is reachable twice is loaded once.

    Returns
    -------
    records
        The records by run directory.
    """
    return dict(find_runs(paths)[0])


def find_runs(runs: RunSource) -> tuple[Mapping[Path, Record], Mapping[Path, Failure]]:
    """Return the finished runs and the failed runs at or under the paths in `runs`, each by run directory."""
    if isinstance(runs, Mapping):
        return runs, {}
    files_by_real_path: dict[str, Path] = {}
    for path in map(Path, runs if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]):
        if not (record_files := [path] if path.is_file() else _list_record_files(path)):
            raise RunError(f"There is no finished run at or under {path}. Create one with `roadbench run`.")
        files_by_real_path |= {os.path.realpath(file): file for file in record_files}
    if not files_by_real_path:
        raise RunError("runs is empty. Pass the path of at least one run.")
    records, failures = {}, {}
    for file in files_by_real_path.values():
        if file.name == FAILURE_FILE:
            failures[file.parent] = read_json_model(file, Failure)
        else:
            records[file.parent if file.name == RECORD_FILE else file] = read_json_model(file, Record)
    return records, failures


def _list_record_files(root: Path) -> list[Path]:
    """Return the record file, or else the failure file, of each run directory under `root`."""
    paths = []
    for directory, subdirectories, filenames in os.walk(root):
        if filename := next((name for name in (RECORD_FILE, FAILURE_FILE) if name in filenames), None):
            paths.append(Path(directory, filename))
            subdirectories[:] = set(subdirectories) - _ARTIFACT_DIRECTORIES
    return sorted(paths)
