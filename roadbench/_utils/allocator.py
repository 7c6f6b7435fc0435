"""Tuning of the C library's memory allocator for networks on a CPU."""

import ctypes
import platform
from functools import cache

# The parameter numbers of glibc's mallopt.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MAX_RETAINED_BYTES = 2**30
_THREAD_HEAP_BYTES = 2**26


@cache
def retain_freed_memory() -> None:
    """Make glibc reuse freed activations. By default it unmaps them, so that every pass page-faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _MAX_RETAINED_BYTES)
        mallopt(_M_TOP_PAD, _THREAD_HEAP_BYTES)  # With less, the empty heaps of other threads are unmapped.
        mallopt(_M_MMAP_THRESHOLD, _THREAD_HEAP_BYTES)
