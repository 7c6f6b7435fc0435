import os

from roadbench._utils.parallel import parallel_map


def test_slow_map_uses_workers_and_preserves_order():
    results = list(parallel_map(lambda item: (item, os.getpid()), range(8), jobs=2, min_parallel_time_s=0))
    assert [item for item, _ in results] == list(range(8))
    assert results[-1][1] != os.getpid()


def test_fast_map_and_single_job_run_in_process():
    assert set(parallel_map(lambda _: os.getpid(), range(8), jobs=2)) == {os.getpid()}
    assert set(parallel_map(lambda _: os.getpid(), range(8), jobs=1, min_parallel_time_s=0)) == {os.getpid()}
