import numpy as np
import pandas as pd
import pytest
import torch

from roadbench import RoadGraph
from roadbench.datasets.demo import generate_tile
from roadbench.errors import DatasetError, SettingsError
from roadbench.learning import Inference, road_mask
from roadbench.learning.networks import InputNormalizer
from roadbench.methods.roadtracer.method import RoadTracer
from roadbench.methods.roadtracer.networks import PaperClassifier, PaperNetwork
from roadbench.methods.roadtracer.settings import RoadTracerSettings, get_preset
from roadbench.methods.roadtracer.trainer import ClassifierTrainer, compute_losses
from roadbench.metrics import apls
from roadbench.plugin import Context, Tile

TILES = [generate_tile(str(seed), 192, np.random.default_rng(seed)) for seed in range(12)]
TILE = generate_tile("tile", 96, np.random.default_rng(0))
SMOKE_TEST_SETTINGS = {
    "pretrained": False,
    "encoder": "tf_efficientnetv2_b0.in1k",
    "encoder_stride": 16,
    "encoder_blocks": (1,) * 5,
    "steps": 1,
    "updates": 2,
    "crop_px": 64,
    "batch_size": 1,
    "classifier_batch_size": 1,
    "classifier_width": 4,
    "view_px": 32,
    "validations": 0,
    "views": 1,
}


def create_method(preset, context=None, **overrides):
    values = get_preset(preset, "folder") | SMOKE_TEST_SETTINGS | overrides
    return RoadTracer(RoadTracerSettings(**values), context or Context())


def flatten_parameters(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


class PerfectMaskTracer(RoadTracer):
    """Replaces the segmenter with the rasterized ground truth of `TILES`."""

    def infer(self, image, view_count):
        tile = next(tile for tile in TILES if np.array_equal(tile.image, image))
        return Inference((255 * road_mask(tile.graph, image.shape[:2], 5)).astype(np.uint8)[None])


def test_classifier_learns_to_trace_perfect_masks():
    settings = {"view_px": 32, "classifier_width": 12, "classifier_learning_rate": 5e-3, "searches": 32}
    method = PerfectMaskTracer(RoadTracerSettings(**settings, updates=250, validations=0, clean_up=False), Context())
    method.network = torch.nn.Conv2d(3, 1, 1)
    method.train_agent(TILES[:8], [], Context())
    # A mask does not show overpasses, so the reference is its skeleton.
    skeletons = [RoadGraph.from_mask(method.infer(tile.image, 1).maps[0] > 127) for tile in TILES[8:]]
    graphs = [method.predict(tile.image, 1.0) for tile in TILES[8:]]
    assert np.mean([apls(*pair).score for pair in zip(skeletons, graphs, strict=True)]) > 0.65


@pytest.mark.parametrize("preset", ["cpu", "gpu", "paper"])
def test_preset_trains_at_batch_size_1_reloads_and_fine_tunes(preset):
    method = create_method(preset, learning_rate=1e-5, classifier_learning_rate=1e-5)
    method.train([TILE], [TILE])
    fine_tuned = create_method(preset, Context(seed=1), learning_rate=1e-5, classifier_learning_rate=1e-5)
    fine_tuned.initialize_from(method.state())
    np.testing.assert_equal(fine_tuned.state(), method.state())
    fine_tuned.train([TILE], [TILE])
    for name in ("network", "classifier"):
        change = flatten_parameters(getattr(fine_tuned, name)) - flatten_parameters(getattr(method, name))
        assert 0 < change.abs().max() < 1e-4


def test_paper_classifier_traces_from_its_road_head():
    method = create_method("paper", zoom=2)
    method.network = method.build(pretrained=False)
    image = TILE.image[:20, :31]
    assert method.predict(image, 0.5).is_empty
    with torch.no_grad():
        method.classifier.road.bias.copy_(torch.tensor([9.0, 0]))
        method.classifier.action.bias.copy_(torch.tensor([9.0, 0]))
    graph = method.predict(image, 0.5)
    assert not graph.is_empty
    assert ((graph.nodes >= 0) & (graph.nodes <= (15.5, 10))).all()


def test_paper_network_has_the_published_shapes():
    settings = RoadTracerSettings(**get_preset("paper", "roadtracer"))
    with torch.device("meta"):
        classifier = PaperClassifier(settings)
        outputs = classifier(torch.zeros(1, 256, 256, 4))
    shapes = {name: tuple(value.shape) for name, value in outputs.items()}
    assert shapes == {"action": (1, 2), "angles": (1, 64), "road": (1, 1, 64, 64)}
    convolutions = [layer[0] for layer in (*classifier.stem, *classifier.trunk)]
    assert [conv.in_channels for conv in convolutions] == [5] + [128] * 2 + [256] * 4 + [512] * 10
    assert [number for number, conv in enumerate(convolutions, 1) if conv.stride[0] == 2] == [1, 3, 7, 9, 11, 14, 17]
    assert (settings.step_px, settings.zoom, settings.batch_size, settings.learning_rate) == (20, 1, 4, 1e-5)


def test_road_head_gets_the_same_input_from_images_and_windows():
    network, pixels = PaperNetwork(create_method("paper").settings), torch.tensor(TILE.image[None, :32, :32])
    road = network.classifier(torch.nn.functional.pad(pixels, (0, 1)))["road"]
    expected = torch.nn.functional.interpolate(road, scale_factor=4, mode="bilinear")
    torch.testing.assert_close(network(InputNormalizer()(pixels))["mask"], expected)


def test_losses_have_the_published_weights_and_ignore_angles_of_stop():
    outputs = {"action": torch.zeros(2, 2), "angles": torch.zeros(2, 64), "road": torch.zeros(2, 1, 4, 4)}
    angle_labels = torch.tensor([[0.75], [0.0]]).expand(2, 64)
    terms = {name: term.item() for name, term in compute_losses(outputs, angle_labels, torch.ones(2, 4, 4)).items()}
    assert terms == pytest.approx({"angle": 50 * 0.25**2, "action": np.log(2), "road": 5 * 0.5**2})


def test_flop_budget_covers_both_stages(tmp_path, monkeypatch):
    for module in ("supervised", "tracing.method"):  # Plots take longer than this training.
        monkeypatch.setattr(
            f"roadbench.learning.{module}.save_training_history",
            lambda history, stem, _: pd.DataFrame(history).to_csv(stem.with_suffix(".csv")),
        )
    overrides = {"steps": None, "updates": None, "classifier_batch_size": 64, "classifier_width": 32, "searches": 32}
    method = create_method("cpu", Context(folder=tmp_path, budget_flop=4e9), **overrides, segmenter_share=0.5)
    method.train([TILE], [TILE])
    stage_flop = [pd.read_csv(tmp_path / f"{name}.csv")["flop"].iloc[-1] for name in ("training", "agent")]
    assert all(2e9 <= flop < 2.7e9 for flop in stage_flop)
    assert method.facts()["train_flop"] == pytest.approx(sum(stage_flop))


def test_interrupted_training_resumes_from_checkpoint(tmp_path, monkeypatch):
    update, update_numbers = ClassifierTrainer.update, []

    def interrupt_once(trainer, update_number, progress):
        update_numbers.append(update_number)
        if len(update_numbers) == 3:
            raise KeyboardInterrupt
        return update(trainer, update_number, progress)

    monkeypatch.setattr(ClassifierTrainer, "update", interrupt_once)
    monkeypatch.setattr("roadbench.learning.tracing.trainer._LOG_INTERVAL_UPDATES", 2)
    monkeypatch.setattr("roadbench.learning.tracing.method.save_training_history", lambda *_: None)
    method = create_method("paper", Context(folder=tmp_path), steps=4, checkpoint_s=1e-9)
    with pytest.raises(KeyboardInterrupt):
        method.train([TILE], [TILE])
    method.train([TILE], [TILE])
    assert update_numbers == [1, 2, 3, 3, 4]


def test_invalid_input_is_refused():
    with pytest.raises(DatasetError, match="no roads"):
        create_method("paper").train([Tile("empty", TILE.image, RoadGraph())], [TILE])
    with pytest.raises(SettingsError, match="needs view_stride=1"):
        RoadTracerSettings.resolve({"classifier": "paper"}, "roadtracer")
