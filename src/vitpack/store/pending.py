"""Rows that will take the place of stored ones. They wait in files that no reader looks at.

A pending table has the column `_input`, with the id of each row's input, and `_moved_from`, with
the id that the input had before, or "". It may lack vectors and other columns, which then stay.
"""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow
from pyarrow import parquet

from vitpack.engine import batches
from vitpack.sources.identity import keeping_digests
from vitpack.sources.locations import Location
from vitpack.store.index import Index, Keys, Numbers, keys_for, ranges
from vitpack.store.parts import PRECISION, Part, list_parts, with_precision
from vitpack.store.rewriting import append_rows

INPUT, MOVED_FROM = "_input", "_moved_from"
PREFIX = "_pending-"
_BYTES_AT_ONCE = 128 << 20


def write_pending(store: Location, number: int, tables: Sequence[Any]) -> None:
    table = pyarrow.concat_tables(tables)
    with (store / f"{PREFIX}{number:08d}-{uuid.uuid4().hex[:8]}").replacing() as file:
        options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        parquet.write_table(table, file, write_page_checksum=True, **options)


def apply_pending(store: Location, schema: Any) -> None:
    """If this is cut short, doing it again ends the same."""
    files = [store / name for name in sorted(store.children()) if name.startswith(PREFIX)]
    claimed = np.sort(
        np.concatenate([keys_for([]), *(_keys(t[INPUT]) for t in _read(files, [INPUT]))])
    )
    for _, alike in groupby(_read(files), lambda table: (table.schema, table.schema.metadata)):
        for tables in batches(alike, lambda table: table.nbytes, _BYTES_AT_ONCE):
            table = pyarrow.concat_tables(tables).combine_chunks()
            tables.clear()
            _apply(store, schema, table, claimed)
    for file in files:
        file.delete()


def _read(files: Iterable[Location], columns: list[str] | None = None) -> Iterator[Any]:
    for file in files:
        content = pyarrow.BufferReader(file.read())
        with suppress(pyarrow.ArrowException, OSError):  # it is damaged, and a job makes it again
            yield parquet.ParquetFile(content, page_checksum_verification=True).read(columns)


def _keys(column: Any) -> Keys:
    return keys_for(column.cast(pyarrow.binary()).to_pylist())


def _apply(store: Location, schema: Any, table: Any, claimed: Keys) -> None:
    """`claimed` has the inputs of all pending rows. Their stored rows are no other's to replace."""
    parts, keys = list_parts(store), _keys(table[INPUT])
    index = Index(parts)
    firsts, counts = _runs(keys, table["id"])
    starts, stored = index.spans_of(keys[firsts])
    old = _keys(table[MOVED_FROM].take(firsts))
    old_starts, old_stored = index.spans_of(old)
    old_stored *= claimed.searchsorted(old) == claimed.searchsorted(old, "right")
    # A moved input takes its old place, unless its new id has a place of its own.
    left = (stored > 0) & (old_stored > 0)
    starts, stored = np.where(stored, starts, old_starts), np.where(stored, stored, old_stored)
    has_vectors = "embedding" in table.column_names
    placed = stored > 0 if has_vectors else stored == counts
    if has_vectors and not placed.all():
        new = table.take(ranges(firsts[~placed], counts[~placed]))
        append_rows(store, [new], schema, table.schema.metadata[PRECISION].decode())
    nothing = np.zeros(left.sum(), np.int64)
    changes = np.hstack(
        [
            np.stack([starts, stored, firsts, counts])[:, placed],
            np.stack([old_starts[left], old_stored[left], nothing, nothing]),
        ]
    )
    first = 0
    for part, now in zip(parts, list_parts(store), strict=False):  # the last may have grown
        own = changes[:, (first <= changes[0]) & (changes[0] < first + part.rows)]
        if own.size:
            _substitute(now, table, own[0] - first, *own[1:])
        first += part.rows


def _runs(keys: Keys, ids: Any) -> tuple[Numbers, Numbers]:
    """The first row of each input, and its number of rows. Of one that comes twice, the last."""
    begins = np.append(True, keys[1:] != keys[:-1])
    if not begins.all():
        own = _keys(ids)
        begins |= own == own[np.maximum.accumulate(np.where(begins, np.arange(len(own)), 0))]
    firsts = np.flatnonzero(begins)
    last = np.sort(len(firsts) - 1 - np.unique(keys[firsts][::-1], return_index=True)[1])
    return firsts[last], np.diff(firsts, append=len(keys))[last]


def _substitute(
    part: Part, table: Any, starts: Numbers, stored: Numbers, firsts: Numbers, counts: Numbers
) -> None:
    """The `stored` rows from each of `starts` on give way to `counts` of the table's."""
    old, new = pyarrow.concat_tables(part.tables_to_copy()), table.take(ranges(firsts, counts))
    sources, lengths = np.arange(len(old)), np.ones(len(old), np.int64)
    lengths[ranges(starts, stored)] = 0
    sources[starts], lengths[starts] = len(old) + counts.cumsum() - counts, counts
    order, schema = ranges(sources, lengths), part.schema
    if "embedding" not in new.column_names:
        replaced = old["fingerprint"].take(ranges(starts, stored))
        new = new.set_column(2, "fingerprint", keeping_digests(new["fingerprint"], replaced))

    def column(field: Any) -> Any:
        if field.name in new.column_names:
            added = new[field.name].cast(field.type).chunks
        elif "embedding" in new.column_names:
            added = [pyarrow.nulls(len(new), field.type)]
        else:
            return old[field.name]
        return pyarrow.chunked_array([*old[field.name].chunks, *added], field.type).take(order)

    if "embedding" in new.column_names and len(new):
        remaining = part.precision.split(",") if stored.sum() < len(old) else []
        precisions = {*remaining, *table.schema.metadata[PRECISION].decode().split(",")}
        schema = with_precision(schema, ",".join(sorted(precisions)))
    part.write(schema, [pyarrow.table(list(map(column, schema)), schema.names)])
