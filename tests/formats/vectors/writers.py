"""Writers of synthetic features in every format that has attributes, independent of roadbench's own writers.

A feature is a pair of a Shapely geometry in longitude and latitude, and a dict of attributes.
"""

import csv
import json
import pickle
import struct
import zlib
from itertools import pairwise
from xml.sax.saxutils import quoteattr

import networkx as nx
import numpy as np
import pyogrio.raw
import shapely

from roadbench.formats.registry import LazyGraph
from roadbench.formats.source import ReadOptions
from roadbench.formats.vector_readers import TABLE_SUFFIXES, VECTOR_READERS


def read_source(path, **options):
    if path.suffix.lower() in TABLE_SUFFIXES:
        return LazyGraph(path, options=ReadOptions(**options)).read_source()
    return VECTOR_READERS[path.suffix.lower()](path, ReadOptions(**options))


def make_line(*vertices):
    """Return a line whose `vertices` are in thousandths of a degree from (11, 46)."""
    return shapely.LineString((np.array(vertices) / 1000 + (11, 46)).round(3))


def list_names(features):
    return sorted({name for _, attributes in features for name in attributes})


def list_geojson_features(features):
    return [{"type": "Feature", "properties": tags, "geometry": shape.__geo_interface__} for shape, tags in features]


def write_geojson(path, features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": list_geojson_features(features)}))


def write_sequence(path, features):
    prefix = {".tsv": "ITA\t", ".geojsons": "\x1e"}.get(path.suffix, "")
    path.write_text("".join(f"{prefix}{json.dumps(feature)}\r\n" for feature in list_geojson_features(features)))


def write_table(path, features):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["id", "geometry", *list_names(features)])
        writer.writeheader()
        writer.writerows({"id": i, "geometry": shape.wkt, **tags} for i, (shape, tags) in enumerate(features))


def write_with_gdal(path, features, crs="EPSG:4326", **options):
    names = list_names(features)
    columns = [np.array([tags.get(name) for _, tags in features], object) for name in names]
    wkbs = shapely.to_wkb(np.array([shape for shape, _ in features], object))
    geometry_type = "LineString" if all(shape.geom_type == "LineString" for shape, _ in features) else "Unknown"
    pyogrio.raw.write(str(path), wkbs, columns, names, geometry_type=geometry_type, crs=crs, **options)


def index_vertices(features):
    """Return the id of each distinct vertex, and each feature's (vertex ids, attributes)."""
    ids = {}
    ways = [
        ([ids.setdefault(tuple(xy), len(ids) + 1) for xy in shapely.get_coordinates(shape).tolist()], tags)
        for shape, tags in features
    ]
    return ids, ways


def write_network(path, features):
    ids, ways = index_vertices(features)
    network = nx.MultiGraph(crs="epsg:4326")
    network.add_nodes_from((node, {"x": x, "y": y}) for (x, y), node in ids.items())
    for nodes, tags in ways:
        network.add_edges_from(pairwise(nodes), **tags)
    if path.suffix == ".graphml":
        nx.write_graphml(network, path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(nx.node_link_data(network)))
    else:
        path.write_bytes(pickle.dumps(network))


def write_osm_xml(path, features):
    def format_tags(tags):
        return "".join(f'<tag k="{key}" v={quoteattr(str(value))}/>' for key, value in tags.items())

    ids, ways = index_vertices(features)
    node_tags = {nodes[0]: tags for nodes, tags in ways if len(nodes) == 1}
    elements = [
        f'<node id="{i}" lon="{x}" lat="{y}">{format_tags(node_tags.get(i, {}))}</node>' for (x, y), i in ids.items()
    ]
    for way_id, (nodes, tags) in enumerate(ways, 1):
        if len(nodes) > 1:
            references = "".join(f'<nd ref="{node}"/>' for node in nodes)
            elements.append(f'<way id="{way_id}">{references}{format_tags(tags)}</way>')
    path.write_text(f'<?xml version="1.0"?>\n<osm version="0.6">{"".join(elements)}</osm>\n')


def encode_varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_field(number, value):
    """Encode a Protocol Buffers field: an integer, bytes, or a packed list of integers."""
    if isinstance(value, int):
        return encode_varint(number << 3) + encode_varint(value)
    content = b"".join(map(encode_varint, value)) if isinstance(value, list) else value
    return b"" if value == [] else encode_varint(number << 3 | 2) + encode_varint(len(content)) + content


def encode_deltas(values):
    return [2 * abs(delta) - (delta < 0) for delta in np.diff([0, *values]).tolist()]


def write_osm_pbf(path, features):
    def encode_blob(kind, content):
        blob = encode_field(2, len(content)) + encode_field(3, zlib.compress(content))
        header = encode_field(1, kind) + encode_field(3, len(blob))
        return struct.pack(">I", len(header)) + header + blob

    ids, ways = index_vertices(features)
    strings = ["", *{str(text) for _, tags in ways for pair in tags.items() for text in pair}]
    lons, lats = (np.array(list(ids)) * 1e7).round().astype(int).T
    dense_nodes = b"".join(encode_field(n, encode_deltas(v)) for n, v in ((1, ids.values()), (8, lats), (9, lons)))
    way_group = b""
    for way_id, (nodes, tags) in enumerate(ways, 1):
        keys, values = ([strings.index(str(text)) for text in texts] for texts in (tags, tags.values()))
        way_fields = (way_id, keys, values, encode_deltas(nodes))
        way_group += encode_field(3, b"".join(map(encode_field, (1, 2, 3, 8), way_fields)))
    block = encode_field(1, b"".join(encode_field(1, text.encode()) for text in strings))
    block += encode_field(2, encode_field(2, dense_nodes)) + encode_field(2, way_group)
    header_block = encode_field(4, b"OsmSchema-V0.6") + encode_field(4, b"DenseNodes")
    path.write_bytes(encode_blob(b"OSMHeader", header_block) + encode_blob(b"OSMData", block))


WRITERS = {
    ".geojson": write_geojson,
    **dict.fromkeys((".geojsonl", ".geojsons", ".tsv"), write_sequence),
    ".csv": write_table,
    **dict.fromkeys((".gpkg", ".shp", ".fgb"), write_with_gdal),
    **dict.fromkeys((".graphml", ".json", ".gpickle"), write_network),
    ".osm": write_osm_xml,
    ".pbf": write_osm_pbf,
}


def write_features(path, features):
    WRITERS[path.suffix](path, features)
    return path
