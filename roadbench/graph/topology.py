"""Adjacency, chains, components and deduplication on node and edge arrays."""

from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Bools, Floats, Ints

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio (Fibonacci hashing).


class Adjacency(NamedTuple):
    """Directed arcs in compressed sparse row form, in edge order, without self-loops or duplicates.

    Arcs ``start[u]:start[u + 1]`` leave node u. Arc k runs from ``tail[k]`` to ``head[k]``, and arc
    ``reverse[k]`` is its opposite.
    """

    start: Ints
    tail: Ints
    head: Ints
    reverse: Ints

    @property
    def degree(self) -> Ints:
        """The number of distinct neighbours of each node."""
        return self.start[1:] - self.start[:-1]

    @property
    def edges(self) -> Ints:
        """Each edge once, lower node first, in the order of the arcs."""
        is_ascending = self.tail < self.head
        return np.column_stack((self.tail[is_ascending], self.head[is_ascending]))


class Chains(NamedTuple):
    """Paths that cover each edge once. Chain c is ``nodes[start[c]:start[c + 1]]``, ends included."""

    start: Ints
    nodes: Ints

    @property
    def first(self) -> Ints:
        """The node at which each chain starts."""
        return self.nodes[self.start[:-1]]

    @property
    def last(self) -> Ints:
        """The node at which each chain ends."""
        return self.nodes[self.start[1:] - 1]

    @property
    def chain_indices(self) -> Ints:
        """The chain index of each entry of `nodes`."""
        return np.arange(len(self.start) - 1).repeat(self.start[1:] - self.start[:-1])

    def build_edges(self, keep: Bools) -> Ints:
        """Connect each entry of `nodes` in the mask `keep` to the next such entry of its chain."""
        nodes, chain_indices = self.nodes[keep], self.chain_indices[keep]
        edges: Ints = np.column_stack((nodes[:-1], nodes[1:]))[chain_indices[:-1] == chain_indices[1:]]
        return edges

    def accumulate_steps(self, steps: Floats) -> Floats:
        """Return the cumulative sum of `steps` within each chain; step k leads from entry k to entry k + 1."""
        return _accumulate_steps(self.start, steps)

    def compute_offsets(self, xy: Floats) -> Floats:
        """Return each entry's arc length from the start of its chain, given node positions `xy`."""
        points = xy.take(self.nodes, axis=0)
        steps = points[1:] - points[:-1]
        return self.accumulate_steps(np.sqrt(steps[:, 0] ** 2 + steps[:, 1] ** 2))

    def compute_lengths(self, xy: Floats) -> Floats:
        """Return the length of each chain, given node positions `xy`."""
        return self.compute_offsets(xy)[self.start[1:] - 1]


def build_adjacency(node_count: int, edges: Ints) -> Adjacency:
    """Group the arcs of `edges` by their tail node."""
    return Adjacency(*_build_arc_arrays(node_count, np.array(edges, order="C")))


def find_chains(arcs: Adjacency, is_end: Bools | None = None, order: Ints | None = None) -> Chains:
    """Split a graph into chains.

    Parameters
    ----------
    arcs
        The graph's adjacency.
    is_end
        A mask of the nodes at which chains end. It must include the default: all whose degree is not 2.
    order
        The order in which start nodes are visited; by default ascending. Cycles without an end node come last.

    Returns
    -------
    Chains
        Paths that cover each edge once.
    """
    return Chains(
        *_walk_chains(
            arcs,
            arcs.degree != 2 if is_end is None else is_end,
            np.arange(len(arcs.start) - 1) if order is None else order,
        )
    )


def label_components(node_count: int, edges: Ints) -> Ints:
    """Label each node with the lowest node index in its connected component."""
    return _label_components(node_count, np.array(edges, order="C"))


def group_equal_points(points: Floats) -> tuple[Ints, Ints]:
    """Label the distinct rows of an (n, 2) array in order of first appearance.

    Returns each row's label, and the index of the first row with each label.
    """
    return _group_equal_rows(np.ascontiguousarray(points + 0.0).view(np.uint64))  # Adding 0 turns -0 into 0.


def merge_duplicate_nodes(nodes: Floats, edges: Ints, keys: Floats | None = None) -> tuple[Floats, Ints]:
    """Merge nodes with equal `keys` (by default, equal positions) into the first of them."""
    labels, first_rows = group_equal_points(nodes if keys is None else keys)
    return nodes.take(first_rows, axis=0), labels[edges]


def deduplicate_edges(edges: Ints) -> Ints:
    """Remove self-loops, and each edge that duplicates an earlier one in either direction."""
    edges = edges[edges[:, 0] != edges[:, 1]]
    unique_edges: Ints = edges.take(group_equal_points(np.sort(edges, axis=1).astype(float))[1], axis=0)
    return unique_edges


def compact_arrays(nodes: Floats, edges: Ints) -> tuple[Floats, Ints]:
    """Remove self-loops, duplicate edges and isolated nodes."""
    arcs = build_adjacency(len(nodes), edges)
    is_connected = arcs.degree > 0
    return nodes[is_connected], (is_connected.cumsum() - 1)[arcs.edges]


@kernel
def _build_arc_arrays(node_count: int, edges: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    # Half-edge 2 e leaves edge e's first node and 2 e + 1 its second. Build one linked list of them per node.
    first_half_edge = np.empty(node_count, np.int64)
    last_tail = np.empty(node_count, np.int64)
    for node in range(node_count):
        first_half_edge[node] = last_tail[node] = -1
    half_edge_count = 2 * len(edges)
    next_half_edge = np.empty(half_edge_count, np.int64)
    for half_edge in range(half_edge_count - 1, -1, -1):
        node = edges[half_edge >> 1, half_edge & 1]
        next_half_edge[half_edge] = first_half_edge[node]
        first_half_edge[node] = half_edge
    start = np.empty(node_count + 1, np.int64)
    tail, head = np.empty(half_edge_count, np.int64), np.empty(half_edge_count, np.int64)
    reverse, arc_indices = np.empty(half_edge_count, np.int64), np.empty(half_edge_count, np.int64)
    arc_count = 0
    for node in range(node_count):
        start[node] = arc_count
        last_tail[node] = node
        half_edge = first_half_edge[node]
        while half_edge >= 0:
            neighbour = edges[half_edge >> 1, 1 - (half_edge & 1)]
            if last_tail[neighbour] != node:
                last_tail[neighbour] = node
                tail[arc_count], head[arc_count], arc_indices[half_edge] = node, neighbour, arc_count
                if neighbour < node:
                    reverse[arc_count] = arc_indices[half_edge ^ 1]
                    reverse[arc_indices[half_edge ^ 1]] = arc_count
                arc_count += 1
            half_edge = next_half_edge[half_edge]
    start[node_count] = arc_count
    return start, tail[:arc_count], head[:arc_count], reverse[:arc_count]


@kernel
def _walk_chains(arcs: Adjacency, is_end: Bools, order: Ints) -> tuple[Ints, Ints]:
    is_visited = np.zeros(len(arcs.head), np.int64)
    start = np.empty(len(arcs.head) // 2 + 1, np.int64)
    nodes = np.empty(len(arcs.head), np.int64)
    chain_count = entry_count = 0
    for is_cycle_pass in range(2):
        for origin in order:
            if not (is_cycle_pass or is_end[origin]):
                continue
            for first_arc in range(arcs.start[origin], arcs.start[origin + 1]):
                if is_visited[first_arc]:
                    continue
                start[chain_count], nodes[entry_count] = entry_count, origin
                chain_count += 1
                entry_count += 1
                arc = first_arc
                while True:
                    reverse_arc = arcs.reverse[arc]
                    is_visited[arc] = is_visited[reverse_arc] = 1
                    node = nodes[entry_count] = arcs.head[arc]
                    entry_count += 1
                    if is_end[node] or node == origin:
                        break
                    arc = 2 * arcs.start[node] + 1 - reverse_arc  # The other of the node's two arcs.
    start[chain_count] = entry_count
    return start[: chain_count + 1], nodes[:entry_count]


@kernel
def _accumulate_steps(start: Ints, steps: Floats) -> Floats:
    totals = np.empty(start[-1], np.float64)
    for chain in range(len(start) - 1):
        totals[start[chain]] = 0.0
        for entry in range(start[chain] + 1, start[chain + 1]):
            totals[entry] = totals[entry - 1] + steps[entry - 1]
    return totals


@internal_kernel
def _find_root(parent: Ints, node: int) -> int:
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@kernel
def _label_components(node_count: int, edges: Ints) -> Ints:
    parent = np.empty(node_count, np.int64)
    for node in range(node_count):
        parent[node] = node
    for edge in range(len(edges)):
        a, b = _find_root(parent, edges[edge, 0]), _find_root(parent, edges[edge, 1])
        if a < b:
            parent[b] = a
        else:
            parent[a] = b
    for node in range(node_count):
        parent[node] = parent[parent[node]]
    return parent


@kernel
def _group_equal_rows(bits: np.ndarray) -> tuple[Ints, Ints]:
    capacity, shift = 2, 63
    while capacity < 2 * len(bits):
        capacity, shift = 2 * capacity, shift - 1
    table = np.zeros(capacity, np.int64)  # Open addressing; each slot holds a row index plus one.
    labels, first_rows = np.empty(len(bits), np.int64), np.empty(len(bits), np.int64)
    label_count = 0
    half_width = np.uint64(32)
    for row in range(len(bits)):
        a, b = bits[row, 0], bits[row, 1]
        mixed = ((a ^ (a >> half_width)) * _HASH_MULTIPLIER) ^ b
        slot = np.int64(((mixed ^ (mixed >> half_width)) * _HASH_MULTIPLIER) >> np.uint64(shift))
        while table[slot] and (bits[table[slot] - 1, 0] != a or bits[table[slot] - 1, 1] != b):
            slot = (slot + 1) & (capacity - 1)
        if table[slot]:
            labels[row] = labels[table[slot] - 1]
        else:
            table[slot], labels[row], first_rows[label_count] = row + 1, label_count, row
            label_count += 1
    return labels, first_rows[:label_count]
