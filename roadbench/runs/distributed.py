"""Data-parallel training on several GPUs or CPU processes of one machine.

torch's launchers are not used: `torch.multiprocessing.spawn` re-executes the caller's main script, and the elastic
agent opens a TCP store that is not restricted to the loopback interface.
"""

import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from roadbench.errors import MethodError, SettingsError
from roadbench.plugin import Context, Method, Registry, Tile
from roadbench.runs import hardware
from roadbench.runs.storage import State, serialize_state
from roadbench.runs.worker import make_thread_limit_environment, spawn_worker

_POLL_INTERVAL_S = 0.05


@dataclass(frozen=True)
class _GroupConfig:
    """What one process needs to join the process group."""

    rendezvous_directory: Path
    rank: int
    world_size: int


def validate_process_count(method_type: type[Method], device: str, processes: int) -> None:
    """Raise `SettingsError` if the method or the resolved `device` does not support `processes`."""
    if processes < 1:
        raise SettingsError(f"processes must be at least 1; got {processes}.")
    if processes == 1:
        return
    if not method_type.trains_in_parallel:
        raise SettingsError(
            f"{method_type.__name__} trains in one process; got processes={processes}. Omit --processes."
        )
    if device == "mps":
        raise SettingsError(f"processes={processes} cannot be combined with device='mps', which is one GPU.")
    if device not in ("cpu", "cuda:0"):
        raise SettingsError(
            f"processes={processes} cannot be combined with device={device!r}: it uses the first {processes} GPUs. "
            "Select them with CUDA_VISIBLE_DEVICES."
        )
    if device != "cpu" and processes > (gpu_count := hardware.count_gpus()):
        raise SettingsError(f"processes={processes} exceeds the {gpu_count} GPUs visible to torch. Lower --processes.")


def train_distributed(
    method: Method,
    source: str | type[Method],
    train: Sequence[Tile],
    validation: Sequence[Tile],
    processes: int,
    parent_state: State | None = None,
) -> None:
    """Train `method` as rank 0 of `processes`. Each other rank instantiates its method from `source`.

    If `method` was initialized from `parent_state`, the other ranks are too.
    """
    thread_count = hardware.get_thread_limit() // processes
    with tempfile.TemporaryDirectory() as directory_name, ExitStack() as stack:
        group, workers = _GroupConfig(Path(directory_name), 0, processes), []
        for rank in range(1, processes):
            device = "cpu" if method.context.device == "cpu" else f"cuda:{rank}"
            context = replace(method.context, device=device, folder=None, tracker=None)
            arguments = (source, dict(method.settings), context, parent_state, train, validation)
            target = partial(_run_worker, *arguments, replace(group, rank=rank))
            workers.append(stack.enter_context(spawn_worker(target, make_thread_limit_environment(thread_count))))
        # Poll the workers: `init_process_group` blocks until its 30 min timeout if one has exited.
        while len(list(group.rendezvous_directory.glob("ready-*"))) < len(workers):
            if any(worker.poll() is not None for worker in workers):
                raise MethodError("A worker process exited before training started. Its traceback is on stderr.")
            time.sleep(_POLL_INTERVAL_S)
        _train_rank(method, train, validation, group, thread_count)
        for worker in workers:
            worker.wait()


def _run_worker(
    source: str | type[Method],
    settings: dict[str, Any],
    context: Context,
    parent_state: State | None,
    train: Sequence[Tile],
    validation: Sequence[Tile],
    group: _GroupConfig,
) -> None:
    _, method_type = Registry().find_method(source)
    hardware.select_device(context.device)
    method = method_type(method_type.settings_type.model_construct(**settings), context)
    if parent_state is not None:
        method.initialize_from(parent_state)
    (group.rendezvous_directory / f"ready-{group.rank}").touch()
    _train_rank(method, train, validation, group, hardware.get_thread_limit())


def _train_rank(
    method: Method, train: Sequence[Tile], validation: Sequence[Tile], group: _GroupConfig, thread_count: int
) -> None:
    """Train in the process group, then verify that all ranks hold identical weights."""
    import torch

    with _join_process_group(method.context.device, group, thread_count):
        method.train(train, validation)
        local_digest = torch.tensor(list(hashlib.sha256(serialize_state(method)).digest()))
        digests = [torch.empty_like(local_digest) for _ in range(group.world_size)]
        torch.distributed.all_gather(digests, local_digest)
    if not all(digest.equal(local_digest) for digest in digests):
        raise MethodError(f"The {group.world_size} training processes ended with different weights.")


@contextmanager
def _join_process_group(device: str, group: _GroupConfig, thread_count: int) -> Iterator[None]:
    """Initialize the process group and torchrun's rank variables, with a file store and loopback sockets only."""
    from unittest.mock import patch

    import torch

    loopback_interface = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(group.rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(group.world_size)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback_interface),
        **make_thread_limit_environment(thread_count),
    }
    previous_thread_count = torch.get_num_threads()
    with patch.dict(os.environ, environment):
        backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
        store_uri = (group.rendezvous_directory / "store").as_uri()
        torch.distributed.init_process_group(backend, store_uri, rank=group.rank, world_size=group.world_size)
        torch.set_num_threads(max(thread_count, 1))
        try:
            yield
        finally:
            torch.set_num_threads(previous_thread_count)
            torch.distributed.destroy_process_group()
