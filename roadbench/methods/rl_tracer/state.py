"""The step record, from which observations are rendered, and the action space."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from roadbench._utils.typing import Floats

BACKTRACK = 0
"""The action that returns to the start of the last move. Action k > 0 is a move in direction k - 1."""
NO_ACTION = -1
"""The action of an episode's initial state."""

RUNNING, TERMINATED, TRUNCATED = 0, 1, 2

STEP_DTYPE = np.dtype(
    [
        ("x", "f4"),  # The position in pixels after the action.
        ("y", "f4"),
        ("from_x", "f4"),  # The position before it.
        ("from_y", "f4"),
        ("reward", "f4"),
        ("scene", "i4"),
        ("step_number", "i4"),  # 0 for the initial state.
        ("previous_row", "i4"),  # The row of the preceding state.
        ("parent_row", "i4"),  # The row of the state to which a backtrack returns.
        ("node", "i4"),  # The ground-truth node matched to the position.
        ("border_step", "i2"),  # The `step_number` of the last move that was clipped at the border.
        ("grace_steps", "i1"),  # The remaining backtracks that are exempt from `backtrack_penalty`.
        ("action", "i1"),
        ("diverged", "?"),
        ("outcome", "i1"),  # RUNNING, TERMINATED or TRUNCATED.
    ],
    align=True,
)

Steps = NDArray[Any]
"""An array of `STEP_DTYPE`."""
Step = Any
"""One element of `Steps`. In a kernel it is a view, so assigning to a field writes to the array."""


def compute_action_offsets(direction_count: int, step_px: float = 1.0) -> Floats:
    """Return each action's (dx, dy): zero for `BACKTRACK`, then anticlockwise on screen from east."""
    angles = 2 * np.pi * np.arange(direction_count) / direction_count
    return np.concatenate(([[0.0, 0.0]], (step_px * np.column_stack((np.cos(angles), -np.sin(angles)))).round(9)))


def extract_segments(steps: Steps) -> Floats:
    """Return the (step_count, 2, 2) start and end points of `steps`, in pixels."""
    return np.column_stack([steps[field] for field in ("from_x", "from_y", "x", "y")]).reshape(-1, 2, 2).astype(float)
