"""Batching windows, and running batches in threads while the caller reads and decodes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice

import torch

from roadbench._utils.typing import Pixels


def batch_windows(windows: Iterable[Pixels], max_pixel_count: int) -> Iterator[list[Pixels]]:
    """Group consecutive windows of one shape into batches of at most `max_pixel_count` pixels, or of one window."""
    batch: list[Pixels] = []
    for window in windows:
        if batch and window.shape != batch[0].shape:
            yield batch
            batch = []
        batch.append(window)
        if (len(batch) + 1) * window.shape[0] * window.shape[1] > max_pixel_count:
            yield batch
            batch = []
    if batch:
        yield batch


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], max_thread_count: int) -> Iterator[R]:
    """Yield ``function(item)`` in order, from threads that divide torch's threads among them.

    A network runs faster on one core for each of several inputs than on all cores for each in turn. Two items more
    than there are threads are in flight, so that no thread waits for the caller. A single item gets all cores.
    """
    items = iter(items)
    first_items = list(islice(items, max(max_thread_count, 2)))
    if len(first_items) < 2:
        yield from map(function, first_items)
        return
    core_count = torch.get_num_threads()
    thread_count = min(max_thread_count, len(first_items))
    pending: deque[Future[R]] = deque()
    executor = ThreadPoolExecutor(
        thread_count, initializer=_limit_torch_threads, initargs=(core_count // thread_count,)
    )
    try:
        for item in chain(first_items, items):
            pending.append(executor.submit(function, item))
            if len(pending) > thread_count + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(core_count)  # A thread's limit is also the default of threads that start later.


def _limit_torch_threads(thread_count: int) -> None:
    torch.get_num_threads()  # The first call in a thread applies the default, which would replace the limit.
    torch.set_num_threads(max(thread_count, 1))
