"""Tests of the scene dataset, on synthetic imagery in which roads are red and the other bands are noise."""

import json
import shutil

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from rasterio.warp import Resampling, calculate_default_transform, reproject

from roadbench import RoadGraph
from roadbench.datasets import load_dataset
from roadbench.errors import DatasetError, FormatError
from roadbench.graph import Georeference
from tests.datasets.synthetic import get_tile_ids, write_image

CRS, SIDE_PX = "EPSG:32619", 512
FRAME = Georeference(CRS, (1, 0, 500_000, 0, -1, 4_700_000))
OFFSETS = np.arange(16, SIDE_PX, 32)
LINES = [line for at in OFFSETS for line in ([(-50, at), (SIDE_PX + 50, at)], [(at, -50), (at, SIDE_PX + 50)])]
IMAGE = np.random.default_rng(0).integers(20, 230, (SIDE_PX, SIDE_PX, 3), dtype=np.uint8)
IMAGE[..., 0] = np.where(RoadGraph.from_linestrings(LINES).to_mask((SIDE_PX, SIDE_PX), width_px=4), 240, 20)


def write_geotiff(path, image=IMAGE, left=0, top=0, crs=CRS, transform=None, **profile):
    transform = transform or rasterio.Affine(*FRAME.transform) @ rasterio.Affine.translation(left, top)
    height, width, count = image.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, crs, transform, image.dtype, **profile) as raster:
        raster.write(image.transpose(2, 0, 1))


def write_vectors(path, shapes, crs="EPSG:4326", **options):
    wkbs = shapely.to_wkb(shapely.transform(shapes, lambda xy: FRAME.to_crs(xy, crs)))
    pyogrio.raw.write(path, wkbs, [], [], crs=crs, geometry_type=shapes[0].geom_type, **options)


def write_roads(path, lines=LINES, **options):
    write_vectors(path, shapely.linestrings(lines), **options)


def write_openstreetmap(path, header=""):
    points = FRAME.to_crs(np.reshape(LINES, (-1, 2)).astype(float))
    nodes = "".join(f'<node id="{i}" lon="{lon:.7f}" lat="{lat:.7f}"/>' for i, (lon, lat) in enumerate(points, 1))
    ways = "".join(
        f'<way id="{i}"><nd ref="{2 * i - 1}"/><nd ref="{2 * i}"/><tag k="highway" v="residential"/></way>'
        for i in range(1, len(LINES) + 1)
    )
    path.write_text(f'<osm version="0.6">{header}{nodes}{ways}</osm>')


@pytest.fixture
def root(tmp_path):
    write_geotiff(tmp_path / "town.tif")
    write_roads(tmp_path / "roads.geojson")
    return tmp_path


def load_scene(root, **settings):
    return load_dataset("scene", root, settings=settings)


def list_tiles(splits):
    return [*splits.train, *splits.validation, *splits.test]


def get_outline(tiles):
    corners = [FRAME.from_crs(tile.footprint.get_corners(0), tile.footprint.frame.crs) for tile in tiles]
    return shapely.union_all(shapely.polygons(corners))


def get_source_pixels(tile):
    left, top, right, bottom = map(round, get_outline([tile]).bounds)
    return IMAGE[top:bottom, left:right]


def assert_roads_match_pixels(splits):
    for tile in list_tiles(splits):
        shape, pixel_size_m = tile.image.shape[:2], tile.pixel_size_m
        is_red = tile.image[..., 0] > 130
        assert is_red[tile.graph.to_mask(shape, width_px=1.2, pixel_size_m=pixel_size_m)].mean() > 0.95
        assert tile.graph.to_mask(shape, width_px=6, pixel_size_m=pixel_size_m)[is_red].mean() > 0.9


def assert_splits_are_buffered(splits, buffer_m=32):
    train, validation, test = map(get_outline, splits.by_name.values())
    assert min(train.distance(validation), train.distance(test), validation.distance(test)) > buffer_m - 0.5


def test_tiles_are_unresampled_crops_in_buffered_splits(root):
    splits = load_scene(root)
    assert [len(ids) for ids in get_tile_ids(splits)] == [12, 2, 2]
    assert all(np.array_equal(tile.image, get_source_pixels(tile)) for tile in list_tiles(splits))
    assert get_outline(list_tiles(splits)).area > 0.8 * SIDE_PX**2
    assert_roads_match_pixels(splits)
    assert_splits_are_buffered(splits)
    assert_splits_are_buffered(load_scene(root, buffer_m=60, split_seed=1), 60)
    assert get_tile_ids(load_dataset("scene", root, test_only=True)) == [[], [], get_tile_ids(splits)[2]]


@pytest.mark.parametrize("name", ["roads.shp", "no_prj.shp", "bay_area.gpkg", "map.osm", "mask.tif"])
def test_road_formats_align_with_imagery(tmp_path, name):
    write_geotiff(tmp_path / "town.tif")
    if name == "map.osm":
        write_openstreetmap(tmp_path / name)
    elif name == "mask.tif":
        write_geotiff(tmp_path / name, (IMAGE[..., :1] > 130).astype(np.uint8))
    else:
        write_roads(tmp_path / name, crs=CRS if name == "no_prj.shp" else "EPSG:2249")
    (tmp_path / "no_prj.prj").unlink(missing_ok=True)
    assert_roads_match_pixels(load_scene(tmp_path))


def test_overlapping_images_of_other_crs_and_resolution_are_composited(tmp_path):
    write_roads(tmp_path / "roads.gpkg")
    write_geotiff(tmp_path / "west.tif", IMAGE[:, :340])
    east, east_transform = IMAGE[:, 200:], rasterio.Affine(*FRAME.transform) @ rasterio.Affine.translation(200, 0)
    bounds = rasterio.transform.array_bounds(*east.shape[:2], east_transform)
    transform, width, height = calculate_default_transform(CRS, "EPSG:3395", 312, 512, *bounds, resolution=0.9)
    warped = np.zeros((3, height, width), np.uint8)
    reproject(
        east.transpose(2, 0, 1), warped, east_transform, src_crs=CRS, dst_transform=transform, dst_crs="EPSG:3395",
        resampling=Resampling.bilinear,
    )  # fmt: skip
    write_geotiff(tmp_path / "east.tif", warped.transpose(1, 2, 0), crs="EPSG:3395", transform=transform, nodata=0)
    splits = load_scene(tmp_path)
    tiles = list_tiles(splits)
    assert get_outline(tiles).area == pytest.approx(sum(tile.image[..., 0].size for tile in tiles))
    assert get_outline(tiles).bounds[2] > SIDE_PX - 2
    assert_roads_match_pixels(splits)
    assert_splits_are_buffered(splits)


def test_separate_images_keep_their_own_grids(root):
    other_frame = Georeference("EPSG:32733", FRAME.transform)
    write_geotiff(root / "village.tif", np.dstack((IMAGE[..., 0], IMAGE[..., 1:].T.transpose(1, 2, 0)[:, ::-1] // 2)),
                  crs=other_frame.crs)  # fmt: skip
    lines = [frame.to_crs(np.array(line, float)).tolist() for frame in (FRAME, other_frame) for line in LINES]
    (root / "roads.geojson").write_text(json.dumps({"type": "MultiLineString", "coordinates": lines}))
    splits = load_scene(root)
    assert {tile.graph.georeference.crs for tile in list_tiles(splits)} == {CRS, other_frame.crs}
    assert_roads_match_pixels(splits)


@pytest.mark.parametrize(("fill", "profile"), [(0, {"nodata": 0}), (255, {})])
def test_no_data_is_unlabelled_or_filled_from_another_image(root, fill, profile):
    image = IMAGE.copy()
    image[:150, :170] = fill
    write_geotiff(root / "town.tif", image, **profile)
    tiles = list_tiles(load_scene(root))
    assert not get_outline(tiles).contains(shapely.Point(60, 60))
    assert min((tile.image == fill).all(axis=2).mean() for tile in tiles) == 0
    for tile in tiles:
        is_fill = (tile.image == fill).all(axis=2)
        assert is_fill[tile.graph.to_mask(is_fill.shape, width_px=1.2)].mean() < 0.01
    write_geotiff(root / "patch.tif", IMAGE[:200, :200])
    assert all(np.array_equal(tile.image, get_source_pixels(tile)) for tile in list_tiles(load_scene(root)))


@pytest.mark.parametrize("name", ["area.geojson", "Study_AOI.shp", "area.gpkg"])
def test_area_removes_pixels_and_roads_outside_it(root, name):
    area = shapely.Polygon([(0, 0), (512, 0), (512, 200), (200, 512), (0, 512)])
    write_vectors(root / name, [area])
    splits = load_scene(root)
    assert_roads_match_pixels(splits)
    for tile in list_tiles(splits):
        outline = get_outline([tile])
        assert tile.image.any(axis=2).sum() == pytest.approx(outline.intersection(area).area, rel=0.01)
    assert not area.covers(get_outline(list_tiles(splits)))


def test_openstreetmap_bounds_are_the_default_area(tmp_path):
    write_geotiff(tmp_path / "town.tif")
    (west, north), (east, south) = FRAME.to_crs(np.array([[0.0, 0], [300, 512]]))
    write_openstreetmap(
        tmp_path / "map.osm", f"<bounds minlat='{south}' minlon='{west}' maxlat='{north}' maxlon='{east}'/>"
    )
    assert get_outline(list_tiles(load_scene(tmp_path))).bounds[2] == pytest.approx(300, abs=2)


def test_imagery_beyond_the_roads_is_left_out_and_each_split_has_roads(root):
    write_roads(root / "roads.geojson", [[(0, at), (200, at)] for at in OFFSETS])
    splits = load_scene(root)
    assert get_outline(list_tiles(splits)).bounds[2] == pytest.approx(300, abs=2)
    assert "41% of the imagery" in splits.notes[-1]
    write_vectors(root / "all.geojson", [shapely.box(0, 0, 512, 512)])
    for seed in range(4):
        splits = load_scene(root, area="all.geojson", split_seed=seed)
        assert get_outline(list_tiles(splits)).bounds[2] == pytest.approx(512)
        assert all(any(tile.graph.length_m for tile in tiles) for tiles in splits.by_name.values())


def test_pixel_size_and_bands_are_applied(root):
    write_geotiff(root / "town.tif", IMAGE[..., [1, 2, 1, 2, 0]].astype(np.uint16) * 8, photometric="minisblack")
    splits = load_scene(root, pixel_size_m=0.8, bands="5,1,2")
    assert get_outline(list_tiles(splits)).bounds == pytest.approx((0, 0, 512, 512), abs=40)
    assert_roads_match_pixels(splits)


def test_cache_and_fingerprint_follow_content(root, tmp_path_factory, monkeypatch):
    fingerprint = load_scene(root).fingerprint
    with monkeypatch.context() as patch:
        patch.setattr("roadbench.datasets.scene.PreparedScene", lambda *_: pytest.fail("A source file was read."))
        assert load_scene(root, name="Town").fingerprint == fingerprint
    copy = shutil.copytree(root, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    write_image(copy / "preview.png")
    write_geotiff(copy / "elevation.tif", IMAGE[..., :1])
    (copy / "metadata.json").write_text('{"year": 2024}')
    (copy / "run" / "truth").mkdir(parents=True)
    (copy / "run" / "record.json").write_text("{}")
    write_roads(copy / "run" / "truth" / "a.geojson")
    assert load_scene(copy).fingerprint == fingerprint
    write_roads(root / "roads.geojson", LINES[1:])
    assert load_scene(root).fingerprint != fingerprint


def test_several_road_files_need_a_choice(root):
    write_roads(root / "rail.shp", LINES[:2])
    with pytest.raises(DatasetError, match=r"several road files.*rail\.shp, roads\.geojson.*dataset\.roads="):
        load_scene(root)
    assert_roads_match_pixels(load_scene(root, roads="roads.geojson"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root: (root / "roads.geojson").unlink(), "no road file"),
        (lambda root: (root / "town.tif").unlink(), "no image"),
        (lambda root: write_image(root / "town.tif"), "no georeference: .*town.tif"),
        (lambda root: write_geotiff(root / "town.tif", crs=None), "no CRS"),
        (lambda root: write_geotiff(root / "town.tif", left=9000), "do not overlap the imagery.*longitude -68.99"),
        (lambda root: write_geotiff(root / "town.tif", IMAGE[:200, :200]), "too small to split.*4 tiles"),
        (lambda root: write_vectors(root / "area.shp", [shapely.box(900, 0, 999, 99)]), "area.shp. does not overlap"),
        (lambda root: write_roads(root / "area.geojson"), "area.geojson: it contains no polygon"),
        (lambda root: (root / "area.kml").write_text("<kml/>"), "area.kml: the file name must end in"),
    ],
)
def test_invalid_scene_names_the_cause(root, change, message):
    change(root)
    with pytest.raises((DatasetError, FormatError), match=message):
        load_scene(root)
