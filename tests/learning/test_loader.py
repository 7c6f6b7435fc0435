import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

from roadbench.learning import Batches, SupervisedSettings
from roadbench.learning.loader import _SharedBatches, load_batches
from tests.learning.samples import make_labels, make_tile

SETTINGS = SupervisedSettings(crop_px=64, batch_size=2)
METHOD_SOURCE = """
import os
from roadbench.learning import road_mask
from roadbench.methods.dlinknet.method import DLinkNetMethod

def make_labels(graph_px, shape):
    with open("label_pids.txt", "a") as file:
        print(os.getpid(), file=file)
    return {"mask": road_mask(graph_px, shape, 5)}

class FileMethod(DLinkNetMethod):
    def labeller(self):
        return make_labels
"""
UNGUARDED_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(("rasterio", "affine", "pyogrio", "pyproj", "obstore")))  # GPU images lack these.

from roadbench import runs
from roadbench.learning import trainer

print("script started")
trainer.get_worker_count = lambda device: 1
settings = {"pretrained": False, "steps": 2, "crop_px": 64, "batch_size": 2, "validations": 0, "dataset.size_px": 96}
record = runs.run("file_method.py:FileMethod", "demo", settings=settings, limit=1, device="cpu")[1]
print(record.method.facts["steps"])
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_workers_yield_the_same_batches_in_order(device):
    def make_mixed_labels(graph_px, shape):
        labels = make_labels(graph_px, shape)
        return labels | {"classes": (labels["mask"] > 0).astype(np.int64), "points_px": 1000.1 * labels["mask"]}

    batches = Batches([make_tile()], SETTINGS, make_mixed_labels, 0)
    with closing(load_batches(batches, torch.device(device), 1, 3, worker_count=2)) as loader:
        for index, batch in zip((1, 4, 7), loader, strict=False):
            for name, expected in batches[index].items():
                tolerance = 2.5e-4 if name == "mask" else 0
                torch.testing.assert_close(batch[name].cpu(), torch.from_numpy(expected), rtol=0, atol=tolerance)


def test_worker_images_are_views_of_shared_memory():
    shared = _SharedBatches(Batches([make_tile()], SETTINGS, make_labels, 0))
    image = shared.batches.tiles[0].image
    assert shared.memory.is_shared()
    assert np.shares_memory(image, shared.memory.numpy())
    assert image.nbytes < len(shared.memory) < 1.5 * image.nbytes


def test_workers_run_a_file_method_from_a_script_without_a_main_guard_or_gdal(tmp_path):
    (tmp_path / "file_method.py").write_text(METHOD_SOURCE)
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "script started\n2\n"), result.stderr
    assert len(set((tmp_path / "label_pids.txt").read_text().split())) == 2
