"""Which files of a directory, and which read options, belong to which side of a pair."""

from collections.abc import Iterable
from pathlib import Path

from roadbench.errors import FormatError
from roadbench.formats.masks import MASK_SUFFIXES
from roadbench.formats.registry import LazyGraph
from roadbench.formats.source import PairOptions
from roadbench.formats.tile_ids import get_name_role, normalize_tile_id

_MASK_OPTIONS = ("mask_values", "threshold", "band")
_PHOTOGRAPH_SUFFIXES = (".jpg", ".jpeg", ".jp2", ".tif", ".tiff")


def select_side_files(side: str, is_shared_directory: bool, files: list[Path]) -> list[Path]:
    """Drop from a directory's `files` the imagery, such as ``ID_sat.jpg``, and the files of the other side.

    Parameters
    ----------
    side
        ``truth`` or ``proposal``.
    is_shared_directory
        Whether both sides are in this directory. There, and beside imagery, only what is named as truth is truth.
    files
        The files with a graph suffix. If none would remain, all are returned: predictions are often named after
        their image or their labels.
    """
    roles = _assign_roles(files)
    named = [path for path, role in roles.items() if role == side]
    if side == "truth" and named and (is_shared_directory or "image" in roles.values()):
        return named
    named_ids = {normalize_tile_id(path.stem) for path in named}
    # 7.jpg beside 7_mask.png is the tile's image.
    is_imagery = {path: _is_mask(path) and normalize_tile_id(path.stem) in named_ids for path in files if named}
    unnamed = [path for path, role in roles.items() if role is None and not is_imagery.get(path)]
    return named + unnamed or drop_imagery(files)


def drop_imagery(files: list[Path]) -> list[Path]:
    """Drop the `files` that are named as imagery, unless all are."""
    return [path for path, role in _assign_roles(files).items() if role != "image"] or files


def check_options_apply(options: PairOptions, truths: Iterable[LazyGraph], proposals: Iterable[LazyGraph]) -> None:
    """Raise `FormatError` if an option is given for no file of its kind, since ignoring it would mislead."""
    truth_kinds, proposal_kinds = ({_is_mask(graph.path) for graph in graphs} for graphs in (truths, proposals))
    for side_options, kinds, scope in (
        (options.shared, truth_kinds | proposal_kinds, "the input"),
        (options.truth, truth_kinds, "the truth"),
        (options.proposal, proposal_kinds, "the proposal"),
    ):
        for name, value in vars(side_options).items():
            if value is not None and (name in _MASK_OPTIONS) not in kinds:
                raise FormatError(
                    f"--{name.replace('_', '-')} applies to {'masks' if name in _MASK_OPTIONS else 'vector files'}, "
                    f"and {scope} has none. Omit it. For a dataset's labels, use its settings (--set dataset.NAME)."
                )


def _assign_roles(files: list[Path]) -> dict[Path, str | None]:
    """Return the role in the name of each file. A graph or a PNG that is named after an image is its prediction."""
    photograph_stems = {path.stem for path in files if path.suffix.lower() in _PHOTOGRAPH_SUFFIXES}
    roles: dict[Path, str | None] = {}
    for path in files:
        role, suffix = get_name_role(path.stem), path.suffix.lower()
        is_derived = not _is_mask(path) or (suffix not in _PHOTOGRAPH_SUFFIXES and path.stem in photograph_stems)
        roles[path] = "proposal" if role == "image" and is_derived else role
    return roles


def _is_mask(path: Path) -> bool:
    return path.suffix.lower() in MASK_SUFFIXES
