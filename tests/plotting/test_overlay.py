import numpy as np
import pytest
from PIL import Image, ImageColor

from roadbench.errors import FormatError
from roadbench.plotting.overlay import PROPOSAL_COLOR, TRUTH_COLOR, read_ground_size_m, save_overlay, save_thumbnail
from tests.graphs import make_graph

BACKGROUND = (60, 60, 60)
TRUTH_RGB, PROPOSAL_RGB = ImageColor.getrgb(TRUTH_COLOR), ImageColor.getrgb(PROPOSAL_COLOR)


def render_overlay(path, shape, pixel_size_m, proposal, truth=None):
    save_overlay(path, np.full((*shape, 3), BACKGROUND, np.uint8), pixel_size_m, proposal, truth)
    with Image.open(path) as overlay:
        return overlay.copy()


def test_overlay_draws_proposal_over_truth_at_scaled_positions(tmp_path):
    truth, proposal = make_graph([(10, 20), (90, 20)]), make_graph([(70, 5), (70, 45)])
    overlay = render_overlay(tmp_path / "a.png", (100, 200), 0.5, proposal, truth)  # 8 output pixels per metre.
    assert overlay.size == (800, 400)
    expected = {
        (300, 160): TRUTH_RGB,
        (560, 300): PROPOSAL_RGB,
        (560, 160): PROPOSAL_RGB,  # The crossing.
        (160, 300): BACKGROUND,
        (300, 164): BACKGROUND,  # Beside the line, but within a marker's radius of it.
        (80, 164): TRUTH_RGB,  # The marker on a dead end.
    }
    assert {xy: overlay.getpixel(xy) for xy in expected} == expected


def test_overlay_downsamples_large_image_and_omits_missing_truth(tmp_path):
    overlay = render_overlay(tmp_path / "a.png", (400, 5000), 1.0, make_graph([(1000, 200), (4000, 200)]))
    assert overlay.size == (2500, 200)
    assert overlay.getpixel((1500, 100)) == PROPOSAL_RGB
    assert not (np.asarray(overlay) == TRUTH_RGB).all(axis=2).any()


def test_thumbnail_keeps_content_and_ground_size(tmp_path):
    image = np.zeros((1024, 2048, 3), np.uint8)
    image[:, 1024:] = (200, 100, 0)
    save_thumbnail(tmp_path / "a.jpg", image, 0.25)
    assert read_ground_size_m(tmp_path / "a.jpg") == (512, 256)
    with Image.open(tmp_path / "a.jpg") as thumbnail:
        assert thumbnail.size == (1024, 512)
        np.testing.assert_allclose(np.asarray(thumbnail)[256, [200, 800]], [(0, 0, 0), (200, 100, 0)], atol=3)


def test_jpeg_without_ground_size_is_rejected(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg")
    with pytest.raises(FormatError, match=r"a\.jpg"):
        read_ground_size_m(tmp_path / "a.jpg")
