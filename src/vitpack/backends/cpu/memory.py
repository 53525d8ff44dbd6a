"""Memory for the core. Fresh pages fault on first use, which would cost a tenth of the time."""

import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitpack.arrays.dtypes import HostArray

_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 64 << 20
_ALIGNMENT = 64


def pages(size: int) -> NDArray[np.uint8]:
    """At least `size` bytes, which take no memory until they are written."""
    size += -size % _HUGE_PAGE
    if sys.platform == "win32":
        region = mmap.mmap(-1, size + _HUGE_PAGE)
    else:
        region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(region, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE
    return block[start : start + size]


class Arena:
    """Lays weights end to end, so that they fill huge pages."""

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def matrix(self, rows: int, columns: int, dtype: np.dtype[Any]) -> HostArray:
        size = rows * columns * dtype.itemsize
        if size > len(self._free):
            self._free = pages(max(size, _ARENA_BYTES))
        block, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return block.view(dtype).reshape(rows, columns)
