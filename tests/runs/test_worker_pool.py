import os
import signal
import sys
from contextlib import closing
from itertools import count

import psutil
import pytest

from roadbench.errors import FormatError, RunError
from roadbench.runs.worker_pool import ProcessPool

# The functions are local, so that they are pickled by value and a worker imports neither pytest nor this module.


def test_state_is_created_once_and_items_in_flight_are_bounded():
    indices = count()
    with closing(ProcessPool([lambda name=name: (name, os.getpid(), os.urandom(8)) for name in "ab"], {})) as pool:
        results = pool.map_items(lambda state, index: (index, state), indices)
        first_results = [next(results) for _ in range(10)]
        assert next(indices) == 10 + 3
    assert [index for index, _ in first_results] == list(range(10))
    states = sorted({state for _, state in first_results})
    assert [name for name, _, _ in states] == ["a", "b"]
    assert not any(psutil.pid_exists(pid) for _, pid, _ in states)


def test_errors_are_raised_in_caller():
    def raise_error(state, error):
        raise error

    with closing(ProcessPool([dict], {})) as pool:
        with pytest.raises(FormatError, match=r"^invalid$"):
            list(pool.map_items(raise_error, [FormatError("invalid")]))
        with pytest.raises(RunError, match=r"worker failed \(KeyError"):
            list(pool.map_items(raise_error, [KeyError()]))


def test_task_that_kills_every_worker_is_an_error():
    with closing(ProcessPool([os.getpid], {})) as pool, pytest.raises(RunError, match="died"):
        list(pool.map_items(os.kill, [signal.SIGKILL]))


def test_worker_that_exits_before_connecting_is_an_error(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with closing(ProcessPool([dict], {})) as pool, pytest.raises(RunError, match="died"):
        list(pool.map_items(dict.get, [0]))
