"""Invariants of the metrics, on generated and degenerate graphs."""

import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from roadbench import RoadGraph, read_graph
from roadbench.metrics import PROTOCOLS, SCORES, apls, get_protocol, junction_f1, topo
from roadbench.metrics.evaluation import score_tile
from tests.graphs import (
    CROSSROADS,
    OVERPASS,
    any_pairs,
    generate_graph,
    generated_pairs,
    lattice_graphs,
    make_graph,
    perturb_graph,
    seeds,
    shuffle_and_subdivide,
)
from tests.shared import PARITY_DIRECTORY, needs_shared

EMPTY = RoadGraph()


def compute_scores(truth, proposal, protocol="standard"):
    row = score_tile(truth, proposal, get_protocol(protocol))
    return [row[name] for name in SCORES]


def make_rotation_matrix(angle):
    return np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])


@given(any_pairs)
def test_standard_scores_are_between_0_and_1(pair):
    assert all(0 <= score <= 1 for score in compute_scores(*pair))


@given(any_pairs, st.sampled_from(sorted(PROTOCOLS)))
def test_legacy_scores_are_between_0_and_1_or_undefined(pair, protocol):
    assert all(math.isnan(score) or 0 <= score <= 1 for score in compute_scores(*pair, protocol))


@given(st.one_of(lattice_graphs(), seeds.map(generate_graph)), seeds)
def test_identical_graphs_score_1_regardless_of_representation(graph, seed):
    assert compute_scores(graph, graph) == [1.0] * len(SCORES)
    assert compute_scores(graph, shuffle_and_subdivide(graph, seed)) == [1.0] * len(SCORES)


@given(any_pairs, seeds)
def test_scores_are_invariant_to_node_order_and_subdivision(pair, seed):
    shuffled_pair = [shuffle_and_subdivide(graph, seed) for graph in pair]
    assert compute_scores(*shuffled_pair) == pytest.approx(compute_scores(*pair), abs=1e-9)


@needs_shared
def test_real_graph_scores_are_invariant_to_node_order_and_subdivision():
    pairs = [(case / "truth.json", case / "proposal.json") for case in (PARITY_DIRECTORY / "pairs").iterdir()]
    pairs += [
        (path, path.parents[1] / "proposal" / path.name)
        for path in (PARITY_DIRECTORY / "spacenet-test/truth").iterdir()
    ]
    for paths in pairs:
        pair = [read_graph(path) for path in paths]
        expected = compute_scores(*pair)
        assert compute_scores(*map(shuffle_and_subdivide, pair)) == pytest.approx(expected, abs=1e-9), paths
        assert compute_scores(pair[0], pair[0]) == compute_scores(pair[1], pair[1]) == [1.0] * len(SCORES), paths


@given(any_pairs)
def test_apls_is_symmetric(pair):
    assert apls(*pair).score == apls(*pair[::-1]).score


@example((generate_graph(59), perturb_graph(generate_graph(59), 59)), 2.0, 0.0, False)  # It has a thin ring.
@given(generated_pairs, st.floats(0, 2 * math.pi), st.floats(-1e5, 1e5), st.booleans())
def test_apls_is_invariant_to_rigid_motion(pair, angle, shift, mirror):
    matrix = make_rotation_matrix(angle) * (1, -1 if mirror else 1)
    transformed_pair = [RoadGraph(graph.nodes @ matrix + shift, graph.edges) for graph in pair]
    assert apls(*transformed_pair).score == pytest.approx(apls(*pair).score, abs=1e-8)


@given(st.floats(0, 2 * math.pi))
def test_apls_is_rotation_invariant_when_lengths_equal_thresholds(angle):
    pair = make_graph([(0, 0), (100, 0), (100, 50)], [(100, 0), (137.5, 0)]), make_graph([(0, 4), (96, 4), (96, 54)])
    rotated_pair = [RoadGraph(graph.nodes @ make_rotation_matrix(angle), graph.edges) for graph in pair]
    assert apls(*rotated_pair).score == pytest.approx(apls(*pair).score, abs=1e-8)


@given(st.integers(20, 180), st.integers(20, 180))
def test_metrics_distinguish_overpass_from_junction(x, y):
    junction, overpass = (
        make_graph([(0, y), (x, y), (200, y)], [(x, 0), (x, y), (x, 200)]),
        make_graph([(0, y), (200, y)], [(x, 0), (x, 200)]),
    )
    assert apls(junction, overpass).score < 0.8
    assert topo(junction, overpass).recall < 0.9
    assert topo(overpass, junction).precision < 0.9
    assert junction_f1(junction, overpass).f1 == junction_f1(overpass, junction).f1 == 0


@given(any_pairs, st.sampled_from(["vecroad", "roadtracer"]))
def test_pixel_protocols_are_invariant_to_pixel_size(pair, name):
    scaled_scores = compute_scores(*(graph.transformed(0.6) for graph in pair), get_protocol(name, pixel_size_m=0.6))
    assert scaled_scores == pytest.approx(compute_scores(*pair, name), abs=1e-9, nan_ok=True)


RING = make_graph([(50 * math.cos(k * math.pi / 8), 40 * math.sin(k * math.pi / 8)) for k in [*range(16), 0]])
DEGENERATE_GRAPHS = {
    "ring": RING,
    "tiny ring": RING.transformed(0.05),
    "one short road": make_graph([(0, 0), (3, 1)]),
    "no junction": make_graph([(0, 0), (300, 10)]),
    "tiny star": CROSSROADS.transformed(0.05),
    "overpass": OVERPASS,
}


@pytest.mark.parametrize("graph", DEGENERATE_GRAPHS.values(), ids=DEGENERATE_GRAPHS)
def test_degenerate_graphs_score_1_only_when_matched(graph):
    assert compute_scores(graph, graph) == [1.0] * len(SCORES)
    assert compute_scores(graph, EMPTY) == compute_scores(EMPTY, graph) == [0.0] * len(SCORES)
    assert compute_scores(graph, graph.transformed(offset=1000))[:4] == [0.0] * 4


def test_two_empty_graphs_score_1():
    assert (
        compute_scores(EMPTY, EMPTY)
        == compute_scores(EMPTY, RoadGraph([(1, 2), (1, 2)], [(0, 1), (1, 1)]))
        == [1.0] * len(SCORES)
    )
