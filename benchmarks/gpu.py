"""Run the GPU tests, and time the rasterizer and the methods' training step and prediction.

It takes at most eight minutes, and needs no download and no GDAL. With ``--device cpu`` it runs on tiny sizes, which
checks the script and measures nothing useful.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from roadbench.runs.hardware import describe_hardware, select_device

ROOT = Path(__file__).parents[1]
TIME_LIMIT_S = 470
_DEFAULT_METHODS = ["palis", "dlinknet", "rl_tracer"]
_FIGURES = {
    "step_ms": "Training step, ms",
    "q_update_ms": "Q update, ms",
    "predict_ms": "Prediction, ms a tile",
    "train_s": "Training with start-up, s",
    "apls": "APLS",
}


class Runner:
    """Runs Python subprocesses before one shared deadline, and collects their failures."""

    def __init__(self) -> None:
        self.deadline = time.monotonic() + TIME_LIMIT_S
        self.failures: list[str] = []

    def run_python(self, label: str, *arguments: object, source_directory: Path = ROOT) -> str | None:
        """Return the standard output, or None on failure. `source_directory` holds the roadbench package."""
        print(f"Running: {label}", file=sys.stderr, flush=True)
        search_path = os.pathsep.join(filter(None, (str(source_directory), os.environ.get("PYTHONPATH"))))
        try:
            return subprocess.run(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | {"PYTHONPATH": search_path, "HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"},
                stdout=subprocess.PIPE,
                encoding="utf-8",
                check=True,
                timeout=max(self.deadline - time.monotonic(), 0),
            ).stdout.strip()
        except subprocess.TimeoutExpired:
            self.failures.append(f"{label}: exceeded the time limit of {TIME_LIMIT_S} s")
        except subprocess.CalledProcessError as error:
            print(error.stdout, file=sys.stderr)
            self.failures.append(f"{label}: exit status {error.returncode}")
        return None


def run_gpu_tests(runner: Runner) -> str:
    """Run the tests marked ``gpu``, and return pytest's summary. Other test modules may import GDAL."""
    paths = sorted(path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text(encoding="utf-8"))
    output = runner.run_python("GPU tests", "-m", "pytest", "-q", "-m", "gpu", *paths)
    return f"GPU tests: {output.splitlines()[-1] if output else 'failed'}"


def time_methods(runner: Runner, names: list[str], device: str, baseline_directory: Path | None) -> str:
    """Return a Markdown table of the methods `names`, each timed in a process of its own."""
    sources = {"": ROOT} | ({", baseline": baseline_directory.resolve()} if baseline_directory else {})
    lines = [f"| Method | {' | '.join(_FIGURES.values())} | Rasterizer |", "|---" * (len(_FIGURES) + 2) + "|"]
    for name in names:
        for suffix, directory in sources.items():
            script = ROOT / "benchmarks/method_timing.py"
            if output := runner.run_python(name + suffix, script, name, device, source_directory=directory):
                figures = json.loads(output.splitlines()[-1])
                cells = (f"{figures[key]:.3g}" if key in figures else "-" for key in _FIGURES)
                lines.append(f"| {name}{suffix} | {' | '.join(cells)} | {figures['rasterizer'] or '-'} |")
    return "\n".join(lines)


def main() -> None:
    """Print the report and write it to a file. The exit status is 1 if any part failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--method", action="append", help=f"a method to time; by default {', '.join(_DEFAULT_METHODS)}")
    parser.add_argument("--baseline", type=Path, help="a checkout of an earlier release, to time beside this one")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-benchmark.md"), help="the report's file")
    options, runner = parser.parse_args(), Runner()
    device = select_device(options.device)
    hardware = describe_hardware(device)
    sections = [
        f"{hardware.gpu or 'No GPU'}; {hardware.processors}; Python {hardware.python}; torch {hardware.torch}",
        run_gpu_tests(runner),
        runner.run_python("rasterizer", "-m", "benchmarks.rasterizer", "--device", device),
        time_methods(runner, options.method or _DEFAULT_METHODS, device, options.baseline),
        *(f"Failed: {failure}" for failure in runner.failures),
    ]
    report = "\n\n".join(filter(None, sections))
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(f"{report}\n", encoding="utf-8")
    print(report)
    sys.exit(bool(runner.failures))


if __name__ == "__main__":
    main()
