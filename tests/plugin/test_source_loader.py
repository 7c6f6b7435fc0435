import subprocess
import sys

import cloudpickle

from roadbench.plugin.source_loader import load_file_target

SOURCE = """
def count_lanes():
    return 7

class Example:
    labeller = staticmethod(count_lanes)
"""


def test_loaded_functions_unpickle_in_another_process(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "example.py").write_text(SOURCE)
    _, loaded_class = load_file_target(f"{tmp_path / 'example.py'}:Example")
    command = [sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"]
    result = subprocess.run(command, input=cloudpickle.dumps(loaded_class.labeller), capture_output=True)
    assert (result.returncode, result.stdout.strip()) == (0, b"7"), result.stderr
