"""Small rasters for tests."""

import warnings

import numpy as np
import rasterio
from PIL import ExifTags, Image, ImageOps


def make_utm_profile(pixel_size_m):
    """Return the `crs` and `transform` of a north-up raster in UTM zone 19N."""
    return {"crs": "EPSG:32619", "transform": rasterio.Affine(pixel_size_m, 0, 500000, 0, -pixel_size_m, 4700000)}


UTM = make_utm_profile(1)


def write_tiff(path, image, **profile):
    """Write a (height, width) or (height, width, band_count) array, and return `path`."""
    bands = np.atleast_3d(image).transpose(2, 0, 1)
    band_count, height, width = bands.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
        rasterio.open(path, "w", "GTiff", width, height, band_count, dtype=bands.dtype, **profile) as raster,
    ):
        raster.write(bands)
    return path


def write_oriented_image(path, upright, orientation):
    """Store `upright` so that a viewer restores it from the EXIF `orientation`, and return `path`."""
    image = Image.fromarray(upright)
    image.getexif()[ExifTags.Base.Orientation] = {6: 8, 8: 6}.get(orientation, orientation)  # The inverse.
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image).save(path, exif=exif, lossless=True)
    return path
