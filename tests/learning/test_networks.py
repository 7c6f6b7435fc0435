import pytest
import torch

from roadbench.learning.networks import DLinkNet, mask_head
from roadbench.learning.settings import FULL_NETWORK, SupervisedSettings


def test_full_network_matches_dlinknet_34():
    body = DLinkNet(SupervisedSettings(**FULL_NETWORK), pretrained=False)
    head = mask_head(body.channels[4], slim=False)
    assert body.channels == {32: 512, 16: 256, 8: 128, 4: 64}
    assert [block[0].dilation[0] for block in body.centre] == [1, 2, 4, 8]
    assert sum(p.numel() for p in (*body.parameters(), *head.parameters())) == pytest.approx(31.1e6, rel=0.005)
    assert head(body(torch.zeros(2, 3, 64, 96))[4]).shape == (2, 1, 64, 96)


def test_slim_network_has_a_bounded_receptive_field():
    body = DLinkNet(SupervisedSettings(), pretrained=False).eval()
    image = torch.randn(1, 3, 32, 1600, requires_grad=True)
    body(image)[4][..., 0].sum().backward()
    assert image.grad[..., :64].any()
    assert not image.grad[..., 800:].any()
