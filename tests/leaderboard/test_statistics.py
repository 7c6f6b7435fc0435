from collections import defaultdict

import numpy as np
import pytest
from scipy import stats

from benchmarks import significance
from roadbench.leaderboard.samples import Sample
from roadbench.leaderboard.statistics import PairedTest, compute_score_intervals, find_ties_with_leader


def make_sample(numerators, denominators=1.0, seed_count=1, seed_sd=np.nan):
    numerators = np.atleast_2d(np.asarray(numerators, float))
    seeds = (np.full(len(numerators), value) for value in (seed_count, seed_sd**2 if seed_count > 1 else np.nan))
    return Sample(numerators, np.broadcast_to(denominators, numerators.shape).astype(float), *seeds)


@pytest.mark.parametrize("tile_count", [2, 5, 9, 14])
def test_p_value_equals_scipy_exact_test(tile_count):
    a, b = np.random.default_rng(tile_count).random((2, 6, tile_count)).round(1)  # Rounding creates ties.
    expected = stats.permutation_test((a - b,), np.mean, permutation_type="samples", n_resamples=np.inf, axis=1).pvalue
    assert PairedTest(make_sample(a), make_sample(b)).compute_p_values() == pytest.approx(expected)


def test_uncounted_tiles_are_not_evidence():
    is_counted = np.arange(12) < 3
    test = PairedTest(make_sample(0.9 * is_counted, is_counted), make_sample(0.5 * is_counted, is_counted))
    assert test.compute_p_values().tolist() == [2 / 2**3]


@pytest.mark.parametrize(("tile_count", "run_count"), [(1, 2), (6, 2), (10, 4), (40, 3), (40, 30)])
@pytest.mark.parametrize("seed_count", [1, 3])
def test_interval_excludes_zero_exactly_if_p_is_significant(tile_count, run_count, seed_count):
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 20, (2, 100, tile_count))
    rates = rng.uniform(0.3, 0.7, sizes.shape) + np.linspace(-0.3, 0.3, 100)[:, None] * [[[1]], [[0]]]
    a, b = (make_sample(rate * size, size, seed_count, 0.01) for rate, size in zip(rates, sizes, strict=True))
    test = PairedTest(a, b, run_count)
    low, high = test.compute_intervals()
    is_significant = test.compute_p_values() * test.pair_count <= 0.05
    assert ((low > 0) | (high < 0)).tolist() == is_significant.tolist() == test.is_significant.tolist()
    assert ((low <= test.differences) & (test.differences <= high)).all()
    assert (is_significant.any(), is_significant.all()) == (tile_count > 1, False)


def test_tail_bound_is_conservative_and_resolves_a_large_family():
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.2, 0.8, (40, 200))
    a, b = make_sample(scores + rng.normal(0.01, 0.1, scores.shape)), make_sample(scores)
    assert (PairedTest(a, b, 1000).compute_p_values() >= PairedTest(a, b).compute_p_values()).all()
    rows = rng.uniform(0.2, 0.6, (1000, 200)) + 0.3 * (np.arange(1000) < 2)[:, None]
    leader, tied_indices = find_ties_with_leader(make_sample(rows))
    assert {leader, *tied_indices} == {0, 1}


def test_score_interval_of_binary_scores_is_clopper_pearson():
    low, high = compute_score_intervals(make_sample(np.tri(13, 12, -1)))
    expected = [stats.binomtest(count, 12).proportion_ci() for count in range(13)]
    assert np.column_stack((low, high)) == pytest.approx(np.array(expected))


@pytest.mark.parametrize(("tile_count", "trial_count"), [(5, 100), (12, 50), (37, 10)])
def test_error_rates_on_real_tile_scores(tile_count, trial_count):
    rng, rates = np.random.default_rng(0), defaultdict(list)
    for name, population in significance.load_populations(significance.RECORD_DIRECTORY / "massachusetts"):
        if name in ("apls", "junction_f1"):
            for rate, value in significance.simulate_rates(population, tile_count, trial_count, rng):
                rates[rate].append(value)
    assert np.mean(rates["null rejected"]) <= 0.06
    assert min(np.mean(rates["row coverage"]), np.mean(rates["paired coverage"])) >= 0.93


@pytest.mark.parametrize("sd_ratio", [2, 30])
def test_seed_variance_does_not_cause_false_rejections(sd_ratio):
    assert significance.simulate_seed_null((3, 3), sd_ratio, 1000, np.random.default_rng(0)) <= 0.06
