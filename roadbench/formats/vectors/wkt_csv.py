"""Tables with a WKT column: SpaceNet's ``ImageId,WKT_Pix`` for any number of tiles, or one tile's features."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

from roadbench._utils.filesystem import write_text
from roadbench.errors import FormatError, format_truncated_list
from roadbench.formats.metadata import GEOREFERENCE_KEY
from roadbench.formats.score_tables import escape_csv_formula, unescape_csv_formula
from roadbench.formats.source import GraphSource, ReadOptions, StatedCoordinates
from roadbench.formats.vectors.attributes import is_attribute_required, select_features
from roadbench.formats.vectors.coordinates import UNIT_KEY, parse_metadata, serialize_metadata
from roadbench.formats.vectors.geojson import parse_feature_table
from roadbench.formats.vectors.geometries import build_source, parse_wkt
from roadbench.graph import RoadGraph
from roadbench.graph.conversion import list_polylines
from roadbench.graph.reading import Unit

_Row = tuple[int, *tuple[str, ...]]
"""A line number, then the cells of that line. The garbage collector does not track a flat tuple."""

# Column names are in order of precedence, in lowercase and without punctuation.
_TILE_COLUMN_NAMES = ("imageid", "tileid", "chipid", "imgid", "imagename", "image", "tile", "chip", "filename")
_PIXEL_COLUMN_NAMES = ("wktpix", "linestringpix", "geometrypix")
_WKT_COLUMN_NAMES = (*_PIXEL_COLUMN_NAMES, "wkt", "geometry", "geom", "thegeom", "wktgeom", "wktgeo", "geometrywkt")
_FEATURE_ID_COLUMN_NAMES = ("", "id", "fid", "featureid", "objectid", "roadid", "osmid", "index")
_PIXELS = StatedCoordinates(unit="px")
_EXPECTED_COLUMNS = "expected the columns ImageId and WKT_Pix, or a column WKT or geometry"
_METRE_MARKER = f"{UNIT_KEY}=m"
_DELIMITERS = ",;\t|"
_MAX_PREAMBLE_LINES = 20
_MAX_FIELD_CHARACTERS = 2**30
_MAX_EXCERPT_CHARACTERS = 60
_WKT_PATTERN = re.compile(r"(?:(?:MULTI)?(?:LINESTRING|POINT|POLYGON)|GEOMETRYCOLLECTION)[ ZM]*(?:\(|EMPTY)", re.I)
_LINE_PATTERN = re.compile(r"LINESTRING[ ZM]*\(", re.IGNORECASE)
_SRID_PATTERN = re.compile(r"SRID=(\d+);\s*", re.IGNORECASE)
_FEATURE_ROW_PATTERN = re.compile(r'\s*(?:\w*\t)?\{\s*"')
_FEATURE_ID_PATTERN = re.compile(r"(?:\w+/)?[-\d.]*")


@dataclass(frozen=True)
class _Schema:
    """The columns of a table.

    Attributes
    ----------
    start_index
        The index of the first data line.
    names
        The lowercase column names, or an empty list if there is no header.
    tile_index, wkt_index
        The indices of the tile id column, if there is one, and of the geometry column.
    """

    start_index: int
    delimiter: str
    names: list[str]
    tile_index: int | None
    wkt_index: int

    @cached_property
    def is_pixels(self) -> bool:
        """Whether this is the challenge's format, the only one that may omit the header."""
        return not self.names or _normalize_name(self.names[self.wkt_index]) in _PIXEL_COLUMN_NAMES


def list_tile_sources(path: Path, options: ReadOptions) -> dict[str, Callable[[], GraphSource]]:
    """Return a picklable loader for each tile of a table, without parsing any geometry.

    A table without a tile id column is one tile, whose id is the file's stem.
    """
    text = path.read_text(encoding="utf-8-sig")
    if _FEATURE_ROW_PATTERN.match(text):
        return {path.stem: partial(parse_feature_table, text.split("\n"), options)}
    lines = io.StringIO(text).readlines()
    schema = _detect_schema(lines)
    rows_by_tile = _group_rows(lines, schema, path.stem)
    _check_tile_ids(rows_by_tile, schema)
    rows = chain.from_iterable(rows_by_tile.values())
    if any(rows_by_tile.values()) and not any(row[schema.wkt_index + 1] for row in rows):
        raise FormatError("every geometry cell is blank. Write LINESTRING EMPTY for a tile without roads.")
    projection_path = path.with_suffix(".prj")  # GDAL stores a CSV's CRS in this sidecar file.
    has_projection = not schema.is_pixels and projection_path.is_file()
    crs = projection_path.read_text(encoding="utf-8-sig") if has_projection else None
    # One tile may have only points or buildings, but a table without any line does not hold centrelines.
    requires_lines = not _LINE_PATTERN.search(text)
    return {
        tile_id: partial(_parse_tile, rows, schema, crs, options.where, requires_lines)
        for tile_id, rows in rows_by_tile.items()
    }


def write_wkt_csv(graphs: Mapping[str, RoadGraph], path: Path, unit: Unit = "m") -> None:
    """Write one row per road, and ``LINESTRING EMPTY`` for an empty graph.

    Metres are marked by a last header cell that has no column below it, because the challenge's scorer reads
    the rest of each row as WKT. Georeferenced graphs have a third column, filled in their first row.
    """
    has_frames = unit == "m" and any(graph.georeference for graph in graphs.values())
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(["ImageId", "WKT_Pix", *[GEOREFERENCE_KEY] * has_frames, *[_METRE_MARKER] * (unit == "m")])
    for image_id, graph in graphs.items():
        wkts = [f"LINESTRING ({', '.join(f'{x!r} {y!r}' for x, y in line.tolist())})" for line in list_polylines(graph)]
        rows = [[escape_csv_formula(image_id), wkt] for wkt in wkts or ["LINESTRING EMPTY"]]
        if has_frames:
            rows[0].append(serialize_metadata(graph, unit)[GEOREFERENCE_KEY])
        writer.writerows(rows)
    write_text(path, buffer.getvalue())


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _detect_schema(lines: list[str]) -> _Schema:
    """Find the header, or the first row of a table that has none."""
    csv.field_size_limit(_MAX_FIELD_CHARACTERS)
    unknown_headers: dict[str, list[str]] = {}
    for index, line in enumerate(lines[:_MAX_PREAMBLE_LINES]):
        cells_by_delimiter = {
            delimiter: [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            for delimiter in _DELIMITERS
        }
        for delimiter, cells in sorted(cells_by_delimiter.items(), key=lambda item: -len(item[1])):
            if len(cells) > 1 and _WKT_PATTERN.match(cells[1]):
                if header := unknown_headers.get(delimiter):
                    raise FormatError(f"{_EXPECTED_COLUMNS}; got {format_truncated_list(header)}.")
                return _Schema(index, delimiter, [], 0, 1)
            keys = [_normalize_name(cell) for cell in cells]
            if wkt_indices := [keys.index(name) for name in _WKT_COLUMN_NAMES if name in keys]:
                tile_indices = [keys.index(name) for name in _TILE_COLUMN_NAMES if name in keys]
                if wkt_indices[0] == 1 and keys[1] == "wktpix" and keys[0] not in _FEATURE_ID_COLUMN_NAMES:
                    tile_indices.append(0)  # The challenge's format, with another name for ImageId.
                names = [cell.lower() for cell in cells]
                return _Schema(index + 1, delimiter, names, next(iter(tile_indices), None), wkt_indices[0])
            if len(cells) > 1 and cells[1]:
                unknown_headers[delimiter] = cells
    raise FormatError(f"{_EXPECTED_COLUMNS} in the first {_MAX_PREAMBLE_LINES} lines.")


def _group_rows(lines: list[str], schema: _Schema, default_tile_id: str) -> dict[str, list[_Row]]:
    """Group the data rows by tile id."""
    tile_index, wkt_index, start_index = schema.tile_index, schema.wkt_index, schema.start_index
    column_count = len(schema.names) or 2
    reader = csv.reader(lines[start_index:], delimiter=schema.delimiter, skipinitialspace=True, strict=True)
    rows_by_cell: defaultdict[str, list[_Row]] = defaultdict(list)
    try:
        for cells in reader:
            wkt = cells[wkt_index] if wkt_index < len(cells) else ""
            if wkt[-1:] != ")" or len(cells) > column_count:  # Most rows skip these checks.
                names = [cell.strip(' "\ufeff').lower() for cell in cells]
                if not any(names) or names == schema.names:  # Concatenated files repeat the header.
                    continue
                _rejoin_cells(cells, wkt_index)
                cells[wkt_index] = cells[wkt_index].strip()
            rows_by_cell["" if tile_index is None else cells[tile_index]].append(
                (start_index + reader.line_num, *cells)
            )
    except (csv.Error, IndexError) as error:
        line_number = start_index + reader.line_num
        raise FormatError(f"line {line_number} is an incomplete row. The file may be truncated.") from error
    if tile_index is None:
        return {default_tile_id: rows_by_cell[""]}
    rows_by_tile: dict[str, list[_Row]] = {}
    for cell, rows in rows_by_cell.items():
        if not (tile_id := unescape_csv_formula(cell.strip())):
            raise FormatError(f"line {rows[0][0]} has an empty ImageId.")
        rows_by_tile[tile_id] = sorted(rows_by_tile[tile_id] + rows) if tile_id in rows_by_tile else rows
    return rows_by_tile


def _rejoin_cells(cells: list[str], wkt_index: int) -> None:
    """Merge the cells into which unquoted WKT was split at its commas."""
    depth = 0
    for index in range(wkt_index, len(cells)):
        if (depth := depth + cells[index].count("(") - cells[index].count(")")) <= 0:
            cells[wkt_index : index + 1] = [",".join(cells[wkt_index : index + 1])]
            return


def _check_tile_ids(rows_by_tile: Mapping[str, list[_Row]], schema: _Schema) -> None:
    """Raise if the rows could be grouped into tiles in more than one way."""
    spellings: dict[str, str] = {}
    for tile_id in () if _METRE_MARKER in schema.names else rows_by_tile:
        if (other_id := spellings.setdefault(unicodedata.normalize("NFKC", tile_id).casefold(), tile_id)) != tile_id:
            raise FormatError(f"the tile ids {other_id!r} and {tile_id!r} could be one tile or two. Spell them alike.")
    if not schema.names:
        is_numbered = all(tile_id.isdecimal() and len(rows) == 1 for tile_id, rows in rows_by_tile.items())
        if is_numbered and len(rows_by_tile) > 1:
            raise FormatError(
                "the first column could number tiles or features. Add the header ImageId,WKT_Pix or id,geometry."
            )
    elif schema.tile_index is None and "id" in schema.names:
        (rows,) = rows_by_tile.values()
        ids = _get_column(rows, schema.names.index("id"))
        is_feature_numbering = not schema.is_pixels and all(map(_FEATURE_ID_PATTERN.fullmatch, ids))
        if 1 < len(set(ids)) < len(ids) and not is_feature_numbering:
            raise FormatError(
                f"the column id repeats values ({format_truncated_list(dict.fromkeys(ids), 3)}), so it could identify "
                "tiles or features. Rename it to ImageId for tiles, or to feature_id."
            )


def _get_column(rows: list[_Row], index: int) -> list[str]:
    return [str(row[index + 1]) if index + 1 < len(row) else "" for row in rows]


def _parse_tile(
    rows: list[_Row], schema: _Schema, crs: str | None, where: str | None, requires_lines: bool
) -> GraphSource:
    texts = [text or "LINESTRING EMPTY" for text in _get_column(rows, schema.wkt_index)]
    if texts and (match := _SRID_PATTERN.match(texts[0])):  # PostGIS's extended WKT.
        crs, texts = match[1].lstrip("0") or None, [text.removeprefix(match[0]) for text in texts]
    shapes = parse_wkt(texts)
    if (index := next((i for i, shape in enumerate(shapes) if shape is None), None)) is not None:
        excerpt = texts[index][:_MAX_EXCERPT_CHARACTERS]
        raise FormatError(f"line {rows[index][0]} must be a valid LINESTRING; got {excerpt!r}.")
    columns = {
        name: _get_column(rows, index)
        for index, name in enumerate(schema.names)
        if index not in (schema.tile_index, schema.wkt_index) and name and not name.startswith("roadbench:")
        if is_attribute_required(name, where)
    }
    selection = select_features(columns, len(rows), where)
    return build_source(shapes, selection, _parse_coordinates(rows, schema, crs), requires_lines=requires_lines)


def _parse_coordinates(rows: list[_Row], schema: _Schema, crs: str | None) -> StatedCoordinates:
    metadata = {UNIT_KEY: "m"} if _METRE_MARKER in schema.names else {}
    if GEOREFERENCE_KEY in schema.names:
        metadata[GEOREFERENCE_KEY] = max(_get_column(rows, schema.names.index(GEOREFERENCE_KEY)), default="")
    return _PIXELS if schema.is_pixels and not metadata and not crs else parse_metadata(metadata, crs)
