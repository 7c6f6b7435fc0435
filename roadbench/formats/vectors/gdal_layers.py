"""Layers that GDAL reads, and the formats that need nothing else: shapefile and FlatGeobuf.

GDAL selects a driver by content, and some drivers (VRT, WFS, GDALG) open the files and URLs that the content names.
pyogrio cannot restrict the drivers, so every caller first checks a binary signature that includes a NUL byte. Those
drivers search the header as a C string, which then ends before any text that the file's author controls.
"""

import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from roadbench.errors import FormatError
from roadbench.formats.source import GraphSource, ReadOptions
from roadbench.formats.vectors.attributes import (
    is_attribute_required,
    select_features,
)
from roadbench.formats.vectors.coordinates import parse_metadata
from roadbench.formats.vectors.geometries import build_source

_HEADER_BYTES = 100
SHAPEFILE_SIGNATURE = rb"\0\0\x27\x0a.{20}(.{4})"  # The group is the file's length in 16-bit words.
FLATGEOBUF_SIGNATURE = rb"fgb\x03fgb.{4}\0"  # The NUL is the high byte of the header's size.
_URI_CHARACTER_PATTERN = re.compile(r"[!?;\t\r\n]")
_SIDECAR_SUFFIXES = (".shx", ".dbf", ".prj", ".cpg")
_SINGLE_VERTEX_WKB_PREFIX, _POINT_WKB_PREFIX = b"\x01\x02\0\0\0\x01\0\0\0", b"\x01\x01\0\0\0"


def read_shapefile(path: Path, options: ReadOptions) -> GraphSource:
    """Read a shapefile, with the CRS in its ``.prj`` and the attributes in its ``.dbf``."""
    declared_bytes = 2 * int.from_bytes(check_signature(path, SHAPEFILE_SIGNATURE, "a shapefile")[1])
    if (size_bytes := path.stat().st_size) < declared_bytes:
        raise FormatError(f"the shapefile is truncated: it has {size_bytes:,} of {declared_bytes:,} bytes.")
    if not any(path.with_suffix(suffix).exists() for suffix in (".shx", ".SHX")):
        raise FormatError(f"the shapefile's index {path.with_suffix('.shx').name} is missing. Copy it beside the file.")
    with open_with_gdal(path, "shapefile") as gdal_path:
        return read_layer(gdal_path, "ESRI Shapefile", options.where)


def read_flatgeobuf(path: Path, options: ReadOptions) -> GraphSource:
    """Read a FlatGeobuf file."""
    check_signature(path, FLATGEOBUF_SIGNATURE, "FlatGeobuf")
    with open_with_gdal(path, "FlatGeobuf file") as gdal_path:
        return read_layer(gdal_path, "FlatGeobuf", options.where)


def check_signature(path: Path, pattern: bytes, format_name: str) -> re.Match[bytes]:
    """Match `pattern` against the first bytes of `path`, or raise `FormatError`."""
    with path.open("rb") as file:
        if match := re.match(pattern, file.read(_HEADER_BYTES), re.DOTALL):
            return match
    raise FormatError(f"the file is not {format_name}: it lacks the format's signature.")


@contextmanager
def open_with_gdal(path: Path, format_name: str) -> Iterator[str]:
    """Yield a name under which GDAL opens `path` itself, and convert GDAL's errors to `FormatError`."""
    import shapely

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # pyogrio warns when it drops M and Z coordinates.
            if not _URI_CHARACTER_PATTERN.search(absolute_path := str(path.absolute())):
                yield absolute_path
                return
            # pyogrio parses a path as a URI, and would open b.shp for a!b.shp.
            with tempfile.TemporaryDirectory() as directory:
                for suffix in (path.suffix, *_SIDECAR_SUFFIXES, *map(str.upper, _SIDECAR_SUFFIXES)):
                    if path.with_suffix(suffix).is_file():
                        shutil.copyfile(path.with_suffix(suffix), Path(directory, f"layer{suffix}"))
                yield str(Path(directory, f"layer{path.suffix}"))
    except (RuntimeError, shapely.errors.ShapelyError) as error:
        raise FormatError(f"the {format_name} is truncated or corrupt ({str(error).rstrip('.')}).") from error


def read_layer(
    gdal_path: str, driver: str, where: str | None, layer: str | int = 0, description: str = "", **open_options: str
) -> GraphSource:
    """Read the roads of `layer`, inside `open_with_gdal`. Raise `FormatError` unless `driver` opened the file."""
    import pyogrio
    import shapely

    info = pyogrio.read_info(gdal_path, layer=layer, **open_options)
    if info["driver"] != driver:
        raise FormatError(f"expected a file for GDAL's {driver} driver; got one for {info['driver']}.")
    names = [name for name in info["fields"] if is_attribute_required(name, where)]
    schema, _, wkbs, fields = pyogrio.raw.read(
        gdal_path, layer=layer, columns=names, force_2d=True, datetime_as_string=True, **open_options
    )
    if wkbs is None:
        raise FormatError(f"layer {info['layer_name']} has no geometry.")
    if len(wkbs) < info["features"] and driver != "ESRI Shapefile":  # A shapefile counts its deleted records.
        raise FormatError(f"the file is truncated: it has {len(wkbs):,} of {info['features']:,} features.")
    with np.errstate(invalid="ignore"):
        shapes = shapely.from_wkb(wkbs, on_invalid="ignore")
        for index in np.flatnonzero(shapely.is_missing(shapes)).tolist():
            # GEOS rejects a line of one vertex. Anything else that it rejects raises here.
            wkb = wkbs[index]
            is_point = wkb is not None and wkb.startswith(_SINGLE_VERTEX_WKB_PREFIX)
            shapes[index] = shapely.from_wkb(
                _POINT_WKB_PREFIX + wkb.removeprefix(_SINGLE_VERTEX_WKB_PREFIX) if is_point else wkb
            )
    columns = {name.lower(): values.tolist() for name, values in zip(schema["fields"], fields, strict=True)}
    # GDAL parses a colon in a metadata key as the separator from its value, so the keys are stored with underscores.
    metadata = {key.replace("_", ":"): value for key, value in (info["layer_metadata"] or {}).items()}
    crs = None if "Undefined" in (info["crs"] or "") else info["crs"]
    return build_source(
        shapes, select_features(columns, len(shapes), where), parse_metadata(metadata, crs), description
    )
