"""Options that several commands share, and the parsing of their values."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roadbench.errors import SettingsError

if TYPE_CHECKING:
    from roadbench.formats import PairOptions
    from roadbench.graph.clipping import Box

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout, and all else on stderr.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps (untested).")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")]
PixelSize = Annotated[
    float | None,
    typer.Option(
        "--pixel-size", metavar="METRES", help="The scale of files that state none; by default the other side's, or 1."
    ),
]
Window = Annotated[
    str | None,
    typer.Option(metavar="LEFT,TOP,RIGHT,BOTTOM", help="The city's window in pixels, for vecroad and roadtracer."),
]

_SIDE_HELP = "Prefix the value with truth: or proposal: for one side only."
Layer = Annotated[list[str] | None, typer.Option(metavar="NAME", help=f"The layer of a vector file. {_SIDE_HELP}")]
Where = Annotated[
    list[str] | None, typer.Option(metavar="SQL", help=f"Keep the features whose attributes match. {_SIDE_HELP}")
]
MaskValues = Annotated[
    list[str] | None, typer.Option(metavar="N,N", help=f"The classes of a mask that are road. {_SIDE_HELP}")
]
Threshold = Annotated[
    list[str] | None, typer.Option(metavar="VALUE", help=f"The lowest value of a mask that is road. {_SIDE_HELP}")
]
Band = Annotated[list[str] | None, typer.Option(metavar="N", help=f"The band or page of a mask, from 1. {_SIDE_HELP}")]

DataDir = Annotated[Path | None, typer.Option(help="The dataset's directory.")]
SplitFile = Annotated[Path | None, typer.Option(help="JSON with the train, validation and test ids.")]
Yes = Annotated[bool, typer.Option("--yes", help="Download without asking.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Send the work to this Dask scheduler.")]
Frame = Annotated[
    str | None, typer.Option(help="The frame of the files, such as as-is, flipped=400, transposed or chip-pixels.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results.")]


def make_confirm_callback(yes: bool) -> Callable[[str], bool]:
    """Return a callback that answers True if `yes`, prompts on a terminal, and otherwise answers False."""

    def confirm(question: str) -> bool:
        if yes:
            print(question, "Yes.", file=sys.stderr)
        return yes or (sys.stdin.isatty() and typer.confirm(question, err=True))

    return confirm


def parse_numbers(text: str, option: str, count: int) -> list[float]:
    """Parse `text`, the value of `option`, as `count` comma-separated numbers."""
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        numbers = []
    if len(numbers) != count:
        raise SettingsError(f"{option} must be {count} comma-separated numbers; got {text!r}.")
    return numbers


def parse_read_options(*texts_by_option: list[str] | None) -> "PairOptions":
    """Parse the values of ``--layer``, ``--where``, ``--mask-values``, ``--threshold`` and ``--band``, in order."""
    from roadbench.formats import PairOptions, ReadOptions

    parsers: dict[str, tuple[Callable[[str], object], str]] = {
        "layer": (str, "a name"),
        "where": (str, "an SQL condition"),
        "mask_values": (lambda text: tuple(int(part) for part in text.split(",")), "comma-separated integers"),
        "threshold": (float, "a number"),
        "band": (int, "an integer"),
    }
    fields: dict[str, dict[str, Any]] = {"shared": {}, "truth": {}, "proposal": {}}
    for (name, (parse, expected)), texts in zip(parsers.items(), texts_by_option, strict=True):
        option = f"--{name.replace('_', '-')}"
        for text in texts or ():
            prefix, _, rest = text.partition(":")
            scope, value = (prefix.lower(), rest) if prefix.lower() in ("truth", "proposal") else ("shared", text)
            if name in fields[scope]:
                raise SettingsError(f"{option} is given twice. {_SIDE_HELP}")
            try:
                fields[scope][name] = parse(value.strip())
            except ValueError as error:
                raise SettingsError(f"{option} must be {expected}; got {text!r}.") from error
    return PairOptions(**{scope: ReadOptions(**values) for scope, values in fields.items()})


def parse_settings(
    assignments: Iterable[str] | None, config: Path | None = None, split_file: Path | None = None
) -> dict[str, Any]:
    """Merge ``KEY=VALUE`` `assignments` into the TOML file `config`. A value that is not valid TOML is a string."""
    import tomllib

    from roadbench._utils.parsing import flatten_dataset_settings, read_toml

    settings = {} if config is None else flatten_dataset_settings(read_toml(config))
    if split_file is not None:
        settings["dataset.split_file"] = split_file
    for assignment in assignments or ():
        key, separator, text = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise SettingsError(f"--set must be KEY=VALUE; got {assignment!r}.")
        try:
            settings[key] = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            settings[key] = None if text.lower() in ("none", "null") else text
    return settings


def parse_window(text: str | None) -> "Box | None":
    """Parse the value of ``--window`` as (left, top, right, bottom)."""
    if text is None:
        return None
    left, top, right, bottom = parse_numbers(text, "--window", 4)
    return left, top, right, bottom
