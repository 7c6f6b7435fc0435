"""``roadbench leaderboard``."""

import shutil
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from roadbench.cli import options
from roadbench.cli.output import print_table
from roadbench.errors import FormatError

if TYPE_CHECKING:
    from roadbench.leaderboard import Standings

_MIN_WIDE_TERMINAL_COLUMNS = 150


class Format(StrEnum):
    """The output format of the tables."""

    RICH = "rich"
    MD = "md"
    CSV = "csv"
    TEX = "tex"
    HTML = "html"


def show_leaderboard(
    paths: Annotated[list[Path], typer.Argument(help="Runs, or directories that contain runs.")],
    format: Annotated[
        Format | None, typer.Option(help="rich, md, csv, tex or html; by default the suffix of --out, or rich.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write here instead of to stdout.")] = None,
    protocol: Annotated[
        list[str] | None, typer.Option(help="By default standard; `stored` is all that the runs have. Repeatable.")
    ] = None,
    published: Annotated[bool, typer.Option(help="Add the papers' figures, in a separate section.")] = True,
    tiles: Annotated[int, typer.Option(min=0, help="How many of the worst tiles the HTML report shows.")] = 24,
    scheduler: options.Scheduler = None,
) -> None:
    """Rank runs, with one table for each dataset and protocol."""
    from roadbench._utils.destinations import check_destination
    from roadbench._utils.filesystem import write_text
    from roadbench.leaderboard import render, standings
    from roadbench.leaderboard.export import FORMATS

    output_format = format.value if format else out.suffix.lower().lstrip(".") if out else Format.RICH
    if out is not None and output_format not in FORMATS:
        raise FormatError(f"Cannot write {out} as {output_format!r}. Pass --format with one of: {', '.join(FORMATS)}.")
    if out is not None:  # The directories in `paths` may hold an earlier table, so only files count as inputs.
        check_destination(out, [path for path in paths if path.is_file()], overwrite=True)
    result = standings(paths, protocol or "standard", scheduler)
    if output_format == Format.RICH:
        print_standings(result, published)
    elif out is None:
        sys.stdout.write(render(result, output_format, with_published=published, viewer_tiles=tiles))
    else:
        write_text(out, render(result, output_format, with_published=published, viewer_tiles=tiles))
        print(out)


def print_standings(standings: "Standings", with_published: bool = False, stderr: bool = False) -> None:
    """Print each table. On a narrow terminal, a ranking's cost columns are printed as a second table."""
    from roadbench.leaderboard.export import build_sections

    stream = sys.stderr if stderr else sys.stdout
    is_narrow = stream.isatty() and shutil.get_terminal_size().columns < _MIN_WIDE_TERMINAL_COLUMNS
    for full_section in build_sections(standings, with_published):
        for section in full_section.split_costs() if is_narrow else [full_section]:
            print(file=stream)
            print_table(
                section.header,
                ([cell.text for cell in row] for row in section.rows),
                title=section.title,
                notes=section.notes,
                numeric=section.numeric_indices,
                bold={(i, j) for i, row in enumerate(section.rows) for j, cell in enumerate(row) if cell.is_best},
                stderr=stderr,
            )
