"""Synthetic data and helper functions shared by the format tests."""

import json

from roadbench import RoadGraph
from roadbench.graph import Georeference
from tests.graphs import generate_graph
from tests.rasters import UTM

UTM_FRAME = Georeference(UTM["crs"], UTM["transform"][:6])
VECTOR_SUFFIXES = [".json", ".geojson", ".p", ".graph", ".csv", ".gpkg", ".graphml"]

SPACENET_TILES = {f"AOI_2_Vegas_{seed}": generate_graph(seed, 400) for seed in range(3)}
FRAME_TRANSFORMS = {
    "as-is": lambda graph: graph,
    "flipped=400": lambda graph: graph.transformed((1, -1), (0, 400)),
    "transposed": lambda graph: RoadGraph(graph.nodes[:, ::-1], graph.edges),
    "cropped": lambda graph: graph.transformed(offset=-24),
    "chip-pixels": lambda graph: graph.transformed(3.25),
}
"""For each frame, the function that transforms an upright graph into it."""


def get_segment_set(graph):
    """Return the non-degenerate edges in a form that is independent of node order and edge direction."""
    return {frozenset(map(tuple, ends)) for ends in graph.segments.round(5).tolist() if ends[0] != ends[1]}


def parse_output(result):
    """Assert that a ``--json`` command succeeded, and return its output."""
    assert result.code == 0, result.err
    return json.loads(result.out)


def parse_apls(result):
    return parse_output(result)["scores"]["apls"]
