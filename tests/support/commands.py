"""Runs `vitpack`, in this process for speed or in a real one."""

import contextlib
import io
import signal
import sys
import warnings
from dataclasses import dataclass
from unittest import mock

import pandas

from vitpack.cli import run

COMMAND = [sys.executable, "-m", "vitpack"]


@dataclass
class Result:
    status: int
    output: str
    errors: str


def vitpack_command(*arguments):
    output, errors = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["vitpack", *map(str, arguments)]),
        mock.patch.object(signal, "signal"),
        warnings.catch_warnings(),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
    ):
        status = run()
    return Result(status, output.getvalue(), errors.getvalue())


def rows_of(store):
    """As a reader without vitpack sees them, by id."""
    rows = pandas.read_parquet(store).set_index("id").sort_index()
    assert rows.index.is_unique
    return rows


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
