"""Compare runs on the same test tiles, pair by pair."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
import pandas as pd

from roadbench._utils.filesystem import PathLike
from roadbench.errors import RunError, SettingsError, format_truncated_list, format_unknown_name
from roadbench.leaderboard.grouping import average_tile_scores, build_group_samples, get_group_key, group_seeds
from roadbench.leaderboard.loading import find_records
from roadbench.leaderboard.samples import Sample
from roadbench.leaderboard.scored_runs import ScoredRun, load_tile_scores
from roadbench.leaderboard.statistics import PairedTest
from roadbench.metrics import PROTOCOLS
from roadbench.runs.record import DatasetRecord

_PAIRS_PER_BATCH = 256  # Bounds the memory of the per-tile arrays.


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes
    ----------
    signature
        The signature of the protocol.
    runs
        The paths that were compared, as text.
    seeds
        The number of seeds averaged for each of `runs`.
    by
        The name of the score in `tiles`.
    scores
        The rows of `pairs` for the first two runs, indexed by score.
    pairs
        One row per pair of runs and score: ``run_a``, ``run_b``, ``score``, ``a``, ``b``, the ``difference`` a - b, its
        95% interval ``low`` to ``high``, ``p`` and ``p_uncorrected``. The interval and ``p`` are corrected for the
        number of pairs, and the interval excludes 0 if and only if ``p`` is at most 0.05.
    tiles
        For the first two runs, one row per tile: ``a``, ``b`` and ``difference``, by descending absolute difference.
    """

    signature: str
    runs: tuple[str, ...]
    seeds: tuple[int, ...]
    by: str
    scores: pd.DataFrame
    pairs: pd.DataFrame = field(repr=False)
    tiles: pd.DataFrame = field(repr=False)


def compare(
    a: PathLike, b: PathLike, *others: PathLike, protocol: str = "standard", by: str | None = None
) -> Comparison:
    """Compare two or more runs on the same test tiles with a paired permutation test.

    Parameters
    ----------
    a, b, *others
        Each a run, or a directory of runs that differ only in their seed, whose scores are averaged. If the third
        argument is a `str` that names a protocol, it is `protocol` and the fourth is `by`.
    protocol
        The name of the protocol. Predictions are rescored if a run has not stored scores under it.
    by
        The score for `Comparison.tiles`; by default the protocol's first.

    Returns
    -------
    comparison
        The difference in each score for each pair, with its interval and two-sided p-value.
    """
    if 0 < len(others) <= 2 and isinstance(others[0], str) and others[0] in PROTOCOLS:
        protocol, by, others = others[0], str(others[1]) if others[1:] and others[1] else by, ()
    paths = (a, b, *others)
    groups = _load_seed_groups(paths, protocol)
    pairs = pd.concat(_test_pairs(name, sample) for name, sample in build_group_samples(groups).items())
    pairs = pairs.dropna(subset="difference").sort_values(["run_a", "run_b"], kind="stable", ignore_index=True)
    scores = pairs[(pairs["run_a"] == 0) & (pairs["run_b"] == 1)].drop(columns=["run_a", "run_b"])
    scores = scores.set_index("score").rename_axis(None)
    by = by or next(iter(scores.index), "apls")
    if by not in scores.index:
        raise SettingsError(format_unknown_name("score", by, scores.index))
    means_a, means_b = (average_tile_scores(runs, by) for runs in groups[:2])
    tile_index = pd.Index(groups[0][0].tile_ids, name="tile")
    tiles = pd.DataFrame({"a": means_a, "b": means_b, "difference": means_a - means_b}, tile_index)
    names = tuple(map(str, paths))
    return Comparison(
        signature=groups[0][0].protocol.signature,
        runs=names,
        seeds=tuple(map(len, groups)),
        by=by,
        scores=scores,
        pairs=pairs.assign(**{column: [names[index] for index in pairs[column]] for column in ("run_a", "run_b")}),
        tiles=tiles.sort_values("difference", key=abs, ascending=False, kind="stable"),
    )


def _test_pairs(score_name: str, sample: Sample) -> pd.DataFrame:
    """Return the rows of `Comparison.pairs` for one score, with group indices in ``run_a`` and ``run_b``."""
    scores, tables = sample.scores, []
    run_count, pairs = int(np.count_nonzero(~np.isnan(scores))), np.array(list(combinations(range(len(scores)), 2)))
    for start in range(0, len(pairs), _PAIRS_PER_BATCH):
        indices_a, indices_b = pairs[start : start + _PAIRS_PER_BATCH].T
        test = PairedTest(sample.select_groups(indices_a), sample.select_groups(indices_b), run_count)
        p_values = test.compute_p_values()
        labels = {"run_a": indices_a, "run_b": indices_b, "score": score_name}
        estimates = {"a": scores[indices_a], "b": scores[indices_b], "difference": test.differences}
        significance = {"p": np.minimum(p_values * test.pair_count, 1), "p_uncorrected": p_values}
        tables.append(pd.DataFrame({**labels, **estimates, **test.compute_intervals()._asdict(), **significance}))
    return pd.concat(tables)


def _load_seed_groups(paths: Sequence[PathLike], protocol_name: str) -> list[list[ScoredRun]]:
    """Return the seeds at or under each path, all with one fingerprint and one signature."""
    hint = "Pass one run, or a directory of runs that differ only in their seed."
    record_sets = [find_records([path]) for path in paths]
    datasets: list[DatasetRecord] = []
    for path, records in zip(paths, record_sets, strict=True):
        if not records:
            raise RunError(f"{path} contains only failed runs. Pass a finished run.")
        if (key_count := len(set(map(get_group_key, records.values())))) > 1:
            raise RunError(
                f"{path} contains {key_count} combinations of method, settings, weights, budget and hardware. {hint}"
            )
        if len(by_fingerprint := {record.dataset.fingerprint: record.dataset for record in records.values()}) > 1:
            raise RunError(f"{path} contains runs with {len(by_fingerprint)} different dataset fingerprints. {hint}")
        datasets += by_fingerprint.values()
        if (first := datasets[0]).fingerprint != (last := datasets[-1]).fingerprint:
            raise RunError(
                f"{paths[0]} and {path} have different dataset fingerprints ({first.name} {first.fingerprint} and "
                f"{last.name} {last.fingerprint}). Pass runs on the same tiles."
            )
    for upgrade in (True, False):  # If only some runs can be rescored, all may still share their stored version.
        run_sets = [load_tile_scores(records, protocol_name, upgrade=upgrade) for records in record_sets]
        directories = {run.protocol.signature: run.directory for runs in run_sets for run in runs}
        if len(directories) == 1:
            break
    else:
        signatures = ", ".join(f"{directory} has {signature}" for signature, directory in directories.items())
        raise RunError(
            f"Scores with different signatures cannot be compared: {signatures}. "
            "Pass complete run directories, whose graphs can be rescored."
        )
    seed_groups = []
    for path, (group, *conflicts) in zip(paths, map(group_seeds, run_sets), strict=True):
        if conflicts:
            conflicting = format_truncated_list([runs[0].directory for runs in conflicts])
            raise RunError(
                f"{path} contains runs with one label that repeat a seed with other predictions, or differ in their "
                f"settings: {conflicting}. {hint}"
            )
        seed_groups.append(group)
    return seed_groups
