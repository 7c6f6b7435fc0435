"""Comparing a map with predictions: the roads that it lacks, and its roads that were not seen."""

import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from roadbench._utils.destinations import DestinationError, check_destination
from roadbench._utils.filesystem import PathLike
from roadbench._utils.typing import Floats
from roadbench.errors import SettingsError
from roadbench.formats.footprints import clip_to_polygon
from roadbench.formats.mosaic import Mosaic, concatenate_graphs, list_predictions, read_mosaic
from roadbench.formats.road_network import check_road_format, write_chains
from roadbench.formats.source import PairOptions, ReadOptions
from roadbench.graph import RoadGraph
from roadbench.graph.reading import summarize_readings
from roadbench.graph.topology import Chains
from roadbench.metrics._explain.unmatched import CONTEXT_MARGIN_M, find_unmatched_roads

_OUTLINE_TOLERANCE_M = 0.01
_CONFIDENCE_DECIMALS = 6


@dataclass(frozen=True)
class MapDifference:
    """The result of `diff_map`. All geometry is in one frame, in true metres if the files are georeferenced.

    Attributes
    ----------
    missing, unseen
        The predicted roads that the map lacks, and the mapped roads that were not predicted.
    footprint
        The area that was compared.
    lengths_m
        Of ``missing`` and ``unseen``; of the ``map`` and the ``prediction`` in the footprint; and ``map_outside`` it.
    footprint_sources
        How many predictions have a footprint that is ``recorded`` in the file, is the extent of the ``raster`` or of
        its ``image``, or is ``assumed`` to be the convex hull of its roads.
    coordinates
        For ``map`` and ``prediction``, a line that says how the files were read.
    """

    missing: RoadGraph
    unseen: RoadGraph
    footprint: shapely.Geometry
    lengths_m: dict[str, float]
    footprint_sources: dict[str, int]
    coordinates: dict[str, str]


def diff_map(
    map_path: PathLike,
    predictions: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    min_length_m: float = 15.0,
    images: PathLike | None = None,
    pixel_size_m: float | None = None,
    options: ReadOptions | PairOptions | None = None,
    overwrite: bool = False,
) -> MapDifference:
    """Find the roads that a map lacks and those that were not seen, as ``roadbench diff`` does.

    Parameters
    ----------
    map_path
        A graph file. It may reach beyond the predictions.
    predictions
        Graph files or masks, or directories of them. Several must be georeferenced; where they overlap, the first
        counts.
    out
        A ``.geojson``, ``.gpkg`` or ``.osm`` file for both kinds of road, with ``status`` and ``confidence``.
    min_length_m
        The length below which a connected difference is not reported.
    images
        The GeoTIFFs that define the pixels and bounds of predictions that state none.
    pixel_size_m
        The pixel size of files that state no scale.
    options
        The selection of roads in the files. The map is the ``truth`` of a `PairOptions`.
    overwrite
        Whether to replace `out`. An input is never replaced.

    Returns
    -------
    MapDifference
        The two sets of roads, and their lengths.
    """
    if not 0 <= min_length_m < math.inf:
        raise SettingsError(f"min_length_m={min_length_m} (--min-length) must be finite and at least 0.")
    paths = [Path(predictions)] if isinstance(predictions, str | os.PathLike) else [*map(Path, predictions)]
    map_path, images = Path(map_path), None if images is None else Path(images)
    options = options if isinstance(options, PairOptions) else PairOptions(options or ReadOptions())
    if out is not None:
        check_road_format(out := Path(out))
        if any(out.resolve().parent == path.resolve() for path in paths):
            raise DestinationError(f"In {out.parent}, {out.name} would be read as a prediction. Choose another path.")
        check_destination(out, (map_path, *paths, images), overwrite=overwrite)
    files = list_predictions(paths, map_path, pixel_size_m, options)
    mosaic = read_mosaic(map_path, files, images, pixel_size_m, options)
    footprint, frame = mosaic.footprint, mosaic.map_graph.georeference
    if out is not None:
        check_road_format(out, frame is not None)

    nearby_map = clip_to_polygon(mosaic.map_graph, footprint.buffer(CONTEXT_MARGIN_M))
    search_area = footprint.buffer(_OUTLINE_TOLERANCE_M)
    unseen, missing = find_unmatched_roads(nearby_map, mosaic.prediction, search_area, min_length_m)
    if out is not None:
        graph = concatenate_graphs((missing.graph, unseen.graph), frame)
        compute_columns = partial(_compute_columns, mosaic, graph.nodes, len(missing.graph.nodes))
        write_chains(graph, out, compute_columns, footprint, np.concatenate((missing.is_junction, unseen.is_junction)))
    map_m = clip_to_polygon(nearby_map, search_area).length_m
    lengths_m = {"missing": missing.graph.length_m, "unseen": unseen.graph.length_m, "map": map_m}
    lengths_m |= {"prediction": mosaic.prediction.length_m, "map_outside": max(mosaic.map_graph.length_m - map_m, 0.0)}
    return MapDifference(
        RoadGraph(missing.graph.nodes, missing.graph.edges, frame),
        RoadGraph(unseen.graph.nodes, unseen.graph.edges, frame),
        footprint,
        {name: round(length_m, 3) for name, length_m in lengths_m.items()},
        dict(Counter(mosaic.footprint_sources)),
        {"map": summarize_readings(mosaic.readings[:1]), "prediction": summarize_readings(mosaic.readings[1:])},
    )


def _compute_columns(mosaic: Mosaic, nodes: Floats, missing_node_count: int, chains: Chains) -> dict[str, Any]:
    """Return each road's status, and for a missing road the mean confidence of the predicted edges that it lies on."""
    is_missing, road_indices = chains.first < missing_node_count, chains.chain_indices
    confidences = np.full(len(is_missing), np.nan)
    tails = np.flatnonzero((road_indices[:-1] == road_indices[1:]) & is_missing[road_indices[1:]])
    if len(tails) and np.isfinite(mosaic.confidences).any():
        start, end = nodes[chains.nodes[tails]], nodes[chains.nodes[tails + 1]]
        # Not the midpoint, at which the edges of a grid cross.
        points = shapely.points(start + (end - start) / math.pi)
        edges = shapely.STRtree(shapely.linestrings(mosaic.segments)).nearest(points)
        lengths_m = np.hypot(*(end - start).T)
        roads, indices = np.unique(road_indices[tails], return_inverse=True)
        means = np.bincount(indices, lengths_m * mosaic.confidences[edges]) / np.bincount(indices, lengths_m)
        confidences[roads] = means.round(_CONFIDENCE_DECIMALS)
    return {"status": np.where(is_missing, "missing", "unseen").tolist(), "confidence": confidences}
