"""Sat2Graph's losses, for each encoding."""

from torch import Tensor
from torch.nn import functional as F

from roadbench.learning import Tensors, mask_loss

_PAPER_WEIGHTS = {"vertices": 1.0, "slots": 10.0, "vectors": 1000.0, "road": 0.1}
_PAPER_BACKGROUND_WEIGHT = 0.01
_DENSE_WEIGHTS = {"road": 1.0, "mask": 0.5, "vertices": 0.3, "slots": 1.0, "vectors": 3.0, "offsets": 0.5}
_VECTOR_HUBER_DELTA = 0.04  # 1 px.
_OFFSET_HUBER_DELTA_CELLS = 0.25


def compute_paper_losses(outputs: Tensors, batch: Tensors) -> Tensors:
    """Return the paper's weighted terms. Slots and vectors have little weight away from vertices."""
    weights = _PAPER_BACKGROUND_WEIGHT + (1 - _PAPER_BACKGROUND_WEIGHT) * batch["vertices"][:, None]
    terms = {name: mask_loss(outputs[name][:, 0], batch[name], with_dice=False) for name in ("vertices", "road")}
    terms["slots"] = F.binary_cross_entropy_with_logits(outputs["slots"], batch["slots"], weights)
    terms["vectors"] = (weights * (outputs["vectors"] - batch["vectors"]).square()).mean()
    return {name: weight * terms[name] for name, weight in _PAPER_WEIGHTS.items()}


def compute_dense_losses(outputs: Tensors, batch: Tensors) -> Tensors:
    """Return the weighted terms. Slots and offsets count near roads, and vectors in used slots."""
    terms = {name: mask_loss(outputs[name][:, 0], batch[name]) for name in ("road", "mask", "vertices")}
    is_supervised = batch["is_supervised"][:, None].float()
    slot_errors = F.binary_cross_entropy_with_logits(outputs["slots"], batch["slots"], reduction="none")
    terms["slots"] = _compute_weighted_mean(slot_errors, is_supervised)
    for name, weights, delta in (
        ("vectors", batch["slots"].repeat(1, 2, 1, 1), _VECTOR_HUBER_DELTA),
        ("offsets", is_supervised, _OFFSET_HUBER_DELTA_CELLS),
    ):
        errors = F.smooth_l1_loss(outputs[name], batch[name], beta=delta, reduction="none")
        terms[name] = _compute_weighted_mean(errors, weights)
    return {name: weight * terms[name] for name, weight in _DENSE_WEIGHTS.items()}


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.expand_as(values).sum().clamp(min=1)
