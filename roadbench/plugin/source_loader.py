"""Loading methods that no plugin registers: ``FILE.py:Class`` targets, and classes passed by the caller."""

import hashlib
import importlib.util
import inspect
import marshal
import sys
from pathlib import Path

from roadbench.errors import PluginError, format_exception
from roadbench.plugin.hooks import MethodSpec

SOURCE_VERSION_PREFIX = "source-"
"""The prefix of such a method's version. A hash of its code follows, so edited code is ranked as another method."""


def is_file_target(method: str) -> bool:
    """Return whether `method` has the form ``FILE.py`` or ``FILE.py:Class``, rather than being a registered name."""
    return method.endswith(".py") or method.rpartition(":")[0].endswith(".py")


def load_file_target(target: str) -> tuple[MethodSpec, object]:
    """Execute a Python file as a new module, and look up a class in it.

    Parameters
    ----------
    target
        ``FILE.py:Class``, as passed by the user.

    Returns
    -------
    tuple
        A spec versioned by the file's content, and the named attribute, whose type is not checked.
    """
    import cloudpickle

    file_name, _, class_name = target.rpartition(":")
    if not class_name.isidentifier():
        raise PluginError(f"{target} has no class name. Name the class too, as in {target.removesuffix(':')}:MyMethod.")
    if not (path := Path(file_name).resolve()).is_file():
        raise PluginError(f"There is no file {file_name}. Check --method.")
    source = path.read_bytes()
    spec = _create_spec(class_name, f"{path}:{class_name}", source)
    module_spec = importlib.util.spec_from_file_location(f"_roadbench_{spec.version.replace('-', '_')}", path)
    assert module_spec is not None
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    sys.path.append(str(path.parent))  # The file may import sibling modules.
    try:
        # Bypass the loader: its bytecode cache misses an edit made within the same second.
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise PluginError(f"{file_name} cannot be imported ({format_exception(error)}).") from error
    if not hasattr(module, class_name):
        raise PluginError(f"{file_name} has no class {class_name}. Check --method.")
    # Worker processes cannot import the module by its generated name, so its functions are pickled by value.
    cloudpickle.register_pickle_by_value(module)
    return spec, getattr(module, class_name)


def create_class_spec(method_type: type) -> MethodSpec:
    """Create a spec for `method_type`, versioned by its source or, if that is unavailable, by its bytecode."""
    try:
        code = inspect.getsource(method_type).encode()
    except (OSError, TypeError):  # A class defined in a notebook has no source file.
        functions = filter(inspect.isfunction, vars(method_type).values())
        code = b"".join(marshal.dumps(function.__code__) for function in functions)
    return _create_spec(method_type.__name__, f"{method_type.__module__}:{method_type.__qualname__}", code)


def _create_spec(name: str, target: str, code: bytes) -> MethodSpec:
    return MethodSpec(name, "", target, SOURCE_VERSION_PREFIX + hashlib.sha256(code).hexdigest()[:12])
