"""Runs: training, inference, evaluation, and the records that store their results."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from roadbench.runs.conformance import check_method
    from roadbench.runs.evaluation import EvaluationResult, evaluate_predictions
    from roadbench.runs.inference import load_method, predict
    from roadbench.runs.record import Record, read_record
    from roadbench.runs.runner import run
    from roadbench.runs.sweeps import sweep
    from roadbench.runs.verification import Verification, verify

__all__ = [
    "EvaluationResult",
    "Record",
    "Verification",
    "check_method",
    "evaluate_predictions",
    "load_method",
    "predict",
    "read_record",
    "run",
    "sweep",
    "verify",
]
__getattr__, _, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "conformance": ["check_method"],
        "evaluation": ["EvaluationResult", "evaluate_predictions"],
        "inference": ["load_method", "predict"],
        "record": ["Record", "read_record"],
        "runner": ["run"],
        "sweeps": ["sweep"],
        "verification": ["Verification", "verify"],
    },
)
