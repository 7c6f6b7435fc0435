import json
import pickle
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from roadbench import runs, write_graph
from roadbench.errors import FormatError
from roadbench.formats import read_graphs
from roadbench.formats.pairing import pair_files
from roadbench.formats.registry import LazyGraph
from roadbench.leaderboard import standings
from tests.chips import ROADS, write_chip
from tests.formats.helpers import FRAME_TRANSFORMS, SPACENET_TILES, UTM_FRAME, parse_apls, parse_output
from tests.graphs import CROSSROADS
from tests.rasters import UTM, write_tiff
from tests.shared import DATA_DIRECTORY, needs_shared


@pytest.fixture
def read_counts(monkeypatch):
    """Count the reads of each graph file."""
    counts = Counter()

    read_source = LazyGraph.read_source

    def read_and_count(graph):
        counts[graph.path] += 1
        return read_source(graph)

    monkeypatch.setattr(LazyGraph, "read_source", read_and_count)
    return counts


def write_tiles(directory, tile_count, truth=CROSSROADS, proposal=CROSSROADS):
    """Write identical tiles, and return the truth and proposal directories."""
    for index in range(tile_count):
        write_graph(truth, directory / f"truth/{index}.json")
        write_graph(proposal, directory / f"proposal/{index}.json")
    return directory / "truth", directory / "proposal"


def load_all_graphs(pairs):
    return [load_graph() for loaders in (pairs.truths, pairs.proposals) for load_graph in loaders.values()]


@pytest.mark.parametrize("tile_count", [1, 40])
def test_each_graph_is_read_once_even_after_pickling(tmp_path, read_counts, tile_count):
    directories = write_tiles(tmp_path, tile_count, proposal=FRAME_TRANSFORMS["flipped=400"](CROSSROADS))
    pairs = pickle.loads(pickle.dumps(pair_files(*directories, frame="flipped=400")))
    assert 0 < len(read_counts) <= 2 * 16
    assert load_all_graphs(pairs) == [CROSSROADS] * 2 * tile_count
    assert list(read_counts.values()) == [1] * 2 * tile_count


def test_graphs_georeferenced_by_an_image_are_read_once(tmp_path, read_counts):
    directories = write_tiles(tmp_path, 1, truth=CROSSROADS.to_frame(UTM_FRAME))
    image = write_tiff(tmp_path / "image.tif", np.zeros((200, 200), np.uint8), **UTM)
    truth, proposal = load_all_graphs(pair_files(*directories, images=image))
    np.testing.assert_allclose(proposal.to_frame(truth.georeference).nodes, truth.nodes, atol=1e-6)
    assert list(read_counts.values()) == [1, 1]


def test_large_cached_graph_is_not_pickled(tmp_path, read_counts, monkeypatch):
    monkeypatch.setattr("roadbench.formats.tile_loading._MAX_PICKLED_GRAPH_BYTES", CROSSROADS.nodes.nbytes)
    pairs = pair_files(*write_tiles(tmp_path, 1))
    assert load_all_graphs(pairs) == [CROSSROADS] * 2
    assert list(read_counts.values()) == [1, 1]
    assert load_all_graphs(pickle.loads(pickle.dumps(pairs))) == [CROSSROADS] * 2
    assert list(read_counts.values()) == [2, 2]


@pytest.mark.parametrize(("name", "message"), [("missing", "does not exist"), ("truth/0.json", "there are 2 tiles")])
def test_invalid_images_path_is_rejected(tmp_path, name, message):
    with pytest.raises(FormatError, match=message):
        pair_files(*write_tiles(tmp_path, 2), images=tmp_path / name)


def test_imported_run_records_missing_tiles(evaluate_spacenet, tmp_path):
    write_graph(SPACENET_TILES["AOI_2_Vegas_0"], tmp_path / "out/AOI_2_Vegas_0.p")
    assert parse_apls(evaluate_spacenet("out --missing empty --out run --name External")) == pytest.approx(1 / 3)
    record = runs.read_record("run")
    assert (record.imported.missing, record.cost, record.dataset.subset) == (list(SPACENET_TILES)[1:], None, True)
    table = standings("run", "stored").table
    assert table[["protocol", "method", "status", "missing"]].to_numpy().tolist() == [
        [protocol, "External", "imported", 2] for protocol in ("standard", "spacenet")
    ]


def test_imported_run_with_imagery_is_ranked_with_trained_runs(roadbench, tmp_path):
    for chip_number in (1, 2, 3):
        write_chip(tmp_path / "data", "new", chip_number)
    splits = {"train": ["AOI_2_Vegas_1", "AOI_2_Vegas_2"], "test": ["AOI_2_Vegas_3"]}
    (tmp_path / "data/data_split.json").write_text(json.dumps(splits))
    write_graph(ROADS, tmp_path / "out/AOI_2_Vegas_3.json")
    assert roadbench("evaluate spacenet out --data-dir data --out runs/imported").code == 0
    assert roadbench("run --method ridge --dataset spacenet --data-dir data --device cpu").code == 0
    ranking = standings("runs")
    assert len(ranking.boards) == 1
    assert ranking.table["status"].tolist() == ["imported", "measured"]


@needs_shared
def test_gld_road_predictions_score_as_expected(roadbench, tmp_path):
    predictions = DATA_DIRECTORY / "gld-road-predictions/spacenet"
    options = [
        "--data-dir",
        DATA_DIRECTORY / "spacenet3-truth",
        "--split-file",
        DATA_DIRECTORY / "splits/spacenet/data_split.json",
    ]
    output = parse_output(roadbench("evaluate spacenet --json", predictions, *options))
    standard, spacenet = (summary["scores"] for summary in output["protocols"])
    assert (output["tiles"], output["subset"]) == (382, False)
    scores = (standard["apls"], spacenet["apls"], spacenet["topo_f1"])
    assert scores == pytest.approx((0.5616, 0.72513, 0.80164), abs=0.003)
    for tile_id, graph in read_graphs(predictions).items():
        write_graph(FRAME_TRANSFORMS["flipped=400"](graph), tmp_path / f"flipped/{tile_id}.p")
    result = roadbench("evaluate spacenet flipped", *options)
    assert (result.code, "--frame flipped=400 to apply" in result.err) == (1, True)


@needs_shared
def test_challenge_csv_is_scored_against_geojson(roadbench):
    root = DATA_DIRECTORY / "spacenet3-apls-samples/gt_json_prop_wkt"
    truth, proposal = root / "ground_truth_randomized", root / "proposal/sn3_sample_submission_albu.csv"
    assert 0.5 < parse_apls(roadbench("evaluate --json", truth, proposal)) < 1


@needs_shared
def test_spacenet_geojson_labels_match_csv_labels(roadbench, tmp_path):
    scores = []
    for city in (DATA_DIRECTORY / "spacenet3-sample/SpaceNet_Roads_Sample").glob("AOI_*"):
        result = roadbench("evaluate --per-tile tiles.csv", city / "geojson/spacenetroads", city / "summaryData")
        assert result.code == 0, result.err
        scores += [float(line.split(",")[1]) for line in (tmp_path / "tiles.csv").read_text().splitlines()[1:]]
    assert len(scores) == 30
    assert min(scores) > 0.99


@pytest.mark.parametrize("tile_count", [2, 20])  # The faint tile is among the sampled tiles, or is not.
def test_faint_tile_among_8_bit_probability_maps_has_no_road(tmp_path, tile_count):
    mask = CROSSROADS.to_mask((200, 200), width_px=7)
    for index in range(tile_count):
        write_graph(CROSSROADS, tmp_path / f"truth/t{index:02}.json")
        values = mask if index == 1 else 230 * gaussian_filter(mask.astype(float), 3)
        (tmp_path / "proposal").mkdir(exist_ok=True)
        Image.fromarray(values.astype(np.uint8)).save(tmp_path / f"proposal/t{index:02}.png")
    proposals = pair_files(tmp_path / "truth", tmp_path / "proposal").proposals
    assert (proposals["t00"]().is_empty, proposals["t01"]().is_empty) == (False, True)
