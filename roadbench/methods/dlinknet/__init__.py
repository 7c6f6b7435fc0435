"""D-LinkNet (Zhou, Zhang and Wu, 2018): the mask baseline of the PaLiS paper."""

from roadbench.plugin import MethodSpec, hookimpl


@hookimpl
def roadbench_methods() -> list[MethodSpec]:
    """Describe D-LinkNet."""
    return [MethodSpec("dlinknet", "A road mask, thinned to a graph.", f"{__name__}.method:DLinkNetMethod", "5")]
