"""A `WorkerPool` on a Dask cluster. Importing this module imports Dask."""

import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import distributed

from roadbench.errors import RunError, format_exception
from roadbench.runs.worker_pool import KILLED_WORKERS_MESSAGE, WorkerPool, WorkerState

_PLUGIN_PREFIX = "roadbench-state-"


class DaskPool[S](WorkerPool[S]):
    """The workers of `client`, including those that join later. Each calls `factory` once.

    Items are embedded in their tasks, not scattered: the scheduler cannot recompute scattered data that is lost.
    """

    def __init__(self, client: Any, factory: Callable[[], S]) -> None:
        self._client, self._plugin_name = client, _PLUGIN_PREFIX + client.id
        try:
            for name in client.run_on_scheduler(_list_orphaned_plugins):
                self._unregister_plugin(name)
            client.register_plugin(_StatePlugin(cloudpickle.dumps(factory)), name=self._plugin_name)
        except Exception as error:
            self.close()
            raise RunError(
                f"Cannot set up the Dask cluster ({format_exception(error)}). "
                "The scheduler and all workers need this version of roadbench."
            ) from error

    def count_workers(self) -> int:
        return len(self._client.nthreads())

    def close(self) -> None:
        self._unregister_plugin(self._plugin_name)  # The tasks are cancelled when the client closes.

    def _unregister_plugin(self, name: str) -> None:
        with suppress(Exception):  # A worker may have died, or another client may have removed the plugin.
            self._client.unregister_worker_plugin(name)

    def _submit_task(self, task: bytes) -> Callable[[], Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return partial(_wait_for_result, self._client.submit(_run_task, self._plugin_name, task, pure=False))


class _StatePlugin(distributed.WorkerPlugin):  # type: ignore[misc]
    """Holds a worker's state. The scheduler sends a plugin once to each current and future worker."""

    def __init__(self, pickled_factory: bytes) -> None:
        self.state = WorkerState(pickled_factory)

    def setup(self, worker: Any) -> None:
        self.lock = threading.Lock()  # A worker may have several threads, and the state is not thread-safe.


def _run_task(plugin_name: str, task: bytes) -> object:
    plugin = distributed.get_worker().plugins[plugin_name]
    with plugin.lock:
        return plugin.state.run_task(task)


def _wait_for_result(future: Any) -> Any:
    try:
        return future.result()
    except distributed.KilledWorker as error:
        raise RunError(KILLED_WORKERS_MESSAGE) from error
    except distributed.client.FutureCancelledError as error:
        raise RunError(f"Dask cancelled a task ({error.reason}). Repeat the command to resume.") from error


def _list_orphaned_plugins(dask_scheduler: Any) -> list[str]:
    """List the plugins of clients that were killed. Their states would otherwise stay in the workers' memory."""
    return [
        name
        for name in dask_scheduler.worker_plugins
        if name.startswith(_PLUGIN_PREFIX) and name.removeprefix(_PLUGIN_PREFIX) not in dask_scheduler.clients
    ]
