"""The tests of tests/backends/cpu/test_operations.py, on each Arm build."""

from backends.cpu import test_operations

globals().update(test_operations.FOR_ANY_CORE)
