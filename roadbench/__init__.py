"""Train, run and score methods that turn overhead imagery into road graphs."""

from importlib import import_module
from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from roadbench.errors import RoadbenchError
    from roadbench.formats import read_graph, write_graph
    from roadbench.graph import RoadGraph
    from roadbench.metrics.map_difference import diff_map

__all__ = ["RoadGraph", "RoadbenchError", "diff_map", "read_graph", "write_graph"]

_import_attribute, _, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "errors": ["RoadbenchError"],
        "formats": ["read_graph", "write_graph"],
        "graph": ["RoadGraph"],
        "metrics.map_difference": ["diff_map"],
    },
)


def __getattr__(name: str) -> object:
    return (
        import_module("importlib.metadata").version("roadbench") if name == "__version__" else _import_attribute(name)
    )
