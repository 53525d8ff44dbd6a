"""The tests of tests/core/test_operations.py, on each Arm build."""

from core import test_operations

globals().update(
    (name, test)
    for name, test in vars(test_operations).items()
    if name.startswith("test_") and name != "test_address_sanitizer"
)
