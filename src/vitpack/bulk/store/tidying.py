"""Rewrites parts at the end of a job. A crash at any point leaves every row, at worst twice."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray

from vitpack.bulk.locations import Location
from vitpack.bulk.store.index import Index
from vitpack.bulk.store.parts import Part, list_parts
from vitpack.bulk.store.writer import Writer
from vitpack.engine import batches

_SMALL_BYTES = 32 << 20
_MERGED_BYTES = 128 << 20


def drop_outdated(store: Location) -> None:
    for part, outdated in Index(list_parts(store)).outdated.items():
        _drop(part, outdated)


def drop_where(store: Location, condemned: Callable[[str, str, str], bool]) -> int:
    """Drops the rows for whose id, source and fingerprint `condemned` holds, and counts them."""
    count = 0
    for part in list_parts(store):
        unwanted = np.fromiter((condemned(*row) for row in part.labels()), bool)
        _drop(part, unwanted)
        count += int(unwanted.sum())
    return count


def _drop(part: Part, unwanted: NDArray[np.bool_]) -> None:
    def remaining() -> Iterator[Any]:
        start = 0
        for table in part.tables_to_copy():
            yield table.filter(~unwanted[start : start + len(table)])
            start += len(table)

    if unwanted.any():  # an emptied part stays until it is merged, as it holds the schema
        part.write(part.describe()[1], remaining())


def move_sources(store: Location, old_folder: str, new_folder: str) -> None:
    def moved(table: Any) -> Any:
        sources = [
            new_folder + source.removeprefix(old_folder)
            if source.startswith(old_folder)
            else source
            for source in table["source"].to_pylist()
        ]
        return table.set_column(1, "source", pyarrow.array(sources, pyarrow.string()))

    for part in list_parts(store):
        part.write(part.describe()[1], map(moved, part.tables_to_copy()))


def merge_small_parts(store: Location, writer: Writer) -> None:
    """Needs a store without outdated rows, since a merged part counts as the newest."""
    small = defaultdict(list)
    for part in list_parts(store):
        if part.size < _SMALL_BYTES:
            small[part.precision()].append(part)
    for parts in small.values():
        for group in batches(parts, lambda part: part.size, _MERGED_BYTES):
            if len(group) > 1:
                writer.mark_unfinished()
                tables = (table for part in group for table in part.tables_to_copy())
                writer.new_part().write(group[0].describe()[1], tables)
                for part in group:
                    part.location.delete()
