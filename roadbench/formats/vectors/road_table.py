"""The content of a file with one feature per road, which the writers of each format receive."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from roadbench._utils.typing import Floats, Ints
from roadbench.graph.topology import Chains


@dataclass(frozen=True)
class RoadTable:
    """Roads between junctions, in a file's coordinates.

    Attributes
    ----------
    nodes, chains
        The positions, and each road's indices into them.
    junction_nodes
        The index into `nodes` of each id in the columns ``u`` and ``v``.
    columns
        One Python scalar or None per road, by name.
    metadata
        As from `serialize_metadata`.
    is_lon_lat
        Whether `nodes` are in longitude and latitude.
    """

    nodes: Floats
    chains: Chains
    junction_nodes: Ints
    columns: Mapping[str, list[Any]]
    metadata: Mapping[str, str]
    is_lon_lat: bool

    def split_entries[T](self, entries: list[T]) -> list[list[T]]:
        """Split a list that has one element per entry of ``chains.nodes`` by road."""
        return [entries[start:stop] for start, stop in pairwise(self.chains.start.tolist())]

    def list_rows(self) -> list[dict[str, Any]]:
        """Return the attributes of each road."""
        return [dict(zip(self.columns, values, strict=True)) for values in zip(*self.columns.values(), strict=True)]
