import csv
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from roadbench import write_graph
from roadbench._utils.parsing import parse_budget
from roadbench.cli.options import parse_settings
from roadbench.errors import SettingsError
from roadbench.metrics import PROTOCOLS, SCORES, apls
from tests.graphs import CROSSROADS, OVERPASS, make_graph

ERROR_RGB = (0xE6, 0x19, 0x4B)


def get_stdout(result):
    """Return the stdout of a command that must have succeeded."""
    assert result.code == 0, result.err
    return result.out


@pytest.fixture
def graph_directories(tmp_path):
    for name, proposal in (("a", CROSSROADS), ("=b", OVERPASS), ("c", make_graph())):
        write_graph(CROSSROADS, tmp_path / "truth" / f"{name}.json")
        write_graph(proposal, tmp_path / "proposal" / f"{name}.geojson")


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        ("-m roadbench --help", {"torch", "numpy", "numba", "pandas"}),
        ("-m roadbench methods", {"torch", "numba", "pandas"}),
        ("-m roadbench evaluate truth proposal", {"torch", "pandas", "pycuda", "pluggy", "matplotlib"}),
        # Typer imports pydantic to parse arguments, so only the library call can be checked for it.
        ("-c __import__('roadbench.runs').runs.evaluate_predictions('truth','proposal')", {"torch", "pydantic"}),
        ("-m roadbench evaluate truth proposal --out run", {"torch", "pycuda"}),
        ("-c __import__('roadbench.metrics')", {"torch", "pandas", "pycuda", "rasterio", "networkx"}),
    ],
)
def test_commands_do_not_import_heavy_modules(graph_directories, tmp_path, arguments, forbidden_modules):
    process = subprocess.run(
        [sys.executable, "-v", *arguments.split()], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    imported = {line.split("'")[1] for line in process.stderr.splitlines() if line.startswith("import '")}
    assert "roadbench" in imported
    assert imported & forbidden_modules == set()


def test_evaluate_scores_two_files(roadbench, graph_directories):
    code, out, _ = roadbench("evaluate truth/a.json proposal/=b.geojson --json")
    result = json.loads(out)
    assert (code, result["protocol"], result["tiles"], tuple(result["scores"])) == (0, "standard", 1, SCORES)
    assert result["scores"]["apls"] == apls(CROSSROADS, OVERPASS).score


def test_evaluate_scores_directories_under_several_protocols(roadbench, graph_directories, tmp_path):
    out = get_stdout(roadbench("evaluate truth proposal --protocol standard --protocol spacenet --per-tile tiles.csv"))
    rows = {" ".join(line.split()[:-2]): line.split()[-2:] for line in out.splitlines()}
    assert (rows["Left out of APLS"], rows["Tiles"], rows["Junction F1"]) == (["0", "1"], ["3", "3"], ["50.00", "-"])
    table = list(csv.DictReader((tmp_path / "tiles.csv").open()))
    assert [row["tile"] for row in table] == ["'=b", "a", "c"] * 2
    assert (table[-1]["protocol"], table[-1]["apls"], table[-1]["topo_f1"]) == ("spacenet", "", "0.0")
    result = json.loads(get_stdout(roadbench("evaluate truth proposal --protocol spacenet --metric topo --json")))
    assert (result["scores"]["apls"], result["left_out"]) == (None, {"topo": 1})


def test_evaluate_options_appear_in_signature(roadbench, graph_directories):
    line = "evaluate truth proposal --json --protocol vecroad --pixel-size 0.6 --window=-900,-900,900,900"
    signature = json.loads(get_stdout(roadbench(line, "--set", "apls.seed=2")))["signature"]
    assert signature.endswith("apls.seed=2|pixel_size_m=0.6|window_px=(-900.0,-900.0,900.0,900.0)")


def test_evaluate_rejects_missing_prediction_by_default(roadbench, graph_directories, tmp_path):
    expected = json.loads(get_stdout(roadbench("evaluate truth proposal --json")))
    (tmp_path / "proposal/c.geojson").rename(tmp_path / "proposal/d.geojson")
    code, out, err = roadbench("evaluate truth proposal --json")
    assert (code, out) == (1, "")
    assert "1 of 3 tiles: c" in err
    code, out, err = roadbench("evaluate truth proposal --json --missing empty")
    assert (code, json.loads(out)["scores"], json.loads(out)["missing"]) == (0, expected["scores"], ["c"])
    assert "no truth and were not scored: d" in err


@pytest.mark.parametrize("options", ["", "--image a.png --protocol spacenet-samroad", "--protocol roadtracer"])
def test_show_draws_errors(roadbench, graph_directories, tmp_path, options):
    Image.new("RGB", (200, 200), "grey").save(tmp_path / "a.png")
    code, out, _ = roadbench(f"show truth/a.json proposal/c.geojson {options}")
    pixels = np.asarray(Image.open(tmp_path / out.strip()).convert("RGB"))
    assert code == 0
    assert (pixels == ERROR_RGB).all(axis=2).sum() > 30


def test_run_output_is_accepted_by_leaderboard_and_predict(roadbench, tmp_path):
    config = "pretrained = false\r\nsteps = 9\r\n[dataset]\r\ntrain_tiles = 2\r\ntest_tiles = 2\r\nsize_px = 96\r\n"
    (tmp_path / "quick.toml").write_text(config, encoding="utf-8-sig")
    code, out, err = roadbench("run --method dlinknet --dataset demo --config quick.toml --set steps=2 --seed 5 --json")
    result = json.loads(out)
    assert (code, result["protocol"], result["tiles"], result["method"]["facts"]["steps"]) == (0, "standard", 2, 2)
    assert "Synthetic data" in err
    assert "dlinknet (cpu) pretrained=false steps=2" in get_stdout(roadbench("leaderboard runs"))
    Image.new("RGB", (70, 33)).save(tmp_path / "blank.png")
    assert get_stdout(roadbench("predict", result["run"], "blank.png", "--out", "maps")).split() == [
        f"maps{os.sep}blank.geojson"
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("methods", "dlinknet"),
        ("methods palis", "tau_inv"),
        ("datasets", "spacenet"),
        ("datasets folder", "dataset.pixel_size_m"),
        ("protocols", "spacenet-challenge"),
        *((f"protocols {name}", protocol.signature) for name, protocol in PROTOCOLS.items()),
        ("plugins list", "method palis"),
        ("doctor", "palis's rasterizer"),
        ("--help", "--install-completion"),
        ("--version", "roadbench 0."),
    ],
)
def test_listing_contains_expected_text(roadbench, line, expected):
    assert expected in get_stdout(roadbench(line))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --method pails --dataset demo", "Did you mean 'palis'?"),
        ("run --method palis --dataset space", "Choose from: cityscale, deepglobe, demo"),
        ("run --method palis --dataset demo --set patchpx=8", "Did you mean 'patch_px'?"),
        ("run --method palis --dataset demo --set patch_px=7", "4, 8 or 16"),
        ("run --method palis --dataset demo --set dataset.size=7", "Did you mean 'size_px'?"),
        ("run --method palis --dataset demo --set steps", "KEY=VALUE"),
        ("run --method palis --dataset demo --preset fast", "Choose from: cpu, gpu, paper"),
        ("run --method palis --dataset demo --budget 10", "such as 90s, 10m"),
        ("run --method palis --dataset demo --budget 0s", "above 0"),
        ("run --method palis --dataset demo --device cuda:99", "--device cpu"),
        ("run --method palis --dataset demo --config truth/a.json", "as TOML"),
        ("run --method palis --dataset cityscale", "--data-dir"),
        ("run --method palis --dataset demo --limit 0", "at least 1 tile"),
        ("run --method rl_tracer --dataset demo --processes 2", "trains in one process"),
        ("run --method nowhere.py:Mine --dataset demo", "no file nowhere.py"),
        ("run --method nowhere.py --dataset demo", "Name the class too"),
        ("evaluate spacnet proposal", "Did you mean 'spacenet'?"),
        ("evaluate truth proposal --frame sideways", "Unknown frame"),
        ("evaluate truth proposal --metric apls --out run", "needs all metrics of 'standard'"),
        ("evaluate truth proposal --out truth", "not empty"),
        ("convert truth all.geojson", "holds 3 tiles"),
        ("convert truth/a.json a.docx", "must end in"),
        ("convert truth/a.json truth/c.json", "--overwrite"),
        ("convert truth truth --to json --overwrite", "replace an input"),
        ("compare truth truth", "no finished run"),
        ("sweep truth/a.json", "as TOML"),
        ("leaderboard truth --out table.docx", "Pass --format"),
        ("plugins new My-Net", "lower-case"),
        ("plugins new palis", "already a method"),
        ("plugins new mine --out truth", "already exists"),
        ("run --method palis --dataset spacenet --data-dir nowhere", "does not exist"),
        ("run --method palis --dataset spacenet --data-dir truth", "no files of spacenet"),
        ("run --method palis --dataset folder --data-dir truth", "images/ beside masks/"),
        ("evaluate truth nowhere", "no file or directory nowhere"),
        ("evaluate truth truth/a.json", "two files or two directories"),
        ("evaluate . truth", "no graphs in"),
        ("evaluate truth proposal --protocol go", "Unknown protocol"),
        ("evaluate truth proposal --window 0,0,9,9", "only to the protocols"),
        ("evaluate truth proposal --per-tile truth/a.json", "must end in .csv"),
        ("show truth/a.json truth/c.json --out a.txt", "must end in"),
        ("predict truth a.png --out maps", "not a finished run"),
        ("leaderboard truth", "no finished run"),
    ],
)
def test_invalid_input_prints_one_error_and_writes_nothing(roadbench, graph_directories, tmp_path, line, message):
    code, out, err = roadbench(line)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["proposal", "truth"]


def test_unreachable_pretrained_weights_print_one_error(tmp_path):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        hub_environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}",
            "HF_HOME": str(tmp_path / "hub"),
        }
        line = "-m roadbench run --method palis --dataset demo --set dataset.train_tiles=2 --out run"
        process = subprocess.run(
            [sys.executable, *line.split()],
            cwd=tmp_path,
            env=os.environ | hub_environment,
            capture_output=True,
            text=True,
        )
    assert process.returncode == 1
    *log_lines, message = process.stderr.splitlines()
    assert "pretrained=false" in message
    assert all(
        line.startswith(("palis on demo", "Compiling", "Downloading the pretrained weights")) for line in log_lines
    )
    assert not (tmp_path / "run").exists()


def test_budgets_and_settings_are_parsed():
    texts = ("90s", "10m", "1h30m", "1.5 H", "2min")
    assert [parse_budget(text).seconds for text in texts] == [90, 600, 5400, 5400, 120]
    with pytest.raises(SettingsError):
        parse_budget("-5m")
    assignments = ["a=1", "b = 1e-3", "c=[1, 2]", "d=mask+axis", "e=none", "f=true"]
    assert parse_settings(assignments) == {"a": 1, "b": 1e-3, "c": [1, 2], "d": "mask+axis", "e": None, "f": True}
