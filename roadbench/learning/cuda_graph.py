"""Replaying a function as a CUDA graph, which launches all of its kernels with one call."""

from collections import Counter
from collections.abc import Callable, Hashable

import torch

from roadbench.errors import MethodError
from roadbench.learning.loader import Tensors

WARMUP_CALL_COUNT = 3
"""How many calls with the same input shapes run eagerly before capture, to allocate state and select algorithms."""
_MAX_GRAPH_COUNT = 4  # Each graph holds the memory of its activations.


class GraphedFunction:
    """A function between named CUDA tensors that is captured once for each set of input shapes.

    Python code in `function` does not run in a replay, so it must launch the same kernels on every call, and must
    neither copy from the host nor wait for the device.
    """

    def __init__(self, function: Callable[[Tensors], Tensors], device: torch.device) -> None:
        self._function = function
        self._stream = torch.cuda.Stream(device)
        self._call_counts: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensors, Tensors]] = {}

    def __call__(self, inputs: Tensors) -> Tensors:
        """Return ``function(inputs)``. The next call may overwrite the result."""
        key = tuple((name, value.shape, value.dtype) for name, value in inputs.items())
        if key not in self._graphs:
            self._call_counts[key] += 1
            if self._call_counts[key] <= WARMUP_CALL_COUNT or len(self._graphs) == _MAX_GRAPH_COUNT:
                return self._run_eagerly(inputs)
            self._graphs[key] = self._capture(inputs)
        graph, static_inputs, static_outputs = self._graphs[key]
        for name, value in inputs.items():
            static_inputs[name].copy_(value)
        graph.replay()
        return static_outputs

    def _run_eagerly(self, inputs: Tensors) -> Tensors:
        """Run on the capture stream, because autograd and cuBLAS bind their state to the stream that creates it."""
        current_stream = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current_stream)
        with torch.cuda.stream(self._stream):
            outputs = self._function(inputs)
        current_stream.wait_stream(self._stream)
        return outputs

    def _capture(self, inputs: Tensors) -> tuple[torch.cuda.CUDAGraph, Tensors, Tensors]:
        graph, static_inputs = torch.cuda.CUDAGraph(), {name: value.clone() for name, value in inputs.items()}
        try:
            # The loader's thread allocates pinned memory meanwhile, which the default error mode forbids.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                return graph, static_inputs, self._function(static_inputs)
        except RuntimeError as error:
            cause = str(error.__context__ or error).partition("\n")[0]
            raise MethodError(f"CUDA graph capture failed ({cause}). Use --set cuda_graph=false.") from error
