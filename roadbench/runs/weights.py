"""Trained weights: those of a finished run, or a checkpoint that was trained elsewhere."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from roadbench._utils.filesystem import PathLike
from roadbench.errors import RunError, SettingsError
from roadbench.plugin import Method, MethodSpec, Registry, installed
from roadbench.plugin.source_loader import SOURCE_VERSION_PREFIX, is_file_target
from roadbench.runs import config, storage
from roadbench.runs.record import RECORD_FILE, MethodRecord, ParentRecord, PublishedWeights, Record, read_record
from roadbench.runs.training import wrap_method_errors

_HUB_PREFIX = "hf:"
_PUBLISHED_PRESET = "paper"


@dataclass(frozen=True)
class Weights:
    """The result of `open_weights`.

    Attributes
    ----------
    method_record
        The method's version and settings that were stored with the weights.
    record
        The run's record, or None if `source` is a checkpoint.
    published
        The original checkpoint, if the weights were trained elsewhere.
    """

    source: PathLike
    spec: MethodSpec
    method_type: type[Method]
    method_record: MethodRecord
    sha256: str
    record: Record | None
    published: PublishedWeights | None
    checkpoint_state: storage.State = field(default_factory=dict, repr=False)

    @property
    def settings(self) -> dict[str, Any]:
        """The method's settings that were stored with the weights."""
        return self.method_record.settings

    @property
    def dataset_name(self) -> str:
        """The registered name of the training dataset, or an empty string if the weights were trained elsewhere."""
        return "" if self.published or self.record is None else self.record.get_training_dataset().name

    @property
    def pixel_size_m(self) -> float:
        """The pixel size of the imagery that the model expects."""
        return self.record.get_model_pixel_size_m() if self.record else PublishedWeights.PIXEL_SIZE_M

    def read_state(self) -> storage.State:
        """Return the argument of `Method.load_state`. A run's weights are verified against its record."""
        return self.checkpoint_state if self.record is None else storage.load_weights(self.source, self.record)

    def merge_prediction_settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Apply `overrides` to the stored settings. They must not change any of `Method.training_settings`."""
        if changes := self._list_changes(overrides, self.method_type.training_settings()):
            raise SettingsError(
                f"Training settings cannot change for trained weights; got {changes}. Omit them, or train a new run."
            )
        self._warn_on_version_difference()
        return {**self.settings, **overrides}

    def merge_architecture_settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Add the stored `Method.architecture_settings` to `overrides`, which must not change them."""
        names = self.method_type.architecture_settings()
        if changes := self._list_changes({key: overrides[key] for key in overrides.keys() & names}, names):
            raise SettingsError(
                f"Architecture settings cannot change with init_from={self.source}; got {changes}. Omit them."
            )
        self._warn_on_version_difference()
        # Resolving adds the defaults of newer settings, which the child's preset might otherwise change.
        stored = self.method_type.settings_type.resolve(self.settings, self.spec.name).model_dump(mode="json")
        return {**overrides, **{name: value for name, value in stored.items() if name in names}}

    def build_parent_record(self) -> ParentRecord:
        """Describe these weights as the starting point of another run."""
        record, published = self.record, self.published
        if record is None:
            assert published is not None
            return ParentRecord(name=published.source, weights_sha256=self.sha256, dataset=None, published=published)
        return ParentRecord(
            name=record.name or storage.get_run_directory(self.source).resolve().name,
            weights_sha256=self.sha256,
            dataset=None if published else record.get_training_dataset().get_display_name(),
            published=published or (record.parent.published if record.parent else None),
        )

    def _list_changes(self, overrides: Mapping[str, Any], names: frozenset[str]) -> str:
        stored, requested = (
            self.method_type.settings_type.resolve(values, self.method_record.name)
            for values in (self.settings, {**self.settings, **overrides})
        )
        return ", ".join(
            f"{name}={getattr(requested, name)!r} (the run has {getattr(stored, name)!r})"
            for name in sorted(overrides.keys() & names)
            if getattr(requested, name) != getattr(stored, name)
        )

    def _warn_on_version_difference(self) -> None:
        training = self.record.get_training() if self.record else None
        if versions := {(training or self.method_record).version, self.method_record.version} - {self.spec.version}:
            logging.getLogger("roadbench").warning(
                "The run was made with version %s of %s, and version %s is in use. "
                "Predictions may differ from the run's.",
                *(" and ".join(sorted(versions)), self.method_record.name, self.spec.version),
            )


def open_weights(
    source: PathLike, method: str | type[Method] | None = None, registry: Registry | None = None
) -> Weights:
    """Resolve a reference to trained weights.

    Parameters
    ----------
    source
        A finished run's directory or ``record.json``, a checkpoint file, or ``hf:OWNER/REPOSITORY/FILE``.
    method
        An installed method's name, ``FILE.py:Class`` or the class. By default the run's method, if it is installed.
    registry
        The registry that resolves names; by default that of the installed plugins.

    Returns
    -------
    Weights
        The weights. Those of a run are not read yet.
    """
    registry = registry or installed()
    if is_checkpoint(source):
        return _open_checkpoint(source, method, registry)
    record = read_record(source)
    storage.check_has_weights(source, record)
    # A record is untrusted input, so it must not select a source file to execute.
    name = record.method.name
    if method is None and (record.method.version.startswith(SOURCE_VERSION_PREFIX) or is_file_target(name)):
        raise RunError(f"The run's method is not installed. Pass --method FILE.py:{name}.")
    spec, method_type = registry.find_method(method or name)
    return Weights(source, spec, method_type, record.method, record.weights_sha256 or "", record, record.published)


def is_hub_source(source: PathLike) -> bool:
    """Return whether `source` names a file on the Hugging Face Hub."""
    return str(source).startswith(_HUB_PREFIX)


def is_checkpoint(source: PathLike) -> bool:
    """Return whether `source` is on the Hub, or is a file other than a record."""
    return is_hub_source(source) or (Path(source).is_file() and Path(source).suffix.lower() != ".json")


def _open_checkpoint(source: PathLike, method: str | type[Method] | None, registry: Registry) -> Weights:
    if Path(source).name == storage.WEIGHTS_FILE and Path(source).with_name(RECORD_FILE).is_file():
        raise RunError(f"{source} belongs to a run. Pass the run's directory, {Path(source).parent}.")
    if method is None:
        raise SettingsError(f"{source} is not a run directory. If it is a published checkpoint, pass its --method.")
    spec, method_type = registry.find_method(method)
    with wrap_method_errors("load_published"):
        settings, state = method_type.load_published(str(source))
    _, method_record = config.resolve_method_settings(spec, method_type, _PUBLISHED_PRESET, "", settings)
    sha256 = hashlib.sha256(storage.serialize_arrays(state)).hexdigest()
    published = PublishedWeights(source=str(source) if is_hub_source(source) else Path(source).name, sha256=sha256)
    return Weights(source, spec, method_type, method_record, sha256, None, published, state)
