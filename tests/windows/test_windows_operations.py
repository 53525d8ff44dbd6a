"""The tests of tests/backends/cpu/test_operations.py, on each Windows build that this processor runs."""

import pytest
from backends.cpu import test_operations
from support.cores import REAL
from support.foreign import ForeignCore

globals().update(test_operations.FOR_ANY_CORE)


@pytest.fixture(scope="module", params=REAL)
def core(wine, request):
    with wine.worker() as python:
        yield ForeignCore(python, request.param)
