import numpy as np
import pytest

from roadbench import RoadGraph
from roadbench.graph.geometry import canonicalize_graph
from roadbench.graph.noding import join_touching_roads
from tests.graphs import OVERPASS, get_degrees, make_graph

ROAD = [(0, 0), (100, 0)]


def join_roads(graph):
    return canonicalize_graph(join_touching_roads(canonicalize_graph(graph), 0.05))


@pytest.mark.parametrize("end_y", [0, 0.04, -0.04])
def test_dead_end_joins_through_road_without_bending_it(end_y):
    expected = canonicalize_graph(make_graph([(0, 0), (50, 0), (100, 0)], [(50, 0), (50, 80)]))
    assert join_roads(make_graph(ROAD, [(50, end_y), (50, 80)])) == expected


@pytest.mark.parametrize(
    ("polylines", "expected_degrees"),
    [
        ([ROAD, [(100.03, 0), (100, 60)]], [1, 1]),
        ([ROAD, [(40, 0), (40, 60)], [(40.02, -0.01), (40, -60)]], [1, 1, 1, 1, 4]),
        ([[(0, 0), (100, 0), (100, 50), (50, 50), (50, 0.02)]], [1, 3]),
        ([[(0, 0), (100, 0), (100, 50), (0.02, 0.01)]], []),
    ],
    ids=["end to end", "two side roads", "same road", "ring"],
)
def test_dead_ends_join_any_road(polylines, expected_degrees):
    assert get_degrees(join_roads(make_graph(*polylines))) == expected_degrees


@pytest.mark.parametrize(
    "graph",
    [
        OVERPASS,
        make_graph(ROAD, [(30, -50), (50, 0), (50, 50)]),
        make_graph(ROAD, [(50, 0.06), (50, 80)]),
        make_graph(ROAD, [(0, 0.06), (100, 0.06)]),
        make_graph(ROAD, [(0, -1), (100, 1)]),
        RoadGraph(),
    ],
    ids=["overpass", "overpass at a vertex", "gap of 6 cm", "parallel at 6 cm", "shallow crossing", "empty"],
)
def test_roads_that_do_not_touch_stay_apart(graph):
    assert join_touching_roads(graph, 0.05) is graph


@pytest.mark.parametrize(
    ("duplicate", "expected_length_m", "expected_degrees"),
    [
        ([(0, 0), (40, 0)], 100, [1, 1]),
        ([(20, 0.03), (45, -0.02), (70, 0.03)], 100, [1, 1]),
        ([(30, 0.02), (160, 0.02)], 160, [1, 1]),
        ([(30, 50), (30, 0), (60, 0), (60, -50)], 200, [1, 1, 1, 1, 3, 3]),
    ],
)
def test_overlapping_road_counts_once(duplicate, expected_length_m, expected_degrees):
    joined = join_roads(make_graph(ROAD, duplicate))
    assert joined.length_m == pytest.approx(expected_length_m, abs=0.05)
    assert get_degrees(joined) == expected_degrees


def test_curve_with_edges_below_tolerance_keeps_its_shape():
    angles = np.linspace(0, 3, 3000)
    arc = make_graph(10 * np.column_stack((np.cos(angles), np.sin(angles))))
    assert join_touching_roads(arc, 0.05) is arc
