"""What a vector file states about its coordinates: its CRS, and the metadata that roadbench stores in its output."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from roadbench.errors import FormatError
from roadbench.formats.metadata import GEOREFERENCE_KEY, parse_georeference, serialize_georeference
from roadbench.formats.source import StatedCoordinates
from roadbench.graph import RoadGraph
from roadbench.graph.conversion import format_proj_parameters
from roadbench.graph.georeference import LON_LAT
from roadbench.graph.reading import Unit

UNIT_KEY = "roadbench:unit"
FOOTPRINT_KEY = "roadbench:footprint"

_UNITS: dict[str, Unit] = {"m": "m", "px": "px", "unknown": None}
_LON_LAT_PATTERN = re.compile(r"(?:.*\W)?(?:CRS84|EPSG[:/][\d.:/]*(?<![\d.])4326)", re.IGNORECASE)
_MAX_CRS_CHARACTERS = 2**14


def serialize_metadata(graph: RoadGraph, unit: Unit, *, is_projected: bool = False) -> dict[str, str]:
    """Return the metadata from which `parse_metadata` restores the unit and the frame of `graph`.

    Parameters
    ----------
    graph, unit
        The graph, and the unit of its nodes.
    is_projected
        Whether the file stores a georeferenced graph in longitude and latitude. If not, the frame is kept only for
        metres, because a stored frame implies them.
    """
    frame = serialize_georeference(graph) if is_projected or unit == "m" else None
    return {GEOREFERENCE_KEY: json.dumps(frame, separators=(",", ":")), UNIT_KEY: unit or "unknown"}


def parse_metadata(metadata: Mapping[Any, Any], crs: object = None) -> StatedCoordinates:
    """Combine a file's `metadata`, which other tools' files lack, with its declared `crs`."""
    fields = metadata.get(GEOREFERENCE_KEY)
    frame = parse_georeference(decode_metadata(fields or "null") if isinstance(fields, str) else fields)
    if not isinstance(footprint_wkt := metadata.get(FOOTPRINT_KEY), str | None):
        raise FormatError(f"{FOOTPRINT_KEY} must be WKT text; got {type(footprint_wkt).__name__}.")
    if crs:
        return StatedCoordinates(crs=normalize_crs(crs), frame=frame, footprint_wkt=footprint_wkt)
    # Files that have only the georeference key predate the unit key, and are in metres.
    unit = metadata.get(UNIT_KEY, "m" if GEOREFERENCE_KEY in metadata else "unknown")
    if not isinstance(unit, str) or unit not in _UNITS:
        raise FormatError(f"{UNIT_KEY} must be one of {', '.join(_UNITS)}.")
    return StatedCoordinates(unit=_UNITS[unit], frame=frame, footprint_wkt=footprint_wkt)


def decode_metadata(text: str | bytes) -> Any:
    """Parse the JSON `text` of roadbench's metadata."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the value of {GEOREFERENCE_KEY} is not valid JSON ({error}).") from error


def normalize_crs(crs: object) -> str:
    """Convert a CRS name, an EPSG code, or older OSMnx's dict of PROJ parameters (or its ``repr``) to a string."""
    if isinstance(crs, str) and re.match(r"\s*\{\s*u?'", crs):
        try:
            crs = ast.literal_eval(crs.strip()[:_MAX_CRS_CHARACTERS])
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            raise FormatError(f"the crs is not a valid dict of PROJ parameters ({error}).") from error
    if isinstance(crs, dict) and all(isinstance(value, str | int | float) for value in crs.values()):
        crs = format_proj_parameters(crs)
    if not isinstance(crs, str | int):
        raise FormatError(f"the crs must be a name, an EPSG code or PROJ parameters; got {type(crs).__name__}.")
    text = str(crs).strip()
    if match := re.fullmatch(r"(?:(?:\+init=)?epsg:)?(\d+)(?: \+(?:no_defs|type=crs))*", text, re.IGNORECASE):
        text = f"EPSG:{match[1]}"
    return LON_LAT if _LON_LAT_PATTERN.fullmatch(text[:_MAX_CRS_CHARACTERS]) else text
