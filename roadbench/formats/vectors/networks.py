"""The attribute conventions of NetworkX graphs, which GraphML, node-link JSON and pickles share."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from roadbench.errors import FormatError
from roadbench.formats.metadata import GEOREFERENCE_KEY
from roadbench.formats.source import GraphSource, ReadOptions, StatedCoordinates
from roadbench.formats.vectors.attributes import select_features, tabulate_attributes
from roadbench.formats.vectors.coordinates import parse_metadata
from roadbench.formats.vectors.geometries import parse_wkt
from roadbench.graph import RoadGraph
from roadbench.graph.conversion import join_roads
from roadbench.graph.georeference import LON_LAT

Attributes = Mapping[Any, Any]
Edge = tuple[Hashable, Hashable, Attributes]

_MAX_EXCERPT_CHARACTERS = 40
_STRUCTURAL_KEYS = ("geometry", "geometry_pix", "pts", "key")
"""Edge attributes that a filter does not see."""


@dataclass(frozen=True)
class _Convention:
    """Where a producer stores positions.

    Attributes
    ----------
    position_keys
        The node attributes: one per axis, one for the pair, or none if the node's id is its position.
    geometry_key
        The edge attribute that holds a polyline in the same coordinates.
    axis_step
        -1 for (row, column) order.
    """

    position_keys: tuple[str, ...]
    geometry_key: str = "geometry"
    axis_step: int = 1
    is_pixels: bool = False
    crs: str | None = None


# The first whose attributes the first node has applies.
_CONVENTIONS = (
    _Convention(("x_pix", "y_pix"), "geometry_pix", is_pixels=True),  # CRESI
    _Convention(("x", "y")),
    _Convention(("X", "Y")),
    _Convention(("pos",)),
    _Convention(("o",), "pts", axis_step=-1, is_pixels=True),  # sknw
    _Convention(("lon", "lat"), crs=LON_LAT),
    _Convention(("longitude", "latitude"), crs=LON_LAT),
    _Convention(()),
)


def parse_network(
    nodes: Mapping[Hashable, Attributes], edges: Sequence[Edge], metadata: Attributes, options: ReadOptions
) -> GraphSource:
    """Convert the content of a NetworkX graph, keeping the order of its nodes and edges.

    Parameters
    ----------
    nodes, edges, metadata
        The attributes of each node by id, the (source, target, attributes) of each edge, and the graph's attributes.
    options
        Its `where` filters the edges.
    """
    convention, positions = _parse_nodes(nodes)
    # The edge attributes in roadbench's own output exist only for OSMnx.
    rows = [] if GEOREFERENCE_KEY in metadata and not any("highway" in edge[2] for edge in edges) else edges
    columns = tabulate_attributes([attributes for *_, attributes in rows], options.where)
    columns = {name: values for name, values in columns.items() if name not in _STRUCTURAL_KEYS}
    selection = select_features(columns, len(edges), options.where)
    endpoint_ids = {node for edge in edges for node in edge[:2]}
    if missing_ids := endpoint_ids - positions.keys():
        raise FormatError(f"an edge references the missing node {min(map(repr, missing_ids))}.")
    if skipped := selection.count_skipped():
        edges = list(compress(edges, selection.is_selected))
        for node in endpoint_ids.difference(node for edge in edges for node in edge[:2]):
            del positions[node]
    polylines = _parse_polylines([attributes.get(convention.geometry_key) for *_, attributes in edges], convention)
    roads = [(source, target, line) for (source, target, _), line in zip(edges, polylines, strict=True)]
    graph = RoadGraph(*join_roads(positions, roads))
    if convention.is_pixels:
        stated = StatedCoordinates(unit="px")
    else:
        stated = parse_metadata(metadata, convention.crs or metadata.get("crs"))
    return GraphSource(graph, stated, skipped, selection.description)


def _parse_nodes(nodes: Mapping[Hashable, Attributes]) -> tuple[_Convention, dict[Hashable, tuple[float, float]]]:
    first_keys = next(iter(nodes.values()), {})
    convention = next(item for item in _CONVENTIONS if all(key in first_keys for key in item.position_keys))
    keys, positions = convention.position_keys, {}
    for node, attributes in nodes.items():
        try:
            values: Any = [attributes[key] for key in keys] or [node]
            pair = values if len(values) == 2 else values[0]
            if isinstance(pair, str):  # GraphML has only scalars, so a pair is stored as its text.
                pair = pair.strip("([ ])").replace(",", " ").split()
            x, y = pair[:2][:: convention.axis_step]
            positions[node] = float(x), float(y)
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            expected = " and ".join(keys) or "x and y, or pos"
            raise FormatError(f"node {node!r} is missing a numeric position. Give every node {expected}.") from error
    return convention, positions


def _parse_polylines(geometries: list[Any], convention: _Convention) -> list[list[tuple[float, float]]]:
    """Return the vertices of each of `geometries`: None, WKT, a Shapely or GeoJSON line, or a list of pairs."""
    import shapely

    shapes = iter(parse_wkt([item.strip() for item in geometries if isinstance(item, str) and item]))
    polylines: list[list[tuple[float, float]]] = [[]] * len(geometries)
    for index, geometry in compress(enumerate(geometries), geometries):
        vertices = next(shapes) if isinstance(geometry, str) else geometry
        if isinstance(vertices, shapely.LineString):
            vertices = shapely.get_coordinates(vertices).tolist()
        try:
            vertices = vertices["coordinates"] if isinstance(vertices, dict) else vertices
            polylines[index] = [(float(x), float(y)) for x, y in (v[:2][:: convention.axis_step] for v in vertices)]
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            found = repr(geometry[:_MAX_EXCERPT_CHARACTERS]) if isinstance(geometry, str) else type(geometry).__name__
            raise FormatError(f"edge {convention.geometry_key} must be a LINESTRING; got {found}.") from error
    return polylines
