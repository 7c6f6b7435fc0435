"""Per-tile scores in the form that the statistics need: each aggregate score as a ratio of two sums over tiles."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from roadbench._utils.typing import Floats, Ints
from roadbench.metrics import Protocol
from roadbench.metrics.aggregation import compute_mean_terms, compute_scores_from_sums, compute_tile_terms, safe_divide
from roadbench.runs.record import PLUGIN_PREFIX

TileScores = Mapping[str, Floats]
"""One run's (tile_count,) arrays by column name."""


class Sample(NamedTuple):
    """One score of several groups of seeds. A group's score is ``numerators.sum() / denominators.sum()``.

    Attributes
    ----------
    numerators, denominators
        (group_count, tile_count) arrays. For a mean, a tile's score and 1, or 0 and 0 if the tile is not counted.
    seed_counts, seed_variances
        (group_count,) arrays. The variance is that of the aggregate score between seeds, and NaN for one seed.
    """

    numerators: Floats
    denominators: Floats
    seed_counts: Ints
    seed_variances: Floats

    @property
    def scores(self) -> Floats:
        """Each group's mean score over its seeds; NaN if undefined."""
        return safe_divide(self.numerators.sum(axis=1), self.denominators.sum(axis=1))

    def select_groups(self, indices: Sequence[int] | Ints) -> "Sample":
        """Return the groups at `indices`, which may repeat."""
        return Sample._make(array[indices] for array in self)


def build_samples(
    tile_ids: Sequence[str], groups: Sequence[Sequence[TileScores]], protocol: Protocol
) -> dict[str, Sample]:
    """Return a `Sample` for each score of `protocol` and each plugin metric. `groups` holds each group's seeds."""
    columns = _stack_columns(len(tile_ids), [seed for group in groups for seed in group])
    seed_counts = np.array([len(group) for group in groups])
    return {
        name: _average_seeds(numerators.T, denominators.T, seed_counts)
        for name, (numerators, denominators) in _compute_ratio_terms(tile_ids, columns, protocol).items()
    }


def compute_weighted_scores(
    tile_ids: Sequence[str], tile_scores: Sequence[TileScores], protocol: Protocol, weights: Floats
) -> dict[str, Floats]:
    """Aggregate each run's `tile_scores` by the rule of `protocol`, into (run_count, len(weights)) arrays by score."""

    def sum_over_tiles(terms: Floats) -> Floats:
        return np.tensordot(terms, weights, (0, 1))

    columns = _stack_columns(len(tile_ids), tile_scores)
    sums = {metric: sum_over_tiles(terms) for metric, terms in compute_tile_terms(tile_ids, columns, protocol).items()}
    plugin_scores = {
        name: safe_divide(*sum_over_tiles(compute_mean_terms(column)))
        for name, column in columns.items()
        if name.startswith(PLUGIN_PREFIX)
    }
    return compute_scores_from_sums(sums, protocol)[0] | plugin_scores


def _stack_columns(tile_count: int, tile_scores: Sequence[TileScores]) -> dict[str, Floats]:
    """Return (tile_count, run_count) arrays by column name, with NaN for a run that lacks the column."""
    undefined = np.full(tile_count, np.nan)
    names = dict.fromkeys(name for scores in tile_scores for name in scores)
    return {name: np.array([scores.get(name, undefined) for scores in tile_scores]).T for name in names}


def _compute_ratio_terms(
    tile_ids: Sequence[str], columns: Mapping[str, Floats], protocol: Protocol
) -> dict[str, tuple[Floats, Floats]]:
    """Return each score's (tile_count, run_count) numerators and denominators, from `compute_tile_terms`."""
    terms, ratios = compute_tile_terms(tile_ids, columns, protocol), {}
    if protocol.apls:
        values, is_counted = terms["apls"][:, ::2], terms["apls"][:, 1::2]  # Axis 1 is the city.
        counts = is_counted.sum(axis=0)
        city_weights = safe_divide(np.broadcast_to(counts.sum(axis=0), counts.shape), counts, 0.0)
        ratios["apls"] = ((values * city_weights).sum(axis=1), (is_counted * city_weights).sum(axis=1))
    if protocol.topo:
        precision, recall, f1, is_counted = terms["topo"].swapaxes(0, 1)
        if protocol.topo.over_tiles == "F1 of means":
            # F1 is homogeneous of degree 1 in precision and recall, so it equals its own linearization.
            precision_share = safe_divide(precision.sum(axis=0), (precision + recall).sum(axis=0), 0.0)
            f1 = 2 * ((1 - precision_share) ** 2 * precision + precision_share**2 * recall)
        for name, values in (("topo_precision", precision), ("topo_recall", recall), ("topo_f1", f1)):
            ratios[name] = (values, is_counted)
    if protocol.junction:
        total, correct, extra, _, f1, has_f1 = terms["junction"].swapaxes(0, 1)
        is_pooled = total.any(axis=0) & (protocol.junction.over_tiles == "pooled")
        pooled_count = total + correct + extra
        ratios["junction_f1"] = (np.where(is_pooled, 2 * correct, f1), np.where(is_pooled, pooled_count, has_f1))
    mean_prefixes = (PLUGIN_PREFIX, "geo_") if protocol.geo else PLUGIN_PREFIX
    for name in (name for name in columns if name.startswith(mean_prefixes)):
        ratios[name] = (np.nan_to_num(columns[name]), (~np.isnan(columns[name])).astype(float))
    return ratios


def _average_seeds(numerators: Floats, denominators: Floats, seed_counts: Ints) -> Sample:
    """Merge consecutive rows of the (run_count, tile_count) arrays into groups of `seed_counts` rows."""
    if (seed_counts == 1).all():
        return Sample(numerators, denominators, seed_counts, np.full(len(seed_counts), np.nan))

    def sum_groups(values: Floats) -> Floats:
        return np.add.reduceat(values, seed_counts.cumsum() - seed_counts)

    def broadcast_group_means(values: Floats) -> Floats:
        return np.repeat(sum_groups(values) / seed_counts, seed_counts)

    totals = denominators.sum(axis=1)
    scores = safe_divide(numerators.sum(axis=1), totals)
    variances = safe_divide(sum_groups((scores - broadcast_group_means(scores)) ** 2), seed_counts - 1)
    # With equal totals, the ratio of the summed terms is the mean of the seeds' ratios.
    scales = (safe_divide(broadcast_group_means(totals), totals) / np.repeat(seed_counts, seed_counts))[:, None]
    return Sample(sum_groups(numerators * scales), sum_groups(denominators * scales), seed_counts, variances)
