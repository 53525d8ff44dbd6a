"""Decides whether the `amx` build may run."""

from functools import cache
from typing import Any

import numpy as np

from vitpack.backends.base import Dense
from vitpack.backends.cpu import library
from vitpack.backends.cpu.backend import CpuBackend
from vitpack.spec import Precision

# The two builds sum bfloat16 in another order. In int8 they are equal.
_TOLERANCES: dict[Precision, float] = {"int8": 0, "bfloat16": 1e-3}


@cache
def find_fault(other: str) -> str | None:
    """Compares a small matmul with that of the build `other`."""
    if not library.system_grants_tiles():
        return "the operating system does not grant it"
    # Several tiles each way, and none of the last ones full.
    x, weight = np.sin(np.arange(2 * 70 * 150, dtype=np.float32) ** 2).reshape(2, 70, 150)
    for precision, tolerance in _TOLERANCES.items():
        results: list[Any] = []
        for build in ("amx", other):
            ops = CpuBackend(library.Core(library.library_path(build)), build, precision)
            results.append(ops.output_linear(x, ops.pack(Dense(weight, quantize=True))))
        if not np.abs(results[0] - results[1]).max() <= tolerance:
            return f"its {precision} results differ from those of the {other} build"
    return None
