import pytest

from roadbench import write_graph
from roadbench.errors import FormatError
from roadbench.formats import read_graphs
from roadbench.formats.frame_detection import detect_frame, parse_frame
from roadbench.formats.pairing import pair_files
from tests.formats.helpers import FRAME_TRANSFORMS, SPACENET_TILES, parse_apls
from tests.graphs import generate_graph, perturb_graph
from tests.shared import PARITY_DIRECTORY, needs_shared


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ("sideways", "Unknown frame 'sideways'"),
        ("cropped,flipped", "Invalid frame 'flipped'"),
        ("shifted=x", "Invalid frame 'shifted=x'"),
        ("scaled=0", "non-zero"),
    ],
)
def test_invalid_frame_is_rejected(frame, message):
    with pytest.raises(FormatError, match=message):
        parse_frame(frame)


@pytest.mark.parametrize("frame", list(FRAME_TRANSFORMS)[1:])
def test_frame_mismatch_is_reported_instead_of_scored(evaluate_spacenet, tmp_path, frame):
    for tile_id, graph in SPACENET_TILES.items():
        proposal = perturb_graph(graph, 0, noise=0.5, drop=0.02)
        write_graph(FRAME_TRANSFORMS[frame](proposal), tmp_path / f"out/{tile_id}.p")
    result = evaluate_spacenet("out")
    assert (result.code, result.out) == (1, "")
    assert f"--frame {frame} to apply that, or --frame as-is to skip this check" in result.err
    assert parse_apls(evaluate_spacenet("out --frame as-is")) < 0.2
    assert parse_apls(evaluate_spacenet(f"out --frame {frame}")) > 0.7


def test_unrelated_prediction_is_scored(evaluate_spacenet, tmp_path):
    for seed, tile_id in enumerate(SPACENET_TILES, 50):
        write_graph(generate_graph(seed, 400), tmp_path / f"out/{tile_id}.p")
    assert parse_apls(evaluate_spacenet("out")) < 0.1


@needs_shared
def test_real_upright_pairs_have_no_frame_mismatch():
    for directory in (PARITY_DIRECTORY / "pairs").iterdir():
        assert pair_files(directory / "truth.json", directory / "proposal.json").frame == "as-is"
    truths, proposals = (read_graphs(PARITY_DIRECTORY / "spacenet-test" / side) for side in ("truth", "proposal"))
    assert [tile_id for tile_id in truths if detect_frame([(truths[tile_id], proposals[tile_id])])] == []
