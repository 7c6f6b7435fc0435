import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image

from roadbench import RoadGraph
from roadbench.errors import FormatError
from roadbench.metrics import apls, geo, get_protocol, topo
from roadbench.plotting.error_map import save_error_map
from roadbench.plotting.overlay import PROPOSAL_COLOR, TRUTH_COLOR
from tests.graphs import make_graph

STANDARD = get_protocol("standard")
SHARED_ROADS = ([(0, 100), (100, 100), (250, 100), (400, 100), (500, 100)], [(100, 100), (100, 300)])
TRUTH = make_graph(*SHARED_ROADS, [(250, 100), (250, 300)])
PROPOSAL = make_graph(*SHARED_ROADS, [(400, 100), (400, 0)])


@pytest.fixture
def saved_figures(monkeypatch):
    figures, savefig = [], Figure.savefig

    def record_figure(figure, *args, **kwargs):
        figures.append(figure)
        savefig(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return figures


def get_markers(axes):
    """Return the positions in each scatter plot, by label. The first two collections are the graphs."""
    return {markers.get_label().rpartition(" (")[0]: markers.get_offsets().tolist() for markers in axes.collections[2:]}


def test_error_map_shows_graphs_scores_and_error_positions(tmp_path, saved_figures):
    save_error_map(tmp_path / "a.png", TRUTH, PROPOSAL, STANDARD, np.full((150, 250, 3), 255, np.uint8), 2.0)
    apls_axes, topo_axes, junction_axes, geo_axes = saved_figures[0].axes
    for axes in saved_figures[0].axes:
        assert axes.yaxis_inverted()
        assert list(axes.images[0].get_extent()) == [0, 500, 300, 0]
        np.testing.assert_array_equal(axes.collections[0].get_segments(), TRUTH.segments)
        np.testing.assert_array_equal(axes.collections[1].get_segments(), PROPOSAL.segments)

    assert apls_axes.get_title().startswith(f"APLS {100 * apls(TRUTH, PROPOSAL).score:.1f} ")
    assert {x for x, _ in get_markers(apls_axes)["unmatched true control points"]} == {250}
    assert {x for x, _ in get_markers(apls_axes)["unmatched proposed control points"]} == {400}
    assert topo_axes.get_title().startswith(f"TOPO F1 {100 * topo(TRUTH, PROPOSAL).f1:.1f} ")
    assert {round(x) for x, _ in get_markers(topo_axes)["unpaired seeds"]} == {250}
    assert junction_axes.get_title() == "Junction F1 50.0 (precision 50.0, recall 50.0)"
    assert get_markers(junction_axes) == {"found": [[100, 100]], "missed": [[250, 100]], "false": [[400, 100]]}
    assert geo_axes.get_title().startswith(f"GEO F1 {100 * geo(TRUTH, PROPOSAL).f1:.1f} ")

    with Image.open(tmp_path / "a.png") as image:
        pixels = np.asarray(image.convert("RGB")) / 255
    for panel in np.array_split(pixels, 4, axis=1):
        for color in (TRUTH_COLOR, PROPOSAL_COLOR):
            assert np.isclose(panel, to_rgb(color), atol=0.15).all(axis=2).sum() > 200


def test_error_map_of_empty_proposal_marks_all_junctions_missed(tmp_path, saved_figures):
    save_error_map(tmp_path / "a.svg", TRUTH, RoadGraph(), STANDARD)
    assert get_markers(saved_figures[0].axes[2]) == {"found": [], "missed": [[100, 100], [250, 100]], "false": []}
    assert "missed (2)" in (tmp_path / "a.svg").read_text()


def test_unsupported_suffix_is_rejected_before_writing(tmp_path):
    with pytest.raises(FormatError, match=r"must end in one of \.png"):
        save_error_map(tmp_path / "a.json", TRUTH, PROPOSAL, STANDARD)
    assert not list(tmp_path.iterdir())
