"""Losses on road masks. None of them waits for the device."""

from torch import Tensor
from torch.nn import functional as F


def mean_where(values: Tensor, where: Tensor) -> Tensor:
    """Average over the channels and the selected positions.

    Parameters
    ----------
    values
        A (..., channels) tensor.
    where
        A (...) boolean mask.

    Returns
    -------
    Tensor
        The scalar mean, or 0 if no position is selected.
    """
    return values.mean(dim=-1).where(where, 0.0).sum() / where.sum().clamp(min=1)


def dice_loss(probability: Tensor, target: Tensor) -> Tensor:
    """Compute the soft Dice loss over a whole batch.

    Parameters
    ----------
    probability, target
        Tensors of one shape, in 0..1.

    Returns
    -------
    Tensor
        The scalar 1 - Dice, with add-one smoothing.
    """
    return 1 - (2 * (probability * target).sum() + 1) / (probability.sum() + target.sum() + 1)


def mask_loss(logits: Tensor, target: Tensor, with_dice: bool = True) -> Tensor:
    """Compute the loss of a binary mask.

    Parameters
    ----------
    logits, target
        Tensors of one shape. `target` is in 0..1.
    with_dice
        Whether to add `dice_loss`, which offsets the rarity of road pixels.

    Returns
    -------
    Tensor
        The scalar binary cross-entropy, or twice that plus the Dice loss.
    """
    cross_entropy = F.binary_cross_entropy_with_logits(logits, target)
    return 2 * cross_entropy + dice_loss(logits.sigmoid(), target) if with_dice else cross_entropy
