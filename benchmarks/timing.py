"""Measure the time of function calls, and the time and memory of subprocesses."""

import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

ROADBENCH_COMMAND = (sys.executable, "-m", "roadbench")
_MAX_WARM_UP_RATIO = 4


class Usage(NamedTuple):
    """The resource usage of a process and its children."""

    cpu_s: float
    wall_s: float
    peak_gb: float


def pin_to_one_core() -> None:
    """Pin this process and its children to one core."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def measure_cpu_time(call: Callable[[], object], repeats: int = 9) -> float:
    """Return the median CPU time in seconds of `repeats` calls, after one warm-up call."""
    call()
    times_s = []
    for _ in range(repeats):
        start_s = time.process_time()
        call()
        times_s.append(time.process_time() - start_s)
    return statistics.median(times_s)


def measure_wall_time(call: Callable[[], object], min_total_s: float = 0.5) -> float:
    """Return the median wall time of `call` in seconds, repeating it for at least `min_total_s`.

    The first call is a warm-up, unless it takes `_MAX_WARM_UP_RATIO` times `min_total_s` or longer.
    """
    times_s: list[float] = []
    while sum(times_s) < min_total_s or (len(times_s) == 1 and times_s[0] < _MAX_WARM_UP_RATIO * min_total_s):
        start_s = time.perf_counter()
        call()
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s[1:] or times_s)


def measure_process(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Usage:
    """Run `command` with `environment` added and stdout discarded. Exit if it fails."""
    start_s = time.perf_counter()
    arguments = [str(part) for part in command]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, env={**os.environ, **(environment or {})}) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`{shlex.join(arguments)}` failed with exit code {os.waitstatus_to_exitcode(status)}.")
    return Usage(usage.ru_utime + usage.ru_stime, time.perf_counter() - start_s, usage.ru_maxrss / 2**20)
