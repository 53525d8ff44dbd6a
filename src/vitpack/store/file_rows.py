"""Finds a store's rows by their files' size and time, in 8 bytes a row."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitpack.sources.identity import sizes_and_times
from vitpack.sources.locations import Status
from vitpack.store.index import Numbers
from vitpack.store.parts import Part

# The steps of file systems' clocks, in nanoseconds. Each divides the last, which is FAT's.
_TICKS = (1, 100, 10**3, 10**6, 10**7, 10**9, 2 * 10**9)
_SPREAD = 2_654_435_761  # a prime, which takes near sizes far apart
_POSITION_BITS = 32
_POSITION = (1 << _POSITION_BITS) - 1


def times_after_moving(modified_ns: int) -> set[int]:
    return {
        time // tick * tick for tick in _TICKS for time in (modified_ns, modified_ns + tick - 1)
    }


def _key(size: Any, modified_ns: Any) -> Any:
    """The same 32 bits for numbers and for arrays of them."""
    return (size * _SPREAD + modified_ns // _TICKS[-1]) & _POSITION


class FileRows:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts

    @cached_property
    def _entries(self) -> NDArray[np.uint64]:
        """Each is a key, and below it the row's position in the store."""
        entries = np.empty(sum(part.rows for part in self._parts), np.uint64)
        first = count = 0
        for table in (table for part in self._parts for table in part.tables(["fingerprint"])):
            positions, sizes, times = sizes_and_times(table[0])
            found = _key(sizes, times) << _POSITION_BITS | first + positions
            entries[count : count + len(found)] = found.view(np.uint64)
            first, count = first + len(table), count + len(found)
        entries[:count].sort()
        return entries[:count]

    def _ranges(self, status: Status) -> list[tuple[int, int]]:
        if not len(entries := self._entries):
            return []
        # A time that was rounded up may lie just beyond the stored one's span.
        keys = {_key(status.size, status.modified_ns - back) << _POSITION_BITS for back in (0, 1)}
        return [
            (
                int(entries.searchsorted(np.uint64(key))),
                int(entries.searchsorted(np.uint64(key | _POSITION), "right")),
            )
            for key in keys
        ]

    def count_like(self, status: Status) -> int:
        """At least the number of rows that have this size, and this time or one rounded to it."""
        return sum(end - start for start, end in self._ranges(status))

    def like(self, statuses: Iterable[Status]) -> Numbers:
        """The positions of the rows that `count_like` counts."""
        spans = {span for status in statuses for span in self._ranges(status)}
        entries = np.concatenate([np.empty(0, np.uint64), *(self._entries[a:b] for a, b in spans)])
        return entries.astype(np.uint32).astype(np.int64)
