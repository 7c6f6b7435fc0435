"""The Q-network (Figure 4 of the thesis)."""

import torch
from torch import Tensor, nn

from roadbench.learning.encoders import create_timm_model
from roadbench.learning.networks import INPUT_SCALE, INPUT_SHIFT, scale_channels
from roadbench.methods.rl_tracer.observation import CHANNEL_COUNT, Observations
from roadbench.methods.rl_tracer.settings import TracerSettings

REWARD_SCALE = 10.0
"""The reward that corresponds to a network output of 1."""

# RGB is normalized with ImageNet's statistics; the other channels are mapped from 0..255 to 0.._MAX_EXTRA_INPUT.
_EXTRA_CHANNEL_COUNT, _MAX_EXTRA_INPUT = CHANNEL_COUNT - 3, 4
_CHANNEL_SCALE = torch.cat((INPUT_SCALE, torch.full((_EXTRA_CHANNEL_COUNT,), _MAX_EXTRA_INPUT / 255)))
_CHANNEL_SHIFT = torch.cat((INPUT_SHIFT, torch.zeros(_EXTRA_CHANNEL_COUNT)))

_WINDOW_FEATURES, _HISTORY_FEATURES, _HIDDEN_FEATURES, _TOKEN_FEATURES = 96, 16, 128, 32
_POSITION_ENCODING_BASE = 1e4
_STEM_CHANNELS = 16
_BLOCK_CHANNELS = ((_STEM_CHANNELS, 48, 24), (24, 96, 32))  # (input, expanded, output) of each Fused-MBConv block.
# (attention heads, feed-forward features) of the history encoder, beside the small encoder and beside a timm one.
_SMALL_TRANSFORMER, _LARGE_TRANSFORMER = (2, 2 * _TOKEN_FEATURES), (8, 4 * _TOKEN_FEATURES)


def _build_small_encoder(side: int) -> nn.Sequential:
    """Build an EfficientNetV2 stem and Fused-MBConv blocks, with ReLU and no normalization, for `side` x `side` input.

    The output is flattened: the network is too shallow to encode positions through global pooling.
    """
    layers: list[nn.Module] = [nn.Conv2d(CHANNEL_COUNT, _STEM_CHANNELS, 4, stride=2, padding=1), nn.ReLU(inplace=True)]
    for in_channels, expanded_channels, out_channels in _BLOCK_CHANNELS:
        layers += [
            nn.Conv2d(in_channels, expanded_channels, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(expanded_channels, out_channels, 1),
        ]
    output_side = side // 2 ** (1 + len(_BLOCK_CHANNELS))
    layers += [nn.Flatten(), nn.Linear(out_channels * output_side**2, _WINDOW_FEATURES)]
    for layer in layers:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu" if layer.kernel_size[0] > 1 else "linear")
    return nn.Sequential(*layers)


class _HistoryEncoder(nn.Module):
    """A Transformer encoder of the action history, with sinusoidal positions and a trailing class token."""

    def __init__(self, settings: TracerSettings) -> None:
        super().__init__()
        self.class_token = settings.directions + 2
        self.embedding = nn.Embedding(self.class_token + 1, _TOKEN_FEATURES)
        timescales = _POSITION_ENCODING_BASE ** torch.arange(0, 1, 2 / _TOKEN_FEATURES)
        angles = torch.arange(settings.history + 1)[:, None] / timescales
        self.positions: Tensor
        self.register_buffer("positions", torch.stack((angles.sin(), angles.cos()), -1).flatten(1), persistent=False)
        head_count, feedforward_features = _SMALL_TRANSFORMER if settings.q_encoder == "small" else _LARGE_TRANSFORMER
        layers = (
            nn.TransformerEncoderLayer(_TOKEN_FEATURES, head_count, feedforward_features, dropout=0.0, batch_first=True)
            for _ in range(settings.transformer_layers)
        )
        self.layers, self.out = nn.Sequential(*layers), nn.Linear(_TOKEN_FEATURES, _HISTORY_FEATURES)

    def forward(self, histories: Tensor) -> Tensor:
        """Map (batch, history) tokens to (batch, `_HISTORY_FEATURES`) features."""
        tokens = self.embedding(nn.functional.pad(histories, (0, 1), value=self.class_token)) + self.positions
        features: Tensor = self.out(self.layers(tokens)[:, -1])
        return features


class QNetwork(nn.Module):
    """An MLP over the concatenated features of the window and of the action history.

    Parameters
    ----------
    settings
        The architecture.
    pretrained
        Whether a timm `q_encoder` is initialized from `q_encoder_weights` or, without those, from the Hub.
    """

    def __init__(self, settings: TracerSettings, pretrained: bool) -> None:
        super().__init__()
        if settings.q_encoder == "small":
            encoder: nn.Module = _build_small_encoder(settings.view_px // settings.view_stride)
        else:
            encoder = create_timm_model(
                settings.q_encoder,
                pretrained,
                settings.q_encoder_weights,
                setting_name="q_encoder_weights",
                in_chans=CHANNEL_COUNT,
                num_classes=_WINDOW_FEATURES,
            )
        self.window = nn.Sequential(encoder, nn.LayerNorm(_WINDOW_FEATURES))
        self.history = nn.Sequential(_HistoryEncoder(settings), nn.LayerNorm(_HISTORY_FEATURES))
        widths = [_WINDOW_FEATURES + _HISTORY_FEATURES] + [_HIDDEN_FEATURES] * (settings.mlp_layers - 1)
        hidden_layers = (layer for width in widths for layer in (nn.Linear(width, _HIDDEN_FEATURES), nn.ReLU()))
        output_count = settings.directions + 1 + settings.dueling  # With `dueling`, output 0 is the state value.
        self.mlp = nn.Sequential(*hidden_layers, nn.Linear(_HIDDEN_FEATURES, output_count))
        self.dueling = settings.dueling

    def forward(self, windows: Tensor, histories: Tensor) -> Tensor:
        """Return the (batch, action_count) Q-values, in units of `REWARD_SCALE`, of `convert_to_tensors`' output."""
        outputs: Tensor = self.mlp(torch.cat((self.window(windows), self.history(histories)), dim=1)).float()
        if not self.dueling:
            return outputs
        return outputs[:, :1] + outputs[:, 1:] - outputs[:, 1:].mean(dim=1, keepdim=True)


def convert_to_tensors(observations: Observations, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the normalized (batch, channels, side, side) windows and the histories, on `device`."""
    windows = scale_channels(torch.from_numpy(observations["window"]).to(device), _CHANNEL_SCALE, _CHANNEL_SHIFT)
    return windows.permute(0, 3, 1, 2), torch.from_numpy(observations["history"]).to(device)
