"""Keeps each id to one row, though an input can be named like a page or a moment of another."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pyarrow
from pyarrow import compute

from vitpack.sources.identity import FRAGMENT
from vitpack.store.index import keys_for
from vitpack.store.key_sets import SeenIds
from vitpack.store.parts import PartFile
from vitpack.store.row_tables import INPUT, marks_of

ID_COLUMNS = ["id", INPUT]
_REASON = "the id {!r} names both an input and a page or a moment of another; rename one of them"


class RowIds:
    """Which input has each id that ends in a fragment. The parts are read only if one comes."""

    def __init__(self, parts: Sequence[PartFile]) -> None:
        self._parts = parts

    def claim(self, table: Any) -> dict[str, str]:
        """Notes these rows' ids. Returns each input that needs another's id, with the reason."""
        rows = _with_fragments(table)
        return _claim(self._owners, rows) if len(rows) else {}

    @cached_property
    def _owners(self) -> SeenIds:
        owners = SeenIds()
        for part in self._parts:
            _claim(owners, _with_fragments(part.read(ID_COLUMNS)))
        return owners


def _with_fragments(table: Any) -> Any:
    return table.select(ID_COLUMNS).filter(compute.match_substring_regex(table["id"], FRAGMENT))


def _claim(owners: SeenIds, rows: Any) -> dict[str, str]:
    marks = marks_of([rows[INPUT]])
    earlier = owners.add(keys_for(rows["id"].cast(pyarrow.binary()).to_pylist()), marks)
    is_taken = [old not in (None, new) for old, new in zip(earlier, marks.tolist(), strict=True)]
    return {
        row[INPUT]: _REASON.format(row["id"])
        for row in rows.filter(pyarrow.array(is_taken, pyarrow.bool_())).to_pylist()
    }
