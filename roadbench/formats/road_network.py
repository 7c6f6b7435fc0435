"""Writing a graph for GIS and routing software: one feature per road, with attributes."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from roadbench._utils.filesystem import PathLike, atomic_write
from roadbench._utils.typing import Bools, Floats, Ints
from roadbench.errors import FormatError
from roadbench.formats.metadata import project_to_lon_lat
from roadbench.formats.registry import wrap_io_errors
from roadbench.formats.vectors.coordinates import FOOTPRINT_KEY, serialize_metadata
from roadbench.formats.vectors.geojson import write_geojson_roads
from roadbench.formats.vectors.geopackage import write_geopackage_roads
from roadbench.formats.vectors.openstreetmap import MAX_WAY_NODE_COUNT, RESOLUTION_DEG, write_openstreetmap_roads
from roadbench.formats.vectors.road_table import RoadTable
from roadbench.graph import RoadGraph
from roadbench.graph.topology import Chains, build_adjacency, find_chains, group_equal_points

if TYPE_CHECKING:
    from shapely import Geometry

AttributeFunction = Callable[[list[Floats]], Mapping[str, Iterable[Any]]]

_WRITERS = {".geojson": write_geojson_roads, ".gpkg": write_geopackage_roads, ".osm": write_openstreetmap_roads}
ROAD_SUFFIXES = tuple(_WRITERS)

_RESERVED_NAMES = frozenset(("u", "v", "length_m", "key", "osmid", "length", "highway", "fid", "geom"))
_NODE_SEPARATION_M = 1e-3


def write_roads(
    graph: RoadGraph,
    path: PathLike,
    *,
    compute_attributes: AttributeFunction | None = None,
    footprint: "Geometry | None" = None,
) -> Floats:
    """Write one feature per road between junctions or dead ends, atomically.

    Each has the ids ``u`` and ``v`` of its first and last node, and ``length_m``, which is geodesic if `graph` is
    georeferenced.

    Parameters
    ----------
    graph
        The graph. OpenStreetMap XML needs a georeference.
    path
        A ``.geojson``, ``.gpkg`` or ``.osm`` file. Missing parent directories are created.
    compute_attributes
        Receives the (n, 2) vertices of each road in the frame of `graph`, and returns further columns by name, each
        with one number or text per road. None and NaN are null. It is also called if there are no roads.
    footprint
        The polygons, in the frame of `graph`, in which roads were searched for.

    Returns
    -------
    numpy.ndarray
        The ``length_m`` of each road.

    Raises
    ------
    FormatError
        If the file cannot be written. An existing file is then unchanged.
    """

    def compute_columns(chains: Chains) -> Mapping[str, Iterable[Any]]:
        if compute_attributes is None:
            return {}
        vertices = graph.nodes[chains.nodes]
        return compute_attributes([vertices[start:stop] for start, stop in pairwise(chains.start.tolist())])

    return write_chains(graph, Path(path), compute_columns, footprint, np.zeros(len(graph.nodes), bool))


def write_chains(
    graph: RoadGraph,
    path: Path,
    compute_columns: Callable[[Chains], Mapping[str, Iterable[Any]]],
    footprint: "Geometry | None",
    is_junction: Bools,
) -> Floats:
    """Implement `write_roads`. Roads also end at the nodes in the mask `is_junction`."""
    check_road_format(path, graph.georeference is not None)
    suffix, metadata = path.suffix.lower(), serialize_metadata(graph, graph.unit, is_projected=True)
    if footprint is not None:
        if not footprint.is_empty and footprint.geom_type not in ("Polygon", "MultiPolygon"):
            raise FormatError(f"footprint must be a Polygon or a MultiPolygon; got a {footprint.geom_type}.")
        metadata[FOOTPRINT_KEY] = footprint.wkt
    chains = _find_roads(graph, is_junction, MAX_WAY_NODE_COUNT if suffix == ".osm" else None)
    attributes = _convert_columns(compute_columns(chains), len(chains.first))

    nodes, is_lon_lat = project_to_lon_lat(graph).nodes, graph.georeference is not None
    lengths_m = _compute_geodesic_lengths(chains, nodes) if is_lon_lat else chains.compute_lengths(nodes)
    junction_nodes, junction_ids = np.unique(np.concatenate((chains.first, chains.last)), return_inverse=True)
    u, v = junction_ids.reshape(2, -1).tolist()
    columns = {"u": u, "v": v, "length_m": lengths_m.round(3).tolist(), **attributes}
    nodes = _separate_nodes(nodes, RESOLUTION_DEG if is_lon_lat else _NODE_SEPARATION_M, suffix == ".osm")
    with wrap_io_errors("write", path), atomic_write(path) as temporary_path:
        _WRITERS[suffix](RoadTable(nodes, chains, junction_nodes, columns, metadata, is_lon_lat), temporary_path)
    return np.array(columns["length_m"], float)


def check_road_format(path: Path, is_georeferenced: bool = True) -> None:
    """Raise `FormatError` if `write_roads` cannot write a graph to `path`."""
    if (suffix := path.suffix.lower()) not in _WRITERS:
        raise FormatError(f"Cannot write {path}: the file name must end in one of {', '.join(_WRITERS)}.")
    if suffix == ".osm" and not is_georeferenced:
        raise FormatError(
            f"Cannot write {path}: OpenStreetMap XML holds only longitude and latitude, and the roads have no "
            "georeference. Write GeoJSON or a GeoPackage."
        )


def _find_roads(graph: RoadGraph, is_junction: Bools, max_node_count: int | None) -> Chains:
    """Split `graph` at its junctions, and wherever else a road would have more than `max_node_count` nodes."""
    arcs = build_adjacency(len(graph.nodes), graph.edges)
    chains = find_chains(arcs, is_end := is_junction | (arcs.degree != 2))
    if max_node_count is None or np.diff(chains.start).max(initial=0) <= max_node_count:
        return chains
    offsets = np.arange(len(chains.nodes)) - chains.start[chains.chain_indices]
    is_end[chains.nodes[offsets % (max_node_count - 1) == 0]] = True
    return find_chains(arcs, is_end)


def _convert_columns(columns: Mapping[str, Iterable[Any]], row_count: int) -> dict[str, list[Any]]:
    """Convert `columns` to lists of Python scalars, with None for numbers that are not finite."""
    converted: dict[str, list[Any]] = {}
    name_counts = Counter(name.lower() for name in (*_RESERVED_NAMES, *columns))
    for name, values in columns.items():
        scalars = [value.item() if isinstance(value, np.generic) else value for value in values]
        if name_counts[name.lower()] > 1:
            raise FormatError(f"compute_attributes returned the column {name!r}, whose name is reserved or repeated.")
        if len(scalars) != row_count:
            raise FormatError(f"compute_attributes returned {len(scalars)} values of {name!r} for {row_count} roads.")
        converted[name] = [None if isinstance(value, float) and not np.isfinite(value) else value for value in scalars]
    return converted


def _compute_geodesic_lengths(chains: Chains, lon_lat: Floats) -> Floats:
    """Return the length of each chain on the WGS 84 ellipsoid. A tile's own metres may be nominal."""
    import pyproj

    steps_m: Sequence[float] = pyproj.Geod(ellps="WGS84").line_lengths(*lon_lat[chains.nodes].T.tolist())
    return chains.accumulate_steps(np.array(steps_m, float))[chains.start[1:] - 1]


def _separate_nodes(nodes: Floats, step: float, rounds_to_step: bool) -> Floats:
    """Move coincident `nodes` apart by multiples of `step`. Readers would join them into a junction."""
    positions = np.round(nodes / step) if rounds_to_step else nodes.copy()
    while len(duplicates := _find_duplicates(positions)):
        positions[duplicates, 0] += 1 if rounds_to_step else step
    return positions * step if rounds_to_step else positions


def _find_duplicates(points: Floats) -> Ints:
    labels, first_rows = group_equal_points(points)
    return np.flatnonzero(first_rows[labels] != np.arange(len(points)))
