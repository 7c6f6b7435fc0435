"""Mapping a function over tiles or runs: serially, in a process pool, or on a Dask cluster."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from roadbench.errors import RunError

_CONNECT_TIMEOUT_S = 10
_TASKS_PER_THREAD = 4
_TIMING_SAMPLE_DIVISOR = 20  # Serial work is timed for min_parallel_time_s / 20 before it is extrapolated.


def parallel_map[T, R](
    function: Callable[[T], R],
    items: Sequence[T],
    jobs: int | None = None,
    scheduler: str | None = None,
    *,
    min_parallel_time_s: float = 4.0,
) -> Iterator[R]:
    """Yield ``function(item)`` in order, from a Dask `scheduler` or at most `jobs` processes (default: one per core).

    A process pool takes 1 to 2 s to start. Items therefore run serially until the estimated time for the
    remaining ones reaches `min_parallel_time_s`.
    """
    if scheduler is not None:
        with connect_dask(scheduler) as client:
            thread_count = max(sum(client.nthreads().values()), 1)
            chunk_size = len(items) // (_TASKS_PER_THREAD * thread_count) + 1
            chunks = [tuple(items[start : start + chunk_size]) for start in range(0, len(items), chunk_size)]
            # `partial` hides the items from Dask, which would otherwise traverse them for keys and tasks.
            for future in [client.submit(partial(_map_chunk, function, chunk), pure=False) for chunk in chunks]:
                yield from future.result()
        return
    start_time = 0.0
    for index, item in enumerate(items):
        remaining_count = len(items) - index
        if index == 1:  # The first item includes loading the kernels, so it is not timed.
            start_time = time.perf_counter()
        elif index > 1 and remaining_count > 1 and jobs != 1:
            elapsed_s = time.perf_counter() - start_time
            remaining_s = elapsed_s / (index - 1) * remaining_count
            if elapsed_s >= min_parallel_time_s / _TIMING_SAMPLE_DIVISOR and remaining_s >= min_parallel_time_s:
                from joblib import Parallel, delayed

                pool = Parallel(n_jobs=jobs or -1, return_as="generator")
                yield from pool(delayed(function)(remaining_item) for remaining_item in items[index:])
                return
        yield function(item)


def _map_chunk[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return [function(item) for item in items]


@contextmanager
def connect_dask(scheduler: str) -> Iterator[Any]:
    """Yield a Dask client connected to `scheduler`. Dask reschedules the tasks of a worker that exits."""
    try:
        from distributed import Client
    except ImportError as error:
        raise RunError(f'scheduler={scheduler!r} needs Dask. Install it with `pip install ".[cluster]"`.') from error
    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:  # The last two are Dask's errors for TLS settings.
        raise RunError(
            f"Cannot reach a Dask scheduler at {scheduler} ({error}). Check the address and Dask's TLS configuration."
        ) from error
    with client:
        if not client.nthreads():
            logging.getLogger("roadbench").warning("The scheduler has no workers yet. Waiting for one.")
        yield client
