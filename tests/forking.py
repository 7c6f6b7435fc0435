"""Run roadbench commands in processes that are forked from a server, which imports torch and timm only once."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from roadbench.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "matplotlib.figure", "roadbench.methods.palis.method", __name__])


class ForkedCommand:
    """A roadbench command, with the part of `subprocess.Popen`'s interface that the tests use. It discards stdout."""

    def __init__(self, arguments, directory, environment):
        self._stderr_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._process = _CONTEXT.Process(target=_run, args=(arguments, directory, environment, self._stderr_file.name))
        self._process.start()

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("roadbench", timeout)

    def send_signal(self, signal_number):
        if self.returncode is None:
            os.kill(self._process.pid, signal_number)

    def communicate(self):
        self.wait()
        with self._stderr_file:
            return None, Path(self._stderr_file.name).read_text()


def _run(arguments, directory, environment, stderr_path):
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(stderr_path, os.O_WRONLY), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = ["roadbench", *arguments]
    main()
