"""Attribution of lost APLS to kinds of error, by repairing them as TIDE (Bolya et al., 2020) does for detection."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING

from roadbench._utils.parallel import parallel_map
from roadbench._utils.progress import track_progress
from roadbench._utils.typing import Floats
from roadbench.errors import DatasetError, GraphError, ProtocolError, format_unknown_name
from roadbench.graph import RoadGraph
from roadbench.metrics._apls.score import score_apls
from roadbench.metrics.alignment import GraphLike, GraphPair, align_graphs
from roadbench.metrics.coordinates import convert_to_protocol_frame
from roadbench.metrics.protocols import Protocol, get_protocol

if TYPE_CHECKING:
    import pandas as pd

    from roadbench.metrics._explain.repairs import GraphDifference

ERROR_KINDS = ("missing_roads", "gaps", "false_roads", "false_connections", "offsets")
_MAX_TOTAL_LENGTH_M = 2e6  # Per graph. Matching holds a node for every 3 m.


@dataclass(frozen=True)
class Explanation:
    """The APLS that a proposal loses, by kind of error. All values are on APLS's scale of 0..1.

    ``1 - apls == sum(losses.values()) + remainder == sum(gains.values()) + interaction + remainder``

    Attributes
    ----------
    losses
        By the names in `ERROR_KINDS`: the gain from repairing that kind, averaged over all orders of the five repairs
        (its Shapley value).
    gains
        The gain from repairing only that kind. It is negative if the repair lowers APLS.
    remainder
        The APLS that is still lost after all five repairs.
    """

    apls: float
    losses: dict[str, float]
    gains: dict[str, float]
    remainder: float

    @property
    def interaction(self) -> float:
        """The gain from all five repairs together, minus the sum of `gains`."""
        return math.fsum(self.losses.values()) - math.fsum(self.gains.values())


@dataclass(frozen=True)
class TileExplanations:
    """The explanation of each tile by tile id, and their mean, which explains the protocol's APLS."""

    signature: str
    summary: Explanation
    tiles: dict[str, Explanation] = field(repr=False)

    @property
    def rows(self) -> dict[str, dict[str, float]]:
        """By tile id, the columns ``loss_KIND``, ``loss_remainder`` and ``gain_KIND``."""
        return {
            tile: {f"loss_{kind}": loss for kind, loss in explanation.losses.items()}
            | {"loss_remainder": explanation.remainder}
            | {f"gain_{kind}": gain for kind, gain in explanation.gains.items()}
            for tile, explanation in self.tiles.items()
        }

    @property
    def table(self) -> "pd.DataFrame":
        """``apls`` and the `rows`, as a DataFrame indexed by tile."""
        import pandas as pd

        rows = {tile: {"apls": self.tiles[tile].apls, **row} for tile, row in self.rows.items()}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("tile")


def explain_apls(truth: GraphLike, proposal: GraphLike, protocol: str | Protocol = "standard") -> Explanation:
    """Split the APLS that `proposal` loses among `ERROR_KINDS`.

    Parameters
    ----------
    truth, proposal
        `RoadGraph`s or NetworkX graphs, in metres.
    protocol
        ``standard``, or the result of `get_protocol` for it.

    Returns
    -------
    Explanation
        The score, and the loss and gain of each kind.

    Raises
    ------
    ProtocolError
        If `protocol` is not ``standard``, or excludes APLS.
    """
    protocol = get_explainable_protocol(protocol)
    truth, proposal = _canonicalize_pair(truth, proposal, protocol)
    score = score_apls(truth, proposal, protocol).score
    losses, gains = dict.fromkeys(ERROR_KINDS, 0.0), dict.fromkeys(ERROR_KINDS, 0.0)
    if score == 1:
        return Explanation(score, losses, gains, 0.0)

    difference = _compute_difference(truth, proposal)
    errors = difference.truth_errors | difference.proposal_errors
    kinds = [kind for kind in ERROR_KINDS if kind == "offsets" or len(errors[kind])]
    scores: dict[frozenset[str], float] = {frozenset(): score}
    for size in range(1, len(kinds) + 1):
        for subset in map(frozenset, combinations(kinds, size)):
            _, repaired = convert_to_protocol_frame(RoadGraph(), difference.apply_repairs(subset), protocol)
            scores[subset] = score_apls(truth, repaired, protocol).score
            for kind in subset:
                losses[kind] += (scores[subset] - scores[subset - {kind}]) / (size * math.comb(len(kinds), size))
    gains |= {kind: scores[frozenset([kind])] - score for kind in kinds}
    return Explanation(score, losses, gains, 1 - scores[frozenset(kinds)])


def explain_tiles(
    graphs: Mapping[str, GraphPair],
    protocol: str | Protocol = "standard",
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> TileExplanations:
    """Apply `explain_apls` to every tile.

    Parameters
    ----------
    graphs
        The (truth, proposal) by tile id, such as `Evaluation.graphs`.
    protocol
        See `explain_apls`.
    jobs, scheduler
        See `evaluate`.

    Returns
    -------
    TileExplanations
        The explanation of each tile, and their mean.

    Raises
    ------
    DatasetError
        If `graphs` is empty.
    """
    protocol = get_explainable_protocol(protocol)
    if not graphs:
        raise DatasetError("graphs is empty. To fill Evaluation.graphs, pass keep_graphs=True to evaluate_protocols.")
    outputs = parallel_map(partial(_explain_tile, protocol), list(graphs.items()), jobs, scheduler)
    results = list(track_progress(outputs, "Explaining", len(graphs)))
    summary = Explanation(
        math.fsum(result.apls for result in results) / len(results),
        {kind: math.fsum(result.losses[kind] for result in results) / len(results) for kind in ERROR_KINDS},
        {kind: math.fsum(result.gains[kind] for result in results) / len(results) for kind in ERROR_KINDS},
        math.fsum(result.remainder for result in results) / len(results),
    )
    return TileExplanations(protocol.signature, summary, dict(zip(graphs, results, strict=True)))


def repair_proposal(truth: GraphLike, proposal: GraphLike, kinds: str | Collection[str]) -> RoadGraph:
    """Return the graph that `explain_apls` scores for one or more of `ERROR_KINDS`, in the aligned graphs' frame."""
    kinds = [kinds] if isinstance(kinds, str) else kinds
    for kind in kinds:
        if kind not in ERROR_KINDS:
            raise ValueError(format_unknown_name("kind of error", kind, ERROR_KINDS))
    truth, proposal = align_graphs(truth, proposal)
    repaired = _compute_difference(*_canonicalize_pair(truth, proposal, get_protocol())).apply_repairs(kinds)
    return RoadGraph(repaired.nodes, repaired.edges, truth.georeference or proposal.georeference)


def locate_errors(truth: GraphLike, proposal: GraphLike) -> dict[str, Floats]:
    """Return the (n, 2, 2) segments of each of `ERROR_KINDS`, in the aligned graphs' frame.

    A gap or false connection at a single point is a segment of zero length. The segments of ``offsets`` lead from
    points of the proposal to their matches on the truth, where those are over 4 m apart.
    """
    return _compute_difference(*_canonicalize_pair(truth, proposal, get_protocol())).get_segments()


def get_explainable_protocol(protocol: str | Protocol) -> Protocol:
    """Look up `protocol`. Raise `ProtocolError` unless it is ``standard`` and includes APLS."""
    protocol = get_protocol(protocol)
    if protocol.is_legacy:
        raise ProtocolError(
            f"APLS can be explained only under protocol 'standard'; got {protocol.name!r}, whose scores depend on "
            "node order and subdivision, which a repair changes."
        )
    return protocol.select_metrics("apls") if protocol.apls is None else protocol


def _canonicalize_pair(truth: GraphLike, proposal: GraphLike, protocol: Protocol) -> GraphPair:
    pair = align_graphs(truth, proposal)
    for role, graph in zip(("truth", "proposal"), pair, strict=True):
        if graph.length_m > _MAX_TOTAL_LENGTH_M:
            raise GraphError(
                f"The {role} has {graph.length_m / 1000:,.0f} km of road; the limit for explaining APLS is "
                f"{_MAX_TOTAL_LENGTH_M / 1000:,.0f} km. Split it into tiles."
            )
    return convert_to_protocol_frame(*pair, protocol)


def _compute_difference(truth: RoadGraph, proposal: RoadGraph) -> "GraphDifference":
    from roadbench.metrics._explain.repairs import compute_difference  # Lazy, because it imports SciPy.

    return compute_difference(truth, proposal)


def _explain_tile(protocol: Protocol, task: tuple[str, GraphPair]) -> Explanation:
    tile, pair = task
    try:
        return explain_apls(*pair, protocol)
    except GraphError as error:
        raise GraphError(f"Tile {tile}: {error}") from error
