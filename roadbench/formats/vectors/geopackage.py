"""The road layer of a GeoPackage, in any coordinate reference system."""

import shutil
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roadbench.errors import FormatError, format_truncated_list
from roadbench.formats.metadata import project_to_lon_lat
from roadbench.formats.source import GraphSource, ReadOptions
from roadbench.formats.vectors.coordinates import serialize_metadata
from roadbench.formats.vectors.gdal_layers import check_signature, open_with_gdal, read_layer
from roadbench.formats.vectors.road_table import RoadTable
from roadbench.graph import RoadGraph
from roadbench.graph.reading import Unit

_Layer = tuple[str, Any, Mapping[str, Sequence[Any]]]
"""The geometry type, the Shapely geometries, and the columns by name."""

SQLITE_SIGNATURE = rb"SQLite format 3\0"
_OUTPUT_LAYER_NAME, _NODE_LAYER_NAME = "roads", "nodes"
_ROAD_LAYER_NAMES = (_OUTPUT_LAYER_NAME, "edges")
_OSM_LAYER_NAMES = {"lines", "multilinestrings", "other_relations"}
_LINE_TYPE_WORDS = ("LINESTRING", "CURVE", "CIRCULARSTRING", "GEOMETRY")


def read_geopackage(path: Path, options: ReadOptions) -> GraphSource:
    """Read `options.layer`, or else the only line layer, ``roads``, ``edges``, or OpenStreetMap's ``lines``."""
    check_signature(path, SQLITE_SIGNATURE, "a GeoPackage")
    layer_name = _select_road_layer(list_layers(path), options.layer)
    with open_with_gdal(path, "GeoPackage") as gdal_path:
        return read_layer(gdal_path, "GPKG", options.where, layer_name, f"layer {layer_name}")


def write_geopackage(graph: RoadGraph, path: Path, unit: Unit = "m") -> None:
    """Write the layer ``roads``: in longitude and latitude if `graph` is georeferenced, otherwise in `unit`."""
    lines = project_to_lon_lat(graph).to_linestrings()
    metadata = serialize_metadata(graph, unit, is_projected=True)
    _write_layers({_OUTPUT_LAYER_NAME: ("LineString", lines, {})}, metadata, graph.georeference is not None, path)


def write_geopackage_roads(table: RoadTable, path: Path) -> None:
    """Write the layers ``roads`` and ``nodes``, with the further columns that ``osmnx.graph_from_gdfs`` needs."""
    import shapely

    columns, chains, junctions = table.columns, table.chains, table.nodes[table.junction_nodes]
    counters: defaultdict[frozenset[int], Iterator[int]] = defaultdict(count)
    keys = [next(counters[frozenset(ends)]) for ends in zip(columns["u"], columns["v"], strict=True)]
    road_columns = {**columns, "key": keys, "osmid": range(len(keys)), "length": columns["length_m"]}
    node_columns = {
        "osmid": range(len(junctions)),
        "x": junctions[:, 0].tolist(),
        "y": junctions[:, 1].tolist(),
        "street_count": np.bincount(np.array(columns["u"] + columns["v"], int)).tolist(),
    }
    lines = shapely.linestrings(table.nodes[chains.nodes], indices=chains.chain_indices) if keys else []
    layers: dict[str, _Layer] = {
        _OUTPUT_LAYER_NAME: ("LineString", lines, road_columns),
        _NODE_LAYER_NAME: ("Point", shapely.points(junctions), node_columns),
    }
    _write_layers(layers, table.metadata, table.is_lon_lat, path)


def _write_layers(layers: Mapping[str, _Layer], metadata: Mapping[str, str], is_lon_lat: bool, path: Path) -> None:
    import pyogrio.raw
    import shapely

    # pyogrio would parse `path` as a URI, and cannot add a layer to a file in memory.
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pyogrio warns when crs is None.
        gdal_path = Path(directory, "layers.gpkg")
        for name, (geometry_type, shapes, columns) in layers.items():
            pyogrio.raw.write(
                gdal_path, shapely.to_wkb(np.array(shapes, object)), [*map(_to_field, columns.values())], [*columns],
                layer=name, driver="GPKG", geometry_type=geometry_type, crs="EPSG:4326" if is_lon_lat else None,
                layer_metadata={key.replace(":", "_"): value for key, value in metadata.items()},
            )  # fmt: skip
        shutil.copyfile(gdal_path, path)


def _to_field(values: Sequence[Any]) -> NDArray[Any]:
    """Convert `values` to text, integers or floats. pyogrio writes None in text and NaN in floats as null."""
    types = set(map(type, values))
    return np.array(values, object if str in types else np.int64 if types == {int} else float)


def list_layers(path: Path) -> dict[str, str]:
    """Return the geometry type of each layer, after checking that plain SQLite can compile every view and table.

    GDAL adds SQL functions and virtual tables that open files and URLs. Plain SQLite lacks them, so it rejects
    the views and tables that use them.
    """
    import sqlite3

    # A read-only connection leaves -wal and -shm files behind, unless the database is declared immutable.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as database:
            database.set_authorizer(lambda action, *_: int(action == sqlite3.SQLITE_RECURSIVE))
            tables = database.execute("SELECT name FROM sqlite_master WHERE lower(type) IN ('table', 'view')")
            for (name,) in tables.fetchall():
                try:
                    database.execute('SELECT * FROM "{}" LIMIT 0'.format(str(name).replace('"', '""')))
                except sqlite3.DatabaseError as error:
                    raise FormatError(
                        f"plain SQLite cannot read the table or view {name!r} ({error}): it is corrupt, or could "
                        "open other files. Export the road layer to a new file."
                    ) from error
            rows = database.execute("SELECT table_name, geometry_type_name FROM gpkg_geometry_columns").fetchall()
    except sqlite3.Error as error:
        raise FormatError(f"the GeoPackage is truncated or corrupt, or has no vector layers ({error}).") from error
    return {str(name): str(geometry_type).upper() for name, geometry_type in rows}


def _select_road_layer(geometry_types: dict[str, str], requested_name: str | None) -> str:
    """Return the name of the road layer, given each layer's geometry type."""
    layers = format_truncated_list(f"{name} ({kind})" for name, kind in geometry_types.items()) or "no layers"
    # The option applies to truth and proposal alike, and roadbench's own output has no choice of layers.
    if requested_name is not None and geometry_types.keys() - {_NODE_LAYER_NAME} != {_OUTPUT_LAYER_NAME}:
        if matches := [name for name in geometry_types if name.lower() == requested_name.lower()]:
            return matches[0]
        raise FormatError(f"--layer {requested_name!r} is not a layer of the file, which has {layers}.")
    line_layers = [
        name
        for name, kind in geometry_types.items()
        if any(word in kind for word in _LINE_TYPE_WORDS) and "POLYGON" not in kind
    ]
    if "lines" in line_layers and _OSM_LAYER_NAMES.issuperset(line_layers):
        return "lines"
    candidates = [name for name in line_layers if name.lower() in _ROAD_LAYER_NAMES] or line_layers
    if len(candidates) != 1:
        raise FormatError(f"expected one line layer, or one named roads; got {layers}. Select one with --layer.")
    return candidates[0]
