import pytest

from roadbench.errors import RunError
from roadbench.leaderboard import compare, render, standings
from tests.records import TILE_SCORES, write_record
from tests.stripes import run_stripe


def make_method(version="1", **changes):
    settings = {"steps": 10, "threshold": 0.5} | changes
    return {"name": "m", "version": version, "preset": "cpu", "settings": settings, "changes": changes}


def list_rows(directory, *columns):
    return sorted(map(tuple, standings(directory).table[list(columns)].to_numpy().tolist()))


def test_reused_weights_get_their_own_row_with_training_settings(tmp_path):
    training = {key: make_method(steps=3)[key] for key in ("version", "settings", "changes")}
    reused = {"weights_from": "ab" * 32, "training": training}
    runs = {
        "trained": (0, {"method": make_method(steps=3)}),
        "same": (1, reused | {"method": make_method(steps=3)}),
        "later": (0, reused | {"method": make_method("2", steps=3, threshold=0.3)}),
        "format-2": (2, {"weights_from": "cd" * 32, "method": make_method(steps=3)}),
    }
    for name, (seed, fields) in runs.items():
        write_record(tmp_path / name, TILE_SCORES, seed=seed, record_fields=fields)
    assert list_rows(tmp_path, "runs", "version", "changes", "reuse") == [
        ("format-2", "1", "steps=3", "reused weights cdcdcdcd of unknown training"),
        ("later", "1", "steps=3", "reused weights, predicted with v2 threshold=0.3"),
        ("same", "1", "steps=3", "reused weights"),
        ("trained", "1", "steps=3", ""),
    ]
    assert "m (cpu) steps=3, reused weights, predicted with v2 threshold=0.3" in render(standings(tmp_path))


def test_repeated_seed_with_other_predictions_gets_its_own_row(tmp_path):
    write_record(tmp_path / "a/run", TILE_SCORES)
    write_record(tmp_path / "b/run", TILE_SCORES, seed=1)
    write_record(tmp_path / "c/run", TILE_SCORES[::-1])
    assert list_rows(tmp_path, "runs", "seeds") == [("a/run b/run", "0 1"), ("c/run", "0")]
    assert "m (cpu) in c/run is not merged" in render(standings(tmp_path))
    with pytest.raises(RunError, match=r"repeat a seed with other predictions.*c.run"):
        compare(tmp_path, tmp_path / "a")


@pytest.mark.parametrize(
    ("first", "second", "row_count"),
    [
        ({"file_sha256": {"predictions": "a"}}, {"file_sha256": {"predictions": "b"}}, 2),
        ({"file_sha256": {"predictions": "a"}}, {"file_sha256": {}}, 1),
        ({"budget_flop": 1e12}, {"budget_flop": 2e12, "seed": 1}, 2),
        ({"method": make_method()}, {"method": make_method(steps=3) | {"changes": {}}, "seed": 1}, 2),
        ({"method": make_method()}, {"method": make_method(added=3) | {"changes": {}}, "seed": 1}, 1),
    ],
    ids=["other predictions", "no hash", "other budget", "other default", "added setting"],
)
def test_runs_with_equal_scores_merge_only_if_equivalent(tmp_path, first, second, row_count):
    write_record(tmp_path / "a", TILE_SCORES, record_fields=first)
    write_record(tmp_path / "b", TILE_SCORES, record_fields=second)
    assert len(standings(tmp_path).table) == row_count


def test_run_with_reused_weights_is_not_a_second_seed(tmp_path):
    run_stripe(tmp_path / "runs/trained")
    run_stripe(tmp_path / "source", seed=1)
    run_stripe(tmp_path / "runs/reused", weights=tmp_path / "source")
    table = standings(tmp_path / "runs").table.set_index("runs")
    assert table[["seeds", "reuse"]].T.to_dict("list") == {"trained": ["0", ""], "reused": ["1", "reused weights"]}
    assert table["train_s"].isna().to_dict() == {"trained": False, "reused": True}
