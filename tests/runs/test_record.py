import json
import shutil
from pathlib import Path

import pytest

from roadbench import runs
from roadbench.errors import RunError
from roadbench.leaderboard import leaderboard, render, standings
from tests.stripes import Stripe, run_stripe


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3"])
def test_stored_formats_open_and_newer_format_is_rejected(tmp_path, name):
    stored = shutil.copytree(Path(__file__).parent / name, tmp_path / "stored")
    record, document = runs.read_record(stored), json.loads((stored / "record.json").read_text())
    assert record.model_dump(mode="json", exclude_unset=True) == document
    assert leaderboard(stored)["apls"].tolist() == standings(stored).table["apls"].tolist() == [record.scores["apls"]]
    assert standings(stored, "spacenet-challenge").table["apls"].tolist() == [1]
    assert "=1+1" in render(standings(stored), "html")
    reused_record = run_stripe(tmp_path / "reused_record", weights=stored)
    assert reused_record.scores.items() >= record.scores.items()
    assert (reused_record.dataset.fingerprint, reused_record.training) == (
        record.dataset.fingerprint,
        record.get_training(),
    )
    assert runs.verify(stored).passed
    for change, message in (({"schema_version": 5}, "newer roadbench"), ({"scores": 3}, "not a valid record")):
        (stored / "record.json").write_text(json.dumps(document | change))
        with pytest.raises(RunError, match=message):
            runs.read_record(stored)


def test_unfinished_format_1_run_resumes_from_weights(tmp_path, monkeypatch):
    stored = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "stored")
    stored_record = runs.read_record(stored)
    (stored / "record.json").unlink()
    monkeypatch.setattr(Stripe, "train", None)
    record = run_stripe(stored, seed=stored_record.seed, settings=stored_record.method.changes)
    assert record.scores.items() >= stored_record.scores.items()
    assert (record.cost.train_s, record.cost.train_flop) == (None, None)
