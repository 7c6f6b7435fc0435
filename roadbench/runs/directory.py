"""Creation, validation and locking of run directories. Existing results and unrelated files are never modified."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from roadbench._utils.destinations import check_writable_directory
from roadbench._utils.filesystem import PARTIAL_PREFIX, remove_partial_files
from roadbench.errors import RunError
from roadbench.plugin import Splits
from roadbench.runs.provenance import list_plan_differences
from roadbench.runs.record import FAILURE_FILE, PLAN_FILE, RECORD_FILE, Plan, read_json_model, write_json_model
from roadbench.runs.storage import list_training_files

DEFAULT_RUNS_DIRECTORY = Path("runs")

_LOCK_FILE = ".lock"
_LOCK_TIMEOUT_S = 1  # A killed process releases its lock after a short delay.


def sanitize_filename(text: str) -> str:
    """Replace each sequence of characters other than letters, digits, ``_`` and ``-`` with an underscore."""
    return re.sub(r"[^\w-]+", "_", text)


def find_or_create_run_directory(plan: Plan, splits: Splits | None) -> Path:
    """Return an unlocked, unfinished run of `plan` under ``runs/``, or else a new directory there."""
    prefix = sanitize_filename(f"{plan.method.name}-{plan.get_training_dataset().name}")
    for directory in sorted(DEFAULT_RUNS_DIRECTORY.glob(f"{prefix}-*"), reverse=True):
        if (directory / RECORD_FILE).exists() or (stored := read_plan(directory)) is None or is_locked(directory):
            continue
        if not (differences := list_plan_differences(stored, plan, splits)):
            return directory
        if stored.schema_version < plan.schema_version and list_training_files(directory):
            logging.getLogger("roadbench").warning(
                "The unfinished run in %s is not resumed: %s.", directory, "; ".join(differences)
            )
    name = f"{prefix}-{datetime.now():%Y%m%d-%H%M%S}"
    for number in count(1):
        directory = DEFAULT_RUNS_DIRECTORY / (f"{name}-{number}" if number > 1 else name)
        with suppress(FileExistsError):  # `mkdir` is atomic, so concurrent runs get distinct directories.
            directory.mkdir(parents=True)
            break
    return directory


def is_locked(directory: Path) -> bool:
    """Return whether a running process holds the lock of `directory`."""
    with suppress(Timeout), FileLock(directory / _LOCK_FILE, timeout=0):
        return False
    return True


def check_run_directory(directory: Path) -> None:
    """Raise `RunError` unless `directory` is writable, and is absent, is empty, or contains an unfinished run."""
    if (directory / RECORD_FILE).exists():
        raise RunError(f"out={directory} already contains a finished run. Choose another --out.")
    if directory.exists() and not directory.is_dir():
        raise RunError(f"out={directory} exists and is not a directory. Choose another --out.")
    check_writable_directory(directory)
    if directory.exists() and read_plan(directory) is None and not _contains_only(directory, FAILURE_FILE):
        raise RunError(f"out={directory} is not empty. Choose another --out.")


@contextmanager
def lock_run_directory(
    directory: Path, plan: Plan, splits: Splits | None = None, *, remove_if_unused: bool = False
) -> Iterator[None]:
    """Lock `directory` and write `plan` to it. Its checkpoints and weights, if any, must be from the same plan.

    If the block writes no output, the directory is removed, provided that this call created it or `remove_if_unused`.
    """
    remove_if_unused = remove_if_unused or not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / _LOCK_FILE, timeout=_LOCK_TIMEOUT_S)
    try:
        lock.acquire()
    except Timeout:
        raise RunError(f"out={directory} is locked by another run. Choose another --out.") from None
    try:
        check_run_directory(directory)
        remove_partial_files(directory)
        stored = read_plan(directory)
        if stored and list_training_files(directory) and (differences := list_plan_differences(stored, plan, splits)):
            raise RunError(
                f"out={directory} contains an unfinished run with other settings or data, which cannot be resumed: "
                f"{'; '.join(differences)}. Choose another --out, or delete that directory."
            )
        write_json_model(directory / PLAN_FILE, plan)
        (directory / FAILURE_FILE).unlink(missing_ok=True)
        yield
    finally:
        lock.release()
        if remove_if_unused and _contains_only(directory, PLAN_FILE):
            shutil.rmtree(directory)


def _contains_only(directory: Path, filename: str) -> bool:
    """Return whether `directory` contains nothing except `filename`, the lock file and partial files."""
    names = (path.name for path in directory.iterdir())
    return all(name in (filename, _LOCK_FILE) or name.startswith(PARTIAL_PREFIX) for name in names)


def read_plan(directory: Path) -> Plan | None:
    """Return the plan of the run in `directory`, or None if it has no valid one."""
    try:
        return read_json_model(directory / PLAN_FILE, Plan)
    except (OSError, RunError):
        return None
