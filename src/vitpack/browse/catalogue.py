"""A store's rows without their vectors: in the order of their ids, by id, and by folder."""

import os
from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray
from pyarrow import compute

from vitpack.sources.identity import folders_of
from vitpack.store.parts import Part
from vitpack.store.query.matches import Match, key_of, matches_at


class Catalogue:
    """A snapshot of the given parts. Every pass over all rows runs in Arrow or NumPy."""

    def __init__(self, parts: list[Part], earlier: "Catalogue | None") -> None:
        self.parts = parts
        known = earlier.labels if earlier else {}
        self.labels: dict[Part, list[Any]] = {p: known.get(p) or _labels_of(p) for p in parts}
        self._tables = [table for tables in self.labels.values() for table in tables]
        self._starts = np.cumsum([0, *map(len, self._tables)])
        ids = self._column("id")
        self._order = _numbers(compute.sort_indices(ids))
        self._ids = ids.take(self._order)
        sources = self._column("source").take(self._order)
        folders = folders_of(sources).dictionary_encode()
        self._folders = compute.replace_substring_regex(folders.dictionary, "$", "/")
        self._folder_of = _numbers(folders.indices)
        self._counts = np.bincount(self._folder_of, minlength=len(self._folders))
        ends = compute.min_max(self._folders).as_py().values()
        shared = os.path.commonprefix([end or "" for end in ends])  # noqa: RUF071 (URIs too)
        self.top = shared[: shared.rfind("/") + 1]  # the deepest folder that holds every row

    def __len__(self) -> int:
        return len(self._order)

    def find(self, row_id: str) -> Match | None:
        at = bisect_left(self._ids, row_id, key=_value)
        return self._row(at) if at < len(self) and _value(self._ids[at]) == row_id else None

    def neighbours(self, row: Match) -> list[Match]:
        """All the moments or pages of the row's file, in their order."""
        whole = key_of(row).whole.id
        first, end = (bisect_left(self._ids, whole + mark, key=_value) for mark in "#$")
        rows = filter(None, [self.find(whole), *map(self._row, range(first, end))])
        own = (each for each in rows if key_of(each).whole.id == whole)
        return sorted(own, key=lambda each: each.seconds or each.page or 0)

    def count(self, folder: str) -> int:
        """Here, a folder's name ends with a slash."""
        return int(self._counts[self._under(folder)].sum())

    def page(self, folder: str, after: str | None, size: int) -> list[Match]:
        """By id and not by number, so that rows which a job adds do not shift the next page."""
        start = 0 if after is None else bisect_right(self._ids, after, key=_value)
        rows = np.flatnonzero(self._under(folder)[self._folder_of[start:]])[:size] + start
        return list(map(self._row, rows.tolist()))

    def around(self, folder: str, row_id: str) -> list[Match | None]:
        """The folder's rows before and after this one."""
        rows = np.flatnonzero(self._under(folder)[self._folder_of])
        first, end = (
            rows.searchsorted(find(self._ids, row_id, key=_value))
            for find in (bisect_left, bisect_right)
        )
        return [
            self._row(int(rows[at])) if 0 <= at < len(rows) else None for at in (first - 1, end)
        ]

    def subfolders(self, folder: str, most: int) -> tuple[list[tuple[str, int]], int]:
        """The first ones by name, each with its number of rows; and how many there are."""
        inside = self._under(folder)
        rest = compute.utf8_slice_codeunits(self._folders.filter(inside), len(folder))
        names = compute.replace_substring_regex(rest, "(?s)^([^/]*/+).*", r"\1").dictionary_encode()
        counts = np.bincount(_numbers(names.indices), self._counts[inside])
        order = _numbers(compute.sort_indices(names.dictionary))
        first = [(_value(names.dictionary[i]), int(counts[i])) for i in order[: most + 1].tolist()]
        named = [entry for entry in first if entry[0]]  # the folder itself has no name left
        return named[:most], len(order) - len(first) + len(named)

    def _under(self, folder: str) -> NDArray[np.bool_]:
        return _numbers(compute.starts_with(self._folders, folder)) != 0

    def _row(self, rank: int) -> Match:
        row = int(self._order[rank])
        table = int(self._starts.searchsorted(row, "right")) - 1
        return matches_at(self._tables[table], [row - int(self._starts[table])], [1.0])[0]

    def _column(self, name: str) -> Any:
        chunks = [chunk for table in self._tables for chunk in table[name].chunks]
        column = pyarrow.chunked_array(chunks, pyarrow.string())
        return column.cast(pyarrow.large_string()).combine_chunks()


def _labels_of(part: Part) -> list[Any]:
    return list(part.tables([name for name in part.schema.names if name != "embedding"]))


def _numbers(array: Any) -> NDArray[np.int64]:
    """Not by `to_numpy`, which imports pandas."""
    return np.asarray(np.from_dlpack(array.cast(pyarrow.int64())) if len(array) else [], np.int64)


def _value(scalar: Any) -> str:
    return scalar.as_py()
