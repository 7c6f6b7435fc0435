import subprocess
import sys

from roadbench import write_graph
from tests.graphs import CROSSROADS


def test_exit_without_teardown_keeps_status_output_and_exit_handlers(tmp_path):
    def run_evaluate(*arguments):
        script = (
            "import atexit; from roadbench import cli; main = cli.main;"
            "cli.main = lambda: (atexit.register(print, 'handler ran'), main()); cli.run_program()"
        )
        command = [sys.executable, "-c", script, "evaluate", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    write_graph(CROSSROADS, tmp_path / "a.json")
    success, failure = run_evaluate("a.json", "a.json"), run_evaluate("a.json", "absent.json")
    assert (success.returncode, failure.returncode) == (0, 1)
    assert "100.00" in success.stdout
    assert success.stdout.endswith("handler ran\n")
    assert "absent.json" in failure.stderr
