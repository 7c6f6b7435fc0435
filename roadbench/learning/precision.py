"""Selection of the fastest floating-point type that the hardware supports natively."""

import torch

from roadbench.errors import SettingsError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_MIN_BF16_COMPUTE_CAPABILITY = 8
_CPU_BF16_FEATURES = ("avx512_bf16", "amx_tile")  # Without one, bfloat16 is emulated and many times slower.


def choose_precision(requested: str, device: torch.device) -> str:
    """Resolve the setting ``precision`` to ``fp32``, ``bf16`` or ``fp16``."""
    if requested == "fp16" and device.type != "cuda":
        raise SettingsError(f"precision=fp16 needs a GPU with CUDA; got device={device}. Use auto, bf16 or fp32.")
    if requested != "auto":
        return requested
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= _MIN_BF16_COMPUTE_CAPABILITY else "fp16"
    return "bf16" if device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, _CPU_BF16_FEATURES)) else "fp32"


def autocast(precision: str, device: torch.device) -> torch.autocast:
    """Return the context manager that runs a block in `precision`."""
    is_half = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if is_half else None, enabled=is_half)
