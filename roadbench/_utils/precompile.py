"""Filling the kernel cache in worker processes while the calling process compiles its first kernels."""

import gc
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numba.core import event
from numba.core.dispatcher import OmittedArg

from roadbench._utils.jit import KernelDispatcher, get_kernel_cache_directory

_MAX_PROCESS_COUNT = 4  # With more, the largest kernel determines the duration.


@contextmanager
def compile_in_parallel(workload: Callable[[], object], jobs: int | None = None) -> Iterator[None]:
    """Start workers that compile the kernels of `workload`, if a kernel misses the cache within the block.

    The workers begin with the kernel that `workload` calls last, so that they meet the caller half-way. They are
    killed when the block ends. If they fail, the caller compiles what it needs, as it does without them.

    Parameters
    ----------
    workload
        A picklable function that calls the same kernels as the block, on inputs small enough to interpret.
    jobs
        The maximum number of processes, including this one; by default one per core.
    """
    launcher = _WorkerLauncher(workload, jobs)
    try:
        with event.install_listener("numba:compile", launcher):
            yield
    finally:
        for worker in launcher.workers:
            worker.kill()
            worker.communicate()


class _WorkerLauncher(event.Listener):  # type: ignore[misc]
    """Start the workers at the first compilation."""

    def __init__(self, workload: Callable[[], object], jobs: int | None) -> None:
        self._workload, self._jobs, self._has_started = workload, jobs, False
        self.workers: list[subprocess.Popen[bytes]] = []

    def on_start(self, compilation: Any) -> None:
        if self._has_started or not isinstance(compilation.data["dispatcher"], KernelDispatcher):
            return
        self._has_started = True
        # In an application that embeds Python, `sys.executable` is the application.
        if not Path(sys.executable or "").name.lower().startswith("python") or not get_kernel_cache_directory():
            return
        from joblib import cpu_count  # Unlike os.cpu_count, it respects a container's quota.

        # Unlike multiprocessing, this does not import the caller's main script. -P omits the working directory.
        command = [sys.executable, "-P", "-c", f"from {__name__} import run_worker; run_worker()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        output: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with suppress(OSError):
            for _ in range(min(self._jobs or _MAX_PROCESS_COUNT, cpu_count(), _MAX_PROCESS_COUNT) - 1):
                worker = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, env=environment, **output)
                self.workers.append(worker)
                pickle.dump(self._workload, worker.stdin)  # type: ignore[arg-type]

    def on_end(self, compilation: Any) -> None:
        pass


def run_worker() -> None:
    """Compile the kernels of the pickled workload on stdin. Exit as soon as stdin closes, as when the parent dies."""
    gc.disable()  # The process is short-lived.
    workload = pickle.load(sys.stdin.buffer)

    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    for dispatcher, signature in reversed(trace_kernel_calls(workload)):
        dispatcher.precompile(signature)
    os._exit(0)


def trace_kernel_calls(workload: Callable[[], object]) -> list[tuple[KernelDispatcher, tuple[Any, ...]]]:
    """Run `workload` with interpreted kernels, and list those that it calls with their argument types.

    Kernels that are already loaded in this process run as machine code, and are not listed.
    """
    calls: dict[tuple[KernelDispatcher, tuple[Any, ...]], None] = {}
    depth = 0

    def interpret(dispatcher: KernelDispatcher, *arguments: Any) -> Callable[..., Any]:
        if not depth:
            calls[dispatcher, tuple(map(dispatcher.typeof_pyval, arguments))] = None

        def call_python_function(*arguments: Any) -> Any:
            nonlocal depth
            depth += 1
            try:
                return dispatcher.py_func(*(item.value if isinstance(item, OmittedArg) else item for item in arguments))
            finally:
                depth -= 1

        return call_python_function

    KernelDispatcher._compile_for_args = interpret  # numba calls its result if no compiled signature matches.
    try:
        with np.errstate(all="ignore"):  # Compiled arithmetic does not warn.
            workload()
    finally:
        del KernelDispatcher._compile_for_args
    return list(calls)
