import pytest
import torch

from roadbench.learning import fit
from roadbench.learning.data import Batches
from roadbench.learning.mean_teacher import Teacher
from roadbench.learning.networks import InputNormalizer
from roadbench.learning.settings import LinkNetSettings
from roadbench.plugin import Context, installed
from tests.learning.samples import PixelClassifier, compute_losses, make_labels, make_tile


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8)


@pytest.mark.parametrize("channels", [1, 4])
def test_loss_is_the_kl_divergence_at_each_pixel(images, channels):
    network = PixelClassifier(channels).eval()
    teacher, logits = (
        Teacher(network, "mask", LinkNetSettings(teacher_weight=3)),
        network(InputNormalizer()(images))["mask"],
    )
    assert teacher.compute_losses({"mask": logits}, images, 0.5)["teacher"].item() == pytest.approx(0, abs=1e-6)

    distribution = torch.distributions.Bernoulli if channels == 1 else torch.distributions.Categorical
    expected = torch.distributions.kl_divergence(
        *(distribution(logits=values.movedim(1, -1)) for values in (logits, -logits))
    )
    loss = teacher.compute_losses({"mask": -logits}, images, 0.5)["teacher"]
    assert loss.item() == pytest.approx(3 * expected.mean().item(), rel=1e-4)
    loss.backward()
    assert all(parameter.grad is None for parameter in teacher.parameters())
    assert teacher.compute_losses({"mask": -logits}, images, 0.1)["teacher"] == 0


def test_ema_window_grows_with_the_step():
    network = PixelClassifier()
    teacher = Teacher(network, "mask", LinkNetSettings())
    for step, value, expected in ((1, 1.0, 1.0), (100, 2.0, 1.1), (1000, 2.1, 1.11)):
        for tensor in (network.layers[0].running_mean, network.layers[1].bias.data):
            tensor.fill_(value)
        teacher.update_ema(network, step)
        assert teacher.network.layers[0].running_mean[0].item() == pytest.approx(expected)
        assert teacher.network.layers[1].bias.item() == pytest.approx(expected)


def test_occlusion_has_the_requested_probability_and_bounded_area():
    torch.manual_seed(0)
    images = torch.zeros(400, 64, 64, 3, dtype=torch.uint8)
    images[1::2] = 255
    alpha = (
        Teacher(PixelClassifier(), "mask", LinkNetSettings(occlusion=0.5)).apply_occlusion(images)[::2].flatten(1) / 255
    )
    assert not images[::2].any()
    assert (alpha.amin(dim=1) > 0).float().mean() == pytest.approx(0.5, abs=0.1)
    assert (alpha.amax(dim=1) > 0.5).float().mean() == pytest.approx(0.5, abs=0.1)
    assert (alpha > 0.5).float().mean(dim=1).max() < 0.4


@pytest.mark.parametrize("name", ["palis", "dlinknet"])
@pytest.mark.parametrize("preset", ["gpu", "paper"])
def test_gpu_and_paper_presets_have_no_teacher(name, preset):
    method = installed().method(name)
    assert method(method.settings_type(**method.preset(preset, "spacenet")), Context()).teacher() is None


@pytest.mark.parametrize(
    ("device", "precision"), [("cpu", "bf16"), pytest.param("cuda:0", "fp16", marks=pytest.mark.gpu)]
)
def test_loss_decreases_with_a_teacher(device, precision):
    torch.manual_seed(0)
    network, settings = (
        PixelClassifier().to(device),
        LinkNetSettings(crop_px=64, batch_size=2, learning_rate=0.1, steps=60),
    )
    history = fit(
        network,
        Batches([make_tile()], settings, make_labels, 0),
        compute_losses,
        lambda: 0.5,
        settings,
        Context(device),
        precision,
        Teacher(network, "mask", settings),
    )
    assert history[-1]["mask"] < history[0]["mask"] / 2
    assert history[0]["teacher"] == 0 < history[-1]["teacher"]
