"""Inference with a trained method on a user's raster files."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from roadbench._utils.destinations import check_destination
from roadbench._utils.filesystem import PathLike
from roadbench.errors import FormatError, RunError, SettingsError, format_truncated_list, format_unknown_name
from roadbench.formats.raster import RasterReader
from roadbench.formats.road_network import ROAD_SUFFIXES, check_road_format
from roadbench.graph import Georeference
from roadbench.plugin import Method, Registry
from roadbench.runs.prediction_images import PredictionImage, open_prediction_image
from roadbench.runs.prediction_outputs import ImageResult, OutputJournal, OutputWriter
from roadbench.runs.prediction_workers import open_method_pool, predict_on_workers
from roadbench.runs.trained_method import MethodFactory
from roadbench.runs.weights import Weights, open_weights

_logger = logging.getLogger("roadbench")


class _ImageKey(NamedTuple):
    """What identifies an image in the journal. The georeference can come from a sidecar file with its own mtime."""

    resolved_path: Path
    mtime_ns: int
    shape: tuple[int, int]
    georeference: Georeference | None


def predict(
    run: PathLike,
    images: Sequence[PathLike],
    out: PathLike,
    *,
    format: str = "geojson",
    probabilities: bool = False,
    pixel_size_m: float | None = None,
    bands: Sequence[int] | None = None,
    method: str | type[Method] | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    jobs: int = 1,
    scheduler: str | None = None,
    overwrite: bool = False,
    registry: Registry | None = None,
) -> list[Path]:
    """Predict the roads of each image, write ``NAME.FORMAT`` and ``NAME.overlay.jpg``, and log their length.

    Repeating an interrupted call predicts only the unfinished images.

    Parameters
    ----------
    run
        The directory of a finished run, or a published checkpoint.
    images
        Raster files with distinct stems.
    out
        The output directory.
    format
        ``geojson``, ``gpkg`` or ``osm``. Each road has ``u``, ``v``, ``length_m`` and ``confidence``.
    probabilities
        Whether to write the road probability too, as ``NAME.probabilities.tif``.
    pixel_size_m
        The images' pixel size; by default that of their georeference, or 1. A run on SpaceNet sees its chips as in
        training.
    bands
        The 1-based indices of the red, green and blue bands, for files that do not label them.
    method, settings, device, registry
        See `load_method`.
    jobs
        The number of processes that share the images, or the windows of a large one. They take the GPUs in turn.
    scheduler
        The address of a Dask scheduler whose workers do so instead.
    overwrite
        Whether to replace existing results in `out`. Inputs and the files of finished runs are never replaced.

    Returns
    -------
    list of Path
        The road files, in the order of `images`.
    """
    _validate_options(road_suffix := f".{format.lower()}", jobs, scheduler)
    weights, image_paths, out = open_weights(run, method, registry), [Path(image) for image in images], Path(out)
    open_image = partial(
        open_prediction_image,
        dataset_name=weights.dataset_name,
        run_pixel_size_m=weights.pixel_size_m,
        pixel_size_m=pixel_size_m,
        bands=bands,
    )
    image_keys = _validate_images(image_paths, pixel_size_m, open_image)
    writer = OutputWriter(road_suffix, probabilities)
    output_paths = {path: [out / name for name in writer.list_file_names(path)] for path in image_paths}
    for path, key in image_keys.items():
        check_road_format(output_paths[path][-1], key.georeference is not None)
    method_key = [weights.sha256, weights.settings, weights.spec.name, weights.spec.version, settings]
    journal = OutputJournal(out, ascii([*method_key, [tuple(key) for key in image_keys.values()], bands]))
    unfinished_paths = {
        path: [output_path for output_path in paths if not journal.contains_file(output_path)]
        for path, paths in output_paths.items()
    }
    check_destination([path for paths in unfinished_paths.values() for path in paths], image_paths, overwrite=overwrite)
    pixel_counts = {path: math.prod(image_keys[path].shape) for path in image_paths if unfinished_paths[path]}
    factory = _create_method_factory(weights, settings)

    def read_image(path: Path) -> PredictionImage:
        out.mkdir(parents=True, exist_ok=True)  # A large image is mapped to a temporary file there.
        with open_image(path) as reader:
            return PredictionImage(path, *reader.read_full_image(out), weights.pixel_size_m, reader.georeference)

    if skipped_count := len(image_paths) - len(pixel_counts):
        _logger.info("Resuming: %d of %d images are finished.", skipped_count, len(image_paths))
    if jobs == 1 and scheduler is None:
        trained_method = factory.create_method(device)
        _log_lengths(writer.write_predictions(trained_method, map(read_image, pixel_counts), journal.open_output))
    else:
        local_device = "auto" if scheduler is not None and device != "cpu" else device  # It may lack the workers' GPU.
        with open_method_pool(factory, device, jobs, scheduler) as pool:
            _log_lengths(
                predict_on_workers(pool, factory, local_device, pixel_counts, read_image, writer, journal.open_output)
            )
    journal.path.unlink(missing_ok=True)
    return [paths[-1] for paths in output_paths.values()]


def load_method(
    run: PathLike,
    method: str | type[Method] | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    registry: Registry | None = None,
) -> Method:
    """Load the trained method of a run.

    Parameters
    ----------
    run
        The directory of a finished run, or a published checkpoint: a file or ``hf:OWNER/REPOSITORY/FILE``.
    method
        A checkpoint's method, or ``FILE.py:Class`` or the class if the run's method is not installed.
    settings
        Overrides of the run's inference settings, such as ``views`` or ``threshold``. A change of one of
        `Method.training_settings` is refused.
    device
        ``auto``, ``cpu``, ``cuda``, ``cuda:N`` or ``mps``.
    registry
        The registry that resolves names; by default that of the installed plugins.

    Returns
    -------
    Method
        The method with its state loaded. If its version differs from the run's, a warning is logged.
    """
    return _create_method_factory(open_weights(run, method, registry), settings).create_method(device)


def _create_method_factory(weights: Weights, overrides: Mapping[str, Any] | None) -> MethodFactory:
    state, method_type = weights.read_state(), weights.method_type
    settings = method_type.settings_type.resolve(weights.merge_prediction_settings(overrides or {}), weights.spec.name)
    return MethodFactory(weights.spec, method_type, settings, state, weights.record.seed if weights.record else 0)


def _validate_options(road_suffix: str, jobs: int, scheduler: str | None) -> None:
    if road_suffix not in ROAD_SUFFIXES:
        raise FormatError(format_unknown_name("format", road_suffix[1:], (suffix[1:] for suffix in ROAD_SUFFIXES)))
    if jobs < 1:
        raise SettingsError(f"jobs must be at least 1; got {jobs}.")
    if jobs > 1 and scheduler is not None:
        raise SettingsError(f"jobs={jobs} cannot be combined with scheduler={scheduler!r}.")


def _validate_images(
    paths: Sequence[Path],
    pixel_size_m: float | None,
    open_image: Callable[[Path], AbstractContextManager[RasterReader]],
) -> dict[Path, _ImageKey]:
    """Open every image, so that an invalid one fails before inference starts."""
    if pixel_size_m is not None and not 0 < pixel_size_m < math.inf:
        raise FormatError(f"pixel_size_m must be finite and above 0; got {pixel_size_m}.")
    # Stems that differ only in case would share their outputs on a case-insensitive file system.
    if duplicates := [stem for stem, count in Counter(path.stem.casefold() for path in paths).items() if count > 1]:
        raise RunError(
            f"images has duplicate stems: {format_truncated_list(duplicates)}. Use a separate --out for each."
        )
    keys = {}
    for path in paths:
        with open_image(path) as reader:
            keys[path] = _ImageKey(path.resolve(), path.stat().st_mtime_ns, reader.shape, reader.georeference)
    return keys


def _log_lengths(results: Iterable[ImageResult]) -> None:
    """Consume `results`, and log the length of road in each image and in total."""
    lengths_m = []
    for path, length_m in results:
        lengths_m.append(length_m)
        if length_m:
            _logger.info("%s: %s of road.", path, _format_length(length_m))
        else:
            _logger.warning("%s: no roads were found.", path)
    if len(lengths_m) > 1:
        _logger.info("Found %s of road in %d images.", _format_length(sum(lengths_m)), len(lengths_m))


def _format_length(length_m: float) -> str:
    return f"{length_m:.0f} m" if length_m < 1000 else f"{length_m / 1000:,.2f} km"
