"""Inferring splits and image-label pairs from directory and file names."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from roadbench.errors import DatasetError
from roadbench.formats.masks import MASK_SUFFIXES
from roadbench.formats.raster import IMAGE_SUFFIXES
from roadbench.formats.registry import VECTOR_SUFFIXES

NO_SPLIT = ""
"""The key of files that are in no split directory."""

_Role = Literal["image", "label"] | None
_Parts = tuple[str, ...]

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_IMAGE_WORDS = {"image", "images", "img", "imgs", "imagery", "sat", "rgb", "input", "inputs"}
_LABEL_WORDS = {
    *("mask", "masks", "label", "labels", "gt", "groundtruth", "truth", "map", "maps", "annotation", "annotations"),
    *("ann", "target", "targets", "output", "graph", "graphs", "geojson", "roads"),
}
_STOP_WORDS = {"set", "data", "dir", "ground", "road"}
_KNOWN_WORDS = {*_SPLIT_WORDS, *_IMAGE_WORDS, *_LABEL_WORDS, *_STOP_WORDS}


@dataclass(frozen=True)
class SplitFiles:
    """The image and label files of one split, by tile id."""

    images: dict[str, Path]
    labels: dict[str, Path]


class _DirectoryName(NamedTuple):
    """What a directory's name denotes. `qualifier` is the remainder, such as ``crops`` in ``train_crops``."""

    split: str
    role: _Role
    qualifier: str


class _Location(NamedTuple):
    """What the directories above a file denote. `subdirectory` joins the qualifiers inside the dataset."""

    dataset_directory: Path
    split: str
    role: _Role
    subdirectory: str


class _Key(NamedTuple):
    subdirectory: str
    stem: str


def classify_files(root: Path, files: Iterable[Path]) -> dict[Path, dict[str, SplitFiles]]:
    """Group image and label files by dataset and split.

    Parameters
    ----------
    root
        An ancestor of all `files`. Only the directory names below it are interpreted.
    files
        The paths to classify. Those with an unsupported suffix are dropped.

    Returns
    -------
    dict
        The files by dataset directory, then by split name or `NO_SPLIT`. A tile's id is the stem of its image,
        prefixed with its subdirectory if the split has several images with that stem.
    """
    files_by_directory: defaultdict[Path, list[Path]] = defaultdict(list)
    for path in files:
        if path.suffix.lower() in (*MASK_SUFFIXES, *VECTOR_SUFFIXES, ".csv"):
            files_by_directory[path.parent].append(path)
    names = _parse_directory_names([directory.relative_to(root).parts for directory in files_by_directory])
    groups: defaultdict[tuple[Path, str], list[tuple[_Location, Path]]] = defaultdict(list)
    for directory, paths in files_by_directory.items():
        location = _locate_directory(root, directory.relative_to(root).parts, names)
        groups[location.dataset_directory, location.split] += [(location, path) for path in paths]
    datasets: defaultdict[Path, dict[str, SplitFiles]] = defaultdict(dict)
    for (dataset_directory, split), group in groups.items():
        datasets[dataset_directory][split] = _pair_labels(group)
    return dict(datasets)


def _parse_directory_name(name: str) -> _DirectoryName:
    words = [word.lower() for word in re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))]
    role: _Role = "label" if _LABEL_WORDS & {*words} else "image" if _IMAGE_WORDS & {*words} else None
    split = next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), NO_SPLIT)
    qualifier = "_".join(word for word in words if word not in _KNOWN_WORDS)
    return _DirectoryName(split, role, qualifier if split or role else name)


def _parse_directory_names(directories: Iterable[_Parts]) -> dict[_Parts, _DirectoryName]:
    """Interpret the last name of `directories` and of their ancestors.

    A qualified name such as ``train_crops`` denotes a split only if a sibling denotes another split, and none
    denotes the same one without a qualifier.
    """
    paths = {parts[:depth] for parts in directories for depth in range(1, len(parts) + 1)}
    names = {parts: _parse_directory_name(parts[-1]) for parts in paths}
    siblings: defaultdict[_Parts, list[_DirectoryName]] = defaultdict(list)
    for parts, name in names.items():
        if name.split:
            siblings[parts[:-1]].append(name)
    for parts, name in names.items():
        if name.qualifier and not (
            name.split
            and any(other.split != name.split for other in siblings[parts[:-1]])
            and _DirectoryName(name.split, name.role, "") not in siblings[parts[:-1]]
        ):
            names[parts] = _DirectoryName(NO_SPLIT, None, parts[-1])
    return names


def _locate_directory(root: Path, parts: _Parts, names: Mapping[_Parts, _DirectoryName]) -> _Location:
    """Interpret the directory `parts` below `root`.

    The dataset directory is the last one that denotes neither a split nor a role above the innermost split
    directory or, without one, above the innermost role directory.
    """
    chain = [names[parts[:depth]] for depth in range(1, len(parts) + 1)]
    anchors = [i for i, name in enumerate(chain) if name.split] or [i for i, name in enumerate(chain) if name.role]
    outer_names = chain[: anchors[-1]] if anchors else chain
    depth = max((i + 1 for i, name in enumerate(outer_names) if not (name.split or name.role)), default=0)
    inner_names = chain[depth:][::-1]
    return _Location(
        root.joinpath(*parts[:depth]),
        next((name.split for name in inner_names if name.split), NO_SPLIT),
        next((name.role for name in inner_names if name.role), None),
        "_".join(name.qualifier for name in chain[depth:] if name.qualifier),
    )


def _strip_role_affix(stem: str) -> tuple[str, _Role]:
    """Remove a suffix or prefix such as ``_mask`` or ``img_``. Return the remainder and the role it denotes."""
    for pattern in (r"(?P<name>.+)[_.-](?P<word>[a-z]+)", r"(?P<word>[a-z]+)[_-](?P<name>.+)"):
        match = re.fullmatch(pattern, stem, re.IGNORECASE)
        if match and (word := match["word"].lower()) in _LABEL_WORDS | _IMAGE_WORDS:
            return match["name"], "label" if word in _LABEL_WORDS else "image"
    return stem, None


def _get_kind(path: Path, role: _Role) -> str | None:
    """Return ``image``, ``mask``, ``graph``, or None for any other file in a directory of `role`."""
    if (suffix := path.suffix.lower()) not in MASK_SUFFIXES:
        return "graph" if role == "label" or (role is None and suffix != ".csv") else None
    if (role or _strip_role_affix(path.stem)[1]) == "label":
        return "mask"
    return "image" if suffix in IMAGE_SUFFIXES else None


def _index_by_kind(files: list[tuple[_Location, Path]]) -> dict[str, dict[_Key, Path]]:
    """Index `files` by kind, then by subdirectory and stem."""
    image_subdirectories = {location.subdirectory for location, _ in files if location.role == "image"}
    kinds = [_get_kind(path, location.role) for location, path in files]
    kinds_by_subdirectory: defaultdict[str, set[str | None]] = defaultdict(set)
    for (location, _), kind in zip(files, kinds, strict=True):
        kinds_by_subdirectory[location.subdirectory].add(kind)
    has_labels = any(kind in ("mask", "graph") for kind in kinds)
    paths_by_kind: dict[str, dict[_Key, Path]] = {"image": {}, "mask": {}, "graph": {}}
    for ((_, _, role, subdirectory), path), kind in zip(files, kinds, strict=True):
        sibling_kinds = kinds_by_subdirectory[subdirectory]
        # A subdirectory without a role holds tiles only if it has images and labels. Others hold plots or predictions.
        is_unrelated = (
            subdirectory and has_labels and not ("image" in sibling_kinds and sibling_kinds & {"mask", "graph"})
        )
        if kind is None or (role is None and (subdirectory in image_subdirectories or is_unrelated)):
            continue
        if (first := paths_by_kind[kind].setdefault(_Key(subdirectory, path.stem), path)) is not path:
            raise DatasetError(f"{first} and {path} are both tile {path.stem!r}. Remove one.")
    return paths_by_kind


def _assign_tile_ids(images: Mapping[_Key, Path]) -> dict[_Key, str]:
    stem_counts = Counter(key.stem for key in images)
    tile_ids = {key: "_".join(filter(None, key)) if stem_counts[key.stem] > 1 else key.stem for key in images}
    for first, second in pairwise(sorted(tile_ids, key=tile_ids.__getitem__)):
        if tile_ids[first] == tile_ids[second]:
            raise DatasetError(f"{images[first]} and {images[second]} are both tile {tile_ids[first]!r}. Rename one.")
    return tile_ids


def _pair_labels(files: list[tuple[_Location, Path]]) -> SplitFiles:
    """Match labels to images, and prefer a graph to a mask.

    In descending precedence, a label matches the image with (0) its subdirectory and stem, (1) its subdirectory and
    its stem without role affixes, or (2) that stem in another subdirectory, if there is only one such image.
    """
    paths_by_kind = _index_by_kind(files)
    images = dict(sorted(paths_by_kind["image"].items(), key=lambda item: item[1].name))
    tile_ids = _assign_tile_ids(images)
    ids_by_base_name: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for key, tile_id in tile_ids.items():
        ids_by_base_name[_strip_role_affix(key.stem)[0].lower()][key.subdirectory] = tile_id

    def match_label(key: _Key) -> tuple[int, str]:
        base_name = _strip_role_affix(key.stem)[0]
        candidates = ids_by_base_name[base_name.lower()]
        if key in tile_ids:
            return 0, tile_ids[key]
        if key.subdirectory in candidates:
            return 1, candidates[key.subdirectory]
        if len(candidates) == 1:
            return 2, next(iter(candidates.values()))
        return 3, "_".join(filter(None, (key.subdirectory, base_name)))  # The label has no image.

    labels: dict[str, Path] = {}
    for kind in ("mask", "graph"):
        matches: dict[str, tuple[int, Path]] = {}
        for (rank, tile_id), path in sorted((match_label(key), path) for key, path in paths_by_kind[kind].items()):
            first_rank, first = matches.setdefault(tile_id, (rank, path))
            is_ambiguous = first.stem != tile_id or path.stem == tile_id
            if first is not path and first_rank == rank and is_ambiguous:
                raise DatasetError(f"{first} and {path} both match the labels of tile {tile_id!r}. Remove one.")
        labels |= {tile_id: path for tile_id, (_, path) in matches.items()}
    return SplitFiles({tile_ids[key]: path for key, path in images.items()}, labels)
