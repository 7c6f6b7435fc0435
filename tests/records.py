"""Synthetic run records with given per-tile scores."""

import hashlib
from datetime import UTC, datetime

import numpy as np

from roadbench.formats.score_tables import write_scores
from roadbench.metrics import get_protocol
from roadbench.metrics.evaluation import TILE_COLUMNS, summarize_scores
from roadbench.runs.record import Record, write_json_model

TILE_SCORES = np.random.default_rng(0).uniform(0.1, 0.9, 60)
MARKUP_NAMES = ["<script>alert(1)</script>", "=cmd|' /C calc'!A0", "a|b", "_x_ 100%", "[bold]\\input{x} $y$ & **z**"]
"""Names that HTML, a spreadsheet, Markdown, Rich or LaTeX would interpret unless they are escaped."""


def write_record(directory, scores, method="m", seed=0, dataset="synthetic", record_fields=None, **dataset_fields):
    """Write a run to `directory` and return that path.

    `scores` is a dict by tile id, or a sequence for the tiles t0, t1, ...; all metrics of a tile get its score.
    `record_fields` override fields of the `Record`, and `dataset_fields` those of its `DatasetRecord`.
    """
    if not isinstance(scores, dict):
        scores = {f"t{index}": score for index, score in enumerate(np.asarray(scores).tolist())}
    junction_counts = {"junction_total": 1.0, "junction_extra": 0.0}
    rows = {tile_id: dict.fromkeys(TILE_COLUMNS, score) | junction_counts for tile_id, score in scores.items()}
    write_scores(directory / "scores.csv", ["tile"], {(tile_id,): row for tile_id, row in rows.items()})
    defaults = {"name": dataset, "version": "1", "settings": {}, "fingerprint": "f", "subset": False, "notes": []}
    record = Record(
        method={"name": method, "version": "1", "preset": "cpu", "settings": {}, "changes": {}},
        dataset=defaults | {"pixel_size_m": 1, "split": {"test": list(rows)}} | dataset_fields,
        seed=seed,
        created=datetime.now(UTC),
        roadbench_version="0",
        **dict.fromkeys(("budget_s", "weights_from", "weights_sha256", "hardware", "cost")),
        **vars(summarize_scores(rows, get_protocol())),
    )
    hashes = {"scores.csv": hashlib.sha256((directory / "scores.csv").read_bytes()).hexdigest()}
    record = Record(**dict(record) | {"file_sha256": hashes} | (record_fields or {}))
    write_json_model(directory / "record.json", record)
    return directory
