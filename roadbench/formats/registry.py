"""Reading, writing and listing graph files, with the format selected by suffix."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from roadbench._utils.filesystem import PathLike, atomic_write, list_visible_files
from roadbench.errors import FormatError, GraphError, format_truncated_list
from roadbench.formats.frame_detection import SPACENET_PIXEL_SIZE_M
from roadbench.formats.masks import MASK_DRIVERS, MASK_SUFFIXES, read_mask_source, write_mask_graph
from roadbench.formats.scaling import convert_to_metres
from roadbench.formats.source import GraphSource, Reader, ReadOptions
from roadbench.formats.vector_readers import (
    TABLE_SUFFIXES,
    VECTOR_READERS,
    VECTOR_WRITERS,
    list_tile_sources,
    write_wkt_csv,
)
from roadbench.graph import Georeference, RoadGraph

logger = logging.getLogger("roadbench")

FileFilter = Callable[[list[Path]], list[Path]]

VECTOR_SUFFIXES = tuple(VECTOR_READERS)
MAX_FILE_BYTES = 2**30

_READERS: dict[str, Reader] = {**VECTOR_READERS, **dict.fromkeys(MASK_SUFFIXES, read_mask_source)}
_READABLE_SUFFIXES = (*VECTOR_SUFFIXES, *TABLE_SUFFIXES, *MASK_SUFFIXES)
_WRITABLE_SUFFIXES = (*VECTOR_WRITERS, ".csv", *MASK_DRIVERS)
_METRE_SUFFIXES = (".json", ".geojson")
_CHIP_ID_PATTERN = re.compile(r"AOI_[1-9]\d*_.*_(?:img|chip)\d+", re.IGNORECASE)
_CHIP_NAME_PATTERN = re.compile(r"AOI_[1-9]\d*_[a-z]+_\D*\d", re.IGNORECASE)

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_SNIFF_BYTES = 2**16
_JSON_GRAPH_PATTERN = re.compile(rb'"(?:nodes|edges|links|vertices|features|coordinates|geometry)"\s*:\s*[\[{]', re.I)
_TABLE_GRAPH_PATTERN = re.compile(rb"linestring|wkt|geom", re.IGNORECASE)


@dataclass(frozen=True)
class LazyGraph:
    """A picklable callable that reads the graph of one tile.

    Attributes
    ----------
    path, pixel_size_m, options
        As in `read_graph`.
    rows
        The function that parses the tile's rows, if `path` is a table.
    tile_id
        The tile's id in that table.
    """

    path: Path
    pixel_size_m: float | None = None
    options: ReadOptions | None = None
    rows: Callable[[], GraphSource] | None = None
    tile_id: str = ""

    def __call__(self, frame: Georeference | None = None) -> RoadGraph:
        source = self.read_source()
        with wrap_io_errors("read", self.path):
            return convert_to_metres(source, self.pixel_size_m, frame)

    def read_source(self) -> GraphSource:
        """Read the tile in its file's coordinates."""
        suffix = self.path.suffix.lower()
        with wrap_io_errors("read", self.path):
            if self.rows is not None:
                source = self.rows()
            else:
                _check_readable(self.path, self.pixel_size_m)
                if suffix in TABLE_SUFFIXES:
                    tile = _get_only_tile(list_lazy_graphs(self.path, self.pixel_size_m, self.options))
                    return tile.read_source() if tile else GraphSource(RoadGraph())
                source = _READERS[suffix](self.path, self.options or ReadOptions())
        is_chip = source.stated.unit == "px" and _CHIP_ID_PATTERN.search(self.tile_id)
        is_metres_implied = source.stated.unit is None and suffix in _METRE_SUFFIXES
        implied_m = SPACENET_PIXEL_SIZE_M if is_chip else 1.0 if is_metres_implied else None
        stated = source.stated if implied_m is None else replace(source.stated, implied_pixel_size_m=implied_m)
        is_named_as_chip = _CHIP_NAME_PATTERN.search(self.tile_id or self.path.stem) is not None
        return replace(source, stated=stated, is_benchmark_tile=is_named_as_chip)


def read_graph(
    path: PathLike,
    *,
    pixel_size_m: float | None = None,
    frame: Georeference | None = None,
    options: ReadOptions | None = None,
) -> RoadGraph:
    """Read a road graph from a vector file, a WKT table or a mask.

    Parameters
    ----------
    path
        The file. Its suffix selects the format.
    pixel_size_m
        The pixel size of a file that states no scale. By default 1 is assumed, until a metric pairs the graph with
        a file that does state one.
    frame
        The frame of the result, such as that of the tile's image. By default a georeferenced file is projected to
        true metres from its top-left corner, and the metrics align the two graphs.
    options
        The layer, filter, mask values, threshold or band that select the roads.

    Returns
    -------
    RoadGraph
        The graph, in metres.

    Raises
    ------
    FormatError
        If the file is unreadable or invalid. The message includes `path`.
    """
    return LazyGraph(Path(path), pixel_size_m, options)(frame)


def read_graphs(
    path: PathLike, *, pixel_size_m: float | None = None, options: ReadOptions | None = None
) -> dict[str, RoadGraph]:
    """Read the graphs of all tiles in a directory or a WKT CSV.

    Parameters
    ----------
    path
        A directory of graph files, a WKT CSV, or a single graph file.
    pixel_size_m, options
        As in `read_graph`.

    Returns
    -------
    dict
        The graphs by tile id: the ``ImageId`` in a CSV, otherwise the file stem.
    """
    return {tile_id: load() for tile_id, load in list_lazy_graphs(Path(path), pixel_size_m, options).items()}


def list_lazy_graphs(
    path: Path, pixel_size_m: float | None = None, options: ReadOptions | None = None, select: FileFilter = list
) -> dict[str, LazyGraph]:
    """List the tiles that `read_graphs` reads, without parsing their geometry.

    Parameters
    ----------
    path, pixel_size_m, options
        As in `read_graphs`.
    select
        Receives the files of a directory, and returns those to consider.

    Returns
    -------
    dict
        A `LazyGraph` for each tile id.
    """
    if not path.exists():
        raise FormatError(f"There is no file or directory {path}.")
    graphs: dict[str, LazyGraph] = {}
    for stem, file in (_list_graph_files(path, select) if path.is_dir() else {_get_stem(path): path}).items():
        file_graphs = {stem: LazyGraph(file, pixel_size_m, options)}
        if file.suffix.lower() in TABLE_SUFFIXES:
            with wrap_io_errors("read", file):
                _check_readable(file, pixel_size_m)
                rows_by_tile = list_tile_sources(file, options or ReadOptions())
            file_graphs = {key: LazyGraph(file, pixel_size_m, options, rows, key) for key, rows in rows_by_tile.items()}
        if duplicate_id := min(file_graphs.keys() & graphs.keys(), default=None):
            raise FormatError(
                f"{graphs[duplicate_id].path} and {file.name} both contain tile {duplicate_id!r}. "
                "Pass one of the files instead of the directory."
            )
        graphs |= file_graphs
    return graphs


def write_graph(graph: RoadGraph, path: PathLike, *, shape: tuple[int, int] | None = None) -> None:
    """Write a road graph atomically.

    Parameters
    ----------
    graph
        The graph.
    path
        The file. Its suffix selects the format, and missing parent directories are created.
    shape
        The (height, width) of a mask. Defaults to the maximum node coordinates.

    Raises
    ------
    FormatError
        If the file cannot be written. An existing file is then unchanged.
    """
    path, suffix = Path(path), Path(path).suffix.lower()
    if suffix == ".csv":
        write_csv({path.stem: graph}, path)
        return
    check_writable(path)
    with wrap_io_errors("write", path), atomic_write(path) as temporary_path:
        if suffix in VECTOR_WRITERS:
            VECTOR_WRITERS[suffix](graph, temporary_path, graph.unit)
        else:
            write_mask_graph(graph, temporary_path, shape)


def write_csv(graphs: Mapping[str, RoadGraph], path: PathLike) -> None:
    """Write the graphs of many tiles to one WKT CSV, atomically.

    Parameters
    ----------
    graphs
        The graphs by tile id, which becomes the ``ImageId``.
    path
        The file.
    """
    with wrap_io_errors("write", Path(path)):
        is_in_metres = all(graph.unit == "m" or graph.is_empty for graph in graphs.values())
        write_wkt_csv(graphs, Path(path), "m" if is_in_metres else "px")


def graph_files(folder: PathLike) -> dict[str, Path]:
    """List the graph files in a directory.

    Vector files take precedence over CSV files, and those over masks: next to graphs, CSV files and images are
    typically scores and plots. JSON and CSV files without geometry, such as ``metrics.json``, are ignored.

    Parameters
    ----------
    folder
        The directory. Subdirectories and hidden files are ignored.

    Returns
    -------
    dict
        The paths by file stem.
    """
    return _list_graph_files(Path(folder), list)


def list_files_by_stem(directory: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    """List the files in `directory` that have one of `suffixes`. Raise `FormatError` on a duplicate stem."""
    matches = ((path.stem, path) for path in list_visible_files(directory) if path.suffix.lower() in suffixes)
    return index_files_by_tile(matches)


def index_files_by_tile(files: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    """Build a dict from (tile id, path) pairs. Raise `FormatError` on a duplicate tile id."""
    paths: dict[str, Path] = {}
    for tile_id, path in files:
        if paths.setdefault(tile_id, path) is not path:
            raise FormatError(f"{paths[tile_id]} and {path.name} are both tile {tile_id!r}. Remove one.")
    return paths


def check_writable(path: Path) -> None:
    """Raise `FormatError` if the suffix of `path` has no writer."""
    if path.suffix.lower() not in _WRITABLE_SUFFIXES:
        raise FormatError(f"Cannot write {path}: the file name must end in one of {', '.join(_WRITABLE_SUFFIXES)}.")


def _list_graph_files(directory: Path, select: FileFilter) -> dict[str, Path]:
    files = select([path for path in list_visible_files(directory) if path.suffix.lower() in _READABLE_SUFFIXES])
    ignored = set(filter(lacks_geometry, files))
    vectors, tables, masks = (
        [path for path in files if path.suffix.lower() in suffixes and path not in ignored]
        for suffixes in (VECTOR_SUFFIXES, TABLE_SUFFIXES, MASK_SUFFIXES)
    )
    # A pickle of statistics or the polygon of the study area must not hide the masks.
    if (tables or len(masks) > len(vectors)) and not any(map(_is_readable, vectors)):
        ignored, vectors = ignored.union(vectors), []
    if ignored:
        names = format_truncated_list(sorted(path.name for path in ignored))
        logger.info("Ignoring files without a road graph in %s: %s.", directory, names)
    return index_files_by_tile((_get_stem(path), path) for path in vectors or tables or masks)


def _get_only_tile(tiles: Mapping[str, LazyGraph]) -> LazyGraph | None:
    """Return the only one of a table's `tiles`, or None if it has none. Raise `FormatError` if it has several."""
    if len(tiles) > 1:
        raise FormatError(
            f"expected one image; got {len(tiles)} ({format_truncated_list(tiles, 3)}). "
            "Use roadbench.formats.read_graphs."
        )
    return next(iter(tiles.values()), None)


def _get_stem(path: Path) -> str:
    return path.stem.removesuffix(".osm") if path.suffix.lower() == ".pbf" else path.stem


def lacks_geometry(path: Path) -> bool:
    """Return whether `path` is an intact JSON file or table with other content. A damaged file must still fail."""
    suffix = path.suffix.lower()
    if suffix not in (".json", *_JSON_LINES_SUFFIXES, *TABLE_SUFFIXES):
        return False
    with wrap_io_errors("read", path), path.open("rb") as file:
        content = file.read(_SNIFF_BYTES)
        if b"\0" in content:  # UTF-16, which the patterns cannot search.
            return False
        if suffix != ".json":
            pattern = _TABLE_GRAPH_PATTERN if suffix in TABLE_SUFFIXES else _JSON_GRAPH_PATTERN
            return b"\n" in content.strip() and not pattern.search(content)
        if _JSON_GRAPH_PATTERN.search(content) or _JSON_GRAPH_PATTERN.search(
            content := content + file.read(MAX_FILE_BYTES)
        ):
            return False
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return False
    return bool(document) and not (isinstance(document, list) and isinstance(document[0], list))


def _is_readable(path: Path) -> bool:
    try:
        LazyGraph(path).read_source()
    except FormatError:
        return False
    return True


def _check_readable(path: Path, pixel_size_m: float | None) -> None:
    if pixel_size_m is not None and not 0 < pixel_size_m < math.inf:
        raise FormatError(f"pixel_size_m={pixel_size_m} must be positive and finite.")
    if path.suffix.lower() not in _READABLE_SUFFIXES:
        raise FormatError(f"the file name must end in one of {', '.join(_READABLE_SUFFIXES)}.")
    if (size_bytes := path.stat().st_size) > MAX_FILE_BYTES:
        raise FormatError(f"the file has {size_bytes:,} bytes, which exceeds the limit of {MAX_FILE_BYTES >> 30} GiB.")


@contextmanager
def wrap_io_errors(action: str, path: Path) -> Iterator[None]:
    """Re-raise I/O, decoding and validation errors as a `FormatError` whose message includes `path`."""
    try:
        yield
    except OSError as error:
        raise FormatError(f"Cannot {action} {path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise FormatError(f"Cannot {action} {path}: the text is not valid UTF-8. Save it as UTF-8.") from error
    except (FormatError, GraphError) as error:
        if str(path) in str(error):
            raise FormatError(str(error)) from error
        raise FormatError(f"Cannot {action} {path}: {error}") from error
