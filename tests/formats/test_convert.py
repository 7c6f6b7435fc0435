import json

import numpy as np
import pytest

from roadbench import read_graph, write_graph
from roadbench.formats import read_graphs, write_csv
from tests.formats.helpers import get_segment_set
from tests.graphs import CROSSROADS, OVERPASS
from tests.rasters import make_utm_profile, write_tiff


def test_csv_round_trips_through_a_directory(roadbench, tmp_path):
    write_csv(graphs := {"a": CROSSROADS, "b": OVERPASS}, tmp_path / "all.csv")
    result = roadbench("convert all.csv pickles --to p")
    assert (result.code, result.out) == (0, "2 files in pickles\n")
    assert roadbench("convert pickles restored.csv").code == 0
    restored = read_graphs("restored.csv")
    assert restored.keys() == graphs.keys()
    assert all(get_segment_set(restored[tile_id]) == get_segment_set(graph) for tile_id, graph in graphs.items())


def test_image_converts_between_pixel_and_map_coordinates(roadbench, tmp_path):
    write_graph(CROSSROADS, tmp_path / "a.p")
    write_tiff(tmp_path / "a.tif", np.zeros((200, 200), np.uint8), **make_utm_profile(0.5))
    assert roadbench("convert a.p a.geojson --image a.tif").code == 0
    longitude = json.loads((tmp_path / "a.geojson").read_text())["features"][0]["geometry"]["coordinates"][0][0]
    assert longitude == pytest.approx(-69, abs=0.01)
    assert read_graph("a.geojson").length_m == pytest.approx(200, rel=1e-3)
    assert roadbench("convert a.geojson restored.graph --image a.tif").code == 0
    assert get_segment_set(read_graph("restored.graph")) == get_segment_set(CROSSROADS)


def test_tile_id_with_path_separator_is_rejected(roadbench, tmp_path):
    write_csv({"../outside": OVERPASS}, tmp_path / "invalid.csv")
    result = roadbench("convert invalid.csv out --to json")
    assert (result.code, "cannot be used as file names" in result.err) == (1, True)
    assert not (tmp_path / "outside.json").exists()
