"""Rendering a synthetic overhead image from a town's roads."""

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from roadbench._utils.typing import Floats, Floats32, Pixels
from roadbench.graph import RoadGraph
from roadbench.graph.rasterize import compute_distance_map

# Changing a constant, or the order of random draws, changes the dataset's fingerprint. Ranges are sampled uniformly.
# Colours and their standard deviations are in 8-bit levels.
_GRASS_RGB, _SOIL_RGB, _GROUND_STD = (92, 112, 70), (146, 130, 98), 8
_SOIL_GRAIN_PX, _SOIL_CONTRAST = 48, 2
_SHADOW_RGB, _SHADOW_ALPHA, _SHADOW_LENGTH_RANGE_PX = (12, 14, 22), np.float32(0.55), (2, 4)

_FOOTPATH_RGB, _FOOTPATH_ALPHA = (150, 140, 120), np.float32(0.6)
_FOOTPATH_SPACING_PX, _FOOTPATH_HALF_LENGTH_PX, _FOOTPATH_WIDTH_PX = 48, 40, 2.0
_ASPHALT_GREY_RANGE, _ASPHALT_STD, _STREET_WIDTH_RANGE_PX = (95, 135), 3, (5, 8)
_HIGHWAY_GREY_OFFSET, _HIGHWAY_WIDTH_PX = 38, 11.0

_ROOF_RGBS, _ROOF_STD = np.array([(150, 84, 66), (196, 192, 184), (104, 104, 108), (122, 120, 118), (84, 98, 122)]), 5
_AREA_PER_HOUSE_CANDIDATE_PX2, _MIN_SETBACK_PX, _MAX_SETBACK_PX = 330, 13, 23
_HOUSE_HALF_LENGTH_PX, _HOUSE_WIDTH_RANGE_PX = 5, (6, 9)

_TREE_RGB, _TREE_STD = (44, 74, 42), 6
_TREE_HALF_LENGTH_PX, _TREE_WIDTHS_PX = 1, (6, 9, 13)
_TREE_DENSITY_RANGE_PER_PX = (0.003, 0.009)  # Divided by the tree width, this is the count per square pixel.

_SEGMENT_SCALE_RANGE = (0.4, 1)
_COARSE_NOISE_GRAIN_PX, _COARSE_NOISE_STD = 12, 5
_FINE_NOISE_GRAIN_PX, _FINE_NOISE_STD = 3, 4
_PIXEL_NOISE_STD = 4
_EXPOSURE_RANGE = (0.85, 1.15)


def render_tile(streets: RoadGraph, highway: RoadGraph, size_px: int, rng: np.random.Generator) -> Pixels:
    """Render ground, footpaths, streets, houses, trees and the highway, from bottom to top.

    Grey roofs and footpaths resemble roads, and trees and shadows occlude them.

    Parameters
    ----------
    streets, highway
        The roads at ground level and above it, in pixels. `highway` may be empty.
    size_px
        The side of the image.
    rng
        The only source of randomness.

    Returns
    -------
    Pixels
        The (size_px, size_px, 3) 8-bit RGB image.
    """
    shape = (size_px, size_px)
    shadow_length_px = rng.uniform(*_SHADOW_LENGTH_RANGE_PX)
    shadow_offset_px = shadow_length_px * np.sin(rng.uniform(0, 2 * np.pi) + np.array([0, np.pi / 2]))
    image = np.empty((*shape, 3), np.float32)
    image[:] = rng.normal(_GRASS_RGB, _GROUND_STD)

    def blend_layer(alpha: Floats32, rgb: ArrayLike) -> None:
        is_covered = alpha > 0
        image[is_covered] += alpha[is_covered, None] * (np.asarray(rgb, np.float32) - image[is_covered])

    def compute_coverage(segments: Floats, width_px: float) -> Floats32:
        return (width_px / 2 + 0.5 - compute_distance_map(segments, shape, width_px / 2 + 1)).clip(0, 1)

    def draw_with_shadow(segments: Floats, width_px: float, rgb: ArrayLike) -> None:
        blend_layer(compute_coverage(segments + shadow_offset_px, width_px) * _SHADOW_ALPHA, _SHADOW_RGB)
        blend_layer(compute_coverage(segments, width_px), rgb)

    soil_alpha = (_sample_noise(size_px, _SOIL_GRAIN_PX, rng) * _SOIL_CONTRAST).clip(0, 1)
    blend_layer(soil_alpha, rng.normal(_SOIL_RGB, _GROUND_STD))
    footpath_centres_px = rng.uniform(0, size_px, (size_px // _FOOTPATH_SPACING_PX, 2))
    footpaths = _sample_segments(footpath_centres_px, _FOOTPATH_HALF_LENGTH_PX, rng)
    blend_layer(compute_coverage(footpaths, _FOOTPATH_WIDTH_PX) * _FOOTPATH_ALPHA, _FOOTPATH_RGB)
    asphalt_rgb = rng.uniform(*_ASPHALT_GREY_RANGE) + rng.normal(0, _ASPHALT_STD, 3)
    blend_layer(compute_coverage(streets.segments, rng.uniform(*_STREET_WIDTH_RANGE_PX)), asphalt_rgb)

    house_centres_px = _sample_house_centres(np.concatenate((streets.segments, highway.segments)), size_px, rng)
    for index, roof_rgb in enumerate(_ROOF_RGBS):
        houses = _sample_segments(house_centres_px[index :: len(_ROOF_RGBS)], _HOUSE_HALF_LENGTH_PX, rng)
        draw_with_shadow(houses, rng.uniform(*_HOUSE_WIDTH_RANGE_PX), roof_rgb + rng.normal(0, _ROOF_STD, 3))
    for width_px in _TREE_WIDTHS_PX:
        tree_count = int(size_px * size_px * rng.uniform(*_TREE_DENSITY_RANGE_PER_PX) / width_px)
        trees = _sample_segments(rng.uniform(0, size_px, (tree_count, 2)), _TREE_HALF_LENGTH_PX, rng)
        draw_with_shadow(trees, width_px, rng.normal(_TREE_RGB, _TREE_STD))
    draw_with_shadow(highway.segments, _HIGHWAY_WIDTH_PX, asphalt_rgb + _HIGHWAY_GREY_OFFSET)

    texture = (
        _COARSE_NOISE_STD * _sample_noise(size_px, _COARSE_NOISE_GRAIN_PX, rng)
        + _FINE_NOISE_STD * _sample_noise(size_px, _FINE_NOISE_GRAIN_PX, rng)
        + _PIXEL_NOISE_STD * rng.standard_normal(shape, np.float32)
    )
    pixels: Pixels = (image * rng.uniform(*_EXPOSURE_RANGE) + texture[..., None]).clip(0, 255).astype(np.uint8)
    return pixels


def _sample_house_centres(road_segments: Floats, size_px: int, rng: np.random.Generator) -> Floats:
    """Sample pixels uniformly, and keep those whose distance from a road is within the setback limits."""
    distances_px = compute_distance_map(road_segments, (size_px, size_px), _MAX_SETBACK_PX + 1)
    candidates_px = rng.integers(size_px, size=(size_px * size_px // _AREA_PER_HOUSE_CANDIDATE_PX2, 2))
    setbacks_px = distances_px[candidates_px[:, 1], candidates_px[:, 0]]
    centres_px: Floats = candidates_px[(setbacks_px > _MIN_SETBACK_PX) & (setbacks_px < _MAX_SETBACK_PX)].astype(float)
    return centres_px


def _sample_noise(size_px: int, grain_px: int, rng: np.random.Generator) -> Floats32:
    """Sample standard normal noise about every `grain_px` pixels, and upsample it bicubically."""
    coarse = rng.standard_normal((size_px // grain_px + 2,) * 2, np.float32)
    return np.asarray(Image.fromarray(coarse).resize((size_px, size_px), Image.Resampling.BICUBIC))


def _sample_segments(centres_px: Floats, max_half_length_px: float, rng: np.random.Generator) -> Floats:
    """Sample a segment of random direction and length around each centre."""
    angles = rng.uniform(0, np.pi, len(centres_px))
    scales = rng.uniform(*_SEGMENT_SCALE_RANGE, (len(centres_px), 1))
    offsets_px = np.column_stack((np.cos(angles), np.sin(angles))) * max_half_length_px * scales
    return np.stack((centres_px - offsets_px, centres_px + offsets_px), axis=1)
