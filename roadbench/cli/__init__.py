"""The ``roadbench`` command. Subcommands import their dependencies lazily, so that ``--help`` starts quickly."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

import roadbench
from roadbench.cli import (
    compare,
    convert,
    diff,
    doctor,
    evaluate,
    leaderboard,
    listings,
    plugins,
    predict,
    run,
    show,
    sweep,
    verify,
)
from roadbench.errors import RoadbenchError

_SHORT_COMMANDS = frozenset(
    ("--help", "evaluate", "diff", "show", "convert", "leaderboard", "compare", "verify", "protocols")
)
_GC_THRESHOLD_ALLOCATIONS = 200_000

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="rich" if sys.stdout.isatty() else None
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run_method,
    "predict": predict.predict_images,
    "diff": diff.diff_files,
    "evaluate": evaluate.evaluate_files,
    "show": show.show_errors,
    "convert": convert.convert_graphs,
    "leaderboard": leaderboard.show_leaderboard,
    "compare": compare.compare_runs,
    "verify": verify.verify_run,
    "sweep": sweep.run_sweep,
    "methods": listings.list_methods,
    "datasets": listings.list_datasets,
    "protocols": listings.list_protocols,
    "doctor": doctor.check_installation,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)
app.add_typer(plugins.app, name="plugins")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"roadbench {roadbench.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train, run and score methods that turn overhead imagery into road graphs."""


def main() -> None:
    """Run the command line. Invalid input prints one error message; ``ROADBENCH_DEBUG=1`` adds the traceback."""
    log = logging.getLogger("roadbench")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    # Importing numba or torch allocates many long-lived objects, and each collection would traverse them.
    gc.set_threshold(_GC_THRESHOLD_ALLOCATIONS)
    try:
        app(prog_name="roadbench")
    except (RoadbenchError, OSError) as error:
        if os.environ.get("ROADBENCH_DEBUG"):
            raise
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)


def run_program() -> None:
    """Run `main` as a process. A command that runs no method skips the interpreter's teardown.

    Freeing numba's and pandas' objects takes a quarter of a short command's time. `gc.freeze` avoids that too, but
    nanobind then reports the frozen objects as leaks.
    """
    exit_status: object = None

    def exit_without_teardown() -> None:
        if isinstance(exit_status, int):
            with suppress(OSError):  # The normal teardown reports a failed flush.
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(exit_status)

    if _SHORT_COMMANDS.intersection(sys.argv[1:2]):
        atexit.register(exit_without_teardown)  # It runs after the handlers of the libraries that are imported later.
    try:
        main()
    except SystemExit as request:
        exit_status = request.code
        raise
