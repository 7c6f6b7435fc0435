import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from roadbench.errors import SettingsError
from roadbench.learning import schedule
from roadbench.learning.flop import count_flop
from roadbench.plugin import Context, installed
from tests.learning.samples import make_tile

IMAGES = torch.zeros(2, 3, 10, 12)


class ValueDependentNetwork(nn.Conv2d):
    def forward(self, images):
        return super().forward(images) + torch.rand(()).item() * images.sum().item()


def test_count_matches_a_manual_count_with_groups():
    network = nn.Sequential(
        nn.Conv2d(3, 8, 1),
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.ConvTranspose2d(8, 4, 2, stride=2, groups=2),
        nn.Linear(24, 5),
    )
    pixel_count = 2 * 10 * 12
    first, *others = [2 * pixel_count * weights for weights in (3 * 8, 8 * 9, 8 * 2 * 4)] + [2 * (2 * 4 * 20) * 24 * 5]
    assert count_flop(network, IMAGES, training=False) == first + sum(others)
    # The first layer needs no gradient for its input.
    assert count_flop(network, IMAGES, training=True) == 2 * first + 3 * sum(others)


def test_counting_a_value_dependent_network_has_no_side_effects():
    network = ValueDependentNetwork(3, 8, 1)
    rng_state = torch.get_rng_state()
    assert count_flop(network, IMAGES, training=True) == 2 * 2 * 240 * 3 * 8
    assert network.weight.grad is None
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_uncountable_network_is_refused_only_under_a_flop_budget():
    assert math.isnan(count_flop(nn.BatchNorm2d(3), IMAGES, training=True))
    by_steps, by_flop = schedule.Schedule.create(4, 1, None), schedule.Schedule.create(None, 1, None, 1e9)
    by_steps.spent_flop = by_flop.spent_flop = math.nan
    assert by_steps.progress(1) == 0.25
    with pytest.raises(SettingsError, match="cannot be counted"):
        by_flop.progress(1)


def test_flop_budget_gives_equal_weights_at_any_clock_speed(monkeypatch):
    def train(tick_s):
        ticks = itertools.count(step=tick_s)
        monkeypatch.setattr(schedule, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
        method_type = installed().method("palis")
        settings = method_type.settings_type(pretrained=False, crop_px=64, batch_size=2, validations=2)
        method = method_type(settings, Context(budget_flop=6e9))
        method.train([make_tile()], [make_tile()])
        return method

    fast, slow = train(0.001), train(1000)
    np.testing.assert_equal(fast.state(), slow.state())
    facts = fast.facts()
    assert facts["steps"] > 3
    assert 6e9 <= facts["train_flop"] < 6e9 * (1 + 1.5 / facts["steps"])
