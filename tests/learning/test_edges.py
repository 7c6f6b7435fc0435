import numpy as np
import pytest
import torch

from roadbench import RoadGraph
from roadbench.graph.subdivision import subdivide_edges
from roadbench.learning.edges import (
    EdgeScorer,
    PairSampling,
    compute_edge_loss,
    find_neighbours,
    label_pairs,
    sample_pairs,
    suppress_points,
)
from tests.graphs import CROSSROADS, OVERPASS, make_graph


@pytest.mark.parametrize("protected_count", [0, 20])
def test_suppression_matches_the_quadratic_algorithm(protected_count):
    points = np.random.default_rng(0).integers(0, 60, (300, 2)).astype(float)
    expected = []
    for index, point in enumerate(points):
        if index < protected_count or all(np.hypot(*(point - points[other])) > 5 for other in expected):
            expected.append(index)
    assert np.flatnonzero(suppress_points(points, 5, protected_count)).tolist() == expected


def test_neighbours_are_sorted_limited_and_padded():
    points = np.array([(0.0, 0), (10, 0), (4, 0), (50, 0)])
    assert find_neighbours(points, 3, 20).tolist() == [[2, 1, -1], [2, 0, -1], [0, 1, -1], [-1, -1, -1]]
    assert find_neighbours(points[:0], 3, 20).shape == (0, 3)


def test_search_stops_at_other_targets_and_at_the_length_limit():
    graph = subdivide_edges(make_graph([(0, 0), (20, 0), (40, 0), (60, 0)], [(0, 8), (60, 8)]), 4)
    sources, targets = np.array([0, 0, 1]), np.array([[1, 2, 4], [2, -1, -1], [0, 2, 3]])
    assert label_pairs(graph, sources, targets, 50).astype(int).tolist() == [[1, 0, 0], [1, 0, 0], [1, 1, 0]]
    assert label_pairs(graph, sources, targets, 30)[1].tolist() == [False] * 3


@pytest.mark.parametrize(("graph", "has_junction"), [(CROSSROADS, True), (OVERPASS, False)])
def test_sampled_pairs_connect_at_a_junction_but_not_at_an_overpass(graph, has_junction):
    labels = sample_pairs(graph, (200, 200), PairSampling(source_count=200))
    offsets = labels["pair_points"] - (99, 101)
    is_central = np.linalg.norm(offsets[:, 0], axis=-1) < 3
    assert is_central.any() == has_junction
    assert (labels["pair_labels"][is_central].sum(axis=1) == 4).all()
    assert np.isin(labels["pair_labels"][~is_central].sum(axis=1), (1, 2)).all()
    lateral_offsets = np.abs(offsets[:, 1:] - offsets[:, :1]).min(axis=-1)
    assert lateral_offsets[labels["pair_labels"]].max() < 6  # Only the noise: no positive pair turns a corner.
    assert not (labels["pair_labels"] & ~labels["pair_mask"]).any()


def test_crop_without_roads_gives_zero_loss_and_finite_gradients():
    batch = {
        name: torch.tensor(array)[None] for name, array in sample_pairs(RoadGraph(), (64, 64), PairSampling()).items()
    }
    assert batch["pair_points"].shape == (1, 32, 9, 2)
    scorer = EdgeScorer(3, 8)
    loss = compute_edge_loss(scorer(torch.randn(1, 3, 8, 8), batch["pair_points"], batch["pair_mask"]), batch)
    loss.backward()
    assert loss == 0
    assert all(parameter.grad.isfinite().all() for parameter in scorer.parameters())


def test_banded_inference_matches_the_training_pass(monkeypatch):
    monkeypatch.setattr("roadbench.learning.edges.scorer._BAND_ROW_COUNT", 3)
    monkeypatch.setattr("roadbench.learning.edges.scorer._BATCH_SOURCE_COUNT", 7)
    rng = np.random.default_rng(0)
    features, points = rng.normal(size=(5, 12, 7)).astype(np.float16), rng.uniform(0, (56, 96), (40, 2))
    points[:2] = (0, 0), (56, 96)
    scorer, targets = EdgeScorer(5, 8, dropout=0.5), find_neighbours(points, 6, 18)
    scores = scorer.score_pairs(features, points, targets)
    pair_points = torch.tensor(points[np.column_stack((np.arange(40), targets))]).float()
    expected = scorer(torch.tensor(features)[None], pair_points[None], torch.tensor(targets >= 0)[None])[0].sigmoid()
    np.testing.assert_allclose(scores, expected.detach().numpy() * (targets >= 0), atol=1e-5)


def test_padding_does_not_change_the_scores():
    scorer, features = EdgeScorer(3, 8).eval(), np.random.default_rng(0).normal(size=(3, 4, 4))
    points = np.array([(5.0, 5), (20, 9), (9, 25)])
    padded = scorer.score_pairs(features, points, find_neighbours(points, 8, 64))
    np.testing.assert_allclose(
        padded[:, :2], scorer.score_pairs(features, points, find_neighbours(points, 2, 64)), 1e-5
    )
