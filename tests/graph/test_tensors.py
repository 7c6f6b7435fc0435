import numpy as np
import pytest
import torch

from roadbench import RoadGraph
from roadbench.errors import GraphError
from roadbench.graph.finishing import Evidence, Finish, finish, graph_from_probabilities, pixel_evidence
from roadbench.methods.palis.patches import Patches

GRAPH = RoadGraph([(0, 32), (48, 32), (128, 32), (48, 96)], [(0, 1), (1, 2), (1, 3)])
PROBABILITIES = np.where(GRAPH.to_mask((96, 128), width_px=5), np.float32(0.875), np.float32(0.0625))
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.fixture(params=[(dtype, device) for dtype in (torch.float32, torch.bfloat16) for device in DEVICES], ids=str)
def to_tensor(request):
    dtype, device = request.param
    return lambda values: torch.tensor(np.array(values), dtype=dtype, device=device, requires_grad=True)


def test_graph_accepts_tensors(to_tensor):
    nodes, edges = to_tensor(GRAPH.nodes), torch.tensor(GRAPH.edges.tolist())
    assert RoadGraph(nodes, edges) == RoadGraph(nodes[None], edges[None]) == GRAPH
    assert RoadGraph(list(nodes), list(edges)) == RoadGraph([tuple(node) for node in nodes], edges) == GRAPH
    assert RoadGraph.from_linestrings(to_tensor(GRAPH.segments)) == RoadGraph.from_linestrings(GRAPH.segments)
    assert GRAPH.transformed(to_tensor(2), to_tensor([1, 3])) == GRAPH.transformed(2, (1, 3))


def test_tracing_accepts_a_batch_of_one_tensor(to_tensor):
    batch, expected = to_tensor(PROBABILITIES)[None, None], graph_from_probabilities(PROBABILITIES)
    assert expected.length_m > 150
    assert graph_from_probabilities(batch, to_tensor(0.5).detach()) == expected
    assert RoadGraph.from_mask(batch) == RoadGraph.from_mask(PROBABILITIES)
    assert RoadGraph.from_mask(batch > 0.5) == RoadGraph.from_mask(PROBABILITIES > 0.5)
    finished = finish(GRAPH, pixel_evidence(PROBABILITIES, 0.5), (96, 128), Finish())
    cells = batch[..., ::2, ::2]
    for evidence in (pixel_evidence(batch, 0.5), Evidence(cells, cells > 1, 2, 0.5)):
        assert finish(GRAPH, evidence, batch.shape[2:], Finish()) == finished


def test_palis_patches_accept_tensors(to_tensor):
    classes, segments = np.eye(4, dtype=np.float32)[[[0, 1]]], np.full((1, 2, 4), 3, np.float32)
    patches = Patches(to_tensor(classes)[None], to_tensor(segments)[None], (8, 16))
    np.testing.assert_array_equal(patches.classes, classes, strict=True)
    np.testing.assert_array_equal(patches.segments, segments, strict=True)


@pytest.mark.parametrize("trace", [graph_from_probabilities, RoadGraph.from_mask])
def test_several_channels_and_logits_are_rejected(trace):
    probabilities = torch.tensor(PROBABILITIES)
    with pytest.raises(GraphError, match=r"\(2, 96, 128\)"):
        trace(probabilities.expand(1, 2, -1, -1))
    with pytest.raises(GraphError, match=r"logits|threshold"):
        trace(probabilities.logit() + torch.linspace(0, 0.1, 128))
