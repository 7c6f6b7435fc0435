import json
import shutil
from pathlib import Path

import pytest

from roadbench import RoadGraph, write_graph
from roadbench.errors import RunError
from roadbench.leaderboard import compare, render, standings
from roadbench.metrics import evaluate, get_protocol
from roadbench.metrics.protocols import STANDARD_V1
from roadbench.runs.storage import hash_entry
from tests.records import TILE_SCORES, write_record
from tests.stripes import run_stripe

RECORD_DIRECTORY = Path(__file__).parents[2] / "leaderboards/records"
FORMAT_2_RUN = Path(__file__).parents[1] / "runs/format-2"
UNRELATED_ROAD = RoadGraph([(1, 1), (3, 40)], [(0, 1)])


def edit_record(directory, **fields):
    path = directory / "record.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def copy_without_graphs(source, destination):
    return shutil.copytree(source, destination, ignore=shutil.ignore_patterns("truth", "predictions"))


def test_unstored_protocol_rescores_predictions(trained):
    directory, record = trained
    truths, proposals = (
        {tile_id: directory / subdirectory / f"{tile_id}.json" for tile_id in record.dataset.split["test"]}
        for subdirectory in ("truth", "predictions")
    )
    expected = evaluate(truths, proposals, "spacenet").summary.scores["topo_f1"]
    assert standings(directory, "spacenet").table["topo_f1"][0] == expected


def test_literature_protocol_rescores_unclipped_truth(tmp_path):
    record = run_stripe(tmp_path / "run")
    assert standings(tmp_path, "spacenet-challenge").table["apls"].tolist() == [1]
    for tile_id in record.dataset.split["test"]:
        write_graph(UNRELATED_ROAD, tmp_path / f"run/unclipped-truth/{tile_id}.json")
    with pytest.raises(RunError, match="unclipped-truth does not match the hash"):
        standings(tmp_path, "spacenet-challenge")
    hashes = record.file_sha256 | {"unclipped-truth": hash_entry(tmp_path / "run/unclipped-truth")}
    edit_record(tmp_path / "run", file_sha256=hashes)
    assert standings(tmp_path, ["standard", "spacenet-challenge"]).table["apls"].tolist() == [1, 0]


def test_unstored_protocol_without_predictions_raises(tmp_path):
    with pytest.raises(RunError, match="no predictions to score"):
        standings(write_record(tmp_path, TILE_SCORES), "spacenet")


def test_version_1_is_rescored_only_with_graphs_and_never_modified(tmp_path):
    complete = shutil.copytree(FORMAT_2_RUN, tmp_path / "complete")
    copy_without_graphs(FORMAT_2_RUN, tmp_path / "record-only")
    original_hash = hash_entry(tmp_path)
    for protocol in ("standard", "stored"):
        table = standings(tmp_path, protocol).table.set_index("runs")
        assert table["signature"].to_dict() == {
            "complete": get_protocol().signature,
            "record-only": STANDARD_V1.signature,
        }
        assert (table["rank"].tolist(), table["geo_f1"].isna().tolist()) == ([1, 1], [False, True])
    assert "protocol standard version 1" in render(standings(tmp_path))
    assert compare(complete, complete).signature == get_protocol().signature
    assert compare(complete, tmp_path / "record-only").signature == STANDARD_V1.signature
    assert hash_entry(tmp_path) == original_hash


def test_compare_rejects_version_1_against_version_2(tmp_path):
    old = copy_without_graphs(FORMAT_2_RUN, tmp_path / "old")
    dataset = json.loads((old / "record.json").read_text())["dataset"]
    new = write_record(
        tmp_path / "new", dict.fromkeys(dataset["split"]["test"], 0.5), record_fields={"dataset": dataset}
    )
    with pytest.raises(RunError, match=r"different signatures.*standard\|v1.*standard\|v2"):
        compare(old, new)


@pytest.mark.parametrize(
    "corrupt",
    [lambda text: text.replace("t3,", "t4,"), lambda text: text[:200], lambda text: text + "x,y\n"],
    ids=["duplicate tile", "truncated", "extra row"],
)
def test_corrupt_score_file_is_named_in_error(tmp_path, corrupt):
    for name in "abc":
        write_record(tmp_path / name, TILE_SCORES, name, record_fields={"file_sha256": {}})
    path = tmp_path / "b/scores.csv"
    path.write_text(corrupt(path.read_text()))
    with pytest.raises(RunError, match=r"b.scores\.csv is not a valid score file"):
        standings(tmp_path)


@pytest.mark.parametrize(
    ("record_fields", "replacement", "message"),
    [
        ({"file_sha256": {}}, TILE_SCORES + 1e-4, "does not match its record: apls is"),
        ({}, TILE_SCORES[::-1], "does not match the hash"),
    ],
    ids=["summary", "hash"],
)
def test_replaced_score_file_is_rejected(roadbench, tmp_path, record_fields, replacement, message):
    write_record(tmp_path / "run", TILE_SCORES, record_fields=record_fields)
    shutil.copy(write_record(tmp_path / "other", replacement) / "scores.csv", tmp_path / "run")
    for command in ("leaderboard run", "compare other run"):
        result = roadbench(command)
        assert (result.code, result.out) == (1, "")
        assert message in result.err


def test_edited_record_score_is_rejected(tmp_path):
    edit_record(write_record(tmp_path, [0.5]), scores={"apls": 0.6})
    with pytest.raises(RunError, match=r"apls is 0\.5, but the record has 0\.6"):
        standings(tmp_path)


@pytest.mark.parametrize("subdirectory", ["predictions", "truth"])
@pytest.mark.parametrize("has_hashes", [False, True])
def test_replaced_graph_is_rejected_when_read(tmp_path, subdirectory, has_hashes):
    directory = tmp_path / "run"
    run_stripe(directory) if has_hashes else shutil.copytree(FORMAT_2_RUN, directory)
    write_graph(UNRELATED_ROAD, directory / subdirectory / "b.json")
    message = f"{subdirectory} does not match the hash" if has_hashes else "do not match its record"
    with pytest.raises(RunError, match=message):
        standings(directory, "spacenet-challenge")
    with pytest.raises(RunError, match=message):
        render(standings(directory), "html")


def test_rescoring_rejects_tile_id_with_separator(tmp_path):
    (write_record(tmp_path, {"../a": 0.5}) / "predictions").mkdir()
    with pytest.raises(RunError, match="valid file name"):
        standings(tmp_path, "spacenet")


def test_committed_records_load_and_compare(roadbench):
    runs = [run for board in standings(RECORD_DIRECTORY, "stored").boards for row in board.rows for run in row["runs"]]
    assert len(runs) == len(list(RECORD_DIRECTORY.rglob("scores*.csv"))) > 0
    assert {path.suffix for path in RECORD_DIRECTORY.rglob("*.*")} == {".json", ".csv"}
    assert roadbench(f"leaderboard {RECORD_DIRECTORY}").code == 0
    (board,) = standings(RECORD_DIRECTORY / "massachusetts").boards
    best, worst = (board.ranked_rows[index]["runs"][0].directory for index in (0, -1))
    assert compare(best, worst).scores.loc["apls", "p"] < 0.001
