"""Counts the bytes that all requests hold, and refuses those that would pass the limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from vitpack.server.failure import Failure, busy

_SMALL_BYTES = 1_000_000
_FOR_LARGE = 7 / 8  # the rest is kept for small requests, which large ones must not shut out


@dataclass
class Ledger:
    """For the event loop's thread alone. Nobody waits for room, so nobody can wait for ever."""

    most_bytes: float
    held: int = 0


class MemoryReservation:
    """The bytes that one request holds."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._held, self._closed = ledger, 0, False
        self.peak = 0

    def take(self, size: int) -> None:
        wanted, most = self._held + size, self._ledger.most_bytes
        room = most if wanted <= _SMALL_BYTES else most * _FOR_LARGE
        if wanted > room:
            raise Failure(
                413,
                f"the request needs over {room / 1e6:g} MB of memory; send fewer or smaller "
                "items, or raise --max-memory-mb",
            )
        if self._ledger.held + size > room:
            raise busy("other requests hold the server's memory", "memory_full")
        self._add(size)

    def give_back(self, size: int) -> None:
        self._add(-size)

    def close(self) -> None:
        self._add(-self._held)
        self._closed = True

    def _add(self, size: int) -> None:
        if not self._closed:  # an item outlives its request if another waits for it too
            self._held += size
            self._ledger.held += size
            self.peak = max(self.peak, self._held)

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self.take(size)
        try:
            yield
        finally:
            self.give_back(size)
