"""Tags and ``where`` select the same features in every format that has attributes."""

import json

import pytest
import shapely

from roadbench import RoadGraph
from roadbench.errors import FormatError
from tests.formats.helpers import get_segment_set
from tests.formats.vectors.writers import WRITERS, list_geojson_features, make_line, read_source, write_features

ROADS = [
    (make_line((0, 0), (2, 0)), {"highway": "primary", "lanes": 10, "oneway": True}),
    (make_line((2, 0), (2, 3)), {"highway": "Residential", "lanes": 2, "oneway": False, "railway": "tram"}),
    (make_line((2, 0), (5, 1)), {"highway": "track", "area": "None"}),
]
NON_ROADS = [
    (make_line((0, 1), (5, 2)), {"railway": "rail"}),
    (make_line((0, 2), (5, 3)), {"subtype": "rail"}),
    (make_line((0, 3), (5, 4)), {"waterway": "stream"}),
    (make_line((0, 4), (5, 5)), {"power": "line"}),
]
SQUARE = make_line((7, 7), (8, 7), (8, 8), (7, 7))
MIXED_GEOMETRY_SUFFIXES = [".geojson", ".geojsonl", ".tsv", ".csv", ".gpkg", ".fgb", ".osm"]


def assert_has_roads(source, features):
    expected = RoadGraph.from_linestrings([shape for shape, _ in features])
    assert get_segment_set(source.graph) == get_segment_set(expected)
    assert len(source.graph.nodes) == len(expected.nodes)


@pytest.mark.parametrize("suffix", WRITERS)
def test_tagged_non_roads_are_skipped_and_counted(tmp_path, suffix):
    source = read_source(write_features(tmp_path / f"a{suffix}", NON_ROADS + ROADS))
    assert_has_roads(source, ROADS)
    assert source.skipped == {"rail": 2, "water": 1, "other": 1}


@pytest.mark.parametrize("suffix", MIXED_GEOMETRY_SUFFIXES)
def test_points_and_areas_are_skipped_and_counted(tmp_path, suffix):
    others = [
        (shapely.Point(11.5, 46.5), {"highway": "crossing"}),
        (shapely.Polygon(SQUARE), {"highway": "pedestrian", "area": "yes"}),
        (SQUARE, {"highway": "pedestrian", "area": "yes"}),
    ]
    source = read_source(write_features(tmp_path / f"a{suffix}", ROADS + others))
    assert_has_roads(source, ROADS)
    assert source.skipped == {"point": 1, "area": 2}


@pytest.mark.parametrize("suffix", [".geojson", ".csv", ".gpkg"])
def test_collections_are_flattened(tmp_path, suffix):
    lines = shapely.MultiLineString([shape for shape, _ in ROADS])
    collection = shapely.GeometryCollection([shapely.Point(11, 46), lines, shapely.Polygon(SQUARE)])
    source = read_source(write_features(tmp_path / f"a{suffix}", [(collection, {})]))
    assert_has_roads(source, ROADS)
    assert source.skipped == {"point": 1, "area": 1}


@pytest.mark.parametrize("suffix", [".geojson", ".csv", ".gpkg", ".shp"])
def test_file_of_untagged_polygons_is_rejected(tmp_path, suffix):
    with pytest.raises(FormatError, match=r"expected road centrelines.*only 1 area"):
        read_source(write_features(tmp_path / f"a{suffix}", [(shapely.Polygon(SQUARE), {})]))


@pytest.mark.parametrize("suffix", WRITERS)
def test_where_selects_the_same_features(tmp_path, suffix):
    path = write_features(tmp_path / f"a{suffix}", ROADS)
    conditions = {
        "HIGHWAY in ('primary', 'residential')": [0, 1],
        "lanes > 3": [0],
        "lanes = '2' or lanes is null": [1, 2],
        "oneway = 'true' and oneway": [0],
        "\"highway\" like 'motor%'": [],
    }
    for where, indices in conditions.items():
        source = read_source(path, where=where)
        assert_has_roads(source, [ROADS[index] for index in indices])
        assert source.skipped == {"--where": len(ROADS) - len(indices)}
    with pytest.raises(FormatError, match=r"no such column.*higway.*attributes are: .*highway"):
        read_source(path, where="\"higway\" = 'primary'")


@pytest.mark.parametrize("where", ["highway =", "1); DROP TABLE features; --", "sqlite_version(1)"])
def test_where_must_be_one_condition(tmp_path, where):
    with pytest.raises(FormatError, match="not a valid SQL condition"):
        read_source(write_features(tmp_path / "a.geojson", ROADS), where=where)


def test_where_does_not_apply_without_attributes(tmp_path):
    path = write_features(tmp_path / "a.geojson", [(shape, {}) for shape, _ in ROADS])
    source = read_source(path, where="highway = 'primary'")
    assert_has_roads(source, ROADS)
    assert "--where does not apply" in source.description


def test_non_road_tags_exclude_beside_untagged_roads(tmp_path):
    others = [(SQUARE, {"building": "yes"}), (SQUARE, {"Barrier": "fence"}), (SQUARE, {"tags": {"railway": "rail"}})]
    source = read_source(write_features(tmp_path / "a.geojson", [(ROADS[0][0], {}), *others]))
    assert (len(source.graph.edges), source.skipped) == (1, {"area": 1, "other": 1, "rail": 1})


def test_json_array_of_features_is_read(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(list_geojson_features(ROADS + NON_ROADS)))
    assert_has_roads(read_source(tmp_path / "a.json"), ROADS)


def test_road_attributes_of_other_schemas_do_not_exclude(tmp_path):
    tags = {"area": 1, "barrier": "concrete", "landuse": "urban", "railway": "N", "class": "A"}
    assert_has_roads(read_source(write_features(tmp_path / "a.geojson", [(ROADS[0][0], tags)])), ROADS[:1])
