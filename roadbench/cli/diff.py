"""``roadbench diff``."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from roadbench.cli import options
from roadbench.cli.output import format_coordinates, print_table

_LENGTH_TITLES = {
    "missing": "Missing from the map",
    "unseen": "Mapped, but not seen",
    "prediction": "Predicted",
    "map": "Mapped",
    "map_outside": "Mapped outside the footprint, and not compared",
}
_FOOTPRINT_DESCRIPTIONS = {
    "recorded": "as recorded",
    "raster": "the raster's extent",
    "image": "the image's extent",
    "assumed": "assumed to be the convex hull of the predicted roads (--images gives the true one)",
}
_MIN_MATCHED_FRACTION = 0.1


def diff_files(
    map_path: Annotated[Path, typer.Argument(metavar="MAP", help="A graph file. For option prefixes it is the truth.")],
    predictions: Annotated[list[Path], typer.Argument(help="Graph files or masks, or directories of them.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .geojson, .gpkg or .osm file to write.")],
    min_length_m: Annotated[
        float, typer.Option("--min-length", metavar="METRES", help="Leave out shorter connected differences.")
    ] = 15.0,
    images: Annotated[Path | None, typer.Option(help="GeoTIFFs that define the tiles' pixels and bounds.")] = None,
    pixel_size_m: options.PixelSize = None,
    layer: options.Layer = None,
    where: options.Where = None,
    mask_values: options.MaskValues = None,
    threshold: options.Threshold = None,
    band: options.Band = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write the roads that are missing from a map, and its roads that were not seen."""
    from roadbench.metrics.map_difference import diff_map

    result = diff_map(
        map_path, predictions, out, min_length_m=min_length_m, images=images, pixel_size_m=pixel_size_m,
        options=options.parse_read_options(layer, where, mask_values, threshold, band), overwrite=overwrite,
    )  # fmt: skip
    lengths_m, sources, area_km2 = result.lengths_m, result.footprint_sources, result.footprint.area / 1e6
    if lengths_m["missing"] >= (1 - _MIN_MATCHED_FRACTION) * lengths_m["prediction"]:
        print(
            "Few or no predicted roads are on the map. Unless the area is unmapped, check the run's scores, and that "
            "both files are of one area and in the right coordinates.",
            file=sys.stderr,
        )
    descriptions = (
        _FOOTPRINT_DESCRIPTIONS[source] + f" for {count} of {sum(sources.values())} files" * (len(sources) > 1)
        for source, count in sources.items()
    )
    footprint_line = f"Footprint: {area_km2:,.3f} km2, {'; '.join(descriptions)}"
    if as_json:
        print(footprint_line, file=sys.stderr)
        footprint = {"area_km2": area_km2, "sources": sources}
        metadata = {"footprint": footprint, "coordinates": result.coordinates, "out": str(out)}
        print(json.dumps({"lengths_m": lengths_m, **metadata}))
        return
    rows = [(title, f"{lengths_m[name] / 1000:,.3f}") for name, title in _LENGTH_TITLES.items()]
    print_table(("Roads", "km"), rows, notes=[footprint_line, *format_coordinates(result.coordinates)], numeric=[1])
    print(f"The differences are in {out}.", file=sys.stderr)
