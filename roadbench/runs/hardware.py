"""Device selection, and the hardware and memory statistics of a run's record."""

import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

import psutil

from roadbench.errors import SettingsError
from roadbench.runs.record import Hardware


def count_gpus() -> int:
    """Return the number of CUDA devices visible to torch."""
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def count_cores() -> int:
    """Return the number of cores in this process's affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_thread_limit() -> int:
    """Return the number of cores, capped by ``OMP_NUM_THREADS``."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(count_cores(), int(limit) or 1) if limit.isdecimal() else count_cores()


def select_device(requested: str) -> str:
    """Resolve ``auto`` to ``cpu`` or ``cuda:N``, validate the device and make it current. ``auto`` skips ``mps``."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", requested):
        raise SettingsError(f"Unknown device {requested!r}. Choose from: auto, cpu, cuda, cuda:N, mps.")
    if requested == "cpu":
        return requested
    if requested == "mps":
        import torch

        if not torch.backends.mps.is_available():
            raise SettingsError("device='mps' is not available to torch on this machine. Use --device cpu or auto.")
        return requested
    gpu_count = count_gpus()
    if requested == "auto" and not gpu_count:
        return "cpu"
    index = int(requested.partition(":")[2] or 0)
    if index >= gpu_count:
        raise SettingsError(
            f"device={requested!r} does not exist: torch sees {gpu_count} GPUs. Use --device cpu or auto."
        )
    import torch

    torch.cuda.set_device(index)
    return f"cuda:{index}"


def describe_hardware(device: str) -> Hardware:
    """Return the description of this machine and the resolved `device`."""
    cpuinfo_path = Path("/proc/cpuinfo")
    model_match = re.search(r"model name\s*: (.*)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else None
    gpu = None
    if device != "cpu":
        import torch

        gpu = "Apple GPU (MPS)" if device == "mps" else torch.cuda.get_device_name(device)
    return Hardware(
        device=device,
        cpu=model_match[1] if model_match else platform.processor(),
        cores=get_thread_limit(),
        memory_gb=round(psutil.virtual_memory().total / 2**30, 1),
        gpu=gpu,
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
        torch=version("torch"),
    )


def get_peak_memory_mb() -> float:
    """Return the peak resident set size of this process in MiB."""
    if sys.platform == "win32":
        return round(psutil.Process().memory_info().peak_wset / 2**20)
    import resource

    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def get_peak_gpu_memory_mb(device: str) -> float | None:
    """Return torch's peak allocation on a CUDA `device` in MiB, or None for other devices."""
    if not device.startswith("cuda"):
        return None
    import torch

    return round(torch.cuda.max_memory_allocated(device) / 2**20)
