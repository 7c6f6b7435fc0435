from roadbench.metrics import apls
from tests.datasets.synthetic import (
    ROADS,
    create_dataset,
    get_tile_ids,
    write_image,
    write_mask,
)


def test_deepglobe_splits_labelled_directory(tmp_path):
    for number in range(10):
        write_image(tmp_path / f"train/{number}_sat.jpg")
        write_mask(tmp_path / f"train/{number}_mask.png")
    write_image(tmp_path / "valid/77_sat.jpg")
    splits = create_dataset("deepglobe").load(tmp_path)
    assert [len(tile_ids) for tile_ids in get_tile_ids(splits)] == [8, 1, 1]
    assert apls(ROADS.transformed(0.5), splits.test[0].graph).score > 0.98
    (tmp_path / "train.txt").write_text("1\r\n2\r\n", "utf-8-sig")
    (tmp_path / "val.txt").write_text("3\n")
    assert get_tile_ids(create_dataset("deepglobe").load(tmp_path)) == [["1", "2"], [], ["3"]]
