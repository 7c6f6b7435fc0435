"""For any input, a reader returns a graph or raises a FormatError whose message includes the file name."""

import pickle
import struct
import subprocess
import sys
import zlib

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from roadbench import RoadGraph, read_graph, write_graph
from roadbench.errors import FormatError
from tests.formats.helpers import UTM_FRAME, VECTOR_SUFFIXES
from tests.graphs import CROSSROADS

SUFFIXES = [*VECTOR_SUFFIXES, ".png", ".tif"]
FUZZ_TOKENS = [
    b"",
    b"nan",
    b"1e999",
    b"-1",
    b"9" * 30,
    b"null",
    b"[]",
    b"{}",
    b'"',
    b"\n\n",
    b",",
    b"(",
    b"\0",
    b"true",
    b" 7",
]
# Each mutation is (relative offset, deleted byte count, inserted bytes).
mutation_lists = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 8), st.sampled_from(FUZZ_TOKENS) | st.binary(max_size=3)),
    min_size=1,
    max_size=3,
)


@pytest.fixture(scope="module")
def valid_contents(tmp_path_factory):
    directory = tmp_path_factory.mktemp("valid")
    for suffix in SUFFIXES:
        write_graph(CROSSROADS.to_frame(UTM_FRAME), directory / f"a{suffix}")
    return {suffix: (directory / f"a{suffix}").read_bytes() for suffix in SUFFIXES}


@pytest.mark.parametrize("suffix", SUFFIXES)
@given(mutations=mutation_lists)
@example(mutations=[(0.25, 6, b""), (0.25, 8, b"")])  # Raises a raw GDAL error after the TIFF has opened.
def test_fuzzed_file_returns_graph_or_raises_format_error(valid_contents, tmp_path, suffix, mutations):
    content = bytearray(valid_contents[suffix])
    for relative_offset, length, replacement in mutations:
        content[(start := int(relative_offset * len(content))) : start + length] = replacement
    (path := tmp_path / f"fuzzed{suffix}").write_bytes(content)
    try:
        result = read_graph(path)
    except FormatError as error:
        result = str(error)
    assert isinstance(result, RoadGraph) or path.name in result


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_truncated_file_is_rejected(roadbench, valid_contents, tmp_path, suffix):
    (tmp_path / f"truncated{suffix}").write_bytes(valid_contents[suffix][: len(valid_contents[suffix]) * 2 // 5])
    exit_code, _, stderr = roadbench(f"convert truncated{suffix} out.json")
    assert (exit_code, stderr.count("\n"), f"truncated{suffix}" in stderr) == (1, 1, True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.p", pickle.dumps({(0, float("nan")): [(1, 1)]}), "not finite"),
        ("a.p", pickle.dumps({(0, 1e30): [(1, 1)]}), "beyond the limit"),
        ("a.p", pickle.dumps([1, 2]), "expected a dict.*top-level object has type list"),
        ("a.p", pickle.dumps({(0, 0): 1}), "neighbour list has type int"),
        ("a.p", pickle.dumps({(0, 0): ["ab"]}), "node has type str"),
        ("a.p", pickle.dumps({(0, 0): [(1, 2, 3)]}), "node has 3 coordinates"),
        ("a.p", pickle.dumps({(0, 0): [(1, "2")]}), "coordinate has type str"),
        ("a.p", pickle.dumps({(((0,),),): []}), "nested too deeply"),
        ("a.p", pickle.dumps({(0,) * 257: []}), "tuple is too long"),
        ("a.graph", b"0 0\n1 nan\n\n0 1\n", "not finite"),
        ("a.graph", b"0 0\n1 1\n\n0 2\n", "missing node"),
        ("a.graph", b"", "truncated"),
        ("a.csv", b'ImageId,WKT_Pix\na,"LINESTRING (0 0, nan 1)"\n', "not finite"),
        ("a.csv", b"ImageId,WKT_Pix\na,POINT (0 0)\n", "only 1 point"),
        ("a.csv", "ImageId,WKT_Pix\n".encode("utf-16"), "Save it as UTF-8"),
        ("a.graphml", b'<graphml><graph><edge source="1" target="2"/></graph></graphml>', "is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_message_includes_file_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FormatError, match=f"{name}.*{message}"):
        read_graph(tmp_path / name)


def make_empty_png(side_px):
    def make_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = make_chunk(b"IHDR" + struct.pack(">II5B", side_px, side_px, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + make_chunk(b"IDAT")


NESTED_XML_ENTITIES = "".join(f'<!ENTITY e{k + 1} "{f"&e{k};" * 10}">' for k in range(12))
OVERSIZED_FILES = {
    "deep.json": b"[" * 10**6,
    "deep.geojson": b'{"type": "GeometryCollection", "geometries": [' * 10**5,
    "deep.csv": b"ImageId,WKT_Pix\na," + b"GEOMETRYCOLLECTION(" * 10**5,
    "deep.p": b"\x80\x02})" + b"\x85" * 10**6 + b"]s.",
    "doubling.p": b"\x80\x02})" + b"2\x86" * 200 + b"]s.",
    "long.p": b"\x80\x05\x96" + struct.pack("<Q", 2**40),
    "memo.p": b"\x80\x02]r" + struct.pack("<I", 2**31) + b".",
    "entities.graphml": f'<!DOCTYPE a [<!ENTITY e0 "ha">{NESTED_XML_ENTITIES}]><graphml>&e12;</graphml>'.encode(),
    "wide.png": make_empty_png(40_000),
    "wider.png": make_empty_png(900_000),
    "far.graph": b"0 0\n1e12 0\n\n0 1\n",
}
MEMORY_LIMITED_READ_SCRIPT = """
import resource, sys
import networkx, rasterio, shapely
from roadbench import RoadbenchError, read_graph
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**29,) * 2)
for name in sys.argv[1:]:
    try:
        read_graph(name)
    except RoadbenchError as error:
        print(name, "MemoryError" not in str(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_oversized_input_is_rejected_within_512_mib(tmp_path):
    for name, content in OVERSIZED_FILES.items():
        (tmp_path / name).write_bytes(content)
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**30 + 1)
    names = [*OVERSIZED_FILES, "huge.json"]
    command = [sys.executable, "-c", MEMORY_LIMITED_READ_SCRIPT, *names]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.splitlines() == [f"{name} True" for name in names]
