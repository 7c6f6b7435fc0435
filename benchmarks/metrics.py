"""Time each metric through the library and the command, and optionally peer scorers, on one core."""

import argparse
import shlex
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.timing import ROADBENCH_COMMAND, measure_cpu_time, measure_process, pin_to_one_core
from roadbench import read_graph
from roadbench.formats import graph_files
from roadbench.metrics import evaluate, get_protocol

_COMMAND_REPEAT_COUNT = 5


def main() -> None:
    """Print CPU seconds, and the speedup over each peer."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("truth", type=Path, help="a graph file, or a directory of them")
    parser.add_argument("proposal", type=Path)
    parser.add_argument("--protocol", default="standard")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="METRIC=COMMAND",
        help="another scorer's command line, in which {truth} and {proposal} are replaced by the paths",
    )
    parser.add_argument("--cold", action="store_true", help="also time the command with an empty kernel cache")
    options = parser.parse_args()
    pin_to_one_core()
    protocol, paths = get_protocol(options.protocol), (options.truth, options.proposal)
    peer_commands = dict(peer.split("=", 1) for peer in options.peer)
    protocol.select_metrics(*peer_commands)  # Raises if the protocol lacks a peer's metric.
    files = [graph_files(path) if path.is_dir() else {"tile": path} for path in paths]
    truths, proposals = ({tile: read_graph(path) for tile, path in tile_paths.items()} for tile_paths in files)
    command = [*ROADBENCH_COMMAND, "evaluate", *paths, "--protocol", protocol.name, "--jobs", "1"]

    print(f"{protocol.signature}, {len(truths)} tiles, CPU seconds")
    print(f"{'metric':10}{'library':>10}{'command':>10}{'peer':>10}{'peer/library':>14}{'peer/command':>14}")
    peer_times_s: dict[str, float] = {}
    for metrics in (*((metric,) for metric in protocol.metrics), protocol.metrics):
        for metric in peer_commands.keys() & set(metrics) - peer_times_s.keys():
            templates = shlex.split(peer_commands[metric])
            arguments = [template.format(truth=paths[0], proposal=paths[1]) for template in templates]
            peer_times_s[metric] = measure_process(arguments).cpu_s
        library_s = measure_cpu_time(partial(evaluate, truths, proposals, protocol.select_metrics(*metrics), jobs=1))
        metric_command = [*command, *(f"--metric={metric}" for metric in metrics)]
        command_s = statistics.median(measure_process(metric_command).cpu_s for _ in range(_COMMAND_REPEAT_COUNT))
        line = f"{metrics[0] if len(metrics) == 1 else 'all':10}{library_s:10.4f}{command_s:10.2f}"
        if set(metrics) <= peer_times_s.keys():
            peer_s = sum(peer_times_s[metric] for metric in metrics)
            line += f"{peer_s:10.1f}{peer_s / library_s:14.0f}{peer_s / command_s:14.0f}"
        print(line, flush=True)
    if options.cold:
        with tempfile.TemporaryDirectory() as cache_directory:
            usage = measure_process(command, {"NUMBA_CACHE_DIR": cache_directory})
            print(f"first call, compiling: {usage.wall_s:.1f} s")


if __name__ == "__main__":
    main()
