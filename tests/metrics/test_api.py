import math

import pytest

from roadbench.errors import GraphError
from roadbench.metrics import apls, get_protocol, junction_f1, topo
from tests.graphs import CROSSROADS, generate_graph, make_graph, perturb_graph

TRUTH = generate_graph(1, size=400, nodes=80)
PROPOSAL = perturb_graph(TRUTH, 1)


def test_apls_rejects_graph_above_length_limit():
    with pytest.raises(GraphError, match="limit for scoring"):
        apls(TRUTH, make_graph([(-9e7, 0), (9e7, 0)]), "cityscale")


def test_apls_rejects_file_path():
    with pytest.raises(GraphError, match="read_graph"):
        apls("truth.json", PROPOSAL)


@pytest.mark.parametrize(("metric", "field"), [(apls, "score"), (topo, "f1"), (junction_f1, "f1")])
def test_metrics_accept_networkx_graphs(metric, field):
    expected = getattr(metric(TRUTH, PROPOSAL), field)
    assert getattr(metric(TRUTH.to_networkx(), PROPOSAL.to_networkx()), field) == expected


def test_samroad_protocol_scores_flipped_graphs_and_reports_upright_positions():
    flipped_pair = [graph.transformed((1, -1), (0, 400)) for graph in (TRUTH, PROPOSAL)]
    result = apls(TRUTH, PROPOSAL, "spacenet-samroad")
    assert result.score == apls(*flipped_pair, "spacenet").score != apls(TRUTH, PROPOSAL, "spacenet").score
    assert result.truth_to_proposal.control_points[:, 1].min() > 400 - 322


def test_rngdet_protocol_scores_only_central_crop():
    truth = make_graph([(0, 200), (100, 200), (200, 200), (400, 200)], [(200, 100), (200, 200)], [(5, 5), (390, 10)])
    proposal = make_graph([(10, 200), (25, 200), (200, 200), (375, 200)], [(200, 100), (200, 200)])
    assert topo(truth, proposal, "spacenet-rngdet").recall > 0.97 > topo(truth, proposal, "spacenet").recall


@pytest.mark.parametrize(("offset", "expected_total"), [(0, 1), (700, 0), (2000, 0)])
def test_window_excludes_junctions_outside_it_and_in_its_border(offset, expected_total):
    graph = CROSSROADS.transformed(offset=offset)
    assert junction_f1(graph, graph, "vecroad", window_px=(-1000, -1000, 1000, 1000)).total == expected_total


def test_results_report_error_positions():
    truth = make_graph([(0, 0), (90, 0), (180, 0)], [(90, 0), (90, 30)])
    proposal = make_graph([(0, 0), (60, 0)], [(70, 0), (150, 0), (180, 0)], [(150, 0), (150, -30)])
    direction = apls(truth, proposal).truth_to_proposal
    assert direction.unmatched.tolist() == [[90, 30]]
    assert direction.pairs == 6 * 5
    worst_path = direction.worst_paths[0]
    assert sorted([worst_path.start, worst_path.end]) == [(45, 0), (90, 0)]
    assert (worst_path.length_m, worst_path.other_length_m) == (45, math.inf)
    junctions = junction_f1(truth, proposal)
    assert (junctions.missed.tolist(), junctions.false.tolist()) == ([[90, 0]], [[150, 0]])
    assert apls(truth, truth).truth_to_proposal.worst_paths == []


def test_sampled_apls_is_deterministic_and_close_to_exact():
    truth = generate_graph(2, size=1500, nodes=1500)
    proposal = perturb_graph(truth, 2, noise=1, drop=0.02)
    protocol = get_protocol("standard", {"apls.max_sources": 200})
    exact, sampled = apls(truth, proposal), apls(truth, proposal, protocol)
    assert sampled.truth_to_proposal.sampled
    assert not exact.truth_to_proposal.sampled
    assert exact.score != sampled.score == apls(truth, proposal, protocol).score
    assert sampled.score == pytest.approx(exact.score, abs=0.005)
    assert apls(truth, truth, protocol).score == 1
