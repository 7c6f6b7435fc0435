"""Reading the authors' two Lightning checkpoints, without running pickled code."""

import logging
from collections import OrderedDict
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from roadbench.errors import RunError, format_truncated_list
from roadbench.methods.sam_road.network import SAM_STRIDE, build_network
from roadbench.methods.sam_road.settings import CITYSCALE_PRESET, SPACENET_PRESET, SamRoadSettings

_HUB_PREFIX = "hf:"
_MODULE_NAMES = {"image_encoder": "encoder", "map_decoder": "masks", "topo_net": "scorer"}
_SETTINGS_BY_WINDOW_PX = {512: CITYSCALE_PRESET | {"threshold": 0.364}, 256: SPACENET_PRESET | {"threshold": 0.341}}


class _InertObject:
    """Replaces each class or function that a checkpoint names and torch does not allow. Calling it gives a dict."""

    def __new__(cls, *_: Any, **__: Any) -> Any:
        return OrderedDict()  # torch lets the file set both items and attributes on this type.


def load_checkpoint(source: str) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Return the settings and the state of a file or of ``hf:OWNER/REPOSITORY/FILE``."""
    tensors = _read_tensors(_download_checkpoint(source) if source.startswith(_HUB_PREFIX) else Path(source))
    positions = tensors.get("encoder.pos_embed")
    if positions is None or positions.ndim != 4:
        raise RunError(f"{source} is not a SAM-Road checkpoint: its state_dict has no 4-D image_encoder.pos_embed.")
    window_px = positions.shape[1] * SAM_STRIDE
    if window_px not in _SETTINGS_BY_WINDOW_PX:
        raise RunError(f"{source} has windows of {window_px} px; the published checkpoints have 256 or 512 px.")
    settings: dict[str, Any] = _SETTINGS_BY_WINDOW_PX[window_px]
    with torch.device("meta"):
        network = build_network(SamRoadSettings(**settings), pretrained=False)
    expected_shapes = {key: tensor.shape for key, tensor in network.state_dict().items()}
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    if unmatched_keys := sorted({key for key, _ in expected_shapes.items() ^ shapes.items()}):
        raise RunError(
            f"{source} does not have the layout of the published ViT-B checkpoints. These tensors are missing, "
            f"unexpected or of another shape: {format_truncated_list(unmatched_keys, 3)}."
        )
    state = {key: tensor.detach().float().numpy() for key, tensor in tensors.items()}
    return dict(settings), state | {"threshold": np.array(settings["threshold"])}


def _download_checkpoint(source: str) -> Path:
    parts = source.removeprefix(_HUB_PREFIX).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise RunError(f"{source} must have the form hf:OWNER/REPOSITORY/FILE.")
    logging.getLogger("roadbench").info("Fetching %s from the Hugging Face Hub or its cache.", source)
    try:
        return Path(hub.hf_hub_download("/".join(parts[:2]), parts[2]))
    except Exception as error:  # The Hub client, its HTTP library and the file system each have their own types.
        raise RunError(
            f"Cannot download {source} ({type(error).__name__}: {error}). Pass the path of a local copy instead."
        ) from error


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors of the file's ``state_dict``, under the keys of our network."""
    if not path.is_file():
        raise RunError(f"The checkpoint {path} is not an existing file.")
    try:
        foreign_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_InertObject, name) for name in foreign_names]):
            # With a memory map, the optimizer's state, which is two thirds of the file, is never read.
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # The archive reader and the restricted unpickler raise many types.
        raise RunError(
            f"{path} is not a PyTorch checkpoint that can be read without running code ({type(error).__name__}). "
            "If it is a download, check that it is complete."
        ) from error
    state = checkpoint.get("state_dict") if isinstance(checkpoint, dict) else None
    tensors = {}
    for key, value in state.items() if isinstance(state, dict) else ():
        module, _, name = str(key).partition(".")
        if isinstance(value, Tensor):
            tensors[f"{_MODULE_NAMES.get(module, module)}.{name.replace('mlp.lin', 'mlp.fc')}"] = value
    return tensors
