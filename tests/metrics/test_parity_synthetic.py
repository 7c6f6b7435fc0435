"""Agreement with the original scripts on synthetic graphs stored with the tests.

pairs/scores.json holds the scripts' output: Sat2Graph's and SAM-Road's Go APLS (the mean and standard
deviation of 12 runs, since it is unseeded), the SpaceNet challenge's Java APLS, SAM-Road's TOPO, and
VecRoad's junction counts, which it rounds.
"""

import json
from pathlib import Path

import pytest

from roadbench import read_graph
from roadbench.metrics import apls, junction_f1, topo

PAIRS_DIRECTORY = Path(__file__).parent / "pairs"
EXPECTED_SCORES = json.loads((PAIRS_DIRECTORY / "scores.json").read_text())


def list_cases(metric):
    return [
        (case, protocol, value)
        for case, scores in EXPECTED_SCORES.items()
        for protocol, value in scores[metric].items()
    ]


def read_pair(case):
    return [read_graph(PAIRS_DIRECTORY / f"{case}.{role}.json") for role in ("truth", "proposal")]


@pytest.mark.parametrize(("case", "protocol", "expected"), list_cases("go_apls"))
def test_apls_matches_go_scorer(case, protocol, expected):
    mean, std = expected
    assert apls(*read_pair(case), protocol).score == pytest.approx(mean, abs=0.002 + 4 * std if std else 1e-6)


@pytest.mark.parametrize(("case", "protocol", "expected"), list_cases("java_apls"))
def test_apls_matches_java_scorer(case, protocol, expected):
    assert apls(*read_pair(case), protocol).score == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(("case", "protocol", "expected"), list_cases("topo"))
def test_topo_matches_samroad_script(case, protocol, expected):
    result = topo(*read_pair(case), protocol)
    assert [result.precision, result.recall] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("case", "protocol", "expected"), list_cases("junctions"))
def test_junction_counts_match_vecroad_script(case, protocol, expected):
    result = junction_f1(*read_pair(case), protocol)
    assert [result.total, round(result.correct), round(result.extra)] == expected
