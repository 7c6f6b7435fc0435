"""The training stage of a run, which can resume after an interruption."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel
from safetensors.numpy import load_file

from roadbench._utils.filesystem import write_text
from roadbench._utils.jit import get_compilation_time_s
from roadbench.errors import MethodError, RoadbenchError, format_exception
from roadbench.plugin import Method, Splits
from roadbench.runs import hardware
from roadbench.runs.distributed import train_distributed
from roadbench.runs.storage import WEIGHTS_FILE, State, list_training_files, save_weights

PROGRESS_FILE = ".training.json"


class TrainingProgress(BaseModel):
    """The content of `PROGRESS_FILE`: the training statistics that the record needs.

    Attributes
    ----------
    seconds
        The total duration of the attempts that have ended, without the compilation of kernels in a finished one.
    started
        The Unix time at which the current attempt started, or None once it has ended.
    is_time_known
        False if training resumed from a checkpoint whose duration was not recorded.
    facts
        `Method.facts` after training. Some, such as the step count, cannot be recovered from the weights.
    """

    seconds: float | None = None
    started: float | None = None
    is_time_known: bool = True
    peak_memory_mb: float = 0.0
    facts: dict[str, str | int | float] = {}

    def end_attempt(self, end_time: float) -> None:
        """Add the current attempt's duration up to the Unix time `end_time` to `seconds`."""
        if self.started is not None:
            self.seconds, self.started = round((self.seconds or 0) + max(end_time - self.started, 0), 3), None


@contextmanager
def wrap_method_errors(stage: str) -> Iterator[None]:
    """Re-raise exceptions other than `RoadbenchError` and `OSError` as a `MethodError` that names `stage`."""
    try:
        yield
    except (RoadbenchError, OSError):
        raise
    except (Exception, SystemExit) as error:
        raise MethodError(f"The method failed in {stage} ({format_exception(error)}).") from error


def train_or_resume(
    method: Method,
    source: str | type[Method],
    splits: Splits,
    directory: Path,
    processes: int,
    parent_state: State | None = None,
) -> TrainingProgress:
    """Train `method` and save its weights, or load the weights if `directory` already contains them.

    Training starts from `parent_state`, if there is one.
    """
    progress_path, weights_path, start_time = directory / PROGRESS_FILE, directory / WEIGHTS_FILE, time.time()
    progress, start_compilation_s = _load_progress(directory), get_compilation_time_s()
    if weights_path.exists():
        logging.getLogger("roadbench").info("Resuming from the weights in %s.", directory)
        with wrap_method_errors("load_state"):
            method.load_state(load_file(weights_path))
    else:
        if parent_state is not None:
            with wrap_method_errors("initialize_from"):
                method.initialize_from(parent_state)
        progress = TrainingProgress(seconds=progress.seconds, started=start_time, is_time_known=progress.is_time_known)
        write_text(progress_path, progress.model_dump_json())
        try:
            with wrap_method_errors("training"):
                if processes > 1:
                    train_distributed(method, source, splits.train, splits.validation, processes, parent_state)
                else:
                    method.train(splits.train, splits.validation)
                progress.peak_memory_mb = hardware.get_peak_memory_mb()
                # Write the facts before the weights: a run that resumes from the weights skips training.
                with suppress(Exception):  # `facts` may depend on `calibrate`, after which it is called again.
                    progress.facts = dict(method.facts())
                    write_text(progress_path, progress.model_dump_json())
                save_weights(method, directory)
        finally:
            if not list_training_files(directory):
                progress_path.unlink()
        progress.end_attempt(time.time() - (get_compilation_time_s() - start_compilation_s))
    write_text(progress_path, progress.model_dump_json())
    return progress


def _load_progress(directory: Path) -> TrainingProgress:
    """Read the progress of earlier attempts. An interrupted one counts up to its last checkpoint or weights file."""
    path, training_files = directory / PROGRESS_FILE, list_training_files(directory)
    if not (path.exists() and training_files):
        return TrainingProgress(is_time_known=not training_files)
    progress = TrainingProgress.model_validate_json(path.read_bytes())
    progress.end_attempt(max(file.stat().st_mtime for file in training_files))
    return progress
