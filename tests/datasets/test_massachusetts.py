import pytest

from roadbench.metrics import apls
from tests.datasets.synthetic import (
    ROADS,
    create_dataset,
    get_tile_ids,
    write_image,
    write_mask,
)


@pytest.mark.parametrize(
    ("image", "labels"), [("{0}/sat/{1}.tiff", "{0}/map/{1}.tif"), ("tiff/{0}/{1}.tiff", "tiff/{0}_labels/{1}.tif")]
)
def test_massachusetts_skips_corrupt_train_image(tmp_path, image, labels):
    tiles = (("train", "10078660_15"), ("train", "10078675_15"), ("valid", "10228690_15"), ("test", "10378780_15"))
    for tile in tiles:
        write_image(tmp_path / image.format(*tile))
        write_mask(tmp_path / labels.format(*tile))
    (tmp_path / image.format(*tiles[1])).write_bytes(b"II*\0")
    splits = create_dataset("massachusetts").load(tmp_path)
    assert get_tile_ids(splits) == [["10078660_15"], ["10228690_15"], ["10378780_15"]]
    assert apls(ROADS, splits.test[0].graph).score > 0.98
