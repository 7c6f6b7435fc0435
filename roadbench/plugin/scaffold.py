"""Generating a plugin package from the bundled template."""

import re
from importlib.resources import files
from pathlib import Path
from string import Template

from roadbench._utils.filesystem import write_text
from roadbench.errors import PluginError
from roadbench.plugin.registry import installed

# Keywords, and the template's imports, which the generated class must not shadow.
_RESERVED_NAMES = ("Any", "Mapping", "Method", "Sequence", "Settings", "Tile", "RoadGraph", "None", "True", "False")


def create_plugin(name: str, output_directory: Path | None = None) -> Path:
    """Write an installable package that contains a working method.

    Parameters
    ----------
    name
        The method's name, in snake case.
    output_directory
        The directory to create, by default ``roadbench-NAME``. It must not exist.

    Returns
    -------
    Path
        The created directory.
    """
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        raise PluginError(f"The name must be lower-case letters and digits joined by _, such as my_net; got {name!r}.")
    package = f"roadbench_{name}"
    if name in installed().methods and installed().methods[name].target.split(".")[0] != package:
        raise PluginError(f"There is already a method {name!r}. Choose another name.")
    output_directory = output_directory or Path(f"roadbench-{name}")
    if output_directory.exists():
        raise PluginError(f"{output_directory} already exists. Choose another name, or another directory with --out.")
    class_name = name.title().replace("_", "")
    if class_name in _RESERVED_NAMES:
        class_name = f"My{class_name}"
    subdirectories = {"__init__.py": package, "method.py": package, "test_method.py": "tests"}
    for template in (files(__package__) / "template").iterdir():
        file_name = template.name.removesuffix(".in")
        text = Template(template.read_text("utf-8")).substitute(name=name, cls=class_name)
        write_text(output_directory / subdirectories.get(file_name, "") / file_name, text)
    return output_directory
