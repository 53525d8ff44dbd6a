"""Keeps each id to one row, though an input can be named like a page or a moment of another."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pyarrow import compute

from vitpack.sources.identity import FRAGMENT
from vitpack.store.index import Keys, keys_for
from vitpack.store.key_sets import SeenIds
from vitpack.store.parts import PartFile
from vitpack.store.row_tables import INPUT, marks_of

ID_COLUMNS = ["id", INPUT]


class RowIds:
    """Which input has each id that ends in a fragment. The parts are read only if one comes."""

    def __init__(self, parts: Sequence[PartFile]) -> None:
        self._parts = parts

    def claim(self, table: Any) -> dict[str, str]:
        """Gives each input all its rows' ids, or none. Returns the reason for each refusal."""
        rows = _with_fragments(table)
        if not len(rows):
            return {}
        places_of = defaultdict[str, list[int]](list)
        for at, input_id in enumerate(rows[INPUT].to_pylist()):
            places_of[input_id].append(at)
        (keys, marks), refused = _keys_and_marks(rows), {}
        for input_id, places in places_of.items():
            owners = zip(places, self._owners.marks_of(keys[places]), strict=True)
            if taken := [at for at, owner in owners if owner not in (None, marks.item(at))]:
                refused[input_id] = _reason(rows["id"][taken[0]].as_py())
            else:
                self._owners.add(keys[places], marks[places])
        return refused

    @cached_property
    def _owners(self) -> SeenIds:
        owners = SeenIds()
        for part in self._parts:
            owners.add(*_keys_and_marks(_with_fragments(part.read(ID_COLUMNS))))
        return owners


def _with_fragments(table: Any) -> Any:
    return table.select(ID_COLUMNS).filter(compute.match_substring_regex(table["id"], FRAGMENT))


def _keys_and_marks(rows: Any) -> tuple[Keys, NDArray[np.uint64]]:
    """Digests of each row's id, and of its input's."""
    return keys_for(map(str.encode, rows["id"].to_pylist())), marks_of([rows[INPUT]])


def _reason(row_id: str) -> str:
    whole = re.sub(FRAGMENT, "", row_id)
    return f"the id {row_id!r} names both an input and a part of {whole!r}; rename one of the two"
