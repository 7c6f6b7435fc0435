"""``roadbench evaluate --explain``."""

import json

import pandas as pd
import pytest
from typer.testing import CliRunner

from roadbench import RoadGraph, write_graph
from roadbench.cli import app
from roadbench.errors import ProtocolError
from tests.graphs import CROSSROADS, OVERPASS


@pytest.fixture
def run_evaluate(tmp_path):
    """Return a function that evaluates three tiles: a perfect one, one with a gap, and an empty one."""
    for role, graphs in (("truth", [CROSSROADS] * 3), ("proposal", [CROSSROADS, OVERPASS, RoadGraph()])):
        (tmp_path / role).mkdir()
        for tile, graph in zip("abc", graphs, strict=True):
            write_graph(graph, tmp_path / role / f"{tile}.json")
    arguments = ["evaluate", tmp_path / "truth", tmp_path / "proposal"]
    return lambda *options: CliRunner().invoke(app, [*map(str, arguments), *map(str, options)], catch_exceptions=False)


def test_json_and_per_tile_columns_sum_to_lost_apls(run_evaluate, tmp_path):
    output = json.loads(run_evaluate("--explain", "--json", "--per-tile", tmp_path / "tiles.csv").stdout)
    explanation = output["explain"]
    assert explanation["signature"] == output["signature"]
    assert sum(explanation["losses"].values()) + explanation["remainder"] == pytest.approx(1 - output["scores"]["apls"])
    table = pd.read_csv(tmp_path / "tiles.csv", index_col="tile")
    assert table["loss_missing_roads"].tolist() == [0, 0, 1]
    assert table["loss_gaps"].tolist() == pytest.approx([0, 1 - table["apls"]["b"], 0], abs=1e-3)
    assert "explain" not in json.loads(run_evaluate("--json").stdout)


def test_table_lists_points_under_standard_beside_other_protocols(run_evaluate):
    lines = run_evaluate("--explain", "--protocol", "spacenet", "--protocol", "standard").stdout.splitlines()
    cells = next(line for line in lines if line.startswith("Missing roads")).split()
    assert cells[2] == cells[4] == "33.33"


def test_legacy_protocol_alone_is_rejected_before_writing(run_evaluate, tmp_path):
    with pytest.raises(ProtocolError, match="only under protocol 'standard'"):
        run_evaluate("--explain", "--protocol", "spacenet", "--per-tile", tmp_path / "tiles.csv")
    assert not (tmp_path / "tiles.csv").exists()
