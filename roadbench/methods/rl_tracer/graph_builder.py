"""Conversion of the agents' trails, which are trees, to a road graph with cycles."""

import numpy as np
from scipy.spatial import KDTree

from roadbench.graph import RoadGraph
from roadbench.graph.gap_closing import Evidence, bridge_gaps, extend_to_border, find_dead_ends, join_crossings
from roadbench.graph.geometry import compact_graph
from roadbench.graph.simplify import merge_junctions, prune_spurs
from roadbench.graph.topology import build_adjacency, merge_duplicate_nodes
from roadbench.methods.rl_tracer.state import BACKTRACK, Steps, extract_segments

_UNIFORM_EVIDENCE = Evidence(np.ones((1, 1), np.float32), np.zeros((1, 1), bool), 1.0, 0.5)

# A length in moves is a multiple of `step_px`.
_MAX_OVERSHOOT_MOVES = 0.5
_MAX_GAP_MOVES = 1.6
_GAP_ALLOWANCE_MOVES = 1.0
_JUNCTION_MERGE_MOVES = 0.5
_END_EXTENSION_MOVES = 0.15

_MIN_BEND_CHORD = 0.5  # 2 sin(turn / 2), for a turn of about 30 degrees.
_MIN_FACING_COSINE = 0.25  # Between a bend's outward direction and the direction to the other bend.


def build_trail_graph(steps: Steps, shape: tuple[int, int], step_px: float) -> RoadGraph:
    """Build a graph in pixels from the moves in `steps`, for an image of `shape` (height, width).

    1. Insert a node where trails cross, and prune short overshoots.
    2. Connect each dead end to a trail within `_MAX_GAP_MOVES` ahead of it.
    3. Connect bends whose outer sides face each other: they are a crossroads at which two trails turned.
    4. Extend the remaining dead ends, because an agent backtracks when less than one move of road remains.
    """
    ends = extract_segments(steps[steps["action"] > BACKTRACK]).reshape(-1, 2)
    max_gap_px, allowance_px = _MAX_GAP_MOVES * step_px, _GAP_ALLOWANCE_MOVES * step_px
    graph = compact_graph(*merge_duplicate_nodes(ends, np.arange(len(ends)).reshape(-1, 2)))
    graph = prune_spurs(join_crossings(graph, _UNIFORM_EVIDENCE), _MAX_OVERSHOOT_MOVES * step_px)  # 1
    graph = bridge_gaps(graph, *find_dead_ends(graph), _UNIFORM_EVIDENCE, max_gap_px, allowance_px)  # 2
    graph = merge_junctions(_join_bends(graph, max_gap_px), _JUNCTION_MERGE_MOVES * step_px)  # 3
    graph = extend_to_border(graph, shape, step_px)  # 4
    dead_ends, headings = find_dead_ends(graph)
    nodes = graph.nodes.copy()
    nodes[dead_ends] += headings * _END_EXTENSION_MOVES * step_px
    return RoadGraph(nodes.clip(0, shape[::-1]), graph.edges)


def _join_bends(graph: RoadGraph, max_gap_px: float) -> RoadGraph:
    """Connect pairs of bends within `max_gap_px` that face each other and are mutual nearest neighbours."""
    arcs = build_adjacency(len(graph.nodes), graph.edges)
    degree_2_nodes = np.flatnonzero(arcs.degree == 2)
    edge_vectors = (
        graph.nodes[degree_2_nodes] - graph.nodes[arcs.head[arcs.start[degree_2_nodes] + np.array([[0], [1]])]]
    )
    outward = (edge_vectors / np.linalg.norm(edge_vectors, axis=2, keepdims=True).clip(1e-9)).sum(axis=0)
    is_bend = np.hypot(*outward.T) > _MIN_BEND_CHORD
    bends, outward = degree_2_nodes[is_bend], outward[is_bend] / np.hypot(*outward[is_bend].T)[:, None]
    pairs = KDTree(graph.nodes[bends]).query_pairs(max_gap_px, output_type="ndarray")
    offsets = np.diff(graph.nodes[bends[pairs]], axis=1)[:, 0]
    length = np.hypot(*offsets.T)
    projection = np.minimum((offsets * outward[pairs[:, 0]]).sum(axis=1), -(offsets * outward[pairs[:, 1]]).sum(axis=1))
    is_facing = projection >= _MIN_FACING_COSINE * length
    pairs = pairs[is_facing][np.argsort(length[is_facing])]
    first_pair = np.full(len(bends), len(pairs))
    np.minimum.at(first_pair, pairs, np.arange(len(pairs))[:, None])
    is_mutual = (first_pair[pairs] == np.arange(len(pairs))[:, None]).all(axis=1)
    return compact_graph(graph.nodes, np.concatenate((graph.edges, bends[pairs[is_mutual]])))
