import numpy as np
import pytest

from roadbench.leaderboard.samples import build_samples, compute_weighted_scores
from roadbench.metrics import PROTOCOLS, evaluate
from roadbench.metrics.evaluation import TILE_COLUMNS, summarize_scores
from tests.graphs import generate_graph, make_graph, perturb_graph

pytestmark = pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)


def score_tiles(protocol, seed):
    truths = {f"AOI_{i % 2}_City_{i}": generate_graph(i, 350) for i in range(5)}
    proposals = {tile_id: perturb_graph(graph, seed) for tile_id, graph in truths.items()}
    return evaluate(truths, proposals | {f"AOI_{seed}_City_{seed}": make_graph()}, protocol, jobs=1).rows


def get_columns(rows):
    return {name: np.array([row[name] for row in rows.values()]) for name in TILE_COLUMNS}


def get_defined_scores(rows, protocol):
    return {name: score for name, score in summarize_scores(rows, protocol).scores.items() if score is not None}


def test_weighted_scores_equal_scores_of_repeated_tiles(protocol):
    rows, counts = score_tiles(protocol, 0), [2, 0, 1, 3, 0]
    repeated = {f"{tile_id}_{i}": rows[tile_id] for tile_id, n in zip(rows, counts, strict=True) for i in range(n)}
    scores = compute_weighted_scores(list(rows), [get_columns(rows)], protocol, np.array([counts], float))
    actual = {name: score.item() for name, score in scores.items() if not np.isnan(score)}
    assert actual == pytest.approx(get_defined_scores(repeated, protocol))


def test_sample_has_mean_and_variance_of_seeds_scores(protocol):
    seed_rows = [score_tiles(protocol, seed) for seed in (0, 1)]
    first, second = map(get_columns, seed_rows)
    samples = build_samples(list(seed_rows[0]), [[first], [first, second]], protocol)
    expected_first, expected_second = (get_defined_scores(rows, protocol) for rows in seed_rows)
    for name, score in expected_first.items():
        scores = [score, expected_second[name]]
        assert samples[name].scores == pytest.approx([score, np.mean(scores)])
        assert samples[name].seed_variances == pytest.approx([np.nan, np.var(scores, ddof=1)], nan_ok=True)
