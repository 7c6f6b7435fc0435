"""``roadbench doctor``."""

from roadbench.cli import options
from roadbench.cli.output import print_table
from roadbench.errors import RunError


def check_installation(device: options.Device = "auto") -> None:
    """Check the installation: versions, GPU, PyCUDA and nvcc, cache directories, plugins and the rasterizer."""
    from roadbench.runs.diagnostics import run_diagnostics

    diagnostics = list(run_diagnostics(device))
    rows = [[component, f"ERROR: {message}" if is_error else message] for component, message, is_error in diagnostics]
    print_table(["Component", "Status"], rows)
    if failed_components := [diagnostic.component for diagnostic in diagnostics if diagnostic.is_error]:
        raise RunError(f"These components failed their checks: {', '.join(failed_components)}.")
