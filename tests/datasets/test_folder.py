import json
import shutil
from itertools import product

import numpy as np
import pytest
import rasterio
from PIL import Image

from roadbench import write_graph
from roadbench.datasets.folder import Folder, FolderSettings
from roadbench.datasets.splits import load_recorded_splits
from roadbench.errors import DatasetError, FormatError
from roadbench.graph import Georeference
from roadbench.metrics import apls
from tests.datasets.synthetic import get_tile_ids, write_image
from tests.graphs import make_graph
from tests.rasters import UTM, make_utm_profile, write_tiff
from tests.shared import DATA_DIRECTORY, needs_shared

ROADS = make_graph([(0, 30), (150, 30), (200, 30)], [(150, 30), (150, 120)])


def make_noise_image(seed):
    return np.random.default_rng(seed).integers(256, size=(120, 200, 3), dtype=np.uint8)


@pytest.fixture
def root(tmp_path):
    for seed, split in enumerate(("train", "Val", "test")):
        for kind, values in (("images", make_noise_image(seed)), ("masks", ROADS.to_mask((120, 200), width_px=5))):
            (tmp_path / split / kind).mkdir(parents=True)
            Image.fromarray(values).save(tmp_path / split / kind / "a.png")
    return tmp_path


def load_splits(root, **settings):
    return Folder(FolderSettings(**settings)).load(root)


def test_masks_are_traced_at_pixel_size(root):
    splits = load_splits(root, pixel_size_m=0.5)
    assert (splits.validation[0].image == make_noise_image(1)).all()
    assert apls(ROADS.transformed(0.5), splits.test[0].graph).score > 0.98
    assert splits.fingerprint != load_splits(root).fingerprint


def test_graphs_override_masks_and_are_clipped(root):
    write_graph(make_graph([(-50, 10), (300, 10)]), root / "test/graphs/a.json")
    assert load_splits(root).test[0].graph == make_graph([(0, 10), (200, 10)])


def test_georeferenced_images_are_resampled_and_labels_aligned(root):
    (root / "test/images/a.png").unlink()
    write_tiff(root / "test/images/a.tif", make_noise_image(5), **make_utm_profile(0.5))
    assert apls(ROADS.transformed(0.5), load_splits(root).test[0].graph).score > 0.98
    shifted_frame = Georeference(UTM["crs"], (0.5, 0, 499900, 0, -0.5, 4700000))
    write_graph(ROADS.transformed(offset=(200, 0)).to_frame(shifted_frame), root / "test/graphs/a.geojson")
    (tile,) = load_splits(root).test
    assert tile.image.shape == (60, 100, 3)
    assert apls(ROADS.transformed(0.5), tile.graph).score == pytest.approx(1)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: (root / "train/images/a.png").unlink(), "no train directory with images"),
        (lambda root: Image.new("L", (200, 120), 255).save(root / "test/masks/a.png"), "invert it"),
        (lambda root: (root / "train/masks/a.png").unlink(), r"no file of the same name.*a\.png"),
        (lambda root: (root / "train/images/a.png").write_text("hello"), r"Cannot read the image.*a\.png"),
        (lambda root: Image.new("L", (9, 9)).save(root / "test/masks/a.png"), "9 x 9 px and its image is 200 x 120"),
        (lambda root: Image.fromarray(make_noise_image(0)).save(root / "test/images/a.png"), "also used for training"),
        (lambda root: write_graph(ROADS.transformed(offset=900), root / "test/graphs/a.json"), "outside its image"),
    ],
)
def test_invalid_dataset_error_names_cause(root, corrupt, message):
    corrupt(root)
    with pytest.raises((DatasetError, FormatError), match=message):
        load_splits(root)


def write_pairs(root, image, mask, count=10, start=0):
    for k in range(start, start + count):
        for name, values in (
            (image, make_noise_image(k)),
            (mask, ROADS.to_mask((120, 200), width_px=5) * np.uint8(255)),
        ):
            (path := root / name.format(k)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/sat/{{}}.png", "{split}/map/{{}}.png"),
        ("images/{split}/{{}}.JPG", "Labels/{split}/{{}}.png"),
        ("download/{split}/{{}}.tif", "download/{split}_labels/{{}}.tif"),
        ("{split}/{{}}_sat.jpg", "{split}/{{}}_mask.png"),
        ("{split} set/img/img_{{}}.png", "{split} set/ground_truth/gt_{{}}.jpg"),
    ],
)
def test_common_layouts_are_detected(tmp_path, image, mask):
    for start, (split, count) in enumerate((("training", 3), ("valid", 1), ("Testing", 2))):
        write_pairs(tmp_path, image.format(split=split), mask.format(split=split), count, 10 * start)
    splits = load_splits(tmp_path)
    assert [len(tiles) for tiles in splits.by_name.values()] == [3, 1, 2]
    assert apls(ROADS, splits.test[0].graph).score > 0.98


def test_missing_split_comes_from_seed_or_split_file(tmp_path):
    write_pairs(tmp_path, "images/{}.png", "masks/{}.png")
    splits = load_splits(tmp_path)
    assert [len(tiles) for tiles in splits.by_name.values()] == [8, 1, 1]
    assert splits.fingerprint == load_splits(tmp_path).fingerprint != load_splits(tmp_path, split_seed=1).fingerprint
    (tmp_path / "split.json").write_text('{"Train": [1, 2], "test": ["3"]}')
    assert [tile.id for tile in load_splits(tmp_path, split_file=tmp_path / "split.json").test] == ["3"]


def test_bit_depths_bands_and_sizes_can_be_mixed(root):
    grey = make_noise_image(7)[..., 0]
    for name, image in (
        ("grey", grey[:90]),
        ("uint16", grey.astype(np.uint16) * 40),
        ("alpha", np.dstack((make_noise_image(8), grey | 255))),
    ):
        Image.fromarray(image).save(root / f"train/images/{name}.png")
        Image.fromarray(ROADS.to_mask(image.shape[:2], width_px=5)).save(root / f"train/masks/{name}.png")
    tiles = {tile.id: tile.image for tile in load_splits(root).train}
    assert (tiles["grey"] == grey[:90, :, None]).all()
    assert (tiles["alpha"] == make_noise_image(8)).all()
    assert np.abs(tiles["uint16"].astype(int) - grey[..., None]).max() < 8


@needs_shared
def test_massachusetts_graphs_align_with_masks():
    root = DATA_DIRECTORY / "massachusetts-crops"
    splits = load_splits(root)
    assert [len(tiles) for tiles in splits.by_name.values()] == [326, 24, 37]
    masks = np.array([Image.open(root / f"val/masks/{tile.id}.png").convert("1") for tile in splits.validation])
    assert masks[np.array([tile.graph.to_mask((400, 400), width_px=1) for tile in splits.validation])].mean() > 0.98
    assert np.array([tile.graph.to_mask((400, 400), width_px=12) for tile in splits.validation])[masks].mean() > 0.98


def test_oversized_mask_is_rejected(root, monkeypatch):
    monkeypatch.setattr("roadbench.formats.mask_bands.MAX_MASK_PIXELS", 120 * 200 - 1)
    with pytest.raises(FormatError, match=r"masks/a\.png.*limit for a mask"):
        load_splits(root)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/images/{city}/{{}}.png", "{split}/masks/{city}/{{}}.png"),
        ("{split}/{city}/images/{{}}.png", "{split}/{city}/masks/{{}}.png"),
        ("images/{split}/{city}/{{}}.png", "masks/{split}/{{}}_mask.png"),
        ("{split}/{city}/{{}}_sat.png", "{split}/{city}/{{}}_mask.png"),
        ("{split}_crops/images/{city}/{{}}.png", "{split}_crops/gt/{city}/{{}}.png"),
        ("{split}2017/images/{{}}.png", "{split}2017/masks/{{}}.png"),
    ],
)
def test_tiles_in_subdirectories_are_loaded(tmp_path, image, mask):
    for index, (split, city) in enumerate(product(("train", "val"), ("paris", "oslo"))):
        write_pairs(tmp_path, image.format(split=split, city=city), mask.format(split=split, city=city), 1, index)
    assert get_tile_ids(load_splits(tmp_path)) in (
        [["0", "1"], [], ["2", "3"]],
        [["0_sat", "1_sat"], [], ["2_sat", "3_sat"]],
    )


def test_repeated_stems_are_prefixed_and_keep_their_labels(root):
    write_pairs(root, "test/images/paris/a.png", "test/masks/paris/a.png", 1, start=7)
    write_image(root / "test/overlays/a.png")
    Image.new("L", (200, 120)).save(root / "test/masks/paris/a.png")
    assert {tile.id: tile.graph.is_empty for tile in load_splits(root).test} == {"a": False, "paris_a": True}


def test_test_directory_alone_is_not_split_again(tmp_path):
    write_pairs(tmp_path, "test/images/{}.png", "test/masks/{}.png", 4)
    for data_dir in (tmp_path, tmp_path / "test"):
        assert get_tile_ids(load_splits(data_dir)) == [[], [], ["0", "1", "2", "3"]]
    assert len(Folder(FolderSettings()).load_ground_truth(tmp_path).graphs) == 4


def test_labels_on_no_data_are_clipped_but_kept_for_other_protocols(root):
    image = make_noise_image(2)
    image[:, :100] = 255
    Image.fromarray(image).save(root / "test/images/a.png")
    truth = Folder(FolderSettings()).load_ground_truth(root)
    assert apls(ROADS, truth.unclipped_graphs["a"]()).score > 0.98
    assert truth.graphs["a"]().length_m == pytest.approx(ROADS.length_m - 100, abs=3)


@pytest.mark.parametrize("mask_values", [3, "3,4", [3]])
def test_mask_values_select_the_road_class(root, mask_values):
    classes = np.where(ROADS.to_mask((120, 200), width_px=5), 3, np.arange(200) // 100 + 1).astype(np.uint8)
    for path in root.glob("*/masks/a.png"):
        Image.fromarray(classes).save(path)
    with pytest.raises(FormatError, match=r"mask.values"):
        load_splits(root)
    assert apls(ROADS, load_splits(root, mask_values=mask_values).test[0].graph).score > 0.98


def test_fingerprint_depends_only_on_file_contents(root, tmp_path_factory, monkeypatch):
    splits, copy = load_splits(root), tmp_path_factory.mktemp("copy")
    shutil.copytree(root, copy, copy_function=shutil.copyfile, dirs_exist_ok=True)
    (copy / "test/images/a.png.aux.xml").write_text("<PAMDataset><Metadata/></PAMDataset>")
    with monkeypatch.context() as patch:
        patch.setattr("roadbench.datasets.image_labels.read_aligned_mask", lambda *_: ROADS.transformed(0.99))
        converted_differently = load_splits(copy)
    assert converted_differently.fingerprint == splits.fingerprint
    assert converted_differently.content_fingerprint != splits.content_fingerprint
    (root / "test/images/a.pgw").write_text("0.5\n0\n0\n-0.5\n1000\n2000\n")
    assert load_splits(root).fingerprint != splits.fingerprint
    assert load_splits(root).test[0].image.shape == (60, 100, 3)


def write_overlapping_tiles(root):
    for index in range(10):
        transform = rasterio.Affine(1, 0, 500_000 + 150 * index, 0, -1, 4_700_000)
        write_tiff(root / f"images/{index}.tif", make_noise_image(index), crs=UTM["crs"], transform=transform)
        write_graph(ROADS, root / f"graphs/{index}.json")


def test_seeded_split_of_overlapping_tiles_is_spatial(tmp_path):
    write_overlapping_tiles(tmp_path)
    train, validation, (test_id,) = get_tile_ids(splits := load_splits(tmp_path))
    assert min(abs(int(tile_id) - int(test_id)) for tile_id in train + validation) == 2
    assert "2 tiles that overlap held-out tiles were left out." in splits.notes


def test_given_split_with_overlap_is_rejected_unless_it_is_a_stored_run(tmp_path):
    write_overlapping_tiles(tmp_path)
    ids_by_split = {"train": ["0", "2"], "validation": ["7"], "test": ["1"]}
    (tmp_path / "split.json").write_text(json.dumps(ids_by_split))
    with pytest.raises(DatasetError, match="overlap the footprints"):
        load_splits(tmp_path, split_file=tmp_path / "split.json")
    splits = load_recorded_splits(Folder(FolderSettings()), tmp_path, ids_by_split)
    assert get_tile_ids(splits) == list(ids_by_split.values())
    assert "inflates the scores" in splits.notes[-1]
    with pytest.raises(DatasetError, match="lacks its test tiles 10"):
        load_recorded_splits(Folder(FolderSettings()), tmp_path, ids_by_split | {"test": ["10"]})


def test_seeded_split_leaves_out_copies_of_test_images(tmp_path):
    write_pairs(tmp_path, "images/{}.png", "masks/{}.png")
    train, _, (test_id,) = get_tile_ids(load_splits(tmp_path))
    Image.fromarray(make_noise_image(int(test_id))[::-1]).save(tmp_path / f"images/{train[0]}.png")
    assert get_tile_ids(load_splits(tmp_path))[0] == train[1:]


@pytest.mark.parametrize("coordinates", ["pixels", "declared metres", "pixels declared as metres", "map without CRS"])
def test_vector_labels_are_scaled_once(root, coordinates):
    (root / "test/images/a.pgw").write_text("0.5\n0\n0\n-0.5\n1000.25\n1999.75\n")
    (path := root / "test/graphs/a.json").parent.mkdir()
    if "declared" in coordinates:
        write_graph(ROADS if "pixels" in coordinates else ROADS.transformed(0.5), path)
    else:
        graph = ROADS if coordinates == "pixels" else ROADS.transformed((0.5, -0.5), (1000, 2000))
        path.write_text(json.dumps({"nodes": graph.nodes.tolist(), "edges": graph.edges.tolist()}))
    assert load_splits(root).test[0].graph == ROADS.transformed(0.5)


def test_where_selects_vector_labels(root):
    features = [
        {
            "type": "Feature",
            "properties": {"lanes": y},
            "geometry": {"type": "LineString", "coordinates": [[0, y], [200, y]]},
        }
        for y in (1, 100)
    ]
    (root / "test/masks/a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    assert load_splits(root, where="lanes > 1").test[0].graph == make_graph([(0, 100), (200, 100)])
