import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from roadbench.datasets.demo import generate_tile
from roadbench.errors import SettingsError
from roadbench.learning import Inference
from roadbench.methods.rl_tracer.episodes import EpisodeBatch
from roadbench.methods.rl_tracer.method import RlTracer
from roadbench.methods.rl_tracer.segmenter import make_labels
from roadbench.methods.rl_tracer.settings import PRESETS, TracerSettings
from roadbench.metrics import apls
from roadbench.plugin import Context
from tests.graphs import CROSSROADS
from tests.methods.rl_tracer.scenes import NOISE_SCENES

TILES = [generate_tile(str(seed), 256, np.random.default_rng(seed)) for seed in range(16)]
Q_ENCODER = "tf_efficientnetv2_b0.in1k"
SMOKE_TEST_SETTINGS = {
    "pretrained": False,
    "steps": 2,
    "updates": 8,
    "crop_px": 64,
    "batch_size": 2,
    "q_batch_size": 4,
    "agents": 2,
    "greedy_fill": 50,
    "view_px": 32,
    "episode_steps": 6,
    "validations": 1,
    "updates_per_step": 1,
    "threshold": 0.1,
}


class PerfectMaskTracer(RlTracer):
    """Replaces the segmenter with the rasterized ground truth of `TILES`."""

    def infer(self, image, view_count):
        tile = next(tile for tile in TILES if np.array_equal(tile.image, image))
        return Inference((255 * make_labels(5.0, tile.graph, image.shape[:2])["masks"]).astype(np.uint8))


def test_trained_agent_outperforms_untrained_agent_on_perfect_masks():
    def train_and_score(update_count):
        settings = TracerSettings(updates=update_count, validations=0, greedy_fill=30_000, q_views=2)
        tracer = PerfectMaskTracer(settings, Context())
        tracer.network = tracer.build(pretrained=False)
        tracer.train_agent(TILES[:12], [], Context())
        return np.mean([apls(tile.graph, tracer.predict(tile.image, 1.0)).score for tile in TILES[12:]])

    trained_apls = train_and_score(400)
    assert trained_apls > 0.6
    assert train_and_score(0) < trained_apls / 2


@pytest.mark.parametrize("preset", ["cpu", "paper", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_preset_trains_writes_outputs_and_reloads(tmp_path, preset):
    settings, device = TracerSettings(**PRESETS[preset] | SMOKE_TEST_SETTINGS), "cuda:0" if preset == "gpu" else "cpu"
    tracer = RlTracer(settings, Context(device, folder=tmp_path))
    tile = generate_tile("tile", 96, np.random.default_rng(0))
    tracer.train([tile], [tile])

    with Image.open(tmp_path / "episode.gif") as animation:
        assert animation.width > 500
        assert animation.n_frames > 1
        map_pixels = np.asarray(animation.convert("RGB"), int)[:, : animation.width // 2]
    assert (np.abs(map_pixels - (0, 255, 255)).max(axis=-1) < 40).any()  # The agent's cyan marker.
    last_row = pd.read_csv(tmp_path / "agent.csv").iloc[-1]
    assert last_row["step"] == settings.updates
    assert np.isfinite(last_row[["loss", "consistency", "reward", "validation_apls"]]).all()

    reloaded = RlTracer(settings, Context(device))
    reloaded.load_state(tracer.state())
    episodes = EpisodeBatch(NOISE_SCENES, [CROSSROADS], settings, 3)
    episodes.reset(np.arange(3))
    observations = episodes.observe()
    np.testing.assert_array_equal(reloaded.compute_q_values(observations), tracer.compute_q_values(observations))
    assert reloaded.predict(tile.image[:50, :71], 0.5) == tracer.predict(tile.image[:50, :71], 0.5)


def test_fine_tuning_continues_from_both_networks_without_pretrained_weights():
    values = SMOKE_TEST_SETTINGS | {"validations": 0, "encoder_blocks": (1,) * 5, "steps": 1, "updates": 1}
    values |= {"learning_rate": 1e-5, "q_learning_rate": 1e-5, "pretrained": True, "encoder_weights": "missing"}
    parent, tracer = (RlTracer(TracerSettings(**values), Context(seed=1)) for _ in range(2))
    parent.network, parent.agent = parent.build(pretrained=False), parent.build_agent(pretrained=False)
    tracer.initialize_from(parent.state())
    tracer.train(TILES[:1], TILES[:1])
    for before, after in ((parent.network, tracer.network), (parent.agent, tracer.agent)):
        changes = [(a - b).abs().max() for a, b in zip(before.parameters(), after.parameters(), strict=True)]
        assert 0 < max(changes) < 1e-4


@pytest.fixture(scope="module")
def q_encoder_state():
    return timm.create_model(Q_ENCODER).state_dict()


def test_q_encoder_loads_local_weights_and_reloads_without_them(tmp_path, q_encoder_state):
    save_file(q_encoder_state, path := tmp_path / "model.safetensors")
    settings = TracerSettings(q_encoder=Q_ENCODER, q_encoder_weights=str(path), updates=0)
    tracer = RlTracer(settings, Context())
    tracer.network = tracer.build(pretrained=False)
    tracer.network = tracer.build(pretrained=False)
    tracer.train_agent(TILES[:1], [], Context())
    path.unlink()
    reloaded = RlTracer(settings, Context())
    reloaded.load_state(tracer.state())
    loaded_state = reloaded.agent.window[0].state_dict()
    changed_keys = {key for key, tensor in q_encoder_state.items() if not torch.equal(tensor, loaded_state[key])}
    assert changed_keys == {"conv_stem.weight", "classifier.weight", "classifier.bias"}


def test_q_encoder_weights_are_rejected_for_small_encoder():
    with pytest.raises(
        SettingsError, match=r"q_encoder_weights=model\.safetensors cannot be used with q_encoder=small"
    ):
        TracerSettings.resolve({"q_encoder_weights": "model.safetensors"}, "rl_tracer")


@pytest.mark.parametrize(
    ("resized_key", "message"),
    [
        (None, "q_encoder_weights=.* is not an existing"),
        ("blocks.0.0.conv.weight", "q_encoder_weights=.* does not fit"),
        ("conv_head.weight", "model.safetensors.*conv_head"),
    ],
)
def test_invalid_q_encoder_weights_raise_before_stage_1(tmp_path, monkeypatch, q_encoder_state, resized_key, message):
    path = tmp_path / "model.safetensors"
    if resized_key:
        save_file(q_encoder_state | {resized_key: torch.zeros(1)}, path)
    tracer = RlTracer(TracerSettings(q_encoder=Q_ENCODER, q_encoder_weights=str(path)), Context())
    monkeypatch.setattr(tracer, "train_network", lambda *_: pytest.fail("Stage 1 started."))
    with pytest.raises(SettingsError, match=f"(?s){message}"):
        tracer.train(TILES[:1], TILES[1:2])


def test_paper_preset_matches_table_2_and_disables_aids():
    expected = {"step_px": 10, "distance_weight": 2, "length_weight": 1, "divergence_penalty": 35}
    expected |= {"revisit_penalty": 25, "priority_exponent": 0.8}
    expected |= {"backtrack_penalty": 55, "failure_window": 10, "failure_reward": -5, "view_px": 256, "history": 10}
    expected |= {"undo_steps": 15, "full_reset": 0.1, "mlp_layers": 3, "replay_capacity": 9000}
    expected |= {"importance_start": 0.4, "discount": 0.75, "target_every": 25, "n_step": 3, "epsilon_start": 0.3}
    expected |= {"epsilon_end": 0.05, "consistency_every": 8, "updates_per_step": 0.2, "q_learning_rate": 5e-4}
    expected |= {"q_weight_decay": 1e-4, "q_batch_size": 128, "q_views": 1}
    expected |= dict.fromkeys(("greedy_fill", "stop_off_road", "clean_up", "dueling", "swerve"), 0)
    assert TracerSettings(**PRESETS["paper"]).model_dump(include=set(expected)) == expected


def test_flop_budget_covers_both_stages(tmp_path):
    settings = SMOKE_TEST_SETTINGS | {"steps": None, "updates": None, "validations": 0, "q_batch_size": 16}
    tracer = RlTracer(TracerSettings(**settings), Context(folder=tmp_path, budget_flop=1.2e10))
    tracer.train(TILES[:2], TILES[:1])
    stage_flop = [pd.read_csv(tmp_path / f"{name}.csv")["flop"].iloc[-1] for name in ("training", "agent")]
    assert stage_flop == pytest.approx([6e9, 6e9], rel=0.15)
    assert 1.2e10 <= tracer.facts()["train_flop"] == pytest.approx(sum(stage_flop), rel=1e-4)
