from functools import partial

import numpy as np
import pytest

from roadbench import RoadGraph
from roadbench._utils.parallel import parallel_map
from roadbench.errors import DatasetError, GraphError, ProtocolError
from roadbench.graph import Georeference
from roadbench.metrics import evaluate, evaluate_protocols, evaluation
from tests.graphs import CROSSROADS, OVERPASS, generate_graph, perturb_graph

TRUTH = generate_graph(1, size=400, nodes=80)
TRUTHS = {"AOI_2_Vegas_1": TRUTH, "AOI_2_Vegas_2": CROSSROADS, "AOI_3_Paris_1": CROSSROADS}
PROPOSALS = {"AOI_2_Vegas_1": perturb_graph(TRUTH, 1), "AOI_2_Vegas_2": RoadGraph(), "AOI_3_Paris_1": OVERPASS}
PROTOCOL_NAMES = ["standard", "spacenet-challenge"]
TILE_FRAME = Georeference("EPSG:32611", (1, 0, 660_000, 0, -1, 4_000_000))
SHIFTED_FRAME = Georeference("EPSG:32611", (1, 0, 660_100, 0, -1, 4_000_000))


def test_standard_counts_every_tile_and_pools_junctions():
    result = evaluate(TRUTHS, PROPOSALS)
    table, scores = result.table, result.summary.scores
    assert list(table.index) == list(TRUTHS)
    assert result.summary.left_out == {"apls": 0, "topo": 0, "junction": 0, "geo": 0}
    assert (scores["apls"], scores["topo_f1"]) == pytest.approx((table["apls"].mean(), table["topo_f1"].mean()))
    total, correct, extra = table[["junction_total", "junction_correct", "junction_extra"]].sum()
    assert scores["junction_f1"] == pytest.approx(2 * correct / (total + correct + extra))


def test_legacy_summary_reports_excluded_tiles():
    result = evaluate(TRUTHS, PROPOSALS, "spacenet")
    means = result.table.drop("AOI_2_Vegas_2").mean()
    precision, recall = means["topo_precision"], means["topo_recall"]
    assert result.summary.left_out == {"apls": 1, "topo": 1}
    assert result.summary.scores["apls"] == pytest.approx(means["apls"])
    assert result.summary.scores["topo_f1"] == pytest.approx(2 * precision * recall / (precision + recall))
    assert result.summary.scores["junction_f1"] is None


def test_challenge_protocol_averages_city_means():
    result = evaluate(TRUTHS, PROPOSALS, "spacenet-challenge")
    vegas_1, vegas_2, paris = result.table["apls"]
    assert result.summary.scores["apls"] == pytest.approx(((vegas_1 + vegas_2) / 2 + paris) / 2)


def test_missing_proposal_raises_unless_scored_as_empty():
    proposals = {tile: graph for tile, graph in PROPOSALS.items() if not graph.is_empty}
    with pytest.raises(DatasetError, match="1 of 3 tiles: AOI_2_Vegas_2"):
        evaluate(TRUTHS, proposals)
    assert evaluate(TRUTHS, proposals, missing="empty").summary == evaluate(TRUTHS, PROPOSALS).summary


def test_evaluate_protocols_rejects_invalid_input():
    with pytest.raises(ProtocolError, match="protocols is empty"):
        evaluate_protocols(TRUTHS, PROPOSALS, [])
    with pytest.raises(DatasetError, match="truths is empty"):
        evaluate_protocols({}, PROPOSALS, PROTOCOL_NAMES)
    with pytest.raises(GraphError, match="Tile a: proposal must be a RoadGraph"):
        evaluate_protocols({"a": TRUTH}, {"a": 3}, PROTOCOL_NAMES)


def test_evaluate_protocols_reads_each_graph_once():
    reads = []

    def load_graph(role, graph):
        reads.append(role)
        return graph

    truths = {"a": partial(load_graph, "truth", CROSSROADS)}
    proposals = {"a": partial(load_graph, "proposal", OVERPASS)}
    results = evaluate_protocols(truths, proposals, PROTOCOL_NAMES)
    assert reads == ["truth", "proposal"]
    for result, name in zip(results, PROTOCOL_NAMES, strict=True):
        assert result.summary == evaluate(truths, proposals, name).summary
        assert result.graphs == {}


def test_keep_graphs_returns_aligned_graphs_from_worker_processes(monkeypatch):
    monkeypatch.setattr(evaluation, "parallel_map", partial(parallel_map, min_parallel_time_s=0))
    truth = RoadGraph(CROSSROADS.nodes, CROSSROADS.edges, TILE_FRAME)
    proposal = truth.to_frame(SHIFTED_FRAME)
    assert not np.allclose(proposal.nodes, truth.nodes)
    truths, proposals = dict.fromkeys("abcde", truth), dict.fromkeys("abcde", proposal)
    for result in evaluate_protocols(truths, proposals, PROTOCOL_NAMES, jobs=2, keep_graphs=True):
        assert result.summary.scores["apls"] == pytest.approx(1)
        assert list(result.graphs) == list(truths)
        for aligned_truth, aligned_proposal in result.graphs.values():
            assert aligned_truth.georeference == aligned_proposal.georeference == TILE_FRAME
            np.testing.assert_allclose(aligned_proposal.nodes, truth.nodes, atol=1e-6)
