"""Picklable loaders that read the two sides of one tile, and relate them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from roadbench.errors import FormatError
from roadbench.formats.frame_detection import AS_IS
from roadbench.formats.map_alignment import GraphPair, Side
from roadbench.formats.raster import read_stated_coordinates
from roadbench.formats.registry import LazyGraph
from roadbench.formats.relation import CoordinateHints, clip_to_size, relate_graphs
from roadbench.formats.scaling import apply_stated_scale, get_reading
from roadbench.formats.source import GraphSource, StatedCoordinates
from roadbench.graph import RoadGraph
from roadbench.graph.reading import Reading

GraphLoader = Callable[[], RoadGraph]

_MAX_PICKLED_GRAPH_BYTES = 2**22  # About 130,000 nodes and as many edges.
_TILE_MARGIN_FRACTION = 0.02


@dataclass(frozen=True)
class DatasetTruth:
    """A loader of a dataset's tile, which is in metres and tells files in pixels their scale."""

    load_graph: GraphLoader
    pixel_size_m: float
    side_px: int | None

    def __call__(self) -> RoadGraph:
        graph, size_m = self.load_graph(), self.pixel_size_m
        reading = Reading(
            f"the dataset's tiles, at {size_m:g} m/px",
            get_reading(graph).skipped,
            is_position_stated=graph.georeference is not None,
            pixel_size_m=(size_m, size_m),
            shape=(self.side_px, self.side_px) if self.side_px else None,
            is_benchmark_tile=True,
        )
        return RoadGraph(graph.nodes, graph.edges, graph.georeference, reading)


@dataclass(frozen=True)
class TileFiles:
    """Everything that is needed to read and relate the two sides of one tile."""

    truth: LazyGraph | DatasetTruth
    proposal: LazyGraph | None
    hints: CoordinateHints
    image: Path | None = None
    layout_frame: str = AS_IS
    clips_proposal: bool = False

    def read_sides(self) -> tuple[Side, GraphSource]:
        """Read the truth and the proposal, which is empty if the tile has none."""
        truth = self.truth.read_source() if isinstance(self.truth, LazyGraph) else self.truth()
        return truth, GraphSource(RoadGraph()) if self.proposal is None else self.proposal.read_source()

    def relate_sides(self, truth: Side, proposal: GraphSource) -> GraphPair:
        """Relate the result of `read_sides`."""
        hints = self.hints
        if self.layout_frame != AS_IS and proposal.stated.frame is None:
            hints = replace(hints, frame=self.layout_frame)
        if hints.city_window_px is not None and _is_outside_tile(proposal, truth):
            proposal = replace(proposal, stated=StatedCoordinates(unit="px"))
        if self.image is not None:
            hints = replace(hints, image=(image := read_image_grid(self.image)))
            if isinstance(truth, RoadGraph):
                truth = _georeference_tile(truth, image)
        truth, proposal_graph = relate_graphs(truth, proposal, hints)
        size_m = get_reading(truth).size_m if self.clips_proposal else None
        return truth, proposal_graph if size_m is None else clip_to_size(proposal_graph, size_m)


@dataclass
class TileLoader:
    """Reads a tile once for both sides, and holds the graphs until its last side is taken, or always if `is_cached`."""

    files: TileFiles
    graphs: GraphPair | None = None
    is_cached: bool = False

    def load_side(self, index: int) -> RoadGraph:
        """Return the truth for `index` 0, and the proposal for 1."""
        graphs = self.graphs or self.files.relate_sides(*self.files.read_sides())
        is_last_side = index == 1 or self.files.proposal is None
        self.graphs = None if is_last_side and not self.is_cached else graphs
        return graphs[index]

    def __reduce__(self) -> tuple[Any, ...]:
        """Drop large graphs, so that a worker reads those files instead of receiving them."""
        size_bytes = max((graph.nodes.nbytes + graph.edges.nbytes for graph in self.graphs or ()), default=0)
        return TileLoader, (self.files, self.graphs if size_bytes <= _MAX_PICKLED_GRAPH_BYTES else None)


def read_image_grid(path: Path) -> RoadGraph:
    """Return an empty graph that has the frame and the pixel grid of the image at `path`."""
    grid = apply_stated_scale(GraphSource(RoadGraph(), read_stated_coordinates(path)))
    if grid is None:
        raise FormatError(f"The image {path} has no georeference. Pass a GeoTIFF, or an image with a world file.")
    return grid


def _is_outside_tile(source: GraphSource, truth: Side) -> bool:
    """Return whether a file that is marked as metres reaches outside the tile, as a city's pixels do."""
    size_m = get_reading(truth).size_m if isinstance(truth, RoadGraph) else None
    if source.stated != StatedCoordinates(unit="m") or size_m is None or callable(source.graph):
        return False
    offsets = np.abs(source.graph.nodes / size_m - 0.5)
    return bool((offsets > 0.5 + _TILE_MARGIN_FRACTION).any())


def _georeference_tile(truth: RoadGraph, image: RoadGraph) -> RoadGraph:
    """Give a dataset's tile that has no georeference that of `image`, which covers it."""
    if truth.georeference is not None or image.georeference is None:
        return truth
    size_m, image_size_m = get_reading(truth).size_m, get_reading(image).size_m
    frame = image.georeference
    if size_m is not None and image_size_m is not None:
        frame = frame.rescale((size_m[0] / image_size_m[0], size_m[1] / image_size_m[1]))
    return RoadGraph(truth.nodes, truth.edges, frame, replace(get_reading(truth), is_position_stated=True))
