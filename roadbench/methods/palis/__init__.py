"""PaLiS: patched line segments (Xu et al., AAAI 2024)."""

from typing import TYPE_CHECKING

import lazy_loader

from roadbench.plugin import MethodSpec, hookimpl

if TYPE_CHECKING:
    from roadbench.methods.palis.decoder import decode
    from roadbench.methods.palis.patches import Patches, encode

__all__ = ["Patches", "decode", "encode"]

__getattr__, _, _ = lazy_loader.attach(__name__, submod_attrs={"decoder": ["decode"], "patches": ["Patches", "encode"]})


@hookimpl
def roadbench_methods() -> list[MethodSpec]:
    """Describe PaLiS."""
    return [MethodSpec("palis", "A line segment in each patch, joined geometrically.", f"{__name__}.method:Palis", "5")]
