"""The plugin interface: base classes for methods and datasets, and the hooks that register them."""

from roadbench.plugin.dataset import Dataset, Splits, Tile
from roadbench.plugin.hooks import DatasetSpec, MethodSpec, MetricSpec, hookimpl
from roadbench.plugin.method import Context, Method, Prediction
from roadbench.plugin.registry import Registry, installed
from roadbench.plugin.settings import Settings

__all__ = [
    "Context",
    "Dataset",
    "DatasetSpec",
    "Method",
    "MethodSpec",
    "MetricSpec",
    "Prediction",
    "Registry",
    "Settings",
    "Splits",
    "Tile",
    "hookimpl",
    "installed",
]
