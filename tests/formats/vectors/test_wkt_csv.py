import pickle

import pytest

from roadbench import RoadGraph
from roadbench.errors import FormatError
from roadbench.formats import read_graphs, write_csv
from roadbench.formats.source import ReadOptions
from roadbench.formats.vector_readers import list_tile_sources
from tests.graphs import OVERPASS, make_graph
from tests.shared import DATA_DIRECTORY, needs_shared

CSV = 'ImageId,WKT_Pix\na,"LINESTRING (0 0, 50.5 0)"\na,"LINESTRING (50.5 0, 50.5 70)"\nb,LINESTRING EMPTY\n'
CSV_VARIANTS = {
    "bom-crlf": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolon": CSV.replace(',"', ';"').replace(",W", ";W").replace(",L", ";L").replace('"', ""),
    "tab": CSV.replace(',"', '\t"').replace(",W", "\tW").replace(",L", "\tL"),
    "title-line": "My predictions\n\n" + CSV.replace("ImageId,WKT_Pix", "image_id, wkt_pix") + ",\n\n",
    "unquoted": CSV.replace('"', "").replace("LINESTRING", "LineString"),
    "no-header": CSV.partition("\n")[2],
}
FIRST, SECOND = '"LINESTRING (0 0, 50 0)"', '"LINESTRING (50 0, 50 70)"'
CORNER = make_graph([(0, 0), (50, 0), (50, 70)])


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_return_the_same_graphs(tmp_path, variant):
    (tmp_path / "a.csv").write_text(CSV_VARIANTS[variant], encoding="utf-8", newline="")
    assert read_graphs(tmp_path / "a.csv") == {"a": make_graph([(0, 0), (50.5, 0), (50.5, 70)]), "b": RoadGraph()}


def test_tile_ids_are_escaped_and_round_trip(tmp_path):
    write_csv(graphs := {"=cmd": OVERPASS, "a,b": RoadGraph()}, tmp_path / "a.csv")
    assert "\n'=cmd," in (tmp_path / "a.csv").read_text()
    assert read_graphs(tmp_path / "a.csv") == graphs


@needs_shared
def test_spacenet_label_tables_are_readable():
    graphs = read_graphs(DATA_DIRECTORY / "spacenet3-truth")
    assert (len(graphs), sum(graph.is_empty for graph in graphs.values())) == (2780, 231)


def read_tiles(tmp_path, text, name="a.csv"):
    (tmp_path / name).write_text(text)
    loaders = pickle.loads(pickle.dumps(list_tile_sources(tmp_path / name, ReadOptions())))
    return {tile_id: load_source() for tile_id, load_source in loaders.items()}


@pytest.mark.parametrize(
    "text",
    [
        f"id,geometry\n7,{FIRST}\n3,{SECOND}\n",
        f"ID;WKT\nway/7;{FIRST}\nway/7;{SECOND}\nway/8;\n",
        f",geometry\n0,{FIRST}\n1,{SECOND}\n",
        f'geometry\n{FIRST}\n{SECOND}\n"LINESTRING (9 9)"\n',
        f"WKT,subtype\n{FIRST},road\n{SECOND},road\nLINESTRING (0 0, 9 9),rail\n",
        f"id,WKT\n1,{FIRST}\nid,WKT\n2,{SECOND}\n",
        'WKT\n"LINESTRING (0\n0,\n50 0, 50 70)"\n',
    ],
)
def test_table_without_tile_column_is_one_tile(tmp_path, text):
    ((tile_id, source),) = read_tiles(tmp_path, text).items()
    assert (tile_id, source.graph, source.stated.unit) == ("a", CORNER, None)


@pytest.mark.parametrize(
    "text",
    [
        f"id,geometry\nparis,{FIRST}\nparis,{SECOND}\nrome,{FIRST}\n",
        f"id,WKT_Pix\n1,{FIRST}\n1,{SECOND}\n2,{FIRST}\n",
        f"0,{FIRST}\n1,{SECOND}\n",
    ],
)
def test_ambiguous_id_column_is_rejected(tmp_path, text):
    with pytest.raises(FormatError, match=r"tiles or features.*ImageId"):
        read_tiles(tmp_path, text)


def test_first_column_names_tiles_only_in_the_challenge_format(tmp_path):
    rows = f"\nparis,{FIRST}\nrome,{SECOND}\n"
    assert list(read_tiles(tmp_path, f"name,WKT_Pix{rows}")) == ["paris", "rome"]
    assert read_tiles(tmp_path, f'"name, short",geometry{rows}')["a"].graph == CORNER
    with pytest.raises(FormatError, match=r"expected the columns.*got name, shape"):
        read_tiles(tmp_path, f"name,shape{rows}")


@pytest.mark.parametrize(
    ("rows", "message"), [("a,\nb,\n", "every geometry cell is blank"), (f"a,{FIRST}\nA,{SECOND}", "one tile or two")]
)
def test_blank_geometry_column_and_inconsistent_tile_ids_are_rejected(tmp_path, rows, message):
    with pytest.raises(FormatError, match=message):
        read_tiles(tmp_path, f"ImageId,WKT_Pix\n{rows}")


def test_spacenet_8_buildings_are_skipped(tmp_path):
    rows = [
        "ImageId,Object,Wkt_Pix,Flooded",
        'a,Building,"POLYGON ((5 5, 9 5, 9 9, 5 5))",False',
        f"a,Road,{FIRST},True",
        f"a,Road,{SECOND},False",
        "b,Building,POLYGON EMPTY,Null",
        "c,Road,GEOMETRYCOLLECTION EMPTY,Null",
        "d,Road,POINT (1 1),Null",
    ]
    sources = read_tiles(tmp_path, "\n".join(rows))
    assert [source.graph for source in sources.values()] == [CORNER, RoadGraph(), RoadGraph(), RoadGraph()]
    assert (sources["a"].skipped, sources["a"].stated.unit, sources["d"].skipped) == ({"area": 1}, "px", {"point": 1})


def test_crs_is_read_from_srid_or_projection_file(tmp_path):
    assert read_tiles(tmp_path, 'geom\n"SRID=2249;LINESTRING(0 0,5 5)"\n')["a"].stated.crs == "EPSG:2249"
    (tmp_path / "a.prj").write_text("EPSG:32618")
    assert read_tiles(tmp_path, f"WKT\n{FIRST}\n")["a"].stated.crs == "EPSG:32618"


def test_road_detections_tsv_may_lack_the_country_and_have_single_vertex_lines(tmp_path):
    template = '{}{{"type":"Feature","geometry":{{"type":"LineString","coordinates":{}}},"properties":{{}}}}\n'
    for prefix in ("USA\t", "\t", ""):
        text = template.format(prefix, [[0, 0], [50, 0], [50, 70]]) + template.format(prefix, [[3, 3]])
        source = read_tiles(tmp_path, text, "a.tsv")["a"]
        assert (source.graph, source.skipped) == (CORNER, {"point": 1})
