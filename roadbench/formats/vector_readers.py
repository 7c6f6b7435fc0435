"""The readers and writers of vector formats, by lowercase suffix."""

from collections.abc import Callable
from pathlib import Path

from roadbench.formats.source import Reader
from roadbench.formats.vectors.gdal_layers import read_flatgeobuf, read_shapefile
from roadbench.formats.vectors.geojson import read_geojson, write_geojson
from roadbench.formats.vectors.geopackage import read_geopackage, write_geopackage
from roadbench.formats.vectors.graphml import read_graphml, write_graphml
from roadbench.formats.vectors.json_graphs import read_json, write_json
from roadbench.formats.vectors.openstreetmap import read_openstreetmap
from roadbench.formats.vectors.pickles import read_pickle, write_pickle
from roadbench.formats.vectors.roadtracer_graph import read_roadtracer_graph, write_roadtracer_graph
from roadbench.formats.vectors.wkt_csv import list_tile_sources, write_wkt_csv
from roadbench.graph import RoadGraph
from roadbench.graph.reading import Unit

__all__ = ["TABLE_SUFFIXES", "VECTOR_READERS", "VECTOR_WRITERS", "list_tile_sources", "write_wkt_csv"]

_PICKLE_SUFFIXES = (".p", ".pickle", ".pkl")

TABLE_SUFFIXES = (".csv", ".tsv")
"""The formats that can hold many tiles, which `list_tile_sources` lists."""

VECTOR_READERS: dict[str, Reader] = {
    ".json": read_json,
    **dict.fromkeys((".geojson", ".geojsonl", ".geojsons", ".geojsonseq", ".ndjson", ".jsonl"), read_geojson),
    **dict.fromkeys((*_PICKLE_SUFFIXES, ".gpickle"), read_pickle),
    ".graph": read_roadtracer_graph,
    ".gpkg": read_geopackage,
    ".shp": read_shapefile,
    ".fgb": read_flatgeobuf,
    **dict.fromkeys((".osm", ".pbf"), read_openstreetmap),
    ".graphml": read_graphml,
}

VECTOR_WRITERS: dict[str, Callable[[RoadGraph, Path, Unit], None]] = {
    ".json": write_json,
    ".geojson": write_geojson,
    **dict.fromkeys(_PICKLE_SUFFIXES, write_pickle),
    ".graph": write_roadtracer_graph,
    ".gpkg": write_geopackage,
    ".graphml": write_graphml,
}
"""The writers of one tile. `write_wkt_csv` writes any number."""
