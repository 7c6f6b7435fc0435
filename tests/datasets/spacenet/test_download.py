import json

import pytest

from roadbench.datasets.spacenet import SpaceNet, SpaceNetSettings
from roadbench.errors import DatasetError
from roadbench.metrics import apls
from tests.bucket import serve_bucket
from tests.chips import ROADS


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("ROADBENCH_CACHE", str(tmp_path / "cache"))
    with serve_bucket(tmp_path, [1, 2, 3, 4], [10, 11]) as served:
        yield served


def load_splits(bucket):
    dataset = SpaceNet(SpaceNetSettings(bucket=bucket.address, split_file=bucket.split_file))
    dataset.confirm = lambda prompt: True
    return dataset.load(None)


def list_downloads(bucket):
    return sorted(
        request["PATH_INFO"].rpartition("_")[2] for request in bucket.requests if "img" in request["PATH_INFO"]
    )


def test_requested_chips_are_downloaded_anonymously_and_once(bucket, tmp_path, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):  # These must not redirect the download.
        monkeypatch.setenv(name, f"{bucket.address}-elsewhere")
    splits = load_splits(bucket)
    assert [len(tiles) for tiles in splits.by_name.values()] == [4, 0, 2]
    assert apls(ROADS, splits.test[1].graph).score == pytest.approx(1)
    assert list_downloads(bucket) == sorted(
        f"img{n}.{kind}" for n in (1, 2, 3, 4, 10, 11) for kind in ("tif", "geojson")
    )
    assert any("continuation-token" in request["QUERY_STRING"] for request in bucket.requests)
    assert not any("HTTP_AUTHORIZATION" in request for request in bucket.requests)
    assert not list((tmp_path / "cache").rglob("*.tif"))
    bucket.requests.clear()
    assert (load_splits(bucket).fingerprint, bucket.requests) == (splits.fingerprint, [])


def test_truncated_and_corrupted_responses_are_retried(bucket, tmp_path):
    bucket.injected_errors = {"img1.tif": ["truncated", "truncated"], "img10.geojson": ["corrupted"]}
    tiles = load_splits(bucket).train
    assert not any(bucket.injected_errors.values())
    local = SpaceNet(SpaceNetSettings(split_file=bucket.split_file)).load(tmp_path / "served")
    assert [tile.digest for tile in tiles] == [tile.digest for tile in local.train]


def test_failed_download_resumes(bucket):
    bucket.injected_errors = {"img11.tif": ["corrupted"] * 4}
    with pytest.raises(DatasetError, match=r"img11\.tif.*checksum.*same command"):
        load_splits(bucket)
    bucket.requests.clear()
    assert (len(load_splits(bucket).test), list_downloads(bucket)) == (2, ["img11.geojson", "img11.tif"])


def test_unlabelled_chip_is_skipped_with_warning(bucket, caplog):
    bucket.delete("geojson_roads/SN3_roads_train_AOI_2_Vegas_geojson_roads_img10.geojson")
    assert [tile.id for tile in load_splits(bucket).test] == ["AOI_2_Vegas_11"]
    assert "AOI_2_Vegas_10" in caplog.text


def test_run_command_states_size_and_requires_confirmation(roadbench, bucket):
    command = f"run --method dlinknet --dataset spacenet --split-file {bucket.split_file}"
    command += f" --set dataset.bucket={bucket.address} --set pretrained=false --set steps=1 --set views=1 --limit 2"
    code, _, err = roadbench(command)
    assert (code, list_downloads(bucket)) == (1, [])
    assert "Download 4 SpaceNet chips (1.6 MB" in err
    code, out, err = roadbench(f"{command} --yes --json")
    assert (code, json.loads(out)["dataset"]["subset"], len(list_downloads(bucket))) == (0, True, 8)
    assert "protocol standard" in err
    assert "protocol spacenet" in err
