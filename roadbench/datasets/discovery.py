"""Listing the files under a directory, and identifying published benchmarks by their file names."""

import os
import re
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from roadbench.errors import DatasetError, RoadbenchError
from roadbench.plugin import Dataset, Registry

MAX_FILE_COUNT = 500_000
CITYSCALE_TILE_COUNT = 180

_MAX_LISTING_FILE_COUNT = 100_000  # For `roadbench datasets`, which may be run in any directory.
_GLOBALSCALE_DIRECTORY_PATTERNS = {
    "out-of-domain": r"out.?of.?domain",
    "in-domain": r"in.?domain",
    "validation": r"val(id|idation)?(?![a-z])",
    "train": r"train",
}
_FILENAME_PATTERNS = {
    "spacenet": r".*AOI_\d+_[\w-]+_img\d+\.(tiff?|geojson)|AOI_\d+_\w+_Roads_\w+\.csv|.*AOI_\d+_\w+_road_labels\.csv",
    "spacenet-sat2graph": r"AOI_\d+_\w+__(rgb\.png|gt_graph\w*\.p)",
    "cityscale": r"region_(\d+)_(sat\.\w+|graph_gt\.pickle|refine_gt_graph\.p)",
    "roadtracer": r"[a-z ]+(_-?\d+_-?\d+(_sat)?\.png|\.graph)",
    "massachusetts": r"\d{8}_15\.\w+",
    "deepglobe": r"\d+_(sat\.jpg|mask\.png)",
}


def check_data_directory(data_dir: Path) -> None:
    """Raise `DatasetError` unless `data_dir` is an existing directory."""
    if not data_dir.is_dir():
        cause = "is not a directory" if data_dir.exists() else "does not exist"
        raise DatasetError(f"The data directory {data_dir} {cause}. Check --data-dir.")


def list_files(root: Path, limit: int | None = None) -> list[Path]:
    """List the non-hidden files under a directory breadth-first, following symbolic links.

    Parameters
    ----------
    root
        The directory to search. Unreadable subdirectories are skipped.
    limit
        Stop after about this many files and directories. If None, more than `MAX_FILE_COUNT` raise `DatasetError`.

    Returns
    -------
    list of Path
        The files, sorted by name within each directory.
    """
    files: list[Path] = []
    queue, visited = deque([root]), set[str]()
    while queue and len(files) + len(visited) <= (limit or MAX_FILE_COUNT):
        directory = queue.popleft()
        if (real_path := os.path.realpath(directory)) in visited or not os.access(directory, os.R_OK | os.X_OK):
            continue
        visited.add(real_path)
        with os.scandir(directory) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if not entry.name.startswith((".", "__MACOSX")):
                    (queue if entry.is_dir() else files).append(directory / entry.name)
    if limit is None and len(files) + len(visited) > MAX_FILE_COUNT:
        raise DatasetError(
            f"{root} exceeds the limit of {MAX_FILE_COUNT:,} files. Pass the dataset's subdirectory as --data-dir."
        )
    return files


def group_by_benchmark(files: Iterable[Path]) -> dict[str, list[Path]]:
    """Group files by the benchmark that their names match.

    City-Scale and Global-Scale share a naming scheme. An ambiguous file belongs to Global-Scale if it shares a
    directory or dataset root with an unambiguous Global-Scale file.

    Parameters
    ----------
    files
        The paths to group. Those that match no benchmark are dropped.

    Returns
    -------
    dict
        The files of each benchmark, in descending order of file count.
    """
    groups: dict[str, list[Path]] = {}
    for path in files:
        if name := _identify_benchmark(path):
            groups.setdefault(name, []).append(path)
    if "globalscale" in groups and "cityscale" in groups:
        roots = {root for path in groups["globalscale"] for root in (path.parent, _get_dataset_root(path))}
        for path in groups.pop("cityscale"):
            name = "globalscale" if {path.parent, _get_dataset_root(path)} & roots else "cityscale"
            groups.setdefault(name, []).append(path)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def get_globalscale_set(path: Path) -> str:
    """Return ``train``, ``validation``, ``in-domain`` or ``out-of-domain``, by the nearest directory that names one."""
    directory = get_split_directory(path.parent.resolve() / path.name)
    for name in (directory.name, directory.parent.name):
        for set_name, pattern in _GLOBALSCALE_DIRECTORY_PATTERNS.items():
            if re.match(f"(global.?scale.?)?{pattern}", name.lower()):
                return set_name
    return "train"


def get_split_directory(path: Path) -> Path:
    """Return the parent of `path`, or its grandparent if the parent is a numbered shard."""
    return path.parent.parent if path.parent.name.isdigit() else path.parent


def summarize_files(files: list[Path]) -> str:
    """Format the count of `files` and their most common parent directory."""
    return f"{len(files):,} files, most in {Counter(path.parent for path in files).most_common(1)[0][0]}"


def describe_local_datasets(registry: Registry, data_dir: Path) -> dict[str, str]:
    """Summarize the locally available data of each dataset.

    Parameters
    ----------
    registry
        The datasets whose caches are queried.
    data_dir
        The directory to search for benchmark files. Only about the first 100,000 files are examined.

    Returns
    -------
    dict
        A one-line summary by dataset name, for datasets with files under `data_dir` or in the cache.
    """
    check_data_directory(data_dir)
    files_by_benchmark = group_by_benchmark(list_files(data_dir, _MAX_LISTING_FILE_COUNT))
    summaries = {name: [summarize_files(files)] for name, files in files_by_benchmark.items()}
    for name in registry.datasets:
        with suppress(RoadbenchError):  # The dataset cannot be imported, or has settings without defaults.
            dataset_type = registry.dataset(name)
            if dataset_type.describe_cache is Dataset.describe_cache:
                continue
            if summary := dataset_type(dataset_type.settings_type.resolve({}, name)).describe_cache():
                summaries.setdefault(name, []).append(summary)
    return {name: "; ".join(parts) for name, parts in summaries.items()}


def _identify_benchmark(path: Path) -> str | None:
    for name, pattern in _FILENAME_PATTERNS.items():
        if match := re.fullmatch(pattern, path.name, re.IGNORECASE):
            if name != "cityscale":
                return name
            is_test_set = get_globalscale_set(path) in ("in-domain", "out-of-domain")
            return "globalscale" if is_test_set or int(match[1]) >= CITYSCALE_TILE_COUNT else name
    return None


def _get_dataset_root(path: Path) -> Path | None:
    """Return the parent of the Global-Scale split directory that contains `path`, if there is one."""
    directory = get_split_directory(path)
    return directory.parent if re.match(r"train|val|in.domain|out.of.domain", directory.name.lower()) else None
