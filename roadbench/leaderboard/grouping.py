"""Decide which runs are seeds of one experiment, and so share a row."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from roadbench._utils.typing import Floats
from roadbench.errors import RunError
from roadbench.leaderboard.samples import Sample, build_samples
from roadbench.leaderboard.scored_runs import ScoredRun
from roadbench.runs.record import Failure, ParentRecord, PublishedWeights, Record
from roadbench.runs.storage import PREDICTION_DIRECTORY

_HASH_PREFIX_LENGTH = 8
_SCORE_TOLERANCE = 1e-12  # Parsing a score file can change the last digit.


class GroupKey(NamedTuple):
    """The fields that are equal among runs that differ only in their seed. The names are table columns.

    `version` and `changes` are those of training. `reuse` is empty unless the run reused weights; it then states what
    differed at prediction, and whether they were trained elsewhere. `parent` is empty unless they were fine-tuned.
    """

    method: str
    version: str
    preset: str
    changes: str
    reuse: str
    budget_s: float | None
    budget_flop: float | None
    hardware: str
    name: str
    parent: str


def format_changes(changes: Mapping[str, Any]) -> str:
    """Format settings as space-separated ``key=value`` pairs."""
    return " ".join(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items())


def get_group_key(record: Record | Failure) -> GroupKey:
    """Return the `GroupKey` of a run. Failed and imported runs record no hardware."""
    method, training, hardware, reuse = record.method, record.training, "", ""
    if isinstance(record, Record):
        if record.hardware:
            hardware = record.hardware.gpu or record.hardware.processors
            hardware += f", {record.processes} processes" * (record.processes > 1)
        if record.weights_from is not None:
            reuse = _describe_reuse(record, record.weights_from)
    if record.published is not None and not reuse:
        reuse = _describe_published(record.published)
    version, changes = (training.version, training.changes) if training else (method.version, method.changes)
    budgets = record.budget_s, record.budget_flop
    labels = record.name or "", _describe_parent(record.parent) if record.parent else ""
    return GroupKey(method.name, version, method.preset, format_changes(changes), reuse, *budgets, hardware, *labels)


def _describe_parent(parent: ParentRecord) -> str:
    """Name `parent`. The hash keeps apart different weights of one name."""
    origin = "trained elsewhere" if parent.dataset is None else f"trained on {parent.dataset}"
    origin += ", from weights trained elsewhere" if parent.dataset is not None and parent.published else ""
    return f"fine-tuned from {parent.name} ({parent.weights_sha256[:_HASH_PREFIX_LENGTH]}, {origin})"


def _describe_published(published: PublishedWeights) -> str:
    return f"trained elsewhere ({published.source}, {published.sha256[:_HASH_PREFIX_LENGTH]})"


def _describe_reuse(record: Record, weights_sha256: str) -> str:
    method, training = record.method, record.get_training()
    if training is None:  # The hash keeps apart weights whose training may have differed.
        return f"reused weights {weights_sha256[:_HASH_PREFIX_LENGTH]} of unknown training"
    version = f"v{method.version}" if method.version != training.version else ""
    changes = {
        key: value
        for key, value in method.settings.items()
        if (value != training.settings[key] if key in training.settings else key in method.changes)
    }
    prediction = f"{version} {format_changes(changes)}".strip()
    origin = _describe_published(record.published) if record.published else "reused weights"
    return f"{origin}, predicted with {prediction}" if prediction else origin


def group_seeds(runs: Iterable[ScoredRun]) -> list[list[ScoredRun]]:
    """Group `runs` by `GroupKey`, with one run per seed, in the order of the seeds.

    Repetitions of a seed with equal predictions count once, by the latest. A run starts another group with the same
    key if its seed is taken by other predictions, or if it resolved the same preset to other settings.
    """
    groups_by_key: dict[GroupKey, list[dict[int, ScoredRun]]] = {}
    for run in sorted(runs, key=lambda run: (run.record.created, run.directory)):
        groups, seed = groups_by_key.setdefault(get_group_key(run.record), []), run.record.seed
        group = next((group for group in groups if _can_join_group(run, group)), None)
        if group is None:
            groups.append({seed: run})
        else:
            group[seed] = run
    return [[group[seed] for seed in sorted(group)] for groups in groups_by_key.values() for group in groups]


def _can_join_group(run: ScoredRun, runs_by_seed: Mapping[int, ScoredRun]) -> bool:
    settings = run.record.method.settings
    for member in runs_by_seed.values():  # A later release may add settings, so only shared ones are compared.
        if any(settings.get(key, value) != value for key, value in member.record.method.settings.items()):
            return False
    return (previous := runs_by_seed.get(run.record.seed)) is None or _have_equal_predictions(run, previous)


def _have_equal_predictions(a: ScoredRun, b: ScoredRun) -> bool:
    """Compare the hashes of the predictions or, if a record has none, the per-tile scores."""
    hash_a, hash_b = (run.record.file_sha256.get(PREDICTION_DIRECTORY) for run in (a, b))
    if hash_a and hash_b:
        return hash_a == hash_b
    return all(
        np.allclose(a.tile_scores[name], b.tile_scores[name], rtol=0, atol=_SCORE_TOLERANCE, equal_nan=True)
        for name in a.tile_scores.keys() & b.tile_scores.keys()
    )


def get_run_names(directories: Sequence[Path]) -> dict[Path, str]:
    """Return each directory's name or, if names repeat, its path below the common ancestor."""
    names = {directory: directory.absolute().name for directory in directories}
    if len(set(names.values())) == len(names):
        return names
    paths = {directory: directory.resolve() for directory in directories}
    ancestor = os.path.commonpath(list(paths.values()))
    return {directory: path.relative_to(ancestor).as_posix() for directory, path in paths.items()}


def build_group_samples(groups: Sequence[Sequence[ScoredRun]]) -> dict[str, Sample]:
    """Return a `Sample` of `groups` for each score. All runs must have one fingerprint and protocol."""
    first = groups[0][0]
    for run in (run for group in groups for run in group if run.tile_ids != first.tile_ids):
        raise RunError(
            f"{first.directory} and {run.directory} have equal dataset fingerprints but different test tiles. "
            "Restore their records or omit one of them."
        )
    return build_samples(first.tile_ids, [[run.tile_scores for run in group] for group in groups], first.protocol)


def average_tile_scores(runs: Sequence[ScoredRun], score_name: str) -> Floats:
    """Return each tile's mean score over `runs`."""
    means: Floats = np.mean([run.tile_scores[score_name] for run in runs], axis=0)
    return means
