"""Remembers results, and lets requests for one that is being computed wait for it together."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any

_ENTRY_BYTES = 500


@dataclass(frozen=True)
class Result:
    value: Any  # a vector, or a tensor of features
    tokens: int

    @property
    def size(self) -> int:
        return int(self.value.nbytes) + _ENTRY_BYTES


@dataclass
class _Flight:
    task: asyncio.Future[Result]
    waiters: int = 0


class Cache:
    """For the event loop's thread alone."""

    def __init__(self, most_bytes: float, on_hit: Callable[[], None]) -> None:
        self._most_bytes, self._bytes, self._on_hit = most_bytes, 0, on_hit
        self._done: OrderedDict[Hashable, Result] = OrderedDict()
        self._flights: dict[Hashable, _Flight] = {}

    async def get(self, key: Hashable, compute: Callable[[], Awaitable[Result]]) -> Result:
        if key in self._done:
            self._on_hit()
            self._done.move_to_end(key)
            return self._done[key]
        if key in self._flights:
            self._on_hit()
        else:
            self._flights[key] = _Flight(asyncio.ensure_future(compute()))
        flight = self._flights[key]
        flight.waiters += 1
        try:
            result = await asyncio.shield(flight.task)
            self._remember(key, result)
            return result
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                flight.task.cancel()  # if it is not done, nobody wants it any more
                del self._flights[key]

    def _remember(self, key: Hashable, result: Result) -> None:
        if key not in self._done and result.size <= self._most_bytes:
            self._done[key] = result
            self._bytes += result.size
            while self._bytes > self._most_bytes:
                self._bytes -= self._done.popitem(last=False)[1].size
