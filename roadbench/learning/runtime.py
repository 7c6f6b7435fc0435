"""Running a network for inference, in the way that is fastest on its device."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import torch
from torch import Tensor, nn

from roadbench._utils.allocator import retain_freed_memory
from roadbench._utils.typing import Pixels
from roadbench.learning.cuda_graph import GraphedFunction
from roadbench.learning.fusion import FusedNetwork
from roadbench.learning.loader import Tensors
from roadbench.learning.networks import InputNormalizer
from roadbench.learning.pipeline import batch_windows, map_in_threads
from roadbench.learning.precision import autocast
from roadbench.learning.settings import SupervisedSettings
from roadbench.learning.windows import Inference

_MAX_GPU_BATCH_PIXELS = 2**22  # One window of the gpu preset, so that batching does not raise peak memory.
_MAX_CPU_BATCH_PIXELS = 2**17  # The activations of a larger batch leave the processor's cache.
_MAX_CPU_PIXELS_IN_FLIGHT = 2**23
_MAX_GRAPHED_PIXELS = 2**21  # On larger batches, kernel launches are a negligible part of a forward pass.


class Runtime:
    """Maps (batch, height, width, 3) 8-bit images to the float32 outputs of `network` in evaluation mode."""

    def __init__(self, network: nn.Module, settings: SupervisedSettings, device: torch.device, precision: str) -> None:
        self.network, self.settings, self.device, self.precision = network, settings, device, precision
        self._normalizer = InputNormalizer().to(device)
        self._fused_network = FusedNetwork(network, precision)
        is_graphed = settings.cuda_graph and device.type == "cuda"
        self._graphed_network = GraphedFunction(self._run_network, device) if is_graphed else None
        if device.type == "cpu":
            retain_freed_memory()

    def __call__(self, images: Tensor) -> Tensors:
        """Return the outputs. The next call may overwrite them."""
        graphed_network = self._graphed_network if images[..., 0].numel() <= _MAX_GRAPHED_PIXELS else None
        return (graphed_network or self._run_network)({"image": images})

    def map_batches(
        self, infer_batch: Callable[[list[Pixels]], list[Inference]], windows: Iterable[Pixels]
    ) -> Iterator[Inference]:
        """Yield the results of `infer_batch`, which calls this object, for batches of `windows` in order."""
        self._fused_network.update(is_modified=self.network.training)
        max_pixel_count, thread_count = _MAX_GPU_BATCH_PIXELS, 1
        if self.device.type == "cpu":
            max_pixel_count = _MAX_CPU_BATCH_PIXELS
            thread_count = min(torch.get_num_threads(), max(_MAX_CPU_PIXELS_IN_FLIGHT // self.settings.window_px**2, 1))
        thread_count = thread_count if self._fused_network.is_thread_safe else 1
        return chain.from_iterable(map_in_threads(infer_batch, batch_windows(windows, max_pixel_count), thread_count))

    def _run_network(self, batch: Tensors) -> Tensors:
        inputs = self._normalizer(batch["image"])
        with autocast(self.precision, self.device):
            outputs = self._fused_network(inputs)
        return {name: value.float() for name, value in outputs.items()}
