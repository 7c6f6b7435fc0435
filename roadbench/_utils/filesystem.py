"""Atomic writes, directory listings and temporary files."""

import hashlib
import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

PathLike = str | os.PathLike[str]
PARTIAL_PREFIX = ".partial-"
"""The file name prefix of incomplete writes."""


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{PARTIAL_PREFIX}{os.urandom(4).hex()}{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        # ENOSPC from a write carries no file name, and the temporary name means nothing to the user.
        if error.errno and (error.filename is None or str(error.filename) == str(temporary_path)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):  # On a read-only file system, unlinking fails even if the file does not exist.
            temporary_path.unlink()


def remove_partial_files(directory: Path, older_than_s: float = 0.0) -> None:
    """Delete incomplete writes under `directory` that were last modified at least `older_than_s` ago."""
    for path in list(directory.rglob(f"{PARTIAL_PREFIX}*")):
        with suppress(OSError):  # Another process may have deleted it.
            if time.time() - path.stat().st_mtime >= older_than_s:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_file_name(text: str) -> bool:
    """Return whether `text` is a single path component that is not hidden."""
    return bool(text) and not text.startswith(".") and set(text).isdisjoint("/\\\0")


def list_visible_files(directory: Path) -> list[Path]:
    """List the files in `directory`, sorted, without hidden ones such as macOS's `._*` metadata files."""
    with os.scandir(directory) as entries:
        names = sorted(entry.name for entry in entries if entry.is_file() and not entry.name.startswith("."))
    return [directory / name for name in names]


def create_temporary_memmap(shape: tuple[int, ...], dtype: "DTypeLike", directory: Path) -> "NDArray[Any]":
    """Create an array of zeros that is memory-mapped to an unlinked file in `directory`."""
    import numpy as np

    with tempfile.TemporaryFile(dir=directory) as file:
        if hasattr(os, "posix_fallocate"):  # Writing to a sparse mapping on a full disk raises SIGBUS.
            os.posix_fallocate(file.fileno(), 0, math.prod(shape) * np.dtype(dtype).itemsize)
        return np.memmap(file, dtype, "w+", shape=shape)
