"""The workers of one machine, and the one policy for a worker that dies or hangs.

A thread keeps each worker: it notices the death, starts the worker again, and warms it up. Since
a new worker has run its model before it takes work, a death at work can be held against the work.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from vitpack.engine import Engine
from vitpack.errors import VitpackError, first_line

_POLL_SECONDS = 0.2
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30.0  # before a restart; each failed start doubles it
_HOPELESS_STARTS = 5  # after so many have failed in a row, no call waits for the next
_OUTAGE_SECONDS = 120.0  # how long calls wait with no worker, plus the first start's time
_SPARING_SECONDS = 20.0  # how long work that may be fatal keeps off the last worker

Work = TypeVar("Work")
WarmUp = Callable[[Sequence[Engine]], Any]


class WorkerDied(VitpackError):
    pass


class FatalWork(WorkerDied):
    """Every worker that tried this work died."""


class Worker(Protocol):
    stopped: bool  # on purpose, and for good

    def cause_of_death(self) -> str | None: ...

    def restart(self) -> None: ...

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(engines, *arguments)`, wherever the engines are. One call at a time."""


class ThisProcess:
    stopped = False

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines = engines

    def cause_of_death(self) -> None:
        return None

    def restart(self) -> None:
        """There is nothing to replace: the next warm-up shows whether the model has recovered."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._engines, *arguments)


def warm_up_engines(engines: Sequence[Engine]) -> int:
    """Returns the token budget that suits them all."""
    for engine in engines:
        engine.warm_up()
    return min(engine.token_budget for engine in engines)


@dataclass(eq=False)
class _Member:
    worker: Worker
    down: threading.Event = field(default_factory=threading.Event)
    cause: str = ""
    failed_starts: int = 0


@dataclass(eq=False)
class _Claim:
    spares_last_until: float


class Pool:
    def __init__(
        self,
        workers: Sequence[Worker],
        on_death: Callable[[str], None],
        on_restart: Callable[[], None] = lambda: None,
    ) -> None:
        self.size = len(workers)
        self._members = [_Member(worker) for worker in workers]
        self._on_death, self._on_restart = on_death, on_restart
        self._idle: list[_Member] = []
        self._claims: list[_Claim] = []
        self._changed = threading.Condition()
        self._last_death = self._start_seconds = 0.0

    @property
    def alive(self) -> int:
        """The number of workers that are running and warmed up."""
        return sum(not member.down.is_set() for member in self._members)

    def start(self, warm_up: WarmUp = warm_up_engines) -> list[Any]:
        """Before any call. Returns what `warm_up` gave on each worker that survived it."""
        began, results = time.monotonic(), []

        def warm(member: _Member) -> None:
            try:
                results.append(member.worker.call(warm_up))
                self._release(member)
            except WorkerDied as error:
                self._mark_down(member, str(error))

        threads = ThreadPoolExecutor(self.size)
        others = threads.map(warm, self._members[1:])
        threads.shutdown(wait=False)
        warm(self._members[0])  # on this thread, where Ctrl-C can interrupt it
        list(others)
        if not results:
            raise WorkerDied(f"every worker died as it started ({self._members[0].cause})")
        self._start_seconds = time.monotonic() - began
        for member in self._members:
            threading.Thread(target=self._keep, args=(member, warm_up), daemon=True).start()
        return results

    def call(
        self, function: Callable[..., Any], *arguments: Any, tries: int = 2, suspect: bool = False
    ) -> Any:
        """On the next free worker. Raises WorkerDied when it is given up."""
        for attempt in range(tries):
            member = self._take(suspect or attempt > 0)
            try:
                result = member.worker.call(function, *arguments)
            except WorkerDied as error:
                self._mark_down(member, cause := str(error))
                continue
            except BaseException:
                self._release(member)
                raise
            self._release(member)
            return result
        raise FatalWork(cause)

    def call_batch(
        self, function: Callable[..., Any], batch: list[Work]
    ) -> Iterator[tuple[list[Work], Any]]:
        """Yields the batch, or else each item of it alone, with its result or its exception.

        A batch on which two workers die is split. An item is FatalWork only when three more have
        died on it alone, since a worker can also be killed for reasons of its own.
        """

        def outcome(work: list[Work], tries: int, suspect: bool = True) -> Any:
            try:
                return self.call(function, work, tries=tries, suspect=suspect)
            except Exception as error:
                return error

        if not isinstance(result := outcome(batch, 2, suspect=False), FatalWork):
            yield batch, result
            return
        suspects = []  # left for last, so that the others do not wait for their verdict
        for part in ([item] for item in batch):
            if isinstance(result := outcome(part, 1), FatalWork):
                suspects.append(part)
            else:
                yield part, result
        for part in suspects:
            yield part, outcome(part, 2)

    def _take(self, suspect: bool) -> _Member:
        claim = _Claim(time.monotonic() + _SPARING_SECONDS if suspect else 0)
        with self._changed:
            self._claims.append(claim)
            try:
                while True:
                    self._notice_idle_deaths()
                    if self._idle and self._next_claim() is claim:
                        return self._idle.pop(0)
                    self._require_hope()
                    self._changed.wait(_POLL_SECONDS)
            finally:
                self._claims.remove(claim)
                self._changed.notify_all()

    def _next_claim(self) -> _Claim | None:
        """The oldest claim. Suspect work skips the last worker while another one restarts."""
        spare = self.alive == 1 and any(
            member.down.is_set() and not member.failed_starts for member in self._members
        )
        now = time.monotonic()
        return next((c for c in self._claims if not (spare and now < c.spares_last_until)), None)

    def _require_hope(self) -> None:
        members = self._members
        if all(member.worker.stopped for member in members):
            raise WorkerDied("the workers were stopped")
        if not self.alive and (
            all(member.failed_starts >= _HOPELESS_STARTS for member in members)
            or time.monotonic() - self._last_death > _OUTAGE_SECONDS + self._start_seconds
        ):
            raise WorkerDied(f"every worker died, and none has started again ({members[0].cause})")

    def _release(self, member: _Member) -> None:
        with self._changed:
            member.down.clear()
            member.failed_starts = 0
            self._idle.append(member)
            self._changed.notify_all()

    def _mark_down(self, member: _Member, cause: str) -> None:
        with self._changed:
            member.cause, self._last_death = cause, time.monotonic()
            member.down.set()

    def _notice_idle_deaths(self) -> None:
        with self._changed:
            for member in list(self._idle):
                if cause := member.worker.cause_of_death():
                    self._idle.remove(member)
                    self._mark_down(member, cause)

    def _keep(self, member: _Member, warm_up: WarmUp) -> None:
        delay = _FIRST_DELAY
        while True:
            while not member.down.wait(_POLL_SECONDS):
                self._notice_idle_deaths()
            if member.worker.stopped:
                return
            self._on_death(member.cause)
            time.sleep(delay)
            try:
                member.worker.restart()
                member.worker.call(warm_up)
            except Exception as error:
                member.cause = f"a restart failed: {first_line(error)}"
                member.failed_starts += 1
                delay = min(2 * delay, _LONGEST_DELAY)
            else:
                delay = _FIRST_DELAY
                self._on_restart()
                self._release(member)
