"""Worker subprocesses that call one function and exit when their parent does."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO

import cloudpickle

_EXCLUDED_VARIABLES = (
    # If these were inherited, a training library would treat the worker as a rank of its parent's launcher.
    *("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "WORLD_SIZE", "LOCAL_RANK", "RANK"),
    "MALLOC_TRIM_THRESHOLD_",  # With Dask's low value, every training step would page-fault its memory in again.
)
_BOOTSTRAP_CODE = (
    f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from {__name__} import _main; _main()"
)


def make_thread_limit_environment(thread_count: int) -> dict[str, str]:
    """Return the environment variables that limit OpenMP and BLAS to `thread_count` threads (at least 1)."""
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(max(thread_count, 1)))


@contextmanager
def spawn_worker(
    target: Callable[[], object], environment: Mapping[str, str], log_file: IO[bytes] | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    """Call `target` in a new interpreter and yield its process, which is killed when the block exits."""
    inherited = {name: value for name, value in os.environ.items() if name not in _EXCLUDED_VARIABLES}
    process = subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP_CODE],
        stdin=subprocess.PIPE,
        stdout=log_file,
        stderr=log_file,
        env=inherited | dict(environment),
    )
    assert process.stdin is not None
    try:
        with suppress(BrokenPipeError):  # The caller detects an early exit from the exit code.
            process.stdin.write(pickle.dumps(sys.path) + cloudpickle.dumps(target))
            process.stdin.flush()
        yield process
    finally:
        process.kill()
        process.wait()
        with suppress(BrokenPipeError):
            process.stdin.close()


def _main() -> None:
    """Read the target from stdin and call it. The pipe then serves to detect the parent's exit."""

    def exit_with_parent() -> None:
        os.read(parent_pipe, 1)  # Returns at EOF, even if the parent received SIGKILL.
        os._exit(1)

    target, parent_pipe = pickle.load(sys.stdin.buffer), os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    target()
