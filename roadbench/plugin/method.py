"""The interface of a method that turns imagery into road graphs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from numpy.typing import NDArray

from roadbench._utils.typing import Pixels
from roadbench.errors import RunError
from roadbench.graph import RoadGraph
from roadbench.plugin.dataset import Tile
from roadbench.plugin.settings import Settings

PRESETS = ("cpu", "gpu", "paper")
CHECKPOINT_DIRECTORY = "checkpoints"


class Tracker(Protocol):
    """The experiment tracker that ``--track`` selects."""

    def log(self, values: Mapping[str, float], step: int) -> None:
        """Log scalars by name."""

    def log_images(self, images: Mapping[str, Pixels], step: int) -> None:
        """Log (height, width, 3) 8-bit images by name."""


@dataclass(frozen=True, eq=False)
class Prediction:
    """The roads of an image.

    Attributes
    ----------
    graph
        The result of `Method.predict`.
    probabilities
        The (rows, columns) probability of road in 0..1, from the image's top-left corner, if the method has one.
    cell_size_m
        The side of a cell of `probabilities`.
    """

    graph: RoadGraph
    probabilities: NDArray[Any] | None = None
    cell_size_m: float = 1.0


@dataclass(frozen=True)
class Context:
    """The device, seed, budget and output directory of a run.

    Attributes
    ----------
    device
        A torch device, such as ``cpu`` or ``cuda:1``.
    seed
        The seed for all of the method's random number generators.
    budget_s
        The wall time that `Method.train` should use, if the user set one.
    folder
        The directory for training curves and logs, or None if the method must write no files.
    budget_flop
        The floating-point operations that `Method.train` should use, if the user set that in place of a time.
        A method that counts them reports the total in `Method.facts` as ``train_flop``.
    tracker
        Receives training curves and overlays, if the user selected one.
    """

    device: str = "cpu"
    seed: int = 0
    budget_s: float | None = None
    folder: Path | None = None
    budget_flop: float | None = None
    tracker: Tracker | None = None

    @property
    def checkpoints(self) -> Path | None:
        """The directory from which `Method.train` resumes after an interruption. It is deleted when the run ends."""
        return self.folder and self.folder / CHECKPOINT_DIRECTORY


class Method(ABC):
    """The base class of methods. Implement `predict` and, if it learns, `train`, `state` and `load_state`.

    A method never sees test labels and never scores itself.

    Parameters
    ----------
    settings
        An instance of `settings_type`.
    context
        The run's device, seed, budget and output directory.

    Attributes
    ----------
    settings_type
        The settings that users change with ``--set NAME=VALUE``.
    brief_settings
        Settings under which it trains for a few seconds and a fixed number of steps, for ``plugins check``.
    trains_in_parallel
        Whether several processes may call `train` together under torch.distributed.
    """

    settings_type: ClassVar[type[Settings]] = Settings
    brief_settings: ClassVar[Mapping[str, Any]] = {}
    trains_in_parallel: ClassVar[bool] = False

    def __init__(self, settings: Any, context: Context) -> None:
        self.settings = settings
        self.context = context

    @classmethod
    def preset(cls, name: str, dataset: str) -> Mapping[str, Any]:
        """Return the settings of a preset.

        Parameters
        ----------
        name
            ``cpu``, ``gpu`` or ``paper``.
        dataset
            The name of the dataset, for settings that depend on it.

        Returns
        -------
        Mapping
            The values that differ from the defaults of `settings_type`.
        """
        return {}

    @classmethod
    def training_settings(cls) -> frozenset[str]:
        """Return the names of the settings that only take effect in training, or that the weights depend on.

        A run that reuses weights refuses to change them, because its record would describe a training that never ran.
        """
        return frozenset()

    @classmethod
    def architecture_settings(cls) -> frozenset[str]:
        """Return the names of the settings that the weights' shapes and meaning depend on.

        A run that fine-tunes another inherits them, and refuses to change them.
        """
        return frozenset()

    @classmethod
    def load_published(cls, source: str) -> tuple[Mapping[str, Any], Mapping[str, NDArray[Any]]]:
        """Read weights that were trained outside roadbench, without running code from the file.

        Parameters
        ----------
        source
            A checkpoint file, or ``hf:OWNER/REPOSITORY/FILE`` on the Hugging Face Hub.

        Returns
        -------
        tuple
            The settings that the weights require, and the argument of `load_state`.
        """
        raise RunError(f"{source} is not a run directory, and {cls.__name__} cannot load published checkpoints.")

    @classmethod
    def diagnose(cls, device: str) -> Mapping[str, str]:
        """Check the method's requirements for ``roadbench doctor``, and raise if one is not met.

        Parameters
        ----------
        device
            The torch device to check.

        Returns
        -------
        Mapping
            A status line for each checked component.
        """
        return {}

    def initialize_from(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Make `train` continue from the `state` of another run. Only a method that overrides it can be fine-tuned."""
        raise NotImplementedError

    def train(self, train: Sequence[Tile], validation: Sequence[Tile]) -> None:  # noqa: B027
        """Fit the model, within ``context.budget_s`` or ``context.budget_flop`` if one is set.

        Parameters
        ----------
        train
            The tiles to learn from.
        validation
            The tiles for monitoring progress.
        """

    def calibrate(self, validation: Sequence[Tile]) -> None:  # noqa: B027
        """Select thresholds on `validation`. Called after `train`, or after `load_state` if weights are reused."""

    @abstractmethod
    def predict(self, image: Pixels, pixel_size_m: float) -> RoadGraph:
        """Extract the road graph of an image.

        Parameters
        ----------
        image
            A read-only (height, width, 3) 8-bit RGB array.
        pixel_size_m
            The side of a pixel.

        Returns
        -------
        RoadGraph
            The roads, as (x right, y down) in metres from the image's top-left corner.
        """

    def predict_images(self, images: Iterable[tuple[Pixels, float]]) -> Iterator[Prediction]:
        """Predict many images. Override it to batch them, or to give road probabilities.

        Parameters
        ----------
        images
            The arguments of `predict` for each image. They may be read ahead.

        Yields
        ------
        Prediction
            The result for each image, in order.
        """
        for image, pixel_size_m in images:
            yield Prediction(self.predict(image, pixel_size_m))

    def state(self) -> dict[str, NDArray[Any]]:
        """Return all learned arrays by name. They are stored as safetensors."""
        return {}

    def load_state(self, state: Mapping[str, NDArray[Any]]) -> None:  # noqa: B027
        """Restore the arrays that `Method.state` returned."""

    def facts(self) -> dict[str, str | int | float]:
        """Return statistics for the run's record, such as the parameter count."""
        return {}
