"""Conversion between node and edge arrays and NetworkX graphs or polylines."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from roadbench._utils.tensors import convert_nested_tensors
from roadbench._utils.typing import Floats, Ints
from roadbench.errors import GraphError
from roadbench.graph.base import BaseGraph
from roadbench.graph.topology import build_adjacency, deduplicate_edges, find_chains, merge_duplicate_nodes

if TYPE_CHECKING:
    import networkx as nx

Road = tuple[Hashable, Hashable, list[tuple[float, float]]]
"""The ids of a road's end nodes, and its polyline in either direction, or an empty list if it is straight."""


def parse_networkx(graph: "nx.Graph") -> tuple[ArrayLike, ArrayLike]:
    """Return the nodes and edges for `RoadGraph.from_networkx`."""
    positions = {node: _get_node_position(node, attributes) for node, attributes in graph.nodes(data=True)}
    roads = [
        (source, target, [] if geometry is None else [point[:2] for point in geometry.coords])
        for source, target, geometry in graph.edges(data="geometry")
    ]
    return join_roads(positions, roads)


def join_roads(positions: Mapping[Hashable, Any], roads: Iterable[Road]) -> tuple[ArrayLike, ArrayLike]:
    """Return the nodes and edges of `roads` between the nodes at `positions`. A road listed both ways counts once."""
    node_indices, nodes = {node: index for index, node in enumerate(positions)}, list(positions.values())
    edges: list[tuple[int, int]] = []
    visited_roads = set()
    for source, target, line in roads:
        a, b = node_indices[source], node_indices[target]
        is_reversed = line and math.dist(line[0], nodes[a]) > math.dist(line[-1], nodes[a])
        interior = tuple(line[-2:0:-1] if is_reversed else line[1:-1])
        if (a, b, interior) not in visited_roads:
            visited_roads.update({(a, b, interior), (b, a, interior[::-1])})
            edges += pairwise([a, *range(len(nodes), len(nodes) + len(interior)), b])
            nodes += interior
    return nodes, edges


def get_networkx_crs(graph: "nx.Graph") -> str | None:
    """Return the graph attribute ``crs`` as text. Older OSMnx stores a dict of PROJ parameters."""
    crs = graph.graph.get("crs")
    if isinstance(crs, Mapping):
        return format_proj_parameters(crs) or None
    return str(crs) if crs else None


def format_proj_parameters(parameters: Mapping[Any, Any]) -> str:
    """Return the CRS that ``init`` names in `parameters`, or else their PROJ string."""
    items = ((key, value) for key, value in parameters.items() if value is not False)
    return str(parameters.get("init") or " ".join(f"+{k}" if value is True else f"+{k}={value}" for k, value in items))


def _get_node_position(node: Hashable, attributes: Mapping[str, Any]) -> Any:
    if "x" in attributes and "y" in attributes:
        return attributes["x"], attributes["y"]
    if "pos" in attributes:
        return attributes["pos"]
    if isinstance(node, tuple) and len(node) == 2:
        return node
    raise GraphError(f"NetworkX node {node!r} has no position. Give each node `x` and `y`, or `pos`.")


def build_networkx(graph: BaseGraph) -> "nx.Graph":
    """Build the result of `RoadGraph.to_networkx`."""
    import networkx as nx

    result = nx.Graph()
    result.add_nodes_from((k, {"x": x, "y": y, "pos": (x, y)}) for k, (x, y) in enumerate(graph.nodes.tolist()))
    lengths_m = graph.edge_lengths_m.tolist()
    result.add_edges_from((u, v, {"length": lengths_m[k]}) for k, (u, v) in enumerate(graph.edges.tolist()))
    return result


def parse_linestrings(lines: Iterable[Any]) -> tuple[ArrayLike, ArrayLike]:
    """Return the nodes and edges for `RoadGraph.from_linestrings`."""
    parts = [part for part in _iter_vertex_arrays([lines] if hasattr(lines, "geom_type") else lines) if len(part) > 1]
    if not parts:
        return (), ()
    return join_polylines(np.concatenate(parts), np.arange(len(parts)).repeat([len(part) for part in parts]))


def join_polylines(vertices: Floats, line_indices: Ints) -> tuple[ArrayLike, ArrayLike]:
    """Return the nodes and edges of concatenated polylines, where ``vertices[k]`` is on line ``line_indices[k]``."""
    if not len(tails := np.flatnonzero(line_indices[1:] == line_indices[:-1])):
        return (), ()
    nodes, edges = merge_duplicate_nodes(vertices, np.column_stack((tails, tails + 1)))
    return nodes, deduplicate_edges(edges)


def _iter_vertex_arrays(lines: Iterable[Any]) -> Iterator[Floats]:
    """Yield the (n, 2) vertices of each non-empty line, flattening collections."""
    for line in lines:
        if hasattr(line, "geoms"):
            yield from _iter_vertex_arrays(line.geoms)
            continue
        if getattr(line, "geom_type", "LineString") not in ("LineString", "LinearRing"):
            raise GraphError(f"Roads must be lines, not a {line.geom_type}.")
        try:
            vertices = np.asarray(convert_nested_tensors(getattr(line, "coords", line)), dtype=float)
        except (ValueError, TypeError) as error:
            raise GraphError(f"Each of lines must be a list of (x, y) numbers: {error}.") from error
        if vertices.size:
            if vertices.ndim != 2 or vertices.shape[1] < 2:
                raise GraphError(f"Each of lines must be a list of (x, y); got an array of shape {vertices.shape}.")
            yield vertices[:, :2]


def list_polylines(graph: BaseGraph) -> list[Floats]:
    """List the vertices of each road between junctions or dead ends."""
    chains = find_chains(build_adjacency(len(graph.nodes), graph.edges))
    vertices = graph.nodes[chains.nodes]
    return [vertices[start:stop] for start, stop in pairwise(chains.start.tolist())]
