import pandas as pd
import pytest

from roadbench.leaderboard import find_records, leaderboard, standings
from tests.records import TILE_SCORES, write_record


def test_standings_merge_seeds_and_separate_fingerprints(tmp_path):
    cities = {"north": [f"t{i}" for i in range(20)], "south": [f"t{i}" for i in range(20, 60)]}
    runs = [("a0", 0, "a", 0), ("a1", 0.1, "a", 1), ("a1-repeated", 0.1, "a", 1), ("b", 0.07, "b", 0)]
    for name, offset, method, seed in runs:
        write_record(tmp_path / name, TILE_SCORES + offset, method, seed, cities=cities)
    write_record(tmp_path / "other", TILE_SCORES[:9], fingerprint="g")
    result = standings(tmp_path)
    expected_rows = [[1, "b", "0"], [2, "a", "0 1"], [1, "m", "0"]]
    assert result.table[["rank", "method", "seeds"]].to_numpy().tolist() == expected_rows
    row = result.table.set_index("method").loc["a"]
    assert (row["apls"], row["apls_sd"]) == pytest.approx((TILE_SCORES.mean() + 0.05, 0.1 / 2**0.5))
    assert standings(tmp_path / "a0").table.eval("apls_high - apls_low")[0] == pytest.approx(
        2 * 1.96 * TILE_SCORES.std() / 60**0.5, rel=0.15
    )
    assert row["apls_high"] - row["apls_low"] > 4 * row["apls_sd"]
    expected_means = {"north": TILE_SCORES[:20].mean() + 0.05, "south": TILE_SCORES[20:].mean() + 0.05}
    assert result.cities.query("method == 'a'").set_index("city")["apls"].to_dict() == pytest.approx(expected_means)


def test_ties_share_rank_and_undefined_scores_come_last(tmp_path):
    for name, score in {"a": float("nan"), "b": 0.2, "c": 0.5, "d": 0.5}.items():
        write_record(tmp_path / name, [score], name)
    records = find_records([tmp_path])
    for table, last_rank in ((standings(records).table, 4), (leaderboard(records), pd.NA)):
        assert table["method"].tolist() == ["c", "d", "b", "a"]
        assert table["rank"].tolist() == [1, 1, 3, last_rank]
