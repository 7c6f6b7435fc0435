"""The transformer that scores pairs of points from a network's features, and its loss."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from roadbench._utils.typing import Floats, Ints, Maps
from roadbench.learning.loader import Tensors
from roadbench.learning.losses import mean_where

_HEAD_COUNT = 4
_REFERENCE_DISTANCE_PX = 20.0  # About the length of an edge, so that the log-distance is centred.
_POLAR_GAIN = 4.0  # Three offset values must be noticed among more than a hundred features.
_BAND_ROW_COUNT = 256
_BATCH_SOURCE_COUNT = 1024


class EdgeScorer(nn.Module):
    """Predicts whether a road connects a source directly to each of its targets.

    A pair is encoded from the features at its two points and from their offset. The pairs of one source form a
    sequence, so that a nearer target on the same road can rule out a farther one.

    Parameters
    ----------
    channels, stride
        The channel count of the features, and the side of one of their cells in pixels.
    width, depth, dropout
        The transformer's channel count (a multiple of 4), layer count and dropout probability.
    polar_offsets
        Whether an offset is encoded as a unit vector and a log-distance, in place of SAM-Road's raw pixels.
    """

    def __init__(
        self,
        channels: int,
        stride: int,
        width: int = 64,
        depth: int = 2,
        dropout: float = 0.0,
        polar_offsets: bool = True,
    ) -> None:
        super().__init__()
        self.stride, self.polar_offsets = stride, polar_offsets
        self.feature_proj = nn.Linear(channels, width)
        self.pair_proj = nn.Linear(2 * width + (3 if polar_offsets else 2), width)
        layer = nn.TransformerEncoderLayer(width, _HEAD_COUNT, width, dropout, batch_first=True)
        self.transformer_encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
        self.output_proj = nn.Linear(width, 1)

    def forward(self, features: Tensor, pair_points: Tensor, pair_mask: Tensor) -> Tensor:
        """Score a training batch.

        Parameters
        ----------
        features
            A (batch, channels, rows, columns) map.
        pair_points, pair_mask
            The batched results of `sample_pairs`.

        Returns
        -------
        Tensor
            Logits with the shape of `pair_mask`. Those of padding are finite and meaningless.
        """
        embeddings = self._embed_points(features, pair_points)
        logits = self._score_sequences(embeddings.flatten(0, 1), pair_points.flatten(0, 1), pair_mask.flatten(0, 1))
        return logits.view(pair_mask.shape)

    @torch.inference_mode()
    def score_pairs(self, features: Maps, points_px: Floats, targets: Ints) -> Floats:
        """Switch to evaluation mode, and score pairs in an image of any size.

        Parameters
        ----------
        features
            The image's (channels, rows, columns) map, such as ``Inference.features``.
        points_px
            (n, 2) positions.
        targets
            (m, target_count) indices into `points_px`, padded with -1, such as the result of `find_neighbours`.
            Row i holds the targets of point i.

        Returns
        -------
        numpy.ndarray
            Probabilities with the shape of `targets`; 0 for padding.
        """
        self.eval()
        device = self.output_proj.weight.device
        points = torch.tensor(points_px, dtype=torch.float32, device=device)
        embeddings = points.new_empty(len(points), self.feature_proj.out_features)
        bands = (points_px[:, 1] // (self.stride * _BAND_ROW_COUNT)).astype(np.int64)
        for band in np.unique(bands).tolist():  # Only one band of the features is held in float32.
            top, indices = max(band * _BAND_ROW_COUNT - 1, 0), np.flatnonzero(bands == band)
            top = min(top, features.shape[1] - 1)
            rows = torch.tensor(features[None, :, top : top + _BAND_ROW_COUNT + 2], device=device).float()
            band_points = points[indices] - points.new_tensor((0, top * self.stride))
            embeddings[indices] = self._embed_points(rows, band_points[None, None])[0, 0]
        queries = torch.tensor(np.column_stack((np.arange(len(targets)), targets)), device=device)
        probabilities = np.zeros(targets.shape)
        for start in range(0, len(targets), _BATCH_SOURCE_COUNT):
            batch = queries[start : start + _BATCH_SOURCE_COUNT]
            logits = self._score_sequences(embeddings[batch], points[batch], batch[:, 1:] >= 0)
            probabilities[start : start + len(batch)] = logits.sigmoid().cpu().numpy()
        return np.where(targets >= 0, probabilities, 0.0)

    def _embed_points(self, features: Tensor, points_px: Tensor) -> Tensor:
        """Sample `features` bilinearly at (batch, m, n, 2) points, and return (batch, m, n, width) embeddings."""
        x, y = (2 * points_px / self.stride).unbind(-1)
        grid = torch.stack((x / features.shape[3], y / features.shape[2]), dim=-1) - 1
        samples = F.grid_sample(features.float(), grid, align_corners=False)
        return F.relu(self.feature_proj(samples.permute(0, 2, 3, 1)))

    def _score_sequences(self, embeddings: Tensor, points_px: Tensor, pair_mask: Tensor) -> Tensor:
        """Map (n, 1 + target_count, ...) sources and targets to (n, target_count) logits."""
        offsets, targets = points_px[:, 1:] - points_px[:, :1], embeddings[:, 1:]
        if self.polar_offsets:
            distances = offsets.norm(dim=-1, keepdim=True).clamp(min=1)
            offsets = _POLAR_GAIN * torch.cat((offsets / distances, (distances / _REFERENCE_DISTANCE_PX).log()), dim=-1)
        pairs = F.relu(self.pair_proj(torch.cat((embeddings[:, :1].expand_as(targets), targets, offsets), dim=-1)))
        is_masked = ~pair_mask & pair_mask.any(dim=1, keepdim=True)  # Attention over no key would give NaN.
        logits: Tensor = self.output_proj(self.transformer_encoder(pairs, src_key_padding_mask=is_masked))
        return logits[..., 0]


def compute_edge_loss(logits: Tensor, batch: Tensors) -> Tensor:
    """Compute the mean binary cross-entropy of the pairs that are not padding.

    Parameters
    ----------
    logits
        The output of an `EdgeScorer`.
    batch
        Holds the batched results of `sample_pairs`.

    Returns
    -------
    Tensor
        The scalar loss, or 0 if the batch has no pair.
    """
    errors = F.binary_cross_entropy_with_logits(logits, batch["pair_labels"].float(), reduction="none")
    return mean_where(errors[..., None], batch["pair_mask"])
