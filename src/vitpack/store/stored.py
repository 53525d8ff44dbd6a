"""Reads the rows at known positions."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from vitpack.engine import Vectors
from vitpack.sources.identity import RowKey
from vitpack.store.index import Numbers, ranges
from vitpack.store.parts import Part, keys_of, vectors_of


class Stored(NamedTuple):
    """One input, as the store has it."""

    rows: Sequence[RowKey]
    start: int = 0

    @property
    def key(self) -> RowKey:
        return self.rows[0].whole


class StoredRows:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._groups = [(part, n) for part in parts for n in range(len(part.group_sizes))]
        sizes = (part.group_sizes[n] for part, n in self._groups)
        self._starts = np.array(list(accumulate(sizes, initial=0)))
        self._last_read: tuple[int, Vectors] | None = None

    def inputs(self, starts: Numbers, counts: Numbers) -> list[Stored]:
        positions = ranges(starts, counts)
        wanted, found = np.unique(positions), list[RowKey]()
        for group in np.unique(self._groups_of(wanted)).tolist():
            (part, number), (first, end) = self._groups[group], self._starts[group : group + 2]
            (table,) = part.tables(RowKey._fields, [number])
            found += keys_of(table.take(wanted[slice(*wanted.searchsorted([first, end]))] - first))
        each = zip(
            wanted.searchsorted(starts).tolist(), starts.tolist(), counts.tolist(), strict=True
        )
        return [Stored(found[at : at + count], start) for at, start, count in each]

    def vectors(self, stored: Stored) -> Vectors:
        return np.stack([self._vector(stored.start + row) for row in range(len(stored.rows))])

    def precision(self, stored: Stored) -> str:
        return self._groups[int(self._groups_of(np.array(stored.start)))][0].precision

    def _vector(self, position: int) -> Vectors:
        group = int(self._groups_of(np.array(position)))
        if self._last_read is None or self._last_read[0] != group:
            part, number = self._groups[group]
            self._last_read = group, vectors_of(*part.tables_to_copy([number]))
        vector: Vectors = self._last_read[1][position - self._starts[group]].copy()
        return vector

    def _groups_of(self, positions: Numbers) -> Numbers:
        return self._starts.searchsorted(positions, "right") - 1
