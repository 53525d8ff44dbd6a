"""What a store holds, in 36 bytes an input: digests in sorted arrays, where a dictionary needs 200.

An input has one row or, as a video does, several in a run. A row's position counts through all
the parts.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow
import xxhash
from numpy.typing import NDArray

from vitpack.sources.identity import RowKey, before_reading, input_ids, without_columns
from vitpack.store.parts import Part

Numbers = NDArray[np.int64]
Keys = NDArray[np.bytes_]
_KEY = "S16"
_INODE_BITS = 0xFFFFFFFF


class Known(NamedTuple):
    """What the index alone can tell of an input."""

    rows: int = 0
    is_current: bool = False
    has_other_inode: bool = False
    has_other_columns: bool = False  # and nothing else has changed


def keys_for(ids: Iterable[bytes]) -> Keys:
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, ids)), _KEY)


def ranges(starts: Numbers, counts: Numbers) -> Numbers:
    """All the numbers of these runs, end to end."""
    return np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())


def _key(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode())


def _mark(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


def _mark_without_columns(fingerprint: bytes) -> int:
    return xxhash.xxh3_64_intdigest(without_columns(fingerprint))


def _place(keys: Keys, key: bytes) -> int | None:
    """The position of the last equal key."""
    at = int(keys.searchsorted(key, "right")) - 1 if len(keys) else -1
    return at if at >= 0 and keys[at] == key.rstrip(b"\0") else None  # NumPy drops final zeros


class Index:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self.rows = rows = sum(part.rows for part in parts)
        keys, marks = np.empty(rows, _KEY), np.empty(rows, np.uint64)
        inodes, follows, start = np.empty(rows, np.uint32), np.empty(rows, bool), 0
        for table in (table for part in parts for table in part.tables(["id", "fingerprint"])):
            span = slice(start, start := start + len(table))
            plain, inodes[span], follows[span] = before_reading(table)
            keys[span] = keys_for(input_ids(table))
            fingerprints = plain.cast(pyarrow.binary()).to_pylist()
            marks[span] = np.fromiter(map(xxhash.xxh3_64_intdigest, fingerprints), np.uint64)
        follows[:1] = False
        follows[1:] &= (keys[1:] == keys[:-1]) & (marks[1:] == marks[:-1])
        self._bounds = np.append(np.flatnonzero(~follows), rows).astype(np.uint32)
        if follows.any():
            keys, marks, inodes = keys[~follows], marks[~follows], inodes[~follows]
        self._order = order = keys.argsort(kind="stable").astype(np.uint32)
        self._marks, self._inodes = marks, inodes
        self._keys = keys[order]

    def __len__(self) -> int:
        """The number of inputs."""
        return len(self._keys)

    def __contains__(self, input_id: str) -> bool:
        return _place(self._keys, _key(input_id)) is not None

    def look_up(self, key: RowKey, inode: int = 0) -> Known:
        if (at := _place(self._keys, _key(key.id))) is None:
            return Known()
        number = self._order.item(at)
        first, stored_inode = self._bounds.item(number), self._inodes.item(number)
        rows, plain = self._bounds.item(number + 1) - first, key.before_reading
        is_current = self._marks.item(number) == _mark(plain)
        is_same_file = stored_inode == inode & _INODE_BITS != 0
        return Known(
            rows,
            is_current,
            bool(stored_inode) and not is_same_file,
            not is_current
            and is_same_file
            and self._marks_without_columns.item(first) == _mark_without_columns(plain.encode()),
        )

    def count(self, fingerprint: str) -> tuple[int, int]:
        """The inputs that have it, and their rows."""
        marks, numbers = self._by_mark
        mark = np.uint64(_mark(fingerprint))
        found = numbers[marks.searchsorted(mark) : marks.searchsorted(mark, "right")]
        return len(found), int(self._spans(found)[1].sum())

    def spans_of(self, keys: Keys) -> tuple[Numbers, Numbers]:
        """Each input's first position, and its number of rows, which is 0 if it is absent."""
        if not len(self):
            return np.zeros(len(keys), np.int64), np.zeros(len(keys), np.int64)
        at = self._keys.searchsorted(keys, "right") - 1
        starts, counts = self._spans(self._order[at])
        return starts, counts * (self._keys[at] == keys)

    def spans_at(self, positions: Numbers) -> tuple[Numbers, Numbers]:
        """The same for the inputs that these rows are of, each once."""
        return self._spans(np.unique(self._bounds.searchsorted(positions, "right") - 1))

    def repeats(self) -> Numbers:
        """The positions of the rows whose input a later part has too."""
        return ranges(*self._spans(self._order[:-1][self._keys[:-1] == self._keys[1:]]))

    def _spans(self, numbers: NDArray[np.integer]) -> tuple[Numbers, Numbers]:
        starts = self._bounds[numbers].astype(np.int64)
        return starts, self._bounds[numbers + 1] - starts

    @cached_property
    def _marks_without_columns(self) -> NDArray[np.uint64]:
        """For each row. That of a moment or a page is 0, which matches nothing."""
        marks, start = np.empty(self.rows, np.uint64), 0
        for table in (table for part in self._parts for table in part.tables(["fingerprint"])):
            plain, _, is_part = before_reading(table)
            own = map(_mark_without_columns, plain.cast(pyarrow.binary()).to_pylist())
            marks[start : (start := start + len(table))] = np.fromiter(own, np.uint64) * ~is_part
        return marks

    @cached_property
    def _by_mark(self) -> tuple[NDArray[np.uint64], NDArray[np.uint32]]:
        numbers = self._marks.argsort().astype(np.uint32)
        return self._marks[numbers], numbers


class SeenIds:
    """The ids that a job has met, each with 64 bits that the job gave for it."""

    _RECENT = 200_000

    def __init__(self) -> None:
        self._recent: dict[bytes, int] = {}
        self._runs: list[tuple[NDArray[np.bytes_], NDArray[np.uint64]]] = []

    def __contains__(self, row_id: str) -> bool:
        return self._get(_key(row_id)) is not None

    def add(self, row_id: str, mark: int = 0) -> int | None:
        """None for a new id. Otherwise, the mark that it has."""
        if (known := self._get(key := _key(row_id))) is not None:
            return known
        self._recent[key] = mark
        if len(self._recent) >= self._RECENT:
            self._merge_recent()
        return None

    def _get(self, key: bytes) -> int | None:
        for keys, marks in self._runs:
            if (at := _place(keys, key)) is not None:
                return int(marks[at])
        return self._recent.get(key)

    def _merge_recent(self) -> None:
        keys = np.frombuffer(b"".join(self._recent), _KEY)
        order = keys.argsort()
        keys, marks = keys[order], np.fromiter(self._recent.values(), np.uint64)[order]
        self._recent = {}
        # Runs of like length merge, so there are few to search and each key is moved seldom.
        while self._runs and len(self._runs[-1][0]) <= len(keys):
            older_keys, older_marks = self._runs.pop()
            places = older_keys.searchsorted(keys)
            keys, marks = np.insert(older_keys, places, keys), np.insert(older_marks, places, marks)
        self._runs.append((keys, marks))
