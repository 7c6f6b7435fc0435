"""``evaluate`` on other tools' vector files."""

import pytest

from tests.formats.helpers import parse_apls
from tests.formats.vectors.writers import make_line, write_features

ROADS = [(make_line((0, 0), (2, 0), (5, 1)), {"highway": "primary"}), (make_line((2, 0), (2, 3)), {"highway": "minor"})]
FOOTWAY = (make_line((2, 3), (5, 3)), {"highway": "footway"})
RAILWAY = (make_line((0, 5), (5, 5)), {"railway": "rail"})


@pytest.mark.parametrize("name", ["a.osm.pbf", "a_gt.shp", "a.fgb", "gt_a.gpickle", "a.tsv", "a.geojsonl"])
def test_filtered_truth_equals_plain_proposal(roadbench, tmp_path, name):
    for directory in ("truth", "proposal"):
        (tmp_path / directory).mkdir()
    write_features(tmp_path / "truth" / name, [*ROADS, FOOTWAY, RAILWAY])
    write_features(tmp_path / "proposal/a.out.geojson", [(line, {}) for line, _ in ROADS])
    assert parse_apls(roadbench("evaluate truth proposal --json")) < 0.9
    result = roadbench("evaluate truth proposal --json --where", "highway != 'footway'")
    assert parse_apls(result) == pytest.approx(1, abs=1e-4)
    assert "1 rail" in result.out
