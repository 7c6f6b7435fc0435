from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roadbench import RoadGraph, read_graph
from roadbench.methods.palis import Patches, decode, encode
from roadbench.methods.palis.paper_decoder import decode_algorithm_1, decode_links
from roadbench.methods.palis.patches import JUNCTION, OVERPASS, ROAD, compute_nearest_axes
from roadbench.metrics import apls
from tests import graphs
from tests.graphs import CROSSROADS, get_degrees, lattice_graphs, make_graph
from tests.shared import PARITY_DIRECTORY, needs_shared

SHAPE = (200, 200)


def test_encode_assigns_classes_and_segments():
    patches = encode(CROSSROADS, SHAPE)
    labels = patches.classes.argmax(axis=-1)
    assert (labels[12, 12], (labels == ROAD).sum(), (labels > 0).sum()) == (JUNCTION, 48, 49)
    assert patches.segments[12, 3].tolist() == [0, 5, 8, 5]
    assert encode(graphs.OVERPASS, SHAPE).classes[12, 12].argmax() == OVERPASS


def test_encode_ends_segment_at_dead_end_and_ignores_short_overlap():
    assert encode(make_graph([(0, 4), (13, 4)]), (16, 24)).segments[0, 1].tolist() == [0, 4, 5, 4]
    assert encode(make_graph([(0, 0.3), (15.7, 16)]), (16, 16)).classes.argmax(axis=-1).tolist() == [
        [ROAD, 0],
        [0, ROAD],
    ]


def test_nearest_axes_point_to_road_from_both_sides_of_patch_border():
    axes = compute_nearest_axes(make_graph([(7, 0), (7, 16)]), (16, 24), 8)
    np.testing.assert_allclose(axes[0], [[3 / 8, 0, -1, 0, 1], [-5 / 8, 0, -1, 0, 1], [0] * 5])


@pytest.mark.parametrize("decoder", [decode, decode_algorithm_1])
def test_decoder_distinguishes_junction_from_overpass(decoder):
    crossroads = decoder(encode(CROSSROADS, SHAPE))
    assert get_degrees(crossroads) == [1, 1, 1, 1, 4]
    assert np.linalg.norm(crossroads.nodes - (99, 101), axis=1).min() < 0.01
    assert get_degrees(decoder(encode(graphs.OVERPASS, SHAPE))) == [1, 1, 1, 1]
    assert decoder(encode(RoadGraph(), SHAPE)).is_empty


@given(st.floats(0, np.pi), st.floats(0.9, 2.2), st.floats(96, 104), st.floats(96, 104))
def test_round_trip_preserves_junction_at_any_position_and_angle(angle, branch_angle, x, y):
    main_offset, branch_offset = (70 * np.array([np.cos(a), np.sin(a)]) for a in (angle, angle + branch_angle))
    centre = np.array([x, y])
    truth = make_graph([centre - main_offset, centre, centre + main_offset], [centre, centre + branch_offset])
    assert apls(truth, decode(encode(truth, SHAPE))).score > 0.9


@given(lattice_graphs(), st.sampled_from([4, 8, 16]))
def test_decoded_nodes_lie_inside_image(graph, patch_px):
    nodes = decode(encode(graph.transformed(offset=-8), (93, 150), patch_px)).nodes
    assert ((nodes >= 0) & (nodes <= (150, 93))).all()


def test_algorithm_1_applies_distance_and_angle_thresholds():
    offset_roads = encode(make_graph([(0, 2), (40, 2)], [(40, 5), (80, 5)]), (8, 80))
    assert get_degrees(decode_algorithm_1(offset_roads)) == [1, 1, 1, 1]
    assert get_degrees(decode_algorithm_1(offset_roads, tau_d=3)) == [1, 1]
    bent_overpass = encode(make_graph([(0, 100), (200, 100)], [(82, 0), (100, 100), (82, 200)]), SHAPE)
    bent_overpass.classes[12, 12] = np.eye(4)[OVERPASS]
    default_degrees = get_degrees(decode_algorithm_1(bent_overpass))
    assert len(get_degrees(decode_algorithm_1(bent_overpass, tau_a=25))) == len(default_degrees) - 2


def test_decode_links_follows_link_probabilities():
    patches = encode(CROSSROADS, SHAPE)
    assert get_degrees(decode_links(patches)) == [1, 1, 1, 1, 4]
    assert decode_links(replace(patches, links=patches.links * 0.4)).is_empty


def test_decode_merges_road_split_between_two_patch_rows():
    classes, segments = np.zeros((4, 20, 4), np.float32), np.zeros((4, 20, 4), np.float32)
    classes[1:3, :, ROAD] = 0.45
    classes[..., 0] = 1 - classes[..., ROAD]
    segments[1], segments[2] = (0, 7, 8, 7), (8, 1, 0, 1)
    np.testing.assert_allclose(decode(Patches(classes, segments, (32, 160))).nodes, [[0, 16], [160, 16]], atol=1e-6)


@pytest.mark.parametrize(("weak_columns", "expected_length_px"), [(np.s_[8:17], 200), (np.s_[16:], 128)])
def test_decode_keeps_weak_segments_only_between_strong_ones(weak_columns, expected_length_px):
    patches = encode(make_graph([(0, 100), (200, 100)]), SHAPE)
    patches.classes[12, weak_columns] = (0.4, 0.6, 0, 0)
    assert decode(patches, 0.5).length_m == pytest.approx(expected_length_px)


def test_decode_finds_junction_regardless_of_junction_class():
    patches = encode(CROSSROADS, SHAPE)
    patches.classes[12, 12] = np.eye(4)[ROAD]
    assert get_degrees(decode(patches)) == [1, 1, 1, 1, 4]
    patches.classes[12, 11:14] = np.eye(4)[JUNCTION]
    assert get_degrees(decode(patches)) == [1, 1, 1, 1, 4]


@needs_shared
def test_round_trip_preserves_real_graphs():
    tiles = [read_graph(path) for path in (PARITY_DIRECTORY / "spacenet-test/truth").iterdir()]
    assert np.mean([apls(tile, decode(encode(tile, (400, 400)))).score for tile in tiles]) >= 0.92
    city = read_graph(PARITY_DIRECTORY / "pairs/city_real/truth.json")
    assert apls(city, decode(encode(city, (2048, 2048)))).score >= 0.90
