"""The small files beside a store's parts. A job can make them again, so damage is no error."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vitpack.sources.identity import RowKey
from vitpack.sources.locations import Location, RemoteLocation
from vitpack.sources.records import Tally
from vitpack.store.endpoints import ENDPOINTS, digest_of
from vitpack.store.folders import FOLDERS
from vitpack.store.parts import read_object

ERRORS = "_errors.jsonl"
CONTAINERS = "_containers.json"
RUNNING = "_running"
KILLS = "it kills the process that embeds it"


class Notes:
    def __init__(self, store: Location) -> None:
        self._store = store
        self.errors: dict[str, str] = {}  # by id
        self.fatal: set[str] = set()  # the ids among those that killed a worker
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            for entry in map(json.loads, (store / ERRORS).read().splitlines()):
                self.note_error(entry["id"], str(entry["error"]), bool(entry.get("fatal")))
        self.objects = {n: read_object(store / n) for n in (CONTAINERS, ENDPOINTS, FOLDERS)}
        self.folders = self.objects[FOLDERS]
        self.buckets: Mapping[str, RemoteLocation] = {}  # a place in each that the job has met
        self._written = self._snapshot()

    def note_error(self, row_id: str, reason: str, is_fatal: bool) -> None:
        (self.fatal.add if is_fatal else self.fatal.discard)(row_id)
        self.errors[row_id] = reason

    def forget_error(self, row_id: str) -> None:
        self.errors.pop(row_id, None)
        self.fatal.discard(row_id)

    def note_tally(self, tally: Tally) -> None:
        entry = [tally.key.fingerprint, tally.records, tally.passed_over]
        self.objects[CONTAINERS][tally.key.id] = entry

    def tally_of(self, container: RowKey) -> Tally | None:
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            fingerprint, records, passed_over = self.objects[CONTAINERS][container.id]
            if fingerprint == container.fingerprint:
                return Tally(container, int(records), {k: int(n) for k, n in passed_over.items()})
        return None

    def take_over(self, other: "Notes") -> None:
        self.errors |= other.errors
        self.fatal |= other.fatal
        for name, content in self.objects.items():
            content.update(other.objects[name])

    def write(self) -> None:
        """Only what has changed. Another thread may go on taking notes meanwhile."""
        self.objects[ENDPOINTS] |= {k: digest_of(v) for k, v in dict(self.buckets).items()}
        for name, note in (snapshot := self._snapshot()).items():
            if note != self._written[name]:
                text = _error_lines(*note) if name == ERRORS else json.dumps(note, sort_keys=True)
                (self._store / name).write(text.encode())
        self._written = snapshot

    def _snapshot(self) -> dict[str, Any]:
        copies = {name: dict(content) for name, content in self.objects.items()}
        return {ERRORS: (dict(self.errors), set(self.fatal)), **copies}


def _error_lines(errors: dict[str, str], fatal: set[str]) -> str:
    entries = (
        {"id": row_id, "error": reason} | ({"fatal": True} if row_id in fatal else {})
        for row_id, reason in errors.items()
    )
    return "".join(json.dumps(entry) + "\n" for entry in entries)
