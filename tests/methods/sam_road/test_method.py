from functools import partial

import numpy as np
import pytest
import torch

from roadbench.datasets.demo import generate_tile
from roadbench.errors import SettingsError
from roadbench.learning import Batches, Inference
from roadbench.learning.edges import EdgeScorer, find_neighbours
from roadbench.learning.encoders import create_timm_model
from roadbench.methods.sam_road.method import SamRoad, make_labels
from roadbench.methods.sam_road.settings import CITYSCALE_PRESET, SPACENET_PRESET, SamRoadSettings
from roadbench.methods.sam_road.windows import average_windows, list_window_origins, score_in_windows
from roadbench.plugin import Context, installed
from tests.graphs import CROSSROADS

TILE = generate_tile("town", 96, np.random.default_rng(0))
FAST_SETTINGS = {"pretrained": False, "steps": 2, "crop_px": 64, "batch_size": 1, "validations": 0, "source_count": 8}
SMALL_NETWORKS = {
    "cpu": {"encoder_blocks": (1,) * 5},
    "gpu": {"encoder_blocks": (1,) * 4},
    "paper": {"windows_per_side": 2},
}


@pytest.fixture(autouse=True)
def _shrink_sam_encoder(monkeypatch):
    create_small_model = partial(create_timm_model, embed_dim=16, num_heads=2, depth=3)
    monkeypatch.setattr("roadbench.methods.sam_road.network.create_timm_model", create_small_model)


def make_method(preset, **changes):
    values = {**SamRoad.preset(preset, "spacenet"), **FAST_SETTINGS, **SMALL_NETWORKS[preset], **changes}
    return SamRoad(SamRoadSettings.resolve(values, "sam_road"), Context())


def test_method_is_registered():
    assert installed().method("sam_road") is SamRoad


@pytest.mark.parametrize("preset", ["cpu", "gpu", "paper"])
def test_training_at_batch_size_one_updates_all_weights_and_reloads(preset):
    changes = {"weight_decay": 0, "road_crops": 1, "threshold": 0.05, "edge_threshold": 0.01, "views": 1}
    method = make_method(preset, **changes)
    method.train([TILE], [TILE])
    assert method.facts()["train_flop"] > 0
    torch.manual_seed(0)
    trained, initial = method.network.state_dict(), method.build(False).named_parameters()
    assert [key for key, value in initial if torch.equal(value, trained[key])] == []
    restored = make_method(preset, **changes)
    restored.load_state(method.state())
    image = TILE.image[:50, :71]
    graph = restored.predict(image, 0.5)
    assert graph == method.predict(image, 0.5)
    assert (graph.nodes <= (35.5, 25)).all()
    assert preset != "paper" or not graph.is_empty


def test_paper_network_and_losses_trace_as_one_graph():
    method = make_method("paper", scorer_dropout=0, scorer_depth=1)
    network = method.build(pretrained=False)
    batch = {
        key: torch.tensor(array) for key, array in Batches([TILE], method.settings, method.labeller(), 0)[0].items()
    }

    def compute_losses():
        outputs = network(batch["image"].permute(0, 3, 1, 2) / 255, batch["pair_points"], batch["pair_mask"])
        return method.losses(outputs, batch)

    torch.testing.assert_close(torch.compile(compute_losses, fullgraph=True, backend="eager")(), compute_losses())


def test_paper_losses_are_two_mean_cross_entropies():
    method = make_method("paper")
    batch = {
        key: torch.tensor(array)[None] for key, array in make_labels(method.settings, CROSSROADS, (200, 200)).items()
    }
    outputs = {name: torch.zeros(1, 1, 200, 200) for name in ("keypoints", "road")} | {"edges": torch.zeros(1, 8, 16)}
    assert sum(method.losses(outputs, batch).values()) == pytest.approx(2 * np.log(2))


def test_keypoint_mask_has_discs_at_junctions_and_dead_ends_only():
    mask = make_labels(SamRoadSettings(keypoint_radius_px=3), CROSSROADS, (200, 200))["keypoints"]
    assert mask[90:110, 90:110].sum() == pytest.approx(np.pi * 9, rel=0.03)
    assert mask.sum() == pytest.approx(3 * np.pi * 9, rel=0.03)  # Half of each dead end's disc is outside.


def test_paper_preset_depends_on_the_dataset():
    spacenet, city = (SamRoadSettings(**SamRoad.preset("paper", name)) for name in ("spacenet", "cityscale"))
    assert (spacenet.crop_px, spacenet.batch_size, spacenet.source_count, spacenet.zoom) == (256, 64, 128, 1)
    assert (city.crop_px, city.batch_size, city.source_count, city.decoder) == (512, 16, 512, "paper")


@pytest.mark.parametrize(
    ("preset", "changes", "message"),
    [("cpu", {"pair_radius_px": 12}, "at least twice"), ("paper", {"encoder_stride": 32}, "encoder_stride=16")],
)
def test_conflicting_settings_are_refused(preset, changes, message):
    with pytest.raises(SettingsError, match=message):
        make_method(preset, **changes)


@pytest.mark.parametrize(
    ("preset", "shape", "expected_count"),
    [(SPACENET_PRESET, (400, 400), 256), (CITYSCALE_PRESET, (400, 514), 3), (SPACENET_PRESET, (100, 4096), 31)],
)
def test_windows_are_distinct_and_overlap_by_half(preset, shape, expected_count):
    origins = list_window_origins(shape, SamRoadSettings(**preset))
    assert len(set(origins)) == len(origins) == expected_count
    assert origins[-1][0] + preset["crop_px"] == shape[1]


def test_averaged_windows_reproduce_a_pointwise_network():
    def infer_windows(windows):
        return (Inference(np.moveaxis(window, 2, 0)[:2] / 255, np.zeros((1, 4, 4), np.float16)) for window in windows)

    image = TILE.image[:50]
    masks, features = average_windows(image, infer_windows, make_method("paper", windows_per_side=3).settings)
    np.testing.assert_allclose(masks, np.moveaxis(image, 2, 0)[:2] / 255, atol=1e-6)
    assert features.shape == (3, 1, 4, 4)


def test_pair_scores_are_averaged_over_the_windows_that_contain_both_vertices():
    scorer, settings = EdgeScorer(2, 16), make_method("paper").settings
    features, vertices = np.random.default_rng(0).normal(size=(2, 2, 4, 4)), np.array([(90.0, 9), (40, 9), (60, 30)])
    pairs, scores = score_in_windows(scorer, zip([(0, 0), (32, 0)], features, strict=True), settings, vertices)
    left = scorer.score_pairs(features[0], vertices[1:], find_neighbours(vertices[1:], 16, 64))
    right = scorer.score_pairs(features[1], vertices - (32, 0), find_neighbours(vertices, 16, 64))
    scores = dict(zip(map(tuple, pairs.tolist()), scores, strict=True))
    assert len(scores) == 6
    assert (scores[1, 2], scores[1, 0]) == pytest.approx(((left[0, 0] + right[1, 0]) / 2, right[1, 1]))
