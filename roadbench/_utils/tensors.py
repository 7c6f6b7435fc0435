"""Accepting torch tensors where arrays are expected, without importing torch."""

import sys
from typing import Any

import numpy as np


def convert_tensor(value: Any, ndim: int | None = None) -> Any:
    """Convert a tensor on any device to a NumPy array, and return any other `value` as it is.

    Half-precision and 8-bit floats become float32. If `ndim` is given, an array or tensor with more dimensions loses
    its leading ones of size 1, such as those of a batch of one image with one channel.
    """
    torch = sys.modules.get("torch")  # If it is not imported, `value` cannot be a tensor.
    if torch is not None and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        value = (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
    if ndim is not None and isinstance(value, np.ndarray):
        while value.ndim > ndim and len(value) == 1:
            value = value[0]
    return value


def convert_nested_tensors(value: Any, ndim: int | None = None, depth: int = 2) -> Any:
    """Apply `convert_tensor`, also to the elements of lists and tuples up to `depth` levels, if torch is imported."""
    if depth and isinstance(value, list | tuple) and value and _starts_with_tensor(value, depth):
        return [convert_nested_tensors(element, None, depth - 1) for element in value]
    return convert_tensor(value, ndim)


def _starts_with_tensor(value: Any, depth: int) -> bool:
    """Check only the first element, so that a long list of numbers costs nothing."""
    for _ in range(depth):
        value = value[0] if isinstance(value, list | tuple) and value else value
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
