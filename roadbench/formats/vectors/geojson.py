"""GeoJSON: one document, a sequence with one feature per line, or the TSV of Microsoft's RoadDetections.

GDAL is not used: it is slower on tiles, and its GeoJSON driver fetches the URL in a ``crs`` of type ``link``.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from roadbench._utils.typing import Floats, Ints
from roadbench.errors import FormatError
from roadbench.formats.metadata import GEOREFERENCE_KEY, project_to_lon_lat
from roadbench.formats.source import GraphSource, ReadOptions, StatedCoordinates
from roadbench.formats.vectors.attributes import select_features, tabulate_attributes
from roadbench.formats.vectors.coordinates import UNIT_KEY, parse_metadata, serialize_metadata
from roadbench.formats.vectors.geometries import AREA, POINT, add_counts, check_has_lines, list_edge_confidences
from roadbench.formats.vectors.road_table import RoadTable
from roadbench.graph import RoadGraph
from roadbench.graph.conversion import list_polylines
from roadbench.graph.georeference import LON_LAT
from roadbench.graph.interop import from_vertices
from roadbench.graph.reading import Unit

_KINDS = {"LineString": "line", "Point": POINT, "Polygon": AREA}
_SEPARATOR_PATTERN = re.compile(r"[\s\x1e,]*")  # RFC 8142 puts U+001E before each text.
_NO_PROPERTIES: Mapping[str, Any] = {}


def read_geojson(path: Path, options: ReadOptions) -> GraphSource:
    """Read a GeoJSON document or sequence. A zero-byte file is an empty graph, as in SpaceNet."""
    return parse_geojson(parse_json_objects(path.read_bytes()) if path.stat().st_size else [], options)


def write_geojson(graph: RoadGraph, path: Path, unit: Unit = "m") -> None:
    """Write one LineString per road: in longitude and latitude if `graph` is georeferenced, otherwise in `unit`."""
    lines = [line.tolist() for line in list_polylines(project_to_lon_lat(graph))]
    _write_features(lines, [{}] * len(lines), serialize_metadata(graph, unit, is_projected=True), path)


def write_geojson_roads(table: RoadTable, path: Path) -> None:
    """Write one LineString per road of `table`, with its attributes."""
    lines = table.split_entries(table.nodes[table.chains.nodes].tolist())
    _write_features(lines, table.list_rows(), table.metadata, path)


def _write_features(lines: list[Any], rows: list[dict[str, Any]], metadata: Mapping[str, str], path: Path) -> None:
    features = [
        {"type": "Feature", "properties": row, "geometry": {"type": "LineString", "coordinates": line}}
        for line, row in zip(lines, rows, strict=True)
    ]
    members = {**metadata, GEOREFERENCE_KEY: json.loads(metadata[GEOREFERENCE_KEY])}
    write_json_object({"type": "FeatureCollection", **members, "features": features}, path)


def parse_json_objects(content: bytes | str) -> list[dict[str, Any]]:
    """Parse one JSON object, or several in sequence or in an array."""
    from pydantic_core import from_json

    with suppress(ValueError):  # It is twice as fast, but takes only one document in UTF-8.
        if isinstance(document := from_json(content), dict):
            return [document]
    text = content if isinstance(content, str) else content.decode(json.detect_encoding(content))
    decoder, offset = json.JSONDecoder(), _skip_separators(text, 0)
    documents: list[dict[str, Any]] = []
    try:
        while offset < len(text) or not documents:
            document, offset = decoder.raw_decode(text, offset)
            items = document if isinstance(document, list) and document else [document]
            if not all(isinstance(item, dict) for item in items):
                raise FormatError(f"expected a JSON object; got {type(document).__name__}.")
            documents += items
            offset = _skip_separators(text, offset)
    except RecursionError as error:
        raise FormatError("the JSON is nested too deeply: it exceeds Python's recursion limit.") from error
    except FormatError:
        raise
    except ValueError as error:
        raise FormatError(f"the file is not valid JSON ({error}).") from error
    return documents


def write_json_object(document: dict[str, Any], path: Path) -> None:
    """Write `document` as compact JSON."""
    path.write_bytes(json.dumps(document, separators=(",", ":")).encode() + b"\n")


def parse_feature_table(lines: list[str], options: ReadOptions) -> GraphSource:
    """Parse rows of an optional country code, a tab and a GeoJSON feature. The code is the attribute ``country``."""
    features = []
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        prefix, brace, remainder = line.partition("{")
        try:
            row_features = parse_json_objects(brace + remainder)
        except FormatError as error:
            raise FormatError(f"line {line_number} must end in a GeoJSON feature: {error}") from error
        for feature in row_features:
            if prefix.strip() and isinstance(properties := feature.get("properties") or {}, dict):
                feature["properties"] = {"country": prefix.strip(), **properties}
        features += row_features
    return parse_geojson(features, options)


def parse_geojson(documents: list[dict[str, Any]], options: ReadOptions) -> GraphSource:
    """Join the lines of the GeoJSON objects `documents` at their shared vertices."""
    lines: list[Any] = []
    line_features: list[int] = []
    other_counts = Counter[str]()
    try:
        statements = {_parse_coordinates(document) for document in documents}
        features = [feature for document in documents for feature in _list_features(document)]
        columns = tabulate_attributes([item.get("properties") or _NO_PROPERTIES for item in features], options.where)
        selection = select_features(columns, len(features), options.where)
        skipped = selection.count_skipped()
        for index, feature in compress(enumerate(features), selection.is_selected) if skipped else enumerate(features):
            geometry = feature["geometry"] if feature["type"] == "Feature" else feature
            for kind, coordinates in _iterate_parts(geometry):
                if kind == "line" and len(coordinates) > 1:
                    lines.append(coordinates)
                    line_features.append(index)
                elif coordinates or kind == AREA:
                    other_counts[POINT if kind == "line" else kind] += 1
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(f"the file is not valid GeoJSON ({type(error).__name__}: {error}).") from error
    if len(statements) > 1:
        raise FormatError("the objects of the GeoJSON sequence state different coordinate systems.")
    vertices, line_indices = _concatenate_lines(lines)
    graph = from_vertices(vertices, line_indices)
    confidences = list_edge_confidences(graph, vertices, line_indices, line_features, selection)
    check_has_lines(graph, other_counts, skipped)
    stated = statements.pop() if statements else StatedCoordinates()
    return GraphSource(graph, stated, add_counts(skipped, other_counts), selection.description, confidences)


def parse_crs_member(member: Any) -> Any:
    """Return the CRS that a ``crs`` member names, in the form of the 2008 specification or as a plain value."""
    if not isinstance(member, dict) or not isinstance(properties := member.get("properties"), dict):
        return member
    if crs := properties.get("name") or properties.get("code") or properties.get("urn"):
        return crs
    raise FormatError('the "crs" member must have a "name", such as "EPSG:32618". Links are not followed.')


def _skip_separators(text: str, offset: int) -> int:
    match = _SEPARATOR_PATTERN.match(text, offset)
    return match.end() if match else offset


def _parse_coordinates(document: dict[str, Any]) -> StatedCoordinates:
    if crs := parse_crs_member(document.get("crs")):
        return parse_metadata(document, crs)
    if GEOREFERENCE_KEY in document or UNIT_KEY in document:
        return parse_metadata(document, document.get(GEOREFERENCE_KEY) and LON_LAT)
    return StatedCoordinates(crs=LON_LAT, is_crs_implied=True)


def _list_features(document: dict[str, Any]) -> list[dict[str, Any]]:
    """List the features of a collection. A single feature or geometry is its own list."""
    if document["type"] != "FeatureCollection":
        return [document]
    return [feature for child in document["features"] if child is not None for feature in _list_features(child)]


def _iterate_parts(geometry: dict[str, Any] | None) -> Iterator[tuple[str, Any]]:
    """Yield the kind and the coordinates of each single part of `geometry`."""
    if geometry is None:
        return
    type_name = geometry["type"]
    if type_name in _KINDS:
        yield _KINDS[type_name], geometry["coordinates"]
    elif type_name == "GeometryCollection":
        for child in geometry["geometries"]:
            yield from _iterate_parts(child)
    elif kind := _KINDS.get(type_name.removeprefix("Multi")):
        yield from ((kind, part) for part in geometry["coordinates"])
    else:
        raise FormatError(f"GeoJSON has no type {type_name!r}. Type names are case-sensitive.")


def _concatenate_lines(lines: list[list[list[float]]]) -> tuple[Floats, Ints]:
    """Return the vertices of `lines` without elevations, and the line index of each."""
    try:
        positions = [*chain.from_iterable(lines)]
        if {*map(type, positions)} - {list}:
            raise TypeError("a position is not a list")
        pairs = positions if {*map(len, positions)} == {2} else [position[:2] for position in positions]
        coordinates = np.fromiter(chain.from_iterable(pairs), float)
        line_indices = np.arange(len(lines)).repeat([len(line) for line in lines])
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"line coordinates must be a list of (x, y) numbers ({error}).") from error
    if len(coordinates) != 2 * len(pairs):
        raise FormatError(f"each position must be two numbers; got {len(coordinates)} for {len(pairs)} positions.")
    return coordinates.reshape(-1, 2), line_indices
