import json

import numpy as np
import pytest

from roadbench.leaderboard import compare, standings
from tests.records import TILE_SCORES, write_record


def write_seeds(directory, offsets):
    for seed, offset in enumerate(offsets):
        write_record(directory / str(seed), TILE_SCORES + offset, directory.name, seed)
    return directory


@pytest.mark.parametrize("offsets", [[0], [0, 0.02, 0.05]])
def test_compare_run_with_itself_gives_p_value_1(roadbench, tmp_path, offsets):
    write_seeds(tmp_path / "a", offsets)
    result = roadbench("compare a a --json")
    assert result.code == 0
    assert {(row["p"], row["difference"]) for row in json.loads(result.out)["scores"].values()} == {(1, 0)}


def test_compare_distinguishes_small_gain_from_noise(roadbench, tmp_path):
    noise = np.random.default_rng(2).normal(0, 0.02, 60)
    noise[7] = 0.09
    baseline = write_record(tmp_path / "baseline", TILE_SCORES, "baseline")
    with_gain, with_noise = (
        compare(write_record(tmp_path / name, TILE_SCORES + offset + noise - noise.mean(), name), baseline)
        for name, offset in (("gain", 0.01), ("noise", 0.001))
    )
    assert with_gain.scores.loc["apls", "p"] < 0.01
    assert with_noise.scores.loc["apls", "p"] > 0.5
    assert 0 < with_gain.scores.loc["apls", "low"] < 0.01 < with_gain.scores.loc["apls", "high"]
    assert with_gain.tiles.index[0] == "t7"
    result = roadbench("compare gain baseline")
    assert result.code == 0
    assert "\nt7 " in result.out


def test_two_tiles_cannot_be_significant(roadbench, tmp_path):
    a, b = write_record(tmp_path / "a", [0.9, 0.8]), write_record(tmp_path / "b", [0.2, 0.1])
    assert compare(a, b).scores.loc["apls", ["low", "high", "p"]].tolist() == [-1, 1, 0.5]
    assert "no difference can reach p = 0.05" in roadbench("compare a b").out


def test_seed_variance_counts(tmp_path):
    baseline = write_seeds(tmp_path / "baseline", [-0.001, 0, 0.001])
    stable, unstable = (
        write_seeds(tmp_path / "stable", [0.019, 0.02, 0.021]),
        write_seeds(tmp_path / "x", [-0.04, 0.02, 0.08]),
    )
    assert compare(stable, baseline).scores.loc["apls", "p"] < 0.01
    assert compare(unstable, baseline).scores.loc["apls", "p"] > 0.3
    assert compare(unstable, baseline / "1").scores.loc["apls", "p"] > 0.3
    assert standings([unstable, baseline]).table["tied_with_leader"].all()


def test_more_runs_are_corrected_and_agree_with_the_table(roadbench, tmp_path):
    paths = [
        write_record(tmp_path / name, TILE_SCORES[:6] + offset, name)
        for name, offset in zip("abc", (0.1, 0.05, 0), strict=True)
    ]
    assert compare(*paths[:2]).scores.loc["apls", "p"] == 2 / 2**6
    assert not standings(paths[:2]).table["tied_with_leader"].any()
    pairs = compare(*paths).pairs.query("score == 'apls'")
    assert pairs[["p_uncorrected", "p"]].to_numpy().tolist() == [[2 / 2**6, 3 * 2 / 2**6]] * 3
    assert (pairs["low"] < 0).all()
    assert standings(paths).table["tied_with_leader"].all()
    output = roadbench("compare a b c").out
    assert "A is b and B is c" in output
    assert "corrected for 3 pairs" in output
    assert json.loads(roadbench("compare a b c --json").out)["runs"] == ["a", "b", "c"]


def test_protocol_and_score_can_be_positional(tmp_path):
    run = write_record(tmp_path, TILE_SCORES)
    assert compare(run, run, "standard", "topo_f1").by == "topo_f1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("runs/a c runs/b", "have different dataset fingerprints"),
        ("runs/a runs", "contains runs with 2 different dataset fingerprints"),
        ("runs/a .", "contains 2 combinations of method, settings"),
    ],
)
def test_compare_rejects_incomparable_runs(roadbench, tmp_path, arguments, message):
    write_record(tmp_path / "runs/a", TILE_SCORES)
    write_record(tmp_path / "runs/b", TILE_SCORES, fingerprint="g")
    write_record(tmp_path / "c", TILE_SCORES, "other")
    result = roadbench(f"compare {arguments}")
    assert result.code != 0
    assert message in result.err
