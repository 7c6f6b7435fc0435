"""The output layouts of other projects: directories, file names and coordinate frames."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from roadbench._utils.filesystem import list_visible_files
from roadbench.errors import FormatError, format_truncated_list
from roadbench.formats.frame_detection import AS_IS, CHIP_PIXELS, CROPPED, FLIPPED
from roadbench.formats.registry import FileFilter, LazyGraph, index_files_by_tile, list_lazy_graphs
from roadbench.formats.source import ReadOptions


@dataclass(frozen=True)
class _Layout:
    """The output layout of one project.

    Attributes
    ----------
    project
        The project's name.
    graph_directory
        The directory of graph files, relative to the output directory. A ``*`` stands for a checkpoint's name.
    filename_pattern
        A regular expression that matches a graph's file name and captures the tile id.
    spacenet_frame
        The frame of its SpaceNet graphs. On other datasets, all these projects use `AS_IS`.
    marker_files
        Entries of which at least one must exist in the output directory, for layouts with generic file names.
    """

    project: str
    graph_directory: str
    filename_pattern: str
    spacenet_frame: str = AS_IS
    marker_files: tuple[str, ...] = ()

    @property
    def has_unique_suffix(self) -> bool:
        """Whether the text after the tile id identifies the layout, regardless of the directory."""
        return "(.+)_" in self.filename_pattern


# The first match wins.
_LAYOUTS = (
    _Layout("RNGDet++", "test/graph", r"(.+)(?<!_crop)\.p"),
    _Layout("SAM-Road", "graph", r"(.+)\.p", FLIPPED, ("mask", "inference_time.txt", "config.yaml")),
    _Layout("RNGDet++", "test/graph", r"(.+)_crop\.p", CROPPED),
    _Layout("DeH4R", "decode_result", r"(.+)_graph_with_tracing\.p", FLIPPED),
    _Layout("DeH4R", "decode_result", r"(.+)_graph_no_tracing\.p", FLIPPED),
    _Layout("Sat2Graph", "outputs", r"(.+)_output_graph\.p"),
    _Layout("Sat2Graph", "outputs", r"(.+)_output_graph_[\d._]+_snap_graph\.p", CROPPED),
    _Layout("VecRoad", "graphs/*/graphs_junc", r"(?!except_)(.+)\.graph"),
    _Layout("VecRoad", "*/graphs_junc", r"(?!except_)(.+)\.graph"),
    _Layout("VecRoad", "graphs/*/post", r"(?!except_)(.+)\.graph"),
    _Layout("CRESI", "", r"(solution)\.csv", CHIP_PIXELS),
    _Layout("CRESI", "", r"(wkt_submission_nospeed)\.csv", CHIP_PIXELS),
)


@dataclass(frozen=True)
class Predictions:
    """The predicted graphs under one path.

    Attributes
    ----------
    graphs
        The graphs by tile id, as spelled in the files.
    project
        The project whose layout matched, if any.
    spacenet_frame
        The frame that the layout implies if the tiles are SpaceNet's.
    """

    graphs: dict[str, LazyGraph]
    project: str | None
    spacenet_frame: str


def find_predictions(
    path: Path, pixel_size_m: float | None, options: ReadOptions | None = None, select: FileFilter = list
) -> Predictions:
    """List predicted graphs and detect their layout.

    Parameters
    ----------
    path
        A project's output directory or its graph directory, or any path that `list_lazy_graphs` accepts.
    pixel_size_m, options, select
        As in `list_lazy_graphs`.

    Returns
    -------
    Predictions
        The graphs, unread, and their layout.
    """
    for layout in _LAYOUTS if path.is_dir() else ():
        if files := _find_layout_files(path, layout):
            graphs = {tile_id: LazyGraph(file, pixel_size_m, options) for tile_id, file in files.items()}
            if layout.project == "CRESI":  # One CSV contains all tiles.
                graphs = list_lazy_graphs(next(iter(files.values())), pixel_size_m, options)
            return Predictions(graphs, layout.project, layout.spacenet_frame)
    graphs = list_lazy_graphs(path, pixel_size_m, options, select)
    # RNGDet++ writes both ID.p and ID_crop.p for each tile.
    crop_ids = {tile_id for tile_id in graphs if tile_id.endswith("_crop") and tile_id.removesuffix("_crop") in graphs}
    if crop_ids:
        uncropped_graphs = {tile_id: graph for tile_id, graph in graphs.items() if tile_id not in crop_ids}
        return Predictions(uncropped_graphs, "RNGDet++", AS_IS)
    is_wkt_csv = any(graph.rows is not None for graph in graphs.values())
    return Predictions(graphs, None, CHIP_PIXELS if is_wkt_csv else AS_IS)


def _find_layout_files(path: Path, layout: _Layout) -> dict[str, Path]:
    """Return the graph files of `layout` under `path` by tile id, or an empty dict if the layout does not match."""
    layout_parts, path_parts = Path(layout.graph_directory).parts, path.resolve().parts
    # `path` may be the output directory, the graph directory, or any directory between them.
    directories = [
        directory
        for depth in range(len(layout_parts) + 1)
        if len(path_parts) >= depth and all(map(fnmatchcase, path_parts[len(path_parts) - depth :], layout_parts))
        for directory in (sorted(path.glob("/".join(layout_parts[depth:]))) if layout_parts[depth:] else [path])
    ]
    if layout.has_unique_suffix:
        directories.append(path)
    matches: dict[Path, dict[str, Path]] = {}
    for directory in filter(Path.is_dir, directories):
        markers = (directory.resolve().parent / name for name in layout.marker_files)
        if layout.marker_files and not any(marker.exists() for marker in markers):
            continue
        files = list_visible_files(directory)
        graph_paths = index_files_by_tile(
            (match[1], file) for file in files if (match := re.fullmatch(layout.filename_pattern, file.name))
        )
        has_uncropped_files = layout.spacenet_frame == CROPPED and any(
            directory / f"{tile_id}.p" in files for tile_id in graph_paths
        )
        if graph_paths and not has_uncropped_files:
            matches[directory] = graph_paths
    if len(matches) > 1 and "*" in layout_parts:
        raise FormatError(
            f"{path} holds {layout.project}'s graphs for several checkpoints: {format_truncated_list(matches)}. "
            "Pass one of these directories."
        )
    return next(iter(matches.values()), {})
