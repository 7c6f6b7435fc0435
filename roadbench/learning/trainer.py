"""The training loop of all supervised methods."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any

import torch
from torch import distributed, nn

from roadbench._utils.progress import show_training_progress
from roadbench._utils.typing import Pixels
from roadbench.errors import MethodError
from roadbench.learning.checkpoint import Checkpoint, TrainingState
from roadbench.learning.data import Batches
from roadbench.learning.loader import Tensors, get_worker_count, load_batches
from roadbench.learning.mean_teacher import Teacher
from roadbench.learning.schedule import History, Schedule
from roadbench.learning.settings import SupervisedSettings
from roadbench.learning.step import Losses, TrainingStep
from roadbench.plugin import Context

_LOG_INTERVAL_STEPS = 10


def fit(
    network: nn.Module,
    batches: Batches,
    losses: Losses,
    validate: Callable[[], float],
    settings: SupervisedSettings,
    context: Context,
    precision: str,
    teacher: Teacher | None = None,
    *,
    query_labels: Sequence[str] = (),
    draw_overlays: Callable[[], Mapping[str, Pixels]] | None = None,
) -> History:
    """Train a network in place, resuming from the checkpoint in ``context.checkpoints`` if there is one.

    Under torch.distributed each process takes its own batches. Rank 0 measures progress, validates and saves.

    Parameters
    ----------
    network
        A module on ``context.device`` that maps images to named tensors.
    batches
        The training data.
    losses
        Maps the network's outputs and the batch to named terms, whose sum is minimized.
    validate
        Returns validation APLS for the history. Its time counts against the budget, and is limited to about a tenth.
    settings
        The schedule, optimizer and augmentation.
    context
        The device, seed, budget and output directory.
    precision
        ``fp32``, ``bf16`` or ``fp16``.
    teacher
        Occludes the network's input, and adds a consistency term.
    query_labels
        The labels that the network takes as keyword arguments, after the images.
    draw_overlays
        Returns pictures of the last validation by name, for ``context.tracker``.

    Returns
    -------
    list of dict
        A row of mean loss terms, with the time and operations so far, for every ten steps, and for every validation.
    """
    device = torch.device(context.device)
    queries = {name: torch.from_numpy(batches[0][name]) for name in query_labels}
    take_step = TrainingStep(network, losses, settings, device, precision, teacher, queries)
    rank, process_count = (distributed.get_rank(), distributed.get_world_size()) if take_step.is_distributed else (0, 1)
    checkpoint = Checkpoint(None if rank else context.checkpoints, "network", settings.checkpoint_s)
    stored = _broadcast_from_rank_zero(checkpoint.load(), process_count)
    step = first_step = int(stored["history"][-1]["step"]) if stored else 0
    # Creating the loader draws a random number, so it must precede restoring the generator.
    loader = load_batches(batches, device, step * process_count + rank, process_count, get_worker_count(device))
    components: dict[str, Any] = {"network": network} | ({"teacher": teacher} if teacher else {})
    components |= {"scaler": take_step.scaler} if take_step.scaler.is_enabled() else {}
    schedule = Schedule.create(settings.steps, settings.default_steps, context.budget_s, context.budget_flop)
    state = TrainingState(components, take_step.optimizer, schedule, with_rng=True)
    state.restore(stored)
    schedule = state.schedule
    if rank:
        torch.manual_seed(hash((context.seed, step, rank)))

    pending_terms: list[Tensors] = []
    progress = _broadcast_from_rank_zero(schedule.progress(step), process_count)
    with closing(loader), show_training_progress(hidden=rank > 0) as show_progress:
        network.train()
        while progress < 1:
            step += 1
            with schedule.pause() if step - first_step <= take_step.warmup_step_count else nullcontext():
                pending_terms.append(take_step(next(loader), step, progress))
            schedule.spent_flop += process_count * take_step.get_flop(progress)
            progress = _broadcast_from_rank_zero(min(schedule.progress(step), 1.0), process_count)
            should_validate = not rank and schedule.is_time_to_validate(progress, settings.validations)
            if step % _LOG_INTERVAL_STEPS and progress < 1 and not should_validate:
                continue
            mean_terms = _average_terms(pending_terms, step)
            pending_terms.clear()
            row = {"step": step, "seconds": schedule.elapsed_s, "loss": sum(mean_terms.values()), **mean_terms}
            row["flop"] = schedule.spent_flop
            if should_validate:
                row["validation_apls"] = schedule.validate(validate, progress, settings.validations)
                network.train()
            state.history.append(row)
            if context.tracker is not None and not rank:
                context.tracker.log(_name_tracked_values(row), step)
                if should_validate and draw_overlays:
                    context.tracker.log_images(draw_overlays(), step)
            show_progress(progress, row)
            checkpoint.save(state.to_dict, force=progress >= 1)
    for buffer in network.buffers() if process_count > 1 else ():  # The last batch updated each rank's statistics.
        distributed.broadcast(buffer, 0)
    return state.history


def _name_tracked_values(row: Mapping[str, float]) -> dict[str, float]:
    """Return the values of a history row as ``train/NAME`` and ``validation/apls``."""
    return {
        "validation/apls" if name == "validation_apls" else f"train/{name}": value
        for name, value in row.items()
        if name != "step"
    }


def _average_terms(step_terms: list[Tensors], step: int) -> dict[str, float]:
    """Average each loss term over steps. This is the loop's only wait for the device."""
    means = torch.stack([torch.stack(list(terms.values())) for terms in step_terms]).mean(dim=0).tolist()
    if not math.isfinite(sum(means)):
        raise MethodError(f"The loss became NaN by step {step}. Lower learning_rate, or --set precision=fp32.")
    return dict(zip(step_terms[0], means, strict=True))


def _broadcast_from_rank_zero(value: Any, process_count: int) -> Any:
    """Return rank 0's `value` in every process. It travels through the CPU, so no GPU waits."""
    values = [value]
    if process_count > 1:
        distributed.broadcast_object_list(values, device=torch.device("cpu"))
    return values[0]
