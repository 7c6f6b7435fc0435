import copy
import socket
from unittest.mock import Mock

import huggingface_hub as hub
import pytest
import timm
import torch
from safetensors.torch import save_file

from roadbench.errors import RunError, SettingsError
from roadbench.learning import SupervisedSettings
from roadbench.learning.checkpoint import export_weights, load_weights
from roadbench.learning.encoders import build_encoder, build_encoder_stages, create_timm_model, find_encoder_weights
from roadbench.learning.networks import InputNormalizer

ENCODER = "tf_efficientnetv2_b0.in1k"
HALF_STATISTICS_ENCODER = "test_resnet.r160_in1k"  # Its mean and deviation are 0.5.


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty Hub cache, with the Hub's address on a loopback port that refuses connections."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        monkeypatch.setattr(hub, "hf_hub_url", lambda repository, filename: f"{address}/{filename}")
        monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "hf_hub_download", Mock(return_value="downloaded.safetensors"))
        yield tmp_path


def save_weights(path, name=ENCODER, prefix="", **options):
    weights = timm.create_model(name, **options).state_dict()
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({prefix + key: value for key, value in weights.items()}, path)
    return weights


@pytest.mark.parametrize(
    ("name", "options", "key"),
    [("resnet18.tv_in1k", {}, "conv1.weight"), (ENCODER, {"features_only": True}, "conv_stem.weight")],
)
def test_weights_load_from_a_local_file(tmp_path, name, options, key):
    weights = save_weights(path := tmp_path / "model.safetensors", name, **options)
    encoder = build_encoder(SupervisedSettings(encoder=name, encoder_weights=str(path)), pretrained=True)
    assert torch.equal(encoder.state_dict()[key], weights[key])


@pytest.mark.parametrize("options", [{"name": "resnet18"}, {"prefix": "backbone."}, {"name": "tf_efficientnetv2_b2"}])
def test_file_with_other_tensors_is_refused(tmp_path, options):
    save_weights(path := tmp_path / "model.safetensors", **options)
    with pytest.raises(SettingsError, match=f"encoder_weights=.* does not fit {ENCODER}"):
        build_encoder(SupervisedSettings(encoder_weights=str(path)), pretrained=True)


def test_feature_weights_are_refused_for_a_whole_model(tmp_path):
    save_weights(path := tmp_path / "model.safetensors", features_only=True)
    with pytest.raises(SettingsError, match="conv_head"):
        create_timm_model(ENCODER, True, str(path), num_classes=4)


def test_corrupt_file_is_refused(tmp_path):
    (path := tmp_path / "model.safetensors").write_text("<html>Not found</html>")
    with pytest.raises(SettingsError, match="not a valid safetensors file"):
        find_encoder_weights(ENCODER, str(path))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": "resnet_34"}, "no encoder"),
        ({"encoder": "resnet34.nowhere"}, "no encoder"),
        ({"encoder": "test_vit"}, r"strides \[16\]; \[4, 8, 16\] are required"),
        ({"encoder_weights": __file__}, "not an existing .safetensors file"),
    ],
)
def test_invalid_encoder_settings_are_refused(settings, message):
    with pytest.raises(SettingsError, match=message):
        build_encoder(SupervisedSettings(**settings), pretrained=True)


def test_cached_weights_load_without_a_connection(hub_cache, monkeypatch):
    repository, revision = hub_cache / f"models--timm--{ENCODER}", "0" * 40
    weights = save_weights(repository / "snapshots" / revision / "model.safetensors")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr(socket.socket, "connect", connect := Mock(side_effect=OSError))
    assert torch.equal(build_encoder(SupervisedSettings(), True).conv_stem.weight, weights["conv_stem.weight"])
    connect.assert_not_called()
    hub.hf_hub_download.assert_not_called()


def test_unreachable_hub_is_reported_with_its_cause_and_without_retries(hub_cache, monkeypatch):
    monkeypatch.setattr("time.sleep", sleep := Mock())
    with pytest.raises(RunError, match=r"ConnectError.*encoder_weights=FILE"):
        find_encoder_weights(ENCODER, None)
    sleep.assert_not_called()
    hub.hf_hub_download.assert_not_called()


def test_hub_timeout_is_capped_to_fit_a_c_int_of_milliseconds(hub_cache, monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(hub, "get_hf_file_metadata", Mock())
    assert find_encoder_weights(ENCODER, None).name == "downloaded.safetensors"
    assert 1000 * hub.constants.HF_HUB_ETAG_TIMEOUT < 2**31


@pytest.mark.parametrize(("name", "stride"), [("test_convnext", 16), ("test_convnext", 32), ("test_mambaout", 16)])
def test_other_stage_indices_and_channels_last_outputs_work(name, stride):
    settings = SupervisedSettings(encoder=name, encoder_stride=stride)
    images = torch.randn(1, 3, 64, 96)
    torch.manual_seed(0)
    encoder = build_encoder(settings, pretrained=False)
    feature_maps = encoder(images)
    assert [features.shape[1:] for features in feature_maps] == [
        (channel_count, 16 >> level, 24 >> level) for level, channel_count in enumerate(encoder.feature_info.channels())
    ]
    assert feature_maps[-1].shape[2] == 64 // stride
    torch.manual_seed(0)
    stages, channel_counts = build_encoder_stages(settings, pretrained=False)
    assert channel_counts == encoder.feature_info.channels()[1:]
    torch.testing.assert_close(stages(images), feature_maps[-1])


@pytest.mark.parametrize(
    ("name", "message"), [("maxvit_pico_rw_256", "fixed input size"), ("inception_v3", "expected")]
)
def test_encoder_that_cannot_follow_the_input_size_is_refused(name, message):
    with pytest.raises(SettingsError, match=f"encoder={name} cannot be used.*{message}"):
        build_encoder(SupervisedSettings(encoder=name), pretrained=False)


def test_encoder_receives_its_own_input_statistics():
    encoder = build_encoder(SupervisedSettings(encoder=HALF_STATISTICS_ENCODER), pretrained=False).eval()
    pixels = torch.randint(256, (1, 32, 32, 3))
    expected = encoder.forward((pixels.movedim(3, 1) / 255 - 0.5) / 0.5)  # `forward` bypasses the hooks.
    torch.testing.assert_close(copy.deepcopy(encoder)(InputNormalizer()(pixels)), expected, atol=5e-3, rtol=5e-3)


def test_stored_weights_decide_the_input_statistics():
    settings, images = SupervisedSettings(encoder=HALF_STATISTICS_ENCODER), torch.randn(1, 3, 32, 32)
    trained, loaded = (build_encoder(settings, pretrained=False).eval() for _ in range(2))
    weights = export_weights(trained)
    assert weights["input_statistics"].tolist() == [[0.5] * 3] * 2
    older_weights = {key: value for key, value in weights.items() if key != "input_statistics"}
    torch.testing.assert_close(load_weights(loaded, older_weights)(images), trained.forward(images))
    torch.testing.assert_close(load_weights(loaded, weights)(images), trained(images))


def test_imagenet_statistics_add_no_weight_key():
    keys = build_encoder(SupervisedSettings(encoder="resnet10t"), pretrained=False).state_dict().keys()
    assert keys <= timm.create_model("resnet10t").state_dict().keys()
