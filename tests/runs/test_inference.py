import json
import shutil

import numpy as np
import pytest
from PIL import Image

from roadbench import read_graph, runs
from roadbench.datasets.demo import generate_tile
from roadbench.errors import FormatError, RunError
from roadbench.graph import Georeference
from roadbench.metrics import apls, topo
from tests.rasters import UTM, make_utm_profile, write_tiff

TILE = generate_tile("town", 640, np.random.default_rng(7))
FRAME = Georeference(UTM["crs"], UTM["transform"][:6])


@pytest.fixture(scope="module")
def plain_graph_path(trained, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plain")
    Image.fromarray(TILE.image).save(directory / "town.png")
    (path,) = runs.predict(trained[0], [directory / "town.png"], directory)
    return path


def predict_image(trained, path, **options):
    return read_graph(runs.predict(trained[0], [path], path.parent / "out", **options)[0], frame=FRAME)


def test_plain_image_yields_metres_and_overlay(plain_graph_path):
    assert read_graph(plain_graph_path).georeference is None
    assert topo(TILE.graph, read_graph(plain_graph_path)).f1 > 0.3
    assert sorted(path.name for path in plain_graph_path.parent.iterdir()) == [
        "town.geojson",
        "town.overlay.jpg",
        "town.png",
    ]


def test_finer_geotiff_is_resampled_and_yields_longitude_latitude(trained, plain_graph_path, tmp_path):
    fine = np.asarray(Image.fromarray(TILE.image).resize((1280, 1280), Image.Resampling.LANCZOS))
    graph = predict_image(trained, write_tiff(tmp_path / "fine.tif", fine, **make_utm_profile(0.5)))
    assert topo(read_graph(plain_graph_path), graph).f1 > 0.8
    position = json.loads((tmp_path / "out/fine.geojson").read_text())["features"][0]["geometry"]["coordinates"][0]
    assert position == pytest.approx([-69, 42.45], abs=0.01)


def test_window_size_does_not_change_prediction(trained, plain_graph_path):
    assert (
        apls(
            read_graph(plain_graph_path),
            predict_image(trained, plain_graph_path.with_suffix(".png"), settings={"window_px": 512}),
        ).score
        > 0.98
    )


def test_nodata_pixels_have_no_roads(trained, tmp_path):
    alpha = np.full((640, 640), 255, np.uint8)
    alpha[:, 300:312] = alpha[500:] = 0
    graph = predict_image(
        trained, write_tiff(tmp_path / "a.tif", np.dstack((TILE.image, alpha)), photometric="RGB", alpha="YES", **UTM)
    )
    road_mask = graph.to_mask((640, 640), width_px=1)
    assert road_mask.sum() > 1000
    assert not road_mask[:, 301:311].any()
    assert not road_mask[501:].any()


def test_existing_outputs_and_invalid_inputs_are_rejected(trained, plain_graph_path, tmp_path):
    image = plain_graph_path.with_suffix(".png")
    with pytest.raises(RunError, match="--overwrite"):
        runs.predict(trained[0], [image], plain_graph_path.parent)
    with pytest.raises(RunError, match="duplicate stems: town"):
        runs.predict(trained[0], [image, tmp_path / "town.tif"], tmp_path)
    with pytest.raises(FormatError, match=r"absent\.tif"):
        runs.predict(trained[0], [image, tmp_path / "absent.tif"], tmp_path)
    assert list(tmp_path.iterdir()) == []
    copy = shutil.copytree(trained[0], tmp_path / "copy")
    (copy / "weights.safetensors").write_bytes(b"corrupt")
    with pytest.raises(RunError, match="does not match the hash"):
        runs.predict(copy, [image], tmp_path)
