"""What a store holds, in 36 bytes a row: digests in sorted arrays, where a dictionary needs 200."""

from collections.abc import Sequence
from enum import Enum, auto

import numpy as np
import pyarrow
import xxhash
from numpy.typing import NDArray

from vitpack.sources.identity import RowKey, before_reading
from vitpack.store import superseded
from vitpack.store.parts import Part

_KEY = "S16"
_INODE_BITS = 0xFFFFFFFF


class RowState(Enum):
    """Whether the store has a row with an input's id, and whether that row is up to date."""

    ABSENT = auto()
    CURRENT = auto()
    OUTDATED = auto()


def _key(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode())


def _mark(text: str) -> np.uint64:
    return np.uint64(xxhash.xxh3_64_intdigest(text.encode()))


def _place(keys: NDArray[np.bytes_], key: bytes) -> int | None:
    """The position of the last equal key."""
    at = int(keys.searchsorted(key, "right")) - 1
    return at if at >= 0 and keys[at] == key.rstrip(b"\0") else None  # NumPy drops final zeros


class Index:
    def __init__(self, parts: Sequence[Part]) -> None:
        counts = [part.describe()[0] for part in parts]
        keys, marks = np.empty(sum(counts), _KEY), np.empty(sum(counts), np.uint64)
        inodes, replaced = np.empty(sum(counts), np.uint32), superseded.mask(parts)
        start = 0
        for table in (table for part in parts for table in part.tables(["id", "fingerprint"])):
            end = start + len(table)
            plain, inodes[start:end] = before_reading(table["fingerprint"])
            ids, fingerprints = (c.cast(pyarrow.binary()).to_pylist() for c in (table["id"], plain))
            keys[start:end] = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, ids)), _KEY)
            marks[start:end] = np.fromiter(map(xxhash.xxh3_64_intdigest, fingerprints), np.uint64)
            start = end
        order = keys.argsort(kind="stable")  # so the last of equal keys is the newest row
        self._marks = marks = marks[order]
        self._inodes = inodes = inodes[order]
        self._keys = keys = keys[order]
        self._newest = np.append(keys[:-1] != keys[1:], True)[: len(keys)]
        if replaced is not None:
            self._newest &= ~replaced[order]
        outdated = np.zeros(len(keys), bool)
        outdated[order[~self._newest]] = True
        self.outdated = dict(zip(parts, np.split(outdated, np.cumsum(counts)), strict=False))
        self.rows = int(self._newest.sum())
        self.has_outdated = self.rows < len(keys)
        self._sorted_marks: NDArray[np.uint64] | None = None

    def __contains__(self, row_id: str) -> bool:
        return self._find(row_id) is not None

    def state(self, key: RowKey) -> RowState:
        if (at := self._find(key.id)) is None:
            return RowState.ABSENT
        return RowState.CURRENT if self._marks[at] == _mark(key.fingerprint) else RowState.OUTDATED

    def has_other_inode(self, row_id: str, inode: int) -> bool:
        at = self._find(row_id)
        return at is not None and int(self._inodes[at]) not in (0, inode & _INODE_BITS)

    def _find(self, row_id: str) -> int | None:
        at = _place(self._keys, _key(row_id))
        return at if at is not None and self._newest[at] else None

    def count(self, fingerprint: str) -> int:
        if self._sorted_marks is None:
            self._sorted_marks = self._marks[self._newest]
            self._sorted_marks.sort()
        marks, mark = self._sorted_marks, _mark(fingerprint)
        return int(marks.searchsorted(mark, "right") - marks.searchsorted(mark, "left"))


class SeenIds:
    """The ids that a job has met, each with a digest of its record's `dedup_key`."""

    _RECENT = 200_000

    def __init__(self) -> None:
        self._recent: dict[bytes, int] = {}
        self._runs: list[tuple[NDArray[np.bytes_], NDArray[np.uint32]]] = []

    def __contains__(self, row_id: str) -> bool:
        return self._get(_key(row_id)) is not None

    def add(self, row_id: str, dedup_key: str) -> bool | None:
        """None for a new id. Otherwise, whether it had the same key."""
        key, mark = _key(row_id), xxhash.xxh32_intdigest(dedup_key.encode())
        if (known := self._get(key)) is not None:
            return known == mark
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
        keys, marks = keys[order], np.fromiter(self._recent.values(), np.uint32)[order]
        self._recent = {}
        # Runs of like length merge, so there are few to search and each key is moved seldom.
        while self._runs and len(self._runs[-1][0]) <= len(keys):
            older_keys, older_marks = self._runs.pop()
            places = older_keys.searchsorted(keys)
            keys, marks = np.insert(older_keys, places, keys), np.insert(older_marks, places, marks)
        self._runs.append((keys, marks))
