"""Result types of the metrics. Scores are in 0..1, and positions are in the metres of the aligned graphs."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from roadbench._utils.typing import Bools, Floats

_MAX_WORST_PATH_COUNT = 10
_MIN_REPORTED_RELATIVE_ERROR = 1e-6
_RANKING_LENGTH_OFFSET_M = 20.0  # Added to the denominator, so that paths of 1 or 2 m do not rank first.


def compute_harmonic_mean(a: float, b: float) -> float:
    """Return the harmonic mean of two scores, or 0 if both are 0."""
    return 0.0 if a + b == 0 else 2 * a * b / (a + b)


class PathError(NamedTuple):
    """A path between two control points. `other_length_m` is infinite if the other graph has no such path."""

    start: tuple[float, float]
    end: tuple[float, float]
    length_m: float
    other_length_m: float


@dataclass(frozen=True, eq=False)
class AplsDirection:
    """APLS in one direction: the source graph's paths, compared with those in the target graph.

    Attributes
    ----------
    pairs
        The number of pairs of control points that were scored.
    sampled
        Whether path lengths were compared from a seeded sample of the control points.
    control_points, matched
        The control points' (n, 2) positions, and whether each has a match in the target graph.
    """

    score: float
    pairs: int
    sampled: bool
    control_points: Floats = field(repr=False)
    matched: Bools = field(repr=False)
    _worst_path_table: Floats = field(repr=False)  # Rows of (start index, end index, length_m, other_length_m).

    @property
    def unmatched(self) -> Floats:
        """The positions of the control points without a match in the target graph."""
        return self.control_points[~self.matched]

    @property
    def worst_paths(self) -> list[PathError]:
        """Up to ten paths with the largest relative length errors, no two of which share a control point.

        Paths that the target graph lacks come first, shortest first, because a short one localises the gap best.
        """
        starts, ends, lengths_m, other_lengths_m = self._worst_path_table.T
        errors = np.abs(other_lengths_m - lengths_m) / (lengths_m + _RANKING_LENGTH_OFFSET_M)
        paths: list[PathError] = []
        used_points: set[int] = set()
        for row in np.lexsort((lengths_m, -errors)):
            if len(paths) == _MAX_WORST_PATH_COUNT or errors[row] < _MIN_REPORTED_RELATIVE_ERROR:
                break
            start, end = int(starts[row]), int(ends[row])
            if used_points.isdisjoint((start, end)):
                used_points |= {start, end}
                (x0, y0), (x1, y1) = self.control_points[[start, end]].tolist()
                paths.append(PathError((x0, y0), (x1, y1), float(lengths_m[row]), float(other_lengths_m[row])))
        return paths


@dataclass(frozen=True, eq=False)
class AplsResult:
    """Average path length similarity. `score` can be NaN only under protocols that reproduce the Go scorer."""

    score: float
    truth_to_proposal: AplsDirection
    proposal_to_truth: AplsDirection
    signature: str


@dataclass(frozen=True, eq=False)
class TopoResult:
    """Similarity of the roads reachable from seeds on the truth.

    Attributes
    ----------
    seeds
        The seeds' (n, 2) positions.
    paired, kept
        Whether each seed was located on the proposal, and whether it remained after pruning.
    seed_precision, seed_recall
        Each seed's scores; 0 if it is unpaired.
    """

    precision: float
    recall: float
    f1: float
    signature: str
    seeds: Floats = field(repr=False)
    paired: Bools = field(repr=False)
    kept: Bools = field(repr=False)
    seed_precision: Floats = field(repr=False)
    seed_recall: Floats = field(repr=False)


@dataclass(frozen=True, eq=False)
class GeoResult:
    """Similarity of the positions of all roads, regardless of their connectivity.

    Attributes
    ----------
    found, missed, false
        (n, 2) positions of true samples with and without a match, and of unmatched proposed ones.
    """

    precision: float
    recall: float
    f1: float
    signature: str
    found: Floats = field(repr=False)
    missed: Floats = field(repr=False)
    false: Floats = field(repr=False)


@dataclass(frozen=True, eq=False)
class JunctionResult:
    """Similarity of junctions and their arms.

    Attributes
    ----------
    total
        The number of true junctions.
    correct, extra
        The summed fractions of matched true arms and of unmatched proposed arms. A false junction adds 1 to `extra`.
    found, missed, false
        (n, 2) positions of true junctions with and without a match, and of unmatched proposed ones.
    """

    precision: float
    recall: float
    f1: float
    total: int
    correct: float
    extra: float
    signature: str
    found: Floats = field(repr=False)
    missed: Floats = field(repr=False)
    false: Floats = field(repr=False)
