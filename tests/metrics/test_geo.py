import numpy as np
import pytest
from hypothesis import given
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial.distance import cdist

from roadbench.errors import GraphError, ProtocolError
from roadbench.metrics import geo, get_protocol, junction_f1, topo
from tests.graphs import CROSSROADS, OVERPASS, any_pairs, make_graph

ROAD = [(0, 0), (1000, 0)]


def test_samples_are_spaced_by_step():
    samples = geo(make_graph(ROAD), make_graph(ROAD)).found
    np.testing.assert_allclose(np.diff(samples[:, 0]), 5.56, atol=0.01)
    assert len(samples) == 180


@pytest.mark.parametrize(("offset_m", "expected"), [(11, 1), (11.2, 0)])
def test_samples_match_within_radius(offset_m, expected):
    assert geo(make_graph(ROAD), make_graph(ROAD).transformed(offset=(0, offset_m))).f1 == expected


def test_unconnected_false_road_costs_its_share_of_length():
    roads = [[(0, 0), (500, 0), (1000, 0)], [(500, -800), (500, 0), (500, 800)]]
    truth, proposal = make_graph(*roads), make_graph(*roads, [(0, 900), (900, 900)])
    result = geo(truth, proposal)
    assert (result.precision, result.recall) == pytest.approx((2600 / 3500, 1), abs=0.002)
    assert (result.false[:, 1] == 900).all()
    assert geo(proposal, truth).missed.tolist() == result.false.tolist()
    assert topo(truth, proposal).precision == junction_f1(truth, proposal).f1 == 1


def test_doubled_road_halves_precision():
    result = geo(make_graph(ROAD), make_graph([(0, -3), (1000, -3)], [(0, 3), (1000, 3)]))
    assert (result.precision, result.recall) == (0.5, 1)


def test_dotted_line_does_not_count_as_road():
    dots = [[(x, 0), (x + 0.01, 0)] for x in range(505, 1000, 5)]
    assert geo(make_graph(ROAD), make_graph([(0, 0), (500, 0)], *dots)).recall == 0.5


def test_connectivity_does_not_matter():
    assert geo(CROSSROADS, OVERPASS).f1 == 1


@given(any_pairs)
def test_match_count_equals_scipy_maximum_matching(pair):
    truth_xy, proposal_xy = (geo(graph, graph).found for graph in pair)
    is_candidate = csr_array(cdist(truth_xy, proposal_xy) < 11.1111)
    assert len(geo(*pair).found) == (maximum_bipartite_matching(is_candidate) >= 0).sum()


def test_geo_rejects_legacy_protocol_and_excessive_sample_count():
    with pytest.raises(ProtocolError, match=r"has no geo metric\. Use one of: standard"):
        geo(CROSSROADS, OVERPASS, "spacenet")
    with pytest.raises(GraphError, match=r"geo\.step_deg=1e-12 gives"):
        geo(CROSSROADS, OVERPASS, get_protocol("standard", {"geo.step_deg": 1e-12}))
