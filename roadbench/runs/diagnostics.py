"""Diagnostics of the installation, for ``roadbench doctor``."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

from roadbench.datasets.cache import get_cache_directory
from roadbench.errors import format_exception
from roadbench.plugin import installed
from roadbench.runs import hardware

_PACKAGES = ("roadbench", "torch", "numpy", "numba", "timm", "rasterio", "pycuda", "distributed")
_NVCC_TIMEOUT_S = 30


class Diagnostic(NamedTuple):
    """The status of one component. A missing optional component is not an error."""

    component: str
    message: str
    is_error: bool = False


def run_diagnostics(device: str = "auto") -> Iterator[Diagnostic]:
    """Yield the status of the packages, devices, caches and plugins."""
    device = hardware.select_device(device)
    machine, registry = hardware.describe_hardware(device), installed()
    yield Diagnostic("Python", f"{machine.python} on {machine.system}")
    for package in _PACKAGES:
        try:
            yield Diagnostic(package, version(package))
        except PackageNotFoundError:
            yield Diagnostic(package, "not installed")
    yield Diagnostic("CPU", f"{machine.processors}, {machine.memory_gb} GB")
    yield Diagnostic("GPU", f"{hardware.count_gpus()}; {device} is {machine.gpu}" if machine.gpu else "none in use")
    yield from _run_check("nvcc", _check_nvcc)
    yield _check_tile_cache(get_cache_directory())
    yield from _run_check("Kernel cache", _check_kernel_cache)
    for plugin in registry.plugins:
        message = plugin.error or f"{plugin.distribution} {plugin.version}"
        yield Diagnostic(f"Plugin {plugin.name}", message, bool(plugin.error))

    def diagnose_method(name: str) -> Mapping[str, str]:
        return {f"{name}'s {component}": text for component, text in registry.method(name).diagnose(device).items()}

    for name in registry.methods:
        yield from _run_check(f"Method {name}", partial(diagnose_method, name))
    for name in registry.datasets:
        yield from _run_check(f"Dataset {name}", partial(_check_import, registry.dataset, name))
    for name in registry.metrics:
        yield from _run_check(f"Metric {name}", partial(_check_import, registry.metric, name))


def _run_check(component: str, check: Callable[[], Mapping[str, str]]) -> list[Diagnostic]:
    """Return the messages of `check` by component, or one error for `component` if it raises."""
    try:
        return [Diagnostic(*item) for item in check().items()]
    except Exception as error:
        return [Diagnostic(component, format_exception(error), is_error=True)]


def _check_import(load: Callable[[str], object], name: str) -> Mapping[str, str]:
    load(name)
    return {}


def _check_nvcc() -> Mapping[str, str]:
    if (path := shutil.which("nvcc")) is None:
        return {"nvcc": "not on the PATH; only PyCUDA needs it"}
    process = subprocess.run([path, "--version"], capture_output=True, text=True, check=True, timeout=_NVCC_TIMEOUT_S)
    return {"nvcc": next((line for line in process.stdout.splitlines() if "release" in line), path)}


def _check_kernel_cache() -> Mapping[str, str]:
    from roadbench._utils.jit import get_kernel_cache_directory

    warning = "no writable directory, so every process recompiles; set NUMBA_CACHE_DIR"
    return {"Kernel cache": get_kernel_cache_directory() or warning}


def _check_tile_cache(directory: Path) -> Diagnostic:
    existing_path = next(path for path in (directory.absolute(), *directory.absolute().parents) if path.exists())
    if not existing_path.is_dir() or not os.access(existing_path, os.W_OK):
        return Diagnostic("Tile cache", f"{directory} is not writable; set ROADBENCH_CACHE", is_error=True)
    used_gb = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1e9
    free_gb = shutil.disk_usage(existing_path).free / 1e9
    return Diagnostic("Tile cache", f"{directory}: {used_gb:.2f} GB used, {free_gb:.0f} GB free")
