import os
import pickle

import numpy as np
import pytest

from roadbench import read_graph
from roadbench.errors import FormatError
from tests.graphs import make_graph


def test_python_2_and_numpy_pickles_are_read_as_row_column(tmp_path):
    python_2_pickle = b"(dp0\n(I1\nI2\ntp1\n(lp2\n(F30.0\nL40L\ntp3\nas."
    numpy_adjacency = {(np.int64(1), np.float32(2)): [(30, np.float64(40))]}
    for content in (python_2_pickle, *(pickle.dumps(numpy_adjacency, protocol) for protocol in (0, 2, 5))):
        (tmp_path / "a.p").write_bytes(content)
        assert read_graph(tmp_path / "a.p") == make_graph([(2, 1), (40, 30)])


def test_pickle_does_not_execute_code(tmp_path):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    (tmp_path / "a.p").write_bytes(pickle.dumps({(0, 0): [MkdirOnUnpickle()]}))
    with pytest.raises(FormatError, match=r"a\.p.*would run \w+\.mkdir"):
        read_graph(tmp_path / "a.p")
    assert not (tmp_path / "executed").exists()
