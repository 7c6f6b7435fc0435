"""``roadbench convert``."""

from pathlib import Path
from typing import Annotated

import typer

from roadbench.cli import options
from roadbench.errors import SettingsError

_MAX_SIDE_PX = 2**31 - 1


def convert_graphs(
    source: Annotated[Path, typer.Argument(help="A graph or mask, a WKT CSV, or a directory of them.")],
    target: Annotated[Path, typer.Argument(help="A file, whose suffix selects the format; with --to, a directory.")],
    to: Annotated[str | None, typer.Option(metavar="SUFFIX", help="Write one such file per tile.")] = None,
    pixel_size_m: options.PixelSize = None,
    frame: options.Frame = None,
    image: Annotated[Path | None, typer.Option(help="A GeoTIFF that relates the tile's pixels to the map.")] = None,
    size: Annotated[str | None, typer.Option(metavar="WIDTH,HEIGHT", help="The size of masks in pixels.")] = None,
    layer: options.Layer = None,
    where: options.Where = None,
    mask_values: options.MaskValues = None,
    threshold: options.Threshold = None,
    band: options.Band = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Convert road graphs from one format to another."""
    from roadbench.formats import convert

    read_options = options.parse_read_options(layer, where, mask_values, threshold, band)
    if any(value is not None for side in (read_options.truth, read_options.proposal) for value in vars(side).values()):
        raise SettingsError("convert reads one source, so its options take no prefix truth: or proposal:.")
    shape = None
    if size is not None:
        width, height = options.parse_numbers(size, "--size", 2)
        if not (1 <= width <= _MAX_SIDE_PX and 1 <= height <= _MAX_SIDE_PX):
            raise SettingsError(f"--size must be a width and a height from 1 to {_MAX_SIDE_PX}; got {size!r}.")
        shape = (int(height), int(width))
    paths = convert.convert_files(
        source, target, suffix=to, pixel_size_m=pixel_size_m, frame=frame or "as-is", image=image, shape=shape,
        overwrite=overwrite, options=read_options.shared,
    )  # fmt: skip
    print(paths[0] if len(paths) == 1 else f"{len(paths)} files in {target}")
