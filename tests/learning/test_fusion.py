from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from torch import nn

from roadbench.learning import DLinkNet, SupervisedSettings, conv_block
from roadbench.learning.fusion import FusedNetwork


class Network(nn.Module):
    def __init__(self, compute_output):
        super().__init__()
        self.conv, self.norm, self.activation = conv_block(3, 3)
        self.activation.inplace = False
        self.compute_output = compute_output

    def forward(self, images):
        return {"output": self.compute_output(self, images)}


def randomize_norms(network):
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)


def count_norm_calls(function, monkeypatch):
    calls, batch_norm = [], torch.batch_norm
    monkeypatch.setattr(torch, "batch_norm", lambda *arguments: calls.append(1) or batch_norm(*arguments))
    function()
    return len(calls)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("encoder", ["tf_efficientnetv2_b0.in1k", "resnet34.tv_in1k"])
@torch.no_grad()
def test_fused_network_follows_weights_without_batch_norm(encoder, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    network = DLinkNet(SupervisedSettings(encoder=encoder, encoder_blocks=(1,) * 5), pretrained=False).to(device).eval()
    fused, images = FusedNetwork(network, "fp32"), torch.randn(2, 3, 112, 208, device=device)
    randomize_norms(network)
    fused.update()
    expected = network(images)[4]
    torch.testing.assert_close(fused(images)[4], expected, rtol=0, atol=1e-3 * expected.std().item())
    assert (
        count_norm_calls(lambda: fused(images), monkeypatch)
        == 0
        < count_norm_calls(lambda: network(images), monkeypatch)
    )


@pytest.mark.parametrize(
    "compute_output",
    [
        lambda net, x: net.norm(y := net.conv(x)) + y,
        lambda net, x: net.activation(y := net.norm(net.conv(x))) + y,
        lambda net, x: net.activation(net.norm(net.conv(x)).add_(x)),
        lambda net, x: net.norm(net.conv(x)) + net.norm(x),
        lambda net, x: net.activation(net.norm(net.conv(x))) + net.activation(x),
        lambda net, x: net.norm(net.conv(x)) * net.norm.weight.sum(),
        lambda net, x: net.norm(net.conv(x[:, :, 70:].reshape(1, 3, 10, 80))),
    ],
    ids=["skip", "skip-after-norm", "in-place", "shared-norm", "shared-activation", "reads-weight", "fixed-size"],
)
@torch.no_grad()
def test_layers_with_other_uses_keep_their_result(compute_output):
    network, images = Network(compute_output).eval(), torch.randn(1, 3, 80, 80)
    fused = FusedNetwork(network, "fp32")
    randomize_norms(network)
    fused.update()
    torch.testing.assert_close(fused(images), network(images))


@torch.no_grad()
def test_changed_attribute_takes_effect():
    network, images = Network(lambda net, x: net.norm(net.conv(x)) * net.scale), torch.randn(1, 3, 8, 8)
    network.scale = 1.0
    fused = FusedNetwork(network, "fp32")
    network.scale = 2.0
    fused.update()
    torch.testing.assert_close(fused(images), network(images))


@torch.no_grad()
def test_concurrent_calls_do_not_share_module_state():
    barrier = Barrier(2, timeout=30)

    def compute_output(net, images):
        net.stored = net.conv(images)
        if images.shape[-1] == 8:
            barrier.wait()
        return net.stored

    network, images = Network(compute_output), torch.randn(2, 1, 3, 8, 8)
    with ThreadPoolExecutor(2) as executor:
        outputs = [output["output"] for output in executor.map(FusedNetwork(network, "fp32"), images)]
    torch.testing.assert_close(torch.cat(outputs), network.conv(images[:, 0]))
