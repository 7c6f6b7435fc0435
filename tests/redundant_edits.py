"""Edits that add only redundant road to a graph. Each takes the graph and a random generator, and needs no truth."""

from functools import partial
from itertools import pairwise

import numpy as np

from roadbench import RoadGraph
from roadbench.graph.geometry import canonicalize_graph
from roadbench.graph.topology import build_adjacency, find_chains


def list_chains(graph):
    """Return each chain's node indices and their arc lengths."""
    chains = find_chains(build_adjacency(len(graph.nodes), graph.edges))
    offsets = chains.compute_offsets(graph.nodes)
    return list(zip(np.split(chains.nodes, chains.start[1:-1]), np.split(offsets, chains.start[1:-1]), strict=True))


def add_pieces(graph, rng, *, length_m, offset_m, spacing_m, attached_ends=0, is_ladder=False):
    """Add a copy of `length_m` of road about every `spacing_m`, moved by up to `offset_m` in a random direction.

    `attached_ends` of each piece's ends get an edge to a new node on the road. With `is_ladder`, pieces are
    consecutive, lie `offset_m` to both sides, and share their end nodes.
    """
    graph = canonicalize_graph(graph)
    if graph.is_empty:
        return graph
    nodes, edges = graph.nodes.tolist(), []

    def add_path(points):
        indices = list(range(len(nodes), len(nodes) + len(points)))
        nodes.extend(points.tolist())
        edges.extend(pairwise(indices))
        return indices

    for chain_nodes, offsets in list_chains(graph):
        xy, total_m = graph.nodes[chain_nodes], offsets[-1]
        road = list(zip(offsets.tolist(), chain_nodes.tolist(), strict=True))

        def interpolate(positions_m, xy=xy, offsets=offsets):
            return np.column_stack([np.interp(positions_m, offsets, values) for values in xy.T])

        def attach(node, position_m, road=road):
            road.append((position_m, *add_path(interpolate([position_m]))))
            edges.append((road[-1][1], node))

        if is_ladder:
            rungs_m = np.arange(spacing_m / 2, total_m, spacing_m)
            positions_m = np.union1d(rungs_m, offsets)
            tangents = interpolate(positions_m + 1) - interpolate(positions_m - 1)
            normals = tangents[:, ::-1] * (1, -1) / np.maximum(np.hypot(*tangents.T), 1e-9)[:, None]
            rails = [add_path(interpolate(positions_m) + side * offset_m * normals) for side in (-1, 1)]
            for index in positions_m.searchsorted(rungs_m):
                if attached_ends:
                    for rail in rails:
                        attach(rail[index], positions_m[index])
                else:
                    edges.append((rails[0][index], rails[1][index]))
        else:
            for start_m in rng.uniform(0, total_m, rng.poisson(total_m / spacing_m)):
                end_m, angle = min(start_m + length_m, total_m), rng.uniform(0, 2 * np.pi)
                shift = offset_m * np.sqrt(rng.random()) * np.array([np.cos(angle), np.sin(angle)])
                piece = add_path(
                    interpolate([start_m, *offsets[(start_m < offsets) & (offsets < end_m)], end_m]) + shift
                )
                ends = [(piece[0], start_m), (piece[-1], end_m)]
                for side in rng.permutation(2)[:attached_ends]:
                    attach(*ends[side])
        road_nodes = [node for _, node in sorted(road, key=lambda entry: entry[0])]
        edges.extend(pairwise(road_nodes))
    return RoadGraph(nodes, edges)


def add_linked_copy(graph, rng, *, offset_m):
    """Add a copy moved by `offset_m` in a random direction, and link its junctions and dead ends to the originals."""
    angle, node_count = rng.uniform(0, 2 * np.pi), len(graph.nodes)
    ends = np.flatnonzero(build_adjacency(node_count, graph.edges).degree != 2)
    return RoadGraph(
        np.concatenate((graph.nodes, graph.nodes + offset_m * np.array([np.cos(angle), np.sin(angle)]))),
        np.concatenate((graph.edges, graph.edges + node_count, np.column_stack((ends, ends + node_count)))),
    )


EDITS = {
    "linked copy": partial(add_linked_copy, offset_m=2),
    "loose 1 cm": partial(add_pieces, length_m=0.01, offset_m=0, spacing_m=3),
    "loose 30 m": partial(add_pieces, length_m=30, offset_m=4, spacing_m=10),
    "spurs": partial(add_pieces, length_m=8, offset_m=4, spacing_m=10, attached_ends=1),
    "loops": partial(add_pieces, length_m=8, offset_m=4, spacing_m=20, attached_ends=2),
    "ladder": partial(add_pieces, length_m=20, offset_m=3.9, spacing_m=20, attached_ends=2, is_ladder=True),
}
