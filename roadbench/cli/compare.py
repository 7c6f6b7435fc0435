"""``roadbench compare``."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from roadbench._utils.text import format_percent, get_score_title
from roadbench.cli import options
from roadbench.cli.output import print_table

if TYPE_CHECKING:
    from roadbench.leaderboard import Comparison

_MIN_PRINTED_P_VALUE = 1e-4


def compare_runs(
    a: Annotated[Path, typer.Argument(help="A run, or a directory of one method's seeds.")],
    others: Annotated[list[Path], typer.Argument(help="One or more other runs or directories, on the same tiles.")],
    protocol: Annotated[str, typer.Option(help="See `roadbench protocols`.")] = "standard",
    by: Annotated[str | None, typer.Option(help="The score by which tiles are listed; by default apls.")] = None,
    tiles: Annotated[int, typer.Option(min=0, help="How many of the tiles that differ most to list.")] = 10,
    as_json: options.Json = False,
) -> None:
    """Test whether runs differ by more than the choice of test tiles and seeds explains."""
    from roadbench import leaderboard

    result = leaderboard.compare(a, *others, protocol=protocol, by=by)
    top_tiles = result.tiles.head(tiles)
    if as_json:
        tables = {
            "scores": result.scores.to_json(orient="index", double_precision=15),
            "pairs": result.pairs.to_json(orient="records", double_precision=15),
            "tiles": top_tiles.to_json(orient="index", double_precision=15),
        }
        metadata = {"signature": result.signature, "runs": result.runs, "seeds": result.seeds, "by": result.by}
        print(json.dumps(metadata | {name: json.loads(text) for name, text in tables.items()}))
        return
    _print_pairs(result)
    tile_rows = [
        [tile_id, *map(format_percent, (score_a, score_b, difference))]
        for tile_id, score_a, score_b, difference in top_tiles.itertuples()
        if abs(difference) > 0
    ]
    if tile_rows:
        print()
        title = f"The tiles that differ most in {get_score_title(result.by)}: A is {a} and B is {others[0]}"
        print_table(["Tile", "A", "B", "A - B"], tile_rows, title=title, numeric=range(1, 4))


def _print_pairs(result: "Comparison") -> None:
    """Print a table for each pair of runs, with the notes after the last."""
    header = ["", "A", "B", "A - B", "95% interval", "p"]
    pairs = result.pairs.groupby(["run_a", "run_b"], sort=False)
    for number, ((run_a, run_b), table) in enumerate(pairs, 1):
        rows = [
            [
                get_score_title(row["score"]),
                *(format_percent(row[name]) for name in ("a", "b", "difference")),
                f"[{format_percent(row['low'])}, {format_percent(row['high'])}]",
                f"{row['p']:.4f}" if row["p"] >= _MIN_PRINTED_P_VALUE else f"<{_MIN_PRINTED_P_VALUE}",
            ]
            for row in table.to_dict("records")
        ]
        notes = _list_notes(result) if number == pairs.ngroups else []
        if number > 1:
            print()
        print_table(header, rows, title=f"A is {run_a} and B is {run_b}", notes=notes, numeric=range(1, len(header)))


def _list_notes(result: "Comparison") -> list[str]:
    from roadbench.leaderboard.statistics import SIGNIFICANCE_LEVEL, count_pairs

    tile_count, pair_count = len(result.tiles), count_pairs(len(result.runs))
    notes = [f"A paired permutation test over {tile_count} tiles."]
    if pair_count > 1:
        notes.append(f"Intervals and p are corrected for {pair_count} pairs (Bonferroni).")
    if pair_count * 2.0 ** (1 - tile_count) > SIGNIFICANCE_LEVEL:
        notes.append(f"With so few tiles, no difference can reach p = {SIGNIFICANCE_LEVEL}.")
    if max(result.seeds) > 1:
        notes.append(f"The variance between training seeds is included (seeds: {', '.join(map(str, result.seeds))}).")
    if result.seeds.count(1) > 1:
        notes.append("Between two runs of one seed each, the test does not cover the variance between training seeds.")
    return [*notes, f"Signature: {result.signature}"]
