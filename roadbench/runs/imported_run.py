"""Storage of scored external predictions as a run."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from roadbench._utils.filesystem import is_file_name
from roadbench.datasets.base import Benchmark
from roadbench.datasets.splits import hold_out_validation
from roadbench.errors import DatasetError, format_truncated_list
from roadbench.formats.pairing import GroundTruth, Pairs
from roadbench.graph import RoadGraph
from roadbench.metrics import Evaluation
from roadbench.metrics.alignment import load_graph_pair
from roadbench.plugin import Dataset, Registry, Splits, Tile, installed
from roadbench.runs.config import build_dataset_record, get_dataset_metadata
from roadbench.runs.directory import lock_run_directory
from roadbench.runs.record import RECORD_FILE, DatasetRecord, Imported, MethodRecord, Plan, Record, write_json_model
from roadbench.runs.storage import Graphs, save_results, save_tile_images

_MILLIMETRES_PER_METRE = 1000


@dataclass(frozen=True)
class TruthSource:
    """The origin of the true graphs. `dataset` is None if they are plain files; `unclipped` is as in `Pairs`."""

    name: str
    ground_truth: GroundTruth
    dataset: Dataset | None
    data_dir: Path | None
    unclipped: Pairs | None = None


def save_imported_run(
    directory: Path,
    method_name: str,
    evaluations: Sequence[Evaluation],
    source: TruthSource,
    origin: Imported,
    registry: Registry | None = None,
) -> Record:
    """Store `evaluations` as a run. The first must be under ``standard``, and all must have their `graphs`."""
    registry, pairs = registry or installed(), evaluations[0].graphs
    if invalid_ids := [repr(tile_id) for tile_id in pairs if not is_file_name(tile_id)]:
        raise DatasetError(f"These tile ids cannot be used as file names: {format_truncated_list(invalid_ids)}.")
    truths, proposals = _unzip_pairs(pairs)
    unclipped_pairs = evaluations[-1].graphs
    if (unclipped := source.unclipped) is not None and len(evaluations) == 1:  # For rescoring under other protocols.
        unclipped_pairs = {
            tile_id: load_graph_pair(truth, unclipped.proposals.get(tile_id, RoadGraph()), None)
            for tile_id, truth in unclipped.truths.items()
        }
    test_tiles, dataset_record = _describe_dataset(source, truths, registry)
    version = f"imported-{_hash_graphs(proposals)}"
    method_record = MethodRecord(name=method_name, version=version, preset="imported", settings={}, changes={})
    plan = Plan(method=method_record, dataset=dataset_record, seed=0, budget_s=None, weights_from=None)
    with lock_run_directory(directory, plan):
        save_tile_images(directory, test_tiles, proposals)
        results = save_results(directory, (truths, proposals), _unzip_pairs(unclipped_pairs), evaluations, registry)
        record = Record(**dict(plan), **results, weights_sha256=None, hardware=None, cost=None, imported=origin)
        write_json_model(directory / RECORD_FILE, record)
    return record


def _unzip_pairs(pairs: Mapping[str, tuple[RoadGraph, RoadGraph]]) -> tuple[Graphs, Graphs]:
    truths, proposals = ({tile_id: pair[index] for tile_id, pair in pairs.items()} for index in range(2))
    return truths, proposals


def _describe_dataset(source: TruthSource, truths: Graphs, registry: Registry) -> tuple[Sequence[Tile], DatasetRecord]:
    """Return the test tiles and the dataset's record.

    If a method can be run on the dataset, the fingerprint is that of such runs, so they are ranked together.
    Otherwise, as when it lacks imagery, no tile is returned and the fingerprint is a hash of `truths`.
    """
    version, metadata = "", {"settings": dict[str, object]()}
    if (dataset := source.dataset) is not None:
        version = registry.datasets[source.name].version
        splits = _load_available_splits(dataset, source.data_dir)
        if splits is not None and {tile.id for tile in splits.test} == truths.keys():
            return splits.test, build_dataset_record(source.name, version, dataset, splits)
        metadata = get_dataset_metadata(dataset, list(truths))
    return [], DatasetRecord(
        name=source.name,
        version=version,
        fingerprint=_hash_graphs(truths),
        subset=source.ground_truth.subset,
        notes=[*source.ground_truth.notes, "Known by its test labels alone."],
        pixel_size_m=source.ground_truth.pixel_size_m,
        split={"train": [], "validation": [], "test": list(truths)},
        **metadata,  # type: ignore[arg-type]
    )


def _load_available_splits(dataset: Dataset, data_dir: Path | None) -> Splits | None:
    """Load the splits as a run would, without downloading. Return None if no method could run on them.

    Any other error, such as a leak or a damaged file, propagates.
    """
    dataset.confirm = lambda question: False
    if isinstance(dataset, Benchmark):
        try:
            sources = dataset.find_sources(data_dir)  # It only locates the imagery; `build_splits` reads and checks it.
        except DatasetError:
            return None
        splits = dataset.build_splits(sources)
    else:
        splits = dataset.load(data_dir)
    if splits.validation or not splits.train:
        return splits
    return hold_out_validation(splits) if len(splits.train) > 1 else None


def _hash_graphs(graphs: Graphs) -> str:
    """Hash the tile ids and the segments, rounded to millimetres."""
    digest = hashlib.sha256()
    for tile_id in sorted(graphs):
        segments_mm = np.rint(graphs[tile_id].segments * _MILLIMETRES_PER_METRE).astype("<i8")
        digest.update(ascii(tile_id).encode() + segments_mm.tobytes())
    return digest.hexdigest()[:16]
