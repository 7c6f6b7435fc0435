"""A trivial method and synthetic dataset, registered as a third-party plugin."""

from typing import ClassVar

import numpy as np

from roadbench import runs
from roadbench.plugin import Dataset, DatasetSpec, Method, MethodSpec, Registry, Settings, Splits, Tile, hookimpl
from tests.graphs import make_graph

VERSION = "7"


class StripeSettings(Settings):
    offset: float = 0.0
    epochs: int = 1


class Stripe(Method):
    """Learns the road brightness, and predicts a road along the first row with that value."""

    settings_type = StripeSettings
    train_calls: ClassVar[list] = []
    should_fail = False

    @classmethod
    def training_settings(cls):
        return frozenset({"epochs"})

    def train(self, train, validation):
        self.train_calls.append(([tile.id for tile in train], [tile.id for tile in validation]))
        self.brightness = np.array(train[0].image.max())

    def predict(self, image, pixel_size_m):
        assert not self.should_fail, "injected failure"
        y = np.flatnonzero(image[:, 0, 0] == self.brightness)[0] + self.settings.offset
        return make_graph([(0, y), (image.shape[1], y)]).transformed(pixel_size_m)

    def state(self):
        return {"brightness": self.brightness}

    def load_state(self, state):
        self.brightness = state["brightness"]

    def initialize_from(self, state):
        self.load_state(state)


class Stripes(Dataset):
    def load(self, data_dir):
        def make_tile(tile_id, y):
            image = np.zeros((64, 128, 3), np.uint8)
            image[y] = 200
            return Tile(tile_id, image, make_graph([(0, 2 * y), (256, 2 * y)]), pixel_size_m=2.0)

        train = [make_tile(f"train{index}", index) for index in range(10)]
        return Splits(train, [], [make_tile("=1+1", 30), make_tile("b", 40)])


class Plugin:
    @hookimpl
    def roadbench_methods(self):
        return [MethodSpec("stripe", "", f"{__name__}:Stripe", version=VERSION)]

    @hookimpl
    def roadbench_datasets(self):
        return [DatasetSpec("stripes", "", f"{__name__}:Stripes")]


def create_registry(*plugins):
    registry = Registry()
    for plugin in (Plugin, *plugins):
        registry.add(plugin.__name__, plugin)
    return registry


def run_stripe(out, *plugins, dataset="stripes", **options):
    return runs.run("stripe", dataset, out=out, registry=create_registry(*plugins), device="cpu", **options)[1]
