import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from roadbench.errors import PluginError
from roadbench.plugin import MethodSpec, Registry, hookimpl, installed
from tests.distributions import write_distribution


def make_plugin(*specs, hook="roadbench_methods"):
    return lambda: type("Plugin", (), {hook: hookimpl(lambda self: specs)})()


def test_builtins_register_through_entry_points():
    registry = installed()
    assert {"palis", "dlinknet"} <= registry.methods.keys()
    assert {"demo", "folder", "spacenet"} <= registry.datasets.keys()
    assert registry.method("palis").__name__ == "Palis"


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda: __import__("no_such_module"), "no_such_module"),
        (lambda: sys.exit(3), "SystemExit"),
        (
            make_plugin(MethodSpec("new", "", "a:B"), hook="roadbench_method"),
            "Unknown hook .roadbench_method.. Did you mean",
        ),
        (make_plugin(MethodSpec("new", "", "a:B"), MethodSpec("good", "", "a:B")), "'good' is already taken"),
        (lambda: SimpleNamespace(roadbench_methods=list), "needs the decorator"),
        (lambda: SimpleNamespace(), "none of the hooks"),
        (lambda: SimpleNamespace(ROADBENCH_INTERFACE=2), "plugin interface 2"),
        (make_plugin(SimpleNamespace(name="new")), "MethodSpec"),
    ],
)
def test_broken_plugin_does_not_affect_others(load, message):
    registry = Registry()
    registry.add("first", make_plugin(MethodSpec("good", "", "roadbench.methods.palis.method:Palis")))
    registry.add("broken", load)
    assert list(registry.methods) == ["good"]
    assert registry.method("good").__name__ == "Palis"
    with pytest.raises(PluginError, match=f"Unknown method 'new'.*'broken' failed.*{message}"):
        registry.method("new")


@pytest.mark.parametrize(
    ("target", "message"), [("no_such_module:A", "cannot be imported"), ("pathlib:Path", "subclass")]
)
def test_invalid_target_raises_on_use(target, message):
    registry = Registry()
    registry.add("plugin", make_plugin(MethodSpec("mine", "", target)))
    with pytest.raises(PluginError, match=message):
        registry.method("mine")


BROKEN_PLUGINS = {
    "raises": "raise ImportError('missing dependency')",
    "exits": "import sys; print('bye'); sys.exit(3)",
    "misspells": "from roadbench.plugin import *\n@hookimpl\ndef roadbench_metods(): return []",
    "reuses": "from roadbench.plugin import *\n@hookimpl\n"
    "def roadbench_methods(): return [MethodSpec('palis', '', 'a:B')]",
}


def test_broken_distributions_are_listed_and_do_not_block_runs(tmp_path):
    for name, code in BROKEN_PLUGINS.items():
        write_distribution(tmp_path, name, code)

    def run_cli(arguments):
        command = [sys.executable, "-m", "roadbench", *arguments.split()]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    rows = {line.split()[0]: line for line in run_cli("plugins list").splitlines()}
    assert [name for name in rows if "ERROR" in rows[name]] == sorted(BROKEN_PLUGINS)
    assert rows["reuses"].split()[1:3] == ["reuses-package", "1.2"]
    assert "'palis' is already taken, by palis" in rows["reuses"]
    options = "--set pretrained=false --set steps=1 --set views=1 --set dataset.size_px=96 --limit 1"
    assert json.loads(run_cli(f"run --method palis --dataset demo {options} --json"))["tiles"] == 1
