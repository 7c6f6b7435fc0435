"""RoadTracer (Bastani et al., 2018): a search for the road graph, guided by a step classifier."""

from roadbench.plugin import MethodSpec, hookimpl


@hookimpl
def roadbench_methods() -> list[MethodSpec]:
    """Return the spec of the `roadtracer` method."""
    summary = "A graph search guided by a step classifier."
    return [MethodSpec("roadtracer", summary, f"{__name__}.method:RoadTracer")]
