"""The built-in datasets, registered through the same hook as third-party ones."""

from roadbench.datasets.loading import load_dataset
from roadbench.plugin import DatasetSpec, hookimpl

__all__ = ["load_dataset"]

_DATASETS = (
    ("demo", "Synthetic towns, generated on demand.", "demo:Demo"),
    ("folder", "Your own images, with masks or graphs.", "folder:Folder"),
    ("scene", "Your own georeferenced images, with one road file.", "scene:Scene"),
    ("spacenet", "SpaceNet 3 roads as the papers' 400 px tiles.", "spacenet:SpaceNet"),
    ("spacenet-sat2graph", "SpaceNet as Sat2Graph preprocessed it.", "sat2graph:SpaceNetSat2Graph"),
    ("cityscale", "City-Scale: 180 tiles of 20 US cities.", "sat2graph:CityScale"),
    ("globalscale", "Global-Scale: 3,468 tiles from six continents.", "sat2graph:GlobalScale"),
    ("roadtracer", "RoadTracer: 25 cities to train on and 15 to test.", "roadtracer:RoadTracer"),
    ("massachusetts", "Massachusetts Roads: 1,171 tiles with masks.", "massachusetts:Massachusetts"),
    ("deepglobe", "DeepGlobe roads: 6,226 tiles with masks.", "deepglobe:DeepGlobe"),
)
# A version is incremented when the dataset's truth or split changes. The others are at version 1.
_VERSIONS = dict.fromkeys(
    ("folder", "spacenet-sat2graph", "cityscale", "globalscale", "massachusetts", "deepglobe"), "2"
)


@hookimpl
def roadbench_datasets() -> list[DatasetSpec]:
    """Return the specs of the built-in datasets."""
    return [
        DatasetSpec(name, summary, f"{__name__}.{target}", _VERSIONS.get(name, "1"))
        for name, summary, target in _DATASETS
    ]
