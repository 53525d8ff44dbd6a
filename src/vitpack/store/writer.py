"""Adds rows to a locked store, commits them at intervals, and tidies up at the end."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow

from vitpack.engine import Vectors, batches
from vitpack.errors import VitpackError
from vitpack.sources.identity import RowKey
from vitpack.sources.lists import as_text
from vitpack.sources.locations import TEMPORARY, Location, cause_of
from vitpack.sources.records import Record
from vitpack.store import rewriting, superseded
from vitpack.store.index import Index
from vitpack.store.notes import Notes
from vitpack.store.parts import OWN_COLUMNS, UNFINISHED, Part, list_parts, schema_for

_MOST_WAITING_BYTES = 64 << 20
_SMALL_PART_BYTES, _MERGED_PART_BYTES = 32 << 20, 128 << 20


def _column(field: Any, values: list[Any]) -> Any:
    if field.type in (pyarrow.string(), pyarrow.large_string()):
        values = list(map(as_text, values))
    try:
        column = pyarrow.array(values, field.type)
        # pyarrow widens a dictionary's index when it is full, and the cast then refuses it.
        return column if column.type == field.type else column.cast(field.type)
    except (pyarrow.ArrowException, NotImplementedError) as error:
        raise VitpackError(
            f"the column {field.name!r} cannot be kept as {field.type} ({cause_of(error)}); "
            "give it a plainer type in the list, and use a new store"
        ) from error


class Writer:
    """A crash at any point leaves every row, at worst twice."""

    def __init__(self, store: Location, dim: int, kept: Sequence[Any]) -> None:
        self.store, self.notes, self._dim = store, Notes(store), dim
        self.has_outdated = False  # whether some id may have several rows
        for name in store.children():
            if name.startswith(TEMPORARY):  # left by a job that was killed
                (store / name).delete()
        parts = list_parts(store)
        self._number = max((part.number for part in parts), default=0)
        # Parts share one schema, though a list may be saved again with its types laid out anew.
        self._kept = list(parts[0].describe()[1])[len(OWN_COLUMNS) :] if parts else kept
        self._waiting: dict[str, list[Any]] = defaultdict(list)  # by precision
        self._replaced: dict[str, list[RowKey]] = defaultdict(list)  # by those rows
        self._waiting_bytes = 0
        self._lock = threading.RLock()
        self._failure: Exception | None = None

    def parts(self) -> list[Part]:
        return list_parts(self.store)

    @contextmanager
    def committing_every(self, seconds: float) -> Iterator[None]:
        """Also commits at the end, however the block ends."""
        ended = threading.Event()

        def keep_committing() -> None:
            try:
                while not ended.wait(min(seconds, threading.TIMEOUT_MAX)):
                    self.commit()
            except Exception as error:
                self._failure = error

        thread = threading.Thread(target=keep_committing, name="vitpack-commit", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            self.commit()

    def add(
        self,
        records: Sequence[Record],
        vectors: Vectors,
        precision: str,
        replaced: Sequence[RowKey] = (),
    ) -> None:
        """The `replaced` rows stop counting at the very moment when the new ones appear."""
        if self._failure is not None:
            raise self._failure
        columns: list[Any] = [*map(list, zip(*(record.key for record in records), strict=True))]
        columns.append(pyarrow.FixedSizeListArray.from_arrays(vectors.reshape(-1), self._dim))
        for at, field in enumerate(self._kept):
            values = [each.columns[at] if at < len(each.columns) else None for each in records]
            columns.append(_column(field, values))
        table = pyarrow.table(columns, schema=schema_for(self._dim, self._kept, precision))
        with self._lock:
            self._waiting[precision].append(table)
            self._replaced[precision] += replaced
            self.has_outdated |= bool(replaced)
            self._waiting_bytes += table.nbytes + 2048  # a small table is mostly overhead
            for record in records:
                self.notes.forget_error(record.key.id)
            if self._waiting_bytes > _MOST_WAITING_BYTES:
                self.commit()

    def commit(self) -> None:
        with self._lock:
            for precision, tables in list(self._waiting.items()):
                part = self._new_part()
                if self._replaced[precision]:
                    superseded.write(part, self._replaced[precision])
                part.write(tables[0].schema, [pyarrow.concat_tables(tables)])
                del self._waiting[precision], self._replaced[precision]
            self._waiting_bytes = 0
            self.notes.write()

    def drop_outdated(self) -> None:
        for part, outdated in Index(self.parts()).outdated.items() if self.has_outdated else ():
            rewriting.drop_rows(part, outdated)
        superseded.delete_all(self.store)

    def finish(self) -> None:
        """Merges small parts. No row may be outdated, since a merged part counts as the newest."""
        small = defaultdict(list)
        for part in self.parts():
            if part.size < _SMALL_PART_BYTES:
                small[part.precision()].append(part)
        for parts in small.values():
            for group in batches(parts, lambda part: part.size, _MERGED_PART_BYTES):
                if len(group) > 1:
                    tables = (table for part in group for table in part.tables_to_copy())
                    self._new_part().write(group[0].describe()[1], tables)
                    for part in group:
                        part.location.delete()
        self.commit()
        (self.store / UNFINISHED).delete()

    def _new_part(self) -> Part:
        if (self.store / UNFINISHED).status() is None:
            (self.store / UNFINISHED).write(b"")
        self._number += 1
        return Part.new(self.store, self._number)
