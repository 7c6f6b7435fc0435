"""Execution of a sweep: one subprocess per run, on this machine or on a Dask cluster."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from roadbench._utils.destinations import check_writable_directory
from roadbench._utils.filesystem import PathLike
from roadbench._utils.parallel import connect_dask
from roadbench.errors import RunError, format_exception
from roadbench.runs import hardware
from roadbench.runs.directory import DEFAULT_RUNS_DIRECTORY, check_run_directory, is_locked
from roadbench.runs.record import FAILURE_FILE, PLAN_FILE, RECORD_FILE, Failure, Plan, read_json_model, write_json_model
from roadbench.runs.runner import run
from roadbench.runs.sweep_file import Job, read_sweep
from roadbench.runs.sweep_revisions import RunDirectorySelector
from roadbench.runs.worker import make_thread_limit_environment, spawn_worker

log = logging.getLogger("roadbench")

_LOG_DIRECTORY = "logs"


@dataclass(frozen=True)
class Task:
    """A job and the context in which it runs.

    Attributes
    ----------
    base_directory
        The sweep file's directory, which is the run's working directory.
    failure_template
        The fields of the failure record if the run fails before it writes its plan.
    """

    job: Job
    base_directory: Path
    run_directory: Path
    failure_template: Failure
    device: str
    allow_download: bool

    @property
    def is_finished(self) -> bool:
        """Whether the run's record exists."""
        return (self.run_directory / RECORD_FILE).exists()


def sweep(
    file: PathLike,
    out: PathLike | None = None,
    *,
    jobs: int = 1,
    scheduler: str | None = None,
    device: str = "auto",
    yes: bool = False,
) -> dict[Path, str | None]:
    """Execute the unfinished runs of a sweep file. A failed run does not stop the others.

    A run whose method or data has changed is repeated in a new directory, and the earlier one is kept.

    Parameters
    ----------
    file
        The sweep's TOML file.
    out
        The parent directory of the runs; by default ``runs/STEM``, with the stem of `file`.
    jobs
        The number of concurrent runs on this machine. Cores are divided evenly, and GPUs are assigned round-robin.
    scheduler
        The address of a Dask scheduler to use instead. Its workers must see the same files.
    device
        ``auto``, ``cpu``, ``cuda``, ``cuda:N`` or ``mps``.
    yes
        Whether to allow downloads.

    Returns
    -------
    dict
        The error message by run directory, or None for a finished run.
    """
    out = _get_output_directory(file, out)
    if scheduler is None:
        hardware.select_device(device)
    tasks = plan_sweep(file, out, device, yes)
    errors: dict[Path, str | None] = {out / task.run_directory.name: None for task in tasks}
    pending_tasks = [task for task in tasks if not task.is_finished]
    if pending_tasks:
        check_writable_directory(out / _LOG_DIRECTORY)
    for task in pending_tasks:
        check_run_directory(task.run_directory)
    finished_count = len(tasks) - len(pending_tasks)
    log.info("%d runs, of which %d are finished. Logs are in %s.", len(tasks), finished_count, out / _LOG_DIRECTORY)
    results = _execute_locally(pending_tasks, jobs) if scheduler is None else _execute_on_dask(pending_tasks, scheduler)
    for number, (task, error) in enumerate(results, 1):
        errors[out / task.run_directory.name] = error
        status = f"failed. {error}" if error else "finished."
        log.info("%d of %d: %s %s", number, len(pending_tasks), task.run_directory.name, status)
    return errors


def plan_sweep(file: PathLike, out: PathLike | None = None, device: str = "auto", yes: bool = False) -> list[Task]:
    """Validate a sweep file and return one task per run. The parameters are those of `sweep`."""
    base_directory, output_directory = Path(file).resolve().parent, _get_output_directory(file, out).resolve()
    validated_jobs = [(job, _validate_job(job, device)) for job in read_sweep(Path(file))]
    selector = RunDirectorySelector(output_directory, base_directory)
    return [
        Task(job, base_directory, selector.select_directory(job), failure, device, yes)
        for job, failure in validated_jobs
    ]


def _get_output_directory(file: PathLike, out: PathLike | None) -> Path:
    return DEFAULT_RUNS_DIRECTORY / Path(file).stem if out is None else Path(out)


def _validate_job(job: Job, device: str) -> Failure:
    """Validate the names and settings of `job` without loading data, and return its failure template."""
    fields = job.resolve_setup(device).get_plan_fields()
    return Failure(**fields, dataset=job.options.get("test_dataset") or job.dataset or "", error="")


def _execute_locally(tasks: Sequence[Task], slot_count: int) -> Iterator[tuple[Task, str | None]]:
    """Yield each task and its error in order of completion, with at most `slot_count` running at once."""
    free_slots: SimpleQueue[int] = SimpleQueue()
    for slot in range(slot_count):
        free_slots.put(slot)
    processes: list[subprocess.Popen[bytes]] = []

    def execute_in_free_slot(task: Task) -> str | None:
        slot = free_slots.get()
        try:
            return _execute_task(task, hardware.get_thread_limit() // slot_count, slot, processes.append)
        finally:
            free_slots.put(slot)

    pool = ThreadPoolExecutor(slot_count)
    try:
        futures = {pool.submit(execute_in_free_slot, task): task for task in tasks}
        yield from ((futures[future], future.result()) for future in as_completed(futures))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for process in processes:
            _interrupt_process(process)


def _execute_on_dask(tasks: Sequence[Task], scheduler: str) -> Iterator[tuple[Task, str | None]]:
    """Yield each task and its error in order of completion."""
    with connect_dask(scheduler) as client:
        import distributed

        futures = {client.submit(partial(_execute_on_dask_worker, task), pure=False): task for task in tasks}
        for future in distributed.as_completed(futures, loop=client.loop):
            task = futures[future]
            try:
                yield task, future.result()
            except distributed.KilledWorker:
                yield task, _record_failure(task, "Every Dask worker that started this run died.")


def _execute_on_dask_worker(task: Task) -> str | None:
    """Divide the host's cores among its Dask threads. Dask's default would limit the run to one core."""
    from distributed import get_client, get_worker

    host = get_worker().address.rpartition(":")[0]
    thread_counts = get_client().nthreads()
    slot_count = sum(count for address, count in thread_counts.items() if address.rpartition(":")[0] == host)
    return _execute_task(task, hardware.count_cores() // max(slot_count, 1), 0, lambda process: None)


def _execute_task(
    task: Task, thread_count: int, slot: int, on_start: Callable[["subprocess.Popen[bytes]"], None]
) -> str | None:
    """Run `task` in a subprocess, which is passed to `on_start`, and return its error message or None."""
    log_path = task.run_directory.parent / _LOG_DIRECTORY / f"{task.run_directory.name}.log"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    failure_path = task.run_directory / FAILURE_FILE
    if not task.is_finished:  # Dask resubmits the completed tasks of a worker that died.
        failure_path.unlink(missing_ok=True)
        target, environment = partial(_run_job, task, slot), make_thread_limit_environment(thread_count)
        with log_path.open("ab") as log_file, spawn_worker(target, environment, log_file) as process:
            on_start(process)
            exit_code = process.wait()
    if task.is_finished:
        return None
    if failure_path.exists():
        return read_json_model(failure_path, Failure).error
    if exit_code == -signal.SIGINT:
        return "The run was interrupted."
    cause = f"was killed by signal {-exit_code}" if exit_code < 0 else f"exited with code {exit_code}"
    return _record_failure(task, f"The process {cause}; see {_LOG_DIRECTORY}/{log_path.name}.")


def _interrupt_process(process: "subprocess.Popen[bytes]") -> None:
    """Send SIGINT, or terminate on Windows, where `send_signal` rejects it. The run resumes from its checkpoint."""
    if sys.platform == "win32":
        process.terminate()
    else:
        process.send_signal(signal.SIGINT)


def _run_job(task: Task, slot: int) -> None:
    """Call `run` in the task's subprocess. `slot` selects the GPU."""
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    os.chdir(task.base_directory)
    job, device = task.job, task.device
    if device in ("auto", "cuda") and job.options["processes"] == 1 and (gpu_count := hardware.count_gpus()):
        device = f"cuda:{slot % gpu_count}"
    try:
        run(
            job.method,
            job.dataset,
            **job.options,
            device=device,
            confirm=lambda _: task.allow_download,
            out=task.run_directory,
        )
    except Exception as error:
        log.exception("The run failed.")
        _record_failure(task, f"{format_exception(error)}.")
        sys.exit(1)


def _record_failure(task: Task, error: str) -> str:
    """Write `error` to the task's failure file unless another process is running it. Return the message to report."""
    if is_locked(task.run_directory):
        return "The run directory is locked by another process."
    fields = dict(task.failure_template)
    with suppress(OSError, RunError):
        fields |= dict(read_json_model(task.run_directory / PLAN_FILE, Plan))
    write_json_model(task.run_directory / FAILURE_FILE, Failure.model_validate(fields | {"error": error}))
    return error
