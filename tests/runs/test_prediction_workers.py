import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import dask
import numpy as np
import pytest
import yaml
from distributed import Client, LocalCluster
from PIL import Image

from roadbench import read_graph, runs
from roadbench.datasets.demo import generate_tile
from roadbench.errors import RunError, SettingsError
from roadbench.metrics import apls
from roadbench.runs import prediction_workers
from roadbench.runs.dask_pool import DaskPool

RUN = Path(__file__).parent / "format-2"  # Trained at 2 m/px.
MANUAL = (Path(__file__).parents[2] / "docs/clusters.md").read_text()
METHOD_SOURCE = """
import os, signal
from pathlib import Path
from roadbench import RoadGraph
from roadbench.plugin import Method, Settings

DIRECTORY = Path(__file__).parent

class RowSettings(Settings):
    offset: float = 0.0

class Row(Method):
    settings_type = RowSettings

    def load_state(self, state):
        self.brightness = state["brightness"]
        with (DIRECTORY / "loads").open("a") as file:
            print(os.getpid(), file=file)

    def predict(self, image, pixel_size_m):
        assert not image.flags.writeable
        y = int((image[:, 0, 0] == self.brightness).argmax())
        assert not (DIRECTORY / f"fail-{y}").exists()
        if (DIRECTORY / f"kill-{y}").exists():
            (DIRECTORY / f"kill-{y}").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return RoadGraph([(0, y), (y + 1, y)], [(0, 1)])
"""


@pytest.fixture
def predict_rows(tmp_path):
    """Predict six images. The road of the image at index i is i + 1 m long."""
    (tmp_path / "row.py").write_text(METHOD_SOURCE)
    images = [tmp_path / f"{index}.png" for index in range(6)]
    for index, path in enumerate(images):
        pixels = np.zeros((8, 8, 3), np.uint8)
        pixels[index] = 200
        Image.fromarray(pixels).save(path)

    def predict(**options):
        options |= {"method": f"{tmp_path}/row.py:Row", "pixel_size_m": 2, "device": "cpu"}
        return [read_graph(path).length_m for path in runs.predict(RUN, images, tmp_path / "out", **options)]

    return predict


def list_loading_pids(directory):
    return (directory / "loads").read_text().split()


def test_processes_repeat_killed_task_and_keep_journal(predict_rows, tmp_path):
    (tmp_path / "kill-1").touch()
    (tmp_path / "fail-4").touch()
    with pytest.raises(RunError, match=r"failed on .*4\.png \(AssertionError"):
        predict_rows(jobs=2)
    assert not (tmp_path / "kill-1").exists()
    assert len(list_loading_pids(tmp_path)) == len(set(list_loading_pids(tmp_path))) >= 2
    (tmp_path / "fail-4").rename(tmp_path / "fail-1")  # The finished images must not be predicted again.
    assert predict_rows() == [1, 2, 3, 4, 5, 6]
    assert len(list((tmp_path / "out").iterdir())) == 12


@pytest.mark.parametrize("options", [{"jobs": 0}, {"jobs": 2, "scheduler": "tls://127.0.0.1:1"}])
def test_invalid_job_count_is_rejected(predict_rows, options):
    with pytest.raises(SettingsError, match="jobs"):
        predict_rows(**options)


def test_manual_tls_cluster_finishes_after_worker_is_killed(predict_rows, tmp_path, monkeypatch):
    def find_command(program, address=""):
        command = re.search(rf"^\$ (?:\w+=\S+ )?({program} .*)", MANUAL, re.MULTILINE)[1]
        command = re.sub(r"\w*HOST", "127.0.0.1", command.replace("tls://HOST:8786", address))
        return re.sub(r"\b878\d\b", "0", command).split()

    def start_dask(command):
        process = stack.enter_context(subprocess.Popen([sys.executable, "-m", *command], stderr=subprocess.DEVNULL))
        stack.callback(process.kill)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(*re.search(r"export (\w+)=(\S+)", MANUAL).groups())
    subprocess.run(find_command("openssl"), check=True, capture_output=True)
    Path("dask.yaml").write_text(config_text := re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1])
    config = {
        "distributed.comm." + key: value for key, value in yaml.safe_load(config_text)["distributed"]["comm"].items()
    }
    config["distributed.comm.tls"] = dask.config.get("distributed.comm.tls") | config["distributed.comm.tls"]
    with ExitStack() as stack:
        start_dask([*find_command("dask scheduler"), "--scheduler-file", "scheduler.json"])
        with (
            dask.config.set(config),
            Client(scheduler_file="scheduler.json", timeout=60, set_as_default=False) as client,
        ):
            address = client.scheduler.address
            assert address.startswith("tls://127.0.0.1:")
            for _ in range(2):
                start_dask([*find_command("dask worker", address), "--no-nanny"])
            client.wait_for_workers(2, timeout=60)
            (tmp_path / "kill-3").touch()
            assert predict_rows(scheduler=address) == [1, 2, 3, 4, 5, 6]
            assert len(client.nthreads()) == 1
            assert len(list_loading_pids(tmp_path)) == len(set(list_loading_pids(tmp_path))) == 2
        with pytest.raises(RunError, match="TLS"):
            predict_rows(scheduler=address, overwrite=True)


@pytest.fixture(scope="module")
def cluster():
    """Two workers in threads of this process, so that neither imports torch again."""
    addresses = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, memory_limit=0, **addresses) as cluster:
        yield cluster


def test_windows_on_workers_give_graph_of_one_process(trained, cluster, tmp_path):
    Image.fromarray(generate_tile("town", 640, np.random.default_rng(7)).image).save(tmp_path / "town.png")
    executed_count = sum(worker.state.executed_count for worker in cluster.workers.values())
    options = {"settings": {"window_px": 512}, "device": "cpu"}
    expected, actual = (
        read_graph(runs.predict(trained[0], [tmp_path / "town.png"], tmp_path / name, scheduler=address, **options)[0])
        for name, address in (("local", None), ("dask", cluster.scheduler_address))
    )
    assert sum(worker.state.executed_count for worker in cluster.workers.values()) - executed_count == 4
    assert expected.length_m > 1000
    assert apls(expected, actual).score > 0.999


def test_states_of_finished_and_killed_clients_are_released(cluster):
    def count_states():
        return [sum("roadbench" in name for name in worker.plugins) for worker in cluster.workers.values()]

    with Client(cluster, set_as_default=False) as killed_client:
        DaskPool(killed_client, dict)
    deadline_s = time.monotonic() + 30
    while killed_client.id in cluster.scheduler.clients and time.monotonic() < deadline_s:
        time.sleep(0.01)
    with Client(cluster, set_as_default=False) as client:
        pool = DaskPool(client, dict)
        assert count_states() == [1, 1]
        pool.close()
    assert count_states() == [0, 0]


def test_gpus_are_assigned_in_turn(monkeypatch):
    devices = []
    monkeypatch.setattr(prediction_workers.hardware, "count_gpus", lambda: 2)
    monkeypatch.setattr(
        prediction_workers, "ProcessPool", lambda factories, _: Mock(results=[create() for create in factories])
    )
    with prediction_workers.open_method_pool(Mock(create_method=devices.append), "auto", 3, None):
        assert devices == ["cuda:0", "cuda:1", "cuda:0"]
