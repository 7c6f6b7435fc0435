"""A copy of a network for inference, with batch norms and activations fused into the convolutions before them.

Nothing is compiled or exported. The layers are found by running the network once, so any Python control flow works.
"""

import copy
import logging
from collections.abc import Sequence
from operator import is_not
from typing import Any, cast

import torch
from timm.layers import BatchNormAct2d, Conv2dSame, get_same_padding
from timm.layers import Sigmoid as TimmSigmoid
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights

from roadbench.learning import winograd
from roadbench.learning.dataflow import find_successors
from roadbench.learning.loader import Tensors
from roadbench.learning.precision import DTYPES

_CONVOLUTION_TYPES = (nn.Conv2d, Conv2dSame)
_NORM_TYPES = (nn.BatchNorm2d, BatchNormAct2d)
_ONEDNN_ACTIVATIONS: dict[type[nn.Module], str] = {
    nn.Identity: "none",
    nn.ReLU: "relu",
    nn.SiLU: "swish",
    nn.Sigmoid: "sigmoid",
    TimmSigmoid: "sigmoid",
}
_PROBE_PX = 64
_MAX_RELATIVE_ERROR = 1e-3
_MAX_CUDA_RELATIVE_ERROR = 3e-2  # cuDNN multiplies float32 with 10-bit mantissas.


class FusedNetwork:
    """Computes what `network` does in evaluation mode, in `precision`. It is `network` itself if fusion changes that.

    Call `update` after changing `network`.

    Attributes
    ----------
    is_thread_safe
        Whether concurrent calls use separate copies, as they must if a module keeps state during a forward pass.
    """

    def __init__(self, network: nn.Module, precision: str) -> None:
        self._source, self._dtype = network, DTYPES[precision]
        self._attributes: list[object] = []
        self.update()

    def __call__(self, images: Tensor) -> Tensors:
        """Return the network's outputs for normalized `images`."""
        try:
            replica = self._idle_replicas.pop()
        except IndexError:
            replica = _copy_modules(self._template, self._layers) if self.is_thread_safe else self._source
        outputs: Tensors = replica(images)
        self._idle_replicas.append(replica)
        return outputs

    @torch.inference_mode(False)
    @torch.no_grad()
    def update(self, is_modified: bool = False) -> None:
        """Follow any change of `network`. Pass `is_modified` after training, whose writes may go undetected."""
        attributes = _list_attributes(self._source.eval())
        if len(attributes) != len(self._attributes) or any(map(is_not, attributes, self._attributes)):
            self._fuse()
            self._attributes, is_modified = _list_attributes(self._source), True
        versions = [value._version for value in attributes if isinstance(value, Tensor) and not value.is_inference()]
        if is_modified or versions != self._versions:
            for layer in self._layers:
                layer.fold_weights(self._dtype)
        self._versions: list[int] = versions

    def _fuse(self) -> None:
        probe = torch.randn(1, _PROBE_PX, _PROBE_PX, 3, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2)
        self._idle_replicas: list[nn.Module] = []
        try:
            device = next(self._source.parameters()).device
            with torch.autocast(device.type, enabled=False):
                self._template, self._layers = _fuse_network(self._source, probe.to(device))
            self.is_thread_safe = True
        except Exception as error:  # A network that is itself faulty raises again when it is called.
            logging.getLogger("roadbench").debug("The network runs without fusion (%r).", error)
            self._layers, self.is_thread_safe = [], False


class _FusedConvolution(nn.Module):
    """A convolution, an optional batch norm and an activation. On a CPU in float32 they are one oneDNN primitive."""

    weight: Tensor
    bias: Tensor

    def __init__(self, convolution: nn.Conv2d, norm: nn.BatchNorm2d | None, activation: nn.Module) -> None:
        super().__init__()
        self._sources, self.activation = (convolution, norm), activation
        self._has_same_padding = isinstance(convolution, Conv2dSame)
        self._geometry: tuple[Any, ...] = (
            convolution.padding,
            convolution.stride,
            convolution.dilation,
            convolution.groups,
        )
        self._is_onednn = False
        self._filters: Tensor | None = None

    def fold_weights(self, dtype: torch.dtype) -> None:
        convolution, norm = self._sources
        weight: Tensor = convolution.weight
        bias = weight.new_zeros(len(weight)) if convolution.bias is None else convolution.bias
        if norm is not None:
            assert norm.running_mean is not None
            assert norm.running_var is not None
            statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
            weight, bias = fuse_conv_bn_weights(weight, bias, *statistics)
        weight, bias = (tensor.detach().to(dtype, copy=True) for tensor in (weight, bias))
        self._is_onednn = weight.is_cpu and dtype == torch.float32 and torch.backends.mkldnn.is_available()
        is_winograd = dtype == torch.float32 and winograd.is_supported(convolution)
        self._filters = winograd.transform_filters(weight) if is_winograd else None
        self._packed_weights: dict[torch.Size, Tensor] = {}
        if hasattr(self, "weight") and self.weight.dtype == dtype:  # A CUDA graph holds the tensors' addresses.
            weight, bias = self.weight.copy_(weight), self.bias.copy_(bias)
        self.weight, self.bias = weight, bias

    def forward(self, features: Tensor) -> Tensor:
        padding, stride, dilation, groups = self._geometry
        if self._has_same_padding:
            features = _pad_same(features, self._sources[0])
        if self._filters is not None and winograd.is_faster(features, self._sources[0]):
            output = self.activation(winograd.convolve(features, self._filters, self.bias))
        elif self._is_onednn:
            activation_name = _ONEDNN_ACTIVATIONS[type(self.activation)]
            output = torch.ops.mkldnn._convolution_pointwise(
                features, self._pack_weight(features.shape), self.bias, *self._geometry, activation_name, [], ""
            )
        else:
            output = self.activation(F.conv2d(features, self.weight, self.bias, stride, padding, dilation, groups))
        return cast(Tensor, output)

    def _pack_weight(self, input_shape: torch.Size) -> Tensor:
        """Return the weight in the layout that oneDNN selects for `input_shape`."""
        if (stored_weight := self._packed_weights.get(input_shape)) is not None:
            return stored_weight
        packed_weight: Tensor = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self._geometry, input_shape)
        self._packed_weights = {input_shape: packed_weight}  # Keeping every shape would multiply the memory.
        return packed_weight


def _pad_same(features: Tensor, convolution: nn.Conv2d) -> Tensor:
    """Pad as `Conv2dSame` does, without first filling the whole result."""
    batch_size, channel_count, height, width = features.shape
    geometry = (convolution.kernel_size, convolution.stride, convolution.dilation)
    rows, columns = map(get_same_padding, (height, width), *geometry)
    padded = features.new_empty(batch_size, height + rows, width + columns, channel_count).permute(0, 3, 1, 2)
    top, left = rows // 2, columns // 2
    padded[:, :, top : top + height, left : left + width] = features
    for border in (padded[:, :, :top], padded[:, :, top + height :], padded[..., :left], padded[..., left + width :]):
        border.zero_()
    return padded


def _list_attributes(network: nn.Module) -> list[object]:
    return [
        value
        for module in network.modules()
        for attributes in (vars(module), module._parameters, module._buffers, module._modules)
        for value in attributes.values()
    ]


def _copy_modules(network: nn.Module, shared_modules: Sequence[nn.Module] = ()) -> nn.Module:
    """Copy `network`, except its parameters, its buffers and `shared_modules`."""
    return copy.deepcopy(
        network, {id(value): value for value in (*network.parameters(), *network.buffers(), *shared_modules)}
    )


def _fuse_network(network: nn.Module, probe: Tensor) -> tuple[nn.Module, list[_FusedConvolution]]:
    """Return a fused copy of `network` and its fused layers. Raise if its outputs for `probe` differ."""
    replica = _copy_modules(network)
    expected, successors = network(probe), find_successors(replica, probe, _NORM_TYPES)
    replacements: dict[nn.Module, nn.Module] = {}
    for module in successors:
        if type(module) in _CONVOLUTION_TYPES:
            assert isinstance(module, nn.Conv2d)
            if module.padding_mode == "zeros" and not isinstance(module.padding, str):
                replacements |= _fuse_convolution(module, successors)
    for parent in list(replica.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]
    layers = [layer for layer in replacements.values() if isinstance(layer, _FusedConvolution)]
    for layer in layers:
        layer.fold_weights(torch.float32)
    tolerance = _MAX_CUDA_RELATIVE_ERROR if probe.is_cuda else _MAX_RELATIVE_ERROR
    for name, output in _copy_modules(replica, layers)(probe).items():
        torch.testing.assert_close(output, expected[name], rtol=0, atol=tolerance * expected[name].std().item())
    return replica, layers


def _fuse_convolution(convolution: nn.Conv2d, successors: dict[nn.Module, Any]) -> dict[nn.Module, nn.Module]:
    """Return the replacement of `convolution`, and those of the layers that it absorbs."""
    norm = successors[convolution]
    if type(norm) not in _NORM_TYPES or not norm.track_running_stats:
        norm = None
    activation = norm.act if isinstance(norm, BatchNormAct2d) else successors[norm or convolution]
    replacements: dict[nn.Module, nn.Module] = {}
    if type(activation) in _ONEDNN_ACTIVATIONS:
        replacements[activation] = nn.Identity()
    else:
        activation = nn.Identity()
    if norm is not None:
        norm_activation = getattr(norm, "act", activation)
        replacements[norm] = nn.Identity() if norm_activation is activation else norm_activation
    return replacements | {convolution: _FusedConvolution(convolution, norm, activation)}
