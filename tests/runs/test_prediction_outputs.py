import json
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from PIL import Image

from roadbench import RoadGraph, read_graph, runs
from roadbench.errors import FormatError, RunError
from roadbench.plugin import Prediction
from roadbench.runs.prediction_images import PredictionImage
from tests.graphs import make_graph
from tests.rasters import make_utm_profile, write_tiff
from tests.stripes import Stripe, create_registry

RUN = Path(__file__).parent / "format-2"  # Trained at 2 m/px.
PROBABILITIES = np.zeros((16, 32), np.float32)  # Cells of 8 m.
PROBABILITIES[2], PROBABILITIES[10, :8] = 0.75, 0.5


def predict(images, out, **options):
    return runs.predict(RUN, images, out, device="cpu", registry=create_registry(), **options)


@pytest.fixture
def image(tmp_path):
    """A GeoTIFF of 256 x 128 m, whose right quarter has no data."""
    pixels = np.full((64, 128, 4), 255, np.uint8)
    pixels[20, :, :3], pixels[:, 96:, 3] = 200, 0
    return write_tiff(tmp_path / "a.tif", pixels, photometric="RGB", alpha="YES", **make_utm_profile(2))


@pytest.fixture
def _give_probabilities(monkeypatch):
    prediction = Prediction(make_graph([(0, 20), (128, 20)], [(0, 84), (128, 84)]), PROBABILITIES, 8.0)
    monkeypatch.setattr(Stripe, "predict_images", lambda _, images: (prediction for _ in images))


@pytest.mark.usefixtures("_give_probabilities")
@pytest.mark.parametrize("output_format", ["geojson", "GPKG", "osm"])
def test_each_format_holds_roads_with_confidence(image, tmp_path, output_format):
    (path,) = predict([image], tmp_path / "out", format=output_format)
    assert path.name == f"a.{output_format.lower()}"
    assert read_graph(path).length_m == pytest.approx(256, abs=0.2)
    if output_format == "osm":
        assert path.read_text().count('k="confidence"') == 2
        return
    metadata, _, _, columns = pyogrio.raw.read(path, layer=0 if output_format == "geojson" else "roads")
    fields = dict(zip(metadata["fields"], columns, strict=True))
    assert fields["confidence"] == pytest.approx([0.75, 0.25], abs=0.01)
    assert fields["length_m"] == pytest.approx([128, 128], abs=0.1)
    assert len({*fields["u"], *fields["v"]}) == 4


@pytest.mark.usefixtures("_give_probabilities")
def test_probability_raster_is_aligned_with_image(image, tmp_path):
    predict([image], tmp_path / "out", probabilities=True)
    with rasterio.open(tmp_path / "out/a.probabilities.tif") as raster, rasterio.open(image) as source:
        assert (raster.crs, raster.bounds) == (source.crs, source.bounds)
        values = raster.read(1, masked=True)
    assert np.array_equal(values.data[:, :24], PROBABILITIES[:, :24])
    assert values.mask[:, 24:].all()


def test_method_without_probabilities_gives_null_confidence(image, tmp_path):
    with pytest.raises(RunError, match="Omit --probabilities"):
        predict([image], tmp_path / "out", probabilities=True)
    assert list((tmp_path / "out").iterdir()) == []
    document = json.loads(predict([image], tmp_path / "out")[0].read_text())
    assert [feature["properties"]["confidence"] for feature in document["features"]] == [None]
    assert shapely.from_wkt(document["roadbench:footprint"]).equals(shapely.box(0, 0, 192, 128))


def test_invalid_format_is_rejected_before_inference(image, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "b.png")
    with pytest.raises(FormatError, match="Did you mean 'gpkg'"):
        predict([image], tmp_path / "out", format="gpk")
    with pytest.raises(FormatError, match=r"b\.osm.*no georeference"):
        predict([image, tmp_path / "b.png"], tmp_path / "out", format="osm", pixel_size_m=2)
    assert not (tmp_path / "out").exists()


def test_command_prints_paths_on_stdout_and_lengths_on_stderr(roadbench, image, monkeypatch):
    graphs = iter([make_graph([(0, 1), (100, 1)]), RoadGraph()])
    monkeypatch.setattr(Stripe, "predict", lambda *_: next(graphs))
    monkeypatch.setattr("roadbench.runs.weights.installed", create_registry)
    Path("b.tif").write_bytes(image.read_bytes())
    code, out, err = roadbench(f"predict {RUN} a.tif b.tif --out maps --format gpkg --device cpu")
    assert (code, out.split()) == (0, ["maps/a.gpkg", "maps/b.gpkg"])
    assert err.splitlines() == [
        "a.tif: 100 m of road.",
        "b.tif: no roads were found.",
        "Found 100 m of road in 2 images.",
    ]


@pytest.mark.parametrize("width_px", [100, 4201])
def test_footprint_keeps_holes_and_drops_specks(width_px):
    valid_mask = np.ones((100, width_px), bool)
    valid_mask[20:60, 30:50] = valid_mask[80, ::4] = False
    footprint = PredictionImage(Path(), None, valid_mask, 0.5, None).trace_footprint()
    assert footprint.equals(shapely.box(0, 0, width_px / 2, 50) - shapely.box(15, 10, 25, 30))
    assert PredictionImage(Path(), None, valid_mask & False, 0.5, None).trace_footprint().is_empty
