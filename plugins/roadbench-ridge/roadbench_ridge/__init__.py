"""Register the method. Avoid slow imports here: every roadbench command loads this module."""

from roadbench.plugin import MethodSpec, hookimpl

ROADBENCH_INTERFACE = 1


@hookimpl
def roadbench_methods() -> list[MethodSpec]:
    """Return the method's spec. Increment `version` whenever its results change."""
    summary = "A ridge filter, with no training."
    return [MethodSpec("ridge", summary, "roadbench_ridge.method:Ridge", version="1")]
