"""timm encoders and their pretrained weights."""

import logging
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import timm
import torch
from safetensors import SafetensorError, safe_open
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from roadbench.errors import RunError, SettingsError, format_truncated_list
from roadbench.learning.settings import SupervisedSettings

_HUB_FILENAME = "model.safetensors"
_HUB_PROBE_TIMEOUT_S = 5.0
_MAX_HUB_TIMEOUT_S = 1_000_000  # httpcore converts it to milliseconds in a C int when it reconnects.
_NECK_MODULES = ("conv_head", "bn2", "norm_head")
_CLASSIFIER_MODULES = ("classifier", "fc", "head")
_EXCITATION_WINDOW_CELLS = 9
_STATISTICS_BUFFER = "input_statistics"
_CROP_MULTIPLE_PX = 32
_PROBE_SHAPE_CELLS = (3, 5)  # Odd and unequal counts of the coarsest cells, as a prediction window may have.


def create_timm_model(
    name: str,
    pretrained: bool,
    weights_file: str | None = None,
    *,
    setting_name: str = "encoder_weights",
    **options: Any,
) -> Any:
    """Create a timm model that takes input normalized with ImageNet's statistics, and converts it to its own.

    Parameters
    ----------
    name
        The timm model.
    pretrained
        Whether to load weights. A model without published weights or a `weights_file` starts from random ones.
    weights_file, setting_name
        As in `find_encoder_weights`.
    **options
        Arguments of ``timm.create_model``.
    """
    config = _get_pretrained_config(name)
    features_only = options.get("features_only", False)
    if path := find_encoder_weights(name, weights_file, setting_name, features_only) if pretrained else None:
        options["pretrained_cfg_overlay"] = {"file": str(path)}
    pretrained = pretrained and (config.has_weights or path is not None)
    logging.getLogger("timm").setLevel(logging.ERROR)  # It warns that the classifier's weights are unused.
    try:
        model = timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # timm raises many types for a model that does not support the options.
        source = f" with the weights in {path}" if path else ""
        raise SettingsError(
            f"Cannot create the encoder {name!r}{source} ({type(error).__name__}: {error}). Try resnet34.tv_in1k."
        ) from error
    statistics = None
    if (tuple(config.mean), tuple(config.std)) != (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD):
        statistics = torch.tensor((config.mean, config.std), dtype=torch.float32).expand(2, 3).clone()
    _attach_input_statistics(model, statistics)
    return model


def _attach_input_statistics(module: nn.Module, statistics: Tensor | None) -> None:
    """Make `module` convert its RGB input to `statistics`, the (2, 3) mean and deviation of values in 0..1.

    None stands for ImageNet's, which need no conversion and no weight key. Hooks leave the other keys unchanged.
    """
    module.register_buffer(_STATISTICS_BUFFER, statistics)
    for name, values in (("imagenet_mean", IMAGENET_DEFAULT_MEAN), ("imagenet_std", IMAGENET_DEFAULT_STD)):
        module.register_buffer(name, torch.tensor(values), persistent=False)
    module.register_forward_pre_hook(_convert_input)
    module.register_load_state_dict_pre_hook(_match_stored_statistics)


def _convert_input(module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
    if module.input_statistics is None:
        return None
    mean, std = module.input_statistics
    padding = (0, inputs[0].shape[1] - 3)  # Channels after RGB pass unchanged.
    scale = nn.functional.pad(module.imagenet_std / std, padding, value=1.0)
    shift = nn.functional.pad((module.imagenet_mean - mean) / std, padding)
    return (inputs[0] * scale[:, None, None] + shift[:, None, None],)


def _match_stored_statistics(module: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Let the stored weights decide: those without statistics were trained with ImageNet's."""
    if prefix + _STATISTICS_BUFFER not in state:
        module.input_statistics = None
    elif module.input_statistics is None:
        module.input_statistics = module.imagenet_mean.new_empty(2, 3)


def find_encoder_weights(
    name: str, weights_file: str | None, setting_name: str = "encoder_weights", features_only: bool = True
) -> Path | None:
    """Find the pretrained weights of a timm model, and raise if they are unavailable or do not fit it.

    Parameters
    ----------
    name
        The timm model.
    weights_file
        A local safetensors file. If None, the Hub's cache is searched, and only then is the Hub contacted.
    setting_name
        The setting that holds `weights_file`, for error messages.
    features_only
        Whether the file may lack the layers between the last stage and the classifier.

    Returns
    -------
    Path or None
        The file, or None if the model has no safetensors file on the Hub.
    """
    config = _get_pretrained_config(name)
    if weights_file is not None:
        _validate_weights_file(name, Path(weights_file), setting_name, features_only)
        return Path(weights_file)
    if not config.hf_hub_id or config.hf_hub_filename:
        return None
    if isinstance(cached_path := hub.try_to_load_from_cache(config.hf_hub_id, _HUB_FILENAME), str):
        return Path(cached_path)
    logging.getLogger("roadbench").info("Downloading the pretrained weights of %s.", name)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    hub.constants.HF_HUB_ETAG_TIMEOUT = min(hub.constants.HF_HUB_ETAG_TIMEOUT, _MAX_HUB_TIMEOUT_S)
    try:
        # The download retries for about a minute when offline. This request does not retry.
        hub.get_hf_file_metadata(hub.hf_hub_url(config.hf_hub_id, _HUB_FILENAME), timeout=_HUB_PROBE_TIMEOUT_S)
        return Path(hub.hf_hub_download(config.hf_hub_id, _HUB_FILENAME))
    except Exception as error:  # The Hub client, its HTTP library and the file system each have their own types.
        raise RunError(
            f"Cannot download {_HUB_FILENAME} of {config.hf_hub_id} from the Hugging Face Hub "
            f"({type(error).__name__}: {error}). Pass a copy with --set {setting_name}=FILE, "
            "or train from scratch with --set pretrained=false."
        ) from error


def _get_pretrained_config(name: str) -> Any:
    try:
        return timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError as error:
        raise SettingsError(f"timm has no encoder {name!r}. Try resnet34.tv_in1k.") from error


def _validate_weights_file(name: str, path: Path, setting_name: str, features_only: bool) -> None:
    """Require every parameter below the classifier head, because timm silently skips those that a file lacks."""
    if path.suffix != ".safetensors" or not path.is_file():
        raise SettingsError(f"{setting_name}={path} is not an existing .safetensors file.")
    try:
        with safe_open(path, "pt") as file:
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise SettingsError(f"{setting_name}={path} is not a valid safetensors file ({error}).") from error
    with torch.device("meta"):
        parameters = dict(timm.create_model(name).named_parameters())
    optional_modules = _CLASSIFIER_MODULES + (_NECK_MODULES if features_only else ())
    required_keys = [key for key in parameters if key.partition(".")[0] not in optional_modules]
    if unmatched_keys := [key for key in required_keys if shapes.get(key) != parameters[key].shape]:
        raise SettingsError(
            f"{setting_name}={path} does not fit {name}: {len(unmatched_keys)} of its {len(required_keys)} tensors "
            f"are missing or have another shape ({format_truncated_list(unmatched_keys, 3)}). "
            f"The file holds {format_truncated_list(shapes, 3) or 'no tensor'}."
        )


class _LocalExcitation(nn.Module):
    """Squeeze-and-excitation that pools over about one training crop.

    Global pooling would make the output at a pixel depend on the prediction window that contains it.
    """

    def __init__(self, global_excitation: Any) -> None:
        super().__init__()
        self.reduce = global_excitation.conv_reduce
        self.expand = nn.Sequential(global_excitation.act1, global_excitation.conv_expand, global_excitation.gate)
        sizes = ((_EXCITATION_WINDOW_CELLS, 1), (1, _EXCITATION_WINDOW_CELLS))  # A box filter is separable.
        self.pool = nn.Sequential(
            *(nn.AvgPool2d((h, w), stride=1, padding=(h // 2, w // 2), count_include_pad=False) for h, w in sizes)
        )

    def forward(self, features: Tensor) -> Tensor:
        """Gate the channels. The 1 x 1 reduction commutes with pooling, and is cheaper first."""
        gates: Tensor = self.expand(self.pool(self.reduce(features)))
        return features * gates


def build_encoder(settings: SupervisedSettings, pretrained: bool) -> Any:
    """Create the timm feature extractor of `settings`.

    It returns a list of (batch, channels, rows, columns) maps, from stride 4 to ``encoder_stride``.
    """
    options = _select_feature_options(settings)
    encoder = create_timm_model(settings.encoder, pretrained, settings.encoder_weights, features_only=True, **options)
    last_output = encoder.feature_info.get_dicts()[-1]
    if hasattr(encoder, "blocks") and "stage" in last_output:  # An EfficientNet keeps the stages after its last output.
        del encoder.blocks[last_output["stage"] :]
    layers = getattr(encoder, "blocks", [part for key, part in encoder.named_children() if key.startswith("layer")])
    for layer, block_count in zip(layers, settings.encoder_blocks, strict=False):
        if isinstance(layer, nn.Sequential):
            del layer[block_count:]
    for block in list(encoder.modules()):
        if hasattr(getattr(block, "se", None), "conv_reduce"):
            block.se = _LocalExcitation(block.se)
    if _has_channels_last_output(encoder):
        encoder.register_forward_hook(_move_output_channels_first)
    _validate_feature_maps(encoder, encoder, encoder.feature_info.get_dicts(), settings, pretrained, "cannot be used")
    return encoder


def build_encoder_stages(settings: SupervisedSettings, pretrained: bool) -> tuple[nn.Sequential, list[int]]:
    """Split the encoder into stages that end at stride 8 and above. Also return their channel counts."""
    encoder = build_encoder(settings, pretrained)
    layers = dict(encoder.named_children())
    layers |= {f"blocks.{index}": block for index, block in enumerate(layers.pop("blocks", ()))}
    layer_names = [name.replace(".", "_") for name in layers]  # timm flattens some containers, and renames their parts.
    outputs = encoder.feature_info.get_dicts()[1:]
    try:
        stage_ends = [layer_names.index(output["module"].replace(".", "_")) + 1 for output in outputs]
    except ValueError:
        raise SettingsError(
            f"encoder={settings.encoder} cannot be split into stages. Use a ResNet, an EfficientNet or a ConvNeXt."
        ) from None
    stages = [nn.Sequential(*list(layers.values())[start:end]) for start, end in pairwise([0, *stage_ends])]
    _attach_input_statistics(stages[0], encoder.input_statistics)
    for index, stage in enumerate(stages if _has_channels_last_output(encoder) else ()):
        stage.register_forward_hook(_move_output_channels_first)
        if index:
            stage.register_forward_pre_hook(_move_input_channels_last)

    def run_stages(images: Tensor) -> list[Tensor]:
        return [images := stage(images) for stage in stages]

    _validate_feature_maps(encoder, run_stages, outputs, settings, pretrained, "cannot be split into stages")
    return nn.Sequential(*stages), [output["num_chs"] for output in outputs]


def _select_feature_options(settings: SupervisedSettings) -> dict[str, Any]:
    """Return the arguments of ``timm.create_model`` that give the required strides on input of any size."""
    name = settings.encoder
    options: dict[str, Any] = {"strict_img_size": False} if name.startswith(("swin_", "swinv2_")) else {}
    with torch.device("meta"):
        outputs = create_timm_model(name, False, features_only=True, out_indices=(0,), **options).feature_info.info
    strides = [output["reduction"] for output in outputs]
    required_strides = [stride for stride in (4, 8, 16, 32) if stride <= settings.encoder_stride]
    if not set(required_strides) <= set(strides):
        raise SettingsError(
            f"encoder={name} has feature maps at strides {sorted(set(strides))}; {required_strides} are required. "
            "Try resnet34.tv_in1k."
        )
    # Each skip connection takes the last map of its stride. The encoder ends at the first map of the coarsest.
    last_indices = {stride: index for index, stride in enumerate(strides)}
    indices = (*(last_indices[stride] for stride in required_strides[:-1]), strides.index(required_strides[-1]))
    return options | {"out_indices": indices}


def _validate_feature_maps(
    encoder: nn.Module,
    forward: Callable[[Tensor], list[Tensor]],
    outputs: list[dict[str, Any]],
    settings: SupervisedSettings,
    pretrained: bool,
    failure: str,
) -> None:
    """Run `forward`, which uses the layers of `encoder`, and require the channels and strides of timm's `outputs`."""
    # Stored weights are loaded without pretrained ones, and must open even if only multiples of 32 px fit them.
    cell_px = settings.encoder_stride if pretrained else _CROP_MULTIPLE_PX
    height, width = (cell_count * cell_px for cell_count in _PROBE_SHAPE_CELLS)
    prefix = f"encoder={settings.encoder} {failure}: on a {width} x {height} px image"
    encoder.eval()
    try:
        with torch.no_grad():
            shapes = [tuple(features.shape[1:]) for features in forward(torch.zeros(1, 3, height, width))]
    except Exception as error:  # Models assert their input size, or fail in any operation that depends on it.
        raise SettingsError(
            f"{prefix} it raises {type(error).__name__}: {error}. Crops and prediction windows vary in size, "
            "so an encoder with a fixed input size cannot work. One that needs multiples of 32 px needs "
            "encoder_stride=32. Otherwise try resnet34.tv_in1k."
        ) from error
    encoder.train()
    expected = [(output["num_chs"], height // output["reduction"], width // output["reduction"]) for output in outputs]
    if shapes != expected:
        raise SettingsError(f"{prefix} its feature maps are {shapes}; expected {expected}. Try resnet34.tv_in1k.")


def _has_channels_last_output(encoder: nn.Module) -> bool:
    return getattr(encoder, "output_fmt", None) == "NHWC"


def _move_output_channels_first(_module: nn.Module, _inputs: Any, output: Tensor | list[Tensor]) -> Any:
    return output.movedim(3, 1) if isinstance(output, Tensor) else [features.movedim(3, 1) for features in output]


def _move_input_channels_last(_module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
    return (inputs[0].movedim(1, 3),)
