"""The kernels of kernel.cu as a differentiable torch operator, launched by PyCUDA on torch's tensors."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from roadbench.methods.palis.rasterizer.reference import RasterizerConfig

SOURCE = files("roadbench.methods.palis.rasterizer") / "kernel.cu"
ARGUMENT_TYPES = {"accumulate_dice": "PPPPPiiiffi", "finalize_dice": "PPPPPi"}

Launcher = Callable[[int, Mapping[str, Sequence[float]]], None]
"""Launches kernels in order, given the block count and each kernel's arguments by name."""

_BLOCK_SIZE = 128
_MAX_BLOCK_COUNT = 1024  # Every block of the second kernel reads the sums of all blocks.


def compute_dice_loss(segments: Tensor, target: Tensor, active: Tensor, config: RasterizerConfig) -> Tensor:
    """Return the loss of `segment_dice`, after converting the tensors to the kernels' types and layout."""
    inputs = (segments.float().contiguous(), target.float().contiguous(), active.bool().contiguous())
    loss: Tensor = _DiceLoss.apply(*inputs, *config)
    return loss


class _DiceLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segments: Tensor, target: Tensor, active: Tensor, *config: Any) -> Tensor:
        # The operator makes the launch opaque to torch.compile. Eager calls skip its dispatch overhead.
        run: Callable[..., tuple[Tensor, Tensor]] = _dice_operator if torch.compiler.is_compiling() else _run_kernels
        loss, gradient = run(segments, target, active, *config)
        ctx.save_for_backward(gradient)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * loss_gradient, None, None, None, None, None, None


def _run_kernels(
    segments: Tensor,
    target: Tensor,
    active: Tensor,
    patch_px: int,
    tau_inv: float,
    projection_factor: float,
    squared: bool,
) -> tuple[Tensor, Tensor]:
    """Return the loss and its gradient with respect to `segments`."""
    segments, target, active = segments.contiguous(), target.contiguous(), active.contiguous()
    patch_count = active.numel()
    block_count = min(patch_count // _BLOCK_SIZE + 1, _MAX_BLOCK_COUNT)
    loss, gradient = segments.new_empty(()), torch.empty_like(segments)
    workspace = segments.new_empty(2 * block_count + 8 * patch_count)
    block_sums = workspace.data_ptr()
    buffers = (active.data_ptr(), block_sums, block_sums + 2 * block_count * workspace.element_size())
    scalars = (patch_count, active.shape[2], patch_px, tau_inv, projection_factor, int(squared))
    arguments = {
        "accumulate_dice": (segments.data_ptr(), target.data_ptr(), *buffers, *scalars),
        "finalize_dice": (*buffers, loss.data_ptr(), gradient.data_ptr(), patch_count),
    }
    get_launcher(segments.device)(block_count, arguments)
    return loss, gradient


_dice_operator = torch.library.custom_op("roadbench::segment_dice", _run_kernels, mutates_args=())
_dice_operator.register_fake(lambda segments, *_: (segments.new_empty(()), segments.new_empty(segments.shape)))


@cache
def get_launcher(device: torch.device) -> Launcher:
    """Compile the kernels for a GPU, once, and return their launcher."""
    if device.type != "cuda":
        raise ValueError(f"The PyCUDA rasterizer needs tensors on a CUDA device; got device={device}.")
    import pycuda.driver
    from pycuda.compiler import SourceModule

    pycuda.driver.init()
    # torch's memory belongs to the primary context; pycuda.autoinit would create another.
    context = pycuda.driver.Device(device.index or 0).retain_primary_context()
    context.push()
    try:
        module = SourceModule(SOURCE.read_text(encoding="utf-8"), no_extern_c=True)
        kernels = {name: module.get_function(name).prepare(types) for name, types in ARGUMENT_TYPES.items()}
        pycuda_stream = pycuda.driver.Stream(flags=1)  # CU_STREAM_NON_BLOCKING, which graph capture requires.
    finally:
        context.pop()
    wrapped_stream = torch.cuda.ExternalStream(pycuda_stream.handle, device)

    def launch(block_count: int, arguments: Mapping[str, Sequence[float]]) -> None:
        # PyCUDA cannot wrap a torch stream. It can name the null stream, which is torch's default. For any other,
        # it launches on its own stream between two waits, which a CUDA graph captures as dependencies.
        current_stream = torch.cuda.current_stream(device)
        stream = pycuda_stream if current_stream.cuda_stream else None
        if stream is not None:
            wrapped_stream.wait_stream(current_stream)
        context.push()
        try:
            for name, values in arguments.items():
                kernels[name].prepared_async_call((block_count, 1), (_BLOCK_SIZE, 1, 1), stream, *values)
        finally:
            context.pop()
        if stream is not None:
            current_stream.wait_stream(wrapped_stream)

    return launch
