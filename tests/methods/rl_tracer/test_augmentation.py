import numpy as np
import pytest
import torch

from roadbench.methods.rl_tracer.augmentation import (
    SQUARE_SYMMETRIES,
    build_rotation_matrix,
    compute_transformed_q_values,
)
from roadbench.methods.rl_tracer.state import compute_action_offsets


def compute_equivariant_q_values(windows, histories):
    """Return each direction's cosine to the window's centroid, plus 1 for the last action."""
    centroids = torch.stack([(windows[:, 0].sum(axis) * (torch.arange(32) - 15.5)).sum(1) for axis in (1, 2)], 1)
    cosines = centroids / centroids.norm(dim=1, keepdim=True) @ torch.tensor(compute_action_offsets(16)).float().T
    return cosines + torch.nn.functional.one_hot(histories[:, -1] - 1, 17)


@pytest.mark.parametrize("matrix", [*SQUARE_SYMMETRIES, *map(build_rotation_matrix, (np.pi / 8, -np.pi / 8))])
def test_action_permutation_matches_window_transform(matrix):
    windows, histories = torch.zeros(2, 7, 32, 32), torch.tensor([[0, 4], [3, 1]])
    windows[0, :, 6:10, 20:24] = windows[1, :, 18:22, 5:9] = 1
    (q_values,) = compute_transformed_q_values(compute_equivariant_q_values, windows, histories, [matrix], 16)
    torch.testing.assert_close(q_values, compute_equivariant_q_values(windows, histories), atol=0.02, rtol=0)
