import json

import pytest

from roadbench import RoadGraph
from roadbench.errors import DatasetError
from tests.datasets.synthetic import (
    ROADS,
    create_dataset,
    get_tile_ids,
    write_adjacency_pickle,
    write_image,
    write_region,
)


def test_cityscale_splits_by_number_and_trains_on_refined_graphs(tmp_path):
    for number in (0, 8, 9, 18, 21):
        write_region(tmp_path / "data/20cities", number)
        write_adjacency_pickle(
            tmp_path / f"data/20cities/region_{number}_refine_gt_graph.p", ROADS.transformed(offset=1)
        )
    splits = create_dataset("cityscale").load(tmp_path)
    assert (get_tile_ids(splits), splits.subset) == ([["0", "21"], ["18"], ["8", "9"]], True)
    assert (splits.test[0].graph, splits.train[0].unclipped_graph) == (ROADS, ROADS.transformed(offset=1))


def test_cityscale_labels_suffice_for_scoring_but_not_training(tmp_path):
    write_adjacency_pickle(tmp_path / "region_8_graph_gt.pickle")
    assert create_dataset("cityscale").load_ground_truth(tmp_path).graphs["8"]() == ROADS
    with pytest.raises(DatasetError, match=r"train split.*non-commercial"):
        create_dataset("cityscale").load(tmp_path)


def test_spacenet_sat2graph_flips_graphs_upright(tmp_path):
    for chip in ("AOI_2_Vegas_1", "AOI_3_Paris_2"):
        write_image(tmp_path / f"RGB_1.0_meter/{chip}__rgb.png", 400)
        write_adjacency_pickle(tmp_path / f"RGB_1.0_meter/{chip}__gt_graph.p", ROADS.transformed((1, -1), (0, 400)))
    (tmp_path / "data_split.json").write_text(json.dumps({"train": ["AOI_2_Vegas_1"], "test": ["AOI_3_Paris_2"]}))
    (tile,) = create_dataset("spacenet-sat2graph").load(tmp_path / "RGB_1.0_meter").test
    assert (tile.graph, create_dataset("spacenet-sat2graph").city(tile.id)) == (ROADS, "Paris")


def test_globalscale_excludes_test_images_from_training(tmp_path):
    for number, seed in ((0, 0), (1, 3), (2375, 2), (2714, 3)):
        write_region(tmp_path / "train", number, seed)
    write_region(tmp_path / "in-domain-test", 0, 3)
    write_region(tmp_path / "in-domain-test", 1, 4)
    write_region(tmp_path / "out_of_domain", 5, 5)
    splits = create_dataset("globalscale").load(tmp_path)
    assert get_tile_ids(splits) == [["0"], ["2375"], ["2714", "2715"]]
    assert "1 tiles that repeat a test image" in splits.notes[-1]
    assert get_tile_ids(create_dataset("globalscale", test_set="out-of-domain").load(tmp_path))[2] == ["5"]


def test_labels_are_clipped_to_the_image_but_kept_for_other_protocols(tmp_path):
    for number in (0, 8):
        write_region(tmp_path, number)
    write_adjacency_pickle(tmp_path / "region_8_graph_gt.pickle", published := ROADS.transformed(offset=(-20, 20)))
    (tile,), truth = (
        create_dataset("cityscale").load(tmp_path).test,
        create_dataset("cityscale").load_ground_truth(tmp_path),
    )
    assert tile.unclipped_graph == truth.unclipped_graphs["8"]() == published
    assert tile.graph == truth.graphs["8"]()
    assert tile.graph.length_m == pytest.approx(published.length_m - 40)


def test_out_of_domain_download_is_not_cityscale(tmp_path):
    write_region(directory := tmp_path / "global_scale_out_of_domain/all", 8)
    with pytest.raises(DatasetError, match="It looks like globalscale"):
        create_dataset("cityscale").load_ground_truth(directory)
    assert list(create_dataset("globalscale", test_set="out-of-domain").load_ground_truth(directory).graphs) == ["8"]


def test_labels_without_any_road_are_rejected(tmp_path):
    write_adjacency_pickle(tmp_path / "region_8_graph_gt.pickle", RoadGraph())
    with pytest.raises(DatasetError, match="have no road"):
        create_dataset("cityscale").load_ground_truth(tmp_path)
