"""RoadTracer's ``.graph`` format: ``x y`` per vertex, a blank line, then ``from to`` per directed edge."""

import io
import json
import re
from pathlib import Path

import numpy as np

from roadbench._utils.typing import Floats
from roadbench.errors import FormatError
from roadbench.formats.source import GraphSource, ReadOptions
from roadbench.formats.vectors.coordinates import decode_metadata, parse_metadata, serialize_metadata
from roadbench.graph import RoadGraph
from roadbench.graph.reading import Unit
from roadbench.graph.topology import deduplicate_edges, merge_duplicate_nodes

_METADATA_PREFIX = '#{"roadbench:'


def read_roadtracer_graph(path: Path, options: ReadOptions) -> GraphSource:
    """Read the file, or VecRoad's variant with a leading id column. Vertices with equal coordinates are merged."""
    text, prefix, remainder = path.read_text(encoding="utf-8-sig").partition(_METADATA_PREFIX)
    return GraphSource(_parse_graph(text), parse_metadata(decode_metadata(prefix[1:] + remainder) if prefix else {}))


def write_roadtracer_graph(graph: RoadGraph, path: Path, unit: Unit = "m") -> None:
    """Write each edge in both directions, and integer coordinates without a decimal point, as RoadTracer requires."""
    vertices = "".join(f"{x!r} {y!r}\n" for x, y in graph.nodes.tolist()).replace(".0 ", " ").replace(".0\n", "\n")
    edges = "".join(f"{start} {end}\n{end} {start}\n" for start, end in graph.edges.tolist())
    # RoadTracer's Python reader skips a line without a space, and its Go reader a last line without a newline.
    metadata = json.dumps(serialize_metadata(graph, unit), separators=(",", ":")).replace(" ", r"\u0020")
    path.write_text(f"{vertices}\n{edges}#{metadata}", encoding="utf-8", newline="")


def _parse_graph(text: str) -> RoadGraph:
    if text.isspace():  # An empty graph still has its blank line; a zero-byte file is truncated.
        return RoadGraph()
    sections = re.split(r"\n[ \t]*\n", text.lstrip(), maxsplit=1)
    if len(sections) < 2:
        raise FormatError("no blank line separates the vertices from the edges. The file may be truncated.")
    vertices, edges = _parse_section(sections[0], "vertex"), _parse_section(sections[1], "edge")[:, -2:]
    if vertices.shape[1] == 3:
        index_by_id = {vertex_id: i for i, vertex_id in enumerate(vertices[:, 0].tolist())}
        if len(index_by_id) < len(vertices):
            raise FormatError(f"vertex ids must be unique; got {len(index_by_id)} ids for {len(vertices)} vertices.")
        if missing_ids := set(edges.ravel().tolist()) - index_by_id.keys():
            raise FormatError(f"an edge references the missing vertex id {min(missing_ids):g}.")
        edges = np.array([index_by_id[vertex_id] for vertex_id in edges.ravel().tolist()]).reshape(-1, 2)
    graph = RoadGraph(vertices[:, -2:], edges)
    nodes, merged_edges = merge_duplicate_nodes(graph.nodes, graph.edges)
    return RoadGraph(nodes, deduplicate_edges(merged_edges))


def _parse_section(text: str, section_name: str) -> Floats:
    try:
        table = np.loadtxt(io.StringIO(text), ndmin=2) if text.strip() else np.empty((0, 2))
    except ValueError as error:
        raise FormatError(f"the {section_name} section is not a numeric table ({str(error).split(';')[0]}).") from error
    if table.shape[1] not in (2, 3):
        raise FormatError(f"the {section_name} section must have 2 columns, or 3 with an id; got {table.shape[1]}.")
    return table
