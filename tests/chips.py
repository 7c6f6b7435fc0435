"""Synthetic SpaceNet chips in the real layouts."""

import numpy as np
import rasterio

from roadbench import write_graph
from roadbench.graph import Georeference
from tests.graphs import make_graph
from tests.rasters import write_tiff

ROADS = make_graph([(0, 80), (300, 80), (400, 80)], [(300, 80), (300, 400)])
SPAN_DEG = 1300 * 2.7e-6


def write_chip(root, layout, number, west=-115):
    """Write a chip with red roads at a fifth of the real size. `layout` is "new", "old" or "pan_mul"."""

    def write_image(path, side_px, band_count, red_band):
        is_road = ROADS.to_mask((side_px, side_px), width_px=side_px / 30, pixel_size_m=400 / side_px)
        values = np.random.default_rng(number).integers(200, 260, (side_px, side_px, band_count)).astype(np.uint16)
        values[is_road, red_band] += 600
        write_tiff(
            root / path,
            values,
            crs="EPSG:4326",
            transform=rasterio.Affine(SPAN_DEG / side_px, 0, west, 0, -SPAN_DEG / side_px, 36),
        )

    if layout == "new":
        write_image(f"AOI_2_Vegas/PS-RGB/SN3_roads_train_AOI_2_Vegas_PS-RGB_img{number}.tif", 260, 3, 0)
        label_path = f"AOI_2_Vegas/geojson_roads/SN3_roads_train_AOI_2_Vegas_geojson_roads_img{number}.geojson"
    else:
        label_path = f"AOI_2_Vegas_Roads_Train/geojson/spacenetroads/spacenetroads_AOI_2_Vegas_img{number}.geojson"
        products = {"RGB-PanSharpen": (260, 3, 0)} if layout == "old" else {"PAN": (260, 1, 0), "MUL": (65, 8, 4)}
        for product, dimensions in products.items():
            write_image(f"AOI_2_Vegas_Roads_Train/{product}/{product}_AOI_2_Vegas_img{number}.tif", *dimensions)
    write_graph(
        ROADS.to_frame(Georeference("EPSG:4326", (SPAN_DEG / 400, 0, west, 0, -SPAN_DEG / 400, 36))), root / label_path
    )
