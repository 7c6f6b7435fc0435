"""Opening a dataset by name and loading its splits, for runs and for a user's own code."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from roadbench._utils.filesystem import PathLike
from roadbench.datasets.discovery import check_data_directory
from roadbench.errors import DatasetError, SettingsError
from roadbench.plugin import Dataset, Registry, Settings, Splits, installed

DISPLAY_NAME_SETTING = "name"

_MAX_DISPLAY_NAME_LENGTH = 80


class DisplayNameSettings(Settings):
    """The setting that every dataset accepts besides its own, for listings."""

    name: str | None = None
    """The dataset's name in the headings of leaderboards. It does not affect the tiles."""


def load_dataset(
    name: str,
    data_dir: PathLike | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    limit: int | None = None,
    test_only: bool = False,
    confirm: Callable[[str], bool] | None = None,
    registry: Registry | None = None,
) -> Splits:
    """Load the tiles that ``roadbench run`` uses for the same arguments.

    Parameters
    ----------
    name
        An installed dataset's name.
    data_dir
        The dataset's directory.
    settings
        The dataset's settings by name, with or without the prefix ``dataset.``.
    limit
        The maximum number of tiles per split.
    test_only
        Whether to load the test split alone. The files of the other splits may then be missing.
    confirm
        Receives a prompt and returns whether to download data; by default nothing is downloaded.
    registry
        The registry that resolves `name`; by default that of the installed plugins.

    Returns
    -------
    Splits
        The train, validation and test tiles. If the dataset has no validation split, train tiles are held out.
    """
    values = {key.removeprefix("dataset."): value for key, value in (settings or {}).items()}
    dataset = open_dataset(registry or installed(), name, values, confirm, limit)
    return load_splits(name, dataset, None if data_dir is None else Path(data_dir).expanduser(), test_only=test_only)


def open_dataset(
    registry: Registry,
    name: str,
    settings: Mapping[str, Any],
    confirm: Callable[[str], bool] | None = None,
    limit: int | None = None,
) -> Dataset:
    """Instantiate the dataset `name` with validated `settings`. No tile is loaded.

    The setting ``name`` becomes `Dataset.display_name`, unless the dataset declares a setting of that name.
    """
    if limit is not None and limit < 1:
        raise SettingsError(f"limit must be at least 1 tile; got {limit}.")
    dataset_type, values = registry.dataset(name), dict(settings)
    is_declared = DISPLAY_NAME_SETTING in dataset_type.settings_type.model_fields
    display_name = None if is_declared else _validate_display_name(values.pop(DISPLAY_NAME_SETTING, None))
    dataset = dataset_type(dataset_type.settings_type.resolve(values, f"dataset {name}"))
    dataset.limit, dataset.confirm, dataset.display_name = limit, confirm or dataset.confirm, display_name
    return dataset


def _validate_display_name(value: object) -> str | None:
    if value is None:
        return None
    # `--set dataset.name=2024` is parsed as a number.
    text = str(value).strip() if isinstance(value, str | int | float) else ""
    if not 0 < len(text) <= _MAX_DISPLAY_NAME_LENGTH or len(text.splitlines()) > 1:
        raise SettingsError(
            f"dataset.name must be one line of 1 to {_MAX_DISPLAY_NAME_LENGTH} characters; got {value!r}."
        )
    return text


def load_splits(name: str, dataset: Dataset, data_dir: Path | None, *, test_only: bool = False) -> Splits:
    """Load the tiles, apply the dataset's limit, and hold out train tiles if there is no validation split.

    With `test_only`, the train and validation splits are empty.
    """
    from roadbench.datasets.splits import hold_out_validation  # Listing the plugins imports this module.

    if data_dir is not None:
        check_data_directory(data_dir)
    dataset.is_test_only = test_only
    splits = dataset.load(data_dir)
    if not splits.test:
        raise DatasetError(f"dataset={name!r} has no test tiles with data_dir={data_dir}. Check --data-dir.")
    if test_only:
        splits = replace(splits, train=[], validation=[])
    if dataset.limit is not None:
        train, validation, test = map(dataset.apply_limit, splits.by_name.values())
        notes = (*splits.notes, f"At most {dataset.limit} tiles of each split.")
        splits = replace(splits, train=train, validation=validation, test=test, subset=True, notes=notes)
    return splits if splits.validation or not splits.train else hold_out_validation(splits)
