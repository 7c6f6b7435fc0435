"""Evaluation of prediction files: pairing with the truth, scoring, and writing the results.

The plugin registry, pydantic and matplotlib are imported only if a dataset or an output run needs them.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from roadbench._utils.destinations import RECORD_FILE, UNCLIPPED_PREFIX, check_destination
from roadbench._utils.filesystem import PathLike
from roadbench.errors import DatasetError, FormatError, ProtocolError, format_truncated_list, format_unknown_name
from roadbench.formats import PairOptions, ReadOptions
from roadbench.formats.map_alignment import ROLES
from roadbench.formats.pairing import GroundTruth, Pairs, pair_files
from roadbench.formats.score_tables import write_scores
from roadbench.graph.clipping import Box
from roadbench.graph.reading import count_skipped, measure_outside_footprint, summarize_readings
from roadbench.metrics import Evaluation, Protocol, Summary, get_protocol
from roadbench.metrics.alignment import build_hints
from roadbench.metrics.evaluation import evaluate_protocols
from roadbench.metrics.explain import TileExplanations, explain_tiles, get_explainable_protocol

if TYPE_CHECKING:
    from roadbench.plugin import Dataset, Registry
    from roadbench.runs.record import Record

_SCORE_HEADER_BYTES = 64


@dataclass(frozen=True)
class EvaluationResult:
    """The result of `evaluate_predictions`.

    Attributes
    ----------
    evaluations
        The per-tile scores and the summary by protocol name, in the requested order.
    missing
        The tiles that have no prediction and were scored as empty.
    unused
        The predictions that have no truth and were not scored.
    subset, notes
        As in `Splits`; False and empty unless the truth is a dataset.
    record
        The record of the imported run, or None without `out`.
    coordinates, skipped
        For ``truth`` and ``proposal``: a line that says how the files were read, and the number of features that
        were left out, by reason.
    explanations
        The split of the lost APLS among kinds of error, or None without `explain`.
    outside_footprint
        The ``length_m`` of the truth that the predictions' footprints left out, and its ``fraction``.
    """

    evaluations: dict[str, Evaluation]
    missing: list[str]
    unused: list[str]
    subset: bool
    notes: tuple[str, ...]
    record: "Record | None"
    coordinates: dict[str, str]
    skipped: dict[str, dict[str, int]]
    explanations: TileExplanations | None
    outside_footprint: dict[str, float]

    @property
    def summaries(self) -> list[Summary]:
        """The summary of each protocol, in the requested order."""
        return [evaluation.summary for evaluation in self.evaluations.values()]


def evaluate_predictions(
    truth: PathLike,
    proposal: PathLike,
    *,
    protocols: Sequence[str] | None = None,
    metrics: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    missing: Literal["error", "empty"] = "error",
    data_dir: PathLike | None = None,
    confirm: Callable[[str], bool] | None = None,
    frame: str | None = None,
    images: PathLike | None = None,
    pixel_size_m: float | None = None,
    options: ReadOptions | PairOptions | None = None,
    window_px: Box | None = None,
    explain: bool = False,
    per_tile: PathLike | None = None,
    out: PathLike | None = None,
    name: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    registry: "Registry | None" = None,
) -> EvaluationResult:
    """Pair prediction files with their truth, check their frame, and score them, as ``roadbench evaluate`` does.

    One read of each graph serves all protocols and the stored run.

    Parameters
    ----------
    truth
        A graph file, a directory of them, or a dataset's name. An existing path takes precedence, unless
        `data_dir` or a dataset setting is given.
    proposal
        A graph file, or a directory of them. Tiles are paired by name.
    protocols
        Protocol names; by default ``standard``, and the dataset's protocol unless `metrics` or a constant is given.
    metrics
        A subset of ``apls``, ``topo``, ``junction`` and ``geo``; by default all metrics of each protocol.
    settings
        Protocol constants such as ``apls.seed``, and the dataset's settings as ``dataset.NAME``.
    missing
        Whether a tile without a prediction is an error, or is scored as an empty graph.
    data_dir
        The dataset's directory.
    confirm
        Receives a prompt and returns whether to download test tiles; by default nothing is downloaded.
    frame
        The predictions' frame, such as ``flipped=400``; by default the one that their layout implies, which is checked.
    images
        The GeoTIFFs that define the tiles' pixels and bounds.
    pixel_size_m
        The pixel size of files that state none; by default that of the other side or the dataset, or 1.
    options
        The layer, filter, mask values, threshold or band that select the roads: for both sides, or by side.
    window_px
        The (left, top, right, bottom) that protocols in pixels score; by default the dataset's, or no limit.
    explain
        Whether to split the APLS that ``standard`` loses among kinds of error.
    per_tile
        A CSV file for the scores of every tile.
    out
        A directory in which to store the result as an imported run.
    name
        The method's name in that run; by default the detected project, or the stem of `proposal`.
    jobs
        The maximum number of processes; by default one per core.
    scheduler
        The address of a Dask scheduler to use instead. Its workers must see the same files.
    registry
        The registry of datasets and plugin metrics; by default that of the installed plugins.

    Returns
    -------
    EvaluationResult
        The scores under each protocol, the unpaired tiles, and the record of the stored run.
    """
    truth, proposal = Path(truth), Path(proposal)
    data_dir, images, per_tile, out = (None if p is None else Path(p) for p in (data_dir, images, per_tile, out))
    _validate_outputs(per_tile, out, (truth, proposal, data_dir))
    if scheduler is not None:  # Dask workers have other working directories.
        proposal, data_dir, images = proposal.resolve(), data_dir and data_dir.resolve(), images and images.resolve()

    settings = settings or {}
    constants = {key: value for key, value in settings.items() if not key.startswith("dataset.")}
    dataset = _open_truth_dataset(truth, data_dir, settings, confirm, registry)
    ground_truth = GroundTruth({}) if dataset is None else dataset.load_ground_truth(data_dir)
    dataset_protocol = dataset.protocol if dataset is not None and not (metrics or constants) else None
    requested_protocols = resolve_protocols(
        protocols or ["standard", dataset_protocol or "standard"],
        constants,
        pixel_size_m if dataset is None else pixel_size_m or ground_truth.pixel_size_m,
        window_px,
        default_window_px=None if dataset is None else dataset.window_px,
    )
    if metrics:
        requested_protocols = [protocol.select_metrics(*metrics) for protocol in requested_protocols]
    explained = None
    if explain:
        explained = get_explainable_protocol(min(requested_protocols, key=lambda protocol: protocol.is_legacy))
    labels = ground_truth if dataset is not None else truth.resolve() if scheduler else truth
    hints = build_hints(requested_protocols)
    pair_paths = partial(
        pair_files, pixel_size_m=pixel_size_m, frame=frame, images=images, options=options, hints=hints
    )
    pairs = pair_paths(labels, proposal)
    if isinstance(labels, Path):
        unclipped_paths = _find_unclipped_directory(labels), _find_unclipped_directory(proposal)
        if unclipped_paths != (labels, proposal):
            pairs = replace(pairs, unclipped=pair_paths(*unclipped_paths))
    missing_tiles = sorted(pairs.truths.keys() - pairs.proposals.keys())
    if missing_tiles and pairs.unused and missing != "empty":
        raise DatasetError(
            f"No prediction for {len(missing_tiles)} of {len(pairs.truths)} tiles: "
            f"{format_truncated_list(missing_tiles)}. These predictions match no tile: "
            f"{format_truncated_list(pairs.unused)}. Rename them if they are of those tiles; otherwise pass "
            "--missing empty (in Python, missing='empty') to score the tiles as empty."
        )

    scored_protocols = requested_protocols if out is None else _get_run_protocols(requested_protocols)
    keep_graphs = explain or out is not None
    score = partial(evaluate_protocols, missing=missing, jobs=jobs, scheduler=scheduler, keep_graphs=keep_graphs)
    all_evaluations = _score_pairs(score, pairs, scored_protocols)
    by_protocol = {evaluation.summary.protocol: evaluation for evaluation in all_evaluations}
    evaluations = {protocol.name: by_protocol[protocol.name] for protocol in requested_protocols}
    explanations = None
    if explained is not None:
        explanations = explain_tiles(evaluations[explained.name].graphs, explained, jobs=jobs, scheduler=scheduler)
    if per_tile is not None:
        _write_per_tile_scores(per_tile, evaluations, explanations)
    reading_pairs = [pair for tile_id, pair in all_evaluations[0].readings.items() if tile_id in pairs.proposals]
    readings = {role: [item for pair in reading_pairs if (item := pair[index])] for index, role in enumerate(ROLES)}
    coordinates, record = {role: summarize_readings(readings[role]) for role in ROLES}, None
    if out is not None:
        from roadbench.runs.imported_run import TruthSource, save_imported_run
        from roadbench.runs.record import Imported

        dataset_name = truth.resolve().stem if dataset is None else str(truth)
        source = TruthSource(dataset_name, ground_truth, dataset, data_dir, pairs.unclipped)
        origin = Imported(project=pairs.project, frame=pairs.frame, missing=missing_tiles, coordinates=coordinates)
        method_name = name or pairs.project or proposal.resolve().stem
        record = save_imported_run(out, method_name, all_evaluations, source, origin, registry)
    skipped = {role: count_skipped(readings[role]) for role in ROLES}
    return EvaluationResult(
        evaluations, missing_tiles, pairs.unused, ground_truth.subset, ground_truth.notes, record, coordinates, skipped,
        explanations, measure_outside_footprint(readings["truth"]),
    )  # fmt: skip


def resolve_protocols(
    names: Iterable[str],
    constants: Mapping[str, Any],
    pixel_size_m: float | None,
    window_px: Box | None,
    default_window_px: Box | None = None,
) -> list[Protocol]:
    """Return the distinct protocols of `names` with `constants` applied, and the pixel grid for those in pixels."""
    protocols = [get_protocol(name, constants) for name in dict.fromkeys(names)]
    if window_px is not None and all(protocol.frame != "pixels" for protocol in protocols):
        raise ProtocolError(f"window_px={window_px} (--window) applies only to the protocols vecroad and roadtracer.")
    return [protocol.with_pixel_grid(pixel_size_m, window_px or default_window_px) for protocol in protocols]


def _find_unclipped_directory(path: Path) -> Path:
    """Return the graphs that legacy protocols score in place of `path` if it is part of a run, or else `path`."""
    run_directory, name = path.resolve().parent, path.resolve().name
    unclipped_path = run_directory / (UNCLIPPED_PREFIX + name)
    return unclipped_path if unclipped_path.is_dir() and (run_directory / RECORD_FILE).is_file() else path


def _score_pairs(score: Callable[..., list[Evaluation]], pairs: Pairs, protocols: list[Protocol]) -> list[Evaluation]:
    """Call `score` for `protocols`, in order. Legacy protocols score the unclipped truth, if there is one."""
    legacy_protocols = [protocol for protocol in protocols if protocol.is_legacy and pairs.unclipped]
    other_protocols = [protocol for protocol in protocols if protocol not in legacy_protocols]
    evaluations: dict[Protocol, Evaluation] = {}
    for group, group_pairs in ((other_protocols, pairs), (legacy_protocols, pairs.unclipped or pairs)):
        if group:
            evaluations |= dict(zip(group, score(group_pairs.truths, group_pairs.proposals, group), strict=True))
    return [evaluations[protocol] for protocol in protocols]


def _validate_outputs(per_tile: Path | None, out: Path | None, input_paths: Sequence[Path | None]) -> None:
    if per_tile is not None:
        if per_tile.suffix.lower() != ".csv":
            raise FormatError(f"--per-tile must end in .csv; got {per_tile}.")
        if out is not None and per_tile.resolve().is_relative_to(out.resolve()):
            raise FormatError(f"--per-tile {per_tile} is inside --out {out}, which gets its own scores.csv. Omit it.")
        # Scores that an earlier call wrote into an input directory are not an input.
        if per_tile.is_file() and _is_score_table(per_tile):
            input_paths = [path for path in input_paths if path is not None and not path.is_dir()]
        check_destination(per_tile, input_paths, overwrite=True)
    if out is not None:
        from roadbench.runs.directory import check_run_directory

        check_run_directory(out)


def _is_score_table(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_SCORE_HEADER_BYTES).startswith((b"tile,apls,", b"tile,protocol,apls,"))
    return False


def _open_truth_dataset(
    truth: Path,
    data_dir: Path | None,
    settings: Mapping[str, Any],
    confirm: Callable[[str], bool] | None,
    registry: "Registry | None",
) -> "Dataset | None":
    """Instantiate the dataset that `truth` names, or return None if `truth` is a path."""
    has_dataset_options = data_dir is not None or any(key.startswith("dataset.") for key in settings)
    if truth.exists() and not has_dataset_options:
        return None
    from roadbench.datasets.loading import open_dataset
    from roadbench.plugin import installed
    from roadbench.runs.config import split_settings

    registry, name = registry or installed(), str(truth)
    if name not in registry.datasets and not has_dataset_options:
        raise FormatError(f"truth={truth} does not exist. {format_unknown_name('dataset', name, registry.datasets)}")
    dataset = open_dataset(registry, name, split_settings(settings)[1], confirm)
    # The default `Dataset.truth` calls `load`, and so does the fingerprint of an imported run.
    dataset.load = cache(dataset.load)  # type: ignore[method-assign]
    return dataset


def _get_run_protocols(protocols: Sequence[Protocol]) -> list[Protocol]:
    """Check that `protocols` can be stored in a run, and return them preceded by ``standard``."""
    for protocol in protocols:
        default = get_protocol(protocol.name)
        if protocol.metrics != default.metrics:
            raise ProtocolError(
                f"A stored run needs all metrics of {protocol.name!r} ({', '.join(default.metrics)}); "
                f"got {', '.join(protocol.metrics)}. Omit --metric or --out."
            )
        if protocol.name == "standard" and protocol.signature != default.signature:
            raise ProtocolError(
                f"A stored run needs 'standard' unchanged; got {protocol.signature}. Omit --set or --out."
            )
    return [get_protocol("standard"), *(protocol for protocol in protocols if protocol.name != "standard")]


def _write_per_tile_scores(
    path: Path, evaluations: Mapping[str, Evaluation], explanations: TileExplanations | None
) -> None:
    key_columns = ["tile", "protocol"] if len(evaluations) > 1 else ["tile"]
    rows = {
        (tile_id, protocol)[: len(key_columns)]: row
        for protocol, evaluation in evaluations.items()
        for tile_id, row in evaluation.rows.items()
    }
    if explanations is not None:  # The columns are blank in the rows of legacy protocols.
        for key, row in rows.items():
            losses = explanations.rows[key[0]]
            is_explained = key[1:] in ((), ("standard",))
            rows[key] = row | (losses if is_explained else dict.fromkeys(losses, math.nan))
    write_scores(path, key_columns, rows)
