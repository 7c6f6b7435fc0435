"""A ``.json`` file: node and edge lists, NetworkX's node-link data, or GeoJSON."""

from pathlib import Path
from typing import Any

from roadbench.errors import FormatError, format_truncated_list
from roadbench.formats.metadata import GEOREFERENCE_KEY, serialize_georeference
from roadbench.formats.source import GraphSource, ReadOptions
from roadbench.formats.vectors.coordinates import UNIT_KEY, parse_metadata
from roadbench.formats.vectors.geojson import parse_crs_member, parse_geojson, parse_json_objects, write_json_object
from roadbench.formats.vectors.networks import parse_network
from roadbench.graph import RoadGraph
from roadbench.graph.reading import Unit


def read_json(path: Path, options: ReadOptions) -> GraphSource:
    """Read ``{"nodes": [[x, y]], "edges": [[i, j]]}``, node-link data, or GeoJSON."""
    document, *other_documents = parse_json_objects(path.read_bytes())
    fields = {key.lower(): value for key, value in document.items()}
    if "nodes" not in fields and "type" in document:
        return parse_geojson([document, *other_documents], options)
    nodes, edges = fields.get("nodes"), fields.get("edges", fields.get("links"))
    if nodes is None or edges is None:
        keys = format_truncated_list(map(repr, document)) or "none"
        raise FormatError(f'expected the keys "nodes" and "edges"; got {keys}.')
    if other_documents:
        raise FormatError(f"expected one graph; got {len(other_documents) + 1} JSON objects.")
    crs = parse_crs_member(fields.get("crs"))
    if isinstance(nodes, list) and nodes and isinstance(nodes[0], dict):
        return _parse_node_link(nodes, edges, fields.get("graph"), crs, options)
    if fields.get("georeference") is not None:
        fields[GEOREFERENCE_KEY] = fields["georeference"]
    return GraphSource(RoadGraph(nodes, edges), parse_metadata(fields, crs))


def write_json(graph: RoadGraph, path: Path, unit: Unit = "m") -> None:
    """Write the node and edge lists losslessly."""
    document: dict[str, Any] = {"nodes": graph.nodes.tolist(), "edges": graph.edges.tolist()}
    if graph.georeference is not None and unit == "m":
        document["georeference"] = serialize_georeference(graph)
    write_json_object(document | {UNIT_KEY: unit or "unknown"}, path)


def _parse_node_link(nodes: Any, edges: Any, metadata: Any, crs: Any, options: ReadOptions) -> GraphSource:
    """Parse the result of ``networkx.node_link_data``. An edge may also be a pair of node ids."""
    try:
        nodes_by_id = {_to_node_id(node.get("id", index)): node for index, node in enumerate(nodes)}
        links = [edge if isinstance(edge, dict) else {"source": edge[0], "target": edge[1]} for edge in edges]
        edge_list = [(_to_node_id(link.pop("source")), _to_node_id(link.pop("target")), link) for link in links]
        metadata = {"crs": crs, **dict(metadata or {})}
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise FormatError(f"the file is not valid node-link data ({type(error).__name__}: {error}).") from error
    if len(nodes_by_id) < len(nodes):
        raise FormatError(f"node ids must be unique; got {len(nodes_by_id)} ids for {len(nodes)} nodes.")
    return parse_network(nodes_by_id, edge_list, metadata, options)


def _to_node_id(value: Any) -> Any:
    node_id = tuple(value) if isinstance(value, list) else value  # JSON stores a tuple as a list.
    hash(node_id)  # Raises TypeError for an object or a nested list.
    return node_id
