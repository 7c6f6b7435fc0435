import csv
import html
import io
import re
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

from roadbench.leaderboard import render, standings
from roadbench.metrics import SCORES
from tests.records import MARKUP_NAMES, TILE_SCORES, write_record

LEADERBOARD_DIRECTORY = Path(__file__).parents[2] / "leaderboards"


@pytest.fixture
def markup_named_runs(tmp_path):
    """The standings of runs whose method, dataset, tile and city names contain markup."""
    cities = {name: [name] for name in MARKUP_NAMES}
    for index, name in enumerate(MARKUP_NAMES):
        scores = dict.fromkeys(MARKUP_NAMES, 0.9 - index / 10)
        write_record(tmp_path / str(index), scores, name, dataset=MARKUP_NAMES[0], cities=cities)
    return standings(tmp_path)


@pytest.fixture
def get_stdout(roadbench):
    """Run a command, assert that it succeeds, and return its stdout."""

    def run_command(command_line):
        result = roadbench(command_line)
        assert result.code == 0, result.err
        return result.out

    return run_command


def test_markdown_escapes_names(markup_named_runs):
    page = MarkdownIt("commonmark", {"html": True}).enable("table").render(render(markup_named_runs, "md"))
    cells = {html.unescape(cell) for cell in re.findall("<t[dh][^>]*>([^<]*)</t[dh]>", page)}
    assert {f"{name} (cpu)" for name in MARKUP_NAMES} | {f"{name} (1)" for name in MARKUP_NAMES} <= cells
    assert "<script" not in page


def test_csv_escapes_formulas(markup_named_runs):
    rows = csv.DictReader(io.StringIO(render(markup_named_runs, "csv")))
    assert [row["method"] for row in rows] == [MARKUP_NAMES[0], f"'{MARKUP_NAMES[1]}", *MARKUP_NAMES[2:]]


def test_latex_escapes_names(markup_named_runs):
    text = render(markup_named_runs, "tex")
    assert r"\_x\_ 100\% (cpu)" in text
    assert r"{[}bold{]}\textbackslash{}input\{x\} \$y\$ \& {*}{*}z{*}{*}" in text
    assert set(text).isdisjoint("<>|")
    assert r"\toprule" in text


@pytest.mark.usefixtures("markup_named_runs")
@pytest.mark.parametrize("is_terminal", [False, True])
def test_console_prints_names_verbatim(get_stdout, monkeypatch, is_terminal):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    monkeypatch.setenv("COLUMNS", "400")
    table, comparison = get_stdout("leaderboard ."), get_stdout("compare 0 1")
    assert ("─" in table) == is_terminal
    for name in MARKUP_NAMES:
        assert name in table
        assert name in comparison


def test_every_format_marks_ties_and_bolds_only_significant_leads(get_stdout, tmp_path):
    noise = np.random.default_rng(1).normal(0, 0.03, len(TILE_SCORES))
    write_record(tmp_path / "first", TILE_SCORES + 0.001 + noise - noise.mean(), "first")
    write_record(tmp_path / "second", TILE_SCORES, "second")
    write_record(tmp_path / "third", TILE_SCORES - 0.05, "third")
    formats = {"rich": ("†", None), "md": ("†", "**"), "tex": (r"$^\dagger$", r"\textbf"), "html": ("†", ' best"')}
    for output_format, (tie_mark, bold_mark) in formats.items():
        tied, untied = (get_stdout(f"leaderboard {runs} --format {output_format}") for runs in (".", "first third"))
        assert re.findall(rf"(?<![.\d])(\d){re.escape(tie_mark)}", tied) == ["1", "2"]
        assert not re.search(rf"\d{re.escape(tie_mark)}", untied)
        if bold_mark:
            assert (tied.count(bold_mark), untied.count(bold_mark)) == (
                0,
                len(SCORES) * (2 if bold_mark == "**" else 1),
            )
    rows = list(csv.DictReader(io.StringIO(get_stdout("leaderboard . --format csv"))))
    assert (
        [row["tied_with_leader"] for row in rows] == [row["geo_f1_tied"] for row in rows] == ["True", "True", "False"]
    )


def test_out_option_replaces_an_earlier_table_but_no_input(roadbench, tmp_path):
    record_path = write_record(tmp_path / "run", [0.5]) / "record.json"
    assert [roadbench("leaderboard . --out table.md").code for _ in range(2)] == [0, 0]
    result = roadbench("leaderboard run/record.json --format md --out run/record.json")
    assert (result.code, "would replace an input" in result.err) == (1, True)
    assert record_path.read_text().startswith("{")


def test_published_scores_are_separate_from_measured_subset(get_stdout, tmp_path):
    write_record(tmp_path / "run", [0.99, 0.98], dataset="spacenet", subset=True)
    measured_text, published_text = render(standings(tmp_path)).split("## Published figures: spacenet")
    assert "a subset, not the benchmark" in measured_text
    assert "PaLiS" not in measured_text
    assert "PaLiS (AAAI 2024), Table 1" in published_text
    rows = csv.DictReader(io.StringIO(get_stdout("leaderboard run --format csv")))
    assert {(row["status"], row["rank"]) for row in rows} == {("measured", "1"), ("published", "")}
    assert "PaLiS" not in get_stdout("leaderboard run --no-published")


def test_out_option_does_not_overwrite_run_files(roadbench, tmp_path):
    scores_path = write_record(tmp_path / "run", [0.5]) / "scores.csv"
    original = scores_path.read_bytes()
    result = roadbench("leaderboard run --out run/scores.csv")
    assert result.code != 0
    assert "part of a run" in result.err
    assert scores_path.read_bytes() == original


def test_out_option_selects_format_by_suffix(get_stdout, tmp_path):
    write_record(tmp_path / "run", [0.5])
    get_stdout("leaderboard run --out table.tex")
    assert r"\begin{tabular}" in (tmp_path / "table.tex").read_text()


@pytest.mark.parametrize("output_format", ["md", "csv", "tex"])
def test_committed_tables_match_committed_records(output_format):
    expected = (LEADERBOARD_DIRECTORY / f"tables.{output_format}").read_text(encoding="utf-8")
    assert render(standings(LEADERBOARD_DIRECTORY / "records", "stored"), output_format) == expected
