"""Training progress, validation intervals and the learning-rate schedule."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from roadbench._utils.jit import get_compilation_time_s
from roadbench.errors import SettingsError

History = list[dict[str, float]]

_WARMUP_FRACTION = 0.03
_DECAY_FRACTION = 0.7
_INITIAL_RATE_FACTOR = 0.05
_MAX_VALIDATION_TIME_FRACTION = 0.1


def _read_clock() -> float:
    """Return a time in seconds that stands still while kernels compile, so that no budget pays for them."""
    return time.perf_counter() - get_compilation_time_s()


@dataclass
class Schedule:
    """Progress from 0 to 1: the largest used fraction of `steps`, `budget_s` and `budget_flop`.

    The fields are checkpoint keys. The training loop adds to `spent_flop`, which is NaN if it is unknown.
    """

    steps: float
    budget_s: float
    started: float = field(default_factory=_read_clock)
    _validated: int = 0
    _validating_s: float = 0.0
    budget_flop: float = math.inf
    spent_flop: float = math.nan

    @classmethod
    def create(
        cls, steps: int | None, default_steps: int, budget_s: float | None, budget_flop: float | None = None
    ) -> Self:
        """Start a schedule. `default_steps` applies if `steps` and both budgets are None."""
        step_limit = steps or (math.inf if budget_s or budget_flop else default_steps)
        return cls(step_limit, budget_s or math.inf, budget_flop=budget_flop or math.inf, spent_flop=0.0)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Resume from the result of `to_state`."""
        return cls(**state | {"started": _read_clock() - state["started"]})

    def to_state(self) -> dict[str, float]:
        """Return the fields, with the elapsed time as ``started``."""
        return vars(self) | {"started": self.elapsed_s}

    @property
    def elapsed_s(self) -> float:
        """The time since training began."""
        return _read_clock() - self.started

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Exclude the time spent in the block from the budget."""
        start_s = self.elapsed_s
        yield
        self.started += self.elapsed_s - start_s

    def progress(self, step: int) -> float:
        """Return the fraction of training that is complete after `step` steps."""
        flop_fraction = self.spent_flop / self.budget_flop if self.budget_flop < math.inf else 0.0
        if math.isnan(flop_fraction):
            raise SettingsError("The network's operations cannot be counted. Use a time budget, or --set steps=N.")
        return max(step / self.steps, self.elapsed_s / self.budget_s, flop_fraction)

    def is_time_to_validate(self, progress: float, validation_count: int) -> bool:
        """Return whether one of `validation_count` evenly spaced validations is due and within its time limit."""
        time_limit_s = _MAX_VALIDATION_TIME_FRACTION * progress * self.budget_s
        is_within_limit = progress >= 1 or self._validating_s <= time_limit_s
        return int(progress * validation_count) > self._validated and is_within_limit

    def validate(self, compute_score: Callable[[], float], progress: float, validation_count: int) -> float:
        """Return ``compute_score()``, and record the validation and its duration."""
        start_s, score = self.elapsed_s, compute_score()
        self._validated = int(progress * validation_count)
        self._validating_s += self.elapsed_s - start_s
        return score


def compute_learning_rate_factor(progress: float) -> float:
    """Return the fraction of the peak learning rate: linear warmup, a plateau, then linear decay to 0."""
    return max(min(_INITIAL_RATE_FACTOR + progress / _WARMUP_FRACTION, 1.0, (1 - progress) / _DECAY_FRACTION), 0.0)
