"""Resolution of a run's settings, and the description of its dataset."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from roadbench.errors import SettingsError, format_unknown_name
from roadbench.plugin import Dataset, Method, MethodSpec, Settings, Splits
from roadbench.plugin.method import PRESETS
from roadbench.runs import hardware
from roadbench.runs.record import DatasetRecord, MethodRecord

_MAX_SEED = 2**32 - 1


def validate_budget_and_seed(budget_s: float | None, budget_flop: float | None, seed: int | None) -> None:
    """Raise `SettingsError` if a value is out of range, or if both budgets are set."""
    for name, budget in (("budget_s", budget_s), ("budget_flop", budget_flop)):
        if budget is not None and not 0 < budget < math.inf:
            raise SettingsError(f"{name} must be finite and above 0; got {budget}.")
    if budget_s is not None and budget_flop is not None:
        raise SettingsError(f"budget_s={budget_s} cannot be combined with budget_flop={budget_flop:g}. Pass one.")
    if seed is not None and not 0 <= seed <= _MAX_SEED:
        raise SettingsError(f"seed must be from 0 to {_MAX_SEED}; got {seed}.")


def split_settings(settings: Mapping[str, Any], table: str = "dataset") -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings whose names do not start with `table` and a dot, and the others without that prefix."""
    other_settings: dict[str, Any] = {}
    table_settings: dict[str, Any] = {}
    for key, value in settings.items():
        target = table_settings if key.startswith(f"{table}.") else other_settings
        target[key.removeprefix(f"{table}.")] = value
    return other_settings, table_settings


def select_preset(preset: str | None, device: str) -> str:
    """Return `preset`, or by default ``gpu`` if `device` (which may be ``auto``) selects a GPU, else ``cpu``."""
    return preset or ("gpu" if device == "mps" or (device != "cpu" and hardware.count_gpus()) else "cpu")


def resolve_method_settings(
    spec: MethodSpec, method_type: type[Method], preset: str, dataset_name: str, overrides: Mapping[str, Any]
) -> tuple[Settings, MethodRecord]:
    """Apply `overrides` to the preset, and return the validated settings and their record."""
    if preset not in PRESETS:
        raise SettingsError(format_unknown_name("preset", preset, PRESETS))
    preset_values = method_type.preset(preset, dataset_name)
    settings = method_type.settings_type.resolve({**preset_values, **overrides}, spec.name)
    values = settings.model_dump(mode="json")
    fields = method_type.settings_type.model_fields
    defaults = {key: preset_values.get(key, field.default) for key, field in fields.items()}
    changes = {key: values[key] for key in values if getattr(settings, key) != defaults[key]}
    return settings, MethodRecord(name=spec.name, version=spec.version, preset=preset, settings=values, changes=changes)


def build_dataset_record(name: str, version: str, dataset: Dataset, splits: Splits) -> DatasetRecord:
    """Describe `splits` for a run's record."""
    return DatasetRecord(
        name=name,
        version=version,
        fingerprint=splits.fingerprint,
        subset=splits.subset,
        notes=list(splits.notes),
        pixel_size_m=splits.test[0].pixel_size_m,
        split={split: [tile.id for tile in tiles] for split, tiles in splits.by_name.items()},
        **get_dataset_metadata(dataset, [tile.id for tile in splits.test]),
    )


def get_dataset_metadata(dataset: Dataset, test_ids: Sequence[str]) -> dict[str, Any]:
    """Return the fields of `DatasetRecord` that do not depend on the tiles' content."""
    cities: dict[str, list[str]] = {}
    for tile_id in test_ids:
        if city := dataset.city(tile_id):
            cities.setdefault(city, []).append(tile_id)
    return {
        "settings": dataset.settings.model_dump(mode="json"),
        "cities": cities,
        "window_px": dataset.window_px,
        "display_name": dataset.display_name,
    }
