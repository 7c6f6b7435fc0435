"""Parsing budgets and TOML settings files."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from roadbench.errors import SettingsError

MAX_TOML_BYTES = 2**16  # tomllib's time and memory are quadratic in the length of a dotted key.
_MAX_KEY_PARTS = 32
_DATASET_TABLES = ("dataset", "test_dataset")
_SECONDS_PER_UNIT = {"h": 3600, "m": 60, "min": 60, "s": 1}
_FLOP_PER_PREFIX = {"m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15, "e": 1e18}


class Budget(NamedTuple):
    """A training budget. At most one field is set."""

    seconds: float | None = None
    flop: float | None = None


def parse_budget(text: str | None) -> Budget:
    """Parse a duration such as ``90s`` or ``1h30m``, or a number of operations such as ``70TFLOP``."""
    if text is None:
        return Budget()
    term_pattern, normalized = r"(\d+(?:\.\d+)?)(h|min|m|s)", text.lower().replace(" ", "")
    if match := re.fullmatch(rf"(\d+(?:\.\d+)?)([{''.join(_FLOP_PER_PREFIX)}])flops?", normalized):
        # Rounding makes 0.07PFLOP equal to 70TFLOP, so that their runs are grouped.
        return Budget(flop=float(f"{float(match[1]) * _FLOP_PER_PREFIX[match[2]]:.12g}"))
    if not re.fullmatch(f"(?:{term_pattern})+", normalized):
        raise SettingsError(
            f"Cannot read the budget {text!r}. Give a time with its unit, such as 90s, 10m or 1h30m, "
            "or operations, such as 500GFLOP, 70TFLOP or 2PFLOP."
        )
    terms = re.findall(term_pattern, normalized)
    return Budget(seconds=sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in terms))


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a settings file, enforcing the limits on its size and key depth."""
    try:
        if (size_bytes := path.stat().st_size) > MAX_TOML_BYTES:
            raise ValueError(f"its size of {size_bytes:,} bytes exceeds the limit of {MAX_TOML_BYTES >> 10} KiB")
        text = path.read_text(encoding="utf-8-sig")
        if re.search(rf"(?:\.[^.,=\n]*){{{_MAX_KEY_PARTS}}}[=\]]", text):
            raise ValueError(f"a key has over {_MAX_KEY_PARTS} parts")
        return tomllib.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"Cannot read {path} as TOML in UTF-8: {error}.") from error


def flatten_dataset_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the tables ``dataset`` and ``test_dataset`` with flat keys such as ``dataset.NAME``."""
    flat_settings: dict[str, Any] = {}
    for key, value in settings.items():
        is_table = key in _DATASET_TABLES and isinstance(value, dict)
        flat_settings |= {f"{key}.{name}": item for name, item in value.items()} if is_table else {key: value}
    return flat_settings
