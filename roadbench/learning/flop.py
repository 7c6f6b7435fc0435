"""Counting a network's floating-point operations (FLOP), for budgets that are equal on every machine."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode


def count_flop(
    network: nn.Module, *inputs: Tensor, training: bool, named_inputs: Mapping[str, Tensor] | None = None
) -> float:
    """Count the operations of convolutions and matrix products in one call of a network. A multiply-add is two.

    It runs on a copy, so it changes neither `network` nor the random generators.

    Parameters
    ----------
    network
        A module that returns a tensor or a dict of tensors.
    *inputs
        Its arguments. Only their shapes and types matter.
    training
        Whether to count the forward and backward passes in training mode, or the forward pass in evaluation mode.
    named_inputs
        Its keyword arguments.

    Returns
    -------
    float
        The count, or NaN if the network cannot be copied or run, or has no counted operation.
    """
    device = next(network.parameters()).device
    # The meta device computes nothing and selects no hardware-specific kernels, but cannot read values.
    for count_device in (torch.device("meta"), device):
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                replica = copy.deepcopy(network).to(count_device).train(training)
                keywords = {name: tensor.to(count_device) for name, tensor in (named_inputs or {}).items()}
                return _count_call(
                    replica, [torch.zeros_like(tensor, device=count_device) for tensor in inputs], keywords
                )
        except Exception:  # A network that is itself faulty raises again when it is trained.
            continue
    return math.nan


def _count_call(network: nn.Module, inputs: Sequence[Tensor], named_inputs: Mapping[str, Tensor]) -> float:
    formulas = {torch.ops.aten.convolution_backward: _count_convolution_backward}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter, torch.set_grad_enabled(network.training):
        result = network(*inputs, **named_inputs)
        if network.training:
            outputs = result.values() if isinstance(result, dict) else [result]
            torch.stack([output.sum() for output in outputs]).sum().backward()
    return float(counter.get_total_flops()) or math.nan


def _count_convolution_backward(
    output_shape: Sequence[int], input_shape: Sequence[int], weight_shape: Sequence[int], *options: Any, **_: Any
) -> int:
    """Count the input's and the weight's gradient as one forward pass each. torch's own formula ignores groups."""
    _bias, _stride, _padding, _dilation, is_transposed, _output_padding, _groups, gradient_mask = options
    batch_size, _channel_count, *spatial_shape = input_shape if is_transposed else output_shape
    forward_flop = 2 * batch_size * math.prod(spatial_shape) * math.prod(weight_shape)
    return forward_flop * int(sum(gradient_mask[:2]))
