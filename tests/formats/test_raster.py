import numpy as np
import pytest
import rasterio
from PIL import Image, ImageOps
from rasterio.control import GroundControlPoint

from roadbench.errors import FormatError
from roadbench.formats.raster import RasterReader, open_raster
from tests.rasters import UTM, make_utm_profile, write_oriented_image, write_tiff

NOISE = np.random.default_rng(0).integers(1, 256, (120, 160, 3), dtype=np.uint8)


def read_image(path, **options):
    with open_raster(path) as raster:
        return RasterReader(raster, **options).read()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P"])
def test_png_pixels_match_pillow(tmp_path, mode):
    image = Image.fromarray(NOISE).convert(mode)
    image.save(tmp_path / "a.png")
    assert (read_image(tmp_path / "a.png")[0] == np.asarray(image.convert("RGB"))).all()


def test_16_bit_stretch_excludes_nodata(tmp_path):
    image_16_bit = NOISE.astype(np.uint16) * 4 + 300
    image_16_bit[:60] = 0
    pixels, is_valid = read_image(write_tiff(tmp_path / "a.tif", image_16_bit, nodata=0, **UTM))
    assert (is_valid.sum(), pixels[:60].max()) == (60 * 160, 0)
    assert np.abs(pixels[60:].astype(int) - NOISE[60:]).max() < 9


def test_degrees_are_resampled_to_square_metres(tmp_path):
    profile = {"crs": "EPSG:4326", "transform": rasterio.Affine(1e-5, 0, 10, 0, -1e-5, 60)}
    with open_raster(write_tiff(tmp_path / "a.tif", NOISE, **profile)) as raster:
        reader = RasterReader(raster)
    assert reader.shape == pytest.approx((120 * 1.114, 160 * 0.558), abs=1)
    np.testing.assert_allclose(reader.georeference.to_crs(np.array([reader.shape[::-1]], float)), [[10.0016, 59.9988]])


def test_adjacent_windows_match_full_read(tmp_path):
    with open_raster(write_tiff(tmp_path / "a.tif", NOISE, **make_utm_profile(0.3))) as raster:
        reader = RasterReader(raster)
        halves = [reader.read(columns=columns)[0] for columns in (slice(0, 17), slice(17, None))]
        assert reader.shape == (36, 48)
        assert np.abs(np.hstack(halves).astype(int) - reader.read()[0]).max() <= 1


def test_multispectral_image_requires_band_indices(tmp_path):
    path = write_tiff(tmp_path / "a.tif", np.dstack([NOISE[..., ::-1]] * 2), photometric="MINISBLACK", **UTM)
    with pytest.raises(FormatError, match="6 bands"):
        read_image(path)
    assert (read_image(path, bands=(3, 2, 1))[0] == NOISE).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bands": (1, 2)}, r"bands=\[1, 2\] must have three"),
        ({"bands": (1, 2, 4)}, r"bands=\[1, 2, 4\] is out of range"),
        ({"source_pixel_size_m": 17}, "from 17 m/px to 1 m/px exceeds the upsampling limit"),
    ],
)
def test_invalid_reader_options_are_rejected(tmp_path, options, message):
    with pytest.raises(FormatError, match=message):
        read_image(write_tiff(tmp_path / "a.tif", NOISE, **UTM), **options)


def test_private_gdal_error_type_exists_and_is_wrapped(tmp_path):
    """`open_raster` depends on the private ``rasterio._err``. This fails if rasterio moves or removes the type."""
    from rasterio._err import CPLE_BaseError

    path = write_tiff(tmp_path / "a.tif", NOISE, **UTM)
    with pytest.raises(FormatError, match=r"a\.tif \(decoding failed\)"), open_raster(path):
        raise CPLE_BaseError(3, 1, "decoding failed")


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
def test_truncated_image_is_rejected(tmp_path, suffix):
    path = tmp_path / f"truncated{suffix}"
    Image.fromarray(NOISE).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(FormatError, match=f"truncated{suffix}.*Replace it"):
        read_image(path)


def test_vrt_with_tiff_suffix_is_rejected(tmp_path):
    (tmp_path / "a.tif").write_text(
        '<VRTDataset rasterXSize="2" rasterYSize="2"><VRTRasterBand band="1"/></VRTDataset>'
    )
    with pytest.raises(FormatError, match="Cannot read the image"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, monkeypatch, suffix, orientation):
    monkeypatch.setattr("roadbench.formats.raster._WINDOW_SIDE_PX", 80)
    path = write_oriented_image(tmp_path / f"a{suffix}", NOISE, orientation)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path))) if suffix == ".jpg" else NOISE
    with open_raster(path) as raster:
        reader = RasterReader(raster)
        assert reader.shape == reader.source_shape == (120, 160)
        assert np.abs(reader.read_full_image(tmp_path)[0].astype(int) - expected).mean() < 10


@pytest.mark.filterwarnings("error::UserWarning:PIL")
@pytest.mark.parametrize("endianness", ["LITTLE", "BIG"])
def test_bigtiff_header_is_parsed(tmp_path, endianness):
    assert (read_image(write_tiff(tmp_path / "a.tif", NOISE, bigtiff="YES", endianness=endianness))[0] == NOISE).all()


def make_control_points(corners):
    return [GroundControlPoint(row, column, 500000 + column / 2, 4700000 - row / 2) for row, column in corners]


LOCAL_FEET = 'LOCAL_CS["site",UNIT["foot",0.3048],AXIS["Easting",EAST],AXIS["Northing",NORTH]]'


@pytest.mark.parametrize(
    ("profile", "has_crs"),
    [
        ({"transform": make_utm_profile(0.5)["transform"]}, False),
        ({"transform": rasterio.Affine(4.49e-6, 0, 30, 0, -4.52e-6, 0.1)}, False),
        ({"crs": LOCAL_FEET, "transform": rasterio.Affine(1.64, 0, 100, 0, -1.64, 900)}, False),
        ({"crs": UTM["crs"], "gcps": make_control_points([(0, 0), (0, 160), (120, 0), (120, 160)])}, True),
        ({"crs": UTM["crs"], "transform": rasterio.Affine(0.5, 0, 500000, 0, 0.5, 4700000)}, True),
        ({"crs": UTM["crs"], "transform": rasterio.Affine(0.4, 0.3, 500000, 0.3, -0.4, 4700000)}, True),
    ],
    ids=["no CRS", "degrees without CRS", "local feet", "control points", "south-up", "rotated"],
)
def test_stated_pixel_size_is_applied(tmp_path, profile, has_crs):
    with open_raster(write_tiff(tmp_path / "a.tif", NOISE, **profile)) as raster:
        reader = RasterReader(raster)
    assert (reader.shape, reader.georeference is not None) == ((60, 80), has_crs)


@pytest.mark.parametrize(("name", "world_name"), [("a.png", "a.pgw"), ("a.jpg", "a.jgw"), ("a.tif", "a.tfw")])
def test_world_file_and_prj_file_are_read(tmp_path, name, world_name):
    Image.fromarray(NOISE).save(tmp_path / name)
    (tmp_path / world_name).write_text("0.5\n0\n0\n-0.5\n500000.25\n4699999.75\n")
    assert read_image(tmp_path / name)[0].shape == (60, 80, 3)
    (tmp_path / "a.prj").write_text(rasterio.CRS.from_string(UTM["crs"]).to_wkt(version="WKT1_ESRI"))
    with open_raster(tmp_path / name) as raster:
        frame = RasterReader(raster).georeference
    np.testing.assert_allclose(frame.to_crs(np.array([[80.0, 60]]), UTM["crs"]), [[500080, 4699940]], atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("control_points", "message"),
    [
        (make_control_points([(0, 0), (60, 80), (120, 160)]), "collinear"),
        (
            [*make_control_points([(0, 0), (0, 160), (120, 0)]), GroundControlPoint(120, 160, 500050, 4699940)],
            "gdalwarp",
        ),
    ],
)
def test_control_points_without_affine_fit_are_refused(tmp_path, control_points, message):
    with pytest.raises(FormatError, match=message):
        read_image(write_tiff(tmp_path / "a.tif", NOISE, crs=UTM["crs"], gcps=control_points))


@pytest.mark.parametrize("pixel_size_m", [1, 2, 0.7])
def test_infrared_tagged_as_alpha_is_not_nodata_when_bands_are_given(tmp_path, pixel_size_m):
    infrared = NOISE[..., :1] * (np.arange(120) >= 60)[:, None, None]
    path = write_tiff(tmp_path / "a.tif", np.dstack((NOISE, infrared)), photometric="RGB", alpha="YES", **UTM)
    pixels, is_valid = read_image(path, pixel_size_m=pixel_size_m, bands=(1, 2, 3))
    expected = read_image(write_tiff(tmp_path / "b.tif", NOISE, **UTM), pixel_size_m=pixel_size_m)[0]
    assert is_valid.all()
    assert np.abs(pixels.astype(int) - expected).max() <= 1
    assert read_image(path)[1].mean() == 0.5
