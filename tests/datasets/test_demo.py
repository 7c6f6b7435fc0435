import subprocess
import sys

import numpy as np
import shapely

from roadbench.datasets.demo import Demo, DemoSettings
from tests.graphs import get_degrees


def load_demo(**settings):
    return Demo(DemoSettings(train_tiles=2, validation_tiles=1, **settings)).load(None)


def test_demo_is_deterministic_and_labelled_synthetic():
    splits = load_demo(test_tiles=2)
    assert splits.fingerprint == load_demo(test_tiles=2).fingerprint != load_demo(test_tiles=3).fingerprint
    assert "Synthetic" in splits.notes[0]


def test_demo_has_junctions_overpasses_and_visible_roads():
    tiles = load_demo(test_tiles=6).test
    assert {1, 3, 4} <= {degree for tile in tiles for degree in get_degrees(tile.graph)}
    edges = [shapely.linestrings(tile.graph.segments) for tile in tiles]
    assert any(shapely.crosses(lines[:, None], lines).any() for lines in edges)
    blue = np.array([tile.image[..., 2] for tile in tiles])
    is_road = np.array([tile.graph.to_mask((256, 256)) for tile in tiles])
    assert blue[is_road].mean() > blue[~is_road].mean() + 20


def test_demo_and_splits_work_without_geospatial_libraries():
    code = """
import sys
sys.modules.update(dict.fromkeys(["rasterio", "pyogrio", "pyproj", "affine", "obstore"]))
from roadbench.datasets.demo import Demo, DemoSettings
from roadbench.datasets.splits import hold_out_validation
hold_out_validation(Demo(DemoSettings(train_tiles=2, validation_tiles=1, test_tiles=1, size_px=96)).load(None))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
