"""``roadbench evaluate``."""

import json
import os
import sys
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from roadbench._utils.text import format_percent, get_score_title
from roadbench.cli import options
from roadbench.cli.explain import print_explanation, serialize_explanation
from roadbench.cli.output import format_coordinates, print_table
from roadbench.errors import format_truncated_list

if TYPE_CHECKING:
    from roadbench.metrics import Summary


class Missing(StrEnum):
    """The policy for a tile without a prediction."""

    ERROR = "error"
    EMPTY = "empty"


def evaluate_files(
    truth: Annotated[Path, typer.Argument(help="A graph file, a directory of them, or a dataset's name.")],
    proposal: Annotated[Path, typer.Argument(help="A file or directory; tiles are paired by name.")],
    protocol: Annotated[
        list[str] | None, typer.Option(help="By default standard, and the dataset's protocol. Repeatable.")
    ] = None,
    metric: Annotated[list[str] | None, typer.Option(help="Only apls, topo, junction or geo. Repeatable.")] = None,
    per_tile: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Write every tile's scores here.")] = None,
    missing: Annotated[
        Missing, typer.Option(help="Stop at a missing prediction, or score it as empty.")
    ] = Missing.ERROR,
    explain: Annotated[
        bool, typer.Option("--explain", help="Split standard's lost APLS among five kinds of error.")
    ] = False,
    data_dir: options.DataDir = None,
    split_file: options.SplitFile = None,
    yes: options.Yes = False,
    frame: options.Frame = None,
    images: Annotated[Path | None, typer.Option(help="GeoTIFFs that define the tiles' pixels and bounds.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="Store the result here as an imported run.")] = None,
    name: Annotated[str | None, typer.Option(help="The method's name in that run.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Maximum processes; by default one per core.")] = None,
    scheduler: options.Scheduler = None,
    pixel_size_m: options.PixelSize = None,
    layer: options.Layer = None,
    where: options.Where = None,
    mask_values: options.MaskValues = None,
    threshold: options.Threshold = None,
    band: options.Band = None,
    window: options.Window = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Score predicted road graphs against the truth."""
    # Scoring needs no matrix products, and OpenBLAS's idle threads would spin on every core at start-up.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from roadbench.runs import evaluate_predictions

    result = evaluate_predictions(
        truth, proposal, protocols=protocol, metrics=metric, missing=missing.value,
        settings=options.parse_settings(assignments, split_file=split_file), data_dir=data_dir,
        confirm=options.make_confirm_callback(yes), frame=frame, images=images, pixel_size_m=pixel_size_m,
        window_px=options.parse_window(window), per_tile=per_tile, out=out, name=name, jobs=jobs, scheduler=scheduler,
        options=options.parse_read_options(layer, where, mask_values, threshold, band), explain=explain,
    )  # fmt: skip
    if out is not None:
        print(f"The run is in {out}.", file=sys.stderr)
    for tile_ids, description in (
        (result.unused, "predictions have no truth and were not scored"),
        (result.missing, "tiles have no prediction and were scored as empty"),
    ):
        if tile_ids:
            print(f"{len(tile_ids)} {description}: {format_truncated_list(tile_ids)}.", file=sys.stderr)
    outside = result.outside_footprint
    if outside["length_m"]:
        print(
            f"{outside['fraction']:.1%} of the truth ({outside['length_m'] / 1000:,.2f} km) lies outside the footprint "
            "that the prediction records, and was not scored. --images sets the bounds instead.",
            file=sys.stderr,
        )
    if as_json:
        summaries = [vars(summary) for summary in result.summaries]
        metadata: dict[str, object] = {"missing": result.missing, "subset": result.subset, "notes": result.notes}
        metadata |= {"coordinates": result.coordinates, "skipped": result.skipped}
        metadata["outside_footprint"] = result.outside_footprint
        if result.explanations is not None:
            metadata["explain"] = serialize_explanation(result.explanations)
        print(json.dumps({**summaries[0], **metadata, "protocols": summaries}))
    else:
        _print_summaries(result.summaries, [*result.notes, *format_coordinates(result.coordinates)])
        if result.explanations is not None:
            print_explanation(result.explanations)


def _print_summaries(summaries: list["Summary"], notes: Iterable[str]) -> None:
    rows: list[list[object]] = [
        [get_score_title(name), *(format_percent(summary.scores[name]) for summary in summaries)]
        for name in summaries[0].scores
        if not name.startswith("geo_") or any("geo" in summary.left_out for summary in summaries)
    ]
    rows.append(["Tiles", *(summary.tiles for summary in summaries)])
    for metric, title in (("apls", "APLS"), ("topo", "TOPO"), ("junction", "junctions"), ("geo", "GEO")):
        if any(metric in summary.left_out for summary in summaries):
            rows.append([f"Left out of {title}", *(summary.left_out.get(metric, "-") for summary in summaries)])
    print_table(
        ["", *(summary.protocol for summary in summaries)],
        rows,
        notes=[*notes, *(f"Signature: {summary.signature}" for summary in summaries)],
        numeric=range(1, len(summaries) + 1),
    )
