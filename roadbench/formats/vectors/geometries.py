"""The rule that all formats share for geometry types: lines are roads, and points and areas are counted."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from roadbench._utils.typing import Floats, Ints
from roadbench.errors import FormatError
from roadbench.formats.source import GraphSource, StatedCoordinates
from roadbench.formats.vectors.attributes import Selection
from roadbench.graph import RoadGraph
from roadbench.graph.interop import from_vertices
from roadbench.graph.topology import group_equal_points

POINT, AREA = "point", "area"

_KINDS_BY_DIMENSION = {0: POINT, 2: AREA}
_MAX_COLLECTION_COUNT = 32
_SIMPLE_TYPE_PATTERN = re.compile(r"(?:MULTI)?(?:LINESTRING|POINT|POLYGON)|LINEARRING", re.IGNORECASE)
_SINGLE_VERTEX_PATTERN = re.compile(r"LINESTRING([ ZM]*\([^(),]+\))", re.IGNORECASE)


def parse_wkt(texts: Sequence[str]) -> Any:
    """Return an array of Shapely geometries, with None for each invalid text. A line of one vertex is a point."""
    import shapely

    safe_texts = [text if _SIMPLE_TYPE_PATTERN.match(text) or _is_shallow_collection(text) else None for text in texts]
    with np.errstate(invalid="ignore", over="ignore"):
        shapes = shapely.from_wkt(np.array(safe_texts, object), on_invalid="ignore")
        for index, shape in enumerate(shapes):
            if shape is None and (match := _SINGLE_VERTEX_PATTERN.fullmatch(texts[index])):
                shapes[index] = shapely.from_wkt(f"POINT{match[1]}", on_invalid="ignore")
    return shapes


def build_source(
    shapes: Any, selection: Selection, stated: StatedCoordinates, description: str = "", *, requires_lines: bool = True
) -> GraphSource:
    """Join the selected lines among `shapes` at their shared vertices.

    Parameters
    ----------
    shapes
        An array with one Shapely geometry or None per feature.
    selection
        The result of `select_features`.
    stated, description
        As in `GraphSource`.
    requires_lines
        Whether to apply `check_has_lines`.
    """
    import shapely

    skipped = selection.count_skipped()
    other_counts: dict[str, int] = {}
    parts = shapes[selection.is_selected] if skipped else shapes
    features = np.flatnonzero(selection.is_selected) if skipped else np.arange(len(shapes))
    if any(type(part) is not shapely.LineString for part in parts):
        while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
            parts, indices = shapely.get_parts(parts, return_index=True)
            features = features[indices]
        dimensions = np.where(shapely.is_empty(parts), -1, shapely.get_dimensions(parts))
        other_counts = Counter(_KINDS_BY_DIMENSION[item] for item in dimensions[np.isin(dimensions, (0, 2))].tolist())
        parts, features = parts[dimensions == 1], features[dimensions == 1]
    vertices, line_indices = shapely.get_coordinates(parts, return_index=True)
    graph = from_vertices(vertices, line_indices)
    confidences = list_edge_confidences(graph, vertices, line_indices, features, selection)
    if requires_lines:
        check_has_lines(graph, other_counts, skipped)
    descriptions = filter(None, (description, selection.description))
    return GraphSource(graph, stated, add_counts(skipped, other_counts), "; ".join(descriptions), confidences)


def list_edge_confidences(
    graph: RoadGraph, vertices: Floats, line_indices: Ints, features: Sequence[int] | Ints, selection: Selection
) -> Floats | None:
    """Return `GraphSource.confidences` for the result of `from_vertices`. Line k is part of feature ``features[k]``."""
    if selection.confidences is None or graph.is_empty:
        return None
    tails = np.flatnonzero(line_indices[1:] == line_indices[:-1])
    vertex_nodes = group_equal_points(np.concatenate((graph.nodes, vertices)))[0][len(graph.nodes) :]
    edges = np.concatenate((np.column_stack((vertex_nodes[tails], vertex_nodes[tails + 1])), graph.edges))
    labels, first_rows = group_equal_points(np.sort(edges, axis=1).astype(float))
    edge_features: Ints = np.take(features, line_indices[tails[first_rows[labels[len(tails) :]]]])
    return selection.confidences[edge_features]


def add_counts(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    """Return the sum of two counts by reason, without zeros."""
    return dict(Counter(first) + Counter(second)) if second else dict(first)


def check_has_lines(graph: RoadGraph, other_counts: Mapping[str, int], skipped: Mapping[str, int]) -> None:
    """Raise if a file has only points, or areas that no tag excludes: they may be its roads in another form.

    `other_counts` counts those features, and `skipped` the ones that their attributes exclude.
    """
    if graph.is_empty and (AREA in other_counts or (other_counts and not skipped)):
        counts = " and ".join(f"{count:,} {kind}{'s' * (count > 1)}" for kind, count in other_counts.items())
        raise FormatError(f"expected road centrelines (LineString); got only {counts}.")


def _is_shallow_collection(text: str) -> bool:
    """Return whether `text` is a collection that is safe for GEOS, whose parser has no recursion limit."""
    text = text.upper()
    has_other_nesting = "CURVE" in text or "SURFACE" in text or "CIRCULAR" in text
    return text.startswith("GEOMETRYC") and text.count("COLLECTION") <= _MAX_COLLECTION_COUNT and not has_other_nesting
