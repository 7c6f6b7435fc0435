"""Loading batches onto a device, from worker processes that share the tiles' memory."""

import itertools
import pickle
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import ModuleType

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from roadbench.learning.data import Batches

Tensors = dict[str, Tensor]

_MAX_WORKER_COUNT = 12
_BUFFER_ALIGNMENT_BYTES = 64


def get_worker_count(device: torch.device) -> int:
    """Return the number of loader processes. On a CPU it is 0, because they would compete with training for cores."""
    # torch's thread count honors the affinity mask, and the share that a sweep or a process group assigns.
    return 0 if device.type == "cpu" else min(max(torch.get_num_threads() - 1, 1), _MAX_WORKER_COUNT)


def load_batches(
    batches: Batches, device: torch.device, first_index: int, index_step: int, worker_count: int
) -> Generator[Tensors, None, None]:
    """Start `worker_count` workers, and iterate on `device` over ``batches[first_index + k * index_step]``."""
    # This also compiles the kernels once, before the workers start.
    dtypes = {name: torch.from_numpy(array).dtype for name, array in batches[0].items()}
    loader: DataLoader[Tensors] = DataLoader(
        _SharedBatches(batches) if worker_count else batches,  # type: ignore[arg-type]
        batch_size=None,
        sampler=itertools.count(first_index, index_step),
        num_workers=worker_count,
        pin_memory=device.type == "cuda",
        # Every platform has spawn, and fork is unsafe in a process with threads.
        multiprocessing_context="spawn" if worker_count else None,
    )
    with _hide_main_module():
        iterator = iter(loader)
    is_async = device.type == "cuda"  # Only pinned memory outlives an asynchronous copy.
    return (
        {name: value.to(device, non_blocking=is_async).to(dtypes[name]) for name, value in batch.items()}
        for batch in iterator
    )


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Stop new processes from importing the main script, which would run it again if it has no main guard."""
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


class _SharedBatches(Dataset[Tensors]):
    """`Batches`, pickled into one block of shared memory. Each worker's arrays are views of that block.

    cloudpickle serializes by value the code that a worker cannot import: a labeller in the main script, in a
    notebook or in a ``FILE.py:Class`` method.
    """

    def __init__(self, batches: Batches) -> None:
        buffers: list[pickle.PickleBuffer] = []
        payload = cloudpickle.dumps(batches, buffer_callback=buffers.append)
        chunks = [np.frombuffer(chunk, np.uint8) for chunk in (payload, *(buffer.raw() for buffer in buffers))]
        sizes = np.array([chunk.size for chunk in chunks])
        padded_sizes = sizes + -sizes % _BUFFER_ALIGNMENT_BYTES
        starts = padded_sizes.cumsum() - padded_sizes
        self.spans = torch.from_numpy(np.column_stack((starts, starts + sizes))).share_memory_()
        self.memory = torch.empty(int(padded_sizes.sum()), dtype=torch.uint8).share_memory_()
        for view, chunk in zip(self._get_views(), chunks, strict=True):
            view[:] = chunk

    def _get_views(self) -> list[np.ndarray]:
        memory = self.memory.numpy()
        return [memory[start:end] for start, end in self.spans.tolist()]

    @cached_property
    def batches(self) -> Batches:
        """The worker's copy."""
        payload, *buffers = self._get_views()
        batches: Batches = pickle.loads(payload.data, buffers=buffers)
        return batches

    def __getitem__(self, index: int) -> Tensors:
        return {name: _narrow_dtype(torch.from_numpy(array)) for name, array in self.batches[index].items()}


def _narrow_dtype(labels: Tensor) -> Tensor:
    """Shrink labels for transfer: class indices to 8 bits, and values in -1..1 to float16 (error below 2.5e-4)."""
    if labels.dtype not in (torch.int64, torch.float32) or not labels.numel():
        return labels
    low, high = (bound.item() for bound in labels.aminmax())
    if labels.dtype == torch.int64:
        return labels.to(torch.uint8) if low >= 0 and high <= 255 else labels
    return labels.half() if low >= -1 and high <= 1 else labels
