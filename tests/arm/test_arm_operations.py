"""The tests of tests/core/test_operations.py, on each Arm build."""

from core import test_operations

globals().update(test_operations.FOR_ANY_CORE)
