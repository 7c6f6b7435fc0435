from functools import partial

import numpy as np
import pytest

from roadbench import RoadGraph, read_graph
from roadbench.learning.edges import EdgeScorer
from roadbench.methods.sam_road.decoder import create_default_decoder, decode_paper
from roadbench.methods.sam_road.settings import SPACENET_PRESET, SamRoadSettings
from roadbench.methods.sam_road.windows import score_in_windows
from roadbench.metrics import apls
from tests.graphs import CROSSROADS, get_degrees, make_graph
from tests.methods.sam_road.oracle import create_oracle, decode_perfect_output
from tests.shared import PARITY_DIRECTORY, needs_shared

SHAPE = (200, 200)
CPU, PAPER = SamRoadSettings(), SamRoadSettings(**SPACENET_PRESET)
for_both_decoders = pytest.mark.parametrize("settings", [CPU, PAPER], ids=["roadbench", "paper"])


@for_both_decoders
def test_perfect_output_keeps_a_junction(settings):
    graph = decode_perfect_output(CROSSROADS, SHAPE, settings)
    # The paper's vertex may lie anywhere on the saturated disc, and then the arms also connect to each other.
    assert settings is PAPER or get_degrees(graph) == [1, 1, 1, 1, 4]
    assert apls(CROSSROADS, graph).score > 0.95


@needs_shared
@for_both_decoders
def test_perfect_output_keeps_real_graphs(settings):
    tiles = [read_graph(path) for path in sorted((PARITY_DIRECTORY / "spacenet-test/truth").iterdir())[::10]]
    assert np.mean([apls(tile, decode_perfect_output(tile, (400, 400), settings)).score for tile in tiles]) >= 0.85


@pytest.mark.parametrize("road", [RoadGraph(), make_graph([(50, 50), (52, 50)])], ids=["no vertex", "one vertex"])
def test_masks_without_a_pair_give_an_empty_graph(road):
    masks, _ = create_oracle(road, SHAPE, CPU)
    score_pairs = partial(score_in_windows, EdgeScorer(2, 8), [((0, 0), np.zeros((2, 25, 25)))], CPU)
    assert decode_paper(masks, score_pairs, PAPER, 0.5).is_empty
    assert create_default_decoder(masks, score_pairs, CPU)(0.5).is_empty


def test_paper_decoder_needs_one_direction_and_ours_the_mean_of_both():
    masks, score_pairs = create_oracle(CROSSROADS, SHAPE, CPU)

    def score_one_direction(vertices):
        pairs, scores = score_pairs(vertices)
        return pairs, 0.9 * scores * (pairs[:, 0] < pairs[:, 1])

    assert apls(CROSSROADS, decode_paper(masks, score_one_direction, CPU, 0.5)).score > 0.9
    assert create_default_decoder(masks, score_one_direction, CPU)(0.5).is_empty


def test_default_decoder_opens_triangles_at_a_missed_junction_and_along_roads():
    truth = make_graph([(0, 100), (100, 100), (200, 100)], [(100, 100), (100, 200)])
    masks, _ = create_oracle(truth, SHAPE, CPU)
    masks[0] = 0

    def accept_near_pairs(vertices):
        pairs = np.argwhere(np.triu(np.linalg.norm(vertices[:, None] - vertices, axis=-1) < 25, 1))
        return pairs, np.ones(len(pairs))

    graph = create_default_decoder(masks, accept_near_pairs, CPU)(0.5)
    assert get_degrees(graph) == [1, 1, 1, 3]
    assert apls(truth, graph).score > 0.95


def test_default_decoder_scores_pairs_once_and_thresholds_weak_roads():
    masks, score_pairs = create_oracle(make_graph([(0, 50), (200, 50)], [(0, 150), (200, 150)]), SHAPE, CPU)
    masks[1, 100:] *= 0.5
    calls = []
    decode = create_default_decoder(masks, lambda vertices: calls.append(vertices) or score_pairs(vertices), CPU)
    assert [decode(threshold).length_m for threshold in (0.1, 0.9)] == pytest.approx([400, 200], abs=2)
    assert len(calls) == 1
