"""The ``scene`` dataset: large georeferenced images and one road file, cut into tiles and split in spatial blocks."""

import hashlib
import json
import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from pydantic import BaseModel

from roadbench._utils.filesystem import atomic_write
from roadbench.datasets.cache import ConvertedTile, TileSource, get_cache_directory, load_tiles
from roadbench.datasets.scene.files import LAYOUT_HINT, SceneFiles, find_scene_files
from roadbench.datasets.scene.preparation import PreparedScene
from roadbench.datasets.scene.settings import SceneSettings
from roadbench.datasets.scene.tiling import TileWindow
from roadbench.datasets.source_files import hash_source_files, list_file_versions, list_sidecars
from roadbench.datasets.splits import SPLITS, drop_test_copies
from roadbench.errors import DatasetError
from roadbench.plugin import Dataset, Splits

_CONVERSION_VERSION = 1  # Increment this when the pixels, roads or windows of a scene's tiles change.
_FILE_SETTINGS = {"roads", "area", "images"}
_SPLIT_SETTINGS = {"tile_px", "split_seed", "buffer_m"}


class _SceneIndex(BaseModel):
    """What a load needs besides the cached tiles. `content_digest` identifies the files and their conversion."""

    content_digest: str
    windows: dict[str, list[TileWindow]]
    notes: list[str]


class Scene(Dataset):
    """Imagery of an area, and its road map."""

    settings_type = SceneSettings

    def load(self, data_dir: Path | None) -> Splits:
        if data_dir is None:
            raise DatasetError(f"The dataset scene requires --data-dir. {LAYOUT_HINT}")
        settings = self.settings
        files = find_scene_files(data_dir, settings.images, settings.roads, settings.area)
        get_scene = cache(partial(PreparedScene, files, settings))  # If all is cached, no source file is read.
        index = _load_index(files, settings, get_scene)
        for note in index.notes:
            logging.getLogger("roadbench").warning("%s", note)

        def convert_tile(tile: TileWindow) -> ConvertedTile:
            return get_scene().convert_tile(tile)

        def create_source(tile: TileWindow) -> TileSource:
            key = f"scene {index.content_digest} {tile.grid_index} {tile.window}"
            return TileSource(tile.id, (), partial(convert_tile, tile), key, settings.pixel_size_m)

        windows = {split: index.windows[split] if split in self.select_splits(SPLITS) else [] for split in SPLITS}
        sources = {split: list(map(create_source, self.apply_limit(windows[split]))) for split in SPLITS}
        tiles, leak_notes = drop_test_copies(load_tiles(sources, jobs=1))  # The tiles share one mosaic.
        notes = (
            f"From {data_dir.resolve().name}, with the roads of {files.roads.name}.",
            f"Split spatially, seed {settings.split_seed}, with a buffer of {settings.buffer_m:g} m.",
            *index.notes,
            *leak_notes,
        )
        return Splits(tiles["train"], tiles["validation"], tiles["test"], notes=notes)


def _load_index(files: SceneFiles, settings: SceneSettings, get_scene: Callable[[], PreparedScene]) -> _SceneIndex:
    """Read the index of these versions of `files` from the cache, creating it if needed."""
    label_paths = [files.roads, *([files.area] if files.area else [])]
    versions = [list_file_versions(_add_sidecars(paths)) for paths in (list(files.images), label_paths)]
    key = json.dumps([_CONVERSION_VERSION, settings.model_dump(mode="json", exclude=_FILE_SETTINGS), versions])
    path = get_cache_directory() / "scenes" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    if path.exists():
        return _SceneIndex.model_validate(json.loads(path.read_bytes()))
    scene = get_scene()
    windows = scene.plan_tiles()
    groups = [[image.path for image in labels.grid.images] for labels in scene.labels]
    conversion = settings.model_dump(mode="json", exclude=_FILE_SETTINGS | _SPLIT_SETTINGS, exclude_none=True)
    content_digest = hash_source_files(
        _add_sidecars([*(image_path for group in groups for image_path in group), *label_paths]),
        json.dumps([_CONVERSION_VERSION, conversion, list(map(len, groups))], sort_keys=True),
    )
    index = _SceneIndex(content_digest=content_digest, windows=windows, notes=scene.notes)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(index.model_dump()))  # Unlike pydantic, it accepts any file name.
    return index


def _add_sidecars(paths: list[Path]) -> list[Path]:
    return [file for path in paths for file in (path, *list_sidecars(path))]
