"""Paths to the real data in ../shared. Tests that require it are skipped if it is absent, except in CI."""

import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
DATA_DIRECTORY = SHARED / "data"
PARITY_DIRECTORY = SHARED / "parity"

needs_shared = pytest.mark.skipif(not SHARED.is_dir() and not os.environ.get("CI"), reason="needs ../shared")
