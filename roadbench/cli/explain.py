"""The output of ``roadbench evaluate --explain``."""

from typing import TYPE_CHECKING, Any

from roadbench._utils.text import format_percent
from roadbench.cli.output import print_table

if TYPE_CHECKING:
    from roadbench.metrics.explain import TileExplanations


def serialize_explanation(explanations: "TileExplanations") -> dict[str, Any]:
    """Return the value of the ``explain`` key of ``--json``."""
    summary = explanations.summary
    return {"signature": explanations.signature, **vars(summary), "interaction": summary.interaction}


def print_explanation(explanations: "TileExplanations") -> None:
    """Print the loss and gain of each kind of error, in APLS points. Both columns sum to the total loss."""
    summary = explanations.summary
    total = 1 - summary.apls
    rows: list[tuple[str, float | None, float]] = [
        (kind.replace("_", " ").capitalize(), loss, summary.gains[kind]) for kind, loss in summary.losses.items()
    ]
    rows += [
        ("Interaction", None, summary.interaction),
        ("Remainder", summary.remainder, summary.remainder),
        ("Total", total, total),
    ]
    print()
    print_table(
        ["", "Loss", "Share %", "Gain alone"],
        (
            [label, _format_points(loss), _format_points(loss / total if loss is not None and total else None, 0),
             _format_points(gain)]
            for label, loss, gain in rows
        ),
        title="APLS points lost under standard",
        notes=[
            "Loss: the gain from repairing a kind of error, averaged over all orders of the five repairs.",
            "Gain alone: from repairing only that kind. Interaction: what the repairs add only in combination.",
        ],
        numeric=range(1, 4),
    )  # fmt: skip


def _format_points(value: float | None, digits: int = 2) -> str:
    # Rounding and adding 0 prints a tiny negative value as 0.00 instead of -0.00.
    return format_percent(None if value is None else round(value, digits + 2) + 0.0, digits)
