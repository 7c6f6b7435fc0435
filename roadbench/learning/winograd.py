"""3 x 3 convolutions on a CPU by Winograd's algorithm F(4 x 4, 3 x 3), as in Lavin and Gray (2016).

A tile of 4 x 4 outputs takes 36 multiplications for each pair of channels, in place of 144. The multiplications are
torch's matrix products; the kernels here only transform the tiles. Results differ from a direct convolution's by
rounding, at most 1e-4 of their standard deviation.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from roadbench._utils.jit import internal_kernel, kernel
from roadbench._utils.typing import Floats32

MAX_THREAD_COUNT = 2
"""The transforms are serial, so a direct convolution is as fast on more threads."""

_MIN_CHANNEL_PRODUCT = 48 * 48  # With fewer channels, the transforms cost more than the products save.
_CHUNK_ELEMENT_COUNT = 2**20  # The transformed tiles of a chunk stay in the processor's cache.
_FILTER_MATRIX = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]).double() / 24
_FILTER_TRANSFORM = torch.kron(_FILTER_MATRIX, _FILTER_MATRIX).float()
_TWO, _FOUR, _FIVE, _EIGHT = np.float32(2), np.float32(4), np.float32(5), np.float32(8)


def is_supported(layer: nn.Module) -> bool:
    """Return whether `layer` is a convolution that this algorithm computes faster."""
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.groups, layer.padding_mode) == ((3, 3), 1, "zeros")
        and layer.stride == layer.padding == layer.dilation == (1, 1)
        and layer.in_channels * layer.out_channels >= _MIN_CHANNEL_PRODUCT
        and layer.weight.is_cpu
    )


def list_supported_layers(network: nn.Module) -> list[nn.Conv2d]:
    """List the layers of `network` for which `is_supported` holds."""
    return [layer for layer in network.modules() if isinstance(layer, nn.Conv2d) and is_supported(layer)]


def is_faster(features: Tensor, layer: nn.Conv2d) -> bool:
    """Return whether the input of a supported `layer` has enough tiles to repay reading the larger filters."""
    return (
        features.ndim == 4
        and features.dtype == torch.float32
        and torch.get_num_threads() <= MAX_THREAD_COUNT
        and features[:, 0].numel() >= 8 * max(layer.in_channels, layer.out_channels)
    )


@contextmanager
def replace_convolutions(layers: Sequence[nn.Conv2d]) -> Iterator[None]:
    """Make the supported `layers` use this algorithm inside the block, and in its backward pass."""
    for layer in layers:
        vars(layer)["forward"] = partial(_run_layer, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def compile_kernels() -> None:
    """Compile or load the kernels, so that a training budget does not pay for it."""
    features = torch.zeros(1, 1, 4, 4)
    convolve(features, transform_filters(torch.zeros(1, 1, 3, 3)))
    _compute_weight_gradient(features, features)


def transform_filters(weight: Tensor) -> Tensor:
    """Convert (out_channels, in_channels, 3, 3) weights to (36, in_channels, out_channels) filters."""
    out_channels, in_channels = weight.shape[:2]
    return (_FILTER_TRANSFORM @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, in_channels, out_channels)


def convolve(features: Tensor, filters: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve (batch, channels, height, width) `features`, zero-padded by 1, with transformed `filters`."""
    batch_size, _, height, width = features.shape
    output = torch.empty(
        (batch_size, filters.shape[2], height + -height % 4, width + -width % 4), memory_format=torch.channels_last
    )
    for first_row, tiles in _generate_input_tiles(features, filters.shape[2]):
        products = torch.bmm(tiles, filters)
        if bias is not None:
            products[7] += bias  # The output transform adds element (1, 1) of a tile to each of its pixels.
        _transform_outputs(products.numpy(), first_row, output.permute(0, 2, 3, 1).numpy())
    if output.shape[2:] == (height, width):
        return output
    return output[:, :, :height, :width].clone(memory_format=torch.channels_last)


def _run_layer(layer: nn.Conv2d, features: Tensor) -> Tensor:
    if not is_faster(features, layer):
        return nn.Conv2d.forward(layer, features)
    output: Tensor = _Convolution.apply(features, layer.weight)
    return output if layer.bias is None else output + layer.bias[:, None, None]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(features, weight)
        return convolve(features, transform_filters(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        features, weight = context.saved_tensors
        if torch.is_grad_enabled():  # The gradient is itself differentiated, which the kernels do not support.
            weight_gradient = conv2d_weight(features, weight.shape, gradient, padding=1)
            return F.conv_transpose2d(gradient, weight, padding=1), weight_gradient
        needs_features, needs_weight = context.needs_input_grad
        return (
            convolve(gradient, transform_filters(weight.flip(2, 3).transpose(0, 1))) if needs_features else None,
            _compute_weight_gradient(features, gradient) if needs_weight else None,
        )


def _compute_weight_gradient(features: Tensor, gradient: Tensor) -> Tensor:
    in_channels, (_, out_channels, height, width) = features.shape[1], gradient.shape
    pixels = _to_pixels(F.pad(gradient, (0, -width % 4, 0, -height % 4)) if height % 4 or width % 4 else gradient)
    filter_gradient = torch.zeros(36, in_channels, out_channels)
    for first_row, tiles in _generate_input_tiles(features, out_channels):
        product_gradient = torch.empty(36, tiles.shape[1], out_channels)
        _transform_gradients(pixels, first_row, product_gradient.numpy())
        filter_gradient.baddbmm_(tiles.mT, product_gradient)
    return (_FILTER_TRANSFORM.T @ filter_gradient.view(36, -1)).view(3, 3, in_channels, -1).permute(3, 2, 0, 1)


def _generate_input_tiles(features: Tensor, out_channels: int) -> Iterator[tuple[int, Tensor]]:
    """Yield chunks of whole rows of tiles, as the first row's index in the batch and a (36, tiles, channels) tensor."""
    pixels = _to_pixels(features)
    batch_size, height, width, channel_count = pixels.shape
    row_count, column_count = batch_size * math.ceil(height / 4), math.ceil(width / 4)
    # A product with fewer tiles than channels is limited by reading the filters.
    tile_count = max(_CHUNK_ELEMENT_COUNT // (36 * (channel_count + out_channels)), channel_count, out_channels)
    chunk_row_count = math.ceil(tile_count / column_count)
    for first_row in range(0, row_count, chunk_row_count):
        tiles = torch.empty(36, min(chunk_row_count, row_count - first_row) * column_count, channel_count)
        _transform_inputs(pixels, first_row, tiles.numpy())
        yield first_row, tiles


def _to_pixels(features: Tensor) -> Floats32:
    pixels: Floats32 = features.detach().permute(0, 2, 3, 1).contiguous().numpy()
    return pixels


# Each 2-D transform is a 1-D transform along y of whole rows, and one along x of each tile's channels.


@kernel
def _transform_inputs(pixels: Floats32, first_row: int, tiles: Floats32) -> None:
    _, height, width, channels = pixels.shape
    column_count, plane = (width + 3) // 4, tiles.shape[1] * channels
    line = (4 * column_count + 2) * channels
    source, target = pixels.reshape(-1), tiles.reshape(-1)
    padded, partial_sums = np.zeros(6 * line, np.float32), np.zeros(6 * line, np.float32)
    for row in range(tiles.shape[1] // column_count):
        image, top = (first_row + row) // ((height + 3) // 4), (first_row + row) % ((height + 3) // 4) * 4 - 1
        for y in range(6):
            start, is_inside = np.uint64(y * line + channels), 0 <= top + y < height
            source_start = np.uint64((image * height + top + y) * width * channels if is_inside else 0)
            for index in range(np.uint64(width * channels)):
                padded[start + index] = source[source_start + index] if is_inside else np.float32(0)
        _combine_inputs(padded, 0, line, partial_sums, 0, line, line)
        for y in range(6):
            for column in range(column_count):
                tile = 6 * y * plane + (row * column_count + column) * channels
                _combine_inputs(partial_sums, y * line + 4 * column * channels, channels, target, tile, plane, channels)


@kernel
def _transform_outputs(tiles: Floats32, first_row: int, pixels: Floats32) -> None:
    _, _, width, channels = pixels.shape
    column_count, plane, line = width // 4, tiles.shape[1] * channels, width * channels
    source, target, partial_sums = tiles.reshape(-1), pixels.reshape(-1), np.zeros(6 * line, np.float32)
    for row in range(tiles.shape[1] // column_count):
        for y in range(6):
            for column in range(column_count):
                tile = 6 * y * plane + (row * column_count + column) * channels
                _combine_outputs(
                    source, tile, plane, partial_sums, y * line + 4 * column * channels, channels, channels
                )
        _combine_outputs(partial_sums, 0, line, target, 4 * (first_row + row) * line, line, line)


@kernel
def _transform_gradients(pixels: Floats32, first_row: int, tiles: Floats32) -> None:
    """Apply the adjoint of `_transform_outputs`."""
    _, _, width, channels = pixels.shape
    column_count, plane, line = width // 4, tiles.shape[1] * channels, width * channels
    source, target, partial_sums = pixels.reshape(-1), tiles.reshape(-1), np.zeros(6 * line, np.float32)
    for row in range(tiles.shape[1] // column_count):
        _combine_gradients(source, 4 * (first_row + row) * line, line, partial_sums, 0, line, line)
        for y in range(6):
            for column in range(column_count):
                start, tile = y * line + 4 * column * channels, 6 * y * plane + (row * column_count + column) * channels
                _combine_gradients(partial_sums, start, channels, target, tile, plane, channels)


# The 1-D transforms combine vectors of `count` elements, which lie `step` apart from `start`.
# Unsigned indices need no check for wrapping, which would prevent vectorization.


@internal_kernel
def _combine_inputs(
    source: Floats32, start: int, step: int, target: Floats32, out: int, out_step: int, count: int
) -> None:
    for index in range(count):
        i, o = start + index, out + index
        a, b, c = source[np.uint64(i)], source[np.uint64(i + step)], source[np.uint64(i + 2 * step)]
        d, e, f = source[np.uint64(i + 3 * step)], source[np.uint64(i + 4 * step)], source[np.uint64(i + 5 * step)]
        target[np.uint64(o)] = _FOUR * a - _FIVE * c + e
        target[np.uint64(o + out_step)] = (e - _FOUR * c) + (d - _FOUR * b)
        target[np.uint64(o + 2 * out_step)] = (e - _FOUR * c) - (d - _FOUR * b)
        target[np.uint64(o + 3 * out_step)] = (e - c) + _TWO * (d - b)
        target[np.uint64(o + 4 * out_step)] = (e - c) - _TWO * (d - b)
        target[np.uint64(o + 5 * out_step)] = _FOUR * b - _FIVE * d + f


@internal_kernel
def _combine_outputs(
    source: Floats32, start: int, step: int, target: Floats32, out: int, out_step: int, count: int
) -> None:
    for index in range(count):
        i, o = start + index, out + index
        a, b, c = source[np.uint64(i)], source[np.uint64(i + step)], source[np.uint64(i + 2 * step)]
        d, e, f = source[np.uint64(i + 3 * step)], source[np.uint64(i + 4 * step)], source[np.uint64(i + 5 * step)]
        target[np.uint64(o)] = a + (b + c) + (d + e)
        target[np.uint64(o + out_step)] = (b - c) + _TWO * (d - e)
        target[np.uint64(o + 2 * out_step)] = (b + c) + _FOUR * (d + e)
        target[np.uint64(o + 3 * out_step)] = (b - c) + _EIGHT * (d - e) + f


@internal_kernel
def _combine_gradients(
    source: Floats32, start: int, step: int, target: Floats32, out: int, out_step: int, count: int
) -> None:
    for index in range(count):
        i, o = start + index, out + index
        a, b = source[np.uint64(i)], source[np.uint64(i + step)]
        c, d = source[np.uint64(i + 2 * step)], source[np.uint64(i + 3 * step)]
        target[np.uint64(o)] = a
        target[np.uint64(o + out_step)] = (a + c) + (b + d)
        target[np.uint64(o + 2 * out_step)] = (a + c) - (b + d)
        target[np.uint64(o + 3 * out_step)] = (a + _FOUR * c) + (_TWO * b + _EIGHT * d)
        target[np.uint64(o + 4 * out_step)] = (a + _FOUR * c) - (_TWO * b + _EIGHT * d)
        target[np.uint64(o + 5 * out_step)] = d
