"""The tables and plots of training history and threshold selection in a run's directory."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from roadbench._utils.filesystem import atomic_write, write_text
from roadbench.learning.schedule import History


def save_training_history(history: History, stem: Path, columns: Sequence[str]) -> None:
    """Write ``STEM.csv``, and ``STEM.png`` with `columns` against steps and validation APLS against steps and time."""
    table = pd.DataFrame(history)
    figure = Figure(figsize=(4 * len(columns) + 8, 3.6), layout="constrained")
    *column_axes, step_axes, time_axes = figure.subplots(1, len(columns) + 2)
    for axes, column in zip(column_axes, columns, strict=True):
        rows = table.reindex(columns=["step", column]).dropna()
        axes.plot(rows["step"], rows[column])
        axes.set(xlabel="step", ylabel=f"training {column.replace('_', ' ')}")
    validation_rows = table.reindex(columns=["step", "seconds", "validation_apls"]).dropna()
    for axes, column in ((step_axes, "step"), (time_axes, "seconds")):
        axes.plot(validation_rows[column], 100 * validation_rows["validation_apls"], marker="o")
        axes.set(xlabel=column, ylabel="validation APLS (%)", xlim=(0, None), ylim=(0, 100))
    _save_table_and_figure(table, figure, stem)


def save_threshold_scores(rows: Sequence[dict[str, float]], selected_threshold: float, directory: Path) -> None:
    """Write ``thresholds.csv``, and ``thresholds.png`` with validation scores against the threshold."""
    table = pd.DataFrame(rows)
    figure = Figure(figsize=(5, 3.6), layout="constrained")
    axes = figure.subplots()
    for column, label in (("apls", "APLS"), ("topo_f1", "TOPO F1")):
        axes.plot(table["threshold"], 100 * table[column], marker="o", label=label)
    axes.axvline(selected_threshold, color="grey", linestyle=":", label="used")
    axes.set(xlabel="threshold", ylabel="validation score (%)", xlim=(0, 1), ylim=(0, 100))
    axes.legend()
    _save_table_and_figure(table, figure, directory / "thresholds")


def _save_table_and_figure(table: pd.DataFrame, figure: Figure, stem: Path) -> None:
    write_text(stem.with_suffix(".csv"), table.to_csv(index=False, float_format="%.6g"))
    with atomic_write(stem.with_suffix(".png")) as temporary_path:
        figure.savefig(temporary_path, dpi=100)
