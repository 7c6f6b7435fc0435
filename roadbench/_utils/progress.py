"""Progress on stderr: bars on a terminal, log lines otherwise."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

_logger = logging.getLogger("roadbench")
_LOG_LINE_COUNT = 10  # Per training, when stderr is not a terminal.


def track_progress[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items` while showing a progress bar of `total` steps."""
    if not sys.stderr.isatty():
        yield from items
        return
    from rich import progress
    from rich.console import Console

    yield from progress.track(items, description, total, console=Console(stderr=True), transient=True)


@contextmanager
def show_training_progress(hidden: bool = False) -> Iterator[Callable[[float, Mapping[str, float]], None]]:
    """Yield a callback that takes the completed fraction and a history row, and shows them with the time left."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    columns = ("Training", BarColumn(), TaskProgressColumn(), "{task.description}")
    with Progress(*columns, console=Console(stderr=True), disable=hidden or not sys.stderr.isatty()) as bar:
        task = bar.add_task("", total=1.0)
        logged_count, validation_text = 0, ""

        def update_progress(fraction: float, row: Mapping[str, float]) -> None:
            nonlocal logged_count, validation_text
            if "validation_apls" in row:
                validation_text = f", validation APLS {100 * row['validation_apls']:.1f}"
            minutes, seconds = divmod(round(row["seconds"] * (1 - fraction) / fraction), 60)
            text = f"step {row['step']:.0f}, loss {row['loss']:.3f}{validation_text}, {minutes}:{seconds:02} left"
            bar.update(task, completed=fraction, description=text)
            if bar.disable and not hidden and int(fraction * _LOG_LINE_COUNT) > logged_count:
                logged_count = int(fraction * _LOG_LINE_COUNT)
                _logger.info("Training %3.0f%%: %s", 100 * fraction, text)

        yield update_progress
