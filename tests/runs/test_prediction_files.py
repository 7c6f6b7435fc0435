import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image

from roadbench import read_graph, runs
from roadbench.datasets.spacenet.chips import convert_chip_image, read_chip_graph
from roadbench.errors import FormatError, RunError
from tests.chips import ROADS, write_chip
from tests.graphs import make_graph
from tests.rasters import write_tiff
from tests.stripes import Stripe, create_registry

RUN = Path(__file__).parent / "format-2"  # Trained at 2 m/px.


def predict(images, out, run=RUN, **options):
    return runs.predict(run, images, out, device="cpu", registry=create_registry(), **options)


@pytest.fixture
def images(tmp_path):
    pixels = np.zeros((64, 128, 3), np.uint8)
    pixels[20] = 200
    for name in "abc":
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    return sorted(tmp_path.glob("*.png"))


def interrupt_at_second_image(monkeypatch, images, out, **options):
    with monkeypatch.context() as patch:
        graphs = iter([make_graph([(0, 1), (9, 1)])])
        patch.setattr(Stripe, "predict", lambda *_: next(graphs))
        with pytest.raises(RunError, match="failed on"):
            predict(images, out, pixel_size_m=2, **options)


@pytest.mark.parametrize("overwrite", [False, True])
def test_repeated_call_keeps_its_own_outputs(images, tmp_path, monkeypatch, overwrite):
    interrupt_at_second_image(monkeypatch, images, tmp_path / "out", overwrite=overwrite)
    paths = predict(images, tmp_path / "out", pixel_size_m=2, overwrite=overwrite)
    assert [read_graph(path).length_m for path in paths] == [9, 256, 256]
    assert len(list((tmp_path / "out").iterdir())) == 6


@pytest.mark.parametrize("index", [0, 2])
def test_repeated_call_does_not_adopt_outputs_of_another_call(images, tmp_path, monkeypatch, index):
    interrupt_at_second_image(monkeypatch, images, tmp_path / "out")
    predict([images[index]], tmp_path / "out", pixel_size_m=2, settings={"offset": 5}, overwrite=index == 0)
    with pytest.raises(RunError, match=rf"{images[index].stem}\.geojson.*--overwrite"):
        predict(images, tmp_path / "out", pixel_size_m=2)
    paths = predict(images, tmp_path / "out", pixel_size_m=2, overwrite=True)
    assert read_graph(paths[index]).nodes[0, 1] == 40


def test_inputs_and_runs_are_not_overwritten(images, tmp_path):
    overlay = shutil.copy(RUN / "images/b.jpg", tmp_path / "a.overlay.jpg")
    with pytest.raises(RunError, match="would replace an input"):
        predict([images[0], overlay], tmp_path, pixel_size_m=2, overwrite=True)
    run = shutil.copytree(RUN, tmp_path / "run")
    with pytest.raises(RunError, match="part of a run"):
        predict(images, run / "predictions", pixel_size_m=2, overwrite=True)


def test_output_reads_back_at_its_own_scale(images, tmp_path):
    (path,) = predict(images[:1], tmp_path / "out", pixel_size_m=2)
    assert read_graph(path).length_m == read_graph(path, pixel_size_m=2).length_m == 256


def test_world_file_gives_pixel_size(images, tmp_path):
    with pytest.raises(FormatError, match="--pixel-size"):
        predict(images[:1], tmp_path / "out")
    (tmp_path / "a.pgw").write_text("2\n0\n0\n-2\n500001\n4699999\n")
    assert read_graph(predict(images[:1], tmp_path / "out")[0]).length_m == 256


@pytest.fixture
def seen_images(monkeypatch):
    images = []
    monkeypatch.setattr(Stripe, "predict", lambda _, image, pixel_size_m: images.append(image) or ROADS)
    return images


def copy_run(tmp_path, dataset):
    path = shutil.copytree(RUN, tmp_path / dataset) / "record.json"
    document = json.loads(path.read_text())
    document["dataset"] |= {"name": dataset, "pixel_size_m": 1}
    path.write_text(json.dumps(document))
    return path.parent


@pytest.mark.parametrize(("layout", "products"), [("new", ["PS-RGB"]), ("pan_mul", ["PAN", "MUL"])])
def test_spacenet_chip_is_seen_as_in_training(tmp_path, seen_images, layout, products):
    write_chip(tmp_path / "data", layout, 1)
    paths = [next(tmp_path.glob(f"data/*/{product}/*.tif")) for product in products]
    (output,) = predict(paths[:1], tmp_path / "out", copy_run(tmp_path, "spacenet"))
    assert np.array_equal(seen_images[0], convert_chip_image(*paths)[0])
    assert read_chip_graph(output, paths[0]).length_m == pytest.approx(ROADS.length_m, abs=0.1)
    predict(paths[:1], tmp_path / "other", copy_run(tmp_path, "folder"))
    assert seen_images[1].shape == pytest.approx((390, 317, 3), abs=1)  # True metres, as `folder` trains.


def test_spacenet_crop_and_plain_chip_get_nominal_scale(tmp_path, seen_images):
    transform = rasterio.Affine(2.7e-6, 0, -115, 0, -2.7e-6, 36)
    crop = write_tiff(tmp_path / "crop.tif", np.ones((325, 650, 3), np.uint8), crs="EPSG:4326", transform=transform)
    for name in ("AOI_2_Vegas_img1.png", "village.png"):
        Image.new("RGB", (1300, 1300), "grey").save(tmp_path / name)
    predict([crop, *sorted(tmp_path.glob("*.png"))], tmp_path / "out", copy_run(tmp_path, "spacenet"))
    assert [image.shape[:2] for image in seen_images] == [(100, 200), (400, 400), (1300, 1300)]
