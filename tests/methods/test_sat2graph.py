from itertools import product

import numpy as np
import pytest
import torch

from roadbench.methods.sat2graph.encoding import OFFSETS, ROAD, VERTEX, make_dense_labels, make_paper_labels
from roadbench.methods.sat2graph.losses import compute_paper_losses
from roadbench.methods.sat2graph.network import PaperNetwork
from roadbench.methods.sat2graph.paper_decoder import _reroute_overlaps, decode_paper
from roadbench.metrics import apls
from tests.graphs import CROSSROADS, get_degrees, make_graph
from tests.methods.baselines import compute_perfect_maps, create_method, decode_perfect_maps

SHAPE = (200, 200)


def test_paper_labels_hold_each_edge_in_the_slot_of_its_angle():
    labels = make_paper_labels(5.0, make_graph([(10.5, 10.5), (42.5, 34.5)]), (48, 48))
    assert labels["vertices"].sum() == 3 * 9
    assert labels["vertices"][21:24, 25:28].all()
    assert labels["slots"][:, 22, 26].tolist() == [1, 0, 0, 1, 0, 0]
    np.testing.assert_allclose(25 * labels["vectors"][:, 22, 26].reshape(2, 6)[:, [0, 3]].T, [(-16, -12), (16, 12)])


def test_dense_labels_describe_the_nearest_road_point_and_stop_at_junctions():
    labels = make_dense_labels(5.0, make_graph([(0, 31), (34, 31), (64, 31)], [(34, 31), (34, 64)]), (64, 64))

    def get_vectors(row, column):
        vectors = 25 * labels["vectors"][:, row, column].reshape(2, 6).T
        return sorted(vectors[labels["slots"][:, row, column] > 0].round().tolist())

    assert get_vectors(7, 3) == get_vectors(8, 3) == [[-12, 0], [12, 0]]
    assert (4 * labels["offsets"][:, 7:9, 3].T).tolist() == [[0, 1], [0, -3]]
    assert get_vectors(7, 6) == [[-12, 0], [8, 0]]
    assert get_vectors(7, 8) == [[-12, 0], [0, 12], [12, 0]]
    assert labels["vertices"][7, [3, 8]].tolist() == [0, 1]
    assert labels["road"][6:10, 3].tolist() == [0, 1, 0.75, 0]


@pytest.mark.parametrize("view", list(product((False, True), repeat=3)))
def test_maps_invert_every_view_in_slots_vectors_and_offsets(view):
    method, graph = create_method("sat2graph"), make_graph([(3.3, 9.1), (50.2, 30.7)])
    nodes = np.where(view[:2], 64 - graph.nodes, graph.nodes)
    maps = compute_perfect_maps(method, make_graph(nodes[:, ::-1] if view[2] else nodes), (64, 64), view)
    maps = (maps.mT if view[2] else maps).flip([axis for axis, flip in zip((2, 1), view, strict=False) if flip])
    torch.testing.assert_close(maps, compute_perfect_maps(method, graph, (64, 64)))


@pytest.mark.parametrize("preset", ["cpu", "paper"])
def test_decoder_distinguishes_junction_from_overpass(preset):
    method = create_method("sat2graph", preset)
    crossroads = decode_perfect_maps(method, CROSSROADS, SHAPE)
    assert get_degrees(crossroads) == [1, 1, 1, 1, 4]
    assert apls(CROSSROADS, crossroads).score > 0.99
    overpass = make_graph([(0, 110), (200, 110)], [(90, 0), (90, 200)])
    assert get_degrees(decode_perfect_maps(method, overpass, SHAPE)) == [1, 1, 1, 1]


def test_dense_decoder_recovers_a_junction_without_keypoints_and_bridges_a_gap():
    method, graph = create_method("sat2graph"), make_graph([(0, 60), (90, 70), (200, 60)], [(90, 70), (110, 200)])
    maps = compute_perfect_maps(method, graph, SHAPE).numpy()
    maps[VERTEX] = 0
    maps[ROAD, :, 36:38] *= 0.1
    maps[OFFSETS] += np.random.default_rng(0).normal(0, 0.1, maps[OFFSETS].shape)
    decoded = method.decode(maps, SHAPE, 0.5)
    assert get_degrees(decoded) == [1, 1, 1, 3]
    assert apls(graph, decoded).score > 0.95


def test_paper_decoder_replaces_a_missed_vertex_with_a_spare_end():
    maps = compute_perfect_maps(
        create_method("sat2graph", "paper"), make_graph([(10, 20), (130, 20)]), (40, 140)
    ).numpy()
    maps[VERTEX, :, 65:75] = 0
    graph = decode_paper(maps, 0.05, 100, 25)
    assert (get_degrees(graph), graph.length_m) == ([1, 1], 120)
    assert decode_paper(maps, 0.05, 120, 25).is_empty


def test_overlapping_edge_is_rerouted_through_the_shorter_one():
    graph = _reroute_overlaps(make_graph([(20, 1), (0, 0), (40, 0)], [(0, 0), (20, 8)]))
    assert get_degrees(graph) == [1, 1]
    assert graph.length_m == pytest.approx(2 * np.hypot(20, 1) + np.hypot(20, 8))


def test_paper_losses_have_the_published_weights():
    batch = {"vertices": torch.tensor([[[1.0, 0.0]]]), "road": torch.zeros(1, 1, 2)}
    batch |= {"slots": torch.zeros(1, 6, 1, 2), "vectors": torch.ones(1, 12, 1, 2)}
    outputs = {name: torch.zeros_like(labels).view(1, -1, 1, 2) for name, labels in batch.items()}
    expected = {"vertices": np.log(2), "slots": 10 * 0.505 * np.log(2), "vectors": 505, "road": 0.1 * np.log(2)}
    assert {name: term.item() for name, term in compute_paper_losses(outputs, batch).items()} == pytest.approx(expected)


def test_paper_network_has_the_published_widths():
    with torch.device("meta"):
        body = PaperNetwork().body
    assert [stage[1][0].out_channels for stage in body.stages[1:]] == [48, 96, 192, 384]
    merge_widths = [[merge.blend[1][0].out_channels for merge in merges] for merges in body.rounds]
    assert merge_widths == [[48, 96, 192, 384], [48, 96, 192], [48, 96], [96]]
    assert (body.classifier.in_channels, body.classifier.out_channels) == (48, 28)
