"""The public graph type.

Its methods import their implementations on first use, because those load numba, SciPy, NetworkX or Shapely.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from roadbench._utils.tensors import convert_tensor
from roadbench._utils.typing import Bools
from roadbench.graph.base import BaseGraph
from roadbench.graph.georeference import Georeference
from roadbench.graph.reading import Reading

if TYPE_CHECKING:
    import networkx as nx
    from shapely import LineString


@dataclass(frozen=True, init=False, eq=False, repr=False)
class RoadGraph(BaseGraph):
    """An immutable, undirected graph of road centrelines.

    Edges are straight. Edges that cross without a shared node are an overpass. Nodes and edges keep
    the order in which they were given. Both may be lists, arrays or torch tensors, and are copied.

    Parameters
    ----------
    nodes
        (n, 2) positions in metres from the tile's top-left corner, x to the right and y down.
    edges
        (m, 2) indices into `nodes`.
    georeference
        The transform from the graph's frame to a coordinate reference system, if known.
    reading
        How the graph was read from its file. Readers set it; derived graphs and equality ignore it.

    Raises
    ------
    GraphError
        If the arrays are invalid. The message lists every violated rule.
    """

    @staticmethod
    def from_networkx(graph: "nx.Graph") -> "RoadGraph":
        """Convert a NetworkX graph of any class.

        Parameters
        ----------
        graph
            A graph whose nodes have `x` and `y` attributes, have `pos`, or are (x, y) tuples. They are in metres,
            or in the graph attribute `crs`, from which they are projected to true metres.

        Returns
        -------
        RoadGraph
            Includes the vertices of each edge's `geometry`, if present. Roads listed in both directions count once.
        """
        from roadbench.graph.conversion import get_networkx_crs, parse_networkx

        result, crs = RoadGraph(*parse_networkx(graph)), get_networkx_crs(graph)
        if crs is None or not len(result.nodes):
            return result
        frame, reading = Georeference.from_points(result.nodes, crs), Reading(is_position_stated=True, crs=crs)
        return RoadGraph(frame.from_crs(result.nodes, crs), result.edges, frame, reading)

    def to_networkx(self) -> "nx.Graph":
        """Convert to NetworkX.

        Returns
        -------
        networkx.Graph
            Nodes are indices with `x`, `y` and `pos` attributes; edges have `length`.
        """
        from roadbench.graph.conversion import build_networkx

        return build_networkx(self)

    @staticmethod
    def from_linestrings(lines: Iterable[Any]) -> "RoadGraph":
        """Join lines at their shared vertices.

        Parameters
        ----------
        lines
            Shapely lines, collections of them, or lists of (x, y), in metres.

        Returns
        -------
        RoadGraph
            One node per distinct vertex, without self-loops or duplicate edges.
        """
        from roadbench.graph.conversion import parse_linestrings

        return RoadGraph(*parse_linestrings(lines))

    def to_linestrings(self) -> list["LineString"]:
        """Convert to Shapely.

        Returns
        -------
        list of shapely.LineString
            One line per road between junctions or dead ends.
        """
        from shapely import LineString

        from roadbench.graph.conversion import list_polylines

        return [LineString(polyline) for polyline in list_polylines(self)]

    @staticmethod
    def from_mask(
        mask: ArrayLike,
        *,
        pixel_size_m: float = 1.0,
        mask_values: Iterable[int] | None = None,
        threshold: float | None = None,
    ) -> "RoadGraph":
        """Trace the centrelines of a road mask, by the same rules as a mask file.

        Parameters
        ----------
        mask
            A 2-D array or tensor of two values, or of probabilities in 0..1 or 0..255. NaN and masked elements are not
            road. Leading dimensions of size 1 are ignored.
        pixel_size_m
            The side of one pixel on the ground.
        mask_values
            The values of a class mask that are road.
        threshold
            The value at or above which a pixel is road, for logits or probabilities in another range.

        Returns
        -------
        RoadGraph
            The simplified centrelines, in metres.

        Raises
        ------
        GraphError
            If the meaning of the values is ambiguous. The message lists them.
        """
        from roadbench.graph.mask_tracing import trace_road_map
        from roadbench.graph.mask_values import interpret_mask

        mask, threshold = convert_tensor(mask, ndim=2), convert_tensor(threshold)
        road_map = interpret_mask(mask, None if mask_values is None else tuple(mask_values), threshold)
        graph_px = trace_road_map(road_map, pixel_size_m)
        return RoadGraph(graph_px.nodes, graph_px.edges).transformed(pixel_size_m)

    def to_mask(self, shape: tuple[int, int], *, width_px: float = 3.0, pixel_size_m: float = 1.0) -> Bools:
        """Rasterize the roads.

        Parameters
        ----------
        shape
            The mask's (height, width).
        width_px
            The road width.
        pixel_size_m
            The side of one pixel on the ground.

        Returns
        -------
        numpy.ndarray
            True where a pixel's centre is within ``width_px / 2`` of an edge.
        """
        from roadbench.graph.rasterize import compute_distance_map

        return compute_distance_map(self.segments / pixel_size_m, shape, width_px) <= width_px / 2
