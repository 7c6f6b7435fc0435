"""The files that `predict` writes for an image, and the journal from which an interrupted call resumes."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from roadbench._utils.filesystem import atomic_write, hash_file
from roadbench._utils.typing import Floats, Pixels
from roadbench.errors import RunError
from roadbench.formats.road_network import write_roads
from roadbench.graph import RoadGraph
from roadbench.plotting.overlay import save_overlay
from roadbench.plugin import Method, Prediction
from roadbench.runs.confidence import compute_confidences, write_probability_raster
from roadbench.runs.prediction_images import PredictionImage
from roadbench.runs.trained_method import predict_graphs

OpenOutput = Callable[[str], AbstractContextManager[Path]]
"""Yields the path at which to write the output file of a given name."""

ImageResult = tuple[Path, float]
"""The path of a finished image, and the length of its roads in metres."""

_JOURNAL_PREFIX = ".unfinished-"
_OVERLAY_SUFFIX = ".overlay.jpg"
_PROBABILITIES_SUFFIX = ".probabilities.tif"


@dataclass(frozen=True)
class OutputWriter:
    """Writes each image's roads with `road_suffix`, its overlay and, if `writes_probabilities`, that raster."""

    road_suffix: str
    writes_probabilities: bool

    def list_file_names(self, image_path: Path) -> list[str]:
        """List the names of an image's outputs. The roads are last, so that their file implies the others."""
        suffixes = [_PROBABILITIES_SUFFIX] * self.writes_probabilities + [_OVERLAY_SUFFIX, self.road_suffix]
        return [image_path.stem + suffix for suffix in suffixes]

    def write_predictions(
        self, method: Method, images: Iterable[PredictionImage], open_output: OpenOutput
    ) -> Iterator[ImageResult]:
        """Predict `images` and write their outputs. A method that reads ahead runs its network meanwhile."""
        pending_images: deque[PredictionImage] = deque()

        def generate_arguments() -> Iterator[tuple[str, Pixels, float]]:
            for image in images:
                pending_images.append(image)
                image.pixels.flags.writeable = False
                yield str(image.path), image.pixels, image.pixel_size_m

        for prediction in predict_graphs(method, generate_arguments()):
            image = pending_images.popleft()
            yield image.path, self._write_files(image, prediction, open_output)

    def _write_files(self, image: PredictionImage, prediction: Prediction, open_output: OpenOutput) -> float:
        """Write the outputs of `image`, and return the length of its roads in metres."""
        stem, probabilities, cell_size_m = image.path.stem, prediction.probabilities, prediction.cell_size_m

        def compute_attributes(polylines: list[Floats]) -> dict[str, Iterable[float | None]]:
            if probabilities is None:
                return {"confidence": [None] * len(polylines)}
            return {"confidence": compute_confidences(polylines, probabilities, cell_size_m)}

        if self.writes_probabilities:
            if probabilities is None:
                raise RunError(f"The method gives no road probabilities for {image.path}. Omit --probabilities.")
            with open_output(stem + _PROBABILITIES_SUFFIX) as path:
                write_probability_raster(path, probabilities, cell_size_m, image)
        graph = image.clip_to_valid_pixels(prediction.graph)
        with open_output(stem + _OVERLAY_SUFFIX) as path:
            save_overlay(path, image.pixels, image.pixel_size_m, graph)
        with open_output(stem + self.road_suffix) as path:
            lengths_m = write_roads(
                RoadGraph(graph.nodes, graph.edges, image.georeference),
                path,
                compute_attributes=compute_attributes,
                footprint=image.trace_footprint(),
            )
        return float(lengths_m.sum())


class OutputJournal:
    """The hashes of the files that one call of `predict` has written, kept in `directory` until that call finishes.

    A repeated call skips a file only if its content is listed, because another call may have written it meanwhile.
    """

    def __init__(self, directory: Path, call_key: str) -> None:
        self.path = directory / f"{_JOURNAL_PREFIX}{hashlib.sha256(call_key.encode()).hexdigest()[:16]}"
        self._entries = set(self.path.read_bytes().splitlines()) if self.path.is_file() else set()

    def contains_file(self, path: Path) -> bool:
        return bool(self._entries) and path.is_file() and self._format_entry(path.name, path) in self._entries

    @contextmanager
    def open_output(self, name: str) -> Iterator[Path]:
        """Yield a temporary path. It is listed before it replaces the file `name`, so no kill leaves that unlisted."""
        with atomic_write(self.path.with_name(name)) as temporary_path:
            yield temporary_path
            with self.path.open("ab") as file:  # The leading newline ends a line that a kill has truncated.
                file.write(b"\n" + self._format_entry(name, temporary_path))

    @staticmethod
    def _format_entry(name: str, content_path: Path) -> bytes:
        return f"{hash_file(content_path)} {name!a}".encode()
