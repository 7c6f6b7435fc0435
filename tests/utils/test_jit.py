import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core.caching import NullCache

import roadbench
from roadbench._utils.jit import KernelDispatcher, get_compilation_time_s, internal_kernel

PACKAGE_SOURCES = {
    "__init__.py": "",
    "constants.py": """
from typing import NamedTuple
import numpy as np
SCALE = 2
OFFSET = 10
TABLE = np.array([5, 6])
class Pair(NamedTuple):
    left: int; right: int
""",
    "callees.py": """
from roadbench._utils.jit import internal_kernel, kernel
from sample.constants import SCALE
@internal_kernel
def increment(x):
    return x + 1
@internal_kernel
def scale(x):
    return x * SCALE
@kernel
def increment_twice(x, extra=0):
    return increment(increment(x)) + extra
""",
    "callers.py": """
from roadbench._utils.jit import kernel
from sample import constants
from sample.callees import increment, increment_twice, scale
from sample.constants import TABLE
@kernel
def direct(pair):
    return increment(3)
@kernel
def transitive(pair):
    return increment_twice(3)
@kernel
def callee_constant(pair):
    return scale(3)
@kernel
def module_attribute(pair):
    return constants.OFFSET
@kernel
def array_constant(pair):
    return TABLE[1]
@kernel
def tuple_field(pair):
    return pair.left
""",
}
INITIAL_RESULTS = {
    "direct": 4,
    "transitive": 5,
    "callee_constant": 6,
    "module_attribute": 10,
    "array_constant": 6,
    "tuple_field": 1,
}
CALL_KERNELS_SCRIPT = f"""
import json
from sample import callers, constants
kernels = {{name: getattr(callers, name) for name in {list(INITIAL_RESULTS)}}}
results = {{name: kernel(constants.Pair(1, 2)) for name, kernel in kernels.items()}}
print(json.dumps([results, [name for name, kernel in kernels.items() if not kernel.stats.cache_hits]]))
"""
SCORE_SCRIPT = """
import roadbench
from roadbench.metrics import junction_f1
star = roadbench.RoadGraph([(0, 0), (50, 0), (0, 50), (-50, 0)], [(0, 1), (0, 2), (0, 3)])
print(junction_f1(star, star).f1, roadbench.__file__)
"""


def start_python(script, directory, cache_home):
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(cache_home), "HOME": str(cache_home)}
    environment["PYTHONPATH"] = str(Path(roadbench.__file__).parents[1])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # -B: a .pyc file stays valid after an edit of equal size within the same second.
    return subprocess.Popen([sys.executable, "-B", "-c", script], cwd=directory, env=environment, **pipes)


def read_output(process):
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return stdout, stderr


def call_kernels(package):
    """Return each kernel's result in a new process, and the names of those that missed the cache."""
    stdout, _ = read_output(start_python(CALL_KERNELS_SCRIPT, package.parent, package.parent / "cache"))
    return tuple(json.loads(stdout))


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def block_pycache(package):
    """Put a file where each __pycache__ directory would be, which blocks writes even by root."""
    for directory in [package, *filter(Path.is_dir, package.rglob("*"))]:
        (directory / "__pycache__").touch()


@pytest.fixture
def package(tmp_path):
    directory = tmp_path / "sample"
    directory.mkdir()
    for name, source in PACKAGE_SOURCES.items():
        (directory / name).write_text(source)
    return directory


def test_edit_invalidates_only_dependent_kernels(package):
    """Also fails if numba stops using `Dispatcher._cache` or `Cache._cache_file`, which are private."""
    expected = dict(INITIAL_RESULTS)
    assert call_kernels(package) == (expected, list(expected))
    for file_name, old, new, changed_results in [
        ("callees.py", "@kernel", "# A comment.\n@kernel", {}),
        ("callees.py", "x + 1", "x + 2", {"direct": 5, "transitive": 7}),
        ("callees.py", "extra=0", "extra=1", {"transitive": 8}),
        ("constants.py", "SCALE = 2", "SCALE = 3", {"callee_constant": 9}),
        (
            "constants.py",
            "10\nTABLE = np.array([5, 6])",
            "11\nTABLE = np.array([5, 7])",
            {"module_attribute": 11, "array_constant": 7},
        ),
        ("callers.py", "scale(3)", "scale(4)", {"callee_constant": 12}),
    ]:
        replace_text(package / file_name, old, new)
        expected |= changed_results
        assert call_kernels(package) == (expected, list(changed_results)), new


def test_reordered_tuple_fields_invalidate_kernels_in_read_only_install(package):
    block_pycache(package)
    call_kernels(package)
    assert call_kernels(package) == (INITIAL_RESULTS, [])
    replace_text(package / "constants.py", "left: int; right: int", "right: int; left: int")
    assert call_kernels(package)[0] == INITIAL_RESULTS | {"tuple_field": 2}


def test_kernels_run_without_writable_cache_directory(package):
    block_pycache(package)
    (package.parent / "cache").touch()
    assert call_kernels(package) == (INITIAL_RESULTS, list(INITIAL_RESULTS))


def test_internal_kernel_cannot_allocate():
    """Fails if numba drops or ignores the private `_nrt` option."""

    def allocate_array(size):
        return len(np.empty(size))

    with_runtime, without_runtime = numba.njit(allocate_array), internal_kernel(allocate_array)
    assert numba.njit(lambda: with_runtime(3))() == 3
    with pytest.raises(numba.TypingError, match="NRT"):
        numba.njit(lambda: without_runtime(3))()


def test_concurrent_processes_share_cache_in_read_only_install(tmp_path):
    package = tmp_path / "site" / "roadbench"
    shutil.copytree(Path(roadbench.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    block_pycache(package)
    arguments = (SCORE_SCRIPT, package.parent, tmp_path / "cache")
    cold_outputs = [read_output(process) for process in [start_python(*arguments), start_python(*arguments)]]
    warm_stdout, warm_stderr = read_output(start_python(*arguments))
    assert [stdout for stdout, _ in cold_outputs] == [warm_stdout] * 2 == [f"1.0 {package / '__init__.py'}\n"] * 2
    assert max(stderr.count("Compiling") for _, stderr in cold_outputs) == 1
    assert warm_stderr == ""


def test_kernels_have_one_signature_each(trained):
    from roadbench.metrics import PROTOCOLS, evaluate
    from tests.graphs import CROSSROADS, OVERPASS, generate_graph

    graphs = {"a": generate_graph(0), "b": OVERPASS, "c": roadbench.RoadGraph(), "d": CROSSROADS}
    for protocol in PROTOCOLS:
        evaluate(graphs, dict(zip(graphs, reversed(graphs.values()), strict=True)), protocol)
    modules = [module for name, module in sys.modules.items() if name.startswith("roadbench.")]
    kernels = [value for module in modules for value in vars(module).values() if hasattr(value, "targetoptions")]
    counts = Counter(  # A kernel that the tracers share is compiled for each one's record type.
        (repr(k), *re.findall(r"Record\([^)]*\)", repr(signature)))
        for k in set(kernels)
        if k.targetoptions.get("nogil")
        for signature in k.signatures
    )
    assert len(counts) > 30
    assert {name: count for name, count in counts.items() if count > 1} == {}


def test_cached_kernels_run_without_importing_the_compiler():
    """Fails if the private `Cache._load_overload` disappears, or if compiled code comes to need the compiler."""
    script = (
        "import sys; from roadbench import RoadGraph; from roadbench.metrics import evaluate;"
        "graphs = {'a': RoadGraph([(0, 0), (90, 0), (0, 90), (-90, 0)], [(0, 1), (0, 2), (0, 3)])};"
        "print(min(evaluate(graphs, graphs).summary.scores.values()), 'numba.np.linalg' in sys.modules)"
    )
    outputs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert outputs[1] == "1.0 False\n"


def index_and_allocate(grid, strided, flags):
    """Exercise each construct that `jit_pipeline` lowers itself, and some that it leaves to numba."""
    counts, totals = np.zeros(4, np.uint8), np.zeros((2, len(grid)), np.float32)
    copy = np.empty(grid.shape, np.float64)
    for row in range(len(grid)):
        for column in range(grid.shape[1]):
            copy[-1 - row, np.uint64(column)] = grid[row, -1 - column]
            totals[np.int32(-1), row] += grid[row][column] + strided[column]
            counts[-2] += flags[column]
        flags[row] = grid[row, 0] > 0
    totals[0] = 7
    counts[:1] = 3
    counts[1] = 2.75
    return copy, totals, counts, flags


def test_pipeline_matches_numba_default_and_frees_arrays():
    def create_arguments():
        return np.arange(-4.5, 7).reshape(3, 4), np.arange(8)[::2], np.array([True, True, False, True])

    dispatcher = KernelDispatcher(index_and_allocate, {}, {"nopython": True, "no_cfunc_wrapper": True})
    dispatcher._cache = NullCache()  # A cached kernel would bypass the pipeline.
    arguments = create_arguments()
    reference_counts = list(map(sys.getrefcount, arguments))
    results = dispatcher(*arguments)
    for result, expected in zip(results, numba.njit(index_and_allocate)(*create_arguments()), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
    assert results[0].base.refcount == 1
    del results, result
    assert list(map(sys.getrefcount, arguments)) == reference_counts


def test_kernel_raises_for_negative_size_and_with_bounds_check():
    def read_element(size, index):
        return np.zeros(size, np.int64)[index]

    dispatcher = KernelDispatcher(read_element, {}, {"nopython": True, "boundscheck": True, "no_cfunc_wrapper": True})
    dispatcher._cache = NullCache()
    assert dispatcher(3, -3) == 0
    with pytest.raises(IndexError):
        dispatcher(3, 3)
    with pytest.raises(ValueError, match="negative dimensions"):
        dispatcher(-1, 0)


def test_constant_arguments_share_one_signature():
    add = internal_kernel(lambda a, b: a + b)
    assert numba.njit(lambda x: add(x, 1) + add(2, x) + add(x, x))(10) == 43
    assert len(add.signatures) == 1


def test_compilation_time_counts_nested_kernels_once():
    inner = internal_kernel(lambda x: x + 1)
    outer = internal_kernel(lambda x: inner(x) * 2)
    initial_s, start_time = get_compilation_time_s(), time.perf_counter()
    outer.compile((numba.int64,))
    duration_s, total_s = time.perf_counter() - start_time, get_compilation_time_s()
    assert duration_s / 2 < total_s - initial_s <= duration_s
    assert numba.njit(lambda: 1)() == 1
    assert get_compilation_time_s() == total_s


WORKLOAD_SOURCE = """
from sample import callers, constants
def call_kernels():
    return [kernel(constants.Pair(1, 2)) for kernel in (callers.direct, callers.tuple_field, callers.transitive)]
"""
PARALLEL_SCRIPT = """
import time, pathlib, joblib, psutil
from roadbench._utils.precompile import compile_in_parallel
from sample import callers, constants, workload
joblib.cpu_count = lambda: 2
with open("executions", "a") as file:
    file.write("main")
with compile_in_parallel(workload.call_kernels):
    callers.direct(constants.Pair(1, 2))
    workers, deadline = psutil.Process().children(), time.monotonic() + 100
    while not list(pathlib.Path().glob("sample/*/callers.tuple_field*.nbc")) and time.monotonic() < deadline:
        time.sleep(0.02)
    results = workload.call_kernels()
hit_counts = [len(kernel.stats.cache_hits) for kernel in (callers.tuple_field, callers.transitive)]
print(results, len(workers), hit_counts, psutil.Process().children())
"""


def test_worker_fills_cache_on_miss_only_and_is_stopped(package):
    (package / "workload.py").write_text(WORKLOAD_SOURCE)
    outputs = [read_output(start_python(PARALLEL_SCRIPT, package.parent, package.parent / "cache")) for _ in range(2)]
    assert outputs == [("[4, 1, 5] 1 [1, 1] []\n", ""), ("[4, 1, 5] 0 [1, 1] []\n", "")]
    assert (package.parent / "executions").read_text() == "main" * 2


def test_traced_signatures_match_compiled_signatures():
    """A worker would otherwise compile kernels that nothing calls."""
    script = """
from functools import partial
from roadbench._utils.precompile import trace_kernel_calls
from roadbench.metrics import get_protocol
from roadbench.metrics.precompile import score_sample
workload = partial(score_sample, [get_protocol(name) for name in ("standard", "spacenet", "vecroad")])
calls = trace_kernel_calls(workload)
workload()
print(len(calls) > 25, [kernel for kernel, signature in calls if kernel.signatures != [signature]])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True []\n"
