"""Identifying the images, the road file and the area file in a scene's directory."""

import re
from dataclasses import dataclass
from pathlib import Path

from roadbench.datasets.discovery import list_files
from roadbench.errors import DatasetError, format_truncated_list
from roadbench.formats.raster import IMAGE_SUFFIXES
from roadbench.formats.registry import lacks_geometry
from roadbench.formats.vector_readers import TABLE_SUFFIXES, VECTOR_READERS
from roadbench.formats.vectors.areas import AREA_SUFFIXES

LAYOUT_HINT = "It must contain georeferenced images and one road file, such as roads.shp, roads.gpkg or map.osm."

_ROAD_SUFFIXES = (*VECTOR_READERS, *TABLE_SUFFIXES)
_RUN_MARKER_NAMES = ("record.json", "settings.json")
_AREA_STEM_PATTERN = re.compile(r"(.*[\W_])?(area|aoi|boundary|extent)", re.IGNORECASE)
_MASK_STEM_PATTERN = re.compile(r"(.*[\W_])?(masks?|labels?|gt)", re.IGNORECASE)
_ROAD_STEM_PATTERN = re.compile(r"(.*[\W_])?roads?", re.IGNORECASE)
# An area in one of these formats is refused by name: ignoring it would train on unlabelled roads.
_UNSUPPORTED_AREA_SUFFIXES = (".kml", ".kmz", ".poly", ".wkt")


@dataclass(frozen=True)
class SceneFiles:
    """The files of a scene. `images` may include rasters that are not imagery, which only their headers reveal."""

    images: tuple[Path, ...]
    roads: Path
    area: Path | None


def find_scene_files(root: Path, image_pattern: str | None, roads: Path | None, area: Path | None) -> SceneFiles:
    """Find the files under `root`. The other arguments are the dataset's settings, and take precedence."""
    paths = list_files(root)
    run_directories = {path.parent for path in paths if path.name in _RUN_MARKER_NAMES} - {root}
    paths = [path for path in paths if run_directories.isdisjoint(path.parents)]
    roads, area = _resolve_setting("roads", roads, root), _resolve_setting("area", area, root)
    paths = [path for path in paths if not any(given and path.resolve() == given.resolve() for given in (roads, area))]
    rasters = [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    vectors = [path for path in paths if path.suffix.lower() in _ROAD_SUFFIXES]
    masks = [path for path in rasters if _MASK_STEM_PATTERN.fullmatch(path.stem)]
    areas = [
        path
        for path in paths
        if _AREA_STEM_PATTERN.fullmatch(path.stem)
        and path.suffix.lower() in (*AREA_SUFFIXES, *_UNSUPPORTED_AREA_SUFFIXES)
    ]
    if roads is None:
        candidates = [path for path in vectors if path not in areas and not lacks_geometry(path)]
        candidates = candidates or masks or [path for path in rasters if _ROAD_STEM_PATTERN.fullmatch(path.stem)]
        # The only vector file holds the roads, also if it is named bay_area.shp.
        roads = _get_only_file("roads", candidates or [path for path in areas if path in vectors], root)
        if roads is None:
            raise DatasetError(
                f"There is no road file under {root}. Its name must end in one of {', '.join(_ROAD_SUFFIXES)}. "
                "Extract it if it is in an archive, or pass its path as --set dataset.roads=FILE."
            )
    area = area or _get_only_file("area", [path for path in areas if path != roads], root)
    if image_pattern is None:
        images = [path for path in rasters if path != roads and path not in masks]
    else:
        images = [path for path in rasters if path != roads and path.match(image_pattern)]
    if not images:
        cause = "no image" if image_pattern is None else f"no image that matches dataset.images={image_pattern!r}"
        raise DatasetError(f"There is {cause} under {root}. {LAYOUT_HINT}")
    return SceneFiles(tuple(images), roads, area)


def _resolve_setting(name: str, path: Path | None, root: Path) -> Path | None:
    if path is None:
        return None
    if result := next(filter(Path.is_file, (root / path.expanduser(), path)), None):
        return result
    raise DatasetError(f"dataset.{name}={path} is not a file, relative to {root} or to the current directory.")


def _get_only_file(setting: str, candidates: list[Path], root: Path) -> Path | None:
    if len(candidates) > 1:
        names = format_truncated_list(path.relative_to(root) for path in candidates)
        raise DatasetError(
            f"There are several {setting.removesuffix('s')} files under {root}: {names}. Select one with "
            f"--set dataset.{setting}=FILE. If every image has its own labels, use --dataset folder."
        )
    return next(iter(candidates), None)
