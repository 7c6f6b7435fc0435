"""The pipeline of one run: train, calibrate, predict, score and write the record."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from roadbench._utils.destinations import check_writable_directory
from roadbench._utils.filesystem import PathLike
from roadbench.errors import DatasetError, MethodError
from roadbench.metrics import evaluate
from roadbench.plugin import Context, Method, Registry, installed
from roadbench.plugin.method import CHECKPOINT_DIRECTORY
from roadbench.plugin.source_loader import is_file_target
from roadbench.runs import hardware, storage
from roadbench.runs.directory import (
    DEFAULT_RUNS_DIRECTORY,
    check_run_directory,
    find_or_create_run_directory,
    lock_run_directory,
)
from roadbench.runs.distributed import validate_process_count
from roadbench.runs.planning import is_trainable, resolve_run
from roadbench.runs.record import FAILURE_FILE, RECORD_FILE, Cost, Failure, Plan, Record, write_json_model
from roadbench.runs.resampling import predict_tiles
from roadbench.runs.run_data import RunData, load_run_data
from roadbench.runs.tracking import AccelerateTracker, open_tracker
from roadbench.runs.training import PROGRESS_FILE, TrainingProgress, train_or_resume, wrap_method_errors
from roadbench.runs.training_tiles import save_training_tiles

log = logging.getLogger("roadbench")

_FLOP_FACT = "train_flop"


def run(
    method: str | type[Method] | None = None,
    dataset: str | None = None,
    *,
    data_dir: PathLike | None = None,
    test_dataset: str | None = None,
    test_data_dir: PathLike | None = None,
    preset: str | None = None,
    budget_s: float | None = None,
    budget_flop: float | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    processes: int = 1,
    limit: int | None = None,
    confirm: Callable[[str], bool] | None = None,
    out: PathLike | None = None,
    weights: PathLike | None = None,
    init_from: PathLike | None = None,
    name: str | None = None,
    track: str | None = None,
    registry: Registry | None = None,
) -> tuple[Path, Record]:
    """Train a method, predict and score the test tiles, and store the results.

    Repeating an interrupted call resumes it from its last checkpoint.

    Parameters
    ----------
    method
        An installed method's name, ``FILE.py:Class``, or a subclass of `Method`. By default the method of `weights` or
        `init_from`.
    dataset
        An installed dataset's name. It may be omitted if `weights` and `test_dataset` are given; the stored thresholds
        are then used.
    data_dir
        The dataset's directory.
    test_dataset, test_data_dir
        Another dataset, whose test split replaces that of `dataset`. Its images are resampled to the model's scale.
    preset
        ``cpu``, ``gpu`` or ``paper``; by default ``cpu`` or ``gpu``, according to the device.
    budget_s
        The wall time for training. Schedules are scaled to it.
    budget_flop
        The floating-point operations for training, in place of `budget_s`.
    seed
        The random seed; by default 0.
    settings
        The method's settings by name, and the datasets' as ``dataset.NAME`` and ``test_dataset.NAME``.
    device
        ``auto``, ``cpu``, ``cuda``, ``cuda:N`` or ``mps``.
    processes
        The number of GPUs, or of CPU processes, for data-parallel training.
    limit
        The maximum number of tiles per split.
    confirm
        Receives a prompt and returns whether to download data; by default nothing is downloaded.
    out
        The run directory; by default one under ``runs/``.
    weights
        A finished run of this method. Its weights, preset, seed and settings are reused, and training is skipped.
        `settings` must not change any of `Method.training_settings`. It may also be a checkpoint that was trained
        elsewhere, as a file or ``hf:OWNER/REPOSITORY/FILE``, which is used without calibration.
    init_from
        A finished run or a checkpoint, as in `weights`, from whose weights training starts. `settings` must not change
        any of `Method.architecture_settings`.
    name
        The run's label in leaderboards.
    track
        The name of one of accelerate's trackers, such as ``tensorboard``.
    registry
        The registry that resolves names; by default that of the installed plugins.

    Returns
    -------
    directory : Path
        The run directory.
    record : Record
        The content of its ``record.json``.
    """
    registry = registry or installed()
    if out is None:
        check_writable_directory(DEFAULT_RUNS_DIRECTORY)
    else:
        check_run_directory(Path(out))
    setup = resolve_run(
        method, dataset, registry=registry, device=device, data_dir=data_dir, test_dataset=test_dataset,
        test_data_dir=test_data_dir, preset=preset, budget_s=budget_s, budget_flop=budget_flop, seed=seed,
        settings=settings, processes=processes, limit=limit, confirm=confirm, weights=weights, init_from=init_from,
        name=name, track=track,
    )  # fmt: skip
    device, method_type = hardware.select_device(device), setup.method_type
    validate_process_count(method_type, device, processes)
    data = load_run_data(setup.training_source, setup.test_source, setup.reused, setup.parent)
    plan, splits = setup.build_plan(data), data.training_splits
    if setup.reused is None and splits and not splits.train and is_trainable(method_type):
        raise DatasetError(
            f"dataset={dataset!r} has no train tiles with data_dir={data_dir}, and {plan.method.name} needs them. "
            "Add a train directory, or score a trained run with --weights and --test-dataset."
        )
    _log_plan(plan, device)

    directory = find_or_create_run_directory(plan, splits) if out is None else Path(out)
    with (
        lock_run_directory(directory, plan, splits, remove_if_unused=out is None),
        _record_method_errors(plan, directory),
    ):
        stored_state = stored.read_state() if (stored := setup.reused or setup.parent) else None
        with open_tracker(track, directory, _get_tracked_configuration(plan)) as tracker:
            with wrap_method_errors("initialization"):
                context = Context(device, plan.seed, plan.budget_s, directory, plan.budget_flop, tracker)
                method_instance = method_type(setup.method_settings, context)
                if setup.reused is not None and stored_state is not None:
                    method_instance.load_state(stored_state)
            progress = TrainingProgress()
            if setup.reused is None and splits is not None:
                source = setup.spec.target if isinstance(method, str) and is_file_target(method) else method_type
                progress = train_or_resume(method_instance, source, splits, directory, processes, stored_state)
            record = _evaluate_and_save(plan, method_instance, data, directory, progress, tracker, registry)
    return directory, record


def _log_plan(plan: Plan, device: str) -> None:
    split_sizes = ", ".join(f"{len(tile_ids)} {split}" for split, tile_ids in plan.dataset.split.items())
    datasets = plan.get_training_dataset().get_display_name()
    datasets += f", tested on {plan.dataset.get_display_name()}" if plan.training_dataset else ""
    log.info(
        "%s on %s (%s tiles), preset %s, on %s.", plan.method.name, datasets, split_sizes, plan.method.preset, device
    )


def _get_tracked_configuration(plan: Plan) -> dict[str, str | int | float]:
    """Return the run's hyperparameters, as the scalars that every tracker accepts."""
    values = plan.method.settings | {
        "run": plan.name,
        "method": plan.method.name,
        "preset": plan.method.preset,
        "dataset": plan.get_training_dataset().get_display_name(),
        "test_dataset": plan.dataset.get_display_name(),
        "seed": plan.seed,
    }
    return {key: value if isinstance(value, int | float) else str(value) for key, value in values.items()}


@contextmanager
def _record_method_errors(plan: Plan, directory: Path) -> Iterator[None]:
    """Write a `MethodError` from the block to `FAILURE_FILE`, and re-raise it."""
    try:
        yield
    except MethodError as error:
        write_json_model(directory / FAILURE_FILE, Failure(**dict(plan), error=str(error)))
        raise


def _get_train_flop(plan: Plan, training_facts: Mapping[str, Any], final_facts: Mapping[str, Any]) -> float | None:
    """Return the operations that this run spent on training, or None if the method did not count any."""
    if plan.weights_from is not None:
        return None
    # A method that was restored from its weights has counted nothing, so the facts from training take precedence.
    if train_flop := training_facts.get(_FLOP_FACT) or final_facts.get(_FLOP_FACT):
        return float(train_flop)
    if plan.budget_flop is not None:
        log.warning("%s does not report %s, so it may have ignored budget_flop.", plan.method.name, _FLOP_FACT)
    return None


def _evaluate_and_save(
    plan: Plan,
    method: Method,
    data: RunData,
    directory: Path,
    progress: TrainingProgress,
    tracker: AccelerateTracker | None,
    registry: Registry,
) -> Record:
    """Calibrate the trained `method`, predict and score the test tiles, and write the results and the record."""
    durations_s: dict[str, float] = {}
    test_tiles = data.test_splits.test

    @contextmanager
    def measure_duration(cost_field: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        durations_s[cost_field] = round(time.perf_counter() - start_time, 3)

    with wrap_method_errors("calibration"):
        with measure_duration("calibrate_s"):
            if data.training_splits is not None and data.training_splits.validation:
                method.calibrate(data.training_splits.validation)
        weights_sha256, facts = storage.save_weights(method, directory), method.facts()
    train_flop = _get_train_flop(plan, progress.facts, facts)
    facts = {name: value for name, value in (progress.facts | facts).items() if name != _FLOP_FACT}
    with measure_duration("predict_s"):
        proposals = predict_tiles(method, test_tiles, plan.get_model_pixel_size_m())
    truths = {tile.id: tile.graph for tile in test_tiles}
    unclipped_truths = {tile.id: tile.unclipped_graph for tile in test_tiles}
    protocol_names = dict.fromkeys(("standard", data.protocol or "standard"))
    with measure_duration("score_s"):
        protocols = [storage.get_dataset_protocol(plan.dataset, name) for name in protocol_names]
        evaluations = [
            evaluate(unclipped_truths if protocol.is_legacy else truths, proposals, protocol) for protocol in protocols
        ]
    if tracker is not None:
        scores = evaluations[0].summary.scores
        step = max(tracker.last_step, steps if isinstance(steps := facts.get("steps"), int) else 0)
        tracker.log({f"test/{name}": score for name, score in scores.items() if score is not None}, step)
        tracker.close()  # Its files must be complete before they are hashed.
    storage.save_tile_images(directory, test_tiles, proposals)
    save_training_tiles(directory, data.training_tiles)
    record = Record(
        **{**dict(plan), "method": plan.method.model_copy(update={"facts": facts})},
        **storage.save_results(directory, (truths, proposals), (unclipped_truths, proposals), evaluations, registry),
        weights_sha256=weights_sha256,
        hardware=hardware.describe_hardware(method.context.device),
        cost=Cost(
            train_s=progress.seconds if progress.is_time_known and is_trainable(type(method)) else None,
            train_flop=train_flop,
            **durations_s,
            peak_memory_mb=max(hardware.get_peak_memory_mb(), progress.peak_memory_mb),
            peak_gpu_memory_mb=hardware.get_peak_gpu_memory_mb(method.context.device),
        ),
    )
    shutil.rmtree(directory / CHECKPOINT_DIRECTORY, ignore_errors=True)
    write_json_model(directory / RECORD_FILE, record)  # Its presence marks the run as finished.
    (directory / PROGRESS_FILE).unlink(missing_ok=True)
    return record
