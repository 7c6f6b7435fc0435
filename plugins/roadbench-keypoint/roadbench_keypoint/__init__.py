"""Register the method. Avoid slow imports here: every roadbench command loads this module."""

from roadbench.plugin import MethodSpec, hookimpl

ROADBENCH_INTERFACE = 1


@hookimpl
def roadbench_methods() -> list[MethodSpec]:
    """Return the method's spec. Increment `version` whenever its results change."""
    summary = "A keypoint in each patch, with learned links to its neighbours."
    return [MethodSpec("keypoint", summary, "roadbench_keypoint.method:Keypoint", version="2")]
