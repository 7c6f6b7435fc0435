"""Turning a scene's files into tile windows, and a window into a tile."""

from dataclasses import astuple
from functools import cached_property

import numpy as np
import shapely

from roadbench._utils.progress import track_progress
from roadbench._utils.typing import Bools, Pixels
from roadbench.datasets.cache import ConvertedTile
from roadbench.datasets.no_data import clip_to_valid_pixels
from roadbench.datasets.scene.files import SceneFiles
from roadbench.datasets.scene.labels import GridLabels, read_labels
from roadbench.datasets.scene.mosaic import (
    VALID,
    Window,
    allocate_mosaics,
    composite_image,
    create_grids,
    inspect_images,
)
from roadbench.datasets.scene.settings import SceneSettings
from roadbench.datasets.scene.tiling import COVERAGE_CELL_PX, Coverage, TileWindow, create_tiles, split_tiles
from roadbench.graph import RoadGraph
from roadbench.graph.clipping import clip_graph

_MIN_REPORTED_FRACTION = 0.05  # Less is only the corners of the imagery.


class PreparedScene:
    """A scene's labels and image headers. The pixels are read on first use, into a temporary file.

    Attributes
    ----------
    labels
        The labels of each grid that has a labelled region.
    notes
        How the files were read.
    """

    def __init__(self, files: SceneFiles, settings: SceneSettings) -> None:
        self._settings, pixel_size_m = settings, settings.pixel_size_m
        images, image_notes = inspect_images(files.images, pixel_size_m, settings.bands)
        grids = create_grids(images, settings.buffer_m / pixel_size_m)
        self.labels, label_notes = read_labels(files, settings.get_read_options(), grids, pixel_size_m)
        self._windows = [Window.enclose(shapely.get_coordinates(labels.region)) for labels in self.labels]
        self.notes = [*image_notes, *label_notes]
        labelled_fraction = sum(item.region.area for item in self.labels) / sum(g.window.pixel_count for g in grids)
        if not self.labels[0].is_region_stated and labelled_fraction < 1 - _MIN_REPORTED_FRACTION:
            self.notes.append(
                f"{1 - labelled_fraction:.0%} of the imagery's extent lies beyond the roads, and counts as unlabelled. "
                "An area polygon overrides this."
            )

    @cached_property
    def _mosaics(self) -> list[Pixels]:
        mosaics = allocate_mosaics(self._windows)
        tasks = [
            (image, self._settings.bands, labels.grid.frame, window, mosaic)
            for labels, window, mosaic in zip(self.labels, self._windows, mosaics, strict=True)
            for image in labels.grid.images
        ]
        for task in track_progress(tasks, "Reading imagery", len(tasks)):
            composite_image(*task)
        return mosaics

    def plan_tiles(self) -> dict[str, list[TileWindow]]:
        """Return the tile windows of each split."""
        settings, step = self._settings, COVERAGE_CELL_PX
        coverages = [
            Coverage(labels, window, (mosaic[::step, ::step, 3] == VALID) & _rasterize_region(labels, window, step))
            for labels, window, mosaic in zip(self.labels, self._windows, self._mosaics, strict=True)
        ]
        tiles = create_tiles(coverages, settings.tile_px, settings.pixel_size_m)
        return split_tiles(tiles, coverages, settings.split_seed, settings.buffer_m, settings.pixel_size_m)

    def convert_tile(self, tile: TileWindow) -> ConvertedTile:
        """Crop the image and roads of `tile`. Pixels outside a stated region become no-data."""
        labels, window, pixel_size_m = self.labels[tile.grid_index], tile.window, self._settings.pixel_size_m
        pixels = self._mosaics[tile.grid_index][window.get_slices(self._windows[tile.grid_index])]
        image, is_valid = np.array(pixels[..., :3]), pixels[..., 3] == VALID
        if labels.is_region_stated and not labels.region.covers(shapely.box(*astuple(window))):
            is_inside = _rasterize_region(labels, window, 1)
            image[~is_inside] = 0
            is_valid &= is_inside
        clipped = clip_graph(labels.graph, astuple(window))
        frame = labels.grid.get_tile_frame(window, pixel_size_m)
        graph = RoadGraph((clipped.nodes - window.corners[0]) * pixel_size_m, clipped.edges, frame)
        return ConvertedTile(image, clip_to_valid_pixels(graph, image, is_valid, pixel_size_m))


def _rasterize_region(labels: GridLabels, window: Window, step_px: int) -> Bools:
    """Return whether every `step_px`-th pixel of `window` has its centre in the labelled region."""
    from rasterio import Affine
    from rasterio.features import geometry_mask

    offset_px = 0.5 - step_px / 2
    transform = Affine(step_px, 0, window.left + offset_px, 0, step_px, window.top + offset_px)
    shape = [-(-size_px // step_px) for size_px in window.shape]
    polygons = [part for part in shapely.get_parts(labels.region) if part.area]
    is_inside: Bools = geometry_mask(polygons, shape, transform, invert=True)
    return is_inside
