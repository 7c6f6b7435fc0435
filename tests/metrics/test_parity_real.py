"""Agreement with the original scripts on real graphs."""

import csv
import math
import re
from functools import cache

import numpy as np
import pytest

from roadbench import read_graph
from roadbench.formats import graph_files
from roadbench.metrics import apls, evaluate, junction_f1, topo
from roadbench.metrics.protocols import STANDARD_V1
from tests.shared import PARITY_DIRECTORY, needs_shared

pytestmark = needs_shared


def read_reference_rows(filename, *implementations):
    if not PARITY_DIRECTORY.is_dir():
        return []
    with (PARITY_DIRECTORY / filename).open() as file:
        rows = [row for row in csv.DictReader(file) if row["implementation"] in implementations]
    return [
        pytest.param(row, id=f"{row['case']}-{row['implementation']}-{row['preset']}")
        for row in rows
        if row.get("runs") != "0"
    ]


@cache
def read_pair(case):
    return tuple(read_graph(PARITY_DIRECTORY / "pairs" / case / f"{role}.json") for role in ("truth", "proposal"))


@cache
def evaluate_test_set(protocol):
    truths, proposals = (graph_files(PARITY_DIRECTORY / "spacenet-test" / role) for role in ("truth", "proposal"))
    return evaluate(truths, proposals, protocol, jobs=1)


@pytest.mark.parametrize("row", read_reference_rows("apls.csv", "go", "go_fastpaths"))
def test_apls_matches_go_scorer(row):
    std = row["score_sd"]
    if not std:  # The unseeded script ran once, so use the standard deviation of the repeated runs.
        repeated_rows = [parameter.values[0] for parameter in read_reference_rows("apls.csv", "go_fastpaths")]
        (std,) = [repeated["score_sd"] for repeated in repeated_rows if repeated["case"] == row["case"]]
    tolerance = 0.002 + 4 * float(std) if float(std) > 0 else 1e-6
    score = apls(*read_pair(row["case"]), row["preset"].replace("_", "-")).score
    assert score == pytest.approx(float(row["score_mean"]), abs=tolerance, nan_ok=True)


@pytest.mark.parametrize("row", read_reference_rows("apls.csv", "java"))
def test_apls_matches_java_scorer(row):
    plain_rule_match = re.search(r"plain rule in SPEC gives ([\d.]+)", row["note"])
    protocol = {"metres": "spacenet-challenge", "pixels": "vecroad"}[row["preset"]]
    expected = float(plain_rule_match[1] if plain_rule_match else row["score_mean"])
    assert apls(*read_pair(row["case"]), protocol).score == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("row", read_reference_rows("topo-and-junctions.csv", "sam_road"))
def test_topo_matches_samroad_script(row):
    result = topo(*read_pair(row["case"]), row["preset"])
    expected = [float(row[name]) for name in ("precision", "recall", "f1")]
    assert [result.precision, result.recall, result.f1] == pytest.approx(expected, abs=1e-4)
    assert row["detail"] == f"seeds={len(result.seeds)} paired={result.paired.sum()} kept={result.kept.sum()}"


@pytest.mark.parametrize("row", read_reference_rows("topo-and-junctions.csv", "vecroad-ordered", "roadtracer-ordered"))
def test_junctions_match_original_scripts(row):
    result = junction_f1(*read_pair(row["case"]), row["implementation"].removesuffix("-ordered"))
    for name in ("precision", "recall", "f1"):
        if row[name]:
            assert getattr(result, name) == pytest.approx(float(row[name]), abs=1e-6)
    counts = [float(number) for number in re.findall(r"=([\d.]+)", row["detail"])]
    assert [result.total, result.correct, result.extra] == pytest.approx(counts, abs=1e-6)


def test_spacenet_summary_matches_original_scripts():
    summary = evaluate_test_set("spacenet").summary
    assert summary.tiles == 382
    assert summary.left_out == {"apls": 24, "topo": 9}
    assert summary.scores["apls"] == pytest.approx(0.7251, abs=0.002)
    assert summary.scores["topo_f1"] == pytest.approx(0.80164, abs=0.0005)


def test_spacenet_tile_scores_match_original_scripts():
    with (PARITY_DIRECTORY / "spacenet-test.csv").open() as file:
        expected_rows = list(csv.DictReader(file))
    assert len(expected_rows) == 191
    for row in expected_rows:
        actual = evaluate_test_set("spacenet").rows[row["tile"]]
        assert math.isnan(actual["apls"]) == math.isnan(float(row["apls_go_run1"] or "nan")), row["tile"]
        # Two edges of this proposal overlap exactly, and the script picks one by the order of its R-tree.
        tolerance = 4e-4 if row["tile"] == "AOI_2_Vegas_833" else 1e-7
        for name in ("topo_precision", "topo_recall"):
            assert actual[name] == pytest.approx(float(row[name]), abs=tolerance), row["tile"]


def test_challenge_mean_matches_java_scorer():
    table = evaluate_test_set("spacenet-challenge").table
    assert np.mean(table["apls"]) == pytest.approx(0.5576, abs=0.002)


def test_standard_version_1_scores_are_unchanged():
    scores = evaluate_test_set(STANDARD_V1).summary.scores
    expected = {"apls": 0.558358943, "topo_f1": 0.7948021894, "junction_f1": 0.6770920878, "geo_f1": None}
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-9)


def test_standard_summary_counts_every_tile_and_is_near_reference():
    summary = evaluate_test_set("standard").summary
    assert set(summary.left_out.values()) == {0}
    assert summary.scores["apls"] == pytest.approx(0.5584, abs=0.005)
    assert summary.scores["topo_f1"] == pytest.approx(0.79, abs=0.025)
