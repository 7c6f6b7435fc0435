"""Rotation, mirroring and translation of observations, with the matching permutation of actions."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from roadbench._utils.typing import Floats
from roadbench.methods.rl_tracer.state import compute_action_offsets

_TRANSFORM_PROBABILITIES = {"rotation": 0.6, "symmetry": 0.25, "translation": 0.15}
_MAX_TRANSLATION_FRACTION = 0.05  # Of the window's side.


def build_rotation_matrix(angle_rad: float, is_mirrored: bool = False) -> Floats:
    """Return the 2 x 3 affine matrix that negates x if `is_mirrored`, and then rotates by `angle_rad`."""
    cos, sin, sign = math.cos(angle_rad), math.sin(angle_rad), -1 if is_mirrored else 1
    return np.array([[cos * sign, -sin, 0], [sin * sign, cos, 0]]).round(12)


SQUARE_SYMMETRIES = [
    build_rotation_matrix(quarter_turns * math.pi / 2, is_mirrored)
    for quarter_turns in (0, 2, 1, 3)
    for is_mirrored in (False, True)
]
"""The dihedral group of order 8. Its first 1, 2 and 4 elements are subgroups."""


def sample_transform(direction_count: int, rng: np.random.Generator) -> Floats:
    """Sample the matrix of a rotation by one direction, a symmetry of the square, or a small translation."""
    kind = rng.choice(list(_TRANSFORM_PROBABILITIES), p=list(_TRANSFORM_PROBABILITIES.values()))
    if kind == "rotation":
        return build_rotation_matrix(rng.choice((-2, 2)) * math.pi / direction_count)
    if kind == "symmetry":
        return SQUARE_SYMMETRIES[rng.integers(1, len(SQUARE_SYMMETRIES))]
    # The window's side is 2 in the normalized coordinates of `affine_grid`.
    return np.column_stack((np.eye(2), rng.uniform(-2, 2, 2) * _MAX_TRANSLATION_FRACTION))


def compute_transformed_q_values(
    network: nn.Module, windows: Tensor, histories: Tensor, matrices: list[Floats], direction_count: int
) -> Tensor:
    """Evaluate `network` on transformed observations, in one forward pass.

    Parameters
    ----------
    network
        The Q-network.
    windows, histories
        The observations, from `convert_to_tensors`.
    matrices
        2 x 3 affine matrices. Point p of a transformed window samples the original at ``matrix @ p``.
    direction_count
        The number of move directions.

    Returns
    -------
    Tensor
        (matrix_count, batch, action_count) Q-values, indexed by the actions of the original observations.
    """
    offsets, permutations, warped_windows, permuted_histories = compute_action_offsets(direction_count), [], [], []
    for matrix in matrices:
        cosines = (offsets @ matrix[:, :2]) @ offsets[1:].T
        permutation = torch.tensor([0, *(cosines[1:].argmax(axis=1) + 1)], device=windows.device)
        permutations.append(permutation)
        permuted_histories.append(F.pad(permutation + 1, (1, 0))[histories])
        # `torch.cat` keeps the channels-last layout only if all its inputs have it.
        warped_windows.append(_warp_windows(windows, matrix).contiguous(memory_format=torch.channels_last))
    chunks = network(torch.cat(warped_windows), torch.cat(permuted_histories)).chunk(len(matrices))
    return torch.stack([q_values[:, permutation] for q_values, permutation in zip(chunks, permutations, strict=True)])


def _warp_windows(windows: Tensor, matrix: Floats) -> Tensor:
    if (matrix % 1 == 0).all():  # A symmetry of the square needs no interpolation.
        flipped_axes = [axis for axis, sign in zip((3, 2), matrix.sum(axis=1), strict=True) if sign < 0]
        return windows.flip(flipped_axes) if matrix[0, 0] else windows.flip(flipped_axes).mT
    grid = F.affine_grid(windows.new_tensor(matrix)[None], [1, *windows.shape[1:]], align_corners=False)
    return F.grid_sample(windows, grid.expand(len(windows), -1, -1, -1), padding_mode="border", align_corners=False)
