from dataclasses import replace

import pytest

from roadbench.errors import ProtocolError
from roadbench.metrics import PROTOCOLS, apls, get_protocol, junction_f1, topo
from tests.graphs import CROSSROADS, OVERPASS


def test_signature_lists_version_and_changed_constants():
    assert apls(CROSSROADS, OVERPASS).signature == "standard|v2|apls.max_sources=4096|apls.seed=0"
    protocol = get_protocol("standard", {"apls.snap_radius": 6})
    assert "apls.snap_radius=6.0" in apls(CROSSROADS, OVERPASS, protocol).signature
    result = junction_f1(CROSSROADS, OVERPASS, "roadtracer", pixel_size_m=0.6)
    assert result.signature == "roadtracer|v1|pixel_size_m=0.6"
    assert "topo.radius_deg=0.0015" in replace(PROTOCOLS["cityscale"], topo=PROTOCOLS["spacenet"].topo).signature


def test_changed_constant_affects_score():
    proposal = CROSSROADS.transformed(offset=(5, 0))
    protocol = get_protocol("standard", {"apls.snap_radius": 6})
    assert apls(CROSSROADS, proposal, protocol).score > apls(CROSSROADS, proposal).score


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("citysale", {}, "Did you mean 'cityscale'"),
        ("standard", {"changes": {"apls.radius": 1}}, "apls.snap_radius"),
        ("standard", {"changes": {"apls.spacing": 0}}, "apls.spacing must be above 0; got 0"),
        ("standard", {"changes": {"apls.spacing": "far"}}, "apls.spacing must be a number; got 'far'"),
        ("standard", {"changes": {"apls.spacing": "inf"}}, "apls.spacing must be below"),
        ("standard", {"changes": {"apls.seed": -1}}, "apls.seed must be 0 or more; got -1"),
        ("standard", {"changes": {"apls.seed": 0.5}}, "apls.seed must be an integer; got 0.5"),
        ("standard", {"pixel_size_m": 0.6}, "pixel_size_m=0.6 does not apply"),
        ("standard", {"window_px": (0, 0, 5, 5)}, "window_px=.* does not apply"),
        ("vecroad", {"window_px": (0, 0, 5)}, "window_px must have 4 values"),
        ("vecroad", {"window_px": (0, 0, -1, 5)}, "left < right"),
    ],
)
def test_get_protocol_rejects_invalid_arguments(name, arguments, message):
    with pytest.raises(ProtocolError, match=message):
        get_protocol(name, **arguments)


@pytest.mark.parametrize(
    ("metric", "protocol", "message"),
    [
        (topo, "vecroad", "has no topo"),
        (apls, "roadtracer", "has no apls"),
        (junction_f1, "spacenet", "has no junction"),
    ],
)
def test_metric_rejects_protocol_that_lacks_it(metric, protocol, message):
    with pytest.raises(ProtocolError, match=message):
        metric(CROSSROADS, OVERPASS, protocol)
