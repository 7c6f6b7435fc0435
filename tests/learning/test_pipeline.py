import numpy as np
import pytest
import torch

from roadbench.learning.pipeline import batch_windows, map_in_threads


def test_batches_have_one_shape_and_bounded_size():
    windows = [np.zeros((side, side, 3), np.uint8) for side in (4, 4, 4, 2, 4, 9, 9)]
    assert [[len(window) for window in batch] for batch in batch_windows(windows, 32)] == [
        [4, 4],
        [4],
        [2],
        [4],
        [9],
        [9],
    ]


def test_results_keep_their_order_and_reading_ahead_is_bounded():
    thread_count, items = torch.get_num_threads(), iter(range(-20, 20))
    results = map_in_threads(lambda item: 1 / item, items, 2)
    assert next(results) == -1 / 20
    assert items.__length_hint__() >= 36
    assert [next(results) for _ in range(19)] == [1 / item for item in range(-19, 0)]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert torch.get_num_threads() == thread_count
