"""GraphML as OSMnx stores it: ``x`` and ``y`` on nodes, WKT ``geometry`` on edges, and ``crs`` on the graph."""

from pathlib import Path

import numpy as np

from roadbench.errors import FormatError
from roadbench.formats.metadata import project_to_lon_lat
from roadbench.formats.source import GraphSource, ReadOptions
from roadbench.formats.vectors.coordinates import serialize_metadata
from roadbench.formats.vectors.networks import parse_network
from roadbench.graph import RoadGraph
from roadbench.graph.reading import Unit


def read_graphml(path: Path, options: ReadOptions) -> GraphSource:
    """Read a GraphML file."""
    import networkx as nx

    try:
        network = nx.read_graphml(path, force_multigraph=True)
    except OSError:
        raise
    except Exception as error:  # NetworkX does not validate the file, so a corrupt one can raise any exception type.
        raise FormatError(f"the GraphML is truncated or corrupt ({type(error).__name__}: {error}).") from error
    return parse_network(dict(network.nodes(data=True)), list(network.edges(data=True)), network.graph, options)


def write_graphml(graph: RoadGraph, path: Path, unit: Unit = "m") -> None:
    """Write each edge in both directions with its ``length``; in longitude and latitude if `graph` is georeferenced."""
    import networkx as nx

    network = nx.MultiDiGraph()
    network.graph.update(serialize_metadata(graph, unit, is_projected=True))
    if graph.georeference is not None:
        network.graph["crs"] = "epsg:4326"
    # OSMnx fails on values that are not strings, and its analyses need street_count, osmid and oneway.
    degrees = np.bincount(graph.edges.ravel(), minlength=len(graph.nodes)).tolist()
    for index, (x, y) in enumerate(project_to_lon_lat(graph).nodes.tolist()):
        network.add_node(index, x=repr(x), y=repr(y), street_count=str(degrees[index]))
    for index, ((start, end), length_m) in enumerate(
        zip(graph.edges.tolist(), graph.edge_lengths_m.tolist(), strict=True)
    ):
        network.add_edges_from([(start, end), (end, start)], osmid=str(index), oneway="False", length=repr(length_m))
    nx.write_graphml(network, path)
