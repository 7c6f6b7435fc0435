"""The road graph type and its geometry.

Modules that `RoadGraph`'s conversion methods call depend on `BaseGraph`, never on `RoadGraph`.
"""

from roadbench.graph.georeference import Georeference
from roadbench.graph.road_graph import RoadGraph

__all__ = ["Georeference", "RoadGraph"]
