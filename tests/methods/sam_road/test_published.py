"""The checkpoints here are synthetic: they have the published files' keys and shapes, and constant values."""

import argparse
import pathlib
import pickle

import pytest
import torch

from roadbench.errors import RunError
from roadbench.methods.sam_road.method import SamRoad


class Hyperparameters(dict):
    pass


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def make_state_dict(window_px):
    cell_count, shapes = window_px // 16, {}

    def add_layer(name, *shape, bias_size=None):
        shapes.update({f"{name}.weight": shape, f"{name}.bias": (bias_size or shape[0],)})

    shapes["image_encoder.pos_embed"] = (1, cell_count, cell_count, 768)
    shapes |= {"image_encoder.neck.0.weight": (256, 768, 1, 1), "image_encoder.neck.2.weight": (256, 256, 3, 3)}
    add_layer("image_encoder.patch_embed.proj", 768, 3, 16, 16)
    for name, size in {"image_encoder.neck.1": 256, "image_encoder.neck.3": 256, "map_decoder.1": 128}.items():
        add_layer(name, size)
    for index in range(12):
        block = f"image_encoder.blocks.{index}"
        layers = {"norm1": (768,), "norm2": (768,), "attn.qkv": (2304, 768), "attn.proj": (768, 768)}
        for name, shape in (layers | {"mlp.lin1": (3072, 768), "mlp.lin2": (768, 3072)}).items():
            add_layer(f"{block}.{name}", *shape)
        shapes |= {f"{block}.attn.rel_pos_{axis}": (2 * cell_count - 1 if index % 3 == 2 else 27, 64) for axis in "hw"}
    for index, (in_channels, out_channels) in {0: (256, 128), 3: (128, 64), 5: (64, 32), 7: (32, 2)}.items():
        add_layer(f"map_decoder.{index}", in_channels, out_channels, 2, 2, bias_size=out_channels)
    for name, shape in {"feature_proj": (128, 256), "pair_proj": (128, 258), "output_proj": (1, 128)}.items():
        add_layer(f"topo_net.{name}", *shape)
    for index in range(3):
        layer = f"topo_net.transformer_encoder.layers.{index}"
        for name in ("self_attn.out_proj", "linear1", "linear2", "norm1", "norm2"):
            add_layer(f"{layer}.{name}", *(128,) * (1 if "norm" in name else 2))
        shapes |= {f"{layer}.self_attn.in_proj_weight": (384, 128), f"{layer}.self_attn.in_proj_bias": (384,)}
    return {key: torch.tensor(float(len(key))).expand(shape) for key, shape in shapes.items()}


def save_checkpoint(directory, state_dict, **extras):
    torch.save({"state_dict": state_dict, **extras}, directory / "model.ckpt")
    return str(directory / "model.ckpt")


@pytest.mark.parametrize(("window_px", "thresholds"), [(512, (0.248, 0.364, 0.5)), (256, (0.195, 0.341, 0.705))])
def test_checkpoint_gives_the_authors_settings_and_renamed_weights(tmp_path, window_px, thresholds):
    extras = {"hyper_parameters": Hyperparameters(a=argparse.Namespace(b=1)), "callbacks": pathlib.PurePosixPath("a")}
    values, state = SamRoad.load_published(save_checkpoint(tmp_path, make_state_dict(window_px), **extras))
    settings = SamRoad.settings_type(**values)
    assert (settings.keypoint_threshold, settings.threshold, settings.edge_threshold) == thresholds
    assert (settings.crop_px, settings.decoder, state["threshold"]) == (window_px, "paper", thresholds[1])
    assert state["encoder.blocks.3.mlp.fc1.bias"][0] == len("image_encoder.blocks.3.mlp.lin1.bias")


@pytest.mark.parametrize("is_archive", [True, False])
def test_pickled_calls_do_not_run(tmp_path, is_archive):
    path = save_checkpoint(tmp_path, {}, callbacks=FileCreator(tmp_path / "created"))
    if not is_archive:
        pathlib.Path(path).write_bytes(pickle.dumps(FileCreator(tmp_path / "created")))
    with pytest.raises(RunError, match="not a SAM-Road checkpoint" if is_archive else "without running code"):
        SamRoad.load_published(path)
    assert not (tmp_path / "created").exists()


def test_other_layouts_are_refused(tmp_path):
    with pytest.raises(RunError, match="windows of 1024 px"):
        SamRoad.load_published(save_checkpoint(tmp_path, make_state_dict(1024)))
    with pytest.raises(RunError, match=r"another shape: masks\.7\.bias"):
        SamRoad.load_published(save_checkpoint(tmp_path, make_state_dict(256) | {"map_decoder.7.bias": torch.ones(3)}))
    with pytest.raises(RunError, match="not an existing file"):
        SamRoad.load_published(str(tmp_path / "missing.ckpt"))


def test_hub_sources_are_parsed_and_download_errors_are_reported(tmp_path, monkeypatch):
    files = {("congrui/sam_road", "spacenet.ckpt"): save_checkpoint(tmp_path, make_state_dict(256))}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *key: files[key])
    assert SamRoad.load_published("hf:congrui/sam_road/spacenet.ckpt")[0]["crop_px"] == 256
    with pytest.raises(RunError, match=r"Cannot download .* local copy"):
        SamRoad.load_published("hf:congrui/sam_road/missing.ckpt")
    with pytest.raises(RunError, match="hf:OWNER/REPOSITORY/FILE"):
        SamRoad.load_published("hf:congrui/sam_road")
