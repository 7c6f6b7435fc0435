"""The formats that GDAL reads."""

import sqlite3
from contextlib import closing

import pytest

from roadbench.errors import FormatError
from roadbench.formats.vector_readers import VECTOR_WRITERS
from tests.formats.vectors.writers import make_line, read_source, write_features, write_with_gdal
from tests.graphs import CROSSROADS

GDAL_SUFFIXES = [".gpkg", ".shp", ".fgb", ".osm", ".pbf"]
ROAD = (make_line((0, 0), (1, 0)), {"highway": "primary"})
LONG_ROAD = (make_line((0, 1), (1, 1), (2, 2)), {"highway": "primary"})


def write_vrt_target(directory):
    """Write a file of roads, and return a VRT that refers to it."""
    target = write_features(directory / "target.geojson", [LONG_ROAD])
    layer = (
        f'<OGRVRTLayer name="lines"><SrcDataSource>{target}</SrcDataSource><SrcLayer>target</SrcLayer></OGRVRTLayer>'
    )
    return f"<OGRVRTDataSource>{layer}</OGRVRTDataSource>".encode()


@pytest.mark.parametrize("suffix", GDAL_SUFFIXES)
@pytest.mark.parametrize("prefix", [b"", b"fgb\3fgb\1", b"<!-- <osm> -->"])
def test_vrt_under_another_suffix_is_rejected(tmp_path, suffix, prefix):
    (path := tmp_path / f"a{suffix}").write_bytes(prefix + write_vrt_target(tmp_path))
    with pytest.raises(FormatError, match="the file is not"):
        read_source(path)


def test_vrt_inside_osm_xml_is_not_opened(tmp_path):
    path = write_features(tmp_path / "a.osm", [ROAD])
    path.write_bytes(path.read_bytes().replace(b"<node", b"<!--" + write_vrt_target(tmp_path) + b"--><node", 1))
    assert len(read_source(path).graph.edges) == 1


@pytest.mark.parametrize(
    ("kind", "sql"),
    [
        ("table", "CREATE VIRTUAL TABLE roads USING VirtualOGR('target.geojson')"),
        ("view", "CREATE VIEW roads AS SELECT *, ogr_datasource_load_layers('target.geojson') FROM a"),
        ("view", "CREATE VIEW roads AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT i FROM n"),
    ],
)
def test_geopackage_that_needs_more_than_plain_sqlite_is_rejected(tmp_path, kind, sql):
    path = write_features(tmp_path / "a.gpkg", [ROAD])
    with closing(sqlite3.connect(path, autocommit=True)) as database:
        database.execute("PRAGMA writable_schema = ON")
        database.execute("INSERT INTO sqlite_master VALUES (?, 'roads', 'roads', 0, ?)", (kind, sql))
    with pytest.raises(FormatError, match="plain SQLite cannot read the table or view 'roads'"):
        read_source(path)


@pytest.mark.parametrize("suffix", GDAL_SUFFIXES)
def test_path_is_not_parsed_as_a_uri(tmp_path, monkeypatch, suffix):
    (directory := tmp_path / "a").mkdir()
    write_features(directory / f"b{suffix}", [ROAD])
    for path in directory.iterdir():
        path.rename(tmp_path / f"new!{path.name}")
    write_features(tmp_path / f"b{suffix}", [LONG_ROAD])
    monkeypatch.chdir(tmp_path)
    source = read_source(tmp_path / f"new!b{suffix}", where="highway = 'primary'")
    assert (len(source.graph.edges), source.stated.crs) == (1, "OGC:CRS84")


def test_geopackage_is_written_under_a_name_with_uri_characters(tmp_path):
    VECTOR_WRITERS[".gpkg"](CROSSROADS, tmp_path / "new!a.gpkg", "m")
    assert read_source(tmp_path / "new!a.gpkg").graph.length_m == CROSSROADS.length_m
    assert [path.name for path in tmp_path.iterdir()] == ["new!a.gpkg"]


@pytest.mark.parametrize("name", [*(f"a{suffix}" for suffix in GDAL_SUFFIXES), "a.shx", "a.dbf"])
@pytest.mark.parametrize("fraction", [0.5, 0.95])
def test_truncated_file_is_rejected(tmp_path, name, fraction):
    features = [(make_line((0, i), (1, i)), {"highway": "primary"}) for i in range(20)]
    path = write_features(tmp_path / name.replace("shx", "shp").replace("dbf", "shp"), features)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(FormatError, match="truncated"):
        read_source(path)


def test_shapefile_needs_its_index_but_not_its_projection(tmp_path):
    path = write_features(tmp_path / "a.shp", [ROAD])
    (tmp_path / "a.prj").unlink()
    assert read_source(path).stated.crs is None
    (tmp_path / "a.shx").unlink()
    with pytest.raises(FormatError, match=r"a\.shx is missing"):
        read_source(path)


def test_layer_is_selected_by_name_or_by_convention(tmp_path):
    path = tmp_path / "a.gpkg"
    write_with_gdal(path, [LONG_ROAD], layer="multilinestrings")
    write_with_gdal(path, [ROAD], layer="lines")
    assert (len(read_source(path).graph.edges), read_source(path).description) == (1, "layer lines")
    write_with_gdal(path, [LONG_ROAD], layer="Streets")
    with pytest.raises(FormatError, match=r"Streets \(LINESTRING\).*--layer"):
        read_source(path)
    assert len(read_source(path, layer="streets").graph.edges) == 2
    with pytest.raises(FormatError, match=r"--layer 'avenues' is not a layer.*Streets"):
        read_source(path, layer="avenues")


@pytest.mark.parametrize("suffix", [".gpkg", ".shp", ".geojson", ".csv"])
def test_tags_in_the_other_tags_column_are_attributes(tmp_path, suffix):
    features = [
        (ROAD[0], {"highway": "primary", "other_tags": '"name"=>"A \\"B\\"","lanes"=>"4"'}),
        (LONG_ROAD[0], {"highway": "primary"}),
        (make_line((0, 3), (1, 3)), {"other_tags": '"railway"=>"rail"'}),
        (make_line((0, 4), (1, 4)), {"name": "district"}),
    ]
    source = read_source(write_features(tmp_path / f"a{suffix}", features), where="lanes = 4")
    assert (len(source.graph.edges), source.skipped) == (1, {"--where": 1, "rail": 1, "other": 1})


OSM_NODES = '<node id="-2" lat="46" lon="11"/><node id="-5" lat="46.001" lon="11"/>'
OSM_WAY = '<way id="-1"><nd ref="-2"/><nd ref="-5"/><tag k="highway" v="service"/></way>'


@pytest.mark.parametrize(
    "body",
    [
        OSM_NODES + OSM_WAY,
        OSM_WAY + OSM_NODES,
        OSM_WAY.replace('"-2"', '"-2" lat="46" lon="11"').replace('"-5"', '"-5" lat="46.001" lon="11"'),
        f'{OSM_NODES}<node id="9" lat="46" lon="12"/>{OSM_WAY}'
        + OSM_WAY.replace('"-1"', '"3" action="delete"').replace('"-5"', '"9"'),
    ],
    ids=["negative-ids", "ways-first", "inline-coordinates", "deleted-way"],
)
def test_osm_xml_from_editors_and_overpass_is_read(tmp_path, body):
    (tmp_path / "a.osm").write_text(f"<?xml version='1.0'?>\n<!-- export -->\n<osm version='0.6'>{body}</osm>")
    assert read_source(tmp_path / "a.osm").graph.segments.round(6).tolist() == [[[11, 46], [11, 46.001]]]


def test_osm_xml_without_coordinates_is_rejected(tmp_path):
    (tmp_path / "a.osm").write_text(f"<osm>{OSM_WAY}</osm>")
    with pytest.raises(FormatError, match="no node coordinates"):
        read_source(tmp_path / "a.osm")
