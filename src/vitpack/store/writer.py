"""Adds rows to a locked store, and commits them at intervals."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow

from vitpack.engine import Vectors
from vitpack.errors import VitpackError
from vitpack.sources.identity import RowKey
from vitpack.sources.lists import as_text
from vitpack.sources.locations import TEMPORARY, Location, cause_of
from vitpack.sources.records import Record
from vitpack.store.notes import Notes
from vitpack.store.parts import CAPTION_SCORE, PRECISION
from vitpack.store.pending import INPUT, MOVED_FROM, apply_pending, write_pending
from vitpack.store.rewriting import append_rows

_MOST_WAITING_BYTES = 64 << 20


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
    """New inputs appear at the next commit. Rows that replace others appear at the end."""

    def __init__(self, store: Location, schema: Any, kept: Sequence[str] = ()) -> None:
        """`kept` names the values in a record's `columns`."""
        self.store, self.notes, self._schema, self._kept = store, Notes(store), schema, kept
        for name in store.children():
            if name.startswith(TEMPORARY):  # left, like pending rows, by a job that was killed
                (store / name).delete()
        apply_pending(store, schema)
        self._waiting: dict[tuple[str, ...], list[Any]] = defaultdict(list)  # by precision, columns
        self._waiting_bytes = self._pending_files = 0
        self._lock = threading.RLock()
        self._failure: Exception | None = None

    @contextmanager
    def committing_every(self, seconds: float) -> Iterator[None]:
        """Also commits at the end, and puts pending rows in place, however the block ends."""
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
            apply_pending(self.store, self._schema)

    def add(
        self,
        records: Sequence[Record],
        vectors: Vectors,
        precision: str,
        moved_from: Sequence[str] | None = None,
    ) -> None:
        """All the rows of some inputs.

        Without `moved_from`, the store must lack these inputs. With it, each row has the id that
        its input had before, or "" if that is the same.
        """
        columns, flat = self._labels(records, self._kept), vectors.reshape(-1)
        columns["embedding"] = pyarrow.FixedSizeListArray.from_arrays(flat, vectors.shape[1])
        if CAPTION_SCORE in self._schema.names and CAPTION_SCORE not in columns:
            columns[CAPTION_SCORE] = pyarrow.array([r.score for r in records], pyarrow.float32())
        self._add(records, columns, precision, moved_from)

    def relabel(self, records: Sequence[Record], has_columns: bool) -> None:
        """Gives stored rows new keys and columns. Their vectors and scores stay."""
        columns = self._labels(records, self._kept if has_columns else ())
        self._add(records, columns, "", [""] * len(records))

    def _labels(self, records: Sequence[Record], kept: Sequence[str]) -> dict[str, Any]:
        keys = zip(*(record.key for record in records), strict=True)
        columns = dict(zip(RowKey._fields, map(pyarrow.array, keys), strict=True))
        for at, name in enumerate(kept):
            values = [each.columns[at] if at < len(each.columns) else None for each in records]
            columns[name] = _column(self._schema.field(name), values)
        return columns

    def _add(
        self,
        records: Sequence[Record],
        columns: dict[str, Any],
        precision: str,
        moved_from: Sequence[str] | None,
    ) -> None:
        inputs = [record.key.whole.id for record in records]
        if moved_from is not None:
            columns |= {INPUT: pyarrow.array(inputs), MOVED_FROM: pyarrow.array(moved_from)}
        with self._lock:
            for input_id in inputs if self.notes.errors else ():
                self.notes.forget_error(input_id)
            self.add_table(pyarrow.table(columns), precision)

    def add_table(self, table: Any, precision: str) -> None:
        """It is pending if it has the columns of a pending table."""
        if self._failure is not None:
            raise self._failure
        with self._lock:
            table = table.replace_schema_metadata({PRECISION: precision})
            self._waiting[precision, *table.column_names].append(table)
            self._waiting_bytes += table.nbytes + 2048  # a small table is mostly overhead
            if self._waiting_bytes > _MOST_WAITING_BYTES:
                self.commit()

    def commit(self) -> None:
        with self._lock:
            for (precision, *columns), tables in list(self._waiting.items()):
                if INPUT in columns:
                    self._pending_files += 1
                    write_pending(self.store, self._pending_files, tables)
                else:
                    append_rows(
                        self.store, [pyarrow.concat_tables(tables)], self._schema, precision
                    )
                del self._waiting[precision, *columns]
            self._waiting_bytes = 0
            self.notes.write()
