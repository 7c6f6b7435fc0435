"""Table output: Rich on a terminal, plain text otherwise. Cell text is never interpreted as markup."""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence

from roadbench._utils.text import sanitize_text

_MAX_RICH_ROWS = 200  # Rich takes milliseconds per row.


def format_coordinates(coordinates: Mapping[str, str]) -> list[str]:
    """Return the line for each side that says how it was read."""
    return [sanitize_text(f"{role.capitalize()}: {line}") for role, line in coordinates.items()]


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    title: str = "",
    notes: Iterable[str] = (),
    numeric: Iterable[int] = (),
    bold: Collection[tuple[int, int]] = (),
    stderr: bool = False,
) -> None:
    """Print a table, with the columns in `numeric` right-aligned and the (row, column) cells in `bold` in bold."""
    stream, right_aligned = sys.stderr if stderr else sys.stdout, set(numeric)
    headings, *text_rows = ([sanitize_text(value) for value in row] for row in (header, *rows))
    title, notes = sanitize_text(title), [sanitize_text(note) for note in notes if note]
    if not stream.isatty() or len(text_rows) > _MAX_RICH_ROWS:
        widths = [max(map(len, column)) for column in zip(headings, *text_rows, strict=True)]
        lines = (
            "  ".join(
                text.rjust(widths[j]) if j in right_aligned else text.ljust(widths[j]) for j, text in enumerate(row)
            ).rstrip()
            for row in (headings, ["-" * width for width in widths], *text_rows)
        )
        print("\n".join(filter(None, (title, *lines, *notes))), file=stream)
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for j, name in enumerate(headings):
        table.add_column(name, justify="right" if j in right_aligned else "left", overflow="fold")
    for i, row in enumerate(text_rows):
        table.add_row(*(Text(text, "bold" if (i, j) in bold else "") for j, text in enumerate(row)))
    if title:
        console.print(title, style="bold")
    console.print(table)
    for note in notes:
        console.print(note, style="dim")
