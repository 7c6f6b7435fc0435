"""``roadbench sweep``."""

from pathlib import Path
from typing import Annotated

import typer

from roadbench.cli import options
from roadbench.cli.leaderboard import print_standings
from roadbench.cli.output import print_table
from roadbench.errors import RunError


def run_sweep(
    file: Annotated[Path, typer.Argument(help="A TOML file of methods, datasets, seeds and settings.")],
    out: Annotated[Path | None, typer.Option(help="The directory for the runs; by default runs/FILE.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="How many runs share this machine at once.")] = 1,
    scheduler: options.Scheduler = None,
    device: options.Device = "auto",
    yes: options.Yes = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the file and list its runs.")] = False,
) -> None:
    """Execute the unfinished runs of a sweep file, each in a separate process."""
    from roadbench.runs import sweeps
    from roadbench.runs.record import FAILURE_FILE

    if dry_run:
        rows = [
            [
                task.run_directory.name,
                "finished" if task.is_finished else "",
                " ".join(f"{key}={value}" for key, value in task.job.options["settings"].items()),
            ]
            for task in sweeps.plan_sweep(file, out, device)
        ]
        print_table(["Run", "State", "Settings"], rows)
        return
    errors = sweeps.sweep(file, out, jobs=jobs, scheduler=scheduler, device=device, yes=yes)

    from roadbench.leaderboard import standings

    if recorded_runs := [path for path, error in errors.items() if not error or (path / FAILURE_FILE).exists()]:
        print_standings(standings(recorded_runs))
    if failure_count := sum(map(bool, errors.values())):
        raise RunError(f"{failure_count} of {len(errors)} runs did not finish. Repeat the command to retry them.")
