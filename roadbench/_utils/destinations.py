"""The rule that every command applies before it writes: inputs and finished runs are never replaced."""

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from roadbench._utils.filesystem import PathLike
from roadbench.errors import FormatError, RunError, format_truncated_list

RECORD_FILE = "record.json"
"""A directory that contains this file is a finished run."""
MAX_RECORD_BYTES = 2**26
UNCLIPPED_PREFIX = "unclipped-"
"""The prefix of a run's second directory of truths or predictions, if literature protocols score other graphs."""

# The entries that a run of any format can have. From format 3 on, the record also lists those that a method wrote.
_RUN_ENTRY_PATTERN = re.compile(
    r"(record|settings)\.json|weights\.safetensors|scores(\..+)?\.csv|(training|thresholds|agent)\.(csv|png)"
    rf"|episode\.gif|({UNCLIPPED_PREFIX})?(truth|predictions)|images|overlays",
    re.IGNORECASE,
)


class DestinationError(FormatError, RunError):
    """An output path that must not or cannot be written."""


def check_destination(
    path: PathLike | Iterable[PathLike], inputs: Iterable[PathLike | None] = (), *, overwrite: bool = False
) -> None:
    """Raise `DestinationError` unless the file `path` may be written. Nothing is created or modified.

    Regardless of `overwrite`, the destination must not be (1) an input, (2) part of a finished run, or (3) read-only.

    Parameters
    ----------
    path
        The output file, or several. Missing parent directories are allowed.
    inputs
        The files that the command reads. A directory stands for every existing file under it; None is ignored.
    overwrite
        Whether any other existing file may be replaced. If not, the message suggests ``--overwrite``.
    """
    paths = [Path(path)] if isinstance(path, str | os.PathLike) else [Path(element) for element in path]
    existing_paths = [output for output in paths if output.exists()]
    if existing_paths:  # (1) Inodes also match links, and other letter cases on a case-insensitive file system.
        input_inodes = {_get_inode(source) for source in map(Path, filter(None, inputs)) if source.exists()}
        for output in existing_paths:
            if not input_inodes.isdisjoint(map(_get_inode, (output, *_resolve_parent(output).parents))):
                raise DestinationError(f"The output would replace an input: {output}. Choose another path.")
    list_run_entries = cache(_list_run_entries)
    for output in paths:
        _check_outside_runs(output, list_run_entries)  # (2)
    for directory in {output.parent for output in paths}:  # (3)
        check_writable_directory(directory)
    for output in existing_paths:
        if output.is_dir():
            raise DestinationError(f"Cannot write {output}: it is a directory. Choose another path.")
        if not os.access(output, os.W_OK):
            raise DestinationError(f"Cannot write {output}: it is read-only. Choose another path.")
    if existing_paths and not overwrite:
        raise DestinationError(
            f"These files exist: {format_truncated_list(existing_paths)}. Choose another path, or pass --overwrite."
        )


def check_writable_directory(directory: Path) -> None:
    """Raise `DestinationError` unless files can be created in `directory`, which need not exist yet."""
    _check_outside_runs(Path(os.path.realpath(directory)), _list_run_entries)
    ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not ancestor.is_dir():
        raise DestinationError(f"Cannot write to {directory}: {ancestor} is not a directory. Choose another path.")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise DestinationError(f"Cannot write to {directory}: {ancestor} is read-only. Choose another path.")


def _check_outside_runs(path: Path, list_run_entries: Callable[[Path], frozenset[str] | None]) -> None:
    """Reject `path` if it is, or lies under, an entry of a finished run. A new file there would alter the run too."""
    resolved_path = _resolve_parent(path)
    for entry in (resolved_path, *resolved_path.parents):
        names = list_run_entries(entry.parent)
        if names is not None and (entry.name in names or _RUN_ENTRY_PATTERN.fullmatch(entry.name)):
            raise DestinationError(f"{path} is part of a run: {entry.parent} is finished. Choose another path.")


def _list_run_entries(directory: Path) -> frozenset[str] | None:
    """Return the names that the record in `directory` has hashes for, or None if there is no record."""
    if not (record_path := directory / RECORD_FILE).is_file():
        return None
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if record_path.stat().st_size <= MAX_RECORD_BYTES:
            return frozenset(json.loads(record_path.read_bytes())["file_sha256"])
    return frozenset()


def _resolve_parent(path: Path) -> Path:
    """Resolve all but the last component: an atomic write replaces a symbolic link, not its target."""
    return Path(os.path.realpath(path.parent), path.name)


def _get_inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
