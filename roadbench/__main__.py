"""``python -m roadbench``."""

from roadbench.cli import run_program

run_program()
