"""Run the manual's `python` and `sh` examples, and check its links and its generated command reference."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import typer

from roadbench.cli import app

ROOT = Path(__file__).parents[1]
CODE_BLOCK_PATTERN = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_HEADER_PATTERN = re.compile(r"# (?P<path>\S+\.(?:py|toml))(?P<continued>, continued)?\n")
TUTORIAL = ROOT / "docs/tutorial.md"
PYTORCH_GUIDE = ROOT / "docs/pytorch-model.md"  # test_pytorch_guide.py runs it in-process.
EXAMPLE_PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if page not in (TUTORIAL, PYTORCH_GUIDE) and CODE_BLOCK_PATTERN.search(page.read_text())
]


def run_doc_examples(page, working_directory, bin_directory):
    """Run the examples in `page`, assert that each exits with 0, and return the stdout of the last.

    The Python blocks run first, as one script. Then, in page order, `sh` blocks run and blocks that start with a
    file header are written to that file.
    """
    environment = os.environ | {"PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}"}
    # pip inverts PIP_NO_BUILD_ISOLATION: "false" disables the isolation.
    environment |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "false"}

    def run_shell(code):
        process = subprocess.run(
            ["sh", "-ec", code], cwd=working_directory, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    blocks = CODE_BLOCK_PATTERN.findall(page.read_text())
    script = "".join(code for language, code in blocks if language == "python" and not FILE_HEADER_PATTERN.match(code))
    stdout = run_shell(f"python -c {shlex.quote(script)}")
    for language, code in blocks:
        if header := FILE_HEADER_PATTERN.match(code):
            with (working_directory / header["path"]).open("a" if header["continued"] else "w") as file:
                file.write(code[header.end() :])
        elif language == "sh":
            stdout = run_shell(code)
    return stdout


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_examples_exit_successfully(page, tmp_path):
    run_doc_examples(page, tmp_path, Path(sys.executable).parent)


def test_tutorial_builds_and_ranks_ridge_plugin(tmp_path):
    # The new virtual environment inherits this one's packages, so pip neither downloads nor modifies any.
    venv.create(tmp_path / "venv")
    site_packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    (site_packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    for name in ("pip", "roadbench"):
        (launcher := tmp_path / "venv/bin" / name).write_text(f'#!/bin/sh\nexec python -m {name} "$@"\n')
        launcher.chmod(0o755)
    assert "ridge (cpu)" in run_doc_examples(TUTORIAL, tmp_path, tmp_path / "venv/bin")
    method_path = "roadbench-ridge/roadbench_ridge/method.py"
    expected_source = (ROOT / "plugins" / method_path).read_text()
    assert (tmp_path / method_path).read_text().split() == expected_source.split()
    assert len(expected_source.splitlines()) < 60


def test_relative_links_exist():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("[lp]*/**/README.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def build_command_reference():
    lines = [
        "# Commands",
        "",
        "Bad input ends in one message and a non-zero exit. `ROADBENCH_DEBUG=1` adds the traceback.",
        "`roadbench --install-completion` sets up completion for your shell. Off a terminal, all output is plain text.",
    ]
    commands = dict(typer.main.get_command(app).commands)
    commands |= {f"plugins {name}": command for name, command in commands.pop("plugins").commands.items()}
    for name, command in commands.items():
        lines += ["", f"## `roadbench {name}`", "", command.help]
        lines += ["", "| Argument or option | Meaning |", "|---|---|"] * bool(command.params)
        for parameter in command.params:
            label = parameter.opts[0] if parameter.opts[0].startswith("-") else parameter.name.upper()
            lines.append(f"| `{label}`{' (required)' * parameter.required} | {parameter.help} |")
    return "\n".join(lines) + "\n"


def test_command_reference_matches_cli():
    page = ROOT / "docs/commands.md"
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(build_command_reference())
    assert page.read_text() == build_command_reference(), "Run the tests with UPDATE_DOCS=1."
