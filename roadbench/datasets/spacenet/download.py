"""Downloading the SpaceNet chips of a split. Only the converted tiles are stored."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from functools import partial
from pathlib import Path, PurePosixPath

from roadbench._utils.filesystem import PARTIAL_PREFIX, write_text
from roadbench.datasets.cache import RemoteFiles, TileSource, ensure_temporary_directory, get_cache_directory, is_cached
from roadbench.datasets.s3 import ObjectInfo, download_object, list_objects
from roadbench.datasets.spacenet.chips import CONVERSION_KEY, convert_chip, group_chips
from roadbench.errors import DatasetError, format_truncated_list

logger = logging.getLogger("roadbench")

KEY_PREFIX = "spacenet/SN3_roads/train"

_PRODUCT_DIRECTORIES = ("PS-RGB", "geojson_roads", "geojson_roads_speed")
_CACHED_TILE_BYTES = 500_000  # An estimate, for the confirmation prompt.

_Listing = dict[str, list[ObjectInfo]]  # By area, such as AOI_2_Vegas.
_ChipObjects = dict[str, tuple[ObjectInfo, ...]]  # By chip id: the labels, then the images.


def create_remote_sources(
    bucket_url: str, chip_ids: Mapping[str, Sequence[str]], confirm: Callable[[str], bool]
) -> dict[str, list[TileSource]]:
    """Create tile sources that download their chips when they are loaded.

    Parameters
    ----------
    bucket_url
        ``s3://NAME``, or ``https://HOST/NAME`` for a mirror.
    chip_ids
        The requested chips of each split.
    confirm
        Called with a prompt that states the download size, if any chip is not cached. False raises `DatasetError`.

    Returns
    -------
    dict
        The sources of each split, without chips that lack imagery or labels in the bucket.
    """
    requested_ids = [chip_id for split_ids in chip_ids.values() for chip_id in split_ids]
    chips = _find_chips(bucket_url, requested_ids)
    if unavailable_ids := [chip_id for chip_id in requested_ids if chip_id not in chips]:
        logger.warning(
            "Skipping %d chips that lack imagery or labels in the bucket: %s.",
            len(unavailable_ids),
            format_truncated_list(unavailable_ids),
        )
    if uncached_ids := _list_uncached(bucket_url, chips, requested_ids):
        download_bytes = sum(info.size_bytes for chip_id in uncached_ids for info in chips[chip_id])
        prompt = (
            f"Download {len(uncached_ids):,} SpaceNet chips ({_format_size(download_bytes)}, CC BY-SA 4.0) "
            f"from {bucket_url}, and keep about {_format_size(len(uncached_ids) * _CACHED_TILE_BYTES)} of tiles "
            f"in {get_cache_directory()}?"
        )
        if not confirm(prompt):
            raise DatasetError(f"{prompt} Pass --yes to confirm, --limit N for fewer, or --data-dir for a local copy.")
    return {
        split: [_create_source(bucket_url, chip_id, chips[chip_id]) for chip_id in split_ids if chip_id in chips]
        for split, split_ids in chip_ids.items()
    }


def count_cached_chips(bucket_url: str) -> int:
    """Count the chips from `bucket_url` whose tiles are in the cache."""
    chips = _group_objects(_read_listing(bucket_url))
    return len(chips) - len(_list_uncached(bucket_url, chips, list(chips)))


def _find_chips(bucket_url: str, requested_ids: list[str]) -> _ChipObjects:
    """Return the bucket's chips. The cached listing is used, offline, if it leaves nothing to download."""
    listing = _read_listing(bucket_url)
    chips = _group_objects(listing)
    areas = {chip_id.rpartition("_")[0] for chip_id in requested_ids}
    if areas <= listing.keys() and not _list_uncached(bucket_url, chips, requested_ids):
        return chips
    logger.info("SpaceNet is not on disk. Listing %s.", bucket_url)
    for area in sorted(areas):
        prefixes = (f"{KEY_PREFIX}/{area}/{directory}" for directory in _PRODUCT_DIRECTORIES)
        listing[area] = [info for prefix in prefixes for info in list_objects(bucket_url, prefix)]
    chips = _group_objects(listing)
    if chips.keys().isdisjoint(requested_ids):
        raise DatasetError(f"{bucket_url} has none of the split's chips under {KEY_PREFIX}/. Check dataset.bucket.")
    write_text(_get_listing_path(bucket_url), json.dumps(listing, default=astuple))
    return chips


def _list_uncached(bucket_url: str, chips: _ChipObjects, chip_ids: list[str]) -> list[str]:
    sources = (_create_source(bucket_url, chip_id, chips[chip_id]) for chip_id in chip_ids if chip_id in chips)
    return [source.id for source in sources if not is_cached(source)]


def _get_listing_path(bucket_url: str) -> Path:
    return get_cache_directory() / f"spacenet-listing-{hashlib.sha256(bucket_url.encode()).hexdigest()[:16]}.json"


def _read_listing(bucket_url: str) -> _Listing:
    path = _get_listing_path(bucket_url)
    document = json.loads(path.read_bytes()) if path.exists() else {}
    return {area: [ObjectInfo(*row) for row in rows] for area, rows in document.items()}


def _group_objects(listing: _Listing) -> _ChipObjects:
    """Return the chips of `listing` that have both labels and imagery."""
    chips = group_chips((PurePosixPath(info.key).name, info) for objects in listing.values() for info in objects)
    return {chip_id: (labels, *images) for chip_id, (labels, images) in chips.items() if labels and images}


def _format_size(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"


def _create_source(bucket_url: str, chip_id: str, objects: tuple[ObjectInfo, ...]) -> TileSource:
    files = RemoteFiles(str([astuple(info) for info in objects]), partial(_download_chip, bucket_url, objects))
    return TileSource(chip_id, files, convert_chip, CONVERSION_KEY)


@contextmanager
def _download_chip(bucket_url: str, objects: tuple[ObjectInfo, ...]) -> Iterator[list[Path]]:
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=ensure_temporary_directory()) as directory:
        paths = [Path(directory, PurePosixPath(info.key).name) for info in objects]
        for path, info in zip(paths, objects, strict=True):
            path.write_bytes(download_object(bucket_url, info))
        yield paths
