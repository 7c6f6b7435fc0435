"""The georeference of a graph file: its serialization, and the coordinate conversions that it defines."""

import json
from dataclasses import asdict
from typing import Any

from roadbench.errors import FormatError
from roadbench.graph import Georeference, RoadGraph

GEOREFERENCE_KEY = "roadbench:georeference"
"""The metadata key that restores a graph's frame on reading. Its value is null for a graph with no georeference."""


def serialize_georeference(graph: RoadGraph) -> dict[str, Any] | None:
    """Return the fields of `graph.georeference`, or None if there is none."""
    return None if graph.georeference is None else asdict(graph.georeference)


def parse_georeference(fields: Any) -> Georeference | None:
    """Invert `serialize_georeference`."""
    try:
        return None if fields is None else Georeference(**fields)
    except (TypeError, ValueError) as error:
        raise FormatError(f'"georeference" must have a valid "crs" and "transform" ({error}).') from error


def serialize_georeference_json(graph: RoadGraph) -> str:
    """Return `graph.georeference` as JSON, for formats whose metadata values are strings."""
    return json.dumps(serialize_georeference(graph))


def parse_georeference_json(text: object) -> Georeference | None:
    """Invert `serialize_georeference_json`. Return None if `text` is None or empty."""
    try:
        return parse_georeference(json.loads(str(text or "null")))
    except (json.JSONDecodeError, RecursionError) as error:
        raise FormatError(f"the value of {GEOREFERENCE_KEY} is not valid JSON ({error}).") from error


def project_to_lon_lat(graph: RoadGraph) -> RoadGraph:
    """Project nodes to longitude and latitude. A graph with no georeference is returned unchanged."""
    return graph if graph.georeference is None else RoadGraph(graph.georeference.to_crs(graph.nodes), graph.edges)
