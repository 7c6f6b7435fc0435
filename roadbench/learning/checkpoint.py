"""Serialization of weights and of resumable training state, as safetensors. No pickle is involved."""

import json
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from roadbench._utils.filesystem import atomic_write
from roadbench.errors import RunError
from roadbench.learning.schedule import History, Schedule

MAX_TIME_FRACTION = 0.02
"""The largest fraction of training time that is spent writing checkpoints."""


class Checkpoint:
    """The file ``NAME.safetensors`` in `directory`, rewritten every `interval_s`. A `directory` of None disables it."""

    def __init__(self, directory: Path | None, name: str, interval_s: float) -> None:
        self.path = directory and directory / f"{name}.safetensors"
        self.interval_s = interval_s
        self._next_save_time = time.perf_counter() + interval_s

    def save(self, get_state: Callable[[], Any], *, force: bool = False) -> None:
        """Write ``get_state()``, a tree of dicts, lists, scalars and tensors, if the interval has elapsed."""
        start_time = time.perf_counter()
        if self.path is None or (start_time < self._next_save_time and not force):
            return
        tensors: dict[str, Tensor] = {}
        outline = json.dumps(_pack_state(get_state(), tensors))
        with atomic_write(self.path) as temporary_path:
            temporary_path.write_bytes(save(tensors, {"outline": outline}))
        write_time_s = time.perf_counter() - start_time
        self._next_save_time = start_time + max(self.interval_s, write_time_s / MAX_TIME_FRACTION)

    def load(self) -> Any:
        """Return the stored state, or None if there is no file."""
        if self.path is None or not self.path.exists():
            return None
        logging.getLogger("roadbench").info("Resuming from %s.", self.path)
        try:
            with safe_open(self.path, "pt") as file:
                return _unpack_state(json.loads(file.metadata()["outline"]), file.get_tensor)
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise RunError(f"Checkpoint {self.path} is corrupt ({error}). Delete it to restart training.") from error


class TrainingState:
    """Everything that a training loop saves in a checkpoint and restores from it.

    Call ``state.restore(checkpoint.load())`` before the loop and ``checkpoint.save(state.to_dict)`` inside it.

    Parameters
    ----------
    components
        Objects with ``state_dict`` and ``load_state_dict``, by checkpoint key.
    optimizer
        The optimizer.
    schedule
        The schedule of a new training. `restore` replaces the attribute, so read it afterwards.
    with_rng
        Whether to include the state of torch's CPU random generator.

    Attributes
    ----------
    history
        The logged rows. The loop appends to it.
    """

    def __init__(
        self,
        components: Mapping[str, Any],
        optimizer: torch.optim.Optimizer,
        schedule: Schedule,
        *,
        with_rng: bool = False,
    ) -> None:
        self.components, self.optimizer, self.schedule, self.with_rng = components, optimizer, schedule, with_rng
        self.history: History = []

    @property
    def step(self) -> int:
        """The step of the last logged row, or 0."""
        return int(self.history[-1]["step"]) if self.history else 0

    def to_dict(self) -> dict[str, Any]:
        """Return the state by checkpoint key."""
        state = {name: part.state_dict() for name, part in {**self.components, "optimizer": self.optimizer}.items()}
        state |= {"history": self.history, "schedule": self.schedule.to_state()}
        return state | ({"random": torch.get_rng_state()} if self.with_rng else {})

    def restore(self, state: Mapping[str, Any] | None) -> None:
        """Load the result of `to_dict`. None leaves the state unchanged."""
        if not state:
            return
        for name, component in self.components.items():
            component.load_state_dict(state[name])
        load_optimizer(self.optimizer, state["optimizer"])
        if self.with_rng:
            torch.set_rng_state(state["random"])
        self.history, self.schedule = state["history"], Schedule.from_state(state["schedule"])


def load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Restore an optimizer. A fused step pairs elements by memory order, so buffers take their parameter's strides."""
    optimizer.load_state_dict(state)
    for parameter, buffers in optimizer.state.items():
        for name, buffer in buffers.items():
            if buffer.ndim and buffer.shape == parameter.shape:
                buffers[name] = torch.empty_like(parameter).copy_(buffer)


def export_weights(network: nn.Module, prefix: str = "") -> dict[str, NDArray[Any]]:
    """Return the state dict of `network` as NumPy arrays, with `prefix` before each key."""
    return {prefix + name: value.cpu().contiguous().numpy() for name, value in network.state_dict().items()}


def load_weights[N: nn.Module](network: N, weights: Mapping[str, NDArray[Any]]) -> N:
    """Load the result of `export_weights` into `network`, and return it."""
    try:
        network.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    except RuntimeError as error:
        raise RunError("The stored weights do not fit these settings. Change only settings of prediction.") from error
    return network


def move_to_device[N: nn.Module](network: N, device: torch.device) -> N:
    """Move `network` to `device` in channels-last memory format, and return it."""
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def _pack_state(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Move the tensors of a state tree into `tensors`, and return the JSON-serializable remainder."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {"tensor": name}
    if isinstance(value, dict):  # An optimizer's keys are integers, which a JSON object would convert to strings.
        return {"items": [[key, _pack_state(item, tensors)] for key, item in value.items()]}
    return [_pack_state(item, tensors) for item in value] if isinstance(value, list | tuple) else value


def _unpack_state(value: Any, get_tensor: Callable[[str], Tensor]) -> Any:
    """Invert `_pack_state`."""
    if isinstance(value, list):
        return [_unpack_state(item, get_tensor) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return get_tensor(value["tensor"]).clone()
    return {key: _unpack_state(item, get_tensor) for key, item in value["items"]}
