"""Conversion of graph files between formats."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from roadbench._utils.destinations import check_destination
from roadbench._utils.filesystem import is_file_name
from roadbench._utils.parallel import parallel_map
from roadbench._utils.progress import track_progress
from roadbench.errors import FormatError, GraphError, format_truncated_list
from roadbench.formats.frame_detection import AS_IS, apply_frame, parse_frame
from roadbench.formats.registry import LazyGraph, check_writable, list_lazy_graphs, write_csv, write_graph
from roadbench.formats.relation import CoordinateHints, fits_only_as_pixels, relate_graphs
from roadbench.formats.scaling import get_reading, update_graph
from roadbench.formats.selection import check_options_apply, drop_imagery
from roadbench.formats.source import PairOptions, ReadOptions, StatedCoordinates
from roadbench.formats.tile_loading import read_image_grid
from roadbench.graph import RoadGraph
from roadbench.graph.reading import Reading, count_skipped, summarize_readings

logger = logging.getLogger("roadbench")

_TRUE_METRE_SUFFIXES = (".json", ".geojson", ".gpkg", ".graphml")
"""With an image, these formats are written in true metres with a georeference, and the others in its pixels."""


def convert_files(
    source: Path,
    target: Path,
    *,
    suffix: str | None = None,
    pixel_size_m: float | None = None,
    frame: str = AS_IS,
    image: Path | None = None,
    shape: tuple[int, int] | None = None,
    overwrite: bool = False,
    options: ReadOptions | None = None,
) -> list[Path]:
    """Convert the graphs in a file or directory to another format.

    Parameters
    ----------
    source
        A graph file, a WKT CSV, or a directory of graph files.
    target
        The output file, or the output directory if `suffix` is given. Only a CSV file can contain several tiles.
    suffix
        The format in which to write one file per tile.
    pixel_size_m
        The pixel size of source files that state no scale.
    frame
        The frame of the source graphs; see `parse_frame`.
    image
        A GeoTIFF that converts one tile between pixel and map coordinates, in either direction.
    shape
        The (height, width) of output masks. Defaults to that of `image`, if given.
    overwrite
        Whether to replace existing outputs. Inputs and the files of a finished run are never replaced.
    options
        The selection of roads in the source files.

    Returns
    -------
    list
        The paths of the written files.
    """
    parse_frame(frame)  # Reject an invalid frame before any I/O.
    if not (graphs := list_lazy_graphs(source, pixel_size_m, options, drop_imagery)):
        raise FormatError(f"There are no graphs in {source}.")
    if image is not None and len(graphs) > 1:
        raise FormatError(f"--image {image} applies to one tile, but {source} contains {len(graphs)}.")
    output_paths = _list_output_paths(source, graphs, target, suffix)
    check_writable(output_paths[0])
    check_destination(output_paths, [image, *{graph.path for graph in graphs.values()}], overwrite=overwrite)
    check_options_apply(PairOptions(options or ReadOptions()), graphs.values(), ())

    image_grid = None if image is None else read_image_grid(image)
    read_tile = partial(_read_tile, frame, image_grid, output_paths[0].suffix.lower() in _TRUE_METRE_SUFFIXES)
    if suffix is None and target.suffix.lower() == ".csv":
        results = list(parallel_map(read_tile, list(graphs.values())))
        write_csv(dict(zip(graphs, results, strict=True)), target)
        readings = [get_reading(graph) for graph in results]
    else:
        shape = shape or (None if image_grid is None else get_reading(image_grid).shape)
        tasks = list(zip(graphs.values(), output_paths, strict=True))
        convert_tile = partial(_convert_tile, read_tile, shape)
        readings = list(track_progress(parallel_map(convert_tile, tasks), "Converting", len(tasks)))
    if count_skipped(readings):
        logger.info("Source: %s.", summarize_readings(readings))
    return output_paths


def _list_output_paths(source: Path, graphs: Mapping[str, LazyGraph], target: Path, suffix: str | None) -> list[Path]:
    if suffix is not None:
        if invalid_ids := [repr(tile_id) for tile_id in graphs if not is_file_name(tile_id)]:
            raise FormatError(f"These tile ids cannot be used as file names: {format_truncated_list(invalid_ids)}.")
        return [target / f"{tile_id}.{suffix.lstrip('.')}" for tile_id in graphs]
    if len(graphs) > 1 and target.suffix.lower() != ".csv":
        raise FormatError(
            f"{source} holds {len(graphs)} tiles, but {target} can store only one. "
            "Write a .csv file, or a directory with --to, such as --to geojson."
        )
    return [target]


def _convert_tile(
    read_tile: Callable[[LazyGraph], RoadGraph], shape: tuple[int, int] | None, task: tuple[LazyGraph, Path]
) -> Reading:
    source, output_path = task
    write_graph(graph := read_tile(source), output_path, shape=shape)
    return get_reading(graph)


def _read_tile(frame: str, image: RoadGraph | None, keeps_metres: bool, source: LazyGraph) -> RoadGraph:
    """Read `source` and apply `frame`. With an `image` grid, return it in that image's true metres or pixels."""
    if image is None:
        graph = source()
        return update_graph(graph, apply_frame(graph, frame, (get_reading(graph).pixel_size_m or (1.0,))[0]))
    hints = CoordinateHints(source.pixel_size_m, image=image, frame=None if frame == AS_IS else frame)
    content = source.read_source()
    has_only_unit = content.stated == StatedCoordinates(unit="m") and frame == AS_IS
    # `write_graph` marks any graph as metres, including one that a program built from pixel positions.
    if has_only_unit and not callable(content.graph) and fits_only_as_pixels(content.graph, get_reading(image)):
        logger.info("Reading %s as pixels: as metres, it reaches far outside the image.", source.path)
        content = replace(content, stated=StatedCoordinates(unit="px"))
    try:
        graph = relate_graphs(image, content, replace(hints, clips_to_image=False))[1]
    except GraphError as error:
        raise FormatError(f"Cannot relate {source.path} (the proposal) to --image. {error}") from error
    if keeps_metres:
        return graph
    pixel_size_m = get_reading(image).pixel_size_m
    assert pixel_size_m is not None
    pixel_frame = image.georeference and image.georeference.rescale((1 / pixel_size_m[0], 1 / pixel_size_m[1]))
    return update_graph(graph, RoadGraph(graph.nodes / pixel_size_m, graph.edges, pixel_frame), unit="px")
