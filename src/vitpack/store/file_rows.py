"""Finds a store's rows by their files' size and time, in 8 bytes a row."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vitpack.engine import Vectors
from vitpack.sources.identity import FileFingerprint, RowKey, sizes_and_times
from vitpack.sources.locations import Status
from vitpack.store import superseded
from vitpack.store.parts import Part, vectors_of

# The steps of file systems' clocks, in nanoseconds. Each divides the last, which is FAT's.
_TICKS = (1, 100, 10**3, 10**6, 10**7, 10**9, 2 * 10**9)
_SPREAD = 2_654_435_761  # a prime, which takes near sizes far apart
_POSITION_BITS = 32
_POSITION = (1 << _POSITION_BITS) - 1


class FileRow(NamedTuple):
    key: RowKey
    file: FileFingerprint
    precision: str
    position: tuple[Part, int, int] | None = None  # its part, its row group, and its place in that


def times_after_moving(modified_ns: int) -> set[int]:
    return {
        time // tick * tick for tick in _TICKS for time in (modified_ns, modified_ns + tick - 1)
    }


def _key(size: Any, modified_ns: Any) -> Any:
    """The same 32 bits for numbers and for arrays of them."""
    return (size * _SPREAD + modified_ns // _TICKS[-1]) & _POSITION


class FileRows:
    """Outdated rows are among them: after a swap of names, each is another file's."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._last_read: tuple[Part, int, Vectors] | None = None

    @cached_property
    def _entries(self) -> NDArray[np.uint64]:
        """Each is a key, and below it the row's position in the store."""
        entries = np.empty(sum(part.describe()[0] for part in self._parts), np.uint64)
        first = count = 0
        for table in (table for part in self._parts for table in part.tables(["fingerprint"])):
            positions, sizes, times = sizes_and_times(table[0])
            found = _key(sizes, times) << _POSITION_BITS | first + positions
            entries[count : count + len(found)] = found.view(np.uint64)
            first, count = first + len(table), count + len(found)
        entries = entries[:count]
        if (replaced := superseded.mask(self._parts)) is not None:  # these have moved already
            entries = entries[~replaced[entries.astype(np.uint32)]]
        entries.sort()
        return entries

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

    def like(self, statuses: Iterable[Status]) -> Iterator[FileRow]:
        """The rows that `count_like` counts, in the store's order."""
        ranges = {span for status in statuses for span in self._ranges(status)}
        if not ranges:
            return
        entries = np.concatenate([self._entries[start:end] for start, end in ranges])
        positions, first = np.sort(entries.astype(np.uint32)), 0
        for part in self._parts:
            precision = part.precision()
            for group, size in enumerate(part.group_sizes()):
                start, end = positions.searchsorted(np.array([first, first + size], np.uint32))
                keys = list(part.row_keys([group])) if start < end else []
                for at in (positions[start:end] - first).tolist():
                    file = keys[at].file
                    assert file is not None
                    yield FileRow(keys[at], file, precision, (part, group, at))
                first += size

    def vector(self, row: FileRow) -> Vectors:
        assert row.position
        part, group, at = row.position
        if self._last_read is None or self._last_read[:2] != (part, group):
            (table,) = part.tables_to_copy([group])
            self._last_read = part, group, vectors_of(table)
        vector: Vectors = self._last_read[2][at].copy()
        return vector
