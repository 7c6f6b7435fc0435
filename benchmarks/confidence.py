"""Measure whether the more confident half of a run's predicted roads is more often right than the other half.

A road from junction to junction is right if at least 80% of its length lies within 5 m of a true road.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from scipy.stats import mannwhitneyu

from roadbench import runs
from roadbench._utils.typing import Floats
from roadbench.datasets import load_dataset
from roadbench.graph.conversion import list_polylines
from roadbench.plugin import Method, Tile
from roadbench.runs.confidence import compute_confidences, sample_probabilities
from roadbench.runs.trained_method import predict_graphs

MATCH_RADIUS_M = 5.0
MIN_MATCHED_FRACTION = 0.8
ALTERNATIVE_STATISTICS: dict[str, Callable[[Floats], float]] = {
    "median": np.median,
    "lower quartile": lambda values: np.quantile(values, 0.25),
    "minimum": np.min,
    "maximum": np.max,
}


def measure_roads(method: Method, tiles: Sequence[Tile]) -> Iterator[dict[str, float]]:
    """Yield each predicted road's length, matched fraction, confidence and alternative statistics."""
    predictions = predict_graphs(method, ((tile.id, tile.image, tile.pixel_size_m) for tile in tiles))
    for tile, prediction in zip(tiles, predictions, strict=True):
        if (probabilities := prediction.probabilities) is None:
            raise SystemExit("The method gives no road probabilities.")
        true_area = shapely.MultiLineString(tile.graph.to_linestrings()).buffer(MATCH_RADIUS_M)
        polylines = list_polylines(prediction.graph)
        confidences = compute_confidences(polylines, probabilities, prediction.cell_size_m)
        for polyline, confidence in zip(polylines, confidences, strict=True):
            line = shapely.LineString(polyline)
            values = sample_probabilities(polyline, probabilities, prediction.cell_size_m)
            yield {
                "length_m": line.length,
                "matched_m": line.intersection(true_area).length,
                "confidence": confidence,
                **{name: compute(values) for name, compute in ALTERNATIVE_STATISTICS.items()},
            }


def compare_halves(roads: pd.DataFrame, statistic: str) -> dict[str, float]:
    """Split `roads` at the median of the column `statistic`, and return each half's percentages."""
    roads = roads.sort_values(statistic, kind="stable")
    is_right = roads["matched_m"] >= MIN_MATCHED_FRACTION * roads["length_m"]
    halves = {"upper": slice(len(roads) // 2, None), "lower": slice(len(roads) // 2)}
    right_values, wrong_values = roads[statistic][is_right], roads[statistic][~is_right]
    return {
        **{f"{name} half right": 100 * is_right.iloc[rows].mean() for name, rows in halves.items()},
        **{
            f"{name} half's length matched": 100
            * roads["matched_m"].iloc[rows].sum()
            / roads["length_m"].iloc[rows].sum()
            for name, rows in halves.items()
        },
        "ROC AUC": 100 * mannwhitneyu(right_values, wrong_values).statistic / (len(right_values) * len(wrong_values)),
    }


def main() -> None:
    """Print the measurements."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the run directory of a method with road probabilities")
    parser.add_argument("data_dir", type=Path, help="the directory of a `folder` dataset")
    parser.add_argument("--validation", action="store_true", help="compare statistics on the validation tiles")
    options = parser.parse_args()
    splits = load_dataset("folder", options.data_dir, test_only=not options.validation)
    tiles = splits.validation if options.validation else splits.test
    roads = pd.DataFrame(measure_roads(runs.load_method(options.run), tiles))
    statistics = ["confidence", "length_m", *(ALTERNATIVE_STATISTICS if options.validation else ())]
    print(f"{len(roads)} roads in {len(tiles)} tiles; median confidence {roads['confidence'].median():.3f}")
    print(pd.DataFrame({name: compare_halves(roads, name) for name in statistics}).T.round(1).to_string())


if __name__ == "__main__":
    main()
