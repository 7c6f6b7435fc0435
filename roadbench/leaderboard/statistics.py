"""Confidence intervals of scores, and the paired permutation test between two groups of seeds.

The random quantities are the choice of test tiles and, in groups with several seeds, the training seed.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from roadbench._utils.typing import Floats, Ints
from roadbench.leaderboard.samples import Sample
from roadbench.metrics.aggregation import safe_divide

SIGNIFICANCE_LEVEL = 0.05
_MAX_EXACT_TILE_COUNT = 14
_PERMUTATION_COUNT = 2**_MAX_EXACT_TILE_COUNT
_PERMUTATIONS_PER_BATCH = 2048  # Bounds the memory of the swap matrix as floats.
_MIN_TAIL_COUNT = 5  # With fewer permutations beyond the corrected level, the tail bound replaces them.
_TAIL_BOUND_FACTOR = 3.18  # A sum with random signs has at most this multiple of the normal tail probability.
_MIN_BOUNDED_P_VALUE = 1e-15
_TIE_TOLERANCE = 1e-12  # In score units; keeps rounding errors from breaking ties.
# benchmarks/significance.py measures the error rates that the next three constants determine.
_RARE_TILE_ALLOWANCE = 2.0  # In tiles' worth of score; covers kinds of tiles that are absent from a small sample.
_MIN_BOUND_FRACTION = 0.5  # The allowance moves a bound that excludes 0 to no less than this fraction of its value.
_SEED_VARIANCE_INFLATION = 10.0  # For the degrees of freedom only: a few seeds often underestimate their variance.


class Interval(NamedTuple):
    """The bounds of confidence intervals; NaN where the score is undefined."""

    low: Floats
    high: Floats


class _SeedError(NamedTuple):
    """The variance that seeds add to an estimate, and its degrees of freedom."""

    variances: Floats
    freedoms: Floats | Ints

    def compute_margins(self, levels: Floats | float, tile_variances: Floats) -> Floats:
        """Return Student's two-sided margins, with Satterthwaite's degrees of freedom for seeds and tiles together."""
        ratios = safe_divide(tile_variances, _SEED_VARIANCE_INFLATION * self.variances)
        quantiles = special.stdtrit(self.freedoms * (1 + ratios) ** 2, np.divide(levels, 2))
        return np.where(self.variances > 0, np.abs(quantiles), 0.0) * np.sqrt(self.variances)


def compute_score_intervals(sample: Sample) -> Interval:
    """Return each group's 95% interval: the Clopper-Pearson interval, generalized to scores in 0..1.

    Each bound is a quantile of the Bayesian bootstrap of the tiles plus one tile that scores 0 or 1, approximated by
    the beta distribution with the same mean and variance. The added tile stands for rare ones that were missed.
    """
    numerators, denominators, scores = sample.numerators, sample.denominators, sample.scores
    totals, square_sums = denominators.sum(axis=1), _sum_products(denominators, denominators)
    added_weights = safe_divide(square_sums, totals)  # 1 for a mean; larger tiles dominate a pooled score.
    tile_counts = totals / added_weights + 1
    residuals = numerators - scores[:, None] * denominators
    residual_squares, cross_sums = _sum_products(residuals, residuals), _sum_products(residuals, denominators)
    seed_error = _SeedError(np.nan_to_num(sample.seed_variances) / sample.seed_counts, sample.seed_counts - 1)
    seed_margins = seed_error.compute_margins(SIGNIFICANCE_LEVEL, safe_divide(residual_squares, totals**2))
    bounds = []
    for added_score, quantile in ((0, SIGNIFICANCE_LEVEL / 2), (1, 1 - SIGNIFICANCE_LEVEL / 2)):
        shifts = (scores - added_score) / tile_counts
        means = scores - shifts
        squares = residual_squares + 2 * shifts * cross_sums + shifts**2 * square_sums
        squares += (added_weights * (added_score - means)) ** 2
        variances = squares / (totals + added_weights) ** 2 * tile_counts / (tile_counts + 1)
        concentrations = safe_divide(means * (1 - means), variances) - 1
        tile_bounds = special.betaincinv(means * concentrations, (1 - means) * concentrations, quantile)
        tile_bounds = np.where(np.isnan(tile_bounds), added_score, tile_bounds)  # Every tile has `added_score`.
        bounds.append(np.hypot(tile_bounds - scores, seed_margins))
    return Interval(np.maximum(scores - bounds[0], 0), np.minimum(scores + bounds[1], 1))


class PairedTest:
    """Two-sided paired permutation tests of ``a.scores - b.scores``, group by group, with Bonferroni's correction.

    A permutation swaps the two groups' results on a subset of the tiles. It is at least as extreme as the observed
    data if the difference on that subset is 0 or has the other sign. The order statistics of the subsets' differences
    therefore give both the p-value and the interval that inverts the test (Hartigan's typical values). The margin for
    seeds is added to the margin for tiles in quadrature, at every level.

    Parameters
    ----------
    a, b
        Samples with equal group counts. `b` may instead have one group, which is compared with each group of `a`.
    run_count
        The number of groups in the family. The correction is for all pairs among them.
    """

    def __init__(self, a: Sample, b: Sample, run_count: int = 2) -> None:
        self.pair_count = count_pairs(run_count)
        self.differences = _round_ties(a.scores - b.scores)
        contributions, weights = _split_difference(a, b)
        residuals = contributions - self.differences[:, None] * weights
        self._tile_variances = _sum_products(residuals, residuals)
        self._weight_squares, self._cross_sums = _sum_products(weights, weights), _sum_products(residuals, weights)
        self._is_identical = (np.abs(contributions) < _TIE_TOLERANCE).all(axis=1)
        self._seed_error = _combine_seed_errors(a, b)
        corrected_level = SIGNIFICANCE_LEVEL / self.pair_count
        self._subset_differences: Floats | None = None
        if corrected_level / 2 * _PERMUTATION_COUNT >= _MIN_TAIL_COUNT:
            self._subset_differences = _sort_subset_differences(contributions, weights)
            self._levels = np.linspace(0, 1, self._subset_differences.shape[1] // 2 + 1)
        else:
            self._levels = np.geomspace(_MIN_BOUNDED_P_VALUE, 1, _PERMUTATION_COUNT)
        self._level_index = int(np.count_nonzero(self._levels * self.pair_count <= SIGNIFICANCE_LEVEL)) - 1

    @property
    def is_significant(self) -> NDArray[np.bool_]:
        """Whether each corrected p-value is at most `SIGNIFICANCE_LEVEL`."""
        return self._is_rejected(self._level_index)

    def compute_p_values(self) -> Floats:
        """Return the uncorrected p-values: the lowest level at which each interval excludes 0, found by bisection."""
        lower, upper = (np.full(len(self.differences), index) for index in (0, len(self._levels) - 1))
        while (lower < upper).any():
            middle = (lower + upper) // 2
            is_rejected = self._is_rejected(middle)
            lower, upper = (
                np.where(is_rejected, lower, middle + 1).clip(max=upper),
                np.where(is_rejected, middle, upper),
            )
        return np.where(np.isnan(self.differences), np.nan, self._levels[upper])

    def compute_intervals(self) -> Interval:
        """Return simultaneous 95% intervals, each of which excludes 0 if and only if it `is_significant`.

        Inverting the test assumes symmetric differences, whereas real ones are dominated by rare tiles. Each margin
        therefore gets an allowance, which never moves a bound across 0.
        """
        allowances = np.where(self._is_identical, 0.0, _RARE_TILE_ALLOWANCE * self._weight_squares)
        bounds = []
        for sign, margins in zip((1, -1), self._compute_margins(self._level_index), strict=True):
            centres = sign * self.differences
            inverted, widened = centres - margins, centres - np.hypot(margins, allowances)
            limits = np.where(inverted > 0, _MIN_BOUND_FRACTION * inverted, -1.0)
            bounds.append(sign * np.maximum(widened, limits) + 0.0)  # Adding 0 turns -0.0 into 0.0.
        return Interval(*bounds)

    def _is_rejected(self, level_indices: Ints | int) -> NDArray[np.bool_]:
        below, above = self._compute_margins(level_indices)
        is_rejected: NDArray[np.bool_] = (self.differences > below) | (-self.differences > above)
        return is_rejected

    def _compute_margins(self, level_indices: Ints | int) -> tuple[Floats, Floats]:
        """Return the distances from each difference down and up to the bounds at ``_levels[level_indices]``."""
        levels = self._levels[level_indices]
        if self._subset_differences is None:
            below, above = self._compute_bounded_margins(levels)
        else:
            below, above = self._get_permutation_margins(self._subset_differences, level_indices)
        seed_margins = self._seed_error.compute_margins(levels, self._tile_variances)
        return np.hypot(np.maximum(below, 0), seed_margins), np.hypot(np.maximum(above, 0), seed_margins)

    def _get_permutation_margins(self, values: Floats, tail_counts: Ints | int) -> tuple[Floats, Floats]:
        """Skip `tail_counts` of the sorted `values` at each end. An empty subset (NaN) is a tie, so it is in both."""
        rows = np.arange(len(values))
        highs = values[rows, -1 - tail_counts]
        lows = values[rows, tail_counts - np.isnan(values).sum(axis=1)]  # A negative index selects NaN.
        return (
            np.where(np.isnan(highs), np.inf, self.differences - lows),
            np.where(np.isnan(highs), np.inf, highs - self.differences),
        )

    def _compute_bounded_margins(self, levels: Floats | float) -> tuple[Floats, Floats]:
        """Solve ``x**2 = z**2 * sum((residuals + x * weights)**2)``, where z is the tail bound's critical value."""
        z_squared = special.ndtri(levels / (2 * _TAIL_BOUND_FACTOR)) ** 2
        leading = np.maximum(1 - z_squared * self._weight_squares, 0)  # 0 if there are too few tiles for `levels`.
        linear = z_squared * self._cross_sums
        root = np.sqrt(linear**2 + leading * z_squared * self._tile_variances)
        return safe_divide(root + linear, leading, np.inf), safe_divide(root - linear, leading, np.inf)


def count_pairs(run_count: int) -> int:
    """Return the factor of Bonferroni's correction for `run_count` groups."""
    return max(run_count * (run_count - 1) // 2, 1)


def find_ties_with_leader(sample: Sample) -> tuple[int | None, list[int]]:
    """Return the index of the group with the highest score, and the others that `PairedTest` cannot tell from it.

    The index is None if fewer than two groups have a score.
    """
    scores = sample.scores
    if (run_count := int(np.count_nonzero(~np.isnan(scores)))) < 2:
        return None, []
    leader = int(np.nanargmax(scores))
    is_tied = ~PairedTest(sample, sample.select_groups([leader]), run_count).is_significant & ~np.isnan(scores)
    return leader, [index for index in np.flatnonzero(is_tied).tolist() if index != leader]


def _sum_products(left: Floats, right: Floats) -> Floats:
    sums: Floats = np.einsum("ij,ij->i", left, right)
    return sums


def _round_ties(differences: Floats) -> Floats:
    return np.where(np.abs(differences) < _TIE_TOLERANCE, 0.0, differences)


def _split_difference(a: Sample, b: Sample) -> tuple[Floats, Floats]:
    """Return each tile's contribution to the difference, and its weight. They sum to the difference and to 1.

    Swapping a tile changes only the sign of its contribution and a positive common factor, since `pooled_scores` is
    invariant. The test is therefore exact for pooled scores as well as for means.
    """
    total_a, total_b = (sample.denominators.sum(axis=1, keepdims=True) for sample in (a, b))
    total_a, total_b = (np.where(total > 0, total, np.nan) for total in (total_a, total_b))
    pooled_scores = (a.numerators.sum(axis=1) + b.numerators.sum(axis=1))[:, None] / (total_a + total_b)
    contributions = a.numerators - b.numerators - pooled_scores * (a.denominators - b.denominators)
    return contributions * (0.5 / total_a + 0.5 / total_b), (a.denominators / total_a + b.denominators / total_b) / 2


def _combine_seed_errors(a: Sample, b: Sample) -> _SeedError:
    """Return the larger of Welch's and the pooled variance of the difference.

    By the pooled variance, a group with one seed varies as much as the other group.
    """
    seed_counts = np.array(np.broadcast_arrays(a.seed_counts, b.seed_counts))
    seed_variances, freedoms = np.nan_to_num(np.broadcast_arrays(a.seed_variances, b.seed_variances)), seed_counts - 1
    pooled = safe_divide((freedoms * seed_variances).sum(axis=0), freedoms.sum(axis=0), 0.0)
    welch_terms = seed_variances / seed_counts
    welch = welch_terms.sum(axis=0)
    welch_freedoms = safe_divide(welch**2, safe_divide(welch_terms**2, freedoms, 0.0).sum(axis=0))
    return _SeedError(np.maximum(welch, pooled * (1 / seed_counts).sum(axis=0)), welch_freedoms)


def _sort_subset_differences(contributions: Floats, weights: Floats) -> Floats:
    """Return the difference on each subset of `_generate_swaps`, sorted along axis 1. Empty subsets are NaN, last."""
    swaps, terms = _generate_swaps(contributions.shape[1]), np.concatenate((contributions, weights))
    batches = (
        swaps[start : start + _PERMUTATIONS_PER_BATCH] for start in range(0, len(swaps), _PERMUTATIONS_PER_BATCH)
    )
    sums, subset_weights = np.split(np.concatenate([terms @ batch.T.astype(float) for batch in batches], axis=1), 2)
    return np.sort(safe_divide(_round_ties(sums), subset_weights), axis=1)


@lru_cache(maxsize=1)
def _generate_swaps(tile_count: int) -> NDArray[np.uint8]:
    """Return 0/1 rows that select tiles: all subsets, or else the empty one followed by a seeded random sample."""
    if tile_count <= _MAX_EXACT_TILE_COUNT:
        return (np.arange(2**tile_count)[:, None] >> np.arange(tile_count) & 1).astype(np.uint8)
    swaps = np.random.default_rng(0).integers(0, 2, (_PERMUTATION_COUNT, tile_count), np.uint8)
    swaps[0] = 0
    return swaps
