"""The data files of a run: weights, graphs, per-tile scores and images. `record` defines its JSON files."""

import hashlib
import logging
import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import numpy as safetensors

from roadbench._utils.destinations import UNCLIPPED_PREFIX as UNCLIPPED_PREFIX
from roadbench._utils.filesystem import PathLike, atomic_write, hash_file, is_file_name, list_visible_files
from roadbench._utils.progress import track_progress
from roadbench.errors import RunError, format_exception, format_truncated_list
from roadbench.formats import write_graph
from roadbench.formats.score_tables import write_scores
from roadbench.graph import RoadGraph
from roadbench.metrics import Evaluation, Protocol, get_protocol
from roadbench.metrics.alignment import align_graphs
from roadbench.plotting.overlay import save_overlay, save_thumbnail
from roadbench.plugin import Method, Registry, Tile
from roadbench.plugin.method import CHECKPOINT_DIRECTORY
from roadbench.runs.record import PLUGIN_PREFIX, DatasetRecord, MetricRecord, Record, get_scores_filename

WEIGHTS_FILE = "weights.safetensors"
TRUTH_DIRECTORY = "truth"
PREDICTION_DIRECTORY = "predictions"
IMAGE_DIRECTORY = "images"
OVERLAY_DIRECTORY = "overlays"

Graphs = Mapping[str, RoadGraph]
State = Mapping[str, NDArray[Any]]


def get_run_directory(run: PathLike) -> Path:
    """Return the directory of `run`, which is that directory or its record file."""
    return Path(run).parent if Path(run).is_file() else Path(run)


def hash_entry(path: Path) -> str:
    """Return the SHA-256 of a file, or of the names and hashes of the files under a directory, except hidden ones."""
    if not path.is_dir():
        return hash_file(path)
    files = (file for directory, _, _ in path.walk() for file in list_visible_files(directory))
    lines = sorted(f"{hash_file(file)}  {file.relative_to(path).as_posix()}\n" for file in files)
    return hashlib.sha256("".join(lines).encode(errors="surrogateescape")).hexdigest()


def _hash_run_files(directory: Path) -> dict[str, str]:
    """Return `Record.file_sha256` for a run directory that is complete except for its record."""
    paths = (path for path in sorted(directory.iterdir()) if path.name != CHECKPOINT_DIRECTORY and path.exists())
    return {path.name: hash_entry(path) for path in paths if is_file_name(path.name)}


def get_graph_paths(
    directory: Path, tile_ids: Sequence[str], protocol: Protocol
) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the absolute paths of the truths that `protocol` scores in a run, and of the predictions, by tile id."""
    if invalid_ids := [repr(tile_id) for tile_id in tile_ids if not is_file_name(tile_id)]:
        raise RunError(
            f"The record in {directory} has tile ids that are not valid file names: "
            f"{format_truncated_list(invalid_ids)}. Restore the record."
        )

    def list_paths(name: str) -> dict[str, Path]:
        if protocol.is_legacy and (directory / (UNCLIPPED_PREFIX + name)).is_dir():
            name = UNCLIPPED_PREFIX + name
        return {tile_id: directory.absolute() / name / f"{tile_id}.json" for tile_id in tile_ids}

    return list_paths(TRUTH_DIRECTORY), list_paths(PREDICTION_DIRECTORY)


def serialize_state(method: Method) -> bytes:
    """Return `method.state()` in the safetensors format."""
    return serialize_arrays(method.state())


def serialize_arrays(arrays: State) -> bytes:
    """Return `arrays` in the safetensors format."""
    # safetensors copies each array's buffer and ignores its strides, so arrays must be C-contiguous.
    return safetensors.save({name: np.asarray(array, order="C") for name, array in arrays.items()})


def save_weights(method: Method, directory: Path) -> str:
    """Write the state of `method` to `WEIGHTS_FILE`, and return the file's SHA-256."""
    content = serialize_state(method)
    with atomic_write(directory / WEIGHTS_FILE) as temporary_path:
        temporary_path.write_bytes(content)
    return hashlib.sha256(content).hexdigest()


def check_has_weights(run: PathLike, record: Record) -> None:
    """Raise `RunError` if `record`, that of `run`, is imported."""
    if record.imported:
        raise RunError(f"The run {run} contains imported predictions and has no weights.")


def load_weights(run: PathLike, record: Record) -> State:
    """Read the weights of `run`, a directory or its record file, and verify them against the hash in `record`."""
    check_has_weights(run, record)
    path = get_run_directory(run) / WEIGHTS_FILE
    if not path.is_file():
        raise RunError(f"{path} is missing. Copy the whole run directory, or retrain.")
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != record.weights_sha256:
        raise RunError(f"{path} does not match the hash in its record. Copy it again, or retrain.")
    return safetensors.load(content)


def list_training_files(directory: Path) -> list[Path]:
    """List the weights and checkpoint files from which training can resume."""
    candidates = (directory / WEIGHTS_FILE, *(directory / CHECKPOINT_DIRECTORY).glob("*"))
    return [path for path in candidates if path.exists()]


def get_dataset_protocol(dataset: DatasetRecord, protocol: str | Protocol) -> Protocol:
    """Return `protocol` as it applies to a run's graphs: in the dataset's pixel grid, if it measures in pixels."""
    return get_protocol(protocol).with_pixel_grid(dataset.pixel_size_m, dataset.window_px)


def save_results(
    directory: Path,
    graphs: tuple[Graphs, Graphs],
    unclipped_graphs: tuple[Graphs, Graphs],
    evaluations: Sequence[Evaluation],
    registry: Registry,
) -> dict[str, Any]:
    """Write the graphs and per-tile scores, including plugin metrics, and return the matching fields of `Record`.

    `graphs` are the (truths, proposals) of ``standard``, the protocol of ``evaluations[0]``, and `unclipped_graphs`
    those of the other protocols. Call this last: the fields include the hashes of all files in `directory`.
    """
    (truths, proposals), (standard, *other_evaluations) = graphs, evaluations
    metrics, standard_rows = {}, {tile_id: dict(row) for tile_id, row in standard.rows.items()}
    for name in sorted(registry.metrics):
        metrics[name], scores = compute_plugin_metric(registry, name, truths, proposals)
        for tile_id, score in scores.items():
            standard_rows[tile_id][PLUGIN_PREFIX + name] = score
    tables = {"standard": standard_rows} | {other.summary.protocol: other.rows for other in other_evaluations}
    for protocol, rows in tables.items():
        keyed_rows: dict[tuple[str, ...], dict[str, float]] = {(tile_id,): row for tile_id, row in rows.items()}
        write_scores(directory / get_scores_filename(protocol), ["tile"], keyed_rows)
    for name, default, unclipped in zip((TRUTH_DIRECTORY, PREDICTION_DIRECTORY), graphs, unclipped_graphs, strict=True):
        _save_graphs(directory / name, default, truths)
        if unclipped != default:
            _save_graphs(directory / (UNCLIPPED_PREFIX + name), unclipped, truths)
    return {
        **vars(standard.summary),
        "file_sha256": _hash_run_files(directory),
        "other_protocols": [vars(other.summary) for other in other_evaluations],
        "metrics": metrics,
        "roadbench_version": version("roadbench"),
        "created": datetime.now(UTC).replace(microsecond=0),
    }


def _save_graphs(directory: Path, graphs: Graphs, truths: Graphs) -> None:
    """Write each graph in the frame of its tile's truth."""
    for tile_id, truth in truths.items():
        graph = graphs[tile_id] if truth.georeference is None else graphs[tile_id].to_frame(truth.georeference)
        write_graph(graph, directory / f"{tile_id}.json")


def compute_plugin_metric(
    registry: Registry, name: str, truths: Graphs, proposals: Graphs
) -> tuple[MetricRecord, dict[str, float]]:
    """Return a plugin metric's record and per-tile scores. An error on any tile is recorded in place of all scores."""
    metric_version = registry.metrics[name].version
    try:
        metric = registry.metric(name)
        scores = {tile_id: float(metric(*align_graphs(truth, proposals[tile_id]))) for tile_id, truth in truths.items()}
        defined_scores = [score for score in scores.values() if not math.isnan(score)]
        if invalid_scores := [score for score in defined_scores if not 0 <= score <= 1]:
            raise ValueError(f"a score must be in 0..1; got {invalid_scores[0]:g}")
    except (Exception, SystemExit) as error:
        logging.getLogger("roadbench").warning("The metric %r failed (%s).", name, format_exception(error))
        return MetricRecord(version=metric_version, score=None, error=format_exception(error)), {}
    mean_score = math.fsum(defined_scores) / len(defined_scores) if defined_scores else None
    return MetricRecord(version=metric_version, score=mean_score), scores


def save_tile_images(directory: Path, tiles: Sequence[Tile], proposals: Graphs) -> None:
    """Write each tile's image for the HTML report, and an overlay of its truth and proposal."""
    for tile in track_progress(tiles, "Drawing overlays", len(tiles)):
        image, filename = tile.image, f"{tile.id}.jpg"
        save_thumbnail(directory / IMAGE_DIRECTORY / filename, image, tile.pixel_size_m)
        save_overlay(directory / OVERLAY_DIRECTORY / filename, image, tile.pixel_size_m, proposals[tile.id], tile.graph)
