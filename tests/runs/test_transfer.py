"""Runs whose weights and test tiles come from different places: test datasets, fine-tuning and published weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from roadbench import runs
from roadbench.errors import DatasetError, RunError, SettingsError
from roadbench.graph import Georeference, RoadGraph
from roadbench.leaderboard import compare, leaderboard, render, standings
from roadbench.plugin import Dataset, DatasetSpec, Settings, Splits, Tile, hookimpl
from roadbench.runs.training_tiles import TrainingTiles, check_test_tiles
from roadbench.runs.weights import open_weights
from tests.graphs import make_graph
from tests.stripes import Stripe, Stripes, create_registry


class BandSettings(Settings):
    first_row: int = 20
    leaked_index: int | None = None


class Bands(Dataset):
    """Synthetic tiles at 0.5 m/px, whose road is one row of 200 at the 2 m/px of `Stripes`."""

    settings_type = BandSettings

    def load(self, data_dir):
        def make_tile(row):
            image = np.zeros((256, 510, 3), np.uint8)
            image[4 * row - 2 : 4 * row + 6] = 200
            return Tile(f"band{row}", image, make_graph([(0, 2 * row), (255, 2 * row)]), pixel_size_m=0.5)

        *train, test = map(make_tile, range(self.settings.first_row, self.settings.first_row + 3))
        if (index := self.settings.leaked_index) is not None:
            test = Tile("leaked", Stripes(None).load(None).train[index].image, test.graph, 0.5)
        return Splits(train, [], [test])


class BandsPlugin:
    @hookimpl
    def roadbench_datasets(self):
        return [DatasetSpec("bands", "", f"{__name__}:Bands")]


def run(out, method=None, dataset=None, **options):
    return runs.run(method, dataset, out=out, registry=create_registry(BandsPlugin), device="cpu", **options)[1]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "parent"
    run(directory, "stripe", "stripes", settings={"epochs": 3})
    return directory


@pytest.fixture
def calibration_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(Stripe, "calibrate", lambda _, validation: calls.append([tile.id for tile in validation]))
    return calls


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(Stripe, "load_published", classmethod(lambda _, source: ({"epochs": 9}, load_file(source))))
    save_file({"brightness": np.array(200)}, tmp_path / "authors.ckpt")
    return tmp_path / "authors.ckpt"


def test_test_dataset_is_predicted_at_model_scale_and_ranked_by_pair(tmp_path, parent, calibration_calls):
    trained = run(tmp_path / "a", "stripe", "stripes", test_dataset="bands")
    reused = run(tmp_path / "b", dataset="stripes", weights=parent, test_dataset="bands")
    stored = run(tmp_path / "c", weights=parent, test_dataset="bands")
    run(tmp_path / "d", "stripe", "bands")
    parent_dataset = runs.read_record(parent).dataset
    assert calibration_calls[:-1] == [parent_dataset.split["validation"]] * 2
    for record in (trained, reused, stored):
        assert (record.training_dataset, record.dataset) == (parent_dataset, trained.dataset)
        assert (record.dataset.name, record.dataset.split["test"], record.scores["apls"]) == ("bands", ["band22"], 1)
    prediction = json.loads((tmp_path / "a/predictions/band22.json").read_text())
    assert prediction["nodes"] == [[0, 44], [255, 44]]  # 510 px are 127.5 px at the model's scale.
    boards = standings([parent, tmp_path], "spacenet-challenge").table.groupby(["trained_on", "dataset"]).size()
    assert boards.to_dict() == {("", "bands"): 1, ("", "stripes"): 1, ("stripes", "bands"): 2}
    assert "Trained on stripes, tested on bands, 1 test tiles" in render(standings(tmp_path / "a"), "html")
    assert runs.verify(tmp_path / "c").passed
    assert compare(tmp_path / "a", tmp_path / "c").scores.loc["apls", "difference"] == 0
    with pytest.raises(RunError, match="different dataset fingerprints"):
        compare(tmp_path / "a", tmp_path / "d")
    weights = open_weights(tmp_path / "a", registry=create_registry())
    assert (weights.dataset_name, weights.pixel_size_m) == ("stripes", 2)
    assert run(tmp_path / "e", dataset="stripes", weights=tmp_path / "c").dataset == parent_dataset


@pytest.mark.parametrize("split", ["train", "validation"])
def test_test_tile_that_weights_have_seen_stops_run(tmp_path, parent, split):
    tile_id = runs.read_record(parent).dataset.split[split][0]
    index, message = int(tile_id.removeprefix("train")), f"identical to train or validation.*leaked = {tile_id}"
    run(tmp_path / "child", dataset="bands", init_from=parent)
    for options in (
        {"method": "stripe", "dataset": "stripes", "test_dataset": "bands"},
        {"weights": parent, "test_dataset": "bands"},
        {"weights": tmp_path / "child", "test_dataset": "bands"},
        {"init_from": parent, "dataset": "bands"},
        {"init_from": tmp_path / "child", "dataset": "bands"},
    ):
        key = "test_dataset" if "test_dataset" in options else "dataset"
        with pytest.raises(DatasetError, match=message):
            run(tmp_path / "new", settings={f"{key}.leaked_index": index}, **options)
    assert not (tmp_path / "new").exists()


def test_stored_signatures_detect_copies_and_overlaps():
    def make_tile(tile_id, image, east_m):
        frame = Georeference("EPSG:32619", (1, 0, east_m, 0, -1, 0))
        return Tile(tile_id, image, RoadGraph([(0, 0), (9, 9)], [(0, 1)], frame))

    first, second = np.random.default_rng(0).integers(10, 240, (2, 64, 64, 3), np.uint8)
    training = TrainingTiles.from_splits("a", Splits([make_tile("seen", first, 0)], [], []))
    training = TrainingTiles.model_validate_json(training.model_dump_json())
    assert check_test_tiles(training, "b", Splits([], [], [make_tile("new", second, 64)]), "a") == []
    with pytest.raises(DatasetError, match="are copies of"):
        check_test_tiles(training, "b", Splits([], [], [make_tile("new", first[::-1], 900)]), "a")
    overlapping = Splits([], [], [make_tile("new", second, 30)], tolerated_leaks=("overlap",))
    with pytest.raises(DatasetError, match=r"overlap train or validation tiles of a: new = seen"):
        check_test_tiles(training, "b", overlapping, "a")
    assert "inflates the scores" in check_test_tiles(training, "a", overlapping, "a")[0]


def test_weights_without_tile_list_need_their_dataset(tmp_path, parent):
    stored = Path(__file__).parent / "format-3"
    for options in ({"weights": stored, "test_dataset": "bands"}, {"init_from": stored, "dataset": "bands"}):
        with pytest.raises(RunError, match=r"format 3.*roadbench run --weights"):
            run(tmp_path / "new", **options)
    run(tmp_path / "same", dataset="stripes", init_from=stored)
    run(tmp_path / "converted", dataset="stripes", weights=stored)
    assert run(tmp_path / "a", weights=tmp_path / "converted", test_dataset="bands").scores["apls"] == 1
    (shutil.copytree(parent, tmp_path / "edited") / "training-tiles.json").write_text('{"datasets": []}')
    with pytest.raises(RunError, match="does not match the hash"):
        run(tmp_path / "new", weights=tmp_path / "edited", test_dataset="bands")


def test_fine_tuning_starts_from_parent_and_is_kept_apart(tmp_path, parent, monkeypatch):
    run(tmp_path / "runs/scratch", "stripe", "bands", seed=2, settings={"epochs": 3})
    with monkeypatch.context() as patch:
        patch.setattr(Stripe, "state", lambda _: {"brightness": np.array(200), "other": np.zeros(1)})
        run(tmp_path / "other/parent", "stripe", "stripes", settings={"epochs": 3})
    monkeypatch.setattr(Stripe, "architecture_settings", classmethod(lambda _: frozenset({"epochs"})))
    monkeypatch.setattr(Stripe, "train", lambda *_: None)  # Only the parent's state can provide the brightness.
    for seed, source in ((0, parent), (1, parent), (3, tmp_path / "other/parent")):
        record = run(tmp_path / f"runs/{seed}", dataset="bands", init_from=source, seed=seed)
        assert (record.parent.name, record.parent.weights_sha256) == ("parent", runs.read_record(source).weights_sha256)
        assert (record.method.name, record.method.settings["epochs"], record.weights_from) == ("stripe", 3, None)
    result = standings(tmp_path / "runs")
    assert sorted(result.table["seeds"]) == ["0 1", "2", "3"]
    assert render(result).count("fine-tuned from parent (") == 2
    assert run(tmp_path / "reused", dataset="bands", weights=tmp_path / "runs/3").parent == record.parent
    with pytest.raises(SettingsError, match=r"Architecture settings.*epochs=5 \(the run has 3\)"):
        run(tmp_path / "new", dataset="bands", init_from=parent, settings={"epochs": 5})
    (tmp_path / "runs/0/record.json").unlink()
    with pytest.raises(RunError, match="cannot be resumed: init_from was"):
        run(tmp_path / "runs/0", dataset="bands", init_from=tmp_path / "other/parent")
    assert run(tmp_path / "runs/0", dataset="bands", init_from=parent).parent.dataset == "stripes"
    monkeypatch.delattr(Stripe, "initialize_from")
    with pytest.raises(SettingsError, match="implements train and initialize_from"):
        run(tmp_path / "new", dataset="bands", init_from=parent)


def test_published_weights_are_marked_and_never_calibrated(tmp_path, checkpoint, calibration_calls, monkeypatch):
    pixel_sizes_m, predict = [], Stripe.predict
    monkeypatch.setattr(Stripe, "predict", lambda *args: pixel_sizes_m.append(args[2]) or predict(*args))
    monkeypatch.setattr(Bands, "default_budget_s", 60)
    record = run(tmp_path / "a", "stripe", "bands", weights=checkpoint, name="Theirs")
    reused = run(tmp_path / "b", weights=tmp_path / "a", test_dataset="bands", settings={"offset": 1})
    assert (record.published.source, record.training.settings["epochs"]) == ("authors.ckpt", 9)
    assert (reused.published, calibration_calls, pixel_sizes_m) == (record.published, [], [1, 1])
    assert (record.budget_s, record.cost.train_s, record.scores["apls"] > 0.9) == (None, None, True)
    assert "| Theirs, trained elsewhere (authors.ckpt, " in render(standings(tmp_path / "a"))
    assert runs.verify(tmp_path / "a").passed
    run(tmp_path / "child", "stripe", "bands", init_from=checkpoint)
    assert (
        run(tmp_path / "grandchild", dataset="bands", init_from=tmp_path / "child").parent.published == record.published
    )
    assert "from weights trained elsewhere" in render(standings(tmp_path / "grandchild"))


def test_conflicting_arguments_are_refused(tmp_path, parent, checkpoint):
    for options, message in (
        ({"dataset": "bands"}, "Pass --method"),
        ({"method": "stripe", "test_dataset": "bands"}, "Pass --dataset"),
        ({"method": "stripe", "dataset": "bands", "test_data_dir": tmp_path}, "Pass --test-dataset"),
        ({"method": "stripe", "dataset": "bands", "name": "a\nb"}, "printable characters"),
        ({"dataset": "bands", "weights": parent, "init_from": parent}, "cannot be combined"),
        ({"dataset": "bands", "weights": checkpoint}, "pass its --method"),
        ({"method": "stripe", "dataset": "bands", "weights": checkpoint, "budget_s": 5}, "budget_s=5"),
        ({"method": "stripe", "dataset": "stripes", "test_dataset": "bands", "weights": checkpoint}, "elsewhere"),
        ({"dataset": "stripes", "weights": parent / "weights.safetensors"}, "Pass the run's directory"),
    ):
        with pytest.raises((SettingsError, RunError), match=message):
            run(tmp_path / "new", **options)


def test_names_label_rows_and_headings_without_merging(tmp_path):
    name = "=<b>|x_"
    run(tmp_path / "a", "stripe", "stripes", name=name, settings={"epochs": 2, "dataset.name": "My town"})
    run(tmp_path / "b", "stripe", "stripes")
    result = standings(tmp_path)
    assert "## My town, 2 test tiles" in (markdown := render(result))
    assert (r"| =&lt;b&gt;\|x\_ |" in markdown, "epochs" in markdown, markdown.count("##")) == (True, False, 1)
    assert (f",'{name}," in render(result, "csv"), "<b>" in render(result, "html")) == (True, False)
    assert r"=\textless{}b\textgreater{}\textbar{}x\_" in render(result, "tex")
    run(tmp_path / "c", "stripe", "stripes", name=name, seed=1, settings={"epochs": 4})
    assert render(standings(tmp_path)).count(": stripe (cpu) epochs=") == 2
    assert leaderboard(tmp_path)["name"].tolist() == [name, "", name]


def test_format_4_opens_with_its_parent_and_datasets(tmp_path):
    stored = Path(__file__).parent / "format-4"
    record = runs.read_record(stored)
    assert record.model_dump(mode="json", exclude_unset=True) == json.loads((stored / "record.json").read_text())
    assert runs.verify(stored).passed
    assert "| Tuned, fine-tuned from parent (" in render(standings(stored))
    assert run(tmp_path / "a", weights=stored, test_dataset="bands").dataset == record.dataset
    with pytest.raises(DatasetError, match="leaked = train0"):
        run(tmp_path / "b", weights=stored, test_dataset="bands", settings={"test_dataset.leaked_index": 0})
