import numpy as np
import pytest
import rasterio
from hypothesis import given
from PIL import Image
from scipy import ndimage

from roadbench import RoadGraph, read_graph, write_graph
from roadbench.errors import FormatError
from roadbench.formats.masks import read_aligned_mask, read_label_mask, read_mask_source
from roadbench.formats.source import PairOptions, ReadOptions
from roadbench.graph import Georeference
from roadbench.metrics import apls
from tests.graphs import CROSSROADS, make_graph, seeds
from tests.rasters import UTM, make_utm_profile, write_oriented_image, write_tiff

TRUTH = make_graph([(0, 40), (60, 45), (200, 60)], [(60, 45), (70, 160)])
IS_ROAD = TRUTH.to_mask((160, 200), width_px=7)
MASK = IS_ROAD * np.uint8(255)
PROBABILITIES = ndimage.gaussian_filter(IS_ROAD.astype(np.float32), 1.5)
LEVELS = np.round(PROBABILITIES * 255).astype(np.uint8)
IS_CORNER = np.zeros(MASK.shape, bool)
IS_CORNER[100:, 120:] = True


def trace_file(path, **options):
    return read_mask_source(path, ReadOptions(**options)).graph(1.0)


def write_png(directory, values, palette=None, **options):
    image = Image.fromarray(np.asarray(values, np.uint8))
    if palette is not None:
        image.putpalette(np.array(palette, np.uint8).tobytes())
    image.save(directory / "a.png", **options)
    return directory / "a.png"


def write_array(directory, values):
    np.save(directory / "a.npy", values)
    return directory / "a.npy"


def write_pages(directory, *pages):
    first, *others = map(Image.fromarray, pages)
    first.save(directory / "a.tif", save_all=True, append_images=others)
    return directory / "a.tif"


def colourize(colours, indices=IS_ROAD):
    return np.array(colours, np.uint8)[indices.astype(int)]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@given(seed=seeds)
def test_mask_round_trips(tmp_path, suffix, seed):
    x, y = np.random.default_rng(seed).uniform(60, 140, 2)
    graph = make_graph([(0, y), (x, y), (200, y + 20)], [(x, y), (x - 20, 200)])
    write_graph(graph, path := tmp_path / f"a{suffix}", shape=(200, 200))
    assert apls(graph, read_graph(path)).score > 0.97


def test_binary_jpeg_and_probability_masks_are_traced(tmp_path):
    is_road = CROSSROADS.to_mask((200, 200), width_px=5)
    Image.fromarray(is_road.astype(np.uint8)).save(tmp_path / "binary.png")
    Image.fromarray(is_road * np.uint8(255)).save(tmp_path / "lossy.jpg", quality=60)
    write_tiff(tmp_path / "probabilities.tif", np.where(is_road, 0.8, 0.3).astype(np.float32), **make_utm_profile(0.5))
    for name, pixel_size_m in (("binary.png", 1), ("lossy.jpg", 1), ("probabilities.tif", 0.5)):
        assert apls(CROSSROADS.transformed(pixel_size_m), read_graph(tmp_path / name)).score > 0.98


@pytest.mark.parametrize("mode", ["1", "L", "LA", "RGB", "RGBA", "P"])
def test_mask_is_read_in_every_png_mode(tmp_path, mode):
    Image.fromarray(MASK).convert(mode).save(tmp_path / "a.png")
    assert trace_file(tmp_path / "a.png") == RoadGraph.from_mask(IS_ROAD)


@pytest.mark.parametrize("quality", [30, 75, 100])
def test_jpeg_mask_stays_binary(tmp_path, quality):
    Image.fromarray(MASK).convert("RGB").save(tmp_path / "a.jpg", quality=quality)
    assert read_mask_source(tmp_path / "a.jpg", ReadOptions()).description.startswith("binary")


UNAMBIGUOUS_WRITERS = {
    "dark palette": lambda d: write_png(d, IS_ROAD, [(200, 200, 200), (0, 0, 64)]),
    "reversed palette": lambda d: write_png(d, ~IS_ROAD, [(255, 255, 255), (0, 0, 0)]),
    "palette with ignore": lambda d: write_png(d, np.where(IS_CORNER, 255, IS_ROAD), [(0, 0, 0)] + [(128, 0, 0)] * 255),
    "permuted grey palette": lambda d: write_png(d, 255 - LEVELS, [(255 - i,) * 3 for i in range(256)]),
    "two colours": lambda d: write_png(d, colourize([(68, 1, 84), (253, 231, 37)])),
    "red on white": lambda d: write_png(d, colourize([(255, 255, 255), (255, 0, 0)])),
    "red probabilities": lambda d: write_png(d, np.dstack((LEVELS, 0 * MASK, 0 * MASK))),
    "black on transparent": lambda d: write_png(d, colourize([(0, 0, 0, 0), (0, 0, 0, 255)])),
    "transparent corner": lambda d: write_png(d, np.dstack((MASK | IS_CORNER * 255, ~IS_CORNER * 255))),
    "nodata 0": lambda d: write_tiff(d / "a.tif", MASK, nodata=0),
    "nodata 255": lambda d: write_tiff(d / "a.tif", np.where(IS_CORNER, 255, IS_ROAD).astype(np.uint8), nodata=255),
    "nodata -9999": lambda d: write_tiff(d / "a.tif", np.where(IS_CORNER, -9999, PROBABILITIES), nodata=-9999),
    "inherited nodata": lambda d: write_tiff(d / "a.tif", (PROBABILITIES * 300).clip(0, 255).astype("u1"), nodata=255),
    "untagged NaN": lambda d: write_tiff(d / "a.tif", np.where(IS_CORNER, np.nan, PROBABILITIES)),
    "16-bit probabilities": lambda d: write_tiff(d / "a.tif", (PROBABILITIES * 65535).astype(np.uint16)),
    "array": lambda d: write_array(d, IS_ROAD),
    "array with batch axes": lambda d: write_array(d, PROBABILITIES[None, None].astype(np.float16)),
    "EXIF orientation": lambda d: write_oriented_image(d / "a.png", MASK, 6),
}


@pytest.mark.parametrize("name", UNAMBIGUOUS_WRITERS)
def test_unambiguous_file_needs_no_option(tmp_path, name):
    assert apls(TRUTH, trace_file(UNAMBIGUOUS_WRITERS[name](tmp_path))).score > 0.97


@pytest.mark.parametrize(
    ("write", "message", "options"),
    [
        (lambda d: write_pages(d, 0 * MASK, MASK, 0 * MASK), "3 pages.*--band", {"band": 2}),
        (lambda d: write_array(d, np.stack((1 - PROBABILITIES, PROBABILITIES))), "2 bands.*--band", {"band": 2}),
        (lambda d: write_array(d, np.dstack((1 - PROBABILITIES, PROBABILITIES))), "2 bands.*--band", {"band": 2}),
        (lambda d: write_png(d, np.dstack((LEVELS, 255 - LEVELS, MASK))), "colour map.*--band", {"band": 1}),
        (lambda d: write_tiff(d / "a.tif", MASK, nodata=255), "255 as nodata.*--mask-values", {"mask_values": (255,)}),
        (lambda d: write_png(d, 255 - MASK), "invert it.*--mask-values", {"mask_values": (0,)}),
        (
            lambda d: write_png(d, IS_ROAD + 2 * IS_CORNER, [(0, 0, 0), (9, 9, 90), (0, 255, 0)]),
            "values 0, 1, 2.*--mask-values",
            {"mask_values": (1,)},
        ),
        (
            lambda d: write_png(d, colourize([(0, 0, 0), (128, 64, 128), (0, 255, 0)], IS_ROAD + 2 * IS_CORNER)),
            "#804080 = 8405120.*--mask-values",
            {"mask_values": (8405120,)},
        ),
    ],
)
def test_ambiguous_file_is_refused_until_named_option_is_given(tmp_path, write, message, options):
    path = write(tmp_path)
    with pytest.raises(ValueError, match=message):
        trace_file(path)
    assert apls(TRUTH, trace_file(path, **options)).score > 0.97


@pytest.mark.parametrize(
    ("values", "message"),
    [(np.array([{}]), "not a NumPy array of numbers"), (np.zeros(5), "2-D or 3-D"), (np.ones((90, 2)), "coordinates")],
)
def test_array_that_is_no_mask_is_refused(tmp_path, values, message):
    with pytest.raises(FormatError, match=message):
        trace_file(write_array(tmp_path, values))


def test_one_bit_mask_ignores_class_values(tmp_path):
    Image.fromarray(IS_ROAD).save(tmp_path / "a.png")
    options = PairOptions(ReadOptions(mask_values=(2,), band=3)).get_side_options("truth")
    assert read_mask_source(tmp_path / "a.png", options).graph(1.0) == RoadGraph.from_mask(IS_ROAD)


def test_option_for_one_side_is_applied_literally(tmp_path):
    path = write_png(tmp_path, IS_ROAD)
    options = PairOptions(ReadOptions(mask_values=(2,)), proposal=ReadOptions(threshold=128))
    assert read_mask_source(path, options.get_side_options("proposal")).graph(1.0).is_empty
    with pytest.raises(ValueError, match="Name the side: --mask-values proposal:2"):
        read_mask_source(path, options.get_side_options("truth"))


def test_band_out_of_range_is_refused(tmp_path):
    with pytest.raises(FormatError, match="band=3 is out of range"):
        trace_file(write_pages(tmp_path, MASK, MASK), band=3)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("frame", [None, Georeference(UTM["crs"], UTM["transform"][:6])])
def test_written_mask_reads_back_at_its_own_scale(tmp_path, suffix, frame):
    write_graph(RoadGraph(TRUTH.nodes, TRUTH.edges, frame), path := tmp_path / f"a{suffix}")
    graph = read_graph(path, pixel_size_m=0.5)
    assert (graph.georeference, list(tmp_path.iterdir())) == (frame, [path])
    assert apls(TRUTH, graph).score > 0.97


@pytest.mark.parametrize(
    ("values", "crs", "transform"),
    [
        (MASK[::-1], UTM["crs"], (0.5, 0, 500000, 0, 0.5, 4700000 - 80)),
        (MASK.T, UTM["crs"], (0, 0.5, 500000, -0.5, 0, 4700000)),
        (MASK[::2, ::2], UTM["crs"], (1, 0, 500000, 0, -1, 4700000)),
        (np.pad(MASK, 20, mode="edge"), None, (0.5, 0, 499990, 0, -0.5, 4700010)),
        (MASK, None, (1, 0, 0, 0, -1, 160)),
    ],
)
def test_mask_is_aligned_to_image_by_its_transform(tmp_path, values, crs, transform):
    image_path = write_tiff(tmp_path / "image.tif", MASK, **make_utm_profile(0.5))
    mask_path = write_tiff(tmp_path / "mask.tif", values, crs=crs, transform=rasterio.Affine(*transform))
    graph = read_aligned_mask(mask_path, image_path, (100, 80), ReadOptions())
    assert apls(TRUTH.transformed(0.5), graph).score > 0.97


def test_mask_beside_its_image_is_refused(tmp_path):
    image_path = write_tiff(tmp_path / "image.tif", MASK, **UTM)
    mask_path = write_tiff(tmp_path / "mask.tif", MASK[:80], **UTM)
    with pytest.raises(FormatError, match=r"mask\.tif.*covers 50% of its image"):
        read_aligned_mask(mask_path, image_path, (200, 160), ReadOptions())


@pytest.mark.parametrize("values", [MASK, np.rot90(MASK)], ids=["upright", "stored"])
def test_mask_is_aligned_to_rotated_image(tmp_path, values):
    image_path = write_oriented_image(tmp_path / "image.jpg", MASK, 6)
    assert (
        apls(TRUTH, read_aligned_mask(write_png(tmp_path, values), image_path, (200, 160), ReadOptions())).score > 0.97
    )


def test_soft_labels_are_only_thresholded(tmp_path):
    graph = read_label_mask(write_array(tmp_path, PROBABILITIES), 0.5, ReadOptions())
    assert graph == RoadGraph.from_mask(PROBABILITIES >= 0.5, pixel_size_m=0.5)
