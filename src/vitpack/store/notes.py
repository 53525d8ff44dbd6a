"""The small files beside a store's parts. A job can make them again, so damage is no error."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vitpack.sources.identity import RowKey
from vitpack.sources.locations import Location, RemoteLocation
from vitpack.sources.records import Tally
from vitpack.store.endpoints import ENDPOINTS, digest_of
from vitpack.store.parts import read_object

ERRORS = "_errors.jsonl"
SHARDS = "_shards.json"
PASSED_OVER = "_passed_over.json"
KILLS = "it kills the process that embeds it"


class Notes:
    def __init__(self, store: Location) -> None:
        self._store = store
        self.errors: dict[str, str] = {}  # by id
        self.fatal: set[str] = set()  # the ids among those that killed a worker
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            for entry in map(json.loads, (store / ERRORS).read().splitlines()):
                self.note_error(entry["id"], str(entry["error"]), bool(entry.get("fatal")))
        # Both are by a container's fingerprint.
        self.record_counts: dict[str, int] = read_object(store / SHARDS)
        self.passed_over: dict[str, dict[str, int]] = {}
        with suppress(ValueError, TypeError, AttributeError):
            noted = read_object(store / PASSED_OVER).items()
            self.passed_over = {key: {k: int(n) for k, n in kinds.items()} for key, kinds in noted}
        self._endpoints: dict[str, str] = read_object(store / ENDPOINTS)
        self.buckets: Mapping[str, RemoteLocation] = {}  # a place in each that the job has met
        self._written = self._snapshot()

    def note_error(self, row_id: str, reason: str, is_fatal: bool) -> None:
        (self.fatal.add if is_fatal else self.fatal.discard)(row_id)
        self.errors[row_id] = reason

    def forget_error(self, row_id: str) -> None:
        self.errors.pop(row_id, None)
        self.fatal.discard(row_id)

    def note_tally(self, tally: Tally) -> None:
        self.passed_over[tally.key.fingerprint] = tally.passed_over
        self.record_counts[tally.key.fingerprint] = tally.records

    def tally_of(self, container: RowKey) -> Tally | None:
        count = self.record_counts.get(container.fingerprint)
        passed_over = self.passed_over.get(container.fingerprint)
        return (
            None if count is None or passed_over is None else Tally(container, count, passed_over)
        )

    def write(self) -> None:
        """Only what has changed. Another thread may go on taking notes meanwhile."""
        for name, note in (snapshot := self._snapshot()).items():
            if note != self._written[name]:
                text = _error_lines(*note) if name == ERRORS else json.dumps(note)
                (self._store / name).write(text.encode())
        self._written = snapshot

    def _snapshot(self) -> dict[str, Any]:
        return {
            ERRORS: (dict(self.errors), set(self.fatal)),
            PASSED_OVER: dict(self.passed_over),
            SHARDS: dict(self.record_counts),
            ENDPOINTS: self._endpoints | {k: digest_of(v) for k, v in dict(self.buckets).items()},
        }


def _error_lines(errors: dict[str, str], fatal: set[str]) -> str:
    entries = (
        {"id": row_id, "error": reason} | ({"fatal": True} if row_id in fatal else {})
        for row_id, reason in errors.items()
    )
    return "".join(json.dumps(entry) + "\n" for entry in entries)
