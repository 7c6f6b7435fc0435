"""Thumbnails of tiles, and overlays of graphs on imagery."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from roadbench._utils.filesystem import atomic_write
from roadbench._utils.typing import Pixels
from roadbench.errors import FormatError
from roadbench.graph import RoadGraph

TRUTH_COLOR = "#00c8ff"
PROPOSAL_COLOR = "#ff9500"

_MIN_SIDE_PX = 800
_MAX_SIDE_PX = 4096
_THUMBNAIL_SIDE_PX = 1024
_THUMBNAIL_JPEG_QUALITY = 85
_OVERLAY_JPEG_QUALITY = 90
_TRUTH_WIDTH_PX = 7
_PROPOSAL_WIDTH_PX = 3
_MARKER_PADDING_PX = 2
_LEGEND_LEFT_PX, _LEGEND_TOP_PX = 6, 4
_LEGEND_LINE_HEIGHT_PX = 18


def create_thumbnail(image: Pixels) -> Image.Image:
    """Return `image`, reduced to the size at which a run stores it."""
    stride = max(max(image.shape[:2]) // (2 * _THUMBNAIL_SIDE_PX), 1)
    thumbnail = Image.fromarray(np.ascontiguousarray(image[::stride, ::stride]))
    thumbnail.thumbnail((_THUMBNAIL_SIDE_PX, _THUMBNAIL_SIDE_PX))
    return thumbnail


def save_thumbnail(path: Path, image: Pixels, pixel_size_m: float) -> None:
    """Save a JPEG thumbnail of `image`, with its ground width and height in metres in the JPEG comment."""
    ground_size_m = f"{image.shape[1] * pixel_size_m} {image.shape[0] * pixel_size_m}"
    with atomic_write(path) as temporary_path:
        create_thumbnail(image).save(temporary_path, quality=_THUMBNAIL_JPEG_QUALITY, comment=ground_size_m)


def read_ground_size_m(path: Path) -> tuple[float, float]:
    """Return the ground width and height that `save_image` stored."""
    try:
        with Image.open(path, formats=["JPEG"]) as thumbnail:
            width, height = map(float, thumbnail.info["comment"].split())
    except (OSError, KeyError, ValueError) as error:
        raise FormatError(f"{path} is not an image that a run stored. Copy it again, or delete it.") from error
    return width, height


def save_overlay(
    path: Path, image: Pixels, pixel_size_m: float, proposal: RoadGraph, truth: RoadGraph | None = None
) -> None:
    """Save the result of `draw_overlay` as a JPEG or PNG file."""
    with atomic_write(path) as temporary_path:
        overlay = draw_overlay(image, pixel_size_m, proposal, truth)
        overlay.save(temporary_path, quality=_OVERLAY_JPEG_QUALITY, subsampling=0)


def draw_overlay(
    image: Pixels, pixel_size_m: float, proposal: RoadGraph, truth: RoadGraph | None = None
) -> Image.Image:
    """Draw `proposal` in orange over `truth` in blue on `image`, with markers on junctions and dead ends."""
    longest_side_px = max(image.shape[:2])
    stride, zoom = math.ceil(longest_side_px / _MAX_SIDE_PX), max(round(_MIN_SIDE_PX / longest_side_px), 1)
    canvas = Image.fromarray(np.ascontiguousarray(image[::stride, ::stride]))
    canvas = canvas.resize((canvas.width * zoom, canvas.height * zoom), Image.Resampling.NEAREST)
    draw, pixels_per_m = ImageDraw.Draw(canvas), zoom / stride / pixel_size_m
    layers = [
        ("truth", truth, TRUTH_COLOR, _TRUTH_WIDTH_PX),
        ("prediction", proposal, PROPOSAL_COLOR, _PROPOSAL_WIDTH_PX),
    ]
    for row, (label, graph, color, width) in enumerate(layer for layer in layers if layer[1] is not None):
        assert graph is not None
        for segment in (graph.segments * pixels_per_m - 0.5).reshape(-1, 4).tolist():
            draw.line(segment, fill=color, width=width)
        degree = np.bincount(graph.edges.ravel(), minlength=len(graph.nodes))
        radius = width / 2 + _MARKER_PADDING_PX
        for x, y in (graph.nodes[(degree > 0) & (degree != 2)] * pixels_per_m - 0.5).tolist():
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=color, outline="black")
        label_xy = (_LEGEND_LEFT_PX, _LEGEND_TOP_PX + _LEGEND_LINE_HEIGHT_PX * row)
        draw.text(label_xy, label, fill=color, font_size=14, stroke_width=2, stroke_fill="black")
    return canvas
