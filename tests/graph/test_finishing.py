import numpy as np
import pytest

from roadbench import RoadGraph
from roadbench.graph.finishing import Finish, finish
from roadbench.graph.gap_closing import Evidence, shorten_slanted_exits
from roadbench.graph.geometry import subdivide_edges
from tests.graphs import OVERPASS, get_degrees, make_graph

SHAPE = (200, 200)


def run_finish(graph, background=0.0, weak_region=None, overpass=False, **limits):
    road = np.where(graph.to_mask(SHAPE, width_px=5), 0.99, background)
    if weak_region is not None:
        road[weak_region] = np.minimum(road[weak_region], 0.55)
    evidence = Evidence(road.astype(np.float32), np.full(SHAPE, overpass), 1.0, 0.5)
    return finish(subdivide_edges(graph, 4), evidence, SHAPE, Finish(**limits))


@pytest.mark.parametrize(("background", "expected"), [(0.3, [1, 1]), (0.0, [1, 1, 1, 1])])
def test_gap_is_bridged_only_with_nonzero_probability(background, expected):
    assert get_degrees(run_finish(make_graph([(0, 50), (80, 50)], [(110, 50), (200, 50)]), background)) == expected


def test_side_road_connects_along_its_heading():
    graph = run_finish(make_graph([(0, 50), (200, 50)], [(101, 200), (101, 65)]), background=0.3)
    assert get_degrees(graph) == [1, 1, 1, 3]
    assert [101, 50] in graph.nodes.round(6).tolist()


def test_parallel_dead_ends_stay_disconnected():
    assert get_degrees(run_finish(make_graph([(0, 50), (100, 50)], [(0, 70), (100, 70)]), background=0.3)) == [
        1,
        1,
        1,
        1,
    ]


def test_crossings_become_junctions_except_at_overpasses():
    assert get_degrees(run_finish(OVERPASS)) == [1, 1, 1, 1, 4]
    assert get_degrees(run_finish(OVERPASS, overpass=True)) == [1, 1, 1, 1]


def test_short_spur_requires_high_probability():
    graph = make_graph([(0, 50), (100, 50), (200, 50)], [(100, 50), (100, 90)])
    assert get_degrees(run_finish(graph)) == [1, 1, 1, 3]
    assert get_degrees(run_finish(graph, weak_region=np.s_[53:])) == [1, 1]


def test_low_probability_duplicate_road_is_removed():
    graph = make_graph([(0, 50), (96, 50), (104, 50), (200, 50)], [(96, 50), (100, 55), (104, 50)])
    assert run_finish(graph, weak_region=np.s_[51:]).length_m == pytest.approx(200)


def test_dead_end_extends_to_border():
    assert run_finish(make_graph([(6, 50), (150, 50)])).nodes.tolist() == [[0, 50], [150, 50]]


def test_empty_graph_stays_empty():
    assert run_finish(RoadGraph(), slant=1.5).is_empty


def test_short_fragment_is_kept_only_at_border():
    assert not run_finish(make_graph([(0, 50), (40, 50)])).is_empty
    assert run_finish(make_graph([(60, 50), (100, 50)])).is_empty


@pytest.mark.parametrize(
    ("road", "expected_end"),
    [
        ([(100, 50), (200, 50)], (200, 50)),
        ([(100, 50), (150, 0)], (148.5, 0)),
        ([(50, 100), (0, 50)], (0, 51.5)),
        ([(150, 190), (50, 200)], (53, 200)),
        ([(100, 199.5), (101, 200)], (100, 200)),
        ([(100, 150), (200, 200)], (200, 200)),
        ([(100, 50), (150, 2)], (150, 2)),
    ],
    ids=["square", "top", "left", "grazing", "short", "corner", "inside"],
)
def test_exit_shifts_in_proportion_to_slant(road, expected_end):
    np.testing.assert_allclose(shorten_slanted_exits(make_graph(road), SHAPE, 1.5).nodes, [road[0], expected_end])


def test_exit_within_border_tolerance_shifts():
    graph = make_graph([(100, 150), (150, 200 - 1e-12)])
    np.testing.assert_allclose(shorten_slanted_exits(graph, SHAPE, 1.5).nodes[1], (148.5, 200))


def test_higher_base_keeps_low_probability_road():
    graph, whole_image = make_graph([(0, 50), (140, 50)]), np.s_[:]
    assert run_finish(graph, weak_region=whole_image).is_empty
    assert not run_finish(graph, weak_region=whole_image, base=1.0).is_empty


def test_degree_two_node_on_border_does_not_shift():
    graph = make_graph([(50, 50), (100, 0), (150, 50)])
    np.testing.assert_array_equal(shorten_slanted_exits(graph, SHAPE, 1.5).nodes, graph.nodes)


def test_exits_shift_only_with_nonzero_slant():
    graph = make_graph([(0, 100), (100, 0)])
    np.testing.assert_allclose(run_finish(graph).nodes, [(0, 100), (100, 0)], atol=1e-9)
    np.testing.assert_allclose(run_finish(graph, slant=1.5).nodes, [(0, 98.5), (98.5, 0)], atol=1e-9)
