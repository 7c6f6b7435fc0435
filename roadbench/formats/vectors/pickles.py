"""Pickles: Sat2Graph's ``{(row, column): [(row, column), ...]}``, or a NetworkX graph."""

import json
import pickle
import re
import struct
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from roadbench.errors import FormatError, GraphError
from roadbench.formats.source import GraphSource, ReadOptions
from roadbench.formats.vectors.coordinates import decode_metadata, parse_metadata, serialize_metadata
from roadbench.formats.vectors.networks import Edge, parse_network
from roadbench.formats.vectors.unpickling import Placeholder, unpickle
from roadbench.graph import RoadGraph
from roadbench.graph.reading import Unit
from roadbench.graph.topology import build_adjacency, deduplicate_edges, merge_duplicate_nodes

_EXPECTED_STRUCTURE = "expected a dict from (row, column) to a list of (row, column), or a NetworkX graph"
_PICKLE_PROTOCOL = 2  # The highest that Python 2 reads.
_HEADER = pickle.PROTO + bytes([_PICKLE_PROTOCOL])
_METADATA_PATTERN = re.compile(re.escape(_HEADER + pickle.BINUNICODE) + rb'(.{4})(?=\{"roadbench:)', re.DOTALL)
_WKB_LINE_PATTERN = re.compile(rb"\x01\x02\0\0.|\0.\0\0\x02", re.DOTALL)  # Either byte order, with any flags.
_GEOMETRY_KEYS = ("geometry", "geometry_pix", "pts")
_MAX_EXPANSION = 4  # An edge's attributes are shared by its two directions, and its geometry by its reverse edge.


def read_pickle(path: Path, options: ReadOptions) -> GraphSource:
    """Read an adjacency dict or a NetworkX graph. Nodes are ordered as its keys, and edges by first occurrence."""
    content = path.read_bytes()
    root = unpickle(content)
    if isinstance(root, Placeholder) and root.name.startswith("networkx"):
        try:
            return _parse_networkx(root, len(content), options)
        except (FormatError, GraphError):
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise FormatError(f"the NetworkX graph is corrupt ({type(error).__name__}: {error}).") from error
    metadata = {}
    if match := _METADATA_PATTERN.match(content):
        metadata = decode_metadata(content[match.end() : match.end() + int.from_bytes(match[1], "little")])
    return GraphSource(_parse_adjacency(root, len(content)), parse_metadata(metadata))


def write_pickle(graph: RoadGraph, path: Path, unit: Unit = "m") -> None:
    """Write an adjacency dict. Nodes with equal coordinates are merged."""
    nodes, edges = merge_duplicate_nodes(graph.nodes, graph.edges)
    points, arcs = [(y, x) for x, y in nodes.tolist()], build_adjacency(len(nodes), edges)
    neighbour_indices = np.split(arcs.head, arcs.start[1:-1])
    adjacency = {point: [points[i] for i in indices] for point, indices in zip(points, neighbour_indices, strict=False)}
    # The metadata is a string that the pickle pushes and pops, so `pickle.load` returns the plain dict.
    metadata = json.dumps(serialize_metadata(graph, unit)).encode()
    prefix = _HEADER + pickle.BINUNICODE + struct.pack("<I", len(metadata)) + metadata + pickle.POP
    path.write_bytes(prefix + pickle.dumps(adjacency, _PICKLE_PROTOCOL).removeprefix(_HEADER))


def _parse_adjacency(adjacency: Any, size_bytes: int) -> RoadGraph:
    _check_types([adjacency], {dict}, "the top-level object")
    _check_types(adjacency.values(), {list, tuple, set}, "a neighbour list")
    degrees = [len(neighbours) for neighbours in adjacency.values()]
    _check_expansion(sum(degrees), size_bytes)
    points = [*adjacency, *chain.from_iterable(adjacency.values())]
    _check_types(points, {tuple, list}, "a node")
    if invalid_lengths := {*map(len, points)} - {2}:
        raise FormatError(f"{_EXPECTED_STRUCTURE}; a node has {min(invalid_lengths)} coordinates.")
    coordinates = [*chain.from_iterable(points)]
    _check_types(coordinates, {int, float}, "a coordinate")
    edges = np.column_stack((np.arange(len(degrees)).repeat(degrees), np.arange(len(degrees), len(points))))
    row_col = RoadGraph(np.array(coordinates).reshape(-1, 2)).nodes  # The constructor validates the values.
    nodes, edges = merge_duplicate_nodes(row_col[:, ::-1], edges)
    return RoadGraph(nodes, deduplicate_edges(edges))


def _parse_networkx(network: Placeholder, size_bytes: int, options: ReadOptions) -> GraphSource:
    """Convert the instance dict of a NetworkX graph. Before NetworkX 2, its keys had no underscore."""
    state = network.state
    nodes, adjacency = (state[key] if key in state else state[key[1:]] for key in ("_node", "_adj"))
    class_name = network.name.rpartition(".")[2]
    edges: list[Edge] = []
    visited_nodes, item_count = set(), 0
    for source, neighbours in adjacency.items():
        for target, value in neighbours.items():
            item_count += 1
            if "Di" not in class_name and target in visited_nodes:  # An undirected edge is listed at both ends.
                continue
            for attributes in value.values() if "Multi" in class_name else [value]:
                geometries = {key: attributes[key] for key in _GEOMETRY_KEYS if attributes.get(key) is not None}
                geometries = {key: _unwrap_geometry(geometry) for key, geometry in geometries.items()}
                item_count += 1 + len(attributes) + sum(map(len, geometries.values()))
                _check_expansion(item_count // _MAX_EXPANSION, size_bytes)
                edges.append((source, target, attributes | {key: _decode_wkb(g) for key, g in geometries.items()}))
        _check_expansion(item_count // _MAX_EXPANSION, size_bytes)
        visited_nodes.add(source)
    metadata = dict(state["graph"])
    if isinstance(crs := metadata.get("crs"), Placeholder):
        metadata["crs"] = crs.state["srs"]
    return parse_network(nodes, edges, metadata, options)


def _unwrap_geometry(geometry: Any) -> Any:
    """Return the WKB of a Shapely placeholder, and any other `geometry` unchanged."""
    if not isinstance(geometry, Placeholder):
        return geometry
    wkb = geometry.arguments[0] if geometry.arguments else geometry.state  # Shapely 1 stores it as the state.
    return wkb.encode("latin1") if isinstance(wkb, str) else wkb


def _decode_wkb(geometry: Any) -> Any:
    import shapely

    if not isinstance(geometry, bytes):
        return geometry
    # Only lines reach GEOS, whose parser has no recursion limit for nested collections.
    line = shapely.from_wkb(geometry, on_invalid="ignore") if _WKB_LINE_PATTERN.match(geometry) else None
    if line is None:
        raise FormatError("edge geometry must be a valid LineString.")
    return line


def _check_expansion(item_count: int, size_bytes: int) -> None:
    """Raise if the memo has shared one container so often that the graph's size is quadratic in the file's."""
    if item_count > size_bytes:
        raise FormatError(
            f"{size_bytes:,} bytes expand to {item_count:,} edges by repeating one neighbour list, "
            "which is not a road graph."
        )


def _check_types(values: Iterable[object], allowed_types: set[type], role: str) -> None:
    """Raise if the exact type of any of `values` is not in `allowed_types`."""
    if invalid_types := {*map(type, values)} - allowed_types:
        type_name = min(invalid_type.__name__ for invalid_type in invalid_types)
        raise FormatError(f"{_EXPECTED_STRUCTURE}; {role} has type {type_name}.")
