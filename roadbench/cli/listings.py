"""``roadbench methods``, ``datasets`` and ``protocols``."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roadbench.cli.output import print_table

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from roadbench.plugin.hooks import Spec

Name = Annotated[str | None, typer.Argument(help="Show the details of this entry.")]

_FRAME_DESCRIPTIONS = {
    "canonical": "Graphs are reduced to a canonical form without redundant road, and no script's quirk is kept.",
    "as given": "Graphs are scored as given; their order and subdivision matter, as in the script.",
    "flipped": "Both graphs are flipped: y becomes 400 - y.",
    "cropped": "The truth is cut to 24..376, proposal nodes outside it are deleted, and 24 is subtracted.",
    "pixels": "Lengths are in pixels. Give --pixel-size and --window; the defaults are 1 m/px and no window.",
}
_AGGREGATION_DESCRIPTIONS = {
    "mean": "the mean over tiles where it is defined",
    "mean of cities": "the mean of each city's mean",
    "F1 of means": "F1 of mean precision and mean recall, without tiles where both are 0",
    "pooled": "from counts summed over tiles",
}


def list_methods(name: Name = None) -> None:
    """List the installed methods, or one method's settings."""
    from roadbench.plugin import installed
    from roadbench.plugin.method import PRESETS

    if name is None:
        _print_specs(installed().methods)
    else:
        _, method_type = installed().find_method(name)
        presets = {preset: method_type.preset(preset, "") for preset in PRESETS}
        _print_settings(method_type.settings_type.model_fields, presets)


def list_datasets(
    name: Name = None,
    data_dir: Annotated[Path, typer.Option(help="Where to look for data; by default the current directory.")] = Path(),
) -> None:
    """List the installed datasets and what is on disk, or one dataset's settings."""
    from roadbench.plugin import installed

    if name is None:
        from roadbench.datasets.discovery import describe_local_datasets

        _print_specs(installed().datasets, describe_local_datasets(installed(), data_dir))
    else:
        from roadbench.datasets.loading import DisplayNameSettings

        fields = DisplayNameSettings.model_fields | installed().dataset(name).settings_type.model_fields
        _print_settings(fields, {"Default": {}}, "dataset.")


def _print_specs(specs: Mapping[str, "Spec"], local_data: Mapping[str, str] | None = None) -> None:
    from roadbench.plugin import installed

    print_table(
        ["Name", "Version", "Summary", *([] if local_data is None else ["On disk"])],
        [
            [name, spec.version, spec.summary, *([] if local_data is None else [local_data.get(name, "-")])]
            for name, spec in sorted(specs.items())
        ],
        notes=[f"Plugin {plugin!r} failed to load: {error}" for plugin, error in installed().errors.items()],
    )


def _print_settings(
    fields: Mapping[str, "FieldInfo"], columns: Mapping[str, Mapping[str, Any]], prefix: str = ""
) -> None:
    """Print one row per setting. `columns` maps each heading to the values that override the defaults."""
    rows = [
        [
            prefix + key,
            *(json.dumps(values.get(key, field.default), default=str) for values in columns.values()),
            field.description or "",
        ]
        for key, field in fields.items()
    ]
    print_table(["Setting", *columns, "Meaning"], rows)


def list_protocols(name: Name = None) -> None:
    """Explain the scoring protocols, or list one protocol's constants."""
    from roadbench.metrics import PROTOCOLS, get_protocol

    if name is None:
        print_table(
            ["Name", "Metrics", "Use"],
            [[protocol.name, ", ".join(protocol.metrics), protocol.summary] for protocol in PROTOCOLS.values()],
            notes=["Scores under different protocols cannot be compared. See `roadbench protocols NAME` for details."],
        )
        return
    protocol = get_protocol(name)
    rules = {metric: getattr(protocol, metric) for metric in protocol.metrics}
    print_table(
        ["Constant", "Value"],
        [[key, f"{value:g}" if isinstance(value, float) else value] for key, value in protocol.constants.items()],
        title=f"{protocol.name}: {protocol.summary}",
        notes=[
            _FRAME_DESCRIPTIONS[protocol.frame],
            *(
                f"{rule.__doc__.splitlines()[0]} Across tiles: {_AGGREGATION_DESCRIPTIONS[rule.over_tiles]}."
                for rule in rules.values()
            ),
            f"Signature: {protocol.signature}",
        ],
    )
