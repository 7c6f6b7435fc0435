import pytest

from roadbench.errors import DatasetError
from tests.datasets.synthetic import (
    create_dataset,
    write_region,
)


@pytest.mark.parametrize(
    "name", ["spacenet-sat2graph", "globalscale", "roadtracer", "massachusetts", "deepglobe", "folder"]
)
def test_wrong_dataset_error_suggests_detected_benchmark(tmp_path, name):
    write_region(tmp_path, 8)
    with pytest.raises(DatasetError, match="It looks like cityscale"):
        create_dataset(name).load(tmp_path)


def test_datasets_command_lists_local_files(roadbench, tmp_path):
    write_region(tmp_path / "data/20cities", 8)
    result = roadbench("datasets")
    assert result.code == 0, result.err
    rows = {line.split()[0]: line for line in result.out.splitlines()}
    assert "2 files, most in data" in rows["cityscale"]
    assert rows["deepglobe"].endswith("-")
