"""Writers of small synthetic files in the benchmarks' formats, and helpers that load them."""

import pickle
import zlib

import numpy as np
from PIL import Image

from roadbench.datasets.loading import open_dataset
from roadbench.plugin import installed
from tests.graphs import make_graph

ROADS = make_graph([(0, 30), (90, 30), (128, 30)], [(90, 30), (90, 128)])


def write_image(path, side_px=128, seed=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(zlib.crc32(str(path).encode()) if seed is None else seed)
    Image.fromarray(rng.integers(256, size=(side_px, side_px, 3), dtype=np.uint8)).save(path)


def write_mask(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(ROADS.to_mask((128, 128), width_px=5) * np.uint8(255)).convert("RGB").save(path)


def write_adjacency_pickle(path, graph=ROADS):
    """Write Sat2Graph's format independently of roadbench's writer."""
    points = [(y, x) for x, y in graph.nodes.tolist()]
    arcs = [*graph.edges.tolist(), *graph.edges[:, ::-1].tolist()]
    path.write_bytes(pickle.dumps({point: [points[b] for a, b in arcs if a == k] for k, point in enumerate(points)}))


def write_region(directory, number, seed=None):
    write_image(directory / f"region_{number}_sat.png", seed=seed)
    write_adjacency_pickle(directory / f"region_{number}_graph_gt.pickle")


def create_dataset(name, /, **settings):
    return open_dataset(installed(), name, settings)


def get_tile_ids(splits):
    return [[tile.id for tile in tiles] for tiles in splits.by_name.values()]
