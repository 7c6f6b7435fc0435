"""The validated, immutable arrays of a graph."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from roadbench._utils.tensors import convert_nested_tensors
from roadbench._utils.typing import Floats, Ints
from roadbench.errors import GraphError
from roadbench.graph.georeference import Georeference
from roadbench.graph.reading import Reading, Unit

MAX_ROW_COUNT = 20_000_000
MAX_COORDINATE_M = 1e8


@dataclass(frozen=True, init=False, eq=False, repr=False)
class BaseGraph:
    """`RoadGraph` without its conversion methods, for the algorithms that those methods call.

    Those algorithms return a graph of the same type as their argument.
    """

    nodes: Floats
    edges: Ints
    georeference: Georeference | None
    reading: Reading | None

    def __init__(
        self,
        nodes: ArrayLike = (),
        edges: ArrayLike = (),
        georeference: Georeference | None = None,
        reading: Reading | None = None,
    ) -> None:
        node_array, edge_array = _to_pair_array(nodes, "nodes"), _to_pair_array(edges, "edges")
        _validate_arrays(node_array, edge_array)
        for name, source, dtype in (("nodes", node_array, np.float64), ("edges", edge_array, np.int64)):
            array = np.array(source, dtype=dtype, order="C")
            array.flags.writeable = False
            object.__setattr__(self, name, array)
        object.__setattr__(self, "georeference", georeference)
        object.__setattr__(self, "reading", reading)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, BaseGraph)
            and np.array_equal(self.nodes, other.nodes)
            and np.array_equal(self.edges, other.edges)
            and self.georeference == other.georeference
        )

    def __hash__(self) -> int:
        return hash((len(self.nodes), self.edges.tobytes()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.nodes, self.edges, self.georeference, self.reading)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.nodes)} nodes, {len(self.edges)} edges, {self.length_m:.0f} m)"

    @property
    def is_empty(self) -> bool:
        """Whether the graph has no edges."""
        return not len(self.edges)

    @property
    def unit(self) -> Unit:
        """``m``, unless the graph is from a file of unknown scale: then ``px`` or None, and 1 m/px is assumed."""
        return "m" if self.reading is None else self.reading.unit

    @property
    def segments(self) -> Floats:
        """The (m, 2, 2) endpoint positions of the edges."""
        return self.nodes.take(self.edges, axis=0)

    @property
    def edge_lengths_m(self) -> Floats:
        """The length of each edge."""
        segments = self.segments
        lengths: Floats = np.hypot(segments[:, 1, 0] - segments[:, 0, 0], segments[:, 1, 1] - segments[:, 0, 1])
        return lengths

    @property
    def length_m(self) -> float:
        """The total length of the edges."""
        return float(self.edge_lengths_m.sum())

    def with_reading(self, reading: Reading) -> Self:
        """Return a graph with `reading` that shares this one's arrays."""
        graph = object.__new__(type(self))
        vars(graph).update(vars(self), reading=reading)
        return graph

    def transformed(self, scale: ArrayLike = 1.0, offset: ArrayLike = 0.0) -> Self:
        """Move each node to ``node * scale + offset``.

        Parameters
        ----------
        scale, offset
            A scalar, or an (x, y) pair.

        Returns
        -------
        RoadGraph
            A new graph, without a georeference.
        """
        scale, offset = np.asarray(convert_nested_tensors(scale)), np.asarray(convert_nested_tensors(offset))
        return type(self)(self.nodes * scale + offset, self.edges)

    def to_frame(self, georeference: Georeference) -> Self:
        """Reproject the graph into another frame.

        Parameters
        ----------
        georeference
            The target frame. A graph without a georeference is assumed to be in it already.

        Returns
        -------
        RoadGraph
            A new graph with `georeference`.
        """
        source, nodes = self.georeference, self.nodes
        if source is not None and source != georeference:
            nodes = georeference.from_crs(source.to_crs(nodes, source.crs), source.crs)
        return type(self)(nodes, self.edges, georeference)


def _to_pair_array(values: ArrayLike, name: str) -> NDArray[Any]:
    """Convert the argument `name` to a numeric (n, 2) array."""
    try:
        array = _convert_to_array(convert_nested_tensors(values, ndim=2))
    except (ValueError, TypeError) as error:
        raise GraphError(f"Not a valid road graph: {name} must be a list of pairs of numbers.") from error
    if array.shape[:1] == (0,):
        return np.empty((0, 2), dtype=np.int64)
    if array.dtype.kind not in "iuf":
        raise GraphError(f"Not a valid road graph: {name} must hold only numbers; got dtype {array.dtype}.")
    if array.ndim != 2 or array.shape[1] != 2:
        raise GraphError(f"Not a valid road graph: {name} must have shape (n, 2); got {array.shape}.")
    if len(array) > MAX_ROW_COUNT:
        raise GraphError(f"The graph has {len(array):,} {name}; the limit is {MAX_ROW_COUNT:,}. Split it into tiles.")
    return array


def _convert_to_array(values: Any) -> NDArray[Any]:
    """Return ``np.asarray(values)``. NumPy converts a flat list faster than the pairs that JSON gives."""
    if isinstance(values, list) and values and type(values[0]) is list and set(map(len, values)) == {2}:
        flat = np.asarray(list(chain.from_iterable(values)))
        return flat.reshape(len(values), 2, *flat.shape[1:])
    return np.asarray(values)


def _validate_arrays(nodes: NDArray[Any], edges: NDArray[Any]) -> None:
    """Raise one `GraphError` that names the first offending row for each violated rule."""
    is_bounded = not len(nodes) or -MAX_COORDINATE_M <= float(nodes.min()) <= float(nodes.max()) <= MAX_COORDINATE_M
    if is_bounded and edges.dtype.kind != "f" and (not len(edges) or 0 <= edges.min() <= edges.max() < len(nodes)):
        return  # Fast path: training builds thousands of small graphs per second.
    rules = [
        ("node", nodes, np.isfinite(nodes), "is not finite"),
        ("node", nodes, ~(np.abs(nodes) > MAX_COORDINATE_M), f"is beyond the limit of {MAX_COORDINATE_M:g} m"),
        ("edge", edges, (edges >= 0) & (edges < len(nodes)), f"refers to a missing node (there are {len(nodes)})"),
    ]
    if edges.dtype.kind == "f":
        rules.append(("edge", edges, edges == np.floor(edges), "is not a pair of integers"))
    violations = []
    for kind, array, is_valid, message in rules:
        if not is_valid.all():
            row = int(is_valid.all(axis=1).argmin())
            violations.append(f"{kind} {row}, {array[row].tolist()}, {message}")
    if violations:
        raise GraphError(f"Not a valid road graph: {'; '.join(violations)}.")
