import json

import pytest
from PIL import Image

from roadbench import write_graph
from roadbench.datasets import roadtracer
from roadbench.metrics import apls
from tests.datasets.synthetic import (
    ROADS,
    create_dataset,
    write_image,
)


def test_roadtracer_clips_city_graphs_to_tiles(roadbench, tmp_path, monkeypatch):
    monkeypatch.setattr(roadtracer, "TILE_PX", 64)
    monkeypatch.setattr(roadtracer.RoadTracer, "side_px", 128)
    city = ROADS.transformed(offset=-64)
    for name in ("san jose", "new york"):
        write_graph(city, tmp_path / f"data/graphs/{name}.graph")
    for x, y in ((-1, -1), (0, -1), (-1, 0), (0, 0)):
        write_image(tmp_path / f"data/imagery/new york_{x}_{y}_sat.png", 64)
    write_image(tmp_path / "data/imagery/san jose_0_-1_sat.png", 64)
    splits = create_dataset("roadtracer").load(tmp_path / "data/imagery")
    (train,), (test,) = splits.train, splits.test
    assert (train.id, test.id, test.pixel_size_m) == ("san jose_0_-1", "new york", 0.6)
    assert apls(ROADS.transformed(0.6), test.graph).score == pytest.approx(1)
    assert train.graph.length_m == pytest.approx(0.6 * (64 + 34))
    assert (test.image[:64, 64:] == Image.open(tmp_path / "data/imagery/new york_0_-1_sat.png")).all()
    write_graph(city, tmp_path / "vecroad/graphs/vecroad_4/post/ny.graph")
    result = roadbench("evaluate roadtracer vecroad --data-dir data --json")
    assert result.code == 0, result.err
    standard, vecroad = json.loads(result.out)["protocols"]
    assert (standard["scores"]["apls"], vecroad["scores"]["apls"]) == pytest.approx((1, 1))
    assert "pixel_size_m=0.6|window_px=(0.0,0.0,8192.0,8192.0)" in vecroad["signature"]
