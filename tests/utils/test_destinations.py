import errno
import json
import os
from pathlib import Path

import pytest

from roadbench._utils.destinations import DestinationError, check_destination
from roadbench._utils.filesystem import write_text


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("in/a.csv", "old.csv", "run/scores.csv", "run/truth/a.json", "run/own.log", "run/report.html"):
        write_text(Path(name), "content")
    write_text(Path("run/record.json"), json.dumps({"file_sha256": {"own.log": ""}}))
    Path("link").symlink_to("in")
    Path("graphs").symlink_to("run/truth")
    Path("hard.csv").hardlink_to("in/a.csv")


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("in/a.csv", "in/a.csv"),
        ("in/a.csv", "in"),
        ("link/a.csv", "in"),
        ("run/../in/a.csv", "link"),
        ("hard.csv", "in/a.csv"),
    ],
)
def test_input_is_never_replaced(path, source):
    with pytest.raises(DestinationError, match="would replace an input"):
        check_destination(["new.csv", path], [None, "absent", source], overwrite=True)


@pytest.mark.parametrize(
    "path",
    [
        "run/scores.csv",
        "run/record.json",
        "run/scores.spacenet.csv",
        "run/truth/new.json",
        "graphs/a.json",
        "run/own.log",
    ],
)
def test_finished_run_is_never_modified(path):
    with pytest.raises(DestinationError, match="part of a run"):
        check_destination(path, overwrite=True)


def test_other_existing_files_need_overwrite():
    paths = ["old.csv", "run/report.html", "run/maps/a.geojson", "in/new.csv"]
    check_destination(paths, ["in"], overwrite=True)
    with pytest.raises(DestinationError, match=r"exist: old\.csv, run/report\.html\..*--overwrite"):
        check_destination(paths)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("in/sub/b.csv", "in is read-only"),
        ("old.csv", "it is read-only"),
        ("hard.csv/b.csv", "not a directory"),
        ("run", "is a directory"),
    ],
)
def test_unwritable_destination_is_named(monkeypatch, path, message):
    # Permission bits do not restrict root, which CI runs as.
    monkeypatch.setattr(os, "access", lambda path, mode: path.name not in ("in", "old.csv"))
    with pytest.raises(DestinationError, match=message):
        check_destination(path, overwrite=True)


def test_failed_write_names_destination_once(monkeypatch):
    def fail(path, *arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", fail)
        patch.setattr(Path, "unlink", fail)
        with pytest.raises(OSError, match=r"Read-only file system: 'new\.csv'$"):
            write_text(Path("new.csv"), "")
