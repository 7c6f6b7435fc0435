"""The schemas of a run's JSON files: its plan, and its record or failure."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError

from roadbench._utils.destinations import MAX_RECORD_BYTES as MAX_RECORD_BYTES
from roadbench._utils.destinations import RECORD_FILE as RECORD_FILE
from roadbench._utils.filesystem import PathLike, write_text
from roadbench.errors import RunError

SCHEMA_VERSION = 4
"""Each format only adds fields. Their defaults are the values that apply to the runs of earlier formats."""
FAILURE_FILE, PLAN_FILE = "failure.json", "settings.json"
PLUGIN_PREFIX = "plugin."
"""The prefix of the score columns of plugin metrics."""


class FrozenModel(BaseModel):
    """The base class of the schemas."""

    model_config = ConfigDict(frozen=True)


class MethodRecord(FrozenModel):
    """A run's method. `changes` holds the settings that differ from the preset; `facts` is from `Method.facts`."""

    name: str
    version: str
    preset: str
    settings: dict[str, Any]
    changes: dict[str, Any]
    facts: dict[str, str | int | float] = {}


class TrainingRecord(FrozenModel):
    """The method's version and settings when the weights were trained. The fields are as in `MethodRecord`."""

    version: str
    settings: dict[str, Any]
    changes: dict[str, Any]


class DatasetRecord(FrozenModel):
    """A run's dataset. `split` and `cities` hold tile ids; `subset` is True if benchmark tiles are missing.

    `name` is the registered name, and `display_name` the user's name for headings.
    """

    name: str
    version: str
    settings: dict[str, Any]
    fingerprint: str
    subset: bool
    notes: list[str]
    pixel_size_m: float
    split: dict[str, list[str]]
    cities: dict[str, list[str]] = {}
    window_px: tuple[float, float, float, float] | None = None
    display_name: str | None = None

    def get_display_name(self) -> str:
        """Return the name for headings."""
        return self.display_name or self.name


class PublishedWeights(FrozenModel):
    """A checkpoint that was trained elsewhere: its file name or Hub address, and the hash of its converted arrays."""

    PIXEL_SIZE_M: ClassVar[float] = 1.0

    source: str
    sha256: str


class ParentRecord(FrozenModel):
    """The weights from which training started.

    `dataset` is the display name of their training dataset, or None if they were trained elsewhere. `published` is
    set if they, or any of their ancestors, were.
    """

    name: str
    weights_sha256: str
    dataset: str | None
    published: PublishedWeights | None = None


class Hardware(FrozenModel):
    """The machine, and the device that the method used."""

    device: str
    cpu: str
    cores: int
    memory_gb: float
    gpu: str | None
    system: str
    python: str
    torch: str

    @property
    def processors(self) -> str:
        """The core count and the CPU model, as text."""
        return f"{self.cores} core{'s' * (self.cores != 1)} of {self.cpu}"


class Cost(FrozenModel):
    """Wall time, operations and peak memory. `train_s` includes building the network.

    `train_s` and `train_flop` are None if they are unknown, if weights were reused, or if the method does not train.
    """

    train_s: float | None
    train_flop: float | None = None
    calibrate_s: float
    predict_s: float
    score_s: float
    peak_memory_mb: float
    peak_gpu_memory_mb: float | None


class Plan(FrozenModel):
    """The configuration of a run, resolved before training.

    `method` has the version and settings of prediction, and `training` those that produced the weights; read it with
    `get_training`. They can differ only if `weights_from`, the hash of reused weights, is set.

    `training_dataset` is set if the test tiles are from another dataset. `dataset` then describes the test dataset,
    except that its train and validation ids are those of `training_dataset`, and its fingerprint covers both.

    `parent` is set if the weights were fine-tuned, and `published` if they were trained elsewhere.
    """

    schema_version: int = SCHEMA_VERSION
    method: MethodRecord
    dataset: DatasetRecord
    seed: int
    budget_s: float | None
    budget_flop: float | None = None
    weights_from: str | None
    processes: int = 1
    training: TrainingRecord | None = None
    name: str | None = None
    training_dataset: DatasetRecord | None = None
    parent: ParentRecord | None = None
    published: PublishedWeights | None = None

    def get_training_dataset(self) -> DatasetRecord:
        """Return the dataset of the train and validation tiles."""
        return self.training_dataset or self.dataset

    def get_model_pixel_size_m(self) -> float:
        """Return the pixel size of the imagery that the weights expect."""
        return PublishedWeights.PIXEL_SIZE_M if self.published else self.get_training_dataset().pixel_size_m

    def get_training(self) -> TrainingRecord | None:
        """Return how the weights were trained, or None if a run of format 1 or 2 reused them without recording it."""
        if self.training is not None or self.weights_from is not None:
            return self.training
        return TrainingRecord(version=self.method.version, settings=self.method.settings, changes=self.method.changes)


class Scored(FrozenModel):
    """The summary scores of the test tiles under one protocol."""

    protocol: str
    signature: str
    tiles: int
    scores: dict[str, float | None]
    left_out: dict[str, int]


class MetricRecord(FrozenModel):
    """A plugin metric's mean over the tiles where it is defined, or its error message."""

    version: str
    score: float | None
    error: str | None = None


class Imported(FrozenModel):
    """The origin of imported predictions. `missing` lists the tiles without one, which were scored as empty.

    `coordinates` states how the files were read, in one line each for ``truth`` and ``proposal``.
    """

    project: str | None
    frame: str
    missing: list[str]
    coordinates: dict[str, str] = {}


class Record(Scored, Plan):
    """A finished run. An imported one has no weights, hardware or cost.

    `file_sha256` has a hash for each file and subdirectory of the run by name, such as ``scores.csv`` and
    ``predictions``. It is empty before format 3.
    """

    roadbench_version: str
    created: datetime
    weights_sha256: str | None
    hardware: Hardware | None
    cost: Cost | None
    other_protocols: list[Scored] = []
    metrics: dict[str, MetricRecord] = {}
    imported: Imported | None = None
    file_sha256: dict[str, str] = {}


class Failure(FrozenModel):
    """A run that ended without a score. `dataset` is only a name if the run failed before loading its tiles."""

    schema_version: int = SCHEMA_VERSION
    method: MethodRecord
    dataset: DatasetRecord | str
    seed: int
    budget_s: float | None
    budget_flop: float | None = None
    training: TrainingRecord | None = None
    name: str | None = None
    training_dataset: DatasetRecord | None = None
    parent: ParentRecord | None = None
    published: PublishedWeights | None = None
    error: str


def get_scores_filename(protocol: str = "standard") -> str:
    """Return the name of the per-tile score file of `protocol`."""
    return "scores.csv" if protocol == "standard" else f"scores.{protocol}.csv"


def read_record(run: PathLike) -> Record:
    """Read the record of a finished run.

    Parameters
    ----------
    run
        The run directory, or its ``record.json``.

    Returns
    -------
    Record
        The validated record. Fields that an earlier format lacks have their defaults.
    """
    path = Path(run) if Path(run).is_file() else Path(run) / RECORD_FILE
    if path.is_file():
        return read_json_model(path, Record)
    if (failure_path := path.with_name(FAILURE_FILE)).is_file():
        raise RunError(f"{run} is not a finished run. It failed: {read_json_model(failure_path, Failure).error}")
    raise RunError(f"{run} is not a finished run: it has no {RECORD_FILE}. Pass a directory from `roadbench run`.")


def read_json_model[M: FrozenModel](path: Path, model_type: type[M]) -> M:
    """Read and validate one of a run's JSON files."""
    if (size_bytes := path.stat().st_size) > MAX_RECORD_BYTES:
        raise RunError(f"{path} has {size_bytes:,} bytes, which exceeds the limit of {MAX_RECORD_BYTES >> 20} MiB.")
    try:
        document = json.loads(path.read_bytes())
        if document["schema_version"] > SCHEMA_VERSION:
            raise RunError(
                f"{path} is from a newer roadbench (format {document['schema_version']}). Upgrade to open it."
            )
        return model_type.model_validate(document)
    except ValidationError as error:
        detail = error.errors()[0]
        field = ".".join(map(str, detail["loc"]))
        raise RunError(f"{path} is not a valid record ({field}: {detail['msg']}).") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise RunError(f"{path} is not a valid record ({type(error).__name__}: {error}).") from None


def write_json_model(path: Path, model: FrozenModel) -> None:
    """Write one of a run's JSON files atomically."""
    write_text(path, model.model_dump_json(indent=2) + "\n")
