"""Measure PaLiS's round-trip APLS, and the time of its decoders and of sample generation on one core."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import measure_cpu_time, pin_to_one_core
from roadbench import read_graph
from roadbench.formats import graph_files
from roadbench.learning.data import Batches
from roadbench.methods.palis import decode, encode
from roadbench.methods.palis.losses import make_labels
from roadbench.methods.palis.paper_decoder import decode_algorithm_1
from roadbench.methods.palis.settings import PalisSettings
from roadbench.metrics import apls
from roadbench.plugin import Tile

CITY_SHAPE_PX, TILE_SHAPE_PX = (2048, 2048), (400, 400)


def main() -> None:
    """Print the measurements."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("city", type=Path, help="the graph of a 2048 px tile")
    parser.add_argument("tiles", type=Path, help="a directory of graphs of 400 px tiles")
    options = parser.parse_args()
    pin_to_one_core()
    city, tiles = read_graph(options.city), [read_graph(path) for path in graph_files(options.tiles).values()]
    patches = encode(city, CITY_SHAPE_PX)
    for name, decoder in (("default decoder", decode), ("Algorithm 1", decode_algorithm_1)):
        mean_apls = np.mean([apls(tile, decoder(encode(tile, TILE_SHAPE_PX))).score for tile in tiles])
        city_apls, decode_s = apls(city, decoder(patches)).score, measure_cpu_time(partial(decoder, patches))
        print(
            f"{name}: round-trip APLS {mean_apls:.4f} on {len(tiles)} tiles and {city_apls:.4f} on the city, "
            f"which takes {1000 * decode_s:.0f} ms"
        )
    rng = np.random.default_rng(0)
    settings = PalisSettings(crop_px=512, free_rotation=1.0)
    tile = Tile("city", rng.integers(256, size=(*CITY_SHAPE_PX, 3), dtype=np.uint8), city)
    batches = Batches([tile], settings, partial(make_labels, settings), seed=0)
    sample_s = measure_cpu_time(partial(batches.sample, rng), repeats=200)
    print(f"a randomly rotated {settings.crop_px} px sample with its labels: {1000 * sample_s:.2f} ms")


if __name__ == "__main__":
    main()
