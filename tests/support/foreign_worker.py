"""The far side of foreign.py. It has the lean install, and nothing of the tests' own."""

import os
import pickle
import sys
import traceback
from unittest import mock

import numpy as np

import vitpack
from vitpack import backends
from vitpack.backends.base import Dense
from vitpack.backends.cpu import library
from vitpack.backends.cpu.backend import CpuBackend


def choice():
    backend = backends.choose_backend("cpu", "auto").backend
    return backend.name, backend.precision


def operate(build, precision, threads, name, *arguments, **keywords):
    backend = CpuBackend(library.Core(library.library_path(build)), build, precision)
    with mock.patch.object(library, "compute_threads", lambda: threads):
        packed = [backend.pack(each) if isinstance(each, Dense) else each for each in arguments]
        return getattr(backend, name)(*packed, **keywords)


def embed(build, precision, folder, method, batches):
    with mock.patch.dict(os.environ, VITPACK_ISA=build):
        model = vitpack.load(folder, device="cpu", precision=precision)
    return [np.asarray(getattr(model, method)(batch)) for batch in batches]


while sys.stdin.buffer.peek(1):
    function, arguments, keywords = pickle.load(sys.stdin.buffer)
    try:
        answer = globals()[function](*arguments, **keywords), None
    except Exception:
        answer = None, traceback.format_exc()
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.buffer.flush()
