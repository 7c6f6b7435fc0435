import numpy as np

from roadbench.formats.registry import list_lazy_graphs
from roadbench.methods.rl_tracer.oracle import trace_with_oracle
from roadbench.methods.rl_tracer.settings import TracerSettings
from roadbench.methods.rl_tracer.state import BACKTRACK, RUNNING, TERMINATED
from roadbench.metrics import apls
from tests.graphs import CROSSROADS, make_graph
from tests.methods.rl_tracer.scenes import EAST, NORTH, NORTH_EAST, STRAIGHT_ROAD, WEST, start_episode, take_actions
from tests.shared import PARITY_DIRECTORY, needs_shared

SHORT_ROAD = make_graph([(50, 100), (80, 100)])


def test_move_earns_traversed_length_minus_twice_the_distance():
    assert take_actions(start_episode(STRAIGHT_ROAD, (100, 100)), EAST) == 10
    # The ground truth has a node every 2 px, so 7.07 px along the road is matched to 8 px.
    assert take_actions(start_episode(STRAIGHT_ROAD, (100, 100)), NORTH_EAST) == 8 - 2 * 10 / 2**0.5


def test_revisit_and_zero_progress_cost_revisit_penalty():
    assert take_actions(start_episode(STRAIGHT_ROAD, (100, 100)), EAST, WEST) == 10 - 25
    assert take_actions(start_episode(STRAIGHT_ROAD, (100, 100)), NORTH) == -20 - 25


def test_divergence_is_penalized_and_undoing_it_is_not():
    episodes = start_episode(make_graph([(0, 100), (200, 100)], [(0, 84), (200, 84)]), (100, 100))
    assert take_actions(episodes, EAST, NORTH) == -2 * 6 - 35
    assert take_actions(episodes, BACKTRACK) == 0


def test_penalty_is_capped_at_backtrack_penalty():
    assert take_actions(start_episode(STRAIGHT_ROAD, (100, 100), failure_reward=-99), NORTH, NORTH, NORTH) == -55


def test_backtrack_is_penalized_at_unvisited_road_but_not_at_dead_end():
    assert take_actions(start_episode(STRAIGHT_ROAD, (0, 100)), EAST, EAST, BACKTRACK) == -55
    episodes = start_episode(SHORT_ROAD, (50, 100))
    assert take_actions(episodes, EAST, EAST, EAST, BACKTRACK) == 0
    assert (episodes.states["x"][0], episodes.states["y"][0]) == (70, 100)


def test_backtrack_towards_unvisited_road_costs_half_the_distance():
    episodes = start_episode(make_graph([(40, 100), (50, 100), (80, 100)], [(50, 100), (50, 160)]), (40, 100))
    take_actions(episodes, EAST, EAST + 1, EAST - 1 + 16, EAST, BACKTRACK)
    assert take_actions(episodes, BACKTRACK) == -10 * np.sin(np.pi / 8) / 2


def test_border_is_penalized_from_second_contact():
    episodes = start_episode(STRAIGHT_ROAD, (194, 100))
    assert take_actions(episodes, EAST) == 6
    assert take_actions(episodes, EAST) == -55


def test_backtrack_from_start_terminates_only_when_all_road_is_visited():
    episodes = start_episode(SHORT_ROAD, (50, 100))
    assert (take_actions(episodes, BACKTRACK), episodes.states["outcome"][0]) == (-55, RUNNING)
    take_actions(episodes, EAST, EAST, EAST, *[BACKTRACK] * 4)
    assert episodes.states["outcome"][0] == TERMINATED


def test_oracle_reconstructs_crossroads():
    assert apls(CROSSROADS, trace_with_oracle(CROSSROADS, (200, 200), TracerSettings())).score > 0.95


@needs_shared
def test_oracle_reconstructs_spacenet_graphs():
    graphs = [load_graph() for load_graph in list_lazy_graphs(PARITY_DIRECTORY / "spacenet-test/truth").values()]
    scores = [apls(graph, trace_with_oracle(graph, (400, 400), TracerSettings())).score for graph in graphs]
    assert np.mean(scores) >= 0.90
