"""Pairs files with the rows that they had under other names.

Size and time only say where to look. A pair needs equal digests of the content or, for a row that
has none, equal vectors.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vitpack.bulk.fingerprints import FileFingerprint, digest_of_file, with_note
from vitpack.bulk.locations import Location, Status
from vitpack.bulk.moves.leaving import has_left
from vitpack.bulk.moves.rows import FileRows, Row, times_after_moving
from vitpack.bulk.sources import Sources
from vitpack.bulk.sources.item import Item
from vitpack.bulk.store.parts import Part
from vitpack.engine import Vectors

_MOST_WAITING = 50_000
_EQUAL = 1e-4  # a distance between unit vectors
# How far a precision may put a vector from float32's: cosines of 0.995 and, for the rest, 0.999.
_ERRORS = {"float32": 0.0, "int8": 0.1, "fp8": 0.1}
_ERROR_OF_16_BITS = 0.045


@dataclass(frozen=True)
class Move:
    item: Item
    row: Row
    vector: Vectors
    precision: str

    @property
    def changes_place(self) -> bool:
        return (self.item.id, self.item.source) != (self.row.id, self.row.source)


class _Alike:
    """Files of one size and time, and the rows without digests that may be theirs."""

    def __init__(self, rows: FileRows) -> None:
        self.items: dict[str, Item] = {}
        self.suspects: list[Row] = []
        self._rows = rows

    @cached_property
    def by_digest(self) -> dict[str, dict[str, Item]]:
        found: dict[str, dict[str, Item]] = defaultdict(dict)
        for item in self.items.values():
            found[digest_of_file(*_file_of(item))][item.id] = item
        return found

    @cached_property
    def ids(self) -> dict[int, str]:
        """By inode."""
        return {_file_of(item)[1].inode: item.id for item in self.items.values()}

    @cached_property
    def is_free(self) -> NDArray[np.bool_]:
        return np.ones(len(self.suspects), bool)

    @cached_property
    def vectors(self) -> Vectors:
        return np.stack([self._rows.vector(row) for row in self.suspects])


def _file_of(item: Item) -> tuple[Location, Status]:
    assert isinstance(item.content, Location) and item.status is not None
    return item.content, item.status


def _tolerance(one: str, other: str) -> float:
    errors = [_ERRORS.get(precision, _ERROR_OF_16_BITS) for precision in (one, other)]
    return _EQUAL + (errors[0] / 10 if one == other else sum(errors))


class Moves:
    def __init__(self, parts: Sequence[Part], sources: Sources) -> None:
        self._rows, self._sources = FileRows(parts), sources
        self._waiting: list[tuple[Item, bool]] = []
        self._unconfirmed: dict[str, _Alike] = {}  # by the ids of items that are being embedded

    @property
    def is_full(self) -> bool:
        return len(self._waiting) >= _MOST_WAITING

    def set_aside(self, item: Item, looks_current: bool = False) -> bool:
        """Whether the item may have a row, so that `settle` will deal with it."""
        if item.status is None or not self._rows.count_like(item.status):
            return False
        self._waiting.append((item, looks_current))
        return True

    def settle(self) -> Iterator[Move | Item | None]:
        """For each item set aside: its move, itself if it must be embedded, None if unchanged."""
        waiting, self._waiting = self._waiting, []
        groups: dict[tuple[int, int], _Alike] = defaultdict(lambda: _Alike(self._rows))
        for item, _ in waiting:
            status = _file_of(item)[1]
            groups[status.size, status.modified_ns].items[item.id] = item
        for item, looks_current in waiting:
            # A new inode alone means nothing: some file systems number their files at each mount.
            status = _file_of(item)[1]
            items = groups[status.size, status.modified_ns].items
            if looks_current and len(items) == self._rows.count_like(status) == 1:
                del items[item.id]
                yield None
        statuses = [_file_of(item)[1] for group in groups.values() for item in group.items.values()]
        for row in self._rows.like(statuses):
            keys = ((row.file.size, time) for time in times_after_moving(row.file.modified_ns))
            for group in (groups[key] for key in keys if key in groups and groups[key].items):
                if not row.file.digest:
                    self._suspect(row, group)
                elif move := self._match(row, group):
                    yield move
                    break
        for group in groups.values():
            for item in group.items.values():
                if group.suspects:
                    self._unconfirmed[item.id] = group
                yield item

    def confirm(self, item: Item, vector: Vectors, precision: str) -> Move | None:
        """The move that a file's new vector shows, if any."""
        if (group := self._unconfirmed.pop(item.id, None)) is None:
            return None
        at = int(np.where(group.is_free, group.vectors @ vector, -np.inf).argmax())
        row, distance = group.suspects[at], np.linalg.norm(group.vectors[at] - vector)
        if not group.is_free[at] or distance > _tolerance(row.precision, precision):
            return None
        group.is_free[at] = False
        if distance > _EQUAL:  # a file that only resembles the old one must not get its vector
            return Move(item, row, vector, precision)
        return Move(item, row, group.vectors[at].copy(), row.precision)

    def _suspect(self, row: Row, group: _Alike) -> None:
        if self._may_become(row, group.items.get(row.id) or next(iter(group.items.values()))):
            group.suspects.append(row)

    def _match(self, row: Row, group: _Alike) -> Move | None:
        if not (equal := group.by_digest.get(row.file.digest)):
            return None
        # Of several equal files, the row's own comes first.
        own = (equal[key] for key in (row.id, group.ids.get(row.file.inode, "")) if key in equal)
        item = next(own, None) or next(iter(equal.values()))
        if not self._may_become(row, item):
            return None
        del equal[item.id], group.items[item.id]
        noted = with_note(item.fingerprint, row.file.digest, _file_of(item)[1])
        return Move(replace(item, fingerprint=noted), row, self._rows.vector(row), row.precision)

    def _may_become(self, row: Row, item: Item) -> bool:
        if row.id != item.id:
            return has_left(row, *_file_of(item), self._sources)
        file = FileFingerprint.parse(item.fingerprint)
        assert file is not None
        return row.source != item.source or row.file.columns == file.columns  # else it has changed
