"""A GIF of one episode, in the layout of Figure 8 of the thesis."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from PIL import Image

from roadbench._utils.filesystem import atomic_write
from roadbench._utils.typing import Floats32, Pixels
from roadbench.graph import RoadGraph
from roadbench.methods.rl_tracer.episodes import EpisodeBatch
from roadbench.methods.rl_tracer.observation import Observations, Scenes
from roadbench.methods.rl_tracer.settings import TracerSettings
from roadbench.methods.rl_tracer.state import BACKTRACK, RUNNING, Steps, extract_segments

_MAX_FRAMES = 120
_FRAME_DURATION_MS = 150


def save_episode_animation(
    path: Path,
    scenes: Scenes,
    graphs_px: Sequence[RoadGraph],
    compute_q_values: Callable[[Observations], Floats32],
    settings: TracerSettings,
    seed: int = 0,
) -> None:
    """Run the greedy policy of `compute_q_values` from a random ground-truth node, and write a GIF to `path`."""
    episodes, rng = EpisodeBatch(scenes, graphs_px, settings, agent_count=1), np.random.default_rng(seed)
    episodes.reset(episodes.sample_start_nodes(rng))
    steps, q_values = list[Steps](), []
    while episodes.states["outcome"][0] == RUNNING and len(steps) < _MAX_FRAMES:
        q_values.append(compute_q_values(episodes.observe())[0])
        episodes.step(q_values[-1].argmax()[None], rng)
        steps.append(episodes.states.copy())
    scene = int(steps[0]["scene"][0])
    frames = _render_frames(scenes.pixels[scene], graphs_px[scene], np.concatenate(steps), q_values, settings)
    with atomic_write(path) as temporary_path:
        frames[0].save(
            temporary_path, save_all=True, append_images=frames[1:], duration=_FRAME_DURATION_MS, loop=0, optimize=False
        )


def _render_frames(
    pixels: Pixels, truth_px: RoadGraph, steps: Steps, q_values: list[Floats32], settings: TracerSettings
) -> list[Image.Image]:
    """Render one frame per step. The static artists are drawn once, and the animated ones are blitted over them."""
    figure = Figure(figsize=(8, 4.8), dpi=90, layout="constrained")
    canvas: Any = FigureCanvasAgg(figure)
    axes: Any = figure.subplot_mosaic("MQ;MR", width_ratios=(3, 2), per_subplot_kw={"Q": {"projection": "polar"}})
    map_axes, q_axes, reward_axes = axes["M"], axes["Q"], axes["R"]

    map_axes.imshow(pixels, extent=(0, pixels.shape[1], pixels.shape[0], 0))
    map_axes.add_collection(LineCollection(list(truth_px.segments), colors="orange", linewidths=1))
    map_axes.set(xticks=[], yticks=[])
    map_axes.set_title("truth: orange; moves: white; backtracks: green", size=9)
    trail = map_axes.add_collection(LineCollection([], linewidths=2, animated=True))
    (marker,) = map_axes.plot([], [], "+", color="cyan", markersize=14, markeredgewidth=2, animated=True)

    sector_rad, min_q, max_q = 2 * np.pi / settings.directions, np.min(q_values) - 1, np.max(q_values)
    bars = q_axes.bar(sector_rad * np.arange(settings.directions), 1, width=sector_rad, animated=True)
    q_axes.set(xticks=[], yticks=[], ylim=(0, 1))
    caption = q_axes.set_title("Q", size=9, animated=True)

    returns = [settings.discount ** np.arange(len(steps) - i) @ steps["reward"][i:] for i in range(len(steps))]
    reward_axes.plot(steps["reward"], color="tab:red", label="reward")
    reward_axes.plot(steps["reward"].cumsum() / steps["step_number"], color="tab:green", label="mean")
    reward_axes.plot(returns, color="goldenrod", label="return")
    reward_axes.set_xlabel("step")
    reward_axes.legend(fontsize=7, loc="lower left")
    cursor = reward_axes.axvline(0, color="grey", animated=True)

    canvas.draw()
    background, segments, frames = canvas.copy_from_bbox(figure.bbox), extract_segments(steps), list[Image.Image]()
    for i, step_q in enumerate(q_values):
        trail.set(segments=segments[:i], color=np.where(steps["action"][:i] == BACKTRACK, "lime", "white").tolist())
        marker.set_data(*segments[i, :1].T)
        for bar, height in zip(bars, (step_q[1:] - min_q) / (max_q - min_q), strict=True):
            bar.set(height=height, color=colormaps["viridis"](height))
        caption.set_text(f"Q by direction: best {step_q[1:].max():.0f}; backtrack {step_q[BACKTRACK]:.0f}")
        cursor.set_xdata([i, i])
        canvas.restore_region(background)
        for artist in (trail, marker, *bars, caption, cursor):
            figure.draw_artist(artist)
        frame = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        frames.append(
            frame.quantize(palette=frames[0], dither=Image.Dither.NONE)
            if frames
            else frame.quantize(method=Image.Quantize.FASTOCTREE)
        )
    return frames
