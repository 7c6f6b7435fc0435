"""The hook specifications through which built-in and third-party packages register."""

from collections.abc import Iterable
from dataclasses import dataclass

import pluggy

INTERFACE_VERSION = 1
"""The version of the plugin interface. A plugin declares its version as ``ROADBENCH_INTERFACE``; by default 1."""

hookspec = pluggy.HookspecMarker("roadbench")
hookimpl = pluggy.HookimplMarker("roadbench")


@dataclass(frozen=True)
class Spec:
    """The metadata of a method, dataset or metric. Its `target` is imported only when it is used.

    Attributes
    ----------
    name
        The name by which users select it.
    summary
        A one-line description for listings.
    target
        The class or function, as ``"package.module:Class"``.
    version
        Change it whenever results would change.
    """

    name: str
    summary: str
    target: str
    version: str = "1"


class MethodSpec(Spec):
    """The spec of a subclass of `Method`."""


class DatasetSpec(Spec):
    """The spec of a subclass of `Dataset`."""


class MetricSpec(Spec):
    """The spec of a function from a tile's truth and proposal to a score in 0..1, or NaN. Higher is better."""


@hookspec
def roadbench_methods() -> Iterable[MethodSpec]:
    """Return the specs of the plugin's methods."""
    raise NotImplementedError


@hookspec
def roadbench_datasets() -> Iterable[DatasetSpec]:
    """Return the specs of the plugin's datasets."""
    raise NotImplementedError


@hookspec
def roadbench_metrics() -> Iterable[MetricSpec]:
    """Return the specs of the plugin's metrics."""
    raise NotImplementedError
