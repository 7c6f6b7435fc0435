"""Test-time augmentation: averaging a network's maps over flipped and rotated views of windows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from roadbench._utils.typing import Maps, Pixels
from roadbench.learning.loader import Tensors
from roadbench.learning.windows import Inference

View = tuple[bool, bool, bool]
"""A symmetry of the square: whether x is flipped, whether y is flipped, and whether the axes are then swapped."""

# The first two, four or eight are used. In the first four, each flag is set twice.
_VIEWS: tuple[View, ...] = (
    (False, False, False),
    (True, True, True),
    (True, False, True),
    (False, True, False),
    (True, True, False),
    (False, False, True),
    (True, False, False),
    (False, True, True),
)
_AMBIGUOUS_PROBABILITY_RANGE = (0.2, 0.8)
# Of the cells above the range's lower end: the fraction up to which one view suffices, and half of the views do.
_MAX_AMBIGUOUS_FRACTIONS = (0.4, 0.7)
_MAX_SHARED_PASS_PIXELS = 2**22


def turned(step: tuple[int, int], view: View) -> tuple[int, int]:
    """Transform a direction from the image into a view.

    Parameters
    ----------
    step
        An (x, y) offset in the image.
    view
        The view.

    Returns
    -------
    tuple of int
        The same offset in the view.
    """
    x, y = (-offset if is_flipped else offset for offset, is_flipped in zip(step, view, strict=False))
    return (y, x) if view[2] else (x, y)


@dataclass(frozen=True)
class ViewAverager:
    """Runs a network on the views of windows.

    Attributes
    ----------
    forward
        Maps (batch, height, width, 3) 8-bit images to the network's outputs.
    compute_maps
        Maps the outputs for one view to (batch, channels, rows, columns). The view's spatial transform is inverted
        here; `compute_maps` must invert it in channels that hold directions.
    compute_features
        Maps the outputs for the first view to (batch, channels, rows, columns), or to None.
    compute_probability
        Maps one window's maps to its probabilities of road. If it returns None, every view is used.
    device
        The device of `forward`.
    """

    forward: Callable[[Tensor], Tensors]
    compute_maps: Callable[[Tensors, View], Tensor]
    compute_features: Callable[[Tensors], Tensor | None]
    compute_probability: Callable[[Maps], Maps | None]
    device: torch.device

    @torch.inference_mode()
    def __call__(self, windows: Sequence[Pixels], view_count: int) -> list[Inference]:
        """Return the mean maps of `windows`, which have one shape, over at most `view_count` views.

        A window's result does not depend on the others: it leaves out the views that only they need.
        """
        view_outputs = self._generate_outputs(torch.from_numpy(np.stack(windows)).to(self.device), _VIEWS[:view_count])
        features: Sequence[Maps | None] = [None] * len(windows)
        results: dict[int, Inference] = {}
        total: Tensor | int = 0
        for used_count, (view, outputs) in enumerate(view_outputs, 1):
            if used_count == 1 and (batch_features := self.compute_features(outputs)) is not None:
                features = list(batch_features.to(torch.float16).cpu().numpy())
            maps = self.compute_maps(outputs, view)
            total = (maps.mT if view[2] else maps).flip(_list_flipped_axes(view, (3, 2))) + total
            if used_count not in (1, view_count // 2, view_count):
                continue
            for index, mean in enumerate((total / used_count).cpu().numpy()):
                if index not in results and (used_count == view_count or self._is_settled(mean, used_count)):
                    results[index] = Inference(mean, features[index])
            if len(results) == len(windows):
                break
        return [results[index] for index in range(len(windows))]

    def _is_settled(self, maps: Maps, used_count: int) -> bool:
        """Return whether more views are unlikely to change the graph of `maps`, a mean over `used_count` views."""
        probability = self.compute_probability(maps)
        if probability is None:
            return False
        low, high = _AMBIGUOUS_PROBABILITY_RANGE
        candidate_count, confident_count = np.count_nonzero(probability > low), np.count_nonzero(probability >= high)
        return bool(candidate_count - confident_count <= _MAX_AMBIGUOUS_FRACTIONS[used_count > 1] * candidate_count)

    def _generate_outputs(self, images: Tensor, views: Sequence[View]) -> Iterator[tuple[View, Tensors]]:
        """Yield each view with the network's outputs. On a GPU, the views of a small square batch share one pass."""
        batch_size, height, width, _ = images.shape
        is_small = height == width and len(views) * batch_size * height * width <= _MAX_SHARED_PASS_PIXELS
        for group in [views] if is_small and not images.is_cpu else [[view] for view in views]:
            outputs = self.forward(torch.cat([_apply_view(images, view) for view in group]))
            for index, view in enumerate(group):
                rows = slice(index * batch_size, (index + 1) * batch_size)
                yield view, {name: value[rows] if value.ndim else value for name, value in outputs.items()}


def _apply_view(images: Tensor, view: View) -> Tensor:
    flipped = images.flip(_list_flipped_axes(view, (2, 1)))
    return flipped.transpose(1, 2).contiguous() if view[2] else flipped


def _list_flipped_axes(view: View, xy_axes: tuple[int, int]) -> list[int]:
    return [axis for axis, is_flipped in zip(xy_axes, view, strict=False) if is_flipped]
