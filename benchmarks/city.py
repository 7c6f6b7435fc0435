"""Score a whole city against a perturbed copy, at its original size and at ten times that size."""

import argparse
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from benchmarks.timing import ROADBENCH_COMMAND, measure_process, pin_to_one_core
from roadbench import RoadGraph, write_graph
from roadbench.metrics import apls, get_protocol

_COPY_GAP_M = 100
_CONNECTING_ROAD_COUNT = 40
_NODE_NOISE_STD_M = 1.0
_EDGE_DROP_PROBABILITY = 0.03
_SAMPLING_SEED_COUNT = 10


def read_city(path: Path) -> RoadGraph:
    """Read a zip of ``id,x,y`` vertices and ``id,from,to,flag`` edges from mapconstruction.org."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".txt") and "MACOSX" not in name]
        vertices, edges = (
            np.loadtxt(archive.open(next(name for name in names if kind in name)), delimiter=",", usecols=(0, 1, 2))
            for kind in ("vertices", "edges")
        )
    vertices = vertices[vertices[:, 0].argsort()]
    return RoadGraph(vertices[:, 1:] - vertices[:, 1:].min(axis=0), vertices[:, 0].searchsorted(edges[:, 1:]))


def repeat_city(city: RoadGraph, copy_count: int) -> RoadGraph:
    """Put `copy_count` copies side by side, and connect each to the next so that paths cross all of them."""
    x, y = city.nodes.T
    node_count, stride_m = len(x), np.ptp(x) + _COPY_GAP_M
    bands = np.array_split(y.argsort(), _CONNECTING_ROAD_COUNT)
    connections = np.array([(band[x[band].argmax()], band[x[band].argmin()] + node_count) for band in bands])
    nodes = [city.nodes + np.array([i * stride_m, 0]) for i in range(copy_count)]
    edges = [city.edges + i * node_count for i in range(copy_count)]
    edges += [connections + i * node_count for i in range(copy_count - 1)]
    return RoadGraph(np.concatenate(nodes), np.concatenate(edges))


def perturb_graph(graph: RoadGraph) -> RoadGraph:
    """Add Gaussian noise to the nodes and drop random edges, with a fixed seed."""
    rng = np.random.default_rng(0)
    nodes = graph.nodes + rng.normal(0, _NODE_NOISE_STD_M, graph.nodes.shape)
    return RoadGraph(nodes, graph.edges[rng.random(len(graph.edges)) > _EDGE_DROP_PROBABILITY])


def main() -> None:
    """Print the sampling error of APLS, and the time and memory of `roadbench evaluate`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("city", type=Path, help="a zip archive from mapconstruction.org")
    city = read_city(parser.parse_args().city)
    pin_to_one_core()
    proposal = perturb_graph(city)
    exact_score = apls(city, proposal, get_protocol("standard", {"apls.max_sources": 10**9})).score
    protocols = [get_protocol("standard", {"apls.seed": seed}) for seed in range(_SAMPLING_SEED_COUNT)]
    errors = [apls(city, proposal, protocol).score - exact_score for protocol in protocols]
    print(
        f"exact APLS {exact_score:.5f}; sampling error {errors[0]:+.5f} at seed 0, {np.abs(errors).max():.5f} at most"
    )
    with tempfile.TemporaryDirectory() as directory:
        truth_path, proposal_path = Path(directory, "truth.json"), Path(directory, "proposal.json")
        for copy_count in (1, 10):
            truth = repeat_city(city, copy_count)
            write_graph(truth, truth_path)
            write_graph(perturb_graph(truth), proposal_path)
            usage = measure_process([*ROADBENCH_COMMAND, "evaluate", truth_path, proposal_path])
            print(f"{truth}: {usage.wall_s:.1f} s, {usage.peak_gb:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
