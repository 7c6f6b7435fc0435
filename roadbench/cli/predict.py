"""``roadbench predict``."""

from pathlib import Path
from typing import Annotated

import typer

from roadbench.cli import options


def predict_images(
    run: Annotated[str, typer.Argument(help="A run's directory, or a published checkpoint with --method.")],
    images: Annotated[list[Path], typer.Argument(help="GeoTIFF, PNG or JPEG files of any size.")],
    out: Annotated[Path, typer.Option(help="The directory for NAME.FORMAT and NAME.overlay.jpg.")],
    output_format: Annotated[str, typer.Option("--format", help="geojson, gpkg or osm.")] = "geojson",
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Also write the road probability, as NAME.probabilities.tif.")
    ] = False,
    pixel_size_m: Annotated[
        float | None,
        typer.Option(
            "--pixel-size", metavar="METRES", help="The images' scale; by default their georeference's, or 1."
        ),
    ] = None,
    bands: Annotated[str | None, typer.Option(metavar="R,G,B", help="The colour bands, 1-based.")] = None,
    assignments: options.Set = None,
    device: options.Device = "auto",
    method: Annotated[
        str | None, typer.Option(help="A checkpoint's method, or FILE.py:Class if the run's method is not installed.")
    ] = None,
    jobs: Annotated[int, typer.Option(help="Use this many processes, which take the GPUs in turn.")] = 1,
    scheduler: options.Scheduler = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Map the roads in your own imagery with a trained run."""
    from roadbench import runs

    band_indices = None if bands is None else [int(band) for band in options.parse_numbers(bands, "--bands", 3)]
    settings = options.parse_settings(assignments)
    for path in runs.predict(
        run,
        images,
        out,
        format=output_format,
        probabilities=probabilities,
        pixel_size_m=pixel_size_m,
        bands=band_indices,
        method=method,
        settings=settings,
        device=device,
        jobs=jobs,
        scheduler=scheduler,
        overwrite=overwrite,
    ):
        print(path)
