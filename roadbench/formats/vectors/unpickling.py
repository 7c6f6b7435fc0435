"""Unpickling without executing code: every global is replaced by a substitute of ours, and none is imported."""

import io
import pickle
import re
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from roadbench.errors import FormatError
from roadbench.formats.vectors.pickle_validation import validate_pickle

_PLACEHOLDER_MODULE_PATTERN = re.compile(r"(?:networkx\.classes|shapely\.geometry|pyproj\.crs)\.\w+")
_MAX_ARRAY_DIMENSIONS = 2


class Placeholder:
    """An inert record of an object that the pickle describes.

    Attributes
    ----------
    name
        The qualified name of the object's class or constructor.
    arguments, state
        The constructor's arguments, and the argument of ``__setstate__``.
    """

    name = ""
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dtype:
    """A substitute for ``numpy.dtype``, whose ``__setstate__`` is unsafe with untrusted input."""

    def __init__(self, type_code: str, *_: object) -> None:
        if not re.fullmatch(r"[iuf][1248]|b1|U\d{1,6}", type_code):
            raise FormatError(f"NumPy values must be numbers or text; got dtype {type_code!r}.")
        self.type_code, self.byte_order = type_code, "<"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = ">" if state[1] == ">" else "<"

    def decode(self, content: bytes | str) -> Any:
        """Return `content` as a flat array."""
        content = content.encode("latin1") if isinstance(content, str) else content
        return np.frombuffer(content, self.byte_order + self.type_code)


class _Array(list[Any]):
    """A substitute for ``numpy.ndarray``: nested lists, filled by ``__setstate__``."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, dtype, is_fortran, content = state
        self[:] = _decode_array(content, dtype, shape, "F" if is_fortran else "C")


def _decode_array(content: bytes | str, dtype: _Dtype, shape: tuple[int, ...], order: Any, *_: object) -> list[Any]:
    values = dtype.decode(content)
    if len(shape) > _MAX_ARRAY_DIMENSIONS or not values.size:  # An empty array can declare any number of rows.
        return []
    return list(np.atleast_1d(values.reshape(shape, order=order)).tolist())


def _decode_scalar(dtype: _Dtype, content: bytes | str) -> object:
    if dtype.type_code[0] in "bU":
        return dtype.decode(content)[0].item() if content else ""
    return float(dtype.decode(content)[0])


_ALLOWED_GLOBALS: dict[tuple[str, str], Callable[..., object]] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): lambda: None,
    ("numpy.core.multiarray", "scalar"): _decode_scalar,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: _Array(),
    ("numpy.core.numeric", "_frombuffer"): _decode_array,
    ("_codecs", "encode"): lambda text, _: str.__str__(text),  # Python 3 pickles bytes this way in protocols 0 to 2.
    ("copyreg", "_reconstructor"): lambda cls, *_: cls(),  # Protocols 0 and 1 create instances this way.
    ("collections", "defaultdict"): lambda *_: {},
    ("collections", "OrderedDict"): lambda: {},
    ("builtins", "bytes"): lambda: b"",
    ("builtins", "dict"): lambda: {},
    ("builtins", "list"): lambda: [],
    ("builtins", "object"): lambda: None,
    ("builtins", "set"): lambda items=(): items,
}
"""The functions and classes that a pickle may reference, each mapped to its substitute."""
_MODULE_ALIASES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
}
_PLACEHOLDER_GLOBALS = (("shapely.io", "from_wkb"), ("datetime", "datetime"))
_MAX_PLACEHOLDER_CLASSES = 256


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content), encoding="latin1")
        self._placeholder_classes: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Return new objects, so that attributes that the pickle sets on them do not persist between files.
        if substitute := _ALLOWED_GLOBALS.get((_MODULE_ALIASES.get(module, module), name)):
            return lambda *arguments: substitute(*arguments)
        qualified_name, classes = f"{module}.{name}", self._placeholder_classes
        is_placeholder = _PLACEHOLDER_MODULE_PATTERN.fullmatch(module) or (module, name) in _PLACEHOLDER_GLOBALS
        if not is_placeholder or len(classes) > _MAX_PLACEHOLDER_CLASSES:
            raise FormatError(
                f"unpickling would run {qualified_name}, which is not allowed; "
                "expected an adjacency dict or a NetworkX graph."
            )
        if qualified_name not in classes:
            classes[qualified_name] = type("Placeholder", (Placeholder,), {"name": qualified_name})
        return classes[qualified_name]


def unpickle(content: bytes) -> Any:
    """Load containers and numbers. NumPy arrays become lists; NetworkX, Shapely and pyproj objects, placeholders."""
    validate_pickle(content)
    try:
        return _RestrictedUnpickler(content).load()
    except FormatError:
        raise
    except Exception as error:  # A corrupt pickle can raise any exception type.
        raise FormatError(f"the pickle is truncated or corrupt ({type(error).__name__}: {error}).") from error
