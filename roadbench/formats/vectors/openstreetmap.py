"""OpenStreetMap XML and PBF, through GDAL. The roads are the ways that have a ``highway`` tag."""

import html
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from roadbench.errors import FormatError
from roadbench.formats.source import GraphSource, ReadOptions
from roadbench.formats.vectors.coordinates import parse_metadata
from roadbench.formats.vectors.gdal_layers import check_signature, open_with_gdal, read_layer
from roadbench.formats.vectors.geometries import AREA, POINT, add_counts
from roadbench.formats.vectors.road_table import RoadTable

MAX_WAY_NODE_COUNT = 2000
RESOLUTION_DEG = 1e-7

_METADATA_PATTERN = re.compile(rb"""\sroadbench_(\w+)=(["'])(.*?)\2""")
_PBF_SIGNATURE = rb"\0\0\0.\x0a\x09OSMHeader"
_XML_HEADER_PATTERN = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:\s|<\?[^>]*+>|<!--(?>.*?-->))*+<osm(?:\s[^>]*?)?(/?)>", re.DOTALL
)
_DRIVER_HEADER_BYTES = 2**14  # More than GDAL reads to select a driver.
_MIN_INDEX_MIB, _MAX_INDEX_MIB, _INDEX_BYTES_PER_FILE_BYTE = 2, 512, 10
_LAYER_NAMES = ("points", "lines", "multipolygons", "multilinestrings", "other_relations")
_DRIVER_CONFIG = "closed_ways_are_polygons=building\nreport_all_ways=yes\n" + "".join(
    f"[{name}]\nosm_id=yes\nall_tags=yes\nunsignificant=created_by,source\n" for name in _LAYER_NAMES
)
"""Reports every way with all its tags. GDAL's default omits untagged ways, and those tags that it ignores."""


def read_openstreetmap(path: Path, options: ReadOptions) -> GraphSource:
    """Read the ways of an ``.osm`` or ``.pbf`` file, and count its tagged nodes and areas."""
    import pyogrio

    metadata: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as directory:
        (config_path := Path(directory, "osmconf.ini")).write_text(_DRIVER_CONFIG, encoding="utf-8")
        if path.suffix.lower() == ".pbf":
            check_signature(path, _PBF_SIGNATURE, "an OpenStreetMap PBF")
        else:
            (content, metadata), path = _normalize_xml(path.read_bytes()), Path(directory, "layer.osm")
            path.write_bytes(content)
        index_mib = min(_MIN_INDEX_MIB + (_INDEX_BYTES_PER_FILE_BYTE * path.stat().st_size >> 20), _MAX_INDEX_MIB)
        open_options = {
            "CONFIG_FILE": str(config_path),
            "USE_CUSTOM_INDEXING": "NO",  # That index needs positive, increasing node ids, which editors do not write.
            "MAX_TMPFILE_SIZE": str(index_mib),  # GDAL allocates and clears this much memory on every open.
        }
        with open_with_gdal(path, "OpenStreetMap file") as gdal_path:
            source = read_layer(gdal_path, "OSM", options.where, "lines", **open_options)
            counts = {
                reason: pyogrio.read_info(gdal_path, layer=layer, force_feature_count=True, **open_options)["features"]
                for reason, layer in ((POINT, "points"), (AREA, "multipolygons"))
            }
    stated = parse_metadata(metadata, source.stated.crs)
    return replace(source, stated=stated, skipped=add_counts(source.skipped, counts))


def write_openstreetmap_roads(table: RoadTable, path: Path) -> None:
    """Write one way per road, tagged ``highway=road``. Ids are negative, as of new objects; JOSM never uploads it."""
    used_nodes, references = np.unique(table.chains.nodes, return_inverse=True)
    lon_lat = table.nodes[used_nodes]
    lon_lat[:, 0] -= 360 * np.round(lon_lat[:, 0] / 360)  # A frame's longitudes may run past 180.
    metadata = "".join(f' {key.replace(":", "_")}="{html.escape(value)}"' for key, value in table.metadata.items())
    with path.open("w", encoding="utf-8") as file:
        file.write('<?xml version="1.0" encoding="UTF-8"?>\n')
        file.write(f'<osm version="0.6" upload="never" generator="roadbench"{metadata}>\n')
        for number, (lon, lat) in enumerate(lon_lat.tolist(), 1):
            file.write(f'<node id="-{number}" lat="{lat:.7f}" lon="{lon:.7f}"/>\n')
        ways = table.split_entries([f'<nd ref="-{index + 1}"/>' for index in references.tolist()])
        for number, (way, row) in enumerate(zip(ways, table.list_rows(), strict=True), len(used_nodes) + 1):
            tags = "".join(
                f'<tag k="{html.escape(key)}" v="{html.escape(str(value))}"/>'
                for key, value in {"highway": "road", **row}.items()
                if value is not None
            )
            file.write(f'<way id="-{number}">{"".join(way)}{tags}</way>\n')
        file.write("</osm>\n")


def _normalize_xml(content: bytes) -> tuple[bytes, dict[str, str]]:
    """Return XML that GDAL reads completely, and only with its OSM driver; and the metadata in the root element."""
    if not (header := _XML_HEADER_PATTERN.match(content)):
        raise FormatError("the file is not OpenStreetMap XML: its root element must be <osm>.")
    body = b"</osm>" if header[1] else content[header.end() :]
    if not body.rstrip().endswith(b"</osm>"):
        raise FormatError("the OpenStreetMap XML is truncated: it does not end in </osm>.")
    first_way_offset = body.find(b"<way")
    has_deletions = re.search(rb"""action=["']delete|visible=["']false""", body)
    if (
        has_deletions
        or 0 <= first_way_offset < body.rfind(b"<node")
        or (first_way_offset >= 0 and b"<node" not in body)
    ):
        body = _sort_elements(body)
    metadata = {
        f"roadbench:{name.decode()}": html.unescape(value.decode())
        for name, _, value in _METADATA_PATTERN.findall(header[0])
    }
    # The padding keeps the file's own text out of the header by which GDAL selects a driver.
    return b'<osm version="0.6">'.ljust(_DRIVER_HEADER_BYTES) + body, metadata


def _sort_elements(body: bytes) -> bytes:
    """Put nodes before ways, and drop deleted elements.

    GDAL silently omits a way whose nodes follow it or are inline, as in Overpass's output, and keeps JOSM's deletions.
    """
    try:
        root = ElementTree.fromstring(b"<osm>" + body)
    except ElementTree.ParseError as error:
        raise FormatError(f"the OpenStreetMap XML is not well-formed ({error}).") from error
    elements = [item for item in root if item.get("action") != "delete" and item.get("visible") != "false"]
    nodes = {
        vertex.get("ref"): ElementTree.Element("node", {"id": vertex.get("ref", ""), **vertex.attrib})
        for vertex in root.iterfind("way/nd[@lat]")
    }
    nodes |= {item.get("id"): item for item in elements if item.tag == "node"}
    ways = [item for item in elements if item.tag == "way"]
    if ways and not nodes:
        raise FormatError("the OpenStreetMap XML has ways but no node coordinates. Export it with its nodes.")
    root[:] = [*nodes.values(), *ways, *(item for item in elements if item.tag == "relation")]
    try:
        return bytes(ElementTree.tostring(root, "utf-8")).removeprefix(b"<osm>") if len(root) else b"</osm>"
    except RecursionError as error:
        raise FormatError("the OpenStreetMap XML is nested too deeply.") from error
