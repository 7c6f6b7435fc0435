"""Validation of a run's arguments, and their resolution to a method, settings and datasets. No tile is loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roadbench._utils.filesystem import PathLike
from roadbench.datasets.loading import open_dataset
from roadbench.errors import SettingsError
from roadbench.plugin import Method, MethodSpec, Registry, Settings
from roadbench.runs import config
from roadbench.runs.record import MethodRecord, Plan, TrainingRecord
from roadbench.runs.run_data import DataSource, RunData
from roadbench.runs.tracking import find_tracker_type
from roadbench.runs.weights import Weights, open_weights

_MAX_NAME_LENGTH = 80


@dataclass(frozen=True)
class RunSetup:
    """The result of `resolve_run`. `reused` is from its argument `weights`, and `parent` from `init_from`."""

    name: str | None
    spec: MethodSpec
    method_type: type[Method]
    method_settings: Settings
    method_record: MethodRecord
    training_source: DataSource | None
    test_source: DataSource | None
    reused: Weights | None
    parent: Weights | None
    seed: int
    budget_s: float | None
    budget_flop: float | None
    processes: int

    def get_plan_fields(self) -> dict[str, Any]:
        """Return the fields of `Plan` that do not depend on the tiles."""
        fields = {name: getattr(self, name) for name in ("name", "seed", "budget_s", "budget_flop", "processes")}
        fields |= {
            "method": self.method_record,
            "weights_from": None,
            "training": _describe_training(self.method_record),
        }
        if self.parent is not None:
            fields["parent"] = self.parent.build_parent_record()
        if (reused := self.reused) is not None:
            fields |= {"weights_from": reused.sha256, "published": reused.published}
            fields["parent"] = reused.record and reused.record.parent
            fields["training"] = (
                reused.record.get_training() if reused.record else _describe_training(reused.method_record)
            )
        return fields

    def build_plan(self, data: RunData) -> Plan:
        """Return the plan of this run on `data`."""
        return Plan(**self.get_plan_fields(), dataset=data.dataset, training_dataset=data.training_dataset)


def resolve_run(
    method: str | type[Method] | None,
    dataset: str | None,
    *,
    registry: Registry,
    device: str,
    data_dir: PathLike | None = None,
    test_dataset: str | None = None,
    test_data_dir: PathLike | None = None,
    preset: str | None = None,
    budget_s: float | None = None,
    budget_flop: float | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    processes: int = 1,
    limit: int | None = None,
    confirm: Callable[[str], bool] | None = None,
    weights: PathLike | None = None,
    init_from: PathLike | None = None,
    name: str | None = None,
    track: str | None = None,
) -> RunSetup:
    """Validate and resolve the arguments of `run`."""
    config.validate_budget_and_seed(budget_s, budget_flop, seed)
    if name is not None and not (0 < len(name := name.strip()) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise SettingsError(f"name must have 1 to {_MAX_NAME_LENGTH} printable characters; got {name!r}.")
    if weights is not None and init_from is not None:
        raise SettingsError(f"weights={weights}, which skips training, cannot be combined with init_from={init_from}.")
    if dataset is None and (weights is None or test_dataset is None):
        raise SettingsError("dataset is required, unless both weights and test_dataset are given. Pass --dataset.")
    if track is not None:
        find_tracker_type(track)
    overrides, test_settings = config.split_settings(settings or {}, "test_dataset")
    overrides, dataset_settings = config.split_settings(overrides)

    def open_source(
        option: str, dataset_name: str | None, directory: PathLike | None, values: Mapping[str, Any]
    ) -> DataSource | None:
        if dataset_name is not None:
            instance = open_dataset(registry, dataset_name, values, confirm, limit)
            path = None if directory is None else Path(directory)
            return DataSource(dataset_name, registry.datasets[dataset_name].version, instance, path)
        if directory is not None or values:
            flag = f"--{option.replace('_', '-')}"
            raise SettingsError(f"The directory or settings of {option} are given without its name. Pass {flag}.")
        return None

    training_source = open_source("dataset", dataset, data_dir, dataset_settings)
    test_source = open_source("test_dataset", test_dataset, test_data_dir, test_settings)
    reused = None if weights is None else _open_matching_weights("weights", weights, method, registry)
    parent = None if init_from is None else _open_matching_weights("init_from", init_from, method, registry)
    if stored := reused or parent:
        spec, method_type = stored.spec, stored.method_type
    elif method is not None:
        spec, method_type = registry.find_method(method)
    else:
        raise SettingsError("method is required, unless weights or init_from is a run. Pass --method.")

    if reused is not None:
        for option, value in {"preset": preset, "budget_s": budget_s, "budget_flop": budget_flop, "seed": seed}.items():
            if value is not None:
                raise SettingsError(
                    f"{option}={value!r} cannot be combined with weights={weights}, which determines it."
                )
        if reused.published and training_source and test_source:
            raise SettingsError(
                f"weights={weights} was trained elsewhere, not on dataset={dataset!r}. Pass the test dataset alone."
            )
        preset, overrides, processes = reused.method_record.preset, reused.merge_prediction_settings(overrides), 1
        if (record := reused.record) is not None:
            seed, budget_s, budget_flop, processes = record.seed, record.budget_s, record.budget_flop, record.processes
    elif training_source and is_trainable(method_type):
        has_length = budget_s or budget_flop or preset == "paper" or "steps" in overrides
        budget_s = budget_s if has_length else training_source.dataset.default_budget_s
    if parent is not None:
        _check_can_fine_tune(spec, method_type)
        overrides = parent.merge_architecture_settings(overrides)
    preset_dataset = reused.dataset_name if reused else dataset or ""
    method_settings, method_record = config.resolve_method_settings(
        spec, method_type, config.select_preset(preset, device), preset_dataset, overrides
    )
    return RunSetup(
        name, spec, method_type, method_settings, method_record, training_source, test_source, reused, parent,
        seed or 0, budget_s, budget_flop, processes,
    )  # fmt: skip


def is_trainable(method_type: type[Method]) -> bool:
    """Return whether `method_type` implements `Method.train`."""
    return method_type.train is not Method.train


def _describe_training(method: MethodRecord) -> TrainingRecord:
    return TrainingRecord(version=method.version, settings=method.settings, changes=method.changes)


def _open_matching_weights(
    option: str, source: PathLike, method: str | type[Method] | None, registry: Registry
) -> Weights:
    """Open `source`, the value of `option`, which must hold weights of `method`."""
    weights = open_weights(source, method, registry)
    if (stored_name := weights.method_record.name) != weights.spec.name:
        raise SettingsError(
            f"{option}={source} was trained with method={stored_name!r}; got method={weights.spec.name!r}."
        )
    return weights


def _check_can_fine_tune(spec: MethodSpec, method_type: type[Method]) -> None:
    if not is_trainable(method_type) or method_type.initialize_from is Method.initialize_from:
        raise SettingsError(
            f"init_from needs a method that implements train and initialize_from; {spec.name} does not."
        )
