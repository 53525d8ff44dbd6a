"""Calls into another machine's Python, which runs under an emulator and has vitpack installed."""

import pickle
import subprocess
from functools import partial
from pathlib import Path

from vitpack.system.hardware import compute_threads

WORKER = Path(__file__).with_name("foreign_worker.py")


class ForeignPython:
    """`python(name, *arguments)` calls a function of foreign_worker.py."""

    def __init__(self, command, environment=None, stderr=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        self._process = subprocess.Popen([*command, "-P", WORKER], env=environment, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate(timeout=60)

    def __call__(self, name, *arguments, **keywords):
        pickle.dump((name, arguments, keywords), self._process.stdin)
        self._process.stdin.flush()
        result, failure = pickle.load(self._process.stdout)
        assert failure is None, failure
        return result


class ForeignCore:
    """Stands where the tests of tests/backends/cpu expect a build of the core."""

    def __init__(self, python, build):
        self._python, self.build = python, build

    def backend(self, precision):
        return _ForeignBackend(partial(self._python, "operate", self.build, precision))


class _ForeignBackend:
    def __init__(self, operate):
        self._operate = operate

    def pack(self, dense):
        return dense  # the worker packs it for each call

    def __getattr__(self, name):
        return partial(self._operate, compute_threads(), name)
