import json

import pytest

from roadbench.formats import write_csv
from tests.formats.helpers import FRAME_TRANSFORMS, SPACENET_TILES


@pytest.fixture
def evaluate_spacenet(roadbench, tmp_path):
    """Return a function that runs ``roadbench evaluate`` against `SPACENET_TILES`, stored as SpaceNet labels."""
    to_chip_pixels = FRAME_TRANSFORMS["chip-pixels"]
    labels = {tile_id.replace("s_", "s_img"): to_chip_pixels(graph) for tile_id, graph in SPACENET_TILES.items()}
    write_csv(labels, tmp_path / "data/AOI_2_Vegas_Roads_Train.csv")
    (tmp_path / "data/data_split.json").write_text(json.dumps({"train": [], "test": list(SPACENET_TILES)}))
    return lambda arguments: roadbench(f"evaluate spacenet {arguments} --data-dir data --json")
