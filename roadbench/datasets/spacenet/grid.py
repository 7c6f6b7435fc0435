"""Locating SpaceNet 3 chips without their imagery.

The chips of a city tile a regular grid in degrees, and their labels are cut at its lines. The extreme coordinates of
the labels therefore reveal the grid's origin.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from roadbench._utils.typing import Floats
from roadbench.datasets.spacenet.chips import clip_to_tile
from roadbench.formats import read_graph
from roadbench.formats.frame_detection import SPACENET_CHIP_PX, SPACENET_TILE_PX
from roadbench.graph import Georeference, RoadGraph

_PIXEL_SIZE_DEG = 2.7e-6
_CHIP_SIDE_DEG = SPACENET_CHIP_PX * _PIXEL_SIZE_DEG
_TOLERANCE_PX = 0.05
_MAX_OVERSHOOT_PX = 2.0
_MAX_SAMPLED_CHIP_COUNT = 32


def infer_grid_origin(label_paths: Sequence[Path]) -> tuple[float, float] | None:
    """Infer where the chips of one city lie.

    Parameters
    ----------
    label_paths
        The city's GeoJSON files. At most 32 are read.

    Returns
    -------
    tuple or None
        The (longitude, latitude) of a corner of the grid, or None if the labels do not determine it.
    """
    graphs = (read_graph(path) for path in label_paths[:_MAX_SAMPLED_CHIP_COUNT])
    if not (bounds := [bounds_deg for graph in graphs if (bounds_deg := _get_bounds_deg(graph)) is not None]):
        return None
    lon, lat = (_find_grid_line(*(np.array(bounds)[..., axis].T / _PIXEL_SIZE_DEG)) for axis in range(2))
    return None if lon is None or lat is None else (lon * _PIXEL_SIZE_DEG, lat * _PIXEL_SIZE_DEG)


def read_graph_on_grid(label_path: Path, origin_deg: tuple[float, float]) -> RoadGraph:
    """Read a chip's labels into the frame of the 400 px tile that contains them, on the grid through `origin_deg`."""
    graph = read_graph(label_path)
    if (bounds_deg := _get_bounds_deg(graph)) is None:
        return graph
    west, south = origin_deg + (bounds_deg.mean(axis=0) - origin_deg) // _CHIP_SIDE_DEG * _CHIP_SIDE_DEG
    scale = _CHIP_SIDE_DEG / SPACENET_TILE_PX
    frame = Georeference("EPSG:4326", (scale, 0, west, 0, -scale, south + _CHIP_SIDE_DEG))
    return clip_to_tile(graph.to_frame(frame))


def _get_bounds_deg(graph: RoadGraph) -> Floats | None:
    """Return the minimum and the maximum (longitude, latitude), or None if `graph` is empty or not georeferenced."""
    if graph.is_empty or graph.georeference is None:
        return None
    lon_lat = graph.georeference.to_crs(graph.nodes)
    return np.array([lon_lat.min(axis=0), lon_lat.max(axis=0)])


def _find_grid_line(lows_px: Floats, highs_px: Floats) -> float | None:
    """Return the offset of the grid along one axis, given the extent of each chip's labels.

    It is the offset at which some labels begin, others end, and which none cross.
    """
    half_side_px = SPACENET_CHIP_PX / 2
    distances_px = np.abs((highs_px[:, None] - lows_px + half_side_px) % SPACENET_CHIP_PX - half_side_px)
    # The extent of a road that runs along the other axis begins and ends at one offset, without being cut there.
    is_match = (distances_px < _TOLERANCE_PX) & (highs_px - lows_px > _MAX_OVERSHOOT_PX)
    offset_px = float(lows_px[is_match.sum(axis=0).argmax()] % SPACENET_CHIP_PX)
    starts_px = (lows_px + _MAX_OVERSHOOT_PX - offset_px) % SPACENET_CHIP_PX
    if not is_match.any() or (starts_px + highs_px - lows_px).max() > SPACENET_CHIP_PX + 2 * _MAX_OVERSHOOT_PX:
        return None
    # The official grids are aligned to whole pixels, and rounding removes the noise of reprojection.
    return round(offset_px) if abs(offset_px - round(offset_px)) < _TOLERANCE_PX else offset_px
