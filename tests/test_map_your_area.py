"""Run the commands of docs/map-your-area.md in this process, on a synthetic scene and with a few training steps."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

from roadbench import read_graph
from roadbench.datasets import load_dataset
from roadbench.formats import ReadOptions
from roadbench.graph.conversion import list_polylines
from tests.maps import measure_overlap_m, write_geotiff, write_map

PAGE = (Path(__file__).parents[1] / "docs/map-your-area.md").read_text()
FAST_SETTINGS = "--set steps=2 --set batch_size=2 --set crop_px=96 --set views=1 --set validations=1 --limit 2"
SMALL_NETWORK = "--set pretrained=false --set decoder_width=16 --set encoder_blocks=[1,1,1,1,1]"


def test_guide_finds_deleted_roads_and_routes(roadbench, trained, tmp_path, capsys):
    tile = load_dataset("demo", settings={"size_px": 288, "train_tiles": 1, "test_tiles": 1}).test[0]
    lines = sorted(list_polylines(tile.graph), key=len)
    kept_lines, deleted_lines = lines[:-4], lines[-4:]
    write_geotiff(tmp_path / "town/town.tif", tile.image)
    write_map(tmp_path / "town/roads.shp", kept_lines)
    shutil.copytree(trained[0], tmp_path / "runs/earlier")
    (tmp_path / "route.py").write_text(re.search(r"```python\n(# route.py\n.*?)```", PAGE, re.DOTALL)[1])

    for command in re.findall(r"^\$ (.*)", PAGE, re.MULTILINE):
        if command.startswith("roadbench run"):
            shutil.rmtree(tmp_path / "runs/town", ignore_errors=True)  # The two trainings are alternatives.
            command = re.sub(r"--budget \w+", FAST_SETTINGS, command)
            command += "" if "--init-from" in command else f" {SMALL_NETWORK}"
        program, *arguments = shlex.split(command)
        if program == "python":
            runpy.run_path(*arguments)
            continue
        result = roadbench("", *arguments)
        assert result.code == 0, result.err

    assert re.fullmatch(r"[1-9]\d+ m through the nodes \[.*\]\n", capsys.readouterr().out)
    missing = read_graph("differences.gpkg", options=ReadOptions(where="status = 'missing'"))
    assert measure_overlap_m(missing, deleted_lines, radius_m=6) > 0.5 * missing.length_m > 25
