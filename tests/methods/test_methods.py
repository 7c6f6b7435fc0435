import numpy as np
import pytest
import torch

from roadbench.datasets.demo import generate_tile
from roadbench.errors import SettingsError
from roadbench.learning.data import road_mask
from roadbench.methods.palis.losses import compute_losses, make_labels
from roadbench.methods.palis.network import axes_to_endpoints, decode_axes, decode_endpoints
from roadbench.methods.palis.patches import compute_nearest_axes, encode
from roadbench.methods.palis.settings import PalisSettings
from roadbench.metrics import apls
from roadbench.plugin import Context, installed
from tests.graphs import CROSSROADS, make_graph

TILE = generate_tile("town", 96, np.random.default_rng(0))
FAST_SETTINGS = {"pretrained": False, "steps": 2, "crop_px": 64, "batch_size": 2, "validations": 1, "views": 2}


def make_method(name, preset="cpu", device="cpu", seed=0, **changes):
    method = installed().method(name)
    settings = method.settings_type.resolve({**method.preset(preset, "spacenet"), **FAST_SETTINGS, **changes}, name)
    return method(settings, Context(device, seed))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dlinknet", {}),
        ("dlinknet", {"preset": "paper"}),
        ("palis", {"preset": "paper"}),
        ("palis", {"preset": "gpu"}),
        ("palis", {"patch_px": 4, "tau_inv": 1, "projection_factor": 1}),
        ("palis", {"patch_px": 16, "precision": "bf16"}),
        ("palis", {"supervision": "sorted", "segment_form": "endpoints", "auxiliary": False}),
        ("palis", {"supervision": "unsorted", "segment_form": "endpoints", "connectivity": "learned"}),
        pytest.param("palis", {"preset": "gpu", "device": "cuda:0", "rasterizer": "pycuda"}, marks=pytest.mark.gpu),
        pytest.param("dlinknet", {"preset": "gpu", "device": "cuda:0"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_every_variant_updates_all_weights_and_reloads(name, changes):
    method = make_method(name, **changes, weight_decay=0, validations=0)
    method.train([TILE], [TILE])
    torch.manual_seed(0)
    trained = dict(method.network.named_parameters())
    assert [
        key for key, start in method.build(False).named_parameters() if torch.equal(start, trained[key].cpu())
    ] == []
    restored = make_method(name, **changes)
    restored.load_state(method.state())
    image = TILE.image[:50, :71]
    np.testing.assert_array_equal(restored.infer(image, 2).maps, method.infer(image, 2).maps)
    assert (restored.predict(image, 0.5).nodes <= (35.5, 25)).all()


def test_seed_determines_the_weights():
    states = []
    for seed in (1, 1, 2):
        method = make_method("palis", seed=seed)
        method.train([TILE], [TILE])
        states.append(np.concatenate([value.ravel() for value in method.state().values()]))
    assert (states[0] == states[1]).all()
    assert (states[0] != states[2]).any()


def test_paper_preset_matches_the_paper():
    method = installed().method("palis")
    spacenet, city = (PalisSettings(**method.preset("paper", name)) for name in ("spacenet", "cityscale"))
    assert (spacenet.default_steps, 400 * spacenet.zoom, city.default_steps, city.crop_px) == (6000, 512, 15000, 512)
    assert (city.encoder, city.learning_rate, city.weight_decay, city.head_depth) == ("resnet34.tv_in1k", 4e-4, 1e-4, 4)
    assert (city.patch_px, city.tau_inv, city.projection_factor, city.tau_d, city.tau_a) == (8, 8, 10, 2, 15)
    assert (city.decoder, city.supervision, city.segment_form, city.views) == ("paper", "mask", "endpoints", 1)


def test_conflicting_settings_are_refused():
    with pytest.raises(SettingsError, match="needs segment_form=endpoints"):
        make_method("palis", supervision="sorted")


def test_sorted_labels_start_on_the_left():
    leftward = make_graph([(16, 3), (0, 5)])
    for supervision, first_x in (("sorted", 0), ("unsorted", 1)):
        settings = PalisSettings(supervision=supervision, segment_form="endpoints")
        assert make_labels(settings, leftward, (8, 16))["ends"][0, 0, 0] == first_x


@pytest.mark.parametrize(("supervision", "moves_centres"), [("mask", True), ("mask+axis", False)])
def test_the_rasterizer_leaves_centres_to_the_axis_loss(supervision, moves_centres):
    settings = PalisSettings(supervision=supervision, auxiliary=False)
    batch = {name: torch.tensor(array)[None] for name, array in make_labels(settings, CROSSROADS, (200, 200)).items()}
    raw = (0.3 * torch.randn(1, 5, 25, 25, generator=torch.Generator().manual_seed(0))).requires_grad_()
    compute_losses(settings, {"classes": torch.zeros(1, 4, 25, 25), "segments": raw}, batch, "torch")[
        "segments"
    ].backward()
    assert raw.grad.flatten(2).any(dim=2)[0].tolist() == [moves_centres] * 2 + [True] * 3


def test_axes_and_ends_describe_the_same_segment():
    raw = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
    ends, restored = decode_endpoints(raw), axes_to_endpoints(decode_axes(raw))
    assert torch.minimum((restored - ends).abs().amax(1), (restored.roll(2, 1) - ends).abs().amax(1)).max() < 1e-5


@pytest.mark.parametrize("view", [(x, y, swap) for x in (False, True) for y in (False, True) for swap in (False, True)])
def test_palis_inverts_every_view_in_directions_and_links(view):
    def compute_maps(graph, view):
        axes, links = compute_nearest_axes(graph, (64, 64), 8), encode(graph, (64, 64)).links
        outputs = {"classes": axes[..., :4] * 0, "segments": axes, "links": links}
        return make_method("palis").maps({k: torch.tensor(v).permute(2, 0, 1)[None] for k, v in outputs.items()}, view)

    graph = make_graph([(3, 9), (50, 30), (37, 61)])
    nodes = np.where(view[:2], 64 - graph.nodes, graph.nodes)
    view_maps = compute_maps(make_graph(nodes[:, ::-1] if view[2] else nodes), view)
    image_maps = (view_maps.mT if view[2] else view_maps).flip(
        [axis for axis, flip in zip((3, 2), view, strict=False) if flip]
    )
    torch.testing.assert_close(image_maps, compute_maps(graph, (False, False, False)))


def test_dlinknet_decodes_a_mask_and_bridges_a_low_probability_gap():
    mask = road_mask(CROSSROADS, (200, 200), 5)
    mask[:, 44:50] *= 0.1
    assert apls(CROSSROADS, make_method("dlinknet").decode(mask[None].astype(np.float16), (200, 200), 0.5)).score > 0.99


@pytest.mark.parametrize(
    ("name", "training", "prediction"),
    [
        ("dlinknet", {"learning_rate", "occlusion", "encoder"}, {"views", "threshold"}),
        ("palis", {"steps", "tau_inv", "supervision"}, {"decoder", "tau_d", "window_px"}),
        ("rl_tracer", {"crop_px", "updates", "discount"}, {"decoder", "q_views", "clean_up"}),
    ],
)
def test_training_settings_exclude_those_of_prediction(name, training, prediction):
    assert installed().method(name).training_settings() & (training | prediction) == training
