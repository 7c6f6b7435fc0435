"""Measure a run's prediction on large images: memory, time, and agreement between windows and one pass.

With ``--cluster``, compare one process with two Dask workers on this machine, one of which is killed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.windows import Window

from benchmarks.timing import ROADBENCH_COMMAND, Usage, measure_cpu_time, measure_process
from roadbench import RoadGraph, read_graph, runs
from roadbench.formats.raster import RasterReader, open_raster
from roadbench.metrics import apls
from roadbench.runs.hardware import get_thread_limit
from roadbench.runs.worker import make_thread_limit_environment

STRIP_HEIGHT_PX = 1024
SINGLE_PASS_WINDOW_PX = 4096  # Larger than the input images.
WINDOW_SIZES_PX = (1024, 512)
DECODE_SIDE_PX = 2048
WORKER_COUNT = 2
WORKER_START_TIMEOUT_S = 120
POLL_INTERVAL_S = 0.2


def write_mosaic(source: Path, side_px: int, path: Path) -> None:
    """Extend the image `source` by reflection to a square GeoTIFF of `side_px` at 1 m/px."""
    image = _read_image(source).transpose(2, 0, 1)
    rows, columns = (np.pad(np.arange(n), (0, max(side_px - n, 0)), "symmetric")[:side_px] for n in image.shape[1:])
    georeference = {"crs": "EPSG:32619", "transform": rasterio.Affine(1, 0, 320000, 0, -1, 4700000)}
    with rasterio.open(
        path, "w", "GTiff", side_px, side_px, 3, dtype="uint8", tiled=True, photometric="RGB", **georeference
    ) as mosaic:
        for top in range(0, side_px, STRIP_HEIGHT_PX):
            strip = image[:, rows[top : top + STRIP_HEIGHT_PX]][:, :, columns]
            mosaic.write(strip, window=Window(0, top, side_px, strip.shape[1]))


def measure_on_cluster(command: Sequence[object], task_count_before_kill: int) -> Usage:
    """Run `command` on two loopback Dask workers, and kill the first after `task_count_before_kill` of its tasks."""
    from distributed import Client, LocalCluster

    with ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0"))
        client, address = stack.enter_context(Client(cluster)), cluster.scheduler_address
        worker_command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--host=127.0.0.1"]
        worker_command += ["--dashboard-address=127.0.0.1:0", "--no-dashboard", "--no-nanny", "--nthreads=1"]
        environment = os.environ | make_thread_limit_environment(get_thread_limit() // WORKER_COUNT)
        workers = []
        for index in range(WORKER_COUNT):
            worker = subprocess.Popen([*worker_command, f"--name={index}"], stderr=subprocess.DEVNULL, env=environment)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        client.wait_for_workers(WORKER_COUNT, WORKER_START_TIMEOUT_S)

        def count_tasks() -> dict[str, int]:
            return dict(
                client.run(lambda dask_worker: (str(dask_worker.name), dask_worker.state.executed_count)).values()
            )

        usage = stack.enter_context(ThreadPoolExecutor(1)).submit(measure_process, [*command, "--scheduler", address])
        while (task_counts := count_tasks())["0"] < task_count_before_kill:
            if usage.done():
                usage.result()
                sys.exit("The command finished before a worker was killed. Use a larger --side.")
            time.sleep(POLL_INTERVAL_S)
        workers[0].kill()
        result = usage.result()
        print(f"Tasks by worker: {task_counts} when worker 0 was killed, and {count_tasks()} at the end")
        return result


def main() -> None:
    """Print the measurements."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the run directory of a supervised method")
    parser.add_argument("images", type=Path, nargs="+", help="tiles of about 1500 px at 1 m/px")
    parser.add_argument("--side", type=int, default=16384, help="the side length of the mosaic in pixels")
    parser.add_argument("--views", type=int, default=1, help="the number of views to average on the mosaic")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for the mosaic")
    parser.add_argument("--cluster", action="store_true", help="compare one process with two Dask workers")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        write_mosaic(options.images[0], options.side, mosaic_path := directory / "mosaic.tif")
        settings = [f"--set={assignment}" for assignment in (f"views={options.views}", *options.set)]
        command = [*ROADBENCH_COMMAND, "predict", options.run, mosaic_path, *settings]
        usage = measure_process([*command, "--out", directory])
        graph = read_graph(mosaic_path.with_suffix(".geojson"))
        print(f"{options.side} px, {graph}: {usage.wall_s:.0f} s, {usage.peak_gb:.2f} GB")
        if options.cluster:
            usage = measure_on_cluster([*command, "--out", directory / "dask"], max(options.side // STRIP_HEIGHT_PX, 1))
            dask_graph = read_graph(directory / "dask/mosaic.geojson")
            print(f"On Dask, {dask_graph}: {usage.wall_s:.0f} s, {usage.peak_gb:.2f} GB in the command's process")
            print(f"APLS against one process: {apls(graph, dask_graph).score:.5f}")
            return

        def predict_graphs(window_px: int) -> list[RoadGraph]:
            overrides = {"window_px": window_px, "adaptive_views": False}
            paths = runs.predict(options.run, options.images, directory / str(window_px), settings=overrides)
            return [read_graph(path) for path in paths]

        single_pass_graphs = predict_graphs(SINGLE_PASS_WINDOW_PX)
        for window_px in WINDOW_SIZES_PX:
            scores = [apls(*pair).score for pair in zip(single_pass_graphs, predict_graphs(window_px), strict=True)]
            print(f"{window_px} px windows against one pass: APLS {', '.join(f'{score:.4f}' for score in scores)}")
        write_mosaic(options.images[0], DECODE_SIDE_PX, tile_path := directory / "tile.tif")
        print(f"decoding {DECODE_SIDE_PX} px: {1000 * _measure_decode_time(options.run, tile_path):.0f} ms")


def _read_image(path: Path) -> NDArray[np.uint8]:
    with open_raster(path) as raster:
        return RasterReader(raster).read()[0]


def _measure_decode_time(run_directory: Path, image_path: Path) -> float:
    """Return the CPU time in seconds to decode the network's maps of an image to a graph."""
    method, image = runs.load_method(run_directory, device="cpu"), _read_image(image_path)
    maps = method.infer(image, 1).maps
    return measure_cpu_time(lambda: method.decode(maps, image.shape[:2], method.threshold))


if __name__ == "__main__":
    main()
