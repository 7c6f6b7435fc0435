"""Sat2Graph (He et al., 2020), and the segmentation baseline on its network."""

from roadbench.plugin import MethodSpec, hookimpl


@hookimpl
def roadbench_methods() -> list[MethodSpec]:
    """Describe Sat2Graph and Seg-DLA."""
    return [
        MethodSpec("sat2graph", "Vertices, each with vectors to its neighbours.", f"{__name__}.method:Sat2Graph", "1"),
        MethodSpec("seg_dla", "A road mask from Sat2Graph's network.", f"{__name__}.method:SegDla", "1"),
    ]
