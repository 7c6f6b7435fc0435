"""The on-disk cache of tiles converted from source files."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from roadbench._utils.filesystem import atomic_write, remove_partial_files
from roadbench._utils.parallel import parallel_map
from roadbench._utils.progress import track_progress
from roadbench._utils.typing import Pixels
from roadbench.datasets.source_files import hash_source_files, list_file_versions, list_sidecars
from roadbench.errors import FormatError
from roadbench.graph import Georeference, RoadGraph
from roadbench.plugin import Tile
from roadbench.plugin.leaks import Footprint

_CACHE_FORMAT = 2  # Increment this when the files of a tile or `compute_texture` change.
_DOWNLOAD_THREAD_COUNT = 8
_MAX_PARTIAL_FILE_AGE_S = 3600  # A newer partial file may belong to a running process.


@dataclass(frozen=True)
class ConvertedTile:
    """The result of a conversion. The attributes are those of `Tile`, and have its defaults if None."""

    image: Pixels
    graph: RoadGraph
    unclipped_graph: RoadGraph | None = None
    footprint: Footprint | None = None


@dataclass(frozen=True)
class RemoteFiles:
    """Files that are not on disk. `version` changes with their content; `download` provides temporary copies."""

    version: str
    download: Callable[[], AbstractContextManager[Sequence[Path]]]


@dataclass(frozen=True)
class TileSource:
    """The input files of one tile and the function that converts them.

    Attributes
    ----------
    id
        The tile id.
    files
        The arguments of `convert`. Modifying one, or a sidecar such as its world file, invalidates the cached tile.
    convert
        Returns the tile's image and graph.
    conversion_key
        The version and parameters of `convert`. With `pixel_size_m` and the content of `files`, it determines the
        tile's `source_digest`, so it must not contain a path or a computed float.
    skip_if_unreadable
        Whether a `FormatError` drops the tile with a warning instead of propagating.
    """

    id: str
    files: tuple[Path, ...] | RemoteFiles
    convert: Callable[..., ConvertedTile]
    conversion_key: str
    pixel_size_m: float = 1.0
    skip_if_unreadable: bool = False


def get_cache_directory() -> Path:
    """Return ``$ROADBENCH_CACHE``, or by default the platform's user cache directory."""
    return Path(os.environ.get("ROADBENCH_CACHE") or platformdirs.user_cache_dir("roadbench"))


def ensure_temporary_directory() -> Path:
    """Return a directory for large temporary files, creating it if needed. The system's is often small or in RAM."""
    (directory := get_cache_directory() / "scratch").mkdir(parents=True, exist_ok=True)
    return directory


def load_tiles(sources: Mapping[str, Sequence[TileSource]], jobs: int | None = None) -> dict[str, list[Tile]]:
    """Load tiles from the cache, converting the missing ones in parallel.

    Parameters
    ----------
    sources
        The sources of each split.
    jobs
        The maximum number of processes that convert local files; by default one per core.

    Returns
    -------
    dict
        The tiles of each split, in the order of `sources`, without those skipped as unreadable.
    """
    remove_partial_files(get_cache_directory(), _MAX_PARTIAL_FILE_AGE_S)
    tasks = [_create_task(source) for split_sources in sources.values() for source in split_sources]
    is_local = not any(isinstance(task.source.files, RemoteFiles) for task in tasks)
    with ThreadPoolExecutor(_DOWNLOAD_THREAD_COUNT) as executor:
        try:
            results = parallel_map(_load_tile, tasks, jobs) if is_local else executor.map(_load_tile, tasks)
            tiles = iter(list(track_progress(results, "Preparing tiles", len(tasks))))
        finally:
            executor.shutdown(cancel_futures=True)
    return {split: [tile for _ in split_sources if (tile := next(tiles))] for split, split_sources in sources.items()}


def load_tile(source: TileSource) -> Tile:
    """Load one tile from the cache, converting it if needed."""
    if not (task := _create_task(source)).is_cached:
        _convert_and_store(task)
    return _read_cached_tile(task)


def is_cached(source: TileSource) -> bool:
    """Return whether the cache holds an up-to-date conversion of `source`."""
    return _create_task(source).is_cached


@dataclass(frozen=True)
class _Task:
    """A source, its sidecar files, and its two files in the cache."""

    source: TileSource
    sidecars: list[Path]
    image_path: Path
    metadata_path: Path

    @property
    def is_cached(self) -> bool:
        return self.image_path.exists() and self.metadata_path.exists()


def _create_task(source: TileSource) -> _Task:
    sidecars: list[Path] = []
    if isinstance(source.files, RemoteFiles):
        versions: object = source.files.version
    else:
        sidecars = [sidecar for path in source.files for sidecar in list_sidecars(path)]
        versions = list_file_versions((*source.files, *sidecars))
    key = json.dumps([_CACHE_FORMAT, source.conversion_key, source.pixel_size_m, versions])
    path = get_cache_directory() / "tiles" / hashlib.sha256(key.encode()).hexdigest()[:32]
    return _Task(source, sidecars, path.with_suffix(".npy"), path.with_suffix(".npz"))


def _load_tile(task: _Task) -> Tile | None:
    if not task.is_cached:
        try:
            _convert_and_store(task)
        except FormatError as error:
            if not task.source.skip_if_unreadable:
                raise
            logging.getLogger("roadbench").warning("Skipping tile %s. %s", task.source.id, error)
            return None
    return _read_cached_tile(task)


def _read_cached_tile(task: _Task) -> Tile:
    with np.load(task.metadata_path) as arrays:
        metadata, texture = json.loads(arrays["metadata"].item()), arrays["texture"]
        graph, *unclipped_graphs = (
            RoadGraph(arrays[f"nodes{index}"], arrays[f"edges{index}"], frame and Georeference(*frame))
            for index, frame in enumerate(metadata["frames"])
        )
    tile = Tile(
        task.source.id,
        task.image_path,
        graph,
        task.source.pixel_size_m,
        metadata["digest"],
        unclipped_graph=next(iter(unclipped_graphs), None),
        source_digest=metadata["source_digest"],
    )
    tile.texture = texture
    if metadata["footprint"] is not None:
        frame, shape, pixel_size_m = metadata["footprint"]
        tile.footprint = Footprint(Georeference(*frame), tuple(shape), pixel_size_m)
    return tile


def _convert_and_store(task: _Task) -> None:
    source, files = task.source, task.source.files
    with files.download() if isinstance(files, RemoteFiles) else nullcontext(files) as paths:
        converted = source.convert(*paths)
        source_digest = hash_source_files((*paths, *task.sidecars), f"{source.conversion_key} {source.pixel_size_m}")
    tile = Tile(source.id, converted.image, converted.graph, source.pixel_size_m)
    graphs = [graph for graph in dict.fromkeys((converted.graph, converted.unclipped_graph)) if graph is not None]
    metadata = {
        "digest": tile.digest,
        "source_digest": source_digest,
        "frames": [graph.georeference for graph in graphs],
        "footprint": converted.footprint or tile.footprint,
    }
    arrays: dict[str, Any] = {"metadata": json.dumps(metadata, default=astuple), "texture": tile.texture}
    for index, graph in enumerate(graphs):
        arrays |= {f"nodes{index}": graph.nodes, f"edges{index}": graph.edges}
    with atomic_write(task.image_path) as temporary_path:
        np.save(temporary_path, np.ascontiguousarray(converted.image))
    with atomic_write(task.metadata_path) as temporary_path:
        np.savez(temporary_path, **arrays)
