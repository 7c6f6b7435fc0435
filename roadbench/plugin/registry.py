"""The registry of installed methods, datasets and metrics."""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import pluggy

from roadbench.errors import PluginError, format_exception, format_unknown_name
from roadbench.graph import RoadGraph
from roadbench.plugin import hooks
from roadbench.plugin.dataset import Dataset
from roadbench.plugin.hooks import INTERFACE_VERSION, DatasetSpec, MethodSpec, MetricSpec, Spec
from roadbench.plugin.method import Method
from roadbench.plugin.source_loader import create_class_spec, is_file_target, load_file_target

Metric = Callable[[RoadGraph, RoadGraph], float]
_SPEC_TYPES: dict[str, type[Spec]] = {"method": MethodSpec, "dataset": DatasetSpec, "metric": MetricSpec}
_HOOK_NAMES = [f"roadbench_{kind}s" for kind in _SPEC_TYPES]


@dataclass(frozen=True)
class Plugin:
    """A loaded entry point: the components that it `provides`, or the `error` that it raised."""

    name: str
    distribution: str = ""
    version: str = ""
    provides: tuple[str, ...] = ()
    error: str | None = None


class Registry:
    """Methods, datasets and metrics by name. A plugin that fails to load registers only its error."""

    def __init__(self) -> None:
        self.methods: dict[str, MethodSpec] = {}
        self.datasets: dict[str, DatasetSpec] = {}
        self.metrics: dict[str, MetricSpec] = {}
        self.plugins: list[Plugin] = []

    @property
    def errors(self) -> dict[str, str]:
        """The error message of each plugin that failed to load, by plugin name."""
        return {plugin.name: plugin.error for plugin in self.plugins if plugin.error}

    def add(self, name: str, load: Callable[[], object], distribution: str = "", version: str = "") -> None:
        """Register a plugin. If it fails to load, record the error in `errors` instead of raising.

        Parameters
        ----------
        name
            The plugin's name, for listings and error messages.
        load
            Returns a module or object with hook implementations.
        distribution, version
            The package that contains the plugin, if any.
        """
        try:
            with redirect_stdout(sys.stderr):  # Keep a plugin's prints out of the command's stdout.
                specs = self._collect_specs(load())
        except (Exception, SystemExit) as error:
            self.plugins.append(Plugin(name, distribution, version, error=format_exception(error)))
            return
        for kind, spec in specs.values():
            getattr(self, f"{kind}s")[spec.name] = spec
        self.plugins.append(Plugin(name, distribution, version, tuple(specs)))

    def _collect_specs(self, plugin: object) -> dict[str, tuple[str, Spec]]:
        """Call the hooks of `plugin`, and return each validated (kind, spec) under the key ``"kind name"``."""
        manager = _create_manager(plugin)
        specs: dict[str, tuple[str, Spec]] = {}
        for hook_name, (kind, spec_type) in zip(_HOOK_NAMES, _SPEC_TYPES.items(), strict=True):
            for spec in (spec for result in getattr(manager.hook, hook_name)() for spec in result):
                if not isinstance(spec, spec_type):
                    raise PluginError(
                        f"{hook_name} must return {spec_type.__name__} objects; got {type(spec).__name__}"
                    )
                for field, value in vars(spec).items():
                    if not isinstance(value, str):
                        raise PluginError(f"the {field} of {kind} {spec.name!r} must be a str; got {value!r}")
                if (key := f"{kind} {spec.name}") in specs or spec.name in getattr(self, f"{kind}s"):
                    owner = next((other.name for other in self.plugins if key in other.provides), "the same plugin")
                    raise PluginError(f"the {kind} name {spec.name!r} is already taken, by {owner}")
                specs[key] = (kind, spec)
        return specs

    def method(self, name: str) -> type[Method]:
        """Import the class of the method registered as `name`."""
        return _check_subclass(self._import_target("method", name, self.methods), Method)  # type: ignore[type-abstract]

    def find_method(self, method: str | type[Method]) -> tuple[MethodSpec, type[Method]]:
        """Resolve a reference to a method.

        Parameters
        ----------
        method
            A registered name, ``FILE.py:Class``, or a subclass of `Method`.

        Returns
        -------
        tuple
            The method's spec and class.
        """
        if not isinstance(method, str):
            return create_class_spec(_check_subclass(method, Method)), method  # type: ignore[type-abstract]
        if is_file_target(method):
            spec, target = load_file_target(method)
            return spec, _check_subclass(target, Method)  # type: ignore[type-abstract]
        method_type = self.method(method)
        return self.methods[method], method_type

    def dataset(self, name: str) -> type[Dataset]:
        """Import the class of the dataset registered as `name`."""
        return _check_subclass(self._import_target("dataset", name, self.datasets), Dataset)  # type: ignore[type-abstract]

    def metric(self, name: str) -> Metric:
        """Import the function of the metric registered as `name`."""
        function: Metric = self._import_target("metric", name, self.metrics)
        return function

    def _import_target(self, kind: str, name: str, specs: Mapping[str, Spec]) -> Any:
        if name not in specs:
            hint = "".join(f" Plugin {plugin!r} failed to load ({error})." for plugin, error in self.errors.items())
            raise PluginError(format_unknown_name(kind, name, specs) + hint)
        target = specs[name].target
        try:
            with redirect_stdout(sys.stderr):
                return pkgutil.resolve_name(target)
        except (Exception, SystemExit) as error:
            raise PluginError(
                f"The {kind} {name!r} cannot be imported from {target} ({format_exception(error)}). "
                "Reinstall its package with its dependencies."
            ) from error


def _create_manager(plugin: object) -> pluggy.PluginManager:
    """Register `plugin` with a new manager, and validate its interface version and hooks."""
    if (version := getattr(plugin, "ROADBENCH_INTERFACE", 1)) != INTERFACE_VERSION:
        raise PluginError(f"it requires plugin interface {version!r}, but this roadbench has {INTERFACE_VERSION}")
    # One manager per plugin: pluggy leaves a failing plugin partially registered.
    manager = pluggy.PluginManager("roadbench")
    manager.add_hookspecs(hooks)
    manager.register(plugin)
    decorated_names = {hook.name for hook in manager.get_hookcallers(plugin) or []}
    prefixed_names = {name for name in dir(plugin) if name.startswith("roadbench_") and callable(getattr(plugin, name))}
    if unknown_names := sorted((prefixed_names | decorated_names).difference(_HOOK_NAMES)):
        raise PluginError(format_unknown_name("hook", unknown_names[0], _HOOK_NAMES))
    if undecorated_names := sorted(prefixed_names - decorated_names):
        raise PluginError(f"{undecorated_names[0]} needs the decorator @roadbench.plugin.hookimpl")
    if not decorated_names:
        raise PluginError(f"it implements none of the hooks {', '.join(_HOOK_NAMES)}")
    return manager


def _check_subclass[T](target: object, base: type[T]) -> type[T]:
    """Return `target` if it is a concrete subclass of `base`, and raise `PluginError` otherwise."""
    name = getattr(target, "__name__", repr(target))
    if not (isinstance(target, type) and issubclass(target, base)):
        raise PluginError(f"{name} must be a subclass of roadbench.plugin.{base.__name__}.")
    if abstract_methods := sorted(getattr(target, "__abstractmethods__", ())):
        raise PluginError(f"{name} must implement {', '.join(abstract_methods)}.")
    return target


@cache
def installed() -> Registry:
    """Load the entry points of the group ``roadbench``, once per process.

    Returns
    -------
    Registry
        The shared registry. Built-in plugins load first, so they take precedence in a name conflict.
    """
    registry = Registry()
    points = entry_points(group="roadbench")
    for point in sorted(points, key=lambda point: (not point.value.startswith("roadbench."), point.name)):
        metadata = point.dist.metadata if point.dist else {"Name": "", "Version": ""}
        registry.add(point.name, point.load, metadata["Name"], metadata["Version"])
    return registry
