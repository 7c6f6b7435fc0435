"""Reading a map and any number of predictions into one frame, with the area that the predictions cover."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from roadbench._utils.typing import Floats
from roadbench.errors import FormatError, GraphError
from roadbench.formats.footprints import (
    clip_to_polygon,
    densify_outline,
    is_footprint_stale,
    keep_polygons,
    parse_footprint,
    reproject_footprint,
    trace_valid_area,
)
from roadbench.formats.layouts import find_predictions
from roadbench.formats.map_alignment import is_off_tile
from roadbench.formats.pairing import list_given_images
from roadbench.formats.registry import LazyGraph, wrap_io_errors
from roadbench.formats.relation import CoordinateHints, relate_graphs
from roadbench.formats.scaling import get_reading
from roadbench.formats.selection import check_options_apply, select_side_files
from roadbench.formats.source import GraphSource, PairOptions
from roadbench.formats.tile_loading import read_image_grid
from roadbench.graph import Georeference, RoadGraph
from roadbench.graph.georeference import LON_LAT
from roadbench.graph.reading import Reading

RECORDED, RASTER, IMAGE, ASSUMED = "recorded", "raster", "image", "assumed"

_HULL_MARGIN_M = 1.0


@dataclass(frozen=True)
class Mosaic:
    """A map and the union of some predictions, in one frame.

    Attributes
    ----------
    map_graph, prediction, footprint
        The whole map; the predicted roads in the footprint; and the area that the predictions and the map cover.
    footprint_sources
        For each prediction, the origin of its footprint: `RECORDED`, `RASTER`, `IMAGE` or `ASSUMED`.
    segments, confidences
        The (m, 2, 2) edges of all predictions before clipping, and the confidence of each, or NaN.
    readings
        How the map and each prediction were read.
    """

    map_graph: RoadGraph
    prediction: RoadGraph
    footprint: shapely.Geometry
    footprint_sources: list[str]
    segments: Floats
    confidences: Floats
    readings: list[Reading]


@dataclass(frozen=True)
class _Layer:
    """The roads of one file in metres, with its footprint in the same frame, if it has one."""

    graph: RoadGraph
    footprint: shapely.Geometry | None
    footprint_source: str
    confidences: Floats | None

    def move_to_frame(self, frame: Georeference) -> "_Layer":
        graph, footprint = self.graph, self.footprint
        if footprint is not None and graph.georeference is not None:
            footprint = reproject_footprint(footprint, graph.georeference, frame)
        return replace(self, graph=graph.to_frame(frame).with_reading(get_reading(graph)), footprint=footprint)


def list_predictions(
    paths: Sequence[Path], map_path: Path, pixel_size_m: float | None, options: PairOptions
) -> list[LazyGraph]:
    """List the predictions in `paths`, which are files or directories. A directory may also hold `map_path`."""

    def select_files(files: list[Path]) -> list[Path]:
        return select_side_files("proposal", False, [file for file in files if file.resolve() != map_path.resolve()])

    predictions: list[LazyGraph] = []
    for path in paths:
        graphs = find_predictions(path, pixel_size_m, options.get_side_options("proposal"), select_files).graphs
        if not graphs:
            raise FormatError(f"There are no graphs in {path}.")
        predictions += (replace(graph, tile_id=tile_id) for tile_id, graph in graphs.items())
    if not predictions:
        raise FormatError("predictions is empty. Pass at least one file or directory.")
    return predictions


def read_mosaic(
    map_path: Path, predictions: list[LazyGraph], images: Path | None, pixel_size_m: float | None, options: PairOptions
) -> Mosaic:
    """Relate the map to the first prediction by `relate_graphs`, and add the others by their georeferences.

    Where footprints overlap, the earlier prediction counts.
    """
    if not map_path.is_file():
        raise FormatError(f"The map must be one file; there is no file {map_path}.")
    map_file = LazyGraph(map_path, pixel_size_m, options.get_side_options("truth"))
    check_options_apply(options, [map_file], predictions)
    image_paths = {} if images is None else list_given_images(images, [graph.tile_id for graph in predictions])
    layers: list[_Layer] = []
    for prediction in predictions:
        image = read_image_grid(image_paths[prediction.tile_id]) if image_paths else None
        hints = CoordinateHints(pixel_size_m, image=image, clips_to_image=False, clips_to_footprint=False)
        try:
            map_layer, layer = _relate_layers(None if layers else map_file, prediction, hints)
        except GraphError as error:
            raise GraphError(f"Cannot relate {map_path} (the truth) to {prediction.path}. {error}") from error
        if layer.graph.georeference is None and (len(predictions) > 1 or is_off_tile(map_layer.graph)):
            raise FormatError(f"{prediction.path} has no georeference. Pass --images with the predictions' GeoTIFFs.")
        layers += [*([] if layers else [map_layer]), _complete_footprint(layer, image)]
    if all(layer.footprint is None or layer.footprint.is_empty for layer in layers[1:]):
        raise FormatError(
            "The predictions have no roads and no footprint, so the area to compare is unknown. Pass --images."
        )
    if tile_frame := layers[1].graph.georeference or layers[0].graph.georeference:
        # A tile's own metres may be nominal.
        outlines = [
            (layer.graph.georeference or tile_frame).to_crs(shapely.get_coordinates(layer.footprint))
            for layer in layers[1:]
        ]
        frame = Georeference.from_points(np.concatenate(outlines), LON_LAT)
        layers = [layer if layer.graph.georeference else layer.move_to_frame(tile_frame) for layer in layers]
        layers = [layer.move_to_frame(frame) for layer in layers]
    return _merge_layers(layers[0], layers[1:])


def concatenate_graphs(graphs: Iterable[RoadGraph], frame: Georeference | None) -> RoadGraph:
    """Return the disjoint union of `graphs`, which are in `frame`, keeping the order of nodes and edges."""
    graphs = list(graphs)
    offsets = np.cumsum([0, *(len(graph.nodes) for graph in graphs[:-1])])
    edges = np.concatenate([graph.edges + offset for graph, offset in zip(graphs, offsets, strict=True)])
    return RoadGraph(np.concatenate([graph.nodes for graph in graphs]), edges, frame)


def _relate_layers(map_file: LazyGraph | None, prediction: LazyGraph, hints: CoordinateHints) -> list[_Layer]:
    """Read and relate two files. A footprint in a file's own coordinates is related as isolated nodes of its graph."""
    sources, footprints = [], []
    for file in (map_file, prediction):
        source = GraphSource(RoadGraph()) if file is None else file.read_source()
        stated, footprint = source.stated, None
        if stated.footprint_wkt is not None and file is not None:
            with wrap_io_errors("read", file.path):
                footprint = densify_outline(parse_footprint(stated.footprint_wkt))
        elif source.compute_valid_mask is not None:
            footprint = densify_outline(trace_valid_area(source.compute_valid_mask()))
        if footprint is not None and stated.frame is None:
            append_outline = partial(_append_nodes, source.graph, shapely.get_coordinates(footprint))
            source = replace(source, graph=append_outline if callable(source.graph) else append_outline(1.0))
        sources.append(source)
        footprints.append(footprint)
    layers = []
    for source, footprint, graph in zip(sources, footprints, relate_graphs(sources[0], sources[1], hints), strict=True):
        if footprint is not None and source.stated.frame is None:
            outline = graph.nodes[len(graph.nodes) - shapely.count_coordinates(footprint) :]
            footprint = keep_polygons(shapely.set_coordinates(footprint, outline.copy()))
        elif footprint is not None and source.stated.frame and graph.georeference:
            footprint = reproject_footprint(footprint, source.stated.frame, graph.georeference)
        if footprint is not None and is_footprint_stale(footprint, graph):
            footprint = None
        layers.append(_Layer(graph, footprint, RASTER if source.stated.shape else RECORDED, source.confidences))
    return layers


def _append_nodes(graph: RoadGraph | Callable[[float], RoadGraph], nodes: Floats, pixel_size_m: float) -> RoadGraph:
    graph = graph(pixel_size_m) if callable(graph) else graph
    return RoadGraph(np.concatenate((graph.nodes, nodes)), graph.edges)


def _complete_footprint(layer: _Layer, image: RoadGraph | None) -> _Layer:
    """Give a `layer` that has no footprint the bounds of `image`, or else the convex hull of its roads."""
    graph = layer.graph
    if layer.footprint is not None:
        return layer
    if image is not None and (size_m := get_reading(image).size_m):
        footprint = shapely.box(0, 0, *size_m)
        if image.georeference is not None and graph.georeference is not None:
            footprint = reproject_footprint(footprint, image.georeference, graph.georeference)
        return replace(layer, footprint=footprint, footprint_source=IMAGE)
    hull = shapely.LineString(graph.segments.reshape(-1, 2)).convex_hull
    return replace(layer, footprint=hull.buffer(_HULL_MARGIN_M, join_style="mitre"), footprint_source=ASSUMED)


def _merge_layers(map_layer: _Layer, layers: list[_Layer]) -> Mosaic:
    footprints = np.array([layer.footprint for layer in layers], object)
    if map_layer.footprint is not None:
        footprints = np.array([*map(keep_polygons, shapely.intersection(footprints, map_layer.footprint))], object)
    if (footprint := shapely.union_all(footprints)).is_empty:
        raise FormatError("The predictions lie outside the extent of the map. Check the files and their CRS.")
    tree, graphs = shapely.STRtree(footprints), []
    for index, layer in enumerate(layers):
        neighbours = tree.query(footprints[index])
        exclusive_area = footprints[index].difference(shapely.union_all(footprints[neighbours[neighbours < index]]))
        graphs.append(clip_to_polygon(layer.graph, exclusive_area))
    confidences = [np.full(len(x.graph.edges), np.nan) if x.confidences is None else x.confidences for x in layers]
    return Mosaic(
        map_layer.graph,
        concatenate_graphs(graphs, map_layer.graph.georeference),
        footprint,
        [layer.footprint_source for layer in layers],
        np.concatenate([layer.graph.segments for layer in layers]),
        np.concatenate(confidences),
        [get_reading(layer.graph) for layer in (map_layer, *layers)],
    )
