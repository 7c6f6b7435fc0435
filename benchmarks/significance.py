"""Measure the error rates of the leaderboard's test and intervals, on tiles resampled from stored runs.

The runs' test tiles are the population, so the true scores are known. Tiles are drawn from it with replacement.
"""

import argparse
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from roadbench._utils.typing import Floats, Ints
from roadbench.leaderboard import standings
from roadbench.leaderboard.samples import Sample, build_samples
from roadbench.leaderboard.statistics import Interval, PairedTest, compute_score_intervals

RECORD_DIRECTORY = Path(__file__).parents[1] / "leaderboards/records"
TILE_COUNTS = (5, 12, 37, 382)
_MIN_POPULATION_TILE_COUNT = 30
_SEED_COUNTS = ((2, 1), (3, 1), (2, 2), (3, 3), (5, 2), (5, 5))
_SEED_SD_RATIOS = (0.5, 1, 2, 4, 8, 30)  # The seeds' standard deviation over the standard error from tiles.
_SEED_TILE_COUNT = 12


def load_populations(directory: Path) -> Iterator[tuple[str, Sample]]:
    """Yield each score of each ``standard`` ranking with enough tiles, with every run as its own group."""
    for board in standings(directory).boards:
        runs = [run for row in board.rows for run in row["runs"]]
        if board.metadata.tiles >= _MIN_POPULATION_TILE_COUNT:
            yield from build_samples(runs[0].tile_ids, [[run.tile_scores] for run in runs], runs[0].protocol).items()


def draw_tiles(population: Sample, run_indices: Ints, tile_indices: Ints) -> Sample:
    """Return one group per row of `tile_indices`, with those tiles of the run in the same row of `run_indices`."""
    index, group_count = (run_indices, tile_indices), len(tile_indices)
    seed_counts, seed_variances = np.ones(group_count, int), np.full(group_count, np.nan)
    return Sample(population.numerators[index], population.denominators[index], seed_counts, seed_variances)


def compute_coverage(interval: Interval, true_value: float) -> float:
    """Return the fraction of the defined intervals that contain `true_value`."""
    return float(((interval.low <= true_value) & (true_value <= interval.high))[~np.isnan(interval.low)].mean())


def simulate_rates(
    population: Sample, tile_count: int, trial_count: int, rng: np.random.Generator
) -> Iterator[tuple[str, float]]:
    """Yield each run's coverage, and each pair's coverage and rejection rate with the runs swapped on random tiles."""
    scores, shape = population.scores, (trial_count, tile_count)
    for index, score in enumerate(scores):
        sample = draw_tiles(population, np.array(index), rng.integers(population.numerators.shape[1], size=shape))
        yield "row coverage", compute_coverage(compute_score_intervals(sample), score)
    for a, b in combinations(range(len(scores)), 2):
        tile_indices, is_swapped = rng.integers(population.numerators.shape[1], size=shape), rng.random(shape) < 0.5
        sample_a, sample_b = (draw_tiles(population, np.array(index), tile_indices) for index in (a, b))
        interval = PairedTest(sample_a, sample_b).compute_intervals()
        yield "paired coverage", compute_coverage(interval, scores[a] - scores[b])
        null_a, null_b = (draw_tiles(population, np.where(is_swapped, i, j), tile_indices) for i, j in ((a, b), (b, a)))
        yield "null rejected", float(PairedTest(null_a, null_b).is_significant.mean())


def simulate_seed_null(
    seed_counts: Sequence[int], sd_ratio: float, trial_count: int, rng: np.random.Generator
) -> float:
    """Return the rejection rate for two equal synthetic methods whose seeds shift every tile by a normal offset."""

    def draw_group(seed_count: int) -> Sample:
        offsets: Floats = rng.normal(0, sd_ratio * (2 / _SEED_TILE_COUNT) ** 0.5, (trial_count, seed_count))
        values = rng.normal(size=(trial_count, _SEED_TILE_COUNT)) + offsets.mean(axis=1, keepdims=True)
        variances = offsets.var(axis=1, ddof=1) if seed_count > 1 else np.full(trial_count, np.nan)
        return Sample(values, np.ones_like(values), np.full(trial_count, seed_count), variances)

    return float(PairedTest(draw_group(seed_counts[0]), draw_group(seed_counts[1])).is_significant.mean())


def main() -> None:
    """Print each rate in percent: its mean over runs or pairs for each score, and its extremes over single ones."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, nargs="?", default=RECORD_DIRECTORY)
    parser.add_argument("--trials", type=int, default=200, help="per run or pair, score and tile count")
    parser.add_argument("--tiles", type=int, nargs="+", default=TILE_COUNTS)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    table = pd.DataFrame(
        {"rate": rate, "tiles": tile_count, "score": score_name, "percent": 100 * value}
        for score_name, population in load_populations(arguments.records)
        for tile_count in arguments.tiles
        for rate, value in simulate_rates(population, tile_count, arguments.trials, rng)
    )
    by_score = table.pivot_table("percent", ["rate", "tiles"], "score")
    print(by_score.join(table.groupby(["rate", "tiles"])["percent"].agg(["mean", "min", "max"])).round(1).to_string())
    print("\nNull rejected with synthetic seeds, at the worst ratio of seed variance to tile variance:")
    for seed_counts in _SEED_COUNTS:
        rate = max(simulate_seed_null(seed_counts, ratio, 10 * arguments.trials, rng) for ratio in _SEED_SD_RATIOS)
        print(f"{seed_counts[0]} against {seed_counts[1]} seeds: {100 * rate:.1f}")


if __name__ == "__main__":
    main()
