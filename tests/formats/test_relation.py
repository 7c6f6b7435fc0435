"""How the coordinates of a truth and a proposal are related."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roadbench import RoadGraph, read_graph, write_graph
from roadbench.errors import FormatError, GraphError, RoadbenchError
from roadbench.formats.pairing import GroundTruth, pair_files
from roadbench.metrics import apls, evaluate, get_protocol
from tests.formats.encodings import (
    FEET_CRS,
    SIDE_M,
    TILE_FRAME,
    UTM_CRS,
    build_network,
    generate_network,
    list_encodings,
    project,
    swap_axes,
    write_mask,
    write_plain,
)
from tests.graphs import make_graph, seeds

NETWORK = generate_network(0)
SHIFTED = NETWORK.transformed(offset=30)
ENCODINGS = list_encodings()
RELATED_KINDS = [{"map", "tile"}, {"tile", "metres", "world"}, {"1 px", "metres"}, {"0.5 px"}, {"utm"}]
"""Files of the kinds in one set state enough to be related."""


def load_pair(*arguments, **options):
    pairs = pair_files(*arguments, **options)
    (tile_id,) = pairs.proposals
    return pairs.truths[tile_id](), pairs.proposals[tile_id]()


def check_encodings(seed, first, second):
    with tempfile.TemporaryDirectory() as directory:
        paths = [
            Path(directory, role, f"tile{Path(item.name).suffix}")
            for role, item in zip("tp", (first, second), strict=True)
        ]
        for encoding, path in zip((first, second), paths, strict=True):
            encoding.write(path, generate_network(seed))
        kinds = {first.kind, second.kind}
        has_equal_grids = first.is_mask and second.is_mask and first.name[0] == second.name[0]
        try:
            truth, proposal = load_pair(*paths)
        except RoadbenchError:
            assert not has_equal_grids
            assert not any(kinds <= related for related in RELATED_KINDS)
            return
    assert apls(truth, proposal).score > (0.95 if first.is_mask or second.is_mask else 0.995)
    if kinds & {"map", "tile", "world", "metres"}:
        assert truth.length_m == pytest.approx(generate_network(seed).length_m, rel=0.02)


@settings(max_examples=120)
@given(seed=seeds, first=st.sampled_from(ENCODINGS), second=st.sampled_from(ENCODINGS))
def test_one_network_in_any_two_encodings_scores_one_or_is_refused(seed, first, second):
    check_encodings(seed, first, second)


@pytest.mark.parametrize("convert", [project, lambda graph: project(graph).transformed(offset=(360, 0))])
def test_degrees_in_memory_are_projected(convert):
    assert apls(convert(NETWORK), convert(NETWORK)).score == 1
    assert apls(convert(NETWORK), convert(SHIFTED)).score < 0.01
    road = make_graph([(0, 0), (200, 0)])
    assert apls(convert(road), convert(road.transformed(offset=30))).score == 0
    with pytest.raises(GraphError, match=r"map coordinates.*longitude and latitude"):
        apls(NETWORK, convert(NETWORK))


def test_small_graphs_in_metres_are_not_degrees():
    for scale in (1e-4, 1e-2):
        assert apls(NETWORK.transformed(scale), NETWORK.transformed(scale, 0.01)).truth_to_proposal.unmatched.size == 0
    speck = make_graph([(50, 60), (50.01, 60)])
    assert apls(NETWORK, speck).score == 0


def test_networkx_crs_is_applied():
    in_feet, in_utm = (build_network(project(NETWORK, crs), crs) for crs in (FEET_CRS, UTM_CRS))
    for proposal in (in_utm, build_network(project(NETWORK), {"init": "epsg:4326"}), NETWORK.to_frame(TILE_FRAME)):
        assert apls(in_feet, proposal).score > 0.999
    assert apls(in_utm, project(NETWORK, UTM_CRS)).score > 0.999
    two_metres_off = project(NETWORK.transformed(offset=2), FEET_CRS)
    assert apls(in_feet, build_network(two_metres_off, FEET_CRS)).score > 0.95


def test_swapped_axes_follow_the_file_with_a_crs(tmp_path):
    proposal = write_plain(tmp_path / "p.json", swap_axes(project(NETWORK)))
    assert apls(*load_pair(write_plain(tmp_path / "t.gpkg", project(NETWORK), "EPSG:4326"), proposal)).score > 0.999
    truth = write_plain(tmp_path / "t.json", project(NETWORK))
    with pytest.raises(GraphError, match="--frame transposed"):
        load_pair(truth, proposal)
    assert apls(*load_pair(truth, proposal, frame="transposed")).score > 0.999


def test_normalized_coordinates_need_a_pixel_size(tmp_path):
    paths = [write_plain(tmp_path / f"{name}.json", NETWORK.transformed(1 / SIDE_M)) for name in "tp"]
    with pytest.raises(GraphError, match="fractions of the tile"):
        load_pair(*paths)
    assert load_pair(*paths, pixel_size_m=SIDE_M)[0].length_m == pytest.approx(NETWORK.length_m)


def test_graphs_from_read_graph_are_related_like_their_files(tmp_path):
    truth = write_mask(tmp_path / "t.tif", NETWORK, 0.5, UTM_CRS)
    proposal = write_mask(tmp_path / "p.png", NETWORK, 0.5)
    assert apls(read_graph(truth), read_graph(proposal)).score > 0.97
    with pytest.raises(GraphError, match=r"480 x 480 px.*240 x 240 px.*--frame scaled=2"):
        apls(read_graph(proposal), read_graph(small := write_mask(tmp_path / "small.png", NETWORK)))
    assert apls(*load_pair(proposal, small, frame="scaled=2")).score > 0.95


@pytest.mark.parametrize("suffix", [".graph", ".json", ".csv"])
def test_vecroad_agrees_in_memory_and_from_files(tmp_path, suffix):
    graphs = NETWORK, NETWORK.transformed(offset=(9, 0))  # 15 px, beyond the snap radius of 12.9 px.
    expected = apls(*graphs, "vecroad", pixel_size_m=0.6).score
    assert expected < apls(*graphs, "vecroad").score
    own_paths = [tmp_path / f"own-{index}{suffix}" for index in range(2)]
    for graph, path in zip(graphs, own_paths, strict=True):
        write_graph(graph, path)
    pixel_paths = [write_plain(tmp_path / f"{index}{suffix}", graphs[index].transformed(1 / 0.6)) for index in range(2)]
    for truth, proposal in (own_paths, pixel_paths):
        from_files = evaluate({"a": truth}, {"a": proposal}, "vecroad", pixel_size_m=0.6).rows["a"]["apls"]
        in_memory = apls(read_graph(truth), read_graph(proposal), "vecroad", pixel_size_m=0.6).score
        assert (from_files, in_memory) == pytest.approx((expected, expected))
    if suffix != ".json":  # A protocol's own pixel size applies to the formats that are in pixels.
        protocol = get_protocol("vecroad", pixel_size_m=0.6)
        assert evaluate({"a": truth}, {"a": proposal}, protocol).rows["a"]["apls"] == pytest.approx(expected)


@pytest.mark.parametrize("suffix", [".geojson", ".json", ".csv", ".p", ".graph", ".gpkg", ".graphml"])
def test_output_in_metres_is_not_scaled_again(tmp_path, suffix):
    truth, proposal = write_mask(tmp_path / "t.png", NETWORK, 0.5), tmp_path / f"p{suffix}"
    write_graph(NETWORK, proposal)
    assert apls(*load_pair(truth, proposal, pixel_size_m=0.5)).score > 0.97
    with pytest.raises(FormatError, match=r"truth states no scale, and seems to be at 0\.5"):
        load_pair(truth, proposal)


def test_images_define_the_tile_of_two_georeferenced_files(tmp_path):
    city = make_graph(*NETWORK.segments, [(900, 0), (900, 800)])
    truth, proposal = (
        write_plain(tmp_path / name, project(graph)) for name, graph in (("t.geojson", city), ("p.geojson", NETWORK))
    )
    graphs = load_pair(truth, proposal, images=write_mask(tmp_path / "image.tif", NETWORK, 0.5, UTM_CRS))
    assert apls(*graphs).score > 0.999
    assert apls(NETWORK, graphs[1].transformed()).score > 0.99
    assert "clipped to the image" in graphs[0].reading.description


@pytest.mark.parametrize("convert", [project, lambda graph: graph.transformed(2)])
def test_images_relate_predictions_to_a_dataset(tmp_path, convert):
    dataset = GroundTruth({"a": lambda: NETWORK.transformed(400 / SIDE_M)}, side_px=400)
    write_mask(tmp_path / "images/a.tif", NETWORK, 0.5, UTM_CRS)
    write_plain(tmp_path / "out/a.geojson", convert(NETWORK))
    assert apls(*load_pair(dataset, tmp_path / "out", images=tmp_path / "images")).score > 0.999
    with pytest.raises(RoadbenchError):
        load_pair(dataset, tmp_path / "out")


def test_proposal_is_clipped_with_the_truth_of_a_dataset(tmp_path):
    published = make_graph([(0, 50), (300, 50)])
    clipped = make_graph([(0, 50), (100, 50)])
    write_plain(tmp_path / "a.p", published)
    pairs = pair_files(
        GroundTruth({"a": lambda: clipped}, side_px=100, unclipped_graphs={"a": lambda: published}), tmp_path
    )
    lengths_m = [
        loaders["a"]().length_m for item in (pairs, pairs.unclipped) for loaders in (item.truths, item.proposals)
    ]
    np.testing.assert_allclose(lengths_m, [100, 100, 300, 300])


def test_empty_side_is_related_to_anything(tmp_path):
    truth = write_plain(tmp_path / "t.geojson", project(NETWORK))
    write_graph(RoadGraph(), tmp_path / "p.json")
    assert apls(*load_pair(truth, tmp_path / "p.json")).score == 0
