"""The seeded split of georeferenced tiles, in which no test pixel is trained on."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from roadbench._utils.typing import Ints
from roadbench.datasets.splits import count_seeded_held_out, sort_by_hash, split_by_seed
from roadbench.errors import DatasetError
from roadbench.plugin.leaks import OVERLAP_MARGIN_PX, Footprint, are_placeholders, build_polygons, find_intersections

_ADJACENCY_MARGIN_PX = 1.0
_DISTANCE_DECIMALS = 4  # Of a group's extent. Equal distances must not be ordered by a projection's rounding.


def split_spatially(footprints: Mapping[str, Footprint | None], seed: int) -> dict[str, list[str]]:
    """Hold out 10% of the tiles for testing and 10% for validation, each in contiguous blocks.

    Tiles that touch form a group. Groups are ordered by a hash, and the tiles of a group by their distance from one
    of its corners. Without any touching tiles, the result is that of `split_by_seed`.

    Parameters
    ----------
    footprints
        The footprint of each tile id, or None if it is not georeferenced.
    seed
        Selects the order of the groups, and the corner.

    Returns
    -------
    dict
        The sorted ids of each split. Tiles that overlap a held-out tile are in none.
    """
    located = {tile_id: footprint for tile_id, footprint in sorted(footprints.items()) if footprint}
    if len(located) < 2 or are_placeholders(list(located.values())):
        return split_by_seed(footprints, seed)
    count, located_ids = count_seeded_held_out(len(footprints)), list(located)
    overlapping_ids: dict[str, set[str]] = {tile_id: set() for tile_id in footprints}
    for i, j in find_intersections(list(located.values()), len(located), OVERLAP_MARGIN_PX).tolist():
        overlapping_ids[located_ids[i]].add(located_ids[j])

    def exclude_overlapping(tile_ids: list[str], held_out_ids: list[str]) -> list[str]:
        return [tile_id for tile_id in tile_ids if overlapping_ids[tile_id].isdisjoint(held_out_ids)]

    groups = {tile_id: [tile_id] for tile_id in footprints.keys() - located.keys()} | _group_tiles(located, seed)
    ranked_ids = [tile_id for key in sort_by_hash(groups, salt=f"{seed} ") for tile_id in groups[key]]
    test = ranked_ids[:count]
    remaining_ids = exclude_overlapping(ranked_ids[count:], test)
    if len(remaining_ids) < 2:
        raise DatasetError(
            f"The {len(footprints)} tiles overlap so much that {len(remaining_ids)} lie outside the test tiles of "
            f"split_seed={seed}; training needs two. Add tiles of another area, or cut the area into smaller tiles."
        )
    validation = remaining_ids[: min(count, len(remaining_ids) // 2)]
    # In a small area, validation tiles may have to overlap train tiles, which does not affect the test scores.
    train = exclude_overlapping(remaining_ids[len(validation) :], validation) or remaining_ids[len(validation) :]
    return {"train": sorted(train), "validation": sorted(validation), "test": sorted(test)}


def label_touching_footprints(footprints: Sequence[Footprint], margin_px: float) -> Ints:
    """Return the connected component of each of `footprints`, after expanding them by `margin_px`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    pairs = find_intersections(footprints, len(footprints), margin_px)
    labels: Ints = connected_components(coo_array((np.ones(len(pairs)), pairs.T), shape=(len(footprints),) * 2))[1]
    return labels


def _group_tiles(footprints: Mapping[str, Footprint], seed: int) -> dict[str, list[str]]:
    """Return the ordered ids of each group of touching tiles, by the group's first id in `footprints`."""
    tile_ids, values = list(footprints), list(footprints.values())
    labels = label_touching_footprints(values, _ADJACENCY_MARGIN_PX)
    corners = build_polygons(values, 0)[0]
    corner_index = hashlib.sha256(str(seed).encode()).digest()[0] % 4
    groups = {}
    for label in range(labels.max() + 1):
        indices = np.flatnonzero(labels == label)
        low, high = corners[indices].min(axis=(0, 1)), corners[indices].max(axis=(0, 1))
        offsets = np.abs((corners[indices].mean(axis=1) - low) / (high - low) - divmod(corner_index, 2))
        offsets = (offsets - offsets.min(axis=0)).round(_DISTANCE_DECIMALS)
        order = np.lexsort((*offsets.T, offsets.max(axis=1)))
        groups[tile_ids[indices[0]]] = [tile_ids[index] for index in indices[order]]
    return groups
