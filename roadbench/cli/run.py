"""``roadbench run``."""

import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated

import typer

from roadbench.cli import options
from roadbench.cli.leaderboard import print_standings
from roadbench.errors import RunError


def run_method(
    method: Annotated[
        str | None, typer.Option(help="A name from `roadbench methods`, or FILE.py:Class; by default that of RUN.")
    ] = None,
    dataset: Annotated[str | None, typer.Option(help="See `roadbench datasets`.")] = None,
    data_dir: options.DataDir = None,
    test_dataset: Annotated[str | None, typer.Option(help="Test on this dataset's test split instead.")] = None,
    test_data_dir: Annotated[Path | None, typer.Option(help="The test dataset's directory.")] = None,
    split_file: options.SplitFile = None,
    limit: Annotated[int | None, typer.Option(help="Use at most this many tiles of each split.")] = None,
    yes: options.Yes = False,
    preset: Annotated[str | None, typer.Option(help="cpu, gpu or paper; by default the device decides.")] = None,
    budget: Annotated[str | None, typer.Option(help="Training time (90s, 10m, 2h) or operations (70TFLOP).")] = None,
    seed: Annotated[int | None, typer.Option(help="By default 0.")] = None,
    assignments: options.Set = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of settings.")] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="RUN", help="Reuse the weights of this run or checkpoint; do not train.")
    ] = None,
    init_from: Annotated[
        str | None, typer.Option(metavar="RUN", help="Fine-tune the weights of this run or checkpoint.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The run's label in leaderboards.")] = None,
    track: Annotated[str | None, typer.Option(help="Log to tensorboard, or another of accelerate's trackers.")] = None,
    device: options.Device = "auto",
    processes: Annotated[int, typer.Option(help="Train on this many GPUs at once.")] = 1,
    out: Annotated[Path | None, typer.Option(help="The run's directory; by default one under runs/.")] = None,
    as_json: options.Json = False,
) -> None:
    """Train a method, score it on the test tiles, store the run and print the leaderboard."""
    import json

    from roadbench import runs
    from roadbench._utils.parsing import parse_budget

    budget_s, budget_flop = parse_budget(budget)
    settings = options.parse_settings(assignments, config, split_file)
    with redirect_stdout(sys.stderr):  # Keep a method's prints out of the result on stdout.
        directory, record = runs.run(
            method, dataset, data_dir=data_dir, preset=preset, budget_s=budget_s, budget_flop=budget_flop, seed=seed,
            settings=settings, device=device, processes=processes, limit=limit,
            confirm=options.make_confirm_callback(yes), out=out, weights=weights, init_from=init_from, name=name,
            test_dataset=test_dataset, test_data_dir=test_data_dir, track=track,
        )  # fmt: skip

    from roadbench.leaderboard import standings

    comparable_runs = {}
    for path in directory.parent.glob("*/record.json"):
        with suppress(RunError, OSError):  # Sibling directories may contain unrelated files.
            if (other_record := runs.read_record(path)).dataset.fingerprint == record.dataset.fingerprint:
                comparable_runs[path.parent] = other_record
    try:
        run_standings = standings(comparable_runs | {directory: record}, "stored")
    except RunError as error:
        print(f"The other runs in {directory.parent} are not shown. {error}", file=sys.stderr)
        run_standings = standings(directory, "stored")
    print_standings(run_standings, stderr=as_json)
    print(f"The run is in {directory}, with overlays in {directory / 'overlays'}.", file=sys.stderr)
    if as_json:
        print(json.dumps({"run": str(directory), **record.model_dump(mode="json")}))
