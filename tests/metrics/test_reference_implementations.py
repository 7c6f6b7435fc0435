"""The kernels compared with short reference implementations that use NetworkX and Shapely."""

import math
from itertools import combinations, permutations

import networkx as nx
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from shapely import LineString, Point

from roadbench.graph.topology import Chains
from roadbench.metrics import apls, get_protocol, junction_f1, topo
from roadbench.metrics._apls.shortest_paths import ControlPoints, build_hierarchy, compare_paths
from roadbench.metrics.coordinates import reduce_graph
from tests.graphs import generate_graph, generated_pairs, perturb_graph, seeds

# The constants of `standard`, restated so that a change to the source fails these tests.
APLS_SPACING_M, APLS_MIN_SPLIT_LENGTH_M, APLS_SNAP_RADIUS_M = 50, 37.5, 4
TOPO_STEP_M, TOPO_MATCH_RADIUS_M, TOPO_COPY_SHIFT_M = (degrees * 111111 for degrees in (5e-5, 1e-4, 1e-5))
TOPO_STEP_COUNT, TOPO_SEED_SPACING_M = 30, 10 * TOPO_STEP_M
TOPO_SEED_COSINE_DISTANCE, TOPO_SAMPLE_COSINE_DISTANCE = 0.04, 0.29
JUNCTION_MATCH_RADIUS_M = 11.7


def extract_chains(road_graph):
    """Return the NetworkX graph and its chains as node tuples. Hypothesis discards a graph with a ring."""
    graph = road_graph.to_networkx()
    graph.remove_nodes_from(list(nx.isolates(graph)))
    assume(all(any(graph.degree[node] != 2 for node in component) for component in nx.connected_components(graph)))
    chains = set()
    for start in (node for node in graph if graph.degree[node] != 2):
        for path in ([start, neighbour] for neighbour in graph[start]):
            while graph.degree[path[-1]] == 2:
                path.append(next(node for node in graph[path[-1]] if node != path[-2]))
            chains.add(min(tuple(path), tuple(path[::-1])))
    return graph, sorted(chains)


def make_line(graph, nodes):
    return LineString([graph.nodes[node]["pos"] for node in nodes])


def insert_node(graph, point, node):
    """Split the nearest edge at the projection of `point`."""
    u, v = min(graph.edges, key=lambda edge: make_line(graph, edge).distance(point))
    line = make_line(graph, (u, v))
    offset = line.project(point)
    graph.remove_edge(u, v)
    graph.add_node(node, pos=line.interpolate(offset).coords[0])
    graph.add_weighted_edges_from([(u, node, offset), (node, v, line.length - offset)], "length")


def compute_reference_apls(source_graph, target_graph):
    (source, chains), (target, _) = extract_chains(source_graph), extract_chains(target_graph)
    points = {node: Point(source.nodes[node]["pos"]) for node in source if source.degree[node] != 2}
    for line in [make_line(source, chain) for chain in chains]:
        interval_count = 1 if line.length < APLS_MIN_SPLIT_LENGTH_M else max(int(line.length / APLS_SPACING_M) + 1, 2)
        for i in range(1, interval_count):
            points[node := object()] = line.interpolate(i / interval_count, normalized=True)
            insert_node(source, points[node], node)
    for node, point in points.items():
        if min(make_line(target, edge).distance(point) for edge in target.edges) <= APLS_SNAP_RADIUS_M:
            insert_node(target, point, ("match", node))
    source_lengths, target_lengths = (
        dict(nx.all_pairs_dijkstra_path_length(graph, weight="length")) for graph in (source, target)
    )
    length_pairs = [
        (source_lengths[a][b], target_lengths.get(("match", a), {}).get(("match", b), math.inf))
        for a, b in permutations(points, 2)
        if b in source_lengths[a]
    ]
    return 1 - np.mean(compute_penalties(length_pairs))


def compute_penalties(length_pairs):
    return [min(abs(length - target_length) / length, 1) for length, target_length in length_pairs]


@given(seeds)
def test_apls_matches_reference(seed):
    truth = reduce_graph(generate_graph(seed, nodes=16))
    proposal = reduce_graph(perturb_graph(truth, seed))
    assume(not proposal.is_empty)
    result = apls(truth, proposal, get_protocol("standard", {"apls.same_point": 1e-9}))
    assert result.truth_to_proposal.score == pytest.approx(compute_reference_apls(truth, proposal), abs=1e-9)
    assert result.proposal_to_truth.score == pytest.approx(compute_reference_apls(proposal, truth), abs=1e-9)


@given(generated_pairs)
def test_worst_paths_report_shortest_path_lengths(pair):
    paths = apls(*pair).truth_to_proposal.worst_paths[:2]
    assume(paths)
    for path in paths:
        graph = reduce_graph(pair[0]).to_networkx()
        insert_node(graph, Point(path.start), "start")
        insert_node(graph, Point(path.end), "end")
        assert nx.shortest_path_length(graph, "start", "end", "length") == pytest.approx(path.length_m)


@given(seeds, st.sampled_from([0, 2, 4, 160]), st.booleans())
def test_compare_paths_matches_dijkstra_with_asymmetric_costs(seed, max_degree, unordered_pairs):
    rng, min_length = np.random.default_rng(seed), 3
    chain_count = int(rng.integers(20, 90))
    ends, costs = rng.integers(30, size=(chain_count, 2)), rng.uniform(1, 9, (2, 2, chain_count))
    fractions = rng.random(chain_count)
    chains, points = Chains(2 * np.arange(chain_count + 1), ends.ravel()), [("point", i) for i in range(chain_count)]
    lengths, arguments = [], []
    for forward, backward in costs:
        graph = nx.MultiDiGraph()
        for i, (u, v) in enumerate(ends.tolist()):
            point, t = points[i], fractions[i]
            graph.add_weighted_edges_from([(u, point, forward[i] * t), (point, v, forward[i] * (1 - t))])
            graph.add_weighted_edges_from([(point, u, backward[i] * t), (v, point, backward[i] * (1 - t))])
        lengths.append(dict(nx.all_pairs_dijkstra_path_length(graph)))
        arguments += [
            build_hierarchy(chains, forward, backward, max_degree),
            ControlPoints(np.arange(chain_count), forward * fractions, backward * fractions),
        ]
    pairs = (combinations if unordered_pairs else permutations)(points, 2)
    expected = [(lengths[0][a][b], lengths[1][a][b]) for a, b in pairs if lengths[0][a].get(b, 0) > min_length]
    result = compare_paths(*arguments, np.arange(chain_count), min_length, unordered_pairs)
    assert result.path_count.sum() == result.shared_count.sum() == len(expected)
    assert result.penalty.sum() == pytest.approx(sum(compute_penalties(expected)))


def compute_heading(line):
    return np.subtract(*line.coords) / line.length


def generate_reference_samples(graph, seed_point):
    """Return the (position, heading) of every point 0 to `TOPO_STEP_COUNT` whole steps from `seed_point`."""
    graph = graph.copy()
    seed_line = min((make_line(graph, edge) for edge in graph.edges), key=seed_point.distance)
    samples = [(np.array(seed_point.coords[0]), compute_heading(seed_line))]
    insert_node(graph, seed_point, "seed")
    distance = nx.single_source_dijkstra_path_length(graph, "seed", weight="length")
    for u, v in (arc for edge in graph.edges if edge[0] in distance for arc in (edge, edge[::-1])):
        line = make_line(graph, (u, v))
        for offset in (i * TOPO_STEP_M - distance[u] for i in range(1, TOPO_STEP_COUNT + 1)):
            if 0 < offset <= line.length and distance[u] + offset <= distance[v] + line.length - offset + 1e-9:
                samples.append((np.array(line.interpolate(offset).coords[0]), compute_heading(line)))
    return samples


def count_reference_matches(proposal_samples, truth_samples):
    graph = nx.empty_graph(len(proposal_samples))
    graph.add_edges_from(
        (i, -1 - j)
        for i, (proposal_xy, proposal_heading) in enumerate(proposal_samples)
        for j, (truth_xy, truth_heading) in enumerate(truth_samples)
        if math.dist(proposal_xy, truth_xy) < TOPO_MATCH_RADIUS_M
        and 1 - abs(proposal_heading @ truth_heading) < TOPO_SAMPLE_COSINE_DISTANCE
    )
    return len(nx.bipartite.maximum_matching(graph, range(len(proposal_samples)))) // 2


@settings(max_examples=15)
@given(seeds)
def test_topo_matches_reference(seed):
    truth = reduce_graph(generate_graph(seed, size=160, nodes=12))
    proposal = reduce_graph(perturb_graph(truth, seed, noise=3))
    (truth_graph, chains), proposal_graph = extract_chains(truth), proposal.to_networkx()
    seed_points = []
    for line in (make_line(truth_graph, chain) for chain in chains):
        if line.length >= TOPO_SEED_SPACING_M / 2:
            seed_count = max(int(line.length / TOPO_SEED_SPACING_M), 1)
            seed_points += [line.interpolate(i / (seed_count + 1), normalized=True) for i in range(1, seed_count + 1)]
    assume(seed_points)
    result = topo(truth, proposal)
    assert len(result.seeds) == len(seed_points)
    for point in seed_points:
        index = np.linalg.norm(result.seeds - point.coords[0], axis=1).argmin()
        truth_samples = generate_reference_samples(truth_graph, point)
        candidates = [
            line
            for line in (make_line(proposal_graph, edge) for edge in proposal_graph.edges)
            if line.distance(point) < TOPO_MATCH_RADIUS_M
            and 1 - abs(compute_heading(line) @ truth_samples[0][1]) < TOPO_SEED_COSINE_DISTANCE
        ]
        assert result.paired[index] == bool(candidates)
        line = min(candidates, key=point.distance, default=None)
        if line is not None and 0 < line.project(point) < line.length:  # At a node, the seed's edge is ambiguous.
            samples = generate_reference_samples(proposal_graph, line.interpolate(line.project(point)))
            copies = [(xy + TOPO_COPY_SHIFT_M * np.array([1, -1]), heading) for xy, heading in truth_samples]
            expected_recall = count_reference_matches(samples, truth_samples) / len(truth_samples)
            expected_precision = count_reference_matches(samples, truth_samples + copies) / len(samples)
            assert result.seed_recall[index] == pytest.approx(expected_recall)
            assert result.seed_precision[index] == pytest.approx(expected_precision)


def list_reference_junctions(road_graph):
    """Return each junction's position and arm vectors. Hypothesis discards a graph whose junctions could cluster."""
    graph, chains = extract_chains(road_graph)
    assume(all(make_line(graph, chain).length > 24 for chain in chains))
    arms = {node: [] for node in graph if graph.degree[node] > 2}
    for path in (path for chain in chains for path in (chain, chain[::-1]) if path[0] in arms):
        line = make_line(graph, path)
        arms[path[0]].append(np.subtract(line.interpolate(JUNCTION_MATCH_RADIUS_M).coords[0], line.coords[0]))
    return sorted(((graph.nodes[node]["pos"], arms[node]) for node in arms), key=lambda junction: junction[0])


@given(seeds)
def test_junction_counts_match_reference(seed):
    truth = reduce_graph(generate_graph(seed, size=3000, nodes=30))
    proposal = reduce_graph(perturb_graph(truth, seed, noise=6, drop=0.2))
    truth_junctions, unmatched_junctions = list_reference_junctions(truth), list_reference_junctions(proposal)
    total_correct = total_extra = 0
    for truth_xy, truth_arms in truth_junctions:
        candidates = []
        for index, (proposal_xy, proposal_arms) in enumerate(unmatched_junctions):
            is_aligned = np.array(truth_arms) @ np.array(proposal_arms).T > 0
            correct, extra = is_aligned.any(axis=1).mean(), 1 - is_aligned.any(axis=0).mean()
            distance = math.dist(truth_xy, proposal_xy)
            if distance <= JUNCTION_MATCH_RADIUS_M and correct > extra:
                candidates.append((correct - extra - distance / JUNCTION_MATCH_RADIUS_M, index, correct, extra))
        if candidates:
            _, index, correct, extra = max(candidates)
            total_correct, total_extra = total_correct + correct, total_extra + extra
            del unmatched_junctions[index]
    result = junction_f1(truth, proposal)
    expected = (len(truth_junctions), total_correct, total_extra + len(unmatched_junctions))
    assert (result.total, result.correct, result.extra) == pytest.approx(expected)
