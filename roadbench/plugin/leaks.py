"""Detecting test pixels among the training tiles: overlapping footprints, and transformed copies of an image."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from roadbench._utils.typing import Floats, Ints, Pixels
from roadbench.errors import GraphError
from roadbench.graph.georeference import LON_LAT, Georeference, reproject

Texture = NDArray[np.int8]
"""The result of `compute_texture`."""

MAX_BLACK_LEVEL, MIN_WHITE_LEVEL = 2, 250
"""The grey levels of untagged no-data, with a margin for JPEG noise."""
COPY_SIMILARITY = 0.6
"""The cosine similarity of textures from which two images are copies."""
RELATED_SIMILARITY = 0.3
"""The similarity that unrelated images do not reach."""
OVERLAP_MARGIN_PX = -0.25
"""Shrinks footprints, so that adjacent tiles do not overlap through rounding."""

_THUMBNAIL_SIDE_PX = 32
_MAX_SAMPLED_SIDE_PX = 1024
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # JPEG preserves luma best.
_MIN_CONTRAST_LEVEL = 0.25
_MIN_TEXTURED_FRACTION = 0.5
_MIN_TEXTURED_CELL_COUNT = 150
_QUERY_BATCH_SIZE = 128


@dataclass(frozen=True)
class Footprint:
    """The ground that a tile covers: its frame, its (height, width) in pixels, and its pixel size in that frame."""

    frame: Georeference
    shape: tuple[int, ...]
    pixel_size_m: float

    def get_corners(self, margin_px: float) -> Floats:
        """Return the (4, 2) corners in the frame's CRS, each side moved outwards by `margin_px`."""
        low, bottom, right = -margin_px, self.shape[0] + margin_px, self.shape[1] + margin_px
        corners_px = np.array([[low, low], [right, low], [right, bottom], [low, bottom]])
        return self.frame.to_crs(corners_px * self.pixel_size_m, self.frame.crs)


def build_polygons(footprints: Sequence[Footprint], margin_px: float) -> tuple[Floats, Ints]:
    """Transform `footprints` to a common CRS.

    Parameters
    ----------
    footprints
        The footprints, in any CRSs.
    margin_px
        As in `Footprint.get_corners`.

    Returns
    -------
    corners
        (n, 4, 2) coordinates.
    crs_indices
        Equal for footprints whose `corners` are comparable. A local CRS cannot be related to any other.
    """
    corners = np.reshape([footprint.get_corners(margin_px) for footprint in footprints], (-1, 4, 2))
    crs_names, crs_indices = np.unique([footprint.frame.crs for footprint in footprints], return_inverse=True)
    for index, crs in enumerate(crs_names.tolist() if len(crs_names) > 1 else ()):
        with suppress(GraphError):
            is_selected = crs_indices == index
            lon_lat = reproject(corners[is_selected].reshape(-1, 2), crs, LON_LAT).reshape(-1, 4, 2)
            lon_lat[..., 0] = np.unwrap(lon_lat[..., 0], period=360)  # A tile may cross the antimeridian.
            corners[is_selected], crs_indices[is_selected] = lon_lat, -1
    return corners, crs_indices


def find_intersections(footprints: Sequence[Footprint], query_count: int, margin_px: float) -> Ints:
    """Return the (pair_count, 2) indices of the first `query_count` of `footprints` and those that they intersect."""
    import shapely

    corners, crs_indices = build_polygons(footprints, margin_px)
    polygons: Any = shapely.polygons(corners)
    pairs: Ints = shapely.STRtree(polygons).query(polygons[:query_count], predicate="intersects").T
    first, second = pairs.T
    return pairs.compress((first != second) & (crs_indices[first] == crs_indices[second]), axis=0)


def are_placeholders(footprints: Sequence[Footprint]) -> bool:
    """Return whether there are several `footprints` and all are equal, as when one profile was used to write them."""
    return len(footprints) > 1 and len(set(footprints)) == 1


def compute_texture(image: Pixels) -> Texture:
    """Describe `image` in a way that survives re-encoding, resizing and changes of brightness.

    The descriptor is the sign of a thumbnail's mixed second derivative. Signs weight all cells equally, so a few
    bright roads cannot make two tiles similar. The derivative is 0 on ramps and on horizontal or vertical edges.

    Parameters
    ----------
    image
        (height, width, 3) 8-bit RGB.

    Returns
    -------
    numpy.ndarray
        A square array of -1, 0 and 1. It is 0 near no-data, and all 0 if `image` is too small or featureless.
    """
    texture = np.zeros((_THUMBNAIL_SIDE_PX - 2,) * 2, np.int8)
    if min(image.shape[:2]) < _THUMBNAIL_SIDE_PX:
        return texture
    for axis, size_px in enumerate(image.shape[:2]):
        if size_px > _MAX_SAMPLED_SIDE_PX:
            # The indices are symmetric, so a mirrored copy yields the same pixels.
            image = image.take(np.linspace(0, size_px - 1, _MAX_SAMPLED_SIDE_PX).round().astype(int), axis)
    height, width, _ = image.shape
    rows = _get_box_filter(height) @ image.reshape(height, -1).astype(np.float32)
    grey = rows.reshape(-1, width, 3) @ _LUMA_WEIGHTS @ _get_box_filter(width).T
    derivative = grey[2:, 2:] - grey[:-2, 2:] - grey[2:, :-2] + grey[:-2, :-2]
    is_fill = np.zeros(np.add(grey.shape, 2), bool)
    is_fill[1:-1, 1:-1] = (grey <= MAX_BLACK_LEVEL) | (grey >= MIN_WHITE_LEVEL)
    is_valid = ~sliding_window_view(is_fill, (5, 5)).any(axis=(2, 3)) if is_fill.any() else texture == 0
    is_textured = is_valid & (np.abs(derivative) > _MIN_CONTRAST_LEVEL)
    if is_textured.sum() >= max(_MIN_TEXTURED_CELL_COUNT, _MIN_TEXTURED_FRACTION * is_valid.sum()):
        texture[is_textured] = np.sign(derivative[is_textured])
    return texture


def find_similar_textures(queries: Sequence[Texture], references: Sequence[Texture], min_similarity: float) -> Ints:
    """Return the (pair_count, 2) indices of the `queries` and `references` that match in any of 8 orientations."""
    if not queries or not references:
        return np.empty((0, 2), np.int64)
    reference_matrix, pairs = _normalize_textures(np.array(references)).T, []
    for start in range(0, len(queries), _QUERY_BATCH_SIZE):
        batch = np.array(queries[start : start + _QUERY_BATCH_SIZE])
        orientations = (np.rot90(view, k, axes=(1, 2)) for view in (batch, batch[:, ::-1]) for k in range(4))
        # Mirroring negates the derivative, hence the absolute value.
        similarity = np.max([np.abs(_normalize_textures(view) @ reference_matrix) for view in orientations], axis=0)
        pairs.append(np.argwhere(similarity >= min_similarity) + np.array([start, 0]))
    return np.concatenate(pairs)


def _normalize_textures(textures: Texture) -> NDArray[np.float32]:
    vectors = textures.reshape(len(textures), -1).astype(np.float32)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1)
    return vectors


@lru_cache(maxsize=64)
def _get_box_filter(size_px: int) -> NDArray[np.float32]:
    """Return the (thumbnail side, `size_px`) matrix that averages by area."""
    edges, starts = np.linspace(0, size_px, _THUMBNAIL_SIDE_PX + 1)[:, None], np.arange(size_px)
    overlap = np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts)
    weights: NDArray[np.float32] = (overlap.clip(0) * _THUMBNAIL_SIDE_PX / size_px).astype(np.float32)
    return weights
