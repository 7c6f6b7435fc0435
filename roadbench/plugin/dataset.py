"""The dataset interface: `Tile`, `Splits` and `Dataset`."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from roadbench._utils.filesystem import is_file_name
from roadbench._utils.typing import Pixels
from roadbench.errors import DatasetError, format_truncated_list
from roadbench.graph import RoadGraph
from roadbench.plugin import leaks
from roadbench.plugin.settings import Settings

if TYPE_CHECKING:
    from roadbench.formats.pairing import GroundTruth

LeakKind = Literal["identical", "copy", "overlap"]

_MM_PER_M = 1000
_LEAK_DESCRIPTIONS: dict[LeakKind, str] = {
    "identical": "test images are also used for training",
    "copy": "test images are also used for training, as mirrored, rotated, resized or re-encoded copies",
    "overlap": "test tiles overlap the footprints of tiles used for training",
}


class Tile:
    """An image and its ground-truth road graph.

    Parameters
    ----------
    id
        Unique within the dataset, and usable as a file name.
    image
        (height, width, 3) 8-bit RGB, or the path of a ``.npy`` file that holds it.
    graph
        The ground truth, in metres from the image's top-left corner.
    pixel_size_m
        The side of a pixel.
    digest
        A precomputed `digest`, which avoids reading the image.
    unclipped_graph
        The published ground truth, if `graph` is that clipped to the image or to its valid pixels. Every protocol
        but ``standard`` scores it. Defaults to `graph` itself.
    source_digest
        A hash of the source files and the version of their conversion. It replaces `digest` in the fingerprint,
        which then does not depend on the rounding of the libraries that convert them.
    """

    def __init__(
        self,
        id: str,
        image: Pixels | Path,
        graph: RoadGraph,
        pixel_size_m: float = 1.0,
        digest: str | None = None,
        *,
        unclipped_graph: RoadGraph | None = None,
        source_digest: str | None = None,
    ) -> None:
        if not is_file_name(id):
            raise DatasetError(f"Tile id {id!r} cannot be used as a file name. Remove slashes and leading dots.")
        if not isinstance(image, Path) and (image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size):
            raise DatasetError(
                f"The image of tile {id!r} must be a non-empty (height, width, 3) uint8 array; "
                f"got shape={image.shape}, dtype={image.dtype}."
            )
        self.id, self.graph, self.pixel_size_m = id, graph, pixel_size_m
        self.unclipped_graph = graph if unclipped_graph is None else unclipped_graph
        self._image, self._digest, self.source_digest = image, digest, source_digest

    def __repr__(self) -> str:
        return f"Tile({self.id!r}, {self.graph!r})"

    @property
    def image(self) -> Pixels:
        """The read-only pixels. An image on disk is memory-mapped on each access, so it is read on demand."""
        image = np.asarray(np.load(self._image, mmap_mode="r") if isinstance(self._image, Path) else self._image).view()
        image.flags.writeable = False
        return image

    @property
    def digest(self) -> str:
        """A hash of the pixels, a hyphen, and a hash of the graph rounded to millimetres."""
        if self._digest is None:
            segments_mm = np.rint(self.graph.segments * _MM_PER_M).astype("<i8")
            graph_bytes = segments_mm.tobytes() + repr(float(self.pixel_size_m)).encode()
            image_bytes = np.ascontiguousarray(self.image).data
            self._digest = "-".join(hashlib.sha256(part).hexdigest()[:32] for part in (image_bytes, graph_bytes))
        return self._digest

    @property
    def image_digest(self) -> str:
        """The hash of the pixels alone."""
        return self.digest.partition("-")[0]

    @cached_property
    def texture(self) -> leaks.Texture:
        """The descriptor by which copies of the image are detected."""
        return leaks.compute_texture(self.image)

    @cached_property
    def footprint(self) -> leaks.Footprint | None:
        """The ground that the image covers, or None unless `graph` has the georeference of the tile."""
        if (frame := self.graph.georeference) is None or not frame.is_tile_frame:
            return None
        return leaks.Footprint(frame, self.image.shape[:2], self.pixel_size_m)

    def get_graph(self) -> RoadGraph:
        """Return `graph`. The bound method serves as a picklable graph loader."""
        return self.graph

    def get_unclipped_graph(self) -> RoadGraph:
        """Return `unclipped_graph`, as `get_graph` does `graph`."""
        return self.unclipped_graph


def find_leaks(training: Sequence[Tile], test: Sequence[Tile]) -> dict[LeakKind, list[tuple[Tile, Tile]]]:
    """Find the tiles of `training` that show pixels of `test`.

    Parameters
    ----------
    training
        The train and validation tiles.
    test
        The test tiles.

    Returns
    -------
    dict
        The (training, test) pairs of each kind. A pair may be of several kinds.
    """
    pairs: dict[LeakKind, list[tuple[Tile, Tile]]] = {kind: [] for kind in _LEAK_DESCRIPTIONS}
    if not training or not test:
        return pairs
    test_by_digest = {tile.image_digest: tile for tile in test}
    pairs["identical"] = [
        (tile, test_by_digest[tile.image_digest])
        for tile in training
        if tile.image_digest in test_by_digest and not _is_blank(tile)
    ]
    located = [tile for tile in (*test, *training) if tile.footprint]
    footprints, test_count = (
        [tile.footprint for tile in located if tile.footprint],
        sum(bool(t.footprint) for t in test),
    )
    # One footprint for a whole dataset locates nothing, unless the images confirm that they show the same ground.
    has_placeholders = len(located) == len(test) + len(training) and leaks.are_placeholders(footprints)
    if 0 < test_count < len(located) and not has_placeholders:
        intersections = leaks.find_intersections(footprints, test_count, leaks.OVERLAP_MARGIN_PX).tolist()
        pairs["overlap"] = [(located[j], located[i]) for i, j in intersections if j >= test_count]
    min_similarity = leaks.RELATED_SIMILARITY if has_placeholders else leaks.COPY_SIMILARITY
    matches = leaks.find_similar_textures([t.texture for t in test], [t.texture for t in training], min_similarity)
    pairs["copy"] = [(training[j], test[i]) for i, j in matches.tolist()]
    return pairs


def _is_blank(tile: Tile) -> bool:
    """Return whether `tile` shows nothing to learn, so that an identical tile is no leak."""
    return not tile.texture.any() and (tile.graph.is_empty or bool((tile.image == tile.image[0, 0]).all()))


@dataclass(frozen=True)
class Splits:
    """A dataset's tiles, checked for duplicate ids, mixed pixel sizes, absent roads and leaked test pixels.

    Attributes
    ----------
    train, validation, test
        The tiles of each split.
    subset
        Whether tiles of the published benchmark are missing, so that scores are not comparable with published ones.
    notes
        Caveats about the data, stored in the run's record.
    tolerated_leaks
        The kinds of leak that are added to `notes` instead of raising `DatasetError`, for a split that cannot be
        changed: ``overlap`` for a published one.
    """

    train: Sequence[Tile]
    validation: Sequence[Tile]
    test: Sequence[Tile]
    subset: bool = False
    notes: tuple[str, ...] = ()
    tolerated_leaks: tuple[LeakKind, ...] = ()

    def __post_init__(self) -> None:
        for split, tiles in self.by_name.items():
            id_counts = Counter(tile.id for tile in tiles)
            if duplicate_ids := [tile_id for tile_id, count in id_counts.items() if count > 1]:
                raise DatasetError(
                    f"The {split} split has several tiles with the same id: {format_truncated_list(duplicate_ids)}. "
                    "Make the ids unique."
                )
        if len(pixel_sizes_m := {tile.pixel_size_m for tiles in self.by_name.values() for tile in tiles}) > 1:
            raise DatasetError(
                f"All tiles must have the same pixel_size_m; got {format_truncated_list(sorted(pixel_sizes_m))}. "
                "Resample them to one pixel size."
            )
        self._check_leaks()
        # An empty prediction would score 1 on every tile.
        if self.test and all(tile.graph.is_empty for tiles in self.by_name.values() for tile in tiles):
            raise DatasetError(
                "The dataset has no road: the labels of every tile are empty, or lie on no-data. Check the label "
                "files, and the settings that select their roads, such as dataset.mask_values."
            )

    def _check_leaks(self) -> None:
        for kind, pairs in find_leaks((*self.train, *self.validation), self.test).items():
            if not pairs:
                continue
            names = format_truncated_list(f"{training_tile.id} = {test_tile.id}" for training_tile, test_tile in pairs)
            message = f"These {_LEAK_DESCRIPTIONS[kind]}: {names}."
            if kind not in self.tolerated_leaks:
                raise DatasetError(f"{message} Remove one of each pair.")
            if (note := f"Some {_LEAK_DESCRIPTIONS[kind]}, which inflates the scores.") not in self.notes:
                logging.getLogger("roadbench").warning("%s The split is fixed, so it is used as it is.", message)
                object.__setattr__(self, "notes", (*self.notes, note))

    @property
    def by_name(self) -> dict[str, Sequence[Tile]]:
        """The tiles by split name."""
        return {"train": self.train, "validation": self.validation, "test": self.test}

    @property
    def fingerprint(self) -> str:
        """A hash of every tile's split, id and `source_digest`, or its `digest` if it has none."""
        return self._hash_tiles(lambda tile: tile.source_digest or tile.digest)

    @property
    def content_fingerprint(self) -> str:
        """A hash of every tile's split, id and `digest`: the fingerprint in runs of formats 1 and 2."""
        return self._hash_tiles(lambda tile: tile.digest)

    def _hash_tiles(self, get_digest: Callable[[Tile], str]) -> str:
        lines = sorted(f"{name} {tile.id} {get_digest(tile)}" for name, tiles in self.by_name.items() for tile in tiles)
        return hashlib.sha256("\n".join(lines).encode(errors="surrogateescape")).hexdigest()[:16]


class Dataset(ABC):
    """The base class of datasets. Subclasses implement `load`.

    Parameters
    ----------
    settings
        An instance of `settings_type`.

    Attributes
    ----------
    settings_type
        The settings that users change with ``--set dataset.NAME=VALUE``.
    default_budget_s
        The training time when the user sets neither a budget nor a number of steps.
    protocol
        The name of the protocol that papers use on this dataset, if any.
    window_px
        The region of each tile that pixel-based protocols score.
    limit
        The maximum tile count per split. The run enforces it; call `apply_limit` in `load` to skip unneeded work.
    is_test_only
        Whether only the test split is requested. `load` may then return empty train and validation splits, and should
        not require their files.
    display_name
        The value of the setting ``dataset.name``, which every dataset accepts: its name in headings.
    recorded_split
        The tile ids of each split of a stored run, while `load_recorded_splits` reloads them. A dataset whose split
        rule has changed since then returns these tiles from `load`.
    confirm
        Prompts the user, for example before a download, and returns the answer. By default it returns False.
    """

    settings_type: ClassVar[type[Settings]] = Settings
    default_budget_s: ClassVar[float | None] = None
    protocol: ClassVar[str | None] = None
    window_px: ClassVar[tuple[float, float, float, float] | None] = None
    limit: int | None = None
    is_test_only: bool = False
    display_name: str | None = None
    recorded_split: Mapping[str, Sequence[str]] | None = None
    confirm: Callable[[str], bool] = staticmethod(lambda prompt: False)

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def load(self, data_dir: Path | None) -> Splits:
        """Load the tiles.

        Parameters
        ----------
        data_dir
            The value of ``--data-dir``, if any.

        Returns
        -------
        Splits
            The tiles. If `validation` is empty, the run holds out some train tiles.
        """

    def load_ground_truth(self, data_dir: Path | None) -> "GroundTruth":
        """Load the test graphs. Override this if they are available without the imagery.

        Parameters
        ----------
        data_dir
            The value of ``--data-dir``, if any.

        Returns
        -------
        GroundTruth
            A graph loader for each test tile, up to `limit`.
        """
        from roadbench.formats.pairing import GroundTruth

        splits = self.load(data_dir)
        test = self.apply_limit(splits.test)
        pixel_size_m = test[0].pixel_size_m if test else 1.0
        return GroundTruth(
            {tile.id: tile.get_graph for tile in test},
            pixel_size_m,
            subset=splits.subset,
            notes=splits.notes,
            unclipped_graphs={t.id: t.get_unclipped_graph for t in test if t.unclipped_graph is not t.graph},
        )

    def city(self, tile_id: str) -> str | None:
        """Return the city of `tile_id` for the leaderboard's per-city breakdown, or None if it is unknown."""
        return None

    def describe_cache(self) -> str | None:
        """Return a summary of the downloaded data for ``roadbench datasets``, or None if there is none."""
        return None

    def select_splits(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Return the split `names` to load: all of them, or ``test`` alone if `is_test_only`."""
        return tuple(name for name in names if name == "test" or not self.is_test_only)

    def apply_limit[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return at most `limit` evenly spaced elements of `items`."""
        if self.limit is None or len(items) <= self.limit:
            return items
        return [items[i * len(items) // self.limit] for i in range(self.limit)]
