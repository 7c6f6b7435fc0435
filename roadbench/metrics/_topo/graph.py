"""TOPO's graph representation, in degrees, and bounded shortest-path search on it."""

import math
from typing import NamedTuple

import numpy as np

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Floats, Ints
from roadbench.graph import RoadGraph
from roadbench.graph.topology import Adjacency, build_adjacency, merge_duplicate_nodes
from roadbench.metrics.coordinates import METRES_PER_DEGREE, convert_to_degrees

# Columns of a position. `LON_SCALE` converts a difference in longitude to degrees of latitude.
LAT, LON, LON_SCALE = range(3)
# Columns of `TopoGraph.arc`: the length in degrees, at the head's `LON_SCALE`, and the unit heading.
LENGTH, HEADING_LAT, HEADING_LON = range(3)

_LEGACY_HEADING_LAT_DEG = 40.0  # The original script scales all headings for this latitude.


class TopoGraph(NamedTuple):
    """The fields of `Adjacency`, a `position` row per node, and an `arc` row per arc."""

    start: Ints
    tail: Ints
    head: Ints
    reverse: Ints
    position: Floats
    arc: Floats


class SeedLocations(NamedTuple):
    """Each seed's arc (-1 if it has none), and its distances in degrees to that arc's tail and head."""

    arc: Ints
    to_tail: Floats
    to_head: Floats


class SearchBuffers(NamedTuple):
    """Work arrays of `compute_distances`. `distance` is infinite for nodes that were not reached."""

    distance: Floats
    reached_nodes: Ints
    queue: Ints
    is_queued: Ints


def build_topo_graph(graph: RoadGraph, is_legacy: bool) -> tuple[TopoGraph, Adjacency]:
    """Convert `graph` to degrees: at Sat2Graph's origin if `is_legacy`, else on a plane with the same scale."""
    if is_legacy:
        xy, edges = merge_duplicate_nodes(graph.nodes, graph.edges)
        lat_lon = convert_to_degrees(xy)
    else:
        edges, lat_lon = graph.edges, graph.nodes[:, ::-1] / np.array([-METRES_PER_DEGREE, METRES_PER_DEGREE])
    adjacency = build_adjacency(len(lat_lon), edges)
    return TopoGraph(*adjacency, *_compute_geometry(np.ascontiguousarray(lat_lon), adjacency, is_legacy)), adjacency


def allocate_search_buffers(graph: TopoGraph) -> SearchBuffers:
    """Allocate work arrays for searches on `graph`."""
    size = len(graph.start)
    return SearchBuffers(
        np.full(size, np.inf), np.empty(size, np.int64), np.empty(size, np.int64), np.zeros(size, np.int64)
    )


@internal_kernel
def compute_length_deg(dlat: float, dlon: float, lon_scale: float) -> float:
    """Return the length of the vector (dlat, dlon) in degrees of latitude."""
    dlon *= lon_scale
    return math.sqrt(dlat * dlat + dlon * dlon)


@kernel
def _compute_geometry(lat_lon: Floats, adjacency: Adjacency, is_legacy: bool) -> tuple[Floats, Floats]:
    """Return `TopoGraph.position` and `TopoGraph.arc`."""
    position, arcs = np.empty((len(lat_lon), 3), np.float64), np.empty((len(adjacency.head), 3), np.float64)
    for node in range(len(lat_lon)):
        position[node, LAT], position[node, LON] = lat_lon[node, LAT], lat_lon[node, LON]
        position[node, LON_SCALE] = math.cos(math.radians(lat_lon[node, LAT])) if is_legacy else 1.0
    heading_scale = math.cos(math.radians(_LEGACY_HEADING_LAT_DEG)) if is_legacy else 1.0
    for arc in range(len(arcs)):
        u, v = adjacency.tail[arc], adjacency.head[arc]
        dlat, dlon = position[v, LAT] - position[u, LAT], position[v, LON] - position[u, LON]
        norm = compute_length_deg(dlat, dlon, heading_scale)
        arcs[arc, LENGTH] = compute_length_deg(dlat, dlon, position[v, LON_SCALE])
        arcs[arc, HEADING_LAT], arcs[arc, HEADING_LON] = dlat / norm, dlon * heading_scale / norm
    return position, arcs


@internal_kernel
def compute_distances(
    graph: TopoGraph, seed_arc: int, to_tail: float, to_head: float, radius_deg: float, search: SearchBuffers
) -> int:
    """Fill ``search.distance`` within `radius_deg` of a point on `seed_arc`, never re-entering that arc's ends.

    Returns the length of ``search.reached_nodes``. Call `reset_search` before the next search.
    """
    tail, head = graph.tail[seed_arc], graph.head[seed_arc]
    search.distance[tail], search.distance[head] = to_tail, to_head
    search.reached_nodes[0] = search.queue[0] = tail
    search.reached_nodes[1] = search.queue[1] = head
    reached_count, front, back = 2, 0, 2
    while front != back:  # Bellman-Ford with a circular FIFO queue.
        u = search.queue[front]
        front = front + 1 if front + 1 < len(search.queue) else 0
        search.is_queued[u] = 0
        for arc in range(graph.start[u], graph.start[u + 1]):
            v, distance = graph.head[arc], search.distance[u] + graph.arc[arc, LENGTH]
            if distance < search.distance[v] and distance <= radius_deg and v != tail and v != head:
                if search.distance[v] == np.inf:
                    search.reached_nodes[reached_count] = v
                    reached_count += 1
                search.distance[v] = distance
                if not search.is_queued[v]:
                    search.is_queued[v], search.queue[back] = 1, v
                    back = back + 1 if back + 1 < len(search.queue) else 0
    return reached_count


@internal_kernel
def reset_search(search: SearchBuffers, reached_count: int) -> None:
    """Reset the distances of the reached nodes to infinity."""
    for i in range(reached_count):
        search.distance[search.reached_nodes[i]] = np.inf
