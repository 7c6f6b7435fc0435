"""Distributing the images of `predict`, or the windows of a large one, over processes or Dask workers."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roadbench._utils.parallel import connect_dask
from roadbench._utils.typing import Pixels
from roadbench.plugin import Method
from roadbench.runs import hardware
from roadbench.runs.prediction_images import PredictionImage
from roadbench.runs.prediction_outputs import ImageResult, OpenOutput, OutputWriter
from roadbench.runs.trained_method import MethodFactory
from roadbench.runs.worker import make_thread_limit_environment
from roadbench.runs.worker_pool import ProcessPool, WorkerPool

if TYPE_CHECKING:
    from roadbench.learning import Inference, SupervisedMethod

_MAX_BATCH_PIXELS = 2**22
_MIN_BATCHES_PER_WORKER = 4  # So that the workers finish at about the same time.
_MAX_UNSPLIT_PIXELS = 2**24  # A larger image is split into windows, if the method has them.
_MAX_TRANSFER_PIXELS = 2**26  # 256 MiB with its mask. A larger image is never sent whole.


@contextmanager
def open_method_pool(
    factory: MethodFactory, device: str, jobs: int, scheduler: str | None
) -> Iterator[WorkerPool[Method]]:
    """Yield the workers of `scheduler`, or `jobs` processes that divide the cores and take the GPUs in turn."""
    if scheduler is not None:
        with connect_dask(scheduler) as client:
            from roadbench.runs.dask_pool import DaskPool

            with closing(DaskPool(client, partial(factory.create_remote_method, device))) as dask_pool:
                yield dask_pool
        return
    gpu_count = hardware.count_gpus() if device in ("auto", "cuda") else 0
    devices = [f"cuda:{index % gpu_count}" if gpu_count else hardware.select_device(device) for index in range(jobs)]
    environment = make_thread_limit_environment(hardware.get_thread_limit() // jobs)
    with closing(ProcessPool([partial(factory.create_method, name) for name in devices], environment)) as pool:
        yield pool


def predict_on_workers(
    pool: WorkerPool[Method],
    factory: MethodFactory,
    local_device: str,
    pixel_counts: Mapping[Path, int],
    read_image: Callable[[Path], PredictionImage],
    writer: OutputWriter,
    open_output: OpenOutput,
) -> Iterator[ImageResult]:
    """Predict the images that are the keys of `pixel_counts`, and yield each one's result as it is written.

    This process does all reading and writing of the user's files. Small images are sent to the workers in batches.
    A large image is decoded here, on `local_device`, from windows that the workers compute.
    """
    has_windows = hasattr(factory.method_type, "infer_windows")
    pixels_per_worker = sum(pixel_counts.values()) / max(pool.count_workers(), 2)
    max_pixel_count = min(pixels_per_worker, _MAX_UNSPLIT_PIXELS) if has_windows else _MAX_TRANSFER_PIXELS
    small_images = {path: count for path, count in pixel_counts.items() if count <= max_pixel_count}
    batches = _batch_images(small_images, min(pixels_per_worker / _MIN_BATCHES_PER_WORKER, _MAX_BATCH_PIXELS))
    tasks = ([read_image(path) for path in batch] for batch in batches)
    for results, contents in pool.map_items(partial(_predict_batch, writer), tasks):
        for name, content in contents.items():
            with open_output(name) as temporary_path:
                temporary_path.write_bytes(content)
        yield from results
    if large_paths := [path for path in pixel_counts if path not in small_images]:
        method: Any = factory.create_method(local_device)
        if has_windows:
            method.window_runner = partial(_run_windows, pool)
        yield from writer.write_predictions(method, map(read_image, large_paths), open_output)


def _batch_images(pixel_counts: Mapping[Path, int], max_pixel_count: float) -> Iterator[list[Path]]:
    """Group consecutive images into batches of at most `max_pixel_count` pixels, or of one image."""
    batch: list[Path] = []
    batch_pixel_count = 0
    for path, pixel_count in pixel_counts.items():
        if batch and batch_pixel_count + pixel_count > max_pixel_count:
            yield batch
            batch, batch_pixel_count = [], 0
        batch.append(path)
        batch_pixel_count += pixel_count
    if batch:
        yield batch


def _predict_batch(
    writer: OutputWriter, method: Method, images: list[PredictionImage]
) -> tuple[list[ImageResult], dict[str, bytes]]:
    """Return the results of `images`, and the content of each output file by name."""
    with tempfile.TemporaryDirectory() as directory:
        results = list(writer.write_predictions(method, images, lambda name: nullcontext(Path(directory, name))))
        names = [name for image in images for name in writer.list_file_names(image.path)]
        return results, {name: Path(directory, name).read_bytes() for name in names}


def _run_windows(pool: WorkerPool[Any], windows: Iterable[Pixels], view_count: int) -> Iterator["Inference"]:
    return pool.map_items(partial(_infer_window, view_count), windows)


def _infer_window(view_count: int, method: "SupervisedMethod[Any]", window: Pixels) -> "Inference":
    (inference,) = method.infer_windows([window], view_count)
    return inference
