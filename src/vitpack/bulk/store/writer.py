"""Adds rows to a locked store, committing them at intervals."""

import json
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow

from vitpack.bulk.locations import TEMPORARY, Location, RemoteLocation, cause_of
from vitpack.bulk.sources.item import Item
from vitpack.bulk.sources.lists import as_text
from vitpack.bulk.store import endpoints, superseded
from vitpack.bulk.store.parts import OWN_COLUMNS, UNFINISHED, Part, list_parts, schema_for
from vitpack.engine import Vectors
from vitpack.errors import VitpackError

ERRORS = "_errors.jsonl"
SHARDS = "_shards.json"
PASSED_OVER = "_passed_over.json"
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


def _as_file(name: str, note: dict[str, Any]) -> str:
    if name != ERRORS:
        return json.dumps(note)
    return "".join(json.dumps({"id": key, "error": text}) + "\n" for key, text in note.items())


class Writer:
    def __init__(self, store: Location, dim: int, kept: Sequence[Any]) -> None:
        self._store, self._dim = store, dim
        for name in store.children():
            if name.startswith(TEMPORARY):  # left by a job that was killed
                (store / name).delete()
        parts = list_parts(store)
        self._number = max((part.number for part in parts), default=0)
        # Parts share one schema, though a list may be saved again with its types laid out anew.
        self._kept = list(parts[0].describe()[1])[len(OWN_COLUMNS) :] if parts else kept
        self._waiting: dict[str, list[Any]] = defaultdict(list)  # by precision
        self._replaced: dict[str, list[superseded.Label]] = defaultdict(list)  # by those rows
        self._waiting_bytes = 0
        self._lock = threading.RLock()
        self._failure: Exception | None = None
        # The notes can be rebuilt by running the job again, so damage to them is not an error.
        self.errors: dict[str, str] = {}
        self.shards: dict[str, int] = {}  # from a shard's fingerprint to its number of images
        self.passed_over: dict[str, dict[str, int]] = {}  # and to its other members, by kind
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            entries = map(json.loads, (store / ERRORS).read().splitlines())
            self.errors = {entry["id"]: entry["error"] for entry in entries}
        with suppress(FileNotFoundError, ValueError, TypeError):
            self.shards = dict(json.loads((store / SHARDS).read()))
        with suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
            noted = json.loads((store / PASSED_OVER).read()).items()
            self.passed_over = {key: {k: int(n) for k, n in kinds.items()} for key, kinds in noted}
        self._endpoints = endpoints.read(store)
        self._written = self._notes()

    def _notes(self) -> dict[str, dict[str, Any]]:
        return {
            ERRORS: dict(self.errors),
            SHARDS: dict(self.shards),
            PASSED_OVER: dict(self.passed_over),
            endpoints.ENDPOINTS: dict(self._endpoints),
        }

    def note_endpoint(self, place: object) -> None:
        if isinstance(place, RemoteLocation):
            self._endpoints[place.bucket] = endpoints.digest_of(place)

    def note_shard(self, fingerprint: str, images: int, passed_over: dict[str, int]) -> None:
        with self._lock:
            self.shards[fingerprint], self.passed_over[fingerprint] = images, passed_over

    def images_in(self, fingerprint: str) -> int | None:
        """Of a shard read to its end. A count with no note of the rest stopped at an end marker."""
        return self.shards.get(fingerprint) if fingerprint in self.passed_over else None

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
        items: Sequence[Item],
        vectors: Vectors,
        precision: str,
        replaced: Sequence[superseded.Label] = (),
    ) -> None:
        """The `replaced` rows stop counting at the very moment when the new ones appear."""
        if self._failure is not None:
            raise self._failure
        if not items:
            return
        columns: list[Any] = [
            [item.id for item in items],
            [item.source for item in items],
            [item.fingerprint for item in items],
            pyarrow.FixedSizeListArray.from_arrays(vectors.reshape(-1), self._dim),
        ]
        for index, field in enumerate(self._kept):
            values = [item.columns[index] if item.columns else None for item in items]
            columns.append(_column(field, values))
        table = pyarrow.table(columns, schema=schema_for(self._dim, self._kept, precision))
        with self._lock:
            self._waiting[precision].append(table)
            self._replaced[precision] += replaced
            self._waiting_bytes += table.nbytes + 2048  # a small table is mostly overhead
            for item in items:
                self.errors.pop(item.id, None)
            if self._waiting_bytes > _MOST_WAITING_BYTES:
                self.commit()

    def commit(self) -> None:
        with self._lock:
            for precision, tables in list(self._waiting.items()):
                self.mark_unfinished()
                part = self.new_part()
                if self._replaced[precision]:
                    superseded.write(part, self._replaced[precision])
                part.write(tables[0].schema, [pyarrow.concat_tables(tables)])
                del self._waiting[precision], self._replaced[precision]
            self._waiting_bytes = 0
            notes = self._notes()
            for name, note in notes.items():
                if note != self._written[name]:
                    (self._store / name).write(_as_file(name, note).encode())
            self._written = notes

    def mark_unfinished(self) -> None:
        if (self._store / UNFINISHED).status() is None:
            (self._store / UNFINISHED).write(b"")

    def new_part(self) -> Part:
        self._number += 1
        return Part.new(self._store, self._number)
