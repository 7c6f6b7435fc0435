"""Time every feature through the library and the CLI, on three input sizes, against a baseline.

Graphs are windows on OpenStreetMap's Berlin, and imagery is a Massachusetts tile extended by reflection. Nothing was
tuned on either. Tables are built from synthetic records.
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import baselines
from benchmarks.city import perturb_graph, read_city
from benchmarks.predict import write_mosaic
from benchmarks.timing import ROADBENCH_COMMAND, measure_process, measure_wall_time
from roadbench import read_graph, runs, write_graph
from roadbench.datasets.image_labels import read_pixels
from roadbench.datasets.spacenet.chips import convert_chip, group_chips
from roadbench.formats.raster import open_raster
from roadbench.graph.clipping import clip_graph
from roadbench.leaderboard import render, standings
from roadbench.learning import Batches
from roadbench.metrics import PROTOCOLS, Protocol, evaluate
from roadbench.metrics.evaluation import TILE_COLUMNS
from roadbench.plugin import Context, Tile, installed
from tests.distributions import write_distribution
from tests.records import write_record

SIDES_PX = (400, 2048, 6476)  # The last has ten times the area of the second, a typical tile.
PLUGIN_COUNTS = (0, 50, 500)
RECORD_COUNTS = (10, 100, 1000)
TILES_PER_RECORD = 382  # The size of SpaceNet's test split.
STEP_COUNTS_BY_CROP_PX = {64: 80, 192: 40, 512: 14}
MIN_MEASUREMENT_S = 0.2
MAX_REPEATED_COMMAND_S = 1.5
PREDICTION_BUDGET_BYTES = 2**22  # A smaller image is predicted repeatedly, up to this total size.


class Row(NamedTuple):
    """A feature's times in seconds, one per input size: through the library, of its baseline, and through the CLI."""

    feature: str
    library_s: Sequence[float] = ()
    baseline_s: Sequence[float] = ()
    command_s: Sequence[float] = ()


def measure_command(*arguments: object, **environment: str) -> float:
    """Return the wall time of a roadbench command. A fast one runs twice, because its first run may compile kernels."""
    wall_s = measure_process([*ROADBENCH_COMMAND, *arguments], environment).wall_s
    if wall_s < MAX_REPEATED_COMMAND_S:
        return min(wall_s, measure_process([*ROADBENCH_COMMAND, *arguments], environment).wall_s)
    return wall_s


class Suite:
    """The benchmark inputs, with one method per group of rows. Generated files go to `directory`."""

    def __init__(self, data_directory: Path, palis_run: Path, tracer_run: Path, directory: Path) -> None:
        self.data_directory, self.directory = data_directory, directory
        self.palis_run, self.tracer_run = palis_run, tracer_run
        city = read_city(data_directory / "osm-city-graphs/maps_berlin.zip")
        centre = np.median(city.nodes, axis=0)
        self.graphs = [clip_graph(city.transformed(offset=side / 2 - centre), (0, 0, side, side)) for side in SIDES_PX]
        self.image_paths = [directory / f"{side}.tif" for side in SIDES_PX]
        for side, path in zip(SIDES_PX, self.image_paths, strict=True):
            write_mosaic(data_directory / "massachusetts-full-tiles/images/2.jpg", side, path)

    def measure_start_up(self) -> Iterator[Row]:
        def measure_python(code: str) -> float:
            return min(measure_process([sys.executable, "-c", code]).wall_s for _ in range(3))

        yield Row("`--help`", [help_s := measure_command("--help")], [measure_python("import typer")], [help_s])
        yield Row(
            "Importing the metrics", [measure_python("import roadbench.metrics")], [measure_python("import numba")]
        )
        times_s = []
        for plugin_count in PLUGIN_COUNTS:
            (site_directory := self.directory / f"plugins-{plugin_count}").mkdir()
            for index in range(plugin_count):
                hook = f"@hookimpl\ndef roadbench_methods(): return [MethodSpec('m{index}', '', 'a:B')]"
                source = f"from roadbench.plugin import MethodSpec, hookimpl\n{hook}"
                write_distribution(site_directory, f"plugin{index}", source)
            times_s.append(measure_command("methods", PYTHONPATH=str(site_directory)))
        yield Row("`methods`, with 0, 50 and 500 more plugins", command_s=times_s)

    def measure_readers(self) -> Iterator[Row]:
        for suffix, parse_file in baselines.PARSERS.items():
            paths = [self.directory / f"graph{side}{suffix}" for side in SIDES_PX]
            for graph, side, path in zip(self.graphs, SIDES_PX, paths, strict=True):
                write_graph(graph, path, shape=(side, side))
            yield Row(
                "Mask to graph" if suffix == ".png" else f"Reading `{suffix}`",
                [measure_wall_time(partial(read_graph, path), MIN_MEASUREMENT_S) for path in paths],
                [measure_wall_time(partial(parse_file, path), MIN_MEASUREMENT_S) for path in paths],
                [measure_command("convert", path, self.directory / "out.json", "--overwrite") for path in paths],
            )
        mask_path = self.data_directory / "massachusetts-full-tiles/labels/2.jpg"
        yield Row("A real 1500 px JPEG mask to graph", [measure_wall_time(partial(read_graph, mask_path))])
        files = ((path.name, path) for path in sorted((self.data_directory / "spacenet3-sample").rglob("*.*")))
        chips = [(labels, *images) for labels, images in group_chips(files).values()]

        def decode_images(label_path: Path, *image_paths: Path) -> None:
            for path in image_paths:
                with open_raster(path) as raster:
                    raster.read()

        def measure_per_chip(function: Callable[..., object]) -> float:
            return measure_wall_time(lambda: [function(*chip) for chip in chips]) / len(chips)

        yield Row("Converting a SpaceNet chip", [measure_per_chip(convert_chip)], [measure_per_chip(decode_images)])

    def measure_metrics(self) -> Iterator[Row]:
        pairs = [({"tile": graph}, {"tile": perturb_graph(graph)}) for graph in self.graphs]
        path_pairs = [[self.directory / f"{role}{side}.json" for role in ("truth", "proposal")] for side in SIDES_PX]
        for pair, paths in zip(pairs, path_pairs, strict=True):
            for graphs, path in zip(pair, paths, strict=True):
                write_graph(graphs["tile"], path)

        def measure_protocol(protocol: Protocol) -> list[float]:
            return [measure_wall_time(partial(evaluate, *pair, protocol), MIN_MEASUREMENT_S) for pair in pairs]

        for metric in PROTOCOLS["standard"].metrics:
            yield Row(f"`standard`, {metric} alone", measure_protocol(PROTOCOLS["standard"].select_metrics(metric)))
        for name, protocol in PROTOCOLS.items():
            yield Row(
                f"Protocol `{name}`",
                measure_protocol(protocol),
                command_s=[measure_command("evaluate", *paths, "--protocol", name) for paths in path_pairs],
            )
        command_s = measure_command(
            *("evaluate", "spacenet", self.data_directory / "gld-road-predictions/spacenet"),
            *("--data-dir", self.data_directory / "spacenet3-truth"),
            *("--split-file", self.data_directory / "splits/spacenet/data_split.json"),
        )
        yield Row("382 SpaceNet pickles against the CSVs, two protocols", command_s=[command_s])

    def measure_training(self) -> Iterator[Row]:
        tile, method_type = Tile("tile", read_pixels(self.image_paths[1]), self.graphs[1]), installed().method("palis")
        sample_times_s, step_times_s = [], []
        for crop_px, step_count in STEP_COUNTS_BY_CROP_PX.items():
            settings = method_type.settings_type(crop_px=crop_px, steps=step_count, validations=0, pretrained=False)
            (run_directory := self.directory / f"training{crop_px}").mkdir()  # A shared one would be resumed.
            method = method_type(settings, Context(folder=run_directory))
            batches = Batches([tile], settings, method.labeller(), 0)
            sample_times_s.append(measure_wall_time(partial(batches.sample, np.random.default_rng(0))))
            step_times_s.append(baselines.measure_training_step(method, tile))
        yield Row("A sample of 64, 192 and 512 px", sample_times_s)
        yield Row("A PaLiS training step on those", *zip(*step_times_s, strict=True))

    def measure_prediction(self) -> Iterator[Row]:
        for feature, run in (("PaLiS's prediction", self.palis_run), ("Tracing", self.tracer_run)):
            method, library_s, baseline_s = runs.load_method(run, device="cpu"), [], []
            for path in self.image_paths:
                image = np.array(read_pixels(path))
                method.predict(image[: SIDES_PX[0], : SIDES_PX[0]], 1.0)  # Warm up.
                repeat_count, start_s = max(PREDICTION_BUDGET_BYTES // image.size, 1), time.perf_counter()
                with baselines.count_eager_flop(getattr(method, "agent", None)) as agent_flop_counts:
                    for _ in range(repeat_count):
                        method.predict(image, 1.0)
                    library_s.append((time.perf_counter() - start_s) / repeat_count)
                flop = baselines.count_view_flop(method, image) + sum(agent_flop_counts) / repeat_count
                baseline_s.append(flop / baselines.measure_matrix_flop_per_s(method.precision))
            output_options = ("--out", self.directory / "maps", "--overwrite")
            command_s = [measure_command("predict", run, path, *output_options) for path in self.image_paths]
            yield Row(feature, library_s, baseline_s, command_s)

    def measure_tables(self) -> Iterator[Row]:
        rng, directories = np.random.default_rng(0), [self.directory / f"records{count}" for count in RECORD_COUNTS]
        for directory, record_count in zip(directories, RECORD_COUNTS, strict=True):
            for index in range(record_count):
                write_record(directory / str(index), rng.random(TILES_PER_RECORD), f"method{index}")

        def parse_records(directory: Path) -> None:
            for run in directory.iterdir():
                json.loads((run / "record.json").read_bytes())
                np.loadtxt(run / "scores.csv", delimiter=",", skiprows=1, usecols=range(1, len(TILE_COLUMNS) + 1))

        def measure_rendering(feature: str, output_format: str, inputs: list[list[Path]]) -> Row:
            return Row(
                feature,
                [measure_wall_time(lambda paths=paths: render(standings(paths), output_format)) for paths in inputs],
                command_s=[measure_command("leaderboard", *paths, "--format", output_format) for paths in inputs],
            )

        baseline_s = [measure_wall_time(partial(parse_records, directory)) for directory in directories]
        for output_format, label in (("md", "A table"), ("html", "A report")):
            feature = f"{label} of 10, 100 and 1,000 records of {TILES_PER_RECORD} tiles"
            row = measure_rendering(feature, output_format, [[directory] for directory in directories])
            yield row._replace(baseline_s=baseline_s)
        yield measure_rendering("A report of two real runs, with pictures", "html", [[self.palis_run, self.tracer_run]])


GROUPS: dict[str, Callable[[Suite], Iterator[Row]]] = {
    "start_up": Suite.measure_start_up,
    "readers": Suite.measure_readers,
    "metrics": Suite.measure_metrics,
    "training": Suite.measure_training,
    "prediction": Suite.measure_prediction,
    "tables": Suite.measure_tables,
}


def format_milliseconds(seconds: float) -> str:
    """Format `seconds` in milliseconds, with more decimals for shorter times."""
    return f"{1000 * seconds:,.{0 if seconds > 0.01 else 1 if seconds > 0.001 else 2}f}"


def main() -> None:
    """Print a Markdown table, and the five largest ratios of library time to baseline time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of real data")
    parser.add_argument("palis", type=Path, help="a run of palis")
    parser.add_argument("tracer", type=Path, help="a run of rl_tracer on the same tiles")
    parser.add_argument("--only", action="append", choices=GROUPS)
    options, feature_ratios = parser.parse_args(), []
    print("| Feature | Library, ms | Library ÷ baseline | Command, s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        suite = Suite(options.data, options.palis, options.tracer, Path(directory))
        gc.freeze()  # Otherwise a full collection over torch's objects inflates the time of a fast reader.
        for row in (row for name in options.only or GROUPS for row in GROUPS[name](suite)):
            ratios = [seconds / baseline_s for seconds, baseline_s in zip(row.library_s, row.baseline_s, strict=False)]
            cells = (
                " / ".join(map(format_milliseconds, row.library_s)),
                " / ".join(f"{ratio:.{2 if ratio < 2 else 1}f}" for ratio in ratios),
                " / ".join(f"{seconds:.2f}" for seconds in row.command_s),
            )
            print(f"| {row.feature} | {' | '.join(cells)} |", flush=True)
            if ratios:
                feature_ratios.append((ratios[-1], row.feature))
    gc.unfreeze()  # nanobind would report frozen objects as leaks at exit.
    largest = sorted(feature_ratios, reverse=True)[:5]
    print("\nLargest ratios:", "; ".join(f"{feature} ({ratio:.1f})" for ratio, feature in largest))


if __name__ == "__main__":
    main()
