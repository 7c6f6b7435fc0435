"""One synthetic road network, written in every format and unit as other programs would write it."""

import json
import pickle
from dataclasses import dataclass
from functools import partial

import networkx as nx
import numpy as np
import pyogrio.raw
import rasterio
import shapely
from PIL import Image

from roadbench import RoadGraph, write_graph
from roadbench.graph import Georeference
from tests.graphs import make_graph
from tests.rasters import write_tiff

SIDE_M = 240
UTM_CRS, FEET_CRS = "EPSG:32619", "EPSG:2249"
TILE_FRAME = Georeference(UTM_CRS, (1, 0, 330000, 0, -1, 4690000))


def generate_network(seed):
    """Return three roads from border to border of the tile, with no symmetry."""
    x, y, z = np.random.default_rng(seed).integers((50, 50, 160), (90, 90, 190))
    return make_graph(
        [(0, y), (x, y), (z, y), (SIDE_M, y)], [(x, 0), (x, y), (x, z), (x, SIDE_M)], [(x, z), (SIDE_M, z)]
    )


def write_plain(path, graph, crs=None):
    """Write the numbers in `graph` with no metadata but `crs`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nodes, edges, lines = graph.nodes.tolist(), graph.edges.tolist(), shapely.linestrings(graph.segments)
    match path.suffix:
        case ".json":
            path.write_text(json.dumps({"nodes": nodes, "edges": edges}))
        case ".geojson":
            features = [{"type": "Feature", "properties": {}, "geometry": line.__geo_interface__} for line in lines]
            members = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
            path.write_text(json.dumps({"type": "FeatureCollection", "features": features, **members}))
        case ".graph":
            path.write_text("".join(f"{a} {b}\n" if a is not None else "\n" for a, b in (*nodes, (None, None), *edges)))
        case ".p":
            adjacency = nx.to_dict_of_lists(
                nx.Graph([(tuple(a), tuple(b)) for a, b in graph.segments[..., ::-1].tolist()])
            )
            path.write_bytes(pickle.dumps(adjacency))
        case ".csv":
            path.write_text("ImageId,WKT_Pix\n" + "".join(f'tile,"{line.wkt}"\n' for line in lines))
        case ".graphml":
            nx.write_graphml(build_network(graph, crs), path)
        case _:
            pyogrio.raw.write(str(path), shapely.to_wkb(lines), [], [], geometry_type="LineString", crs=crs)
    return path


def build_network(graph, crs=None):
    network = nx.Graph(**({"crs": crs} if crs else {}))
    network.add_nodes_from((index, {"x": x, "y": y}) for index, (x, y) in enumerate(graph.nodes.tolist()))
    network.add_edges_from(graph.edges.tolist())
    return network


def project(graph, crs="OGC:CRS84"):
    """Return the coordinates of `graph` in `crs`, without a georeference."""
    return RoadGraph(TILE_FRAME.to_crs(graph.nodes, crs), graph.edges)


def swap_axes(graph):
    return RoadGraph(graph.nodes[:, ::-1], graph.edges)


def write_mask(path, graph, pixel_size_m=1.0, crs=None, has_transform=False):
    """Rasterize `graph` with 6 m roads. A PNG's transform is a world file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    side_px = round(SIDE_M / pixel_size_m)
    mask = graph.to_mask((side_px, side_px), width_px=6 / pixel_size_m, pixel_size_m=pixel_size_m) * np.uint8(255)
    transform = rasterio.Affine(*TILE_FRAME.transform) @ rasterio.Affine.scale(pixel_size_m)
    if path.suffix == ".tif":
        return write_tiff(path, mask, crs=crs, transform=transform)
    Image.fromarray(mask).save(path)
    if has_transform:
        centre_x, centre_y = transform @ (0.5, 0.5)
        path.with_suffix(".pgw").write_text(f"{pixel_size_m}\n0\n0\n{-pixel_size_m}\n{centre_x}\n{centre_y}\n")
    return path


def write_own(path, graph, frame=None):
    write_graph(graph if frame is None else graph.to_frame(frame), path, shape=(SIDE_M, SIDE_M))


@dataclass(frozen=True)
class Encoding:
    """A way to store the network.

    `kind` is what the file states: ``map`` (a CRS or degrees), ``tile`` (a CRS and the tile's corner), ``world`` (a
    transform without a CRS), ``metres``, or else only the numbers' system, such as ``0.5 px``.
    """

    name: str
    kind: str
    write: object

    def __repr__(self):
        return self.name

    @property
    def is_mask(self):
        return self.name.endswith((".png", ".tif"))


def list_encodings():
    def encode_plain(name, kind, convert, suffixes, crs=None):
        def write(path, graph):
            write_plain(path, convert(graph), crs)

        return [Encoding(name + suffix, kind, write) for suffix in suffixes]

    plain, with_crs = (".json", ".geojson", ".graph", ".p", ".csv", ".graphml"), (".geojson", ".graphml", ".gpkg")
    own = (*plain, ".gpkg", ".png", ".tif")
    return [
        *encode_plain("lon-lat", "map", project, plain),
        *encode_plain("lon-360", "map", lambda graph: project(graph).transformed(offset=(360, 0)), plain),
        *encode_plain("lat-lon", "swapped", lambda graph: swap_axes(project(graph)), plain),
        *(
            encoding
            for crs in ("EPSG:4326", UTM_CRS, FEET_CRS, "EPSG:3857")
            for encoding in encode_plain(crs[5:], "map", partial(project, crs=crs), (*with_crs, ".shp", ".fgb"), crs)
        ),
        *encode_plain("utm-numbers", "utm", partial(project, crs=UTM_CRS), plain),
        *encode_plain("1-px", "1 px", lambda graph: graph, plain),
        *encode_plain("half-px", "0.5 px", lambda graph: graph.transformed(2), plain),
        *encode_plain("minus-row", "0.5 px", lambda graph: graph.transformed((2, -2)), plain),
        *encode_plain("false-crs", "0.5 px", lambda graph: graph.transformed(2), with_crs, "EPSG:4326"),
        *(Encoding(f"own{suffix}", "metres", write_own) for suffix in own),
        *(Encoding(f"own-tile{suffix}", "tile", partial(write_own, frame=TILE_FRAME)) for suffix in own),
        Encoding("1-px.png", "1 px", write_mask),
        Encoding("half-px.png", "0.5 px", partial(write_mask, pixel_size_m=0.5)),
        Encoding("half-world.png", "world", partial(write_mask, pixel_size_m=0.5, has_transform=True)),
        Encoding("1-world.tif", "world", write_mask),
        Encoding("half-geo.tif", "tile", partial(write_mask, pixel_size_m=0.5, crs=UTM_CRS)),
        Encoding("1-geo.tif", "tile", partial(write_mask, crs=UTM_CRS)),
    ]  # fmt: skip
