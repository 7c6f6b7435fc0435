"""Compilation of hot loops with numba, and an on-disk cache that tracks each kernel's dependencies."""

import gc
import hashlib
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from pathlib import Path
from time import perf_counter
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys
from numba.extending import is_jitted

_COMPILE_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_CONSTANT_TYPES = (int, float, complex, str, bytes, slice, Enum, np.generic, np.dtype)
# numba compiles calls into these packages from its own implementations, and its cache checks its version.
_EXTERNAL_PACKAGES = sys.stdlib_module_names | {"numba", "numpy"}
_FINGERPRINT_BYTES = 12
_LOCK_TIMEOUT_S = 20  # Several times the largest kernel's compilation.
_TESTED_NUMBA_RELEASES = ("0.68.",)  # Those whose internals `jit_pipeline` is tested with. Others compile more slowly.


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that Python calls, and cache it on disk.

    Call each kernel with one set of argument types: every further signature is compiled separately.
    """
    return _create_dispatcher(function, nogil=True)


def internal_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call.

    It may not allocate or return arrays; in exchange, its array arguments are not reference-counted.
    """
    return _create_dispatcher(function, no_cpython_wrapper=True, _nrt=False)


def _create_dispatcher[F: Callable[..., Any]](function: F, **options: bool) -> F:
    if cast(Any, numba.config).DISABLE_JIT:
        return function
    return cast(F, KernelDispatcher(function, {}, _COMPILE_OPTIONS | options))


def get_kernel_cache_directory() -> str | None:
    """Return the cache directory for this package's kernels, or None if no candidate is writable."""
    directory: str | None = cast(Any, kernel(get_kernel_cache_directory)).stats.cache_path
    return directory


def get_compilation_time_s() -> float:
    """Return the wall time that this process has spent on compiling and loading kernels, for budgets to exclude."""
    return _COMPILATION_TIMER.elapsed_s


class _CompilationTimer:
    """A total of durations, which other threads can read while it runs. numba's compiler lock serializes `measure`."""

    _state: tuple[float, float | None] = (0.0, None)  # The finished total, and the current start time.

    @property
    def elapsed_s(self) -> float:
        total_s, start_time = self._state
        return total_s if start_time is None else total_s + perf_counter() - start_time

    @contextmanager
    def measure(self) -> Iterator[None]:
        is_nested = self._state[1] is not None
        self._state = (self.elapsed_s, perf_counter())
        try:
            yield
        finally:
            self._state = (self.elapsed_s, perf_counter() if is_nested else None)


_COMPILATION_TIMER = _CompilationTimer()


class KernelDispatcher(CPUDispatcher):  # type: ignore[misc]
    """A numba dispatcher that compiles each signature once, even among processes that share the cache."""

    def __init__(self, function: Callable[..., Any], local_types: Any, options: dict[str, Any]) -> None:
        super().__init__(function, local_types, options, _create_compiler)
        if not options.get("no_cpython_wrapper"):
            with suppress(RuntimeError):  # Neither the package directory nor the user's cache directory is writable.
                self._cache = _KernelCache(function)

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        # Type inference passes constants as literal types, each of which would be a new signature.
        return super().get_call_template(tuple(map(numba.types.unliteral, arguments)), keywords)

    def compile(self, signature: Any) -> Any:
        with global_compiler_lock, _COMPILATION_TIMER.measure(), ExitStack() as self._cache.compilation_scope:
            return super().compile(signature)

    def precompile(self, signature: Any) -> None:
        """Compile `signature` into the cache, unless another process is doing so."""
        if isinstance(self._cache, _KernelCache):
            with self._cache.lock(signature, timeout_s=0) as is_locked:
                if is_locked:
                    self.compile(signature)


def _create_compiler(*arguments: Any) -> Any:
    if not numba.__version__.startswith(_TESTED_NUMBA_RELEASES):
        return Compiler(*arguments)
    from roadbench._utils.jit_pipeline import KernelCompiler

    return KernelCompiler(*arguments)


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """A numba cache whose file names hold a fingerprint of everything that is compiled into the kernel.

    numba checks only the kernel's source file, although it links in callees and freezes globals from other files.
    It has no public hook for this. The fingerprint is computed on the first call, when all globals are defined.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._function = function
        self.compilation_scope = ExitStack()  # The dispatcher closes it once the kernel is compiled and saved.

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        if (compile_result := self._read_overload(signature, target_context)) is not None:
            return compile_result
        self.compilation_scope.enter_context(self.lock(signature, _LOCK_TIMEOUT_S))
        if gc.isenabled():  # The compiler allocates millions of objects, which each collection would traverse.
            gc.disable()
            self.compilation_scope.callback(gc.enable)
        return self._read_overload(signature, target_context)  # The lock's previous holder may have saved it.

    @contextmanager
    def lock(self, signature: Any, timeout_s: float) -> Iterator[bool]:
        """Hold the lock on compiling `signature`, and yield True; yield False after `timeout_s` or without support."""
        from filelock import FileLock

        path = Path(self.cache_path, f"{self._select_cache_file(signature)}.lock")
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(path, is_singleton=True).acquire(timeout_s))  # A singleton is reentrant.
                is_locked = True
            except (OSError, NotImplementedError):  # The lock only saves time: cache files are replaced atomically.
                is_locked = False
            yield is_locked

    def _read_overload(self, signature: Any, target_context: Any) -> Any:
        self._select_cache_file(signature)
        # The base class refreshes the context, which imports numba's whole compiler. Compiled code needs only the
        # runtime, unless it hashes strings, which no kernel does.
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        self._select_cache_file(signature)
        super().save_overload(signature, compile_result)

    def _select_cache_file(self, signature: Any) -> str:
        """Direct the cache to the files of `signature`, and return their stem."""
        # A new file, not a new key: numba writes the index before the data, so a reused name can load stale code.
        tokens = list(_tokenize_value((self._function, signature, repr(_COMPILE_OPTIONS)), (), set()))
        fingerprint = hashlib.blake2b(repr(tokens).encode(), digest_size=_FINGERPRINT_BYTES).hexdigest()
        module_name = self._function.__module__.rpartition(".")[2]
        stem = f"{module_name}.{self._function.__name__}-{fingerprint}.{sys.implementation.cache_tag}"
        self._cache_file = IndexDataCacheFile(self.cache_path, stem, fingerprint)
        return stem


def _tokenize_value(value: Any, attribute_names: tuple[str, ...], visited: set[object]) -> Iterator[object]:
    """Yield tokens that determine how `value` is compiled, and that are equal in every process.

    Of a module, only `attribute_names` are followed. `visited` holds the functions and modules already expanded.
    """
    children: list[Any] = []
    if value is None or isinstance(value, _CONSTANT_TYPES):
        yield repr(value)
    elif is_jitted(value):
        yield sorted(value.targetoptions.items())
        children = [value.py_func]
    elif isinstance(value, numba.types.BaseTuple):  # An argument type, which omits a named tuple's field names.
        children = [getattr(value, "instance_class", None), *value.types]
    elif isinstance(value, numba.types.Type):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, tuple):
        children = [type(value), *value]
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames
        children = list(value.co_consts)
    elif isinstance(value, ModuleType):
        yield value.__name__
        if not _is_external(value.__name__) and (value, attribute_names) not in visited:
            visited.add((value, attribute_names))
            children = [vars(value).get(name) for name in attribute_names]
    else:
        yield getattr(value, "__module__", None), getattr(value, "__name__", type(value).__name__)
        if isinstance(value, type):
            children = [getattr(value, "_fields", None), *getattr(value, "_field_defaults", {}).items()]
            children += getattr(value, "__members__", {}).values()
        elif isinstance(value, FunctionType) and not _is_external(value.__module__) and value not in visited:
            visited.add(value)
            attribute_names = _list_referenced_names(value.__code__)
            children = [value.__code__, value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
            children += [value.__globals__.get(name) for name in attribute_names]
    yield len(children)
    for child in children:
        yield from _tokenize_value(child, attribute_names, visited)


def _list_referenced_names(code: CodeType) -> tuple[str, ...]:
    """List the global and attribute names in `code` and its nested functions."""
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return code.co_names + tuple(name for child in nested for name in _list_referenced_names(child))


def _is_external(module_name: str) -> bool:
    return module_name.partition(".")[0] in _EXTERNAL_PACKAGES


class _CompilationListener(event.Listener):  # type: ignore[misc]
    """Log one warning when the first kernel misses the cache."""

    has_warned = False

    def on_start(self, compilation: Any) -> None:
        if not self.has_warned and compilation.data["dispatcher"].py_func.__module__.startswith("roadbench."):
            self.has_warned = True
            logging.getLogger("roadbench").warning(
                "Compiling roadbench's kernels. This takes about 10 s, once; later calls use the cache."
            )

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompilationListener())
