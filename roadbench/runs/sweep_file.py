"""Expansion of a sweep's TOML file into jobs."""

import hashlib
import json
import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, model_validator

from roadbench._utils.parsing import flatten_dataset_settings, parse_budget, read_toml
from roadbench.errors import SettingsError
from roadbench.plugin import Settings, installed
from roadbench.plugin.source_loader import is_file_target
from roadbench.runs.directory import sanitize_filename
from roadbench.runs.planning import RunSetup, resolve_run
from roadbench.runs.weights import is_hub_source

MAX_RUNS = 10_000

_PATH_OPTIONS = ("data_dir", "test_data_dir", "weights", "init_from")


class _Grid(Settings):
    """One ``[[grid]]`` table, merged with the top-level keys."""

    methods: list[str] | None = Field(None, min_length=1)
    datasets: list[str] | None = Field(None, min_length=1)
    data_dirs: dict[str, str] = Field(default_factory=dict)
    test_datasets: list[str] | None = Field(None, min_length=1)
    test_data_dirs: dict[str, str] = Field(default_factory=dict)
    weights: list[str] | None = Field(None, min_length=1)
    init_from: str | None = None
    seeds: list[int] | None = Field(None, min_length=1)
    preset: str | None = None
    budget: str | None = None
    limit: PositiveInt | None = None
    processes: PositiveInt = 1
    name: str | None = None
    track: str | None = None
    set: dict[str, Any] = Field(default_factory=dict)
    vary: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_required_keys(self) -> Self:
        if not (self.methods or self.weights or self.init_from):
            raise ValueError("methods is required, unless weights or init_from is given")
        if not (self.datasets or (self.weights and self.test_datasets)):
            raise ValueError("datasets is required, unless weights and test_datasets are given")
        if self.test_data_dirs and not self.test_datasets:
            raise ValueError("test_data_dirs is given without test_datasets")
        return self

    @property
    def axes(self) -> list[list[Any]]:
        """The lists whose Cartesian product is the grid's jobs. An omitted list has the single value None."""
        seeds = self.seeds or (None if self.weights else [0])
        lists = (seeds, self.datasets, self.test_datasets, self.methods, self.weights, *self.vary.values())
        return [values or [None] for values in lists]


@dataclass(frozen=True)
class Job:
    """One run of a sweep: the name of its directory, and the arguments of `run`."""

    name: str
    method: str | None
    dataset: str | None
    options: dict[str, Any]

    def resolve_setup(self, device: str, **changes: Any) -> RunSetup:
        """Validate and resolve the arguments, with `changes` to `options`, without loading tiles."""
        return resolve_run(self.method, self.dataset, registry=installed(), device=device, **self.options | changes)


def read_sweep(path: Path) -> list[Job]:
    """Return the distinct jobs of a sweep file, grid by grid and seed by seed. Paths are relative to the file."""
    document = read_toml(path)
    tables = document.pop("grid", [{}])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise SettingsError(f"In {path}, each grid must be a table that begins with [[grid]].")
    grids = [_Grid.resolve(_merge_config(document, table), str(path)) for table in tables]
    if (run_count := sum(math.prod(map(len, grid.axes)) for grid in grids)) > MAX_RUNS:
        raise SettingsError(f"{path} specifies {run_count:,} runs; the limit is {MAX_RUNS:,}. Split the sweep.")
    jobs = {job.name: job for grid in grids for job in _expand_grid(grid, path.resolve().parent)}
    return list(jobs.values())


def _merge_config(defaults: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Apply a grid's `overrides` to the top-level `defaults`. Nested tables are merged key by key."""
    merged = defaults | overrides
    for key in ("set", "vary", "data_dirs", "test_data_dirs"):
        tables = [config[key] for config in (defaults, overrides) if key in config]
        if all(isinstance(table, dict) for table in tables):
            merged[key] = {name: value for table in tables for name, value in flatten_dataset_settings(table).items()}
    return merged


def _expand_grid(grid: _Grid, base_directory: Path) -> list[Job]:
    jobs, budget = [], parse_budget(grid.budget)
    for seed, dataset, test_dataset, method, weights, *values in product(*grid.axes):
        settings, data_dir = grid.set | dict(zip(grid.vary, values, strict=True)), grid.data_dirs.get(dataset)
        options: dict[str, Any] = {
            "preset": grid.preset,
            "budget_s": budget.seconds,
            "limit": grid.limit,
            "processes": grid.processes,
        }
        optional = {
            "budget_flop": budget.flop,
            "test_dataset": test_dataset,
            "test_data_dir": grid.test_data_dirs.get(test_dataset, grid.data_dirs.get(test_dataset)),
            "weights": weights,
            "init_from": grid.init_from,
            "name": grid.name,
        }
        # Unset options are omitted, so that the names of existing runs stay valid.
        options |= {key: value for key, value in optional.items() if value is not None}
        # Hash the paths as written, so that job names do not depend on the location of the sweep file.
        job_key = json.dumps([method, dataset, data_dir, options, settings], sort_keys=True, default=str)
        name_parts = (
            (method or ("reused" if weights else "fine-tuned")).rpartition(":")[2],
            *(dataset, test_dataset, hashlib.sha256(job_key.encode()).hexdigest()[:8]),
            None if seed is None else f"seed{seed}",
        )
        options |= {"seed": seed, "settings": settings, "data_dir": data_dir, "track": grid.track}
        for key in _PATH_OPTIONS:
            if options.get(key) and not is_hub_source(options[key]):
                options[key] = base_directory / Path(options[key]).expanduser()
        method_target = str(base_directory / method) if method and is_file_target(method) else method
        jobs.append(Job(sanitize_filename("-".join(filter(None, name_parts))), method_target, dataset, options))
    return jobs
