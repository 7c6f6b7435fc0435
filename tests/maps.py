"""Georeferenced maps for the tests of ``diff``, written without roadbench's own writers."""

import numpy as np
import pyogrio.raw
import rasterio
import shapely

from roadbench.graph import Georeference

FRAME = Georeference("EPSG:26986", (1, 0, 230_000, 0, -1, 900_000))


def write_map(path, lines, frame=FRAME):
    """Write `lines`, which are in `frame`, as OpenStreetMap XML, or as any format of GDAL in the frame's CRS."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != ".osm":
        shapes = [shapely.LineString(frame.to_crs(np.array(line, float), frame.crs)) for line in lines]
        pyogrio.raw.write(path, shapely.to_wkb(shapes), [], [], geometry_type="LineString", crs=frame.crs)
        return path
    node_ids, ways = {}, []
    for way_id, line in enumerate(lines, 1):
        ids = [node_ids.setdefault(tuple(xy), len(node_ids) + 1) for xy in frame.to_crs(np.array(line, float))]
        references = "".join(f'<nd ref="{node_id}"/>' for node_id in ids)
        ways.append(f'<way id="{way_id}">{references}<tag k="highway" v="residential"/></way>')
    nodes = [f'<node id="{node_id}" lon="{lon:.7f}" lat="{lat:.7f}"/>' for (lon, lat), node_id in node_ids.items()]
    path.write_text("\n".join(('<osm version="0.6">', *nodes, *ways, "</osm>")))
    return path


def write_geotiff(path, pixels, frame=FRAME):
    """Write (height, width) or (height, width, bands) `pixels`, one per unit of `frame`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    profile = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    profile |= {"crs": frame.crs, "transform": rasterio.Affine(*frame.transform), "dtype": bands.dtype}
    with rasterio.open(path, "w", **profile) as raster:
        raster.write(bands)
    return path


def delete_roads(lines, seed, fraction=0.1):
    """Return the kept and the deleted `lines`."""
    is_deleted = np.random.default_rng(seed).permutation(len(lines)) < fraction * len(lines)
    return ([line for line, flag in zip(lines, is_deleted, strict=True) if flag == side] for side in (False, True))


def measure_overlap_m(graph, lines, radius_m=0.1):
    """Return the length of `graph` that is within `radius_m` of `lines`, which are in `FRAME`."""
    area = shapely.MultiLineString(lines).buffer(radius_m)
    return shapely.MultiLineString(graph.to_frame(FRAME).to_linestrings()).intersection(area).length
