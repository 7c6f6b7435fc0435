"""``roadbench plugins``."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from roadbench.cli import options
from roadbench.cli.output import print_table
from roadbench.errors import PluginError

app = typer.Typer(no_args_is_help=True, help="List, write and check plugins.")


@app.command("list")
def list_plugins() -> None:
    """List each plugin's distribution and version, and what it adds or why it failed."""
    from roadbench.plugin import installed

    rows = [
        [
            plugin.name,
            plugin.distribution,
            plugin.version,
            f"ERROR: {plugin.error}" if plugin.error else ", ".join(plugin.provides),
        ]
        for plugin in installed().plugins
    ]
    print_table(["Plugin", "Distribution", "Version", "Adds"], rows)


@app.command("new")
def create_package(
    name: Annotated[str, typer.Argument(help="The method's name, such as my_net.")],
    out: Annotated[Path | None, typer.Option(help="A new directory; by default roadbench-NAME.")] = None,
) -> None:
    """Write an installable package with a working method and its test."""
    from roadbench.plugin.scaffold import create_plugin

    directory = create_plugin(name, out)
    # pip would look up a bare name in the package index.
    install_path = directory if directory.is_absolute() else f"./{directory}"
    print(f"Wrote {directory}. Next:\n  pip install -e {install_path}\n  roadbench plugins check {name}")


@app.command("check")
def check_plugin(
    name: Annotated[str, typer.Argument(help="A method's name, or FILE.py:Class.")],
    assignments: options.Set = None,
    device: options.Device = "cpu",
) -> None:
    """Train a method briefly, and check its graphs, frame, saving and repeatability."""
    from roadbench.runs import check_method

    with redirect_stdout(sys.stderr):
        report = check_method(name, options.parse_settings(assignments), device)
    rows = [[check, f"FAILED. {error}" if error else "passed"] for check, error in report.errors.items()]
    print_table(["Check", "Result"], rows)
    if not report.passed:
        raise PluginError(f"{name} failed {sum(map(bool, report.errors.values()))} of the checks.")
