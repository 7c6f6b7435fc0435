"""``roadbench verify``."""

from pathlib import Path
from typing import Annotated

import typer

from roadbench.cli import options
from roadbench.cli.output import print_table
from roadbench.errors import RunError


def verify_run(
    run: Annotated[Path, typer.Argument(help="A finished run's directory.")],
    jobs: Annotated[int | None, typer.Option(min=1, help="Maximum processes; by default one per core.")] = None,
    as_json: options.Json = False,
) -> None:
    """Check a run's files against the hashes in its record, and score its graphs again."""
    import json

    from roadbench.runs import verify

    result = verify(run, jobs=jobs)
    if as_json:
        print(json.dumps({"passed": result.passed, **vars(result)}))
    else:
        rows = [[check, f"FAILED. {error}" if error else "passed"] for check, error in result.errors.items()]
        rows += [[check, f"not checked. {reason}"] for check, reason in result.unchecked.items()]
        print_table(["Check", "Result"], rows)
    if failed_checks := [check for check, error in result.errors.items() if error]:
        raise RunError(f"{run} does not match its record: {', '.join(failed_checks)}.")
