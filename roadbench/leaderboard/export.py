"""Render standings as Markdown, CSV, LaTeX or HTML, escaping user-supplied names for each format."""

import re
from collections.abc import Callable

import pandas as pd

from roadbench._utils.text import sanitize_text
from roadbench.errors import FormatError, format_unknown_name
from roadbench.formats.score_tables import escape_csv_formula
from roadbench.leaderboard.loading import published
from roadbench.leaderboard.ranking import Standings
from roadbench.leaderboard.sections import Cell, Section, build_sections

__all__ = ["FORMATS", "build_sections", "render"]

FORMATS = ("md", "csv", "tex", "html")

_MARKDOWN_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "\\`*_[]|~$#!@"} | {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
)
# GitHub also links scheme:// and www. addresses.
_AUTOLINK_PATTERN = re.compile(r":(?=//)|\.(?<=www\.)")
_TEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "±": r"$\pm$",
        "†": r"$^\dagger$",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)


def render(standings: Standings, format: str = "md", *, with_published: bool = True, viewer_tiles: int = 24) -> str:
    """Render standings as the content of a file.

    Parameters
    ----------
    standings
        The result of `roadbench.leaderboard.standings`.
    format
        One of ``md``, ``csv``, ``tex`` and ``html``.
    with_published
        Whether to append the scores that papers report for the same benchmarks, unranked.
    viewer_tiles
        The number of lowest-scoring tiles per ranking that the HTML report embeds.

    Returns
    -------
    text
        The content of the file.
    """
    if format not in FORMATS:
        raise FormatError(format_unknown_name("format", format, FORMATS))
    if format == "csv":
        return _render_csv(standings, with_published)
    sections = build_sections(standings, with_published)
    if format == "html":
        from roadbench.leaderboard.html import render_html  # Only this format needs jinja2 and the plotting code.

        return render_html(sections, viewer_tiles)
    return "\n".join(map(_render_markdown if format == "md" else _render_tex, sections))


def _render_csv(standings: Standings, with_published: bool) -> str:
    table = standings.table
    datasets = table["dataset"].unique() if with_published else ()
    if published_tables := [scores for scores in map(published, datasets) if len(scores)]:
        published_rows = pd.concat(published_tables).assign(status="published").drop_duplicates()
        table = pd.concat([table.astype({"tiles": "Int64"}), published_rows])
    table = table.map(lambda value: escape_csv_formula(value) if isinstance(value, str) else value)
    return table.to_csv(index=False, float_format="%.7g", lineterminator="\n")


def _format_cells(row: list[Cell], escape: Callable[[str], str], bold_start: str, bold_end: str) -> list[str]:
    """Escape each cell's text, and mark the best cells as bold."""
    return [f"{bold_start}{escape(cell.text)}{bold_end}" if cell.is_best else escape(cell.text) for cell in row]


def _escape_markdown(text: str) -> str:
    return _AUTOLINK_PATTERN.sub(r"\\\g<0>", sanitize_text(text).translate(_MARKDOWN_ESCAPES))


def _render_markdown(section: Section) -> str:
    numeric_indices = section.numeric_indices
    rows = [
        list(map(_escape_markdown, section.header)),
        ["--:" if index in numeric_indices else "---" for index in range(len(section.columns))],
        *(_format_cells(row, _escape_markdown, "**", "**") for row in section.rows),
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    notes = "".join(f"\n{_escape_markdown(note)}\n" for note in section.notes)
    return f"## {_escape_markdown(section.title)}\n\n{table}{notes}"


def _escape_tex(text: str) -> str:
    return sanitize_text(text).translate(_TEX_ESCAPES)


def _render_tex(section: Section) -> str:
    numeric_indices = section.numeric_indices
    alignments = "".join("r" if index in numeric_indices else "l" for index in range(len(section.columns)))
    caption = f"{section.title}. {' '.join(section.notes)}".strip()
    lines = [
        r"% Needs \usepackage{booktabs,adjustbox}.",
        r"\begin{table*}\centering",
        rf"\caption{{{_escape_tex(caption)}}}",
        r"\begin{adjustbox}{max width=\linewidth}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        " & ".join(map(_escape_tex, section.header)) + r" \\",
        r"\midrule",
        *(" & ".join(_format_cells(row, _escape_tex, r"\textbf{", "}")) + r" \\" for row in section.rows),
        r"\bottomrule",
        r"\end{tabular}\end{adjustbox}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
