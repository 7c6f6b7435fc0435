"""Detect roads as bright, unsaturated ridges."""

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat
from skimage.filters import sato

from roadbench import RoadGraph
from roadbench.graph.finishing import graph_from_probabilities
from roadbench.plugin import Method, Settings

SIGMAS_PER_ROAD_WIDTH = 2.5
RESPONSE_EXPONENT = 4  # The steepness of the mapping from filter response to probability.


class RidgeSettings(Settings):
    """The settings that users can override with --set."""

    width_m: PositiveFloat = 7.0
    """The typical width of a road."""
    colour_penalty: float = 2.0
    """The weight of a pixel's chroma, which is subtracted from its brightness."""
    contrast: PositiveFloat = 14.0
    """The filter response at which the road probability is 0.5."""
    threshold: float = Field(0.5, gt=0, lt=1)
    """The probability above which a pixel is road."""


class Ridge(Method):
    """Applies Sato's ridge filter and skeletonizes the response."""

    settings_type = RidgeSettings

    def predict(self, image: NDArray[np.uint8], pixel_size_m: float) -> RoadGraph:
        """Return the road graph of `image`, in metres."""
        settings = self.settings
        intensity = image.mean(axis=2) - settings.colour_penalty * np.ptp(image, axis=2)
        sigma_px = settings.width_m / pixel_size_m / SIGMAS_PER_ROAD_WIDTH
        response = sato(np.pad(intensity, 1, "edge"), [sigma_px], black_ridges=False)[1:-1, 1:-1]
        probabilities = 1 - 1 / (1 + (response / settings.contrast) ** RESPONSE_EXPONENT)
        return graph_from_probabilities(probabilities, settings.threshold).transformed(pixel_size_m)
