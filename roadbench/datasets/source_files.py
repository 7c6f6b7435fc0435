"""Identifying a tile by the content of its source files, including the sidecars that change their meaning."""

import hashlib
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

_AUXILIARY_SUFFIX = ".aux.xml"
# World files, a CRS, a shapefile's other parts, and GDAL's mask and metadata files.
_SIDECAR_PATTERN = re.compile(
    r"(.+)\.(?:[tpjbw][fgp2]w|(?:tiff?|png|jpe?g|jp2|bmp|webp)w|wld|prj|dbf|shx|cpg|\w+\.msk|\w+\.aux\.xml)",
    re.IGNORECASE,
)
_GEOREFERENCE_ELEMENT_PATTERN = re.compile(rb"<(SRS|GeoTransform|GCPList|NoDataValue)\b.*?</\1>", re.DOTALL)


def list_sidecars(path: Path) -> list[Path]:
    """List the sidecars that share the directory and stem of `path`, sorted by name."""
    names_by_stem = _index_sidecars(path.parent.absolute(), path.parent.stat().st_ctime_ns)
    return [path.with_name(name) for name in names_by_stem.get(path.stem, ())]


@lru_cache(maxsize=64)
def _index_sidecars(directory: Path, ctime_ns: int) -> dict[str, list[str]]:
    """Return the sidecars' names by stem. `ctime_ns` invalidates the cache when a file is added or removed."""
    names_by_stem: dict[str, list[str]] = {}
    names = sorted((path.name for path in directory.iterdir()), key=str.lower)
    for match in filter(None, map(_SIDECAR_PATTERN.fullmatch, names)):
        names_by_stem.setdefault(match[1], []).append(match[0])
    return names_by_stem


def list_file_versions(paths: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Return the location, size and times of `paths`: a cache key that changes with them, and reads no content."""
    stats = [(str(path.resolve()), path.stat()) for path in paths]
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def hash_source_files(paths: Iterable[Path], conversion_key: str) -> str:
    """Hash `conversion_key` and the content of `paths`, but not their names or times."""
    digest = hashlib.sha256(conversion_key.encode())
    for path in paths:
        if path.name.lower().endswith(_AUXILIARY_SUFFIX):
            # A GIS writes statistics into this file whenever it displays the image.
            for element in _GEOREFERENCE_ELEMENT_PATTERN.finditer(path.read_bytes()):
                digest.update(element[0])
        else:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]
