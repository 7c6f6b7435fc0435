import numpy as np
import pytest
import torch
from torch.nn import functional as F

from roadbench.errors import RunError
from roadbench.learning.settings import SupervisedSettings
from roadbench.learning.views import ViewAverager
from roadbench.learning.windows import infer_in_windows


def blur_images(images):
    return {"blurred": F.avg_pool2d(F.avg_pool2d(images.permute(0, 3, 1, 2) / 255, 8), 21, stride=1, padding=10)}


def predict_blurred(image, window_px, view_count, device="cpu", scale=1.0):
    def compute_maps(outputs, view):
        return scale * outputs["blurred"]

    settings = SupervisedSettings(window_px=window_px)
    average_views = ViewAverager(
        blur_images, compute_maps, lambda outputs: None, lambda maps: None, torch.device(device)
    )
    (inference,) = infer_in_windows(
        [image], lambda windows: (average_views([window], view_count)[0] for window in windows), settings, np.float32
    )
    return inference.maps


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [(1, 1), (37, 700), (1100, 513)])
def test_windows_and_views_match_one_pass(shape, device):
    image = np.random.default_rng(0).integers(1, 256, (*shape, 3), dtype=np.uint8)
    expected = predict_blurred(image, 2048, 1)
    assert expected.shape == (3, -(-shape[0] // 8), -(-shape[1] // 8))
    np.testing.assert_allclose(predict_blurred(image, 512, 8, device), expected, atol=2e-6)


def test_non_finite_output_raises():
    with pytest.raises(RunError, match="not finite"):
        predict_blurred(np.ones((16, 16, 3), np.uint8), 512, 1, scale=np.inf)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_only_ambiguous_windows_get_every_view(device):
    """The second map differs between views, so its mean shows how many were used."""

    def compute_maps(outputs, view):
        return torch.cat((outputs["road"], torch.full_like(outputs["road"], sum(view) ** 2)), dim=1)

    def forward(images):
        pass_sizes.append(len(images))
        return {"road": images.permute(0, 3, 1, 2)[:, :1] / 255}

    pass_sizes, windows = [], [np.full((8, 8, 3), level, np.uint8) for level in (10, 250, 128)]
    windows[1][4:] = 128
    average_views = ViewAverager(forward, compute_maps, lambda o: o["road"], lambda maps: maps[0], torch.device(device))
    results = average_views(windows, 4)
    assert [result.maps[1].mean() for result in results] == [0, 9 / 2, 14 / 4]
    assert [round(255 * float(result.features[0, 0, 0])) for result in results] == [10, 250, 128]
    for window, expected in zip(windows, results, strict=True):
        np.testing.assert_array_equal(average_views([window], 4)[0].maps, expected.maps)
    assert pass_sizes == ([3] * 4 + [1] * (1 + 2 + 4) if device == "cpu" else [12, 4, 4, 4])
