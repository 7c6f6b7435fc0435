"""Run docs/pytorch-model.md in this process, because each of its commands would import torch again."""

import json
import runpy
import shlex
import sys
from pathlib import Path

from tests.test_docs import CODE_BLOCK_PATTERN, FILE_HEADER_PATTERN, ROOT


def test_guide_ranks_a_checkpoint_on_two_datasets(roadbench, monkeypatch):
    *files, (_, shell_code) = CODE_BLOCK_PATTERN.findall((ROOT / "docs/pytorch-model.md").read_text())
    for _, code in files:
        Path(FILE_HEADER_PATTERN.match(code)["path"]).write_text(code)
    training_command, assignment, *commands = shell_code.replace("\\\n", "").splitlines()
    monkeypatch.syspath_prepend(Path.cwd())
    runpy.run_path(training_command.removeprefix("python "), run_name="__main__")
    del sys.modules["model"]
    variable, value = shlex.split(assignment)[0].split("=", 1)
    for command in commands:
        program, *arguments = shlex.split(command.replace(f"${variable}", value))
        result = roadbench(*arguments)
        assert (program, result.code) == ("roadbench", 0), result.err
    assert result.out.count("My net") == 2
    assert "Trained on Towns, tested on Villages" in result.out
    scores = [json.loads(path.read_text())["scores"]["topo_f1"] for path in Path("runs").glob("*/record.json")]
    assert len(scores) == 2
    assert min(scores) > 0.2, scores
