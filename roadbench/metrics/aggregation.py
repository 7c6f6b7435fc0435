"""Aggregation of per-tile scores, expressed as sums over tiles and a function of those sums.

In this form the same code scores one set of tiles and thousands of bootstrap resamples.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from roadbench._utils.typing import Floats, Ints
from roadbench.metrics.protocols import Protocol

JUNCTION_COUNTS = ("junction_total", "junction_correct", "junction_extra")
_TOPO_SCORES = ("topo_precision", "topo_recall", "topo_f1")
_GEO_SCORES = ("geo_precision", "geo_recall", "geo_f1")
_CITY_FIELD_COUNT = 3  # The city of the tile "AOI_2_Vegas_7" is "AOI_2_Vegas".


def compute_mean_terms(values: Floats) -> Floats:
    """Stack each tile's (value, 1) along axis 1, or (0, 0) where the value is NaN."""
    return np.stack((np.nan_to_num(values), ~np.isnan(values)), axis=1)


def safe_divide(numerator: Floats, denominator: Floats | Ints, default: float = np.nan) -> Floats:
    """Divide elementwise, with `default` where `denominator` is 0."""
    quotient: Floats = np.full(np.shape(numerator), default)
    np.divide(numerator, denominator, out=quotient, where=denominator != 0)
    return quotient


def compute_tile_terms(tiles: Sequence[str], columns: Mapping[str, Floats], protocol: Protocol) -> dict[str, Floats]:
    """Return each metric's summands (tile_count, term_count, ...) from score `columns` (tile_count, ...)."""
    terms = {}
    if protocol.apls:
        is_by_city = protocol.apls.over_tiles == "mean of cities"
        cities = np.array(["_".join(str(tile).split("_")[:_CITY_FIELD_COUNT]) if is_by_city else "" for tile in tiles])
        mean_terms = compute_mean_terms(columns["apls"])
        terms["apls"] = np.concatenate([(mean_terms.T * (cities == city)).T for city in np.unique(cities)], axis=1)
    if protocol.topo:
        precision, recall, f1 = (columns[name] for name in _TOPO_SCORES)
        is_counted = (precision + recall > 0) | (protocol.topo.over_tiles == "mean")
        counted_scores = (np.where(is_counted, scores, 0) for scores in (precision, recall, f1))
        terms["topo"] = np.stack([*counted_scores, is_counted], axis=1)
    if protocol.junction:
        counts = np.stack([*(columns[name] for name in JUNCTION_COUNTS), np.ones_like(columns["junction_f1"])], axis=1)
        terms["junction"] = np.concatenate((counts, compute_mean_terms(columns["junction_f1"])), axis=1)
    if protocol.geo:
        terms["geo"] = np.stack([*(columns[name] for name in _GEO_SCORES), np.ones_like(columns["geo_f1"])], axis=1)
    return terms


def compute_scores_from_sums(
    sums: Mapping[str, Floats], protocol: Protocol
) -> tuple[dict[str, Floats], dict[str, Floats]]:
    """Return the scores and each metric's tile count, from sums (term_count, ...) of `compute_tile_terms`."""
    scores, tile_counts = {}, {}
    if protocol.apls:
        city_sums, city_tile_counts = sums["apls"][::2], sums["apls"][1::2]
        city_means = safe_divide(city_sums, city_tile_counts, 0.0)
        scores["apls"] = safe_divide(city_means.sum(axis=0), (city_tile_counts > 0).sum(axis=0))
        tile_counts["apls"] = city_tile_counts.sum(axis=0)
    if protocol.topo:
        *score_sums, tile_counts["topo"] = sums["topo"]
        precision, recall, f1 = (safe_divide(score_sum, tile_counts["topo"]) for score_sum in score_sums)
        if protocol.topo.over_tiles == "F1 of means":
            f1 = safe_divide(2 * precision * recall, precision + recall, 0.0)
        scores |= dict(zip(_TOPO_SCORES, (precision, recall, f1), strict=True))
    if protocol.junction:
        total, correct, extra, tile_count, f1_sum, f1_count = sums["junction"]
        is_pooled = (total > 0) & (protocol.junction.over_tiles == "pooled")
        pooled_f1 = safe_divide(2 * correct, total + correct + extra)
        scores["junction_f1"] = np.where(is_pooled, pooled_f1, safe_divide(f1_sum, f1_count))
        tile_counts["junction"] = np.where(is_pooled, tile_count, f1_count)
    if protocol.geo:
        *score_sums, tile_counts["geo"] = sums["geo"]
        for name, score_sum in zip(_GEO_SCORES, score_sums, strict=True):
            scores[name] = safe_divide(score_sum, tile_counts["geo"])
    return scores, tile_counts
