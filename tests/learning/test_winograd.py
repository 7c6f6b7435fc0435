import pytest
import torch
from torch import nn

from roadbench.learning import winograd


@pytest.fixture(autouse=True)
def allow_any_thread_count(monkeypatch):
    monkeypatch.setattr(winograd, "MAX_THREAD_COUNT", torch.get_num_threads())


def assert_rounding_error(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.std().item())


@pytest.mark.parametrize("shape", [(3, 16, 16), (2, 13, 31), (1, 1, 600), (1, 90, 70)])
def test_outputs_and_gradients_match_direct_convolution(shape):
    torch.manual_seed(0)
    layer, features = nn.Conv2d(44, 67, 3, padding=1), torch.randn(shape[0], 44, *shape[1:], requires_grad=True)
    assert winograd.is_supported(layer)
    assert winograd.is_faster(features, layer)
    expected = layer(features)
    with winograd.replace_convolutions([layer]):
        actual = layer(features).relu_()
    assert not torch.equal(actual, expected.relu())
    assert_rounding_error(actual, expected.relu())
    gradient, inputs = torch.randn_like(expected) * (expected > 0.01), (features, *layer.parameters())
    for pair in zip(*(torch.autograd.grad(output, inputs, gradient) for output in (actual, expected)), strict=True):
        assert_rounding_error(*pair)
    with torch.no_grad():
        assert_rounding_error(
            winograd.convolve(features, winograd.transform_filters(layer.weight), layer.bias), expected
        )
    assert torch.equal(layer(features), expected)


def test_gradient_can_be_differentiated():
    layer, features = nn.Conv2d(48, 48, 3, padding=1), torch.randn(2, 48, 16, 16, requires_grad=True)

    def compute_penalty_gradient():
        (gradient,) = torch.autograd.grad(layer(features).sum(), features, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), layer.weight)[0]

    expected = compute_penalty_gradient()
    with winograd.replace_convolutions([layer]):
        assert_rounding_error(compute_penalty_gradient(), expected)


@pytest.mark.parametrize("option", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}])
def test_other_convolutions_are_not_supported(option):
    assert not winograd.is_supported(nn.Conv2d(96, 96, 3, padding=1, **option))
