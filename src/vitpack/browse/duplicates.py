"""Finds duplicates in the background, and remembers them."""

import threading
import time
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field

from vitpack.store.parts import Part
from vitpack.store.query.filters import Filter
from vitpack.store.query.matches import Match
from vitpack.store.reader import Reader

_KEPT_RUNS = 16
_PATIENCE_SECONDS = 3  # a page that waits for a run asks far more often
_ROUNDING = 1e-4


@dataclass(eq=False)
class Run:
    min_score: float
    similar: bool
    folder: str
    parts: list[Part]  # the store's, at the start
    groups: Future[list[list[Match]]] = field(default_factory=Future)
    progress: float = 0
    unchecked: int = 0
    asked_at: float = field(default_factory=time.monotonic)

    @property
    def settings(self) -> tuple[float, bool, str]:
        return self.min_score, self.similar, self.folder

    def covers(self, other: "Run") -> bool:
        """Whether all of the other's rows are among those that this one found."""
        return (
            self.similar
            and self.groups.done()
            and self.groups.exception() is None
            and self.parts == other.parts
            and self.min_score <= other.min_score
            and other.folder.startswith(self.folder)
        )


class Duplicates:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._lock = reader, threading.Lock()
        self._runs: list[Run] = []  # the last that was asked for comes last

    def run(self, asked: Run, wanted: Filter, afresh: bool) -> Run:
        """An earlier run with the same settings, or else `asked`, started."""
        with self._lock:
            if afresh:  # copies also depend on the files, which may have changed
                kept = (run for run in self._runs if run.similar or not run.groups.done())
                self._runs = [run for run in kept if run.parts == asked.parts]
            run = next((r for r in self._runs if r.settings == asked.settings), asked)
            wider = next((r for r in reversed(self._runs) if r.covers(asked)), None)
            run.asked_at = asked.asked_at
            self._runs = [*(r for r in self._runs if r is not run), run][-_KEPT_RUNS:]
            if run is asked:
                threading.Thread(target=self._find, args=(run, wanted, wider), daemon=True).start()
            elif run.groups.done() and run.groups.exception():
                self._runs.remove(run)  # it is told once, and may be tried again
            return run

    def _find(self, run: Run, wanted: Filter, wider: Run | None) -> None:
        def note(done: int, total: int) -> None:
            run.progress = done / max(total, 1)
            with self._lock:
                is_left = time.monotonic() - run.asked_at > _PATIENCE_SECONDS
                if is_left and self._runs[-1:] != [run]:
                    self._runs = [other for other in self._runs if other is not run]
                    raise CancelledError

        def count(match: Match, reason: str) -> None:
            run.unchecked += 1

        try:
            if wider is not None:
                rows = (match for group in wider.groups.result() for match in group)
                wanted.among([row.id for row in rows if row.score >= run.min_score - _ROUNDING])
            groups = self._reader.duplicates(run.min_score, run.similar, wanted, note, count)
            run.groups.set_result(groups)
        except Exception as error:
            run.groups.set_exception(error)
