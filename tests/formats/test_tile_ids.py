import pytest

from roadbench.errors import FormatError
from roadbench.formats.tile_ids import get_name_role, match_tile_ids


@pytest.mark.parametrize(
    ("truth", "proposal"),
    [
        ("t1_gt", "t1_pred"),
        ("boston", "boston.out"),
        ("GT-12", "Prediction_12"),
        ("104_mask", "104_sat_pred_mask"),
        ("mask7", "pred7"),
        ("la_-1_0", "pred_la_-1_0"),
        ("region_8_graph_gt", "8"),
        ("trento.osm", "trento.tif"),
        ("new york", "AOI_0_ny_img0"),
        ("spacenetroads_AOI_2_Vegas_img7", "SN3_roads_train_AOI_2_Vegas_PS-RGB_img7_pred"),
        ("AOI_9_San_Juan_7", "SN5_roads_test_public_AOI_9_San_Juan_PS-RGB_chip007"),
        ("AOI_2_Vegas_7_0_1", "RGB-PanSharpen_AOI_2_Vegas_img7_0_1"),
    ],
)
def test_names_of_one_tile_match(truth, proposal):
    assert match_tile_ids([truth], [proposal]) == {truth: proposal}


@pytest.mark.parametrize(
    ("truth", "proposal"),
    [
        ("AOI_2_Vegas_img7_0_1", "AOI_2_Vegas_img912_0_1"),
        ("AOI_2_Vegas_7_0_1", "AOI_2_Vegas_912_0_1"),
        ("AOI_2_Vegas_img7_0_1", "AOI_2_Vegas_img7_1_1"),
        ("AOI_2_Vegas_img1", "AOI_2_Vegas_img7_0_1"),
        ("AOI_2_Vegas_img7", "AOI_2_Vegas_img7_0"),
        ("AOI_2_Vegas_7_img1", "AOI_2_Vegas_912_img1"),
        ("AOI_2_Vegas_img7_chip1", "AOI_2_Vegas_img912_chip1"),
        ("0_1_AOI_2_Vegas_img7", "0_2_AOI_2_Vegas_img7"),
        ("AOI_2_Vegas_img7", "AOI_3_Paris_img7"),
        ("1 23", "12 3"),
        ("gt_1_0", "pred_-1_0"),
        ("t1_gt", "t11_pred"),
        ("lay", "layout"),
    ],
)
def test_names_of_different_tiles_do_not_match(truth, proposal):
    assert match_tile_ids([truth], [proposal]) == {}


def test_one_proposal_for_two_tiles_is_rejected():
    with pytest.raises(FormatError, match="'1_pred' matches both tile '1_gt' and tile '1_mask'"):
        match_tile_ids(["1_gt", "1_mask"], ["1_pred"])


def test_role_is_read_from_affixes():
    stems = ["9_sat", "9_sat_mask", "9_pred_mask", "pred9", "9", "AOI_2_Vegas_img9", "layout"]
    assert list(map(get_name_role, stems)) == ["image", "truth", "proposal", "proposal", None, None, None]
