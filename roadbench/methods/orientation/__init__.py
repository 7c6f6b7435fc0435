"""Joint learning of road segmentation and orientation (Batra et al., 2019)."""

from roadbench.plugin import MethodSpec, hookimpl


@hookimpl
def roadbench_methods() -> list[MethodSpec]:
    """Describe orientation learning."""
    summary = "A road mask, trained jointly with the roads' orientation."
    return [MethodSpec("orientation", summary, f"{__name__}.method:OrientationMethod", "1")]
