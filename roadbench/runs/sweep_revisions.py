"""Selection of a sweep job's run directory: a job gets a new revision when its method or its data has changed."""

import logging
import re
from collections import defaultdict
from contextlib import chdir
from pathlib import Path

from roadbench.errors import RoadbenchError, format_exception
from roadbench.runs.directory import read_plan
from roadbench.runs.planning import RunSetup
from roadbench.runs.provenance import has_same_data
from roadbench.runs.record import RECORD_FILE, Plan, read_record
from roadbench.runs.run_data import RunData, load_run_data
from roadbench.runs.storage import list_training_files
from roadbench.runs.sweep_file import Job

log = logging.getLogger("roadbench")

_REVISION_PATTERN = re.compile(r"(.+?)(?:-rev([0-9]+))?")


class RunDirectorySelector:
    """Maps each job to ``NAME``, ``NAME-rev2``, ... under `output_directory`. No directory is created or modified.

    `base_directory` is the working directory of the runs, to which paths in a dataset's settings are relative.
    """

    def __init__(self, output_directory: Path, base_directory: Path) -> None:
        self._output_directory, self._base_directory = output_directory, base_directory
        self._data_by_key: dict[str, RunData | None] = {}
        self._is_same_data_by_key: dict[tuple[str, str], bool] = {}
        self._revisions: defaultdict[str, dict[int, Path]] = defaultdict(dict)
        for path in output_directory.glob("*"):
            if match := _REVISION_PATTERN.fullmatch(path.name):
                self._revisions[match[1]][int(match[2] or 1)] = path

    def select_directory(self, job: Job) -> Path:
        """Return a revision that is up to date, preferably a finished one, or else the path of a new one."""
        revisions, change = self._revisions[job.name], None
        for directory in sorted(revisions.values(), key=lambda path: (not (path / RECORD_FILE).exists(), path)):
            if (directory / RECORD_FILE).exists():
                stored: Plan | None = read_record(directory)
            else:  # Without training files it holds no work, and can start again under any plan.
                stored = read_plan(directory) if list_training_files(directory) else None
            if stored is None or (change := self._describe_change(stored, job)) is None:
                return directory
        if not revisions:
            return self._output_directory / job.name
        name = f"{job.name}-rev{max(revisions) + 1}"
        log.info("%s is repeated as %s: %s.", job.name, name, change)
        return self._output_directory / name

    def _describe_change(self, stored: Plan, job: Job) -> str | None:
        """Return how the method, the weights or the data of `job` have changed since `stored`, or None."""
        # The stored preset, because the default one depends on the GPUs of the machine that plans the sweep.
        setup = job.resolve_setup("cpu", preset=None if "weights" in job.options else stored.method.preset)
        method, weights = setup.method_record, setup.reused or setup.parent
        if method.version != stored.method.version:
            return f"the method's version was {stored.method.version} and is now {method.version}"
        if weights and weights.sha256 != (stored.weights_from or (stored.parent and stored.parent.weights_sha256)):
            return f"the weights in {weights.source} have changed"
        if names := [name for name, old in stored.method.settings.items() if method.settings.get(name, old) != old]:
            return f"the method's defaults have changed for {', '.join(names)}"
        return None if self._has_same_data(stored, job, setup) else "the dataset's tiles have changed"

    def _has_same_data(self, stored: Plan, job: Job, setup: RunSetup) -> bool:
        """Compare fingerprints, loading each dataset once. Data that cannot be loaded counts as unchanged."""
        sources = (setup.training_source, setup.test_source)
        identities = [source and (source.name, source.dataset.settings, source.data_dir) for source in sources]
        if (key := repr((identities, job.options["limit"], job.options.get("weights")))) not in self._data_by_key:
            self._data_by_key[key] = None
            try:
                with chdir(self._base_directory):
                    self._data_by_key[key] = load_run_data(*sources, setup.reused)
            except (RoadbenchError, OSError) as error:
                names = " or ".join(source.name for source in sources if source)
                log.warning("Cannot check whether %s has changed since its runs: %s.", names, format_exception(error))
        if (data := self._data_by_key[key]) is None:
            return True
        if (comparison := (key, stored.dataset.fingerprint)) not in self._is_same_data_by_key:
            self._is_same_data_by_key[comparison] = has_same_data(stored, data.dataset, data.training_splits)
        return self._is_same_data_by_key[comparison]
