import pytest

from roadbench import write_graph
from roadbench.errors import FormatError
from roadbench.formats import write_csv
from roadbench.formats.layouts import find_predictions
from roadbench.formats.pairing import pair_files
from tests.formats.helpers import FRAME_TRANSFORMS, SPACENET_TILES, parse_apls
from tests.graphs import CROSSROADS


@pytest.mark.parametrize(
    ("project", "path_template", "frame"),
    [
        ("SAM-Road", "graph/{}.p", "flipped=400"),
        ("RNGDet++", "test/graph/{}.p", "as-is"),
        ("RNGDet++", "test/graph/{}_crop.p", "cropped"),
        ("Sat2Graph", "outputs/{}_output_graph_0.05_0.05_snap_graph.p", "cropped"),
        ("DeH4R", "decode_result/{}_graph_with_tracing.p", "flipped=400"),
        ("CRESI", "solution.csv", "chip-pixels"),
    ],
)
def test_known_layout_determines_project_and_frame(evaluate_spacenet, tmp_path, project, path_template, frame):
    (tmp_path / "out/mask").mkdir(parents=True)
    graphs = {tile_id: FRAME_TRANSFORMS[frame](graph) for tile_id, graph in SPACENET_TILES.items()}
    if project == "CRESI":
        graphs = {f"SN3_roads_train_{tile_id.replace('s_', 's_PS-RGB_img')}": graphs[tile_id] for tile_id in graphs}
        write_csv(graphs, tmp_path / "out" / path_template)
    else:
        for tile_id, graph in graphs.items():
            write_graph(graph, tmp_path / "out" / path_template.format(tile_id))
    result = evaluate_spacenet("out")
    assert parse_apls(result) == pytest.approx(1)
    assert project in result.err


def test_ambiguous_tile_ids_are_rejected(tmp_path):
    for name in ("truth/8.json", "out/region_8.json", "out/8_sat.json"):
        write_graph(CROSSROADS, tmp_path / name)
    with pytest.raises(FormatError, match="match tile '8'"):
        pair_files(tmp_path / "truth", tmp_path / "out")


@pytest.mark.parametrize("directory", ["", "graphs", "graphs/epoch_12", "graphs/epoch_12/graphs_junc"])
def test_vecroad_layout_is_graphs_junc_of_any_checkpoint(tmp_path, directory):
    for name in ("graphs_junc/la", "graphs_junc/except_la", "post/la"):
        write_graph(CROSSROADS, tmp_path / f"graphs/epoch_12/{name}.graph")
    predictions = find_predictions(tmp_path / directory, None)
    paths = {tile_id: graph.path for tile_id, graph in predictions.graphs.items()}
    assert (predictions.project, paths) == ("VecRoad", {"la": tmp_path / "graphs/epoch_12/graphs_junc/la.graph"})


def test_several_vecroad_checkpoints_are_rejected(tmp_path):
    for checkpoint in ("a", "b"):
        write_graph(CROSSROADS, tmp_path / f"graphs/{checkpoint}/graphs_junc/la.graph")
    with pytest.raises(FormatError, match=r"several checkpoints: .*a.graphs_junc, .*b.graphs_junc"):
        find_predictions(tmp_path, None)
