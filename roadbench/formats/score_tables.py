"""Per-tile scores as CSV, and the escaping that prevents formula injection in any CSV cell."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from roadbench._utils.filesystem import write_text

_ESCAPED_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")


def escape_csv_formula(text: str) -> str:
    """Prefix an apostrophe to `text` if a spreadsheet would evaluate it, or if it already starts with one."""
    return f"'{text}" if text.startswith(_ESCAPED_PREFIXES) else text


def unescape_csv_formula(text: str) -> str:
    """Invert `escape_csv_formula`."""
    return text.removeprefix("'")


def write_scores(path: Path, key_columns: Sequence[str], rows: Mapping[tuple[str, ...], Mapping[str, float]]) -> None:
    """Write scores at full precision, with an empty cell for NaN.

    Parameters
    ----------
    path
        The CSV file, replaced atomically.
    key_columns
        The column names for the elements of each key in `rows`.
    rows
        Scores by column name, for each key. All rows have the same columns in the same order.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow([*key_columns, *next(iter(rows.values()))])
    for key, scores in rows.items():
        cells = ("" if math.isnan(score) else score for score in scores.values())
        writer.writerow([*map(escape_csv_formula, key), *cells])
    write_text(path, buffer.getvalue())
