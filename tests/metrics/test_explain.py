"""Attribution of lost APLS to kinds of error."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings

from roadbench import RoadGraph, read_graph
from roadbench.errors import DatasetError, GraphError, ProtocolError
from roadbench.metrics import apls, evaluate_protocols, get_protocol
from roadbench.metrics.explain import ERROR_KINDS, explain_apls, explain_tiles, locate_errors, repair_proposal
from tests import planted_errors
from tests.graphs import (
    CROSSROADS,
    OVERPASS,
    any_pairs,
    generate_graph,
    make_graph,
    perturb_graph,
    shuffle_and_subdivide,
)
from tests.shared import PARITY_DIRECTORY, needs_shared

BLOCK_COORDINATES_M = np.arange(5) * 90.0
GRID = make_graph(
    *([(x, y) for x in BLOCK_COORDINATES_M] for y in BLOCK_COORDINATES_M),
    *([(x, y) for y in BLOCK_COORDINATES_M] for x in BLOCK_COORDINATES_M),
)
RANDOM_GRAPHS = {str(seed): generate_graph(seed, size=600.0) for seed in range(4)}
ROAD = [(0, 0), (100, 0), (300, 0)]
DUAL_CARRIAGEWAY = [ROAD, [(0, 10), (100, 10), (300, 10)]]
PLANTED_ERRORS = [
    ("missing_roads", planted_errors.remove_roads, (2, 10)),
    ("gaps", planted_errors.cut_gaps, (2, 10)),
    ("false_roads", planted_errors.add_false_roads, (2, 10)),
    ("false_connections", planted_errors.add_false_connections, (2, 10)),
    ("offsets", planted_errors.shift_roads, (6, 10)),
    ("offsets", planted_errors.warp_roads, (4, 5)),
]


def assert_kind_dominates(explanation, kind, min_share=0.8):
    loss = 1 - explanation.apls
    assert loss > 0.001
    assert explanation.losses[kind] >= min_share * loss
    assert explanation.gains[kind] >= min_share * loss


@pytest.mark.parametrize(("kind", "plant_errors", "severities"), PLANTED_ERRORS)
def test_planted_kind_gets_the_loss_on_synthetic_graphs(kind, plant_errors, severities):
    rng = np.random.default_rng(0)
    for severity in severities:
        assert_kind_dominates(explain_apls(GRID, plant_errors(GRID, severity, rng)), kind)
        # Random graphs have roads that nearly overlap, which an edit can make redundant, so they count as a set.
        graphs = {tile: (truth, plant_errors(truth, severity, rng)) for tile, truth in RANDOM_GRAPHS.items()}
        assert_kind_dominates(explain_tiles(graphs, jobs=1).summary, kind)


@needs_shared
@pytest.mark.parametrize(("kind", "plant_errors", "severities"), PLANTED_ERRORS)
def test_planted_kind_gets_the_loss_on_real_graphs(kind, plant_errors, severities):
    rng = np.random.default_rng(0)
    truths = {
        path.stem: read_graph(path) for path in sorted((PARITY_DIRECTORY / "spacenet-test/truth").iterdir())[::96]
    }
    for severity in severities:
        graphs = {tile: (truth, plant_errors(truth, severity, rng)) for tile, truth in truths.items()}
        assert_kind_dominates(explain_tiles(graphs, jobs=1).summary, kind)


@pytest.mark.parametrize(
    ("kind", "truth", "proposal"),
    [
        pytest.param("missing_roads", GRID, RoadGraph(), id="empty proposal"),
        pytest.param("missing_roads", make_graph(*DUAL_CARRIAGEWAY), make_graph(ROAD), id="one carriageway"),
        pytest.param(
            "missing_roads", make_graph(ROAD), make_graph([(0, 0), (100, 0)], [(160, 0), (300, 0)]), id="60 m"
        ),
        pytest.param(
            "missing_roads",
            make_graph(*DUAL_CARRIAGEWAY, [(100, 0), (100, 10)]),
            make_graph(*DUAL_CARRIAGEWAY),
            id="short crossover",
        ),
        pytest.param("gaps", make_graph(ROAD), make_graph([(0, 0), (100, 0)], [(100.2, 0), (300, 0)]), id="20 cm"),
        pytest.param("gaps", make_graph(ROAD), make_graph([(0, 0), (100, 0)], [(135, 0), (300, 0)]), id="35 m"),
        pytest.param("gaps", CROSSROADS, OVERPASS, id="junction drawn as overpass"),
        pytest.param("false_roads", RoadGraph(), GRID, id="empty truth"),
        pytest.param("false_roads", make_graph(ROAD), make_graph(*DUAL_CARRIAGEWAY), id="doubled road"),
        pytest.param("false_roads", make_graph(ROAD), make_graph([*ROAD, (360, 0)]), id="extended dead end"),
        pytest.param("false_connections", OVERPASS, CROSSROADS, id="overpass drawn as junction"),
        pytest.param(
            "false_connections",
            make_graph(*DUAL_CARRIAGEWAY),
            make_graph(*DUAL_CARRIAGEWAY, [(100, 0), (100, 10)]),
            id="false crossover",
        ),
        pytest.param("offsets", make_graph(ROAD), make_graph([(8, 0), (308, 0)]), id="shift along the road"),
        pytest.param(
            "offsets",
            make_graph(*DUAL_CARRIAGEWAY),
            make_graph(*DUAL_CARRIAGEWAY).transformed(offset=(0, 7)),
            id="shift towards the other carriageway",
        ),
        pytest.param(
            "offsets",
            CROSSROADS,
            make_graph([(0, 101), (93, 101), (105, 101), (200, 101)], [(93, 0), (93, 101)], [(105, 101), (105, 200)]),
            id="staggered junction",
        ),
    ],
)
def test_classification_follows_definitions(kind, truth, proposal):
    assert_kind_dominates(explain_apls(truth, proposal), kind, min_share=0.99)


def test_offsets_repair_leaves_other_errors():
    truth = make_graph(ROAD, [(100, 0), (100, 200)])
    proposal = make_graph(ROAD, [(100, 0.5), (100, 200)]).transformed(offset=(2, 0))
    explanation = explain_apls(truth, proposal)
    assert_kind_dominates(explanation, "gaps", min_share=0.9)
    assert explanation.gains["offsets"] < 0.05


@pytest.mark.parametrize("truth", [GRID, OVERPASS, RoadGraph(), generate_graph(1)])
def test_perfect_proposal_loses_nothing(truth):
    proposal = shuffle_and_subdivide(truth)
    explanation = explain_apls(truth, proposal)
    assert explanation.apls == 1
    assert {*explanation.losses.values(), *explanation.gains.values(), explanation.remainder} == {0}
    assert not any(map(len, locate_errors(truth, proposal).values()))


@settings(max_examples=25, deadline=None)
@given(any_pairs)
def test_no_repair_gives_proposal_and_all_repairs_give_truth(pair):
    truth, proposal = pair
    assert apls(proposal, repair_proposal(truth, proposal, [])).score == pytest.approx(1)
    assert apls(truth, repair_proposal(truth, proposal, ERROR_KINDS)).score == pytest.approx(1)


def test_losses_are_mean_gains_over_all_orders():
    rng = np.random.default_rng(0)
    proposal = GRID
    for _, plant_errors, (severity, _) in PLANTED_ERRORS[:5]:
        proposal = plant_errors(proposal, severity, rng)
    orders = list(permutations(ERROR_KINDS))
    subsets = {frozenset(order[:count]) for order in orders for count in range(6)}
    scores = {subset: apls(GRID, repair_proposal(GRID, proposal, subset)).score for subset in subsets}
    expected = dict.fromkeys(ERROR_KINDS, 0.0)
    for order in orders:
        for index, kind in enumerate(order):
            expected[kind] += (scores[frozenset(order[: index + 1])] - scores[frozenset(order[:index])]) / len(orders)

    explanation = explain_apls(GRID, proposal)
    assert min(expected.values()) > 0
    assert explanation.losses == pytest.approx(expected)
    assert explanation.gains == pytest.approx({kind: scores[frozenset([kind])] - explanation.apls for kind in expected})
    assert sum(explanation.gains.values()) + explanation.interaction == pytest.approx(1 - explanation.apls)


def test_explanation_ignores_node_order_and_subdivision():
    truth = generate_graph(2)
    proposal = perturb_graph(truth, 2, noise=3.0)
    explanation = explain_apls(shuffle_and_subdivide(truth), shuffle_and_subdivide(proposal, seed=1))
    assert explanation.losses == pytest.approx(explain_apls(truth, proposal).losses)


def test_locate_errors_returns_segments():
    truth = make_graph(ROAD, [(100, 0), (100, 80)])
    proposal = make_graph([(0, 0), (200, 0)], [(210, 0), (300, 0)], [(0, 50), (30, 50)])
    lengths_m = {
        kind: np.linalg.norm(np.diff(segments, axis=1), axis=2).sum()
        for kind, segments in locate_errors(truth, proposal).items()
    }
    assert lengths_m == pytest.approx(dict(zip(ERROR_KINDS, (80, 10, 30, 0, 0), strict=True)))


@pytest.mark.parametrize("protocol", ["standard", get_protocol("standard", {"apls.snap_radius": 6})])
def test_tile_summary_explains_evaluation(protocol):
    truths = dict.fromkeys("abc", CROSSROADS)
    proposals = {"a": CROSSROADS.transformed(offset=5), "b": OVERPASS, "c": RoadGraph()}
    (evaluation,) = evaluate_protocols(truths, proposals, [protocol], keep_graphs=True)
    explanations = explain_tiles(evaluation.graphs, protocol)
    assert explanations.signature == evaluation.summary.signature
    assert explanations.summary.apls == pytest.approx(evaluation.summary.scores["apls"])
    assert explanations.summary.losses["missing_roads"] == pytest.approx(1 / 3)
    total_losses = explanations.table.filter(like="loss_").sum(axis=1)
    assert total_losses.to_dict() == pytest.approx((1 - evaluation.table["apls"]).to_dict())


def test_invalid_arguments_are_rejected():
    with pytest.raises(ProtocolError, match="only under protocol 'standard'; got 'spacenet'"):
        explain_apls(GRID, GRID, "spacenet")
    with pytest.raises(ProtocolError, match="has no apls"):
        explain_apls(GRID, GRID, get_protocol().select_metrics("topo"))
    with pytest.raises(DatasetError, match="keep_graphs=True"):
        explain_tiles({})
    with pytest.raises(ValueError, match="'gap'"):
        repair_proposal(GRID, GRID, "gap")
    with pytest.raises(GraphError, match="Tile a: The proposal has 5,000 km"):
        explain_tiles({"a": (GRID, make_graph([(0, 0), (5e6, 0)]))})
