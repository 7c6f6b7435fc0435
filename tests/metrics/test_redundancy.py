"""The canonical form of `standard`: redundant road is removed, and real road is not."""

import numpy as np
import pytest
from hypothesis import given

from roadbench import read_graph
from roadbench.graph.geometry import canonicalize_graph
from roadbench.metrics import apls, evaluate
from roadbench.metrics.coordinates import reduce_graph
from roadbench.metrics.protocols import STANDARD_V1
from tests.graphs import any_pairs, generate_graph, make_graph, seeds
from tests.redundant_edits import EDITS
from tests.shared import PARITY_DIRECTORY, needs_shared

NETWORK = [[(0, 0), (40, 0), (60, 0), (100, 0), (200, 0)], [(100, 0), (100, 90)]]
REDUNDANT_ROADS = {
    "loose centimetre": [[(30, 0), (30.01, 0)]],
    "loose at the radius": [[(10, 4), (40, 4)]],
    "loose across the junction": [[(90, 2), (102, 2), (102, 20)]],
    "loose past the end": [[(180, 1), (210, 1)]],
    "loose swarm": [[(x, 2), (x + 0.01, 2)] for x in np.linspace(0, 200, 5000)],
    "loose zigzag": [[(x, 3 if x % 4 else -3) for x in range(2, 200, 2)] + [(x, 3.5) for x in (199, 1)]],
    "stub": [[(40, 0), (40, 3)]],
    "parallel spur": [[(40, 0), (42, 3), (70, 3)]],
    "branched spur": [[(40, 0), (42, 3), (50, 3), (70, 3)], [(50, 3), (55, 1)]],
    "loop on one node": [[(40, 0), (50, 3), (30, 3), (40, 0)]],
    "bypass": [[(40, 0), (40, 3), (60, 3), (60, 0)]],
    "bypass on both sides": [[(40, 0), (40, y), (60, y), (60, 0)] for y in (-3.9, 3.9)],
}
REAL_ROADS = {
    "dual carriageway with crossovers": [[(0, 0), (10, 6), (40, 6), (60, 6), (200, 6)]]
    + [[(x, 0), (x, 6)] for x in (40, 60)],
    "service road": [[(40, 0), (42, -4.5), (58, -4.5), (60, 0)]],
    "narrow service road with an exit": [[(40, 0), (42, -3), (150, -3), (150, -40)]],
    "short dead end": [[(40, 0), (40, 5)]],
    "loose parallel road": [[(0, -4.5), (200, -4.5)]],
    "loose road that diverges": [[(0, -2), (150, -2), (150, -40)]],
    "crossing of dual carriageways": [
        [(0, -7), (100, -7), (107, -7), (300, -7)],
        [(100, 0), (100, -7), (100, -90)],
        [(107, 90), (107, -7), (107, -90)],
    ],
}


@pytest.mark.parametrize("polylines", REDUNDANT_ROADS.values(), ids=REDUNDANT_ROADS)
def test_redundant_road_is_removed(polylines):
    assert reduce_graph(make_graph(*NETWORK, *polylines)) == canonicalize_graph(make_graph(*NETWORK))


@pytest.mark.parametrize("polylines", REAL_ROADS.values(), ids=REAL_ROADS)
def test_real_road_is_kept(polylines):
    graph = make_graph(*NETWORK, *polylines)
    assert reduce_graph(graph) == canonicalize_graph(graph)


@pytest.mark.parametrize("return_path", [[(200, 3), (120, 3)], [(200, 3), (103, 3), (100, 0)]], ids=["open", "closed"])
def test_road_that_turns_back_along_itself_counts_once(return_path):
    graph = reduce_graph(make_graph(*NETWORK, [(200, 0), *return_path]))
    assert graph.length_m == pytest.approx(290, abs=5)


def test_loose_piece_does_not_close_gap():
    roads = [[(0, 0), (100, 0)], [(106, 0), (200, 0)]]
    assert reduce_graph(make_graph(*roads, [(100.01, 0), (105.99, 0)])) == canonicalize_graph(make_graph(*roads))


def test_short_unnoded_side_road_is_joined():
    unnoded, noded = (make_graph(*NETWORK, [(40, y), (40, 6)]) for y in (0.01, 0))
    assert reduce_graph(unnoded) == reduce_graph(noded)


def test_version_1_keeps_its_signature_and_redundant_road():
    truth, proposal = make_graph(*NETWORK), make_graph(*NETWORK, *REDUNDANT_ROADS["parallel spur"])
    result = apls(truth, proposal, STANDARD_V1)
    assert result.signature == "standard|v1|apls.max_sources=4096|apls.seed=0"
    assert result.score < apls(truth, proposal).score == 1


@given(any_pairs)
def test_canonical_form_is_idempotent(pair):
    for graph in map(reduce_graph, pair):
        assert reduce_graph(graph) == graph


@given(seeds)
def test_loose_pieces_do_not_change_canonical_form(seed):
    graph = reduce_graph(generate_graph(seed))
    assert reduce_graph(EDITS["loose 1 cm"](graph, np.random.default_rng(seed))) == reduce_graph(graph)


@needs_shared
def test_redundant_edits_do_not_raise_scores_of_real_predictions():
    directory = PARITY_DIRECTORY / "spacenet-test"
    names = sorted(path.name for path in (directory / "truth").iterdir())[::8]
    truths, proposals = (
        {name: read_graph(directory / role / name) for name in names} for role in ("truth", "proposal")
    )
    baseline = evaluate(truths, proposals, jobs=1).summary.scores
    for edit_name, add_road in EDITS.items():
        rng = np.random.default_rng(0)
        scores = evaluate(truths, {name: add_road(proposals[name], rng) for name in names}, jobs=1).summary.scores
        for score_name in ("apls", "topo_f1", "junction_f1", "geo_f1"):
            assert scores[score_name] <= baseline[score_name] + 0.003, (edit_name, score_name)
