import torch

from roadbench.methods.rl_tracer.segmenter import compute_cldice_loss


def test_cldice_penalizes_gap_more_than_thin_road():
    masks = torch.zeros(3, 1, 32, 32)
    masks[..., 14:17, :] = 1
    masks[1, :, :, 10:20], masks[2, :, 14] = 0, 0
    exact_loss, gap_loss, thin_loss = (compute_cldice_loss(mask[None], masks[:1]) for mask in masks)
    assert exact_loss == 0
    assert thin_loss < gap_loss
