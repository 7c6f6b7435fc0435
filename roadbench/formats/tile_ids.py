"""Matching the names of truth and prediction files that denote the same tile."""

import re
from collections.abc import Iterable
from typing import Literal

from roadbench.errors import FormatError

Role = Literal["truth", "proposal", "image"]

# In order of precedence: ID_sat_pred and ID_pred_mask are proposals, and ID_sat_mask is a truth.
_WORDS_BY_ROLE: dict[Role, str] = {
    "proposal": "pred|preds|predict|predicted|prediction|predictions|out|output|outputs|result|results|proposal|prop"
    "|prob|probs|probability|probabilities|inferred|inference|infer",
    "truth": "gt|ground[_ -]?truth|truth|true|label|labels|mask|masks|target|ref|reference|annotation|annotations",
    "image": "sat|image|img|rgb",
}
_NEUTRAL_WORDS = (
    "road|roads|graph|seg|segmentation|map|binary|skeleton|centerline|centreline|centerlines|centrelines"
    "|osm|png|jpg|jpeg|tif|tiff|geojson"  # As in ID.osm.pbf and ID.tif.png.
)
_WORDS = "|".join((*_WORDS_BY_ROLE.values(), _NEUTRAL_WORDS))
# A prefix takes one separator only, because a second may be a minus sign.
_PREFIX_PATTERN = re.compile(rf"(?:(?:{_WORDS}|region)(?:[_. -]_*|(?=\d)))*(?=.)")
_SUFFIX_PATTERN = re.compile(rf"(?<=[^_. -])(?:(?:[_. -]+|(?<=\d))(?:{_WORDS}))+$")
_ROLE_PATTERNS = {role: re.compile(rf"(?<![a-z])(?:{words})(?![a-z])") for role, words in _WORDS_BY_ROLE.items()}
# The chip number follows "img" or "chip", or else is the first number after the city. Any more digits are a crop's.
_SPACENET_ID_PATTERN = re.compile(
    r"(?P<prefix>.*?)aoi_(?P<aoi>\d+)_(?P<city>[a-z]+(?:_juan)?)_"
    r"(?:(?:(?!\d+_)[^_]*_)*?(?:img|chip)_?|(?:[^_]*[a-z]_)*)(?P<chip>\d+)(?P<crop>.*)"
)
_CROP_INDEX_PATTERN = re.compile(r"(?<![a-z\d])(?:crop|tile|patch|row|col|[rcxy])?\d+(?![a-z\d])")
_VECROAD_ID_PATTERN = re.compile(r"aoi_0_(.+)_img0")
_CITY_ALIASES = {"ny": "newyork"}
_MAX_ID_CHARACTERS = 255  # A longer id is no file name, and the patterns take polynomial time.


def get_name_role(stem: str) -> Role | None:
    """Return what the prefix or suffix of `stem` says that the file holds, such as ``truth`` for ``12_gt``."""
    prefix, _, suffix = _split_affixes(stem.strip().lower())
    return next((role for role, pattern in _ROLE_PATTERNS.items() if pattern.search(f"{prefix} {suffix}")), None)


def normalize_tile_id(tile_id: str) -> str:
    """Return the canonical spelling of `tile_id`, such as ``aoi_2_vegas_7`` for ``AOI_2_Vegas_img7_pred``."""
    if len(tile_id) > _MAX_ID_CHARACTERS:
        return tile_id
    tile_id = _split_affixes(tile_id.strip().lower())[1]
    if match := _VECROAD_ID_PATTERN.fullmatch(tile_id):
        tile_id = match[1]
    elif match := _SPACENET_ID_PATTERN.fullmatch(tile_id):
        chip_id = f"aoi_{match['aoi']}_{match['city']}_{int(match['chip'])}{match['crop']}"
        return "_".join((*_CROP_INDEX_PATTERN.findall(match["prefix"]), chip_id))
    tile_id = re.sub(r"(?<=\d) +(?=\d)", "_", tile_id).replace(" ", "")
    return _CITY_ALIASES.get(tile_id, tile_id)


def match_tile_ids(tile_ids: Iterable[str], candidate_ids: Iterable[str]) -> dict[str, str]:
    """Match tile ids exactly, or else by their normalized spelling.

    Parameters
    ----------
    tile_ids
        The ids to look up.
    candidate_ids
        The ids to search. Each matches at most one tile.

    Returns
    -------
    dict
        The matching candidate for each tile id that has one.

    Raises
    ------
    FormatError
        If several candidates match one tile, or one candidate matches several tiles.
    """
    tile_ids, candidate_ids = list(tile_ids), set(candidate_ids)
    by_normalized_id: dict[str, list[str]] = {}
    for candidate_id in sorted(candidate_ids.difference(tile_ids)):
        by_normalized_id.setdefault(normalize_tile_id(candidate_id), []).append(candidate_id)
    tiles_by_candidate: dict[str, str] = {}
    for tile_id in tile_ids:
        matches = [tile_id] if tile_id in candidate_ids else by_normalized_id.get(normalize_tile_id(tile_id), [])
        if len(matches) > 1:
            raise FormatError(f"Both {matches[0]!r} and {matches[1]!r} match tile {tile_id!r}. Remove one.")
        if matches and (other_id := tiles_by_candidate.setdefault(matches[0], tile_id)) != tile_id:
            raise FormatError(f"{matches[0]!r} matches both tile {other_id!r} and tile {tile_id!r}. Remove one.")
    return {tile_id: candidate_id for candidate_id, tile_id in tiles_by_candidate.items()}


def _split_affixes(name: str) -> tuple[str, str, str]:
    """Split the lowercase `name` into its role prefixes, the tile id, and its role suffixes."""
    suffix = match[0] if (match := _SUFFIX_PATTERN.search(name)) else ""
    name = name.removesuffix(suffix)
    prefix = match[0] if (match := _PREFIX_PATTERN.match(name)) else ""
    return prefix, name.removeprefix(prefix), suffix
