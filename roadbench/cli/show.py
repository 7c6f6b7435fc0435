"""``roadbench show``."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from roadbench.cli import options
from roadbench.cli.output import format_coordinates
from roadbench.errors import FormatError

if TYPE_CHECKING:
    from roadbench._utils.typing import Pixels
    from roadbench.graph import RoadGraph

_MAX_IMAGE_SIDE_PX = 4096


def show_errors(
    truth: Annotated[Path, typer.Argument(help="The true graph.")],
    proposal: Annotated[Path, typer.Argument(help="The predicted graph.")],
    image: Annotated[Path | None, typer.Option(help="Imagery to draw on.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A PNG, PDF or SVG file; by default PROPOSAL's name with .errors.png.")
    ] = None,
    protocol: Annotated[str, typer.Option(help="See `roadbench protocols`.")] = "standard",
    pixel_size_m: options.PixelSize = None,
    frame: options.Frame = None,
    layer: options.Layer = None,
    where: options.Where = None,
    mask_values: options.MaskValues = None,
    threshold: options.Threshold = None,
    band: options.Band = None,
    window: options.Window = None,
) -> None:
    """Draw where a prediction is wrong: unmatched points, the worst routes, missed and false junctions."""
    from roadbench._utils.destinations import check_destination
    from roadbench.formats.map_alignment import ROLES
    from roadbench.formats.pairing import pair_files
    from roadbench.formats.raster import read_stated_coordinates
    from roadbench.formats.scaling import get_reading
    from roadbench.graph.reading import summarize_readings
    from roadbench.metrics.alignment import build_hints
    from roadbench.plotting.error_map import save_error_map
    from roadbench.runs.evaluation import resolve_protocols

    protocols = resolve_protocols([protocol], {}, pixel_size_m, options.parse_window(window))
    out = out or Path(f"{proposal.stem}.errors.png")
    check_destination(out, (truth, proposal, image), overwrite=True)
    has_grid = image is not None and read_stated_coordinates(image).transform is not None
    pairs = pair_files(
        truth, proposal, pixel_size_m=pixel_size_m, frame=frame, images=image if has_grid else None,
        options=options.parse_read_options(layer, where, mask_values, threshold, band), hints=build_hints(protocols),
    )  # fmt: skip
    if len(pairs.proposals) != 1:
        raise FormatError(f"show draws one tile, but {truth} and {proposal} have {len(pairs.proposals)} in common.")
    graphs = [loaders[tile_id]() for tile_id in pairs.proposals for loaders in (pairs.truths, pairs.proposals)]
    coordinates = {role: summarize_readings([get_reading(graph)]) for role, graph in zip(ROLES, graphs, strict=True)}
    pixels, scale_m = None, 1.0
    if image is not None:
        graphs, pixels, scale_m = _read_background(image, graphs, pixel_size_m, has_grid)
    save_error_map(out, graphs[0], graphs[1], protocols[0], pixels, scale_m)
    print(*format_coordinates(coordinates), sep="\n", file=sys.stderr)
    print(out)


def _read_background(
    image: Path, graphs: list["RoadGraph"], pixel_size_m: float | None, has_grid: bool
) -> tuple[list["RoadGraph"], "Pixels", float]:
    """Return `graphs` in the frame of `image`, its pixels, and their size in metres."""
    from roadbench.formats.raster import RasterReader, open_raster

    frame = next((graph.georeference for graph in graphs if graph.georeference), None)
    if frame is not None and not frame.is_tile_frame:
        raise FormatError(f"The graphs are in map coordinates, and {image} has no georeference. Use a GeoTIFF.")
    file_sizes_m = (graph.reading.pixel_size_m for graph in graphs if graph.reading)
    scale_m = pixel_size_m or next(filter(None, file_sizes_m), (1.0,))[0]
    source_scale_m = None if has_grid else scale_m
    with open_raster(image) as raster:
        scale_m *= max(max(RasterReader(raster, scale_m, source_scale_m).shape) / _MAX_IMAGE_SIDE_PX, 1)
        reader = RasterReader(raster, scale_m, source_scale_m)
        pixels = reader.read()[0]
    if frame is not None and reader.georeference is not None:
        graphs = [graph.to_frame(reader.georeference) for graph in graphs]
    return graphs, pixels, scale_m
