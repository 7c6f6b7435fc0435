"""Areas of interest: the polygons of a vector file, or the bounds of an OpenStreetMap extract."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from roadbench.errors import FormatError, format_truncated_list
from roadbench.formats.registry import MAX_FILE_BYTES
from roadbench.formats.vectors.gdal_layers import (
    FLATGEOBUF_SIGNATURE,
    SHAPEFILE_SIGNATURE,
    check_signature,
    open_with_gdal,
)
from roadbench.formats.vectors.geojson import parse_crs_member, parse_json_objects
from roadbench.formats.vectors.geopackage import SQLITE_SIGNATURE, list_layers
from roadbench.graph.georeference import LON_LAT

_GDAL_FORMATS = {
    ".shp": ("a shapefile", SHAPEFILE_SIGNATURE),
    ".fgb": ("FlatGeobuf", FLATGEOBUF_SIGNATURE),
    ".gpkg": ("a GeoPackage", SQLITE_SIGNATURE),
}
AREA_SUFFIXES = (".geojson", ".json", *_GDAL_FORMATS)

_AREA_LAYER_NAMES = ("area", "aoi")
_OSM_HEADER_BYTES = 2**16
_OSM_BOUNDS_PATTERN = re.compile(rb"<bounds\s[^>]*>")
_OSM_LIMIT_PATTERN = re.compile(rb"""\b(m(?:in|ax)l(?:at|on))\s*=\s*["'](-?\d+(?:\.\d*)?)["']""")
_OSM_LIMIT_NAMES = (b"minlon", b"minlat", b"maxlon", b"maxlat")


def read_area(path: Path) -> tuple[Any, str | None]:
    """Return the union of the polygons in `path` as a Shapely geometry, and its CRS if the file states one."""
    import shapely

    try:
        if path.suffix.lower() not in AREA_SUFFIXES:
            raise FormatError(f"the file name must end in one of {', '.join(AREA_SUFFIXES)}.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FormatError(f"the file exceeds the limit of {MAX_FILE_BYTES >> 30} GiB.")
        shapes, crs = _read_layer(path) if path.suffix.lower() in _GDAL_FORMATS else _read_geojson(path)
        parts = shapely.get_parts(shapely.get_parts(shapes))
        polygons = parts[shapely.get_type_id(parts) == shapely.GeometryType.POLYGON]
        if not np.isfinite(shapely.get_coordinates(polygons)).all():
            raise FormatError("its coordinates are not finite.")
        # Outlines that are drawn in a GIS often intersect themselves.
        area = shapely.union_all(shapely.make_valid(polygons, method="structure", keep_collapsed=False))
        if not area.area:
            raise FormatError("it contains no polygon.")
    except (FormatError, OSError, UnicodeDecodeError) as error:
        raise FormatError(f"Cannot read the area {path}: {error}") from error
    return area, crs


def read_openstreetmap_bounds(path: Path) -> Any:
    """Return the union of the ``<bounds>`` of OpenStreetMap XML in longitude and latitude, or None without any."""
    import shapely

    with path.open("rb") as file:
        elements = _OSM_BOUNDS_PATTERN.findall(file.read(_OSM_HEADER_BYTES))
    boxes = [
        shapely.box(*(float(limits[name]) for name in _OSM_LIMIT_NAMES))
        for limits in (dict(_OSM_LIMIT_PATTERN.findall(element)) for element in elements)
        if len(limits) == len(_OSM_LIMIT_NAMES)
    ]
    return shapely.union_all([box for box in boxes if box.area]) or None


def _read_geojson(path: Path) -> tuple[list[Any], str]:
    import shapely.geometry

    documents = parse_json_objects(path.read_bytes())
    try:
        features = [feature for document in documents for feature in document.get("features", [document])]
        geometries = filter(None, (feature.get("geometry", feature) for feature in features))
        shapes = [shapely.geometry.shape(geometry) for geometry in geometries]
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError, shapely.errors.ShapelyError) as error:
        raise FormatError(f"the file is not valid GeoJSON ({type(error).__name__}: {error}).") from error
    return shapes, str(parse_crs_member(documents[0].get("crs")) or LON_LAT)


def _read_layer(path: Path) -> tuple[Any, str | None]:
    import pyogrio.raw
    import shapely

    format_name, signature = _GDAL_FORMATS[path.suffix.lower()]
    check_signature(path, signature, format_name)
    layer = _select_area_layer(list_layers(path)) if signature is SQLITE_SIGNATURE else 0
    with open_with_gdal(path, "file") as gdal_path:
        metadata, _, wkbs, _ = pyogrio.raw.read(gdal_path, layer=layer, columns=[], force_2d=True)
        shapes = shapely.from_wkb([] if wkbs is None else wkbs)
    return shapes, None if "Undefined" in (metadata["crs"] or "") else metadata["crs"]


def _select_area_layer(geometry_types: dict[str, str]) -> str:
    names = [name for name, kind in geometry_types.items() if "POLYGON" in kind or kind == "GEOMETRY"]
    candidates = [name for name in names if name.lower() in _AREA_LAYER_NAMES] or names
    if len(candidates) != 1:
        layers = format_truncated_list(f"{name} ({kind})" for name, kind in geometry_types.items()) or "no layers"
        raise FormatError(f"expected one polygon layer, or one named area; got {layers}.")
    return candidates[0]
