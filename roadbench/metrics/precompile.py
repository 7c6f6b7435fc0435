"""Parallel compilation of the metrics' kernels on first use."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial

from roadbench._utils.precompile import compile_in_parallel
from roadbench.graph import RoadGraph
from roadbench.metrics.protocols import Protocol, get_protocol

# A block with two dead ends, and a separate road. It lies within the margins of every protocol.
_SAMPLE_NODES_M = ((110, 110), (170, 110), (170, 170), (110, 170), (240, 170), (170, 240), (210, 210), (230, 230))
_SAMPLE_EDGES = ((0, 1), (1, 2), (2, 3), (3, 0), (2, 4), (2, 5), (6, 7))


def compile_metrics_in_parallel(
    protocols: Iterable[str | Protocol] = ("standard",), jobs: int | None = None
) -> AbstractContextManager[None]:
    """Return a context in which a kernel cache miss starts workers that compile the kernels of `protocols`."""
    return compile_in_parallel(partial(score_sample, [get_protocol(protocol) for protocol in protocols]), jobs)


def score_sample(protocols: Sequence[Protocol]) -> None:
    """Score a pair that is small enough to interpret, and that calls the same kernels as real tiles."""
    from roadbench.metrics.evaluation import score_tile  # That module imports this one.

    truth, proposal = RoadGraph(_SAMPLE_NODES_M, _SAMPLE_EDGES[1:]), RoadGraph(_SAMPLE_NODES_M, _SAMPLE_EDGES)
    for protocol in protocols:
        score_tile(truth, proposal, protocol)
