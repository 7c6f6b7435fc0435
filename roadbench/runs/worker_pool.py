"""Pools of workers that each create an expensive state once, and then call functions on it."""

import os
import pickle
import queue
import signal
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from multiprocessing.connection import Client, Connection, Listener
from subprocess import Popen
from typing import Any

import cloudpickle

from roadbench.errors import RoadbenchError, RunError, format_exception
from roadbench.runs.worker import spawn_worker

KILLED_WORKERS_MESSAGE = "Every worker that started one task died. They may be out of memory; use fewer of them."

_TASKS_PER_WORKER = 2  # One runs while the other is transferred.
_MAX_ATTEMPTS = 3


class WorkerPool[S](ABC):
    """Workers that each hold a state of type `S`. The tasks of a worker that dies are repeated."""

    @abstractmethod
    def count_workers(self) -> int:
        """Return the current number of workers."""

    @abstractmethod
    def close(self) -> None:
        """Cancel the remaining tasks, and release the workers' states."""

    @abstractmethod
    def _submit_task(self, task: bytes) -> Callable[[], Any]:
        """Schedule `WorkerState.run_task`, and return the function that waits for its result."""

    def map_items[T, R](self, function: Callable[[S, T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield ``function(state, item)`` in order, with at most `_TASKS_PER_WORKER` items per worker in flight."""
        pending_results: deque[Callable[[], R]] = deque()
        for item in items:
            pending_results.append(self._submit_task(cloudpickle.dumps((function, item))))
            while len(pending_results) >= _TASKS_PER_WORKER * max(self.count_workers(), 1):
                yield pending_results.popleft()()
        while pending_results:
            yield pending_results.popleft()()


class WorkerState:
    """A worker's state. It is created in the first task, so that a failure is reported as that task's error."""

    def __init__(self, pickled_factory: bytes) -> None:
        self._pickled_factory = pickled_factory

    @cached_property
    def _value(self) -> object:
        return pickle.loads(self._pickled_factory)()

    def run_task(self, task: bytes) -> object:
        """Call a pickled (function, item). Only `RoadbenchError` is raised, since others may not be picklable."""
        try:
            state = self._value
            function, item = pickle.loads(task)
            return function(state, item)
        except RoadbenchError:
            raise
        except (Exception, SystemExit) as error:
            raise RunError(f"A worker failed ({format_exception(error)}).") from error


class ProcessPool[S](WorkerPool[S]):
    """One local process for each of `factories`, with `environment` added to its variables."""

    def __init__(self, factories: Sequence[Callable[[], S]], environment: Mapping[str, str]) -> None:
        self._workers = [_WorkerProcess(factory, environment) for factory in factories]
        self._idle_workers: queue.SimpleQueue[_WorkerProcess] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle_workers.put(worker)
        self._executor = ThreadPoolExecutor(len(factories))

    def count_workers(self) -> int:
        return len(self._workers)

    def close(self) -> None:
        for worker in self._workers:
            worker.cancel()
        self._executor.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.stop()

    def _submit_task(self, task: bytes) -> Callable[[], Any]:
        future: Future[object] = self._executor.submit(self._run_on_idle_worker, task)
        return future.result

    def _run_on_idle_worker(self, task: bytes) -> object:
        worker = self._idle_workers.get()
        try:
            return worker.run_task(task)
        finally:
            self._idle_workers.put(worker)


class _WorkerProcess:
    """A subprocess that starts with its first task, and is replaced if it dies. Only `cancel` is thread-safe."""

    def __init__(self, factory: Callable[[], object], environment: Mapping[str, str]) -> None:
        self._factory, self._environment = factory, environment
        self._exit_stack = ExitStack()
        self._process: Popen[bytes] | None = None
        self._connection: Connection | None = None
        self._is_cancelled = False

    def run_task(self, task: bytes) -> object:
        for _ in range(_MAX_ATTEMPTS):
            if self._is_cancelled:
                break
            try:
                connection = self._connection or self._start()
                connection.send_bytes(task)
                result, error = connection.recv()
            except (EOFError, OSError):
                self.stop()
                continue
            if error is not None:
                raise error
            return result
        raise RunError(KILLED_WORKERS_MESSAGE)

    def cancel(self) -> None:
        self._is_cancelled = True
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        self._connection = None
        self._exit_stack.close()

    def _start(self) -> Connection:
        authkey = os.urandom(32)
        with Listener(authkey=authkey) as listener:
            target = partial(_serve_tasks, listener.address, authkey)
            self._process = process = self._exit_stack.enter_context(spawn_worker(target, self._environment))
            if self._is_cancelled:
                process.kill()
            threading.Thread(target=_interrupt_accept_on_exit, args=(process, listener.address), daemon=True).start()
            self._connection = connection = self._exit_stack.enter_context(listener.accept())
        connection.send_bytes(cloudpickle.dumps(self._factory))
        return connection


def _interrupt_accept_on_exit(process: "Popen[bytes]", address: Any) -> None:
    """Make `Listener.accept` raise if `process` exits before it has connected. It would otherwise block forever."""
    process.wait()
    with suppress(OSError):
        Client(address).close()


def _serve_tasks(address: Any, authkey: bytes) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, and the parent handles it.
    with suppress(EOFError, ConnectionError), Client(address, authkey=authkey) as connection:
        state = WorkerState(connection.recv_bytes())
        while True:
            try:
                connection.send((state.run_task(connection.recv_bytes()), None))
            except RoadbenchError as error:
                connection.send((None, error))
