"""SAM-Road (Hetang et al., 2024): vertices from two masks, and a transformer that scores the edges between them."""

from roadbench.plugin import MethodSpec, hookimpl


@hookimpl
def roadbench_methods() -> list[MethodSpec]:
    """Describe SAM-Road."""
    summary = "Vertices from two masks, joined by a learned edge scorer."
    return [MethodSpec("sam_road", summary, f"{__name__}.method:SamRoad", "1")]
