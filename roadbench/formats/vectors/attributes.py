"""Selection of features by their attributes: tags that mark a non-road, and the SQL filter ``where``."""

import math
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from roadbench._utils.typing import Bools, Floats
from roadbench.errors import FormatError, format_truncated_list

Columns = Mapping[str, Sequence[Any]]
"""One value per feature, by lowercase attribute name."""

_NULL_TEXTS = frozenset(("", "none", "null", "nan"))
_FALSE_TEXTS = _NULL_TEXTS | {"no", "n", "false", "0", "0.0"}
_BOOLEAN_VALUES = {"true": 1, "false": 0}
_BOOLEAN_LITERAL_PATTERN = re.compile(r"'(true|false)'", re.IGNORECASE)
_MAX_SQLITE_INTEGER = 2**63 - 1
# A pickle can nest shared lists to an exponential size, so the text of a container is bounded.
_CONTAINER_REPR = reprlib.Repr(maxlevel=2, maxlist=32, maxtuple=32, maxdict=32, maxstring=256)

_REASONS_BY_KEY = {"railway": "rail", "waterway": "water"}
"""OpenStreetMap keys that mark a non-road, whatever their value."""
_OTHER_OSM_KEYS = ("aerialway", "aeroway", "barrier", "boundary", "building", "landuse", "man_made", "natural", "power")
"""The same, but only beside a ``highway`` column: in other schemas these names can describe a road."""
_CLASS_KEYS = ("subtype", "object", "fclass", "class", "type", "kind", "category", "natural", "route")
_REASONS_BY_CLASS = {
    **dict.fromkeys(("rail", "railway", "railroad", "light_rail", "narrow_gauge", "monorail"), "rail"),
    **dict.fromkeys(("tram", "subway", "funicular"), "rail"),
    **dict.fromkeys(("water", "waterway", "river", "stream", "canal", "drain", "ditch", "coastline", "ferry"), "water"),
    "building": "area",
}
"""Values of the `_CLASS_KEYS` that mark a non-road, as in Overture, Geofabrik and SpaceNet 8."""
_REASONS_BY_TAG = {
    "barrier": dict.fromkeys(("fence", "wall", "hedge"), "other"),
    "boundary": {"administrative": "other"},
    "building": {"yes": "area"},
    "power": dict.fromkeys(("line", "minor_line", "cable"), "other"),
    **dict.fromkeys(_CLASS_KEYS, _REASONS_BY_CLASS),
}
"""By key, the values that mark a non-road in any schema."""
_OSM_TAG_SET_KEYS = ("other_tags", "all_tags")  # The columns of GDAL's OpenStreetMap driver.
_TAG_SET_KEYS = (*_OSM_TAG_SET_KEYS, "tags")
_OUTPUT_KEYS = frozenset(("u", "v", "length_m", "confidence", "status", "key", "osmid", "length", "osm_id"))
"""The attributes in the output of ``predict`` and ``diff``."""
_HSTORE_PAIR_PATTERN = re.compile(r'(?:^|(?<=,)) ?"((?:[^"\\]|\\.)*+)"=>"((?:[^"\\]|\\.)*+)"')
_TAG_KEYS = frozenset(("highway", "area", *_REASONS_BY_KEY, *_OTHER_OSM_KEYS, *_REASONS_BY_TAG, *_TAG_SET_KEYS))


@dataclass(frozen=True)
class Selection:
    """The features that the attributes do not exclude.

    Attributes
    ----------
    reasons
        For each feature, why it is excluded, or an empty string.
    description
        How `where` was applied, as in `GraphSource`.
    confidences
        Each feature's attribute ``confidence``, or NaN where it is no number; None without that attribute.
    """

    reasons: Sequence[str]
    description: str = ""
    confidences: Floats | None = None

    @property
    def is_selected(self) -> Bools:
        """Whether each feature is selected."""
        return np.array([not reason for reason in self.reasons], bool)

    def count_skipped(self) -> dict[str, int]:
        """Count the excluded features by reason."""
        return dict(Counter(filter(None, self.reasons))) if any(self.reasons) else {}


def is_attribute_required(name: str, where: str | None) -> bool:
    """Return whether `select_features` needs the attribute `name`. With a filter, errors list all attributes."""
    return bool(where) or name.lower() in _TAG_KEYS or name.lower() == "confidence"


def tabulate_attributes(rows: Sequence[Mapping[Any, Any]], where: str | None) -> Columns:
    """Convert each feature's attribute dict to the columns that `select_features` needs."""
    columns: dict[str, list[Any]] = {}
    names = (name for name in set().union(*rows) if isinstance(name, str) and is_attribute_required(name, where))
    for name in sorted(names):
        # Names that differ only in letter case are one column.
        defaults = columns.get(name.lower()) or [None] * len(rows)
        columns[name.lower()] = [row.get(name, default) for row, default in zip(rows, defaults, strict=True)]
    return columns


def select_features(columns: Columns, row_count: int, where: str | None) -> Selection:
    """Exclude the features that are tagged as non-roads, and those that fail `where`.

    Parameters
    ----------
    columns, row_count
        The attributes, and the number of features.
    where
        An SQL condition. It does not apply if there are no attributes, or only roadbench's and it names none of them,
        so that one option can filter a tagged truth and leave a prediction whole.
    """
    if not columns:
        return Selection([""] * row_count, "no attributes, so --where does not apply" if where and row_count else "")
    is_osm = any(key in columns for key in _OSM_TAG_SET_KEYS)
    columns = _expand_tag_sets(columns, where)
    reasons = _classify_tags(columns, row_count, is_osm)
    confidences = np.array([*map(_parse_number, columns["confidence"])], float) if "confidence" in columns else None
    if not where or not row_count:
        return Selection(reasons, "", confidences)
    if _is_unfiltered_output(columns, where):
        return Selection(reasons, "--where names none of its attributes, so it does not apply", confidences)
    matches = _evaluate_condition(columns, row_count, where)
    reasons = [reason or ("" if i in matches else "--where") for i, reason in enumerate(reasons)]
    return Selection(reasons, "", confidences)


def _parse_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _is_unfiltered_output(columns: Columns, where: str) -> bool:
    """Return whether `columns` are those of roadbench's output, and `where` is about other attributes."""
    names = columns.keys() - {*_OSM_TAG_SET_KEYS, "highway"}
    is_output = {"u", "v", "length_m"} <= names <= _OUTPUT_KEYS
    is_unclassified = is_output and all(value == "road" for value in columns.get("highway", ()))
    return is_unclassified and names.isdisjoint(re.findall(r"'[^']*'|\w+", where.lower()))


def _expand_tag_sets(columns: Columns, where: str | None) -> Columns:
    """Add a column for each tag in the columns that hold a dict of tags, or its text in hstore syntax."""
    for key in filter(columns.__contains__, _TAG_SET_KEYS):
        tag_sets = [
            value if isinstance(value, dict) else dict(_HSTORE_PAIR_PATTERN.findall(_format_value(value)))
            for value in columns[key]
        ]
        columns = {**tabulate_attributes(tag_sets, where), **columns}
    return columns


def _classify_tags(columns: Columns, row_count: int, is_osm: bool) -> list[str]:
    """Return for each feature the kind of non-road that its tags state, or an empty string. Later rules override.

    `is_osm` says that the features are all the ways of an OpenStreetMap extract, of which only highways are roads.
    """
    tags = {key: _normalize_tags(columns[key]) for key in _TAG_KEYS.intersection(columns).difference(_TAG_SET_KEYS)}
    highways = tags.get("highway", ())
    reasons = ["other" if is_osm and any(highways) else ""] * row_count
    # Each rule is (key, reasons by value, reason for any other value). None leaves the feature as it is.
    rules: list[tuple[str, dict[str, str], str | None]] = [(key, {}, "other") for key in _OTHER_OSM_KEYS if highways]
    rules += [(key, reasons_by_value, None) for key, reasons_by_value in _REASONS_BY_TAG.items()]
    rules += [(key, {}, reason) for key, reason in _REASONS_BY_KEY.items()]
    # A street remains a road if a tram line or a former railway shares its way.
    rules += [("highway", {}, ""), ("area", dict.fromkeys(("yes", "true"), "area"), None)]
    for key, reasons_by_value, default_reason in rules:
        for index, value in enumerate(tags.get(key, ())):
            if value and (reason := reasons_by_value.get(value, default_reason)) is not None:
                reasons[index] = reason
    return reasons


def _normalize_tags(values: Iterable[Any]) -> list[str]:
    """Return `values` as lowercase text, with an empty string for null and false."""
    texts = ("" if value is None else _format_value(value).lower() for value in values)
    return ["" if text in _FALSE_TEXTS else text for text in texts]


def _format_value(value: object) -> str:
    return _CONTAINER_REPR.repr(value) if isinstance(value, list | tuple | dict | set) else str(value).strip()


def _to_sql_value(value: object) -> object:
    """Convert `value` so that it compares alike whether its format stores it typed or as text."""
    if type(value) is float or (type(value) is int and abs(value) <= _MAX_SQLITE_INTEGER):
        return value
    text = _format_value(value)
    return None if text.lower() in _NULL_TEXTS else _BOOLEAN_VALUES.get(text.lower(), text)


def _evaluate_condition(columns: Columns, row_count: int, where: str) -> set[int]:
    """Return the indices of the rows that satisfy `where`, evaluated by SQLite on an in-memory table."""
    import sqlite3

    names = [name for name in columns if name and name in where.lower()]
    # NUMERIC affinity compares '2' and 2 as equal numbers.
    definitions = "".join(f', "{name.replace(chr(34), chr(34) * 2)}" NUMERIC COLLATE NOCASE' for name in names)
    rows = zip(range(row_count), *(map(_to_sql_value, columns[name]) for name in names), strict=True)
    condition = _BOOLEAN_LITERAL_PATTERN.sub(lambda match: str(_BOOLEAN_VALUES[match[1].lower()]), where)
    allowed_actions = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
    with closing(sqlite3.connect(":memory:")) as database:
        # By default, SQLite reads a misspelled "name" as a string, which would silently match nothing.
        database.setconfig(sqlite3.SQLITE_DBCONFIG_DQS_DML, False)
        try:
            database.execute(f'CREATE TABLE features ("roadbench:index"{definitions})')
            database.executemany(f"INSERT INTO features VALUES (?{', ?' * len(names)})", rows)
            database.set_authorizer(lambda action, *_: int(action not in allowed_actions))
            query = f'SELECT "roadbench:index" FROM features WHERE ({condition}\n)'
            return {index for (index,) in database.execute(query)}
        except (sqlite3.Error, ValueError) as error:
            raise FormatError(
                f"--where {where!r} is not a valid SQL condition for this file ({error}). Put text in single quotes. "
                f"The attributes are: {format_truncated_list(columns, 30)}."
            ) from error
