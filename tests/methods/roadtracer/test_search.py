import numpy as np
import pytest

from roadbench import RoadGraph, read_graph
from roadbench.learning.tracing.ground_truth import build_ground_truth
from roadbench.learning.tracing.search import start_agents
from roadbench.methods.roadtracer.oracle import Oracle, trace_with_oracle
from roadbench.methods.roadtracer.search import BUCKET_COUNT, STOP, GraphSearch
from roadbench.methods.roadtracer.settings import RoadTracerSettings
from roadbench.metrics import apls
from tests.graphs import CROSSROADS, get_degrees, make_graph
from tests.shared import PARITY_DIRECTORY, needs_shared

WEST, NORTH, EAST, SOUTH = 0, 16, 32, 48
LAYERS = np.random.default_rng(0).integers(256, size=(200, 200, 1), dtype=np.uint8)
AGENTS = np.array([0])
T_JUNCTION = make_graph([(0, 100), (100, 100), (200, 100)], [(100, 100), (100, 200)])


def create_graph_search(*start_xy, **overrides):
    start_points = np.array([(x, y, 1.0) for x, y in start_xy])
    return GraphSearch(LAYERS, start_points, 1000, RoadTracerSettings(step_px=10, **overrides), agent_count=1)


def run_actions(graph_search, actions):
    remaining_actions = iter(actions)
    return graph_search.run(lambda agents: np.array([next(remaining_actions, STOP)]))


def compute_label(truth, start_xy, actions, **overrides):
    graph_search = create_graph_search(start_xy, **overrides)
    start_agents(graph_search.search)
    for action in actions:
        graph_search.apply_actions(AGENTS, np.array([action]))
    return Oracle(graph_search, build_ground_truth([truth])).compute_labels(AGENTS)[0]


def test_stop_returns_to_the_previous_vertex():
    graph = run_actions(create_graph_search((50, 50)), [EAST, EAST, STOP, SOUTH])
    np.testing.assert_allclose(graph.segments, [[(50, 50), (60, 50)], [(60, 50), (70, 50)], [(60, 50), (60, 60)]])


def test_vertex_outside_the_image_is_not_extended():
    graph = run_actions(create_graph_search((195, 50)), [EAST, SOUTH])
    np.testing.assert_allclose(graph.segments, [[(195, 50), (205, 50)], [(195, 50), (195, 60)]])


def test_vertex_with_five_edges_is_dropped():
    actions = [action for bucket in range(0, BUCKET_COUNT, 8) for action in (bucket, STOP)]
    assert get_degrees(run_actions(create_graph_search((50, 50)), actions)) == [1] * 5 + [5]


@pytest.mark.parametrize(("side_steps", "is_closed"), [(4, True), (1, False)])
def test_loop_closes_only_beyond_six_hops(side_steps, is_closed):
    actions = np.repeat([EAST, SOUTH, WEST, NORTH], side_steps)[: 4 * side_steps - is_closed]
    graph = run_actions(create_graph_search((50, 50)), actions)
    assert (len(graph.edges) == len(graph.nodes)) == is_closed


@pytest.mark.parametrize(("retry_after_join", "expected_x"), [(True, 80), (False, 70)])
def test_join_pops_the_vertex_unless_retry_after_join(retry_after_join, expected_x):
    graph_search = create_graph_search((100, 50), (60, 50), retry_after_join=retry_after_join)
    graph = run_actions(graph_search, [SOUTH, STOP, STOP, EAST, EAST, EAST, NORTH])
    assert len(graph.edges) == len(graph.nodes) - 1
    np.testing.assert_allclose(graph.nodes[-1], (expected_x, 40))


def test_window_holds_the_layers_and_the_graph_so_far():
    graph_search = create_graph_search((10, 50.5), view_px=32, view_stride=1, line_width_px=1)
    start_agents(graph_search.search)
    graph_search.apply_actions(AGENTS, np.array([WEST]))
    layer, graph = graph_search.render_windows(AGENTS)[0].transpose(2, 0, 1)
    np.testing.assert_array_equal(layer, np.pad(LAYERS[35:67, :16, 0], ((0, 0), (16, 0))))
    assert np.argwhere(graph > 200).tolist() == [[15, column] for column in range(16, 26)]


@pytest.mark.parametrize("actions", [[STOP], [EAST], range(STOP, BUCKET_COUNT)], ids=["stop", "east", "random"])
def test_search_terminates_under_any_policy(actions):
    rng, road = np.random.default_rng(0), np.full((40, 40), 255, np.uint8)
    graph_search = GraphSearch.from_probabilities(road[..., None], road, RoadTracerSettings())
    graph = graph_search.run(lambda agents: rng.choice(actions, len(agents)))
    assert graph.is_empty == (actions == [STOP])
    assert ((graph.nodes >= -8) & (graph.nodes <= 48)).all()


@pytest.mark.parametrize(
    ("start_xy", "actions", "expected_buckets"),
    [
        ((50, 100), [], [WEST, EAST]),
        ((50, 100), [EAST], [EAST]),
        ((50, 100), [EAST, STOP], [WEST]),
        ((80, 100), [EAST, EAST], [EAST, SOUTH]),
        ((80, 100), [EAST, EAST, SOUTH, STOP], [EAST]),
        ((50, 100), [NORTH, NORTH], []),
        ((50, 100), [EAST, STOP, WEST, STOP], []),
    ],
    ids=["start", "ahead", "return", "junction", "explored branch", "off road", "all explored"],
)
def test_label_points_at_unexplored_road(start_xy, actions, expected_buckets):
    label = compute_label(T_JUNCTION, start_xy, actions)
    assert np.flatnonzero(label == 1).tolist() == expected_buckets
    assert label.any() == bool(expected_buckets)


def test_label_bisects_target_and_road_direction_and_decays():
    # The target is 10 px ahead and 4 px aside, at 3.9 buckets from the road's direction.
    label = compute_label(T_JUNCTION, (40, 96), [EAST])
    np.testing.assert_allclose(label[EAST : EAST + 5], 0.75 ** np.array([2, 1, 0, 1, 2]))


def test_oracle_rebuilds_a_crossroads():
    graph = trace_with_oracle(CROSSROADS, (200, 200), RoadTracerSettings())
    assert apls(CROSSROADS, graph).score > 0.95
    assert trace_with_oracle(RoadGraph(), (200, 200), RoadTracerSettings()).is_empty


@needs_shared
def test_oracle_rebuilds_real_graphs():
    tiles = [read_graph(path) for path in sorted((PARITY_DIRECTORY / "spacenet-test/truth").iterdir())[::12]]
    settings = RoadTracerSettings()
    assert np.mean([apls(tile, trace_with_oracle(tile, (400, 400), settings)).score for tile in tiles]) >= 0.88
