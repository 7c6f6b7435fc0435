"""The training loop of a network that learns from the searches that it drives."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from roadbench._utils.progress import show_training_progress
from roadbench.errors import MethodError
from roadbench.learning.checkpoint import Checkpoint, TrainingState
from roadbench.learning.schedule import History, Schedule
from roadbench.plugin.method import Tracker

_LOG_INTERVAL_UPDATES = 50


class AgentTrainer(ABC):
    """Budgets, validation, logging and checkpoints around a subclass's `update`.

    Parameters
    ----------
    network
        The network, which is trained in place.
    weight_decay, max_gradient_norm
        AdamW's weight decay, and the norm to which gradients are clipped.
    validation_count
        The number of evenly spaced validations.
    precision
        ``fp32``, ``bf16`` or ``fp16``.

    Attributes
    ----------
    plotted_columns
        The columns of the history that are plotted.
    learning_rate_setting
        The name of the setting that the error for a non-finite loss tells the user to lower.
    components
        The objects that a checkpoint stores beside the optimizer, by key.
    samples
        By history column, the values since the last row, whose mean is logged.
    pending_flop
        The operations that the schedule has not yet counted. A subclass adds to it.
    """

    plotted_columns: ClassVar[tuple[str, ...]]
    learning_rate_setting: str

    def __init__(
        self, network: nn.Module, weight_decay: float, max_gradient_norm: float, validation_count: int, precision: str
    ) -> None:
        self.network, self.precision, self.device = network, precision, next(network.parameters()).device
        self.optimizer = torch.optim.AdamW(network.parameters(), weight_decay=weight_decay, fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")
        self.components: dict[str, Any] = {"network": network, "scaler": self.scaler}
        self.samples: defaultdict[str, list[float]] = defaultdict(list)
        self.pending_flop = 0.0
        self._max_gradient_norm, self._validation_count = max_gradient_norm, validation_count

    def prepare(self, schedule: Schedule) -> None:  # noqa: B027
        """Collect any data that the first update needs. It is called after a checkpoint is restored."""

    @abstractmethod
    def update(self, update_number: int, progress: float) -> dict[str, float]:
        """Take the update that follows `progress` of the schedule, and return values to log without averaging."""

    def fit(
        self, schedule: Schedule, validate: Callable[[], float], checkpoint: Checkpoint, tracker: Tracker | None = None
    ) -> History:
        """Train until the end of a schedule.

        Parameters
        ----------
        schedule
            The number of updates and the budget.
        validate
            A function that returns the validation APLS.
        checkpoint
            Written periodically, and resumed from if it exists. Searches and replay buffers are not stored.
        tracker
            Receives each row of the history.

        Returns
        -------
        History
            A row for every `_LOG_INTERVAL_UPDATES` updates, each validation and the last update.
        """
        state = TrainingState(self.components, self.optimizer, schedule)
        state.restore(checkpoint.load())
        schedule, update_count = state.schedule, state.step
        self.prepare(schedule)
        progress = schedule.progress(update_count) if update_count else 0.0
        with show_training_progress() as report_progress:
            while progress < 1:
                update_count += 1
                values = self.update(update_count, progress)
                schedule.spent_flop, self.pending_flop = schedule.spent_flop + self.pending_flop, 0.0
                progress = min(schedule.progress(update_count), 1.0)
                is_validation_due = schedule.is_time_to_validate(progress, self._validation_count)
                if update_count % _LOG_INTERVAL_UPDATES and progress < 1 and not is_validation_due:
                    continue
                means = {name: float(np.mean(samples)) for name, samples in self.samples.items() if samples}
                self.samples.clear()
                row = {"step": update_count, "seconds": schedule.elapsed_s, **values, **means}
                row["flop"] = schedule.spent_flop
                if is_validation_due:
                    row["validation_apls"] = schedule.validate(validate, progress, self._validation_count)
                state.history.append(row)
                report_progress(progress, row)
                if tracker is not None:
                    tracker.log({f"agent/{name}": value for name, value in row.items() if name != "step"}, update_count)
                checkpoint.save(state.to_dict, force=progress == 1)
        return state.history

    def step_optimizer(self, loss: Tensor) -> float:
        """Take an optimizer step on `loss`, and return its value."""
        if not math.isfinite(loss_value := loss.item()):
            raise MethodError(
                f"The tracing network's loss became {loss_value} with precision={self.precision}. "
                f"Lower {self.learning_rate_setting}, or use --set precision=fp32."
            )
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), self._max_gradient_norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss_value
