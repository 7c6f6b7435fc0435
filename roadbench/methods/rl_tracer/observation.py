"""Rendering of observations from a scene and the step records of an episode."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Floats, Ints, Pixels
from roadbench.methods.rl_tracer.settings import TracerSettings
from roadbench.methods.rl_tracer.state import BACKTRACK, NO_ACTION, Step, Steps

CHANNEL_COUNT = 7
"""The uint8 channels of a window: red, green, blue, and the four below."""
_RECENCY_CHANNEL, _BACKTRACK_CHANNEL, _ROAD_CHANNEL, _JUNCTION_CHANNEL = range(3, CHANNEL_COUNT)

_TRAIL_RADIUS_PX = 2.5
_MIN_RECENCY, _MAX_RECENCY = 51, 255  # The channel values of the oldest and the newest move in a window.
_MAX_STEP_NUMBER = 1 << 30

Observations = dict[str, NDArray[Any]]
"""A batch: ``window`` is (batch, side, side, `CHANNEL_COUNT`); ``history`` is the last actions plus 1, 0-padded."""
Canvas = NDArray[np.int32]
"""(2, side, side): the highest step number drawn at each pixel by moves and by backtracks, or 0."""


class Scenes(NamedTuple):
    """The images in which episodes run, zero-padded to one shape.

    Attributes
    ----------
    pixels
        (scene_count, height, width, 3) RGB values.
    probabilities
        (scene_count, 2, height, width) road and junction probabilities, scaled to 0..255.
    size
        (scene_count, 2) width and height in pixels before padding.
    """

    pixels: Pixels
    probabilities: Pixels
    size: Floats


def make_scenes(images: Sequence[Pixels], probabilities: Sequence[Pixels]) -> Scenes:
    """Stack images and their probability maps.

    Parameters
    ----------
    images
        (height, width, 3) RGB images, which may differ in size.
    probabilities
        For each image, (2, height, width) road and junction probabilities, scaled to 0..255.

    Returns
    -------
    Scenes
        Read-only arrays, padded to the largest height and width. A single contiguous image is not copied.
    """
    sizes = np.array([image.shape[1::-1] for image in images])
    if len(images) == 1:
        pixels, maps = np.ascontiguousarray(images[0])[None], np.ascontiguousarray(probabilities[0])[None]
    else:
        max_width, max_height = sizes.max(axis=0)
        pixels = np.zeros((len(sizes), max_height, max_width, 3), np.uint8)
        maps = np.zeros((len(sizes), 2, max_height, max_width), np.uint8)
        for i, (width, height) in enumerate(sizes):
            pixels[i, :height, :width], maps[i, :, :height, :width] = images[i], probabilities[i]
    pixels.flags.writeable = maps.flags.writeable = False
    return Scenes(pixels, maps, sizes.astype(np.float64))


def allocate_observations(batch_size: int, settings: TracerSettings) -> Observations:
    """Return `batch_size` zero-filled observations."""
    side = settings.view_px // settings.view_stride
    return {
        "window": np.zeros((batch_size, side, side, CHANNEL_COUNT), np.uint8),
        "history": np.zeros((batch_size, settings.history), np.int64),
    }


def render_observations(
    scenes: Scenes, steps: Steps, agents: Ints, rows: Ints, settings: TracerSettings
) -> Observations:
    """Render the states ``steps[agents, rows]``, each with the trail of its episode."""
    observations = allocate_observations(len(agents), settings)
    _render_batch(scenes, steps, agents, rows, settings.view_stride, observations["window"], observations["history"])
    return observations


@kernel
def _render_batch(
    scenes: Scenes, steps: Steps, agents: Ints, rows: Ints, stride: int, windows: Pixels, histories: Ints
) -> None:
    canvas = np.zeros((2, windows.shape[1], windows.shape[1]), np.int32)
    for i in range(len(agents)):
        agent_steps, row = steps[agents[i]], rows[i]
        state = agent_steps[row]
        left, top = compute_window_origin(state.x, state.y, windows.shape[1] * stride)
        fill_action_history(agent_steps, row, histories[i])
        while agent_steps[row].action != NO_ACTION:
            draw_step(canvas, left, top, stride, agent_steps[row], agent_steps[row].step_number)
            row = agent_steps[row].previous_row
        fill_window(scenes, state.scene, left, top, stride, canvas, windows[i])


@internal_kernel
def compute_window_origin(x: float, y: float, side_px: int) -> tuple[int, int]:
    """Return the (left, top) of the window centred on (x, y)."""
    return math.floor(x + 0.5) - side_px // 2, math.floor(y + 0.5) - side_px // 2


@internal_kernel
def fill_action_history(steps: Steps, row: int, history: Ints) -> None:
    """Write the actions that led to ``steps[row]`` into the zero-filled `history`, most recent last."""
    for i in range(len(history) - 1, -1, -1):
        if steps[row].action == NO_ACTION:
            break
        history[i] = steps[row].action + 1
        row = steps[row].previous_row


@internal_kernel
def draw_step(canvas: Canvas, left: int, top: int, stride: int, step: Step, value: int) -> None:
    """Draw `step` on `canvas` as a round-capped line of `value`, keeping any higher value."""
    side, radius = canvas.shape[1], _TRAIL_RADIUS_PX / stride
    x0, y0 = (step.from_x - left) / stride - 0.5, (step.from_y - top) / stride - 0.5
    x1, y1 = (step.x - left) / stride - 0.5, (step.y - top) / stride - 0.5
    if min(x0, x1) > side + radius or min(y0, y1) > side + radius or min(max(x0, x1), max(y0, y1)) < -radius:
        return
    dx, dy, layer = x1 - x0, y1 - y0, 1 if step.action == BACKTRACK else 0
    inverse_squared_length = 1 / (dx * dx + dy * dy + 1e-9)
    for row in range(max(math.ceil(min(y0, y1) - radius), 0), min(math.floor(max(y0, y1) + radius) + 1, side)):
        for column in range(max(math.ceil(min(x0, x1) - radius), 0), min(math.floor(max(x0, x1) + radius) + 1, side)):
            x, y = column - x0, row - y0
            t = min(max((x * dx + y * dy) * inverse_squared_length, 0.0), 1.0)
            if (x - t * dx) ** 2 + (y - t * dy) ** 2 <= radius * radius and canvas[layer, row, column] < value:
                canvas[layer, row, column] = value


@internal_kernel
def fill_window(scenes: Scenes, scene: int, left: int, top: int, stride: int, canvas: Canvas, window: Pixels) -> None:
    """Write the scene's channels and the trail into the zero-filled `window`, and clear `canvas`."""
    side, pixels, maps = len(window), scenes.pixels[scene], scenes.probabilities[scene]
    left, top = left + stride // 2, top + stride // 2
    first_column, end_column = max(-(left // stride), 0), min(-((left - pixels.shape[1]) // stride), side)
    for row in range(max(-(top // stride), 0), min(-((top - pixels.shape[0]) // stride), side)):
        y, i = np.uint64(top + row * stride), np.uint64(row)  # Unsigned indices skip numba's wraparound check.
        for column in range(first_column, end_column):
            x, j = np.uint64(left + column * stride), np.uint64(column)
            for band in range(3):
                window[i, j, band] = pixels[y, x, band]
            window[i, j, _ROAD_CHANNEL], window[i, j, _JUNCTION_CHANNEL] = maps[0, y, x], maps[1, y, x]
    oldest, newest = _MAX_STEP_NUMBER, canvas[0, 0, 0]
    for row in range(side):
        for column in range(side):
            step_number = canvas[0, row, column]
            if step_number:
                oldest, newest = min(oldest, step_number), max(newest, step_number)
    for row in range(side):
        for column in range(side):
            if canvas[0, row, column]:
                decay = (newest - canvas[0, row, column]) * (_MAX_RECENCY - _MIN_RECENCY) // max(newest - oldest, 1)
                window[row, column, _RECENCY_CHANNEL], canvas[0, row, column] = _MAX_RECENCY - decay, 0
            if canvas[1, row, column]:
                window[row, column, _BACKTRACK_CHANNEL], canvas[1, row, column] = 255, 0
