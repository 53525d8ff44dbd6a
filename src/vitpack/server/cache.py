"""Remembers results, and lets requests for one that is being computed wait for it together."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from vitpack.engine import ClipLayout
from vitpack.spec import Extent

_ENTRY_BYTES = 500


@dataclass(frozen=True)
class Result:
    value: Any  # a vector, or a tensor of features
    tokens: int
    grid_thw: tuple[int, int, int] | None = None  # of an image, if the model's images vary in size
    extent: Extent | None = None  # of an image or a clip
    clip: ClipLayout | None = None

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
        self._on_hit = on_hit
        self._done: LRUCache[Hashable, Result] = LRUCache(most_bytes, lambda result: result.size)
        self._flights: dict[Hashable, _Flight] = {}

    async def get(self, key: Hashable, compute: Callable[[], Awaitable[Result]]) -> Result:
        if key in self._done:
            self._on_hit()
            return self._done[key]
        if key in self._flights:
            self._on_hit()
        else:
            self._flights[key] = _Flight(asyncio.ensure_future(compute()))
        flight = self._flights[key]
        flight.waiters += 1
        try:
            result = await asyncio.shield(flight.task)
            if key not in self._done and result.size <= self._done.maxsize:
                self._done[key] = result
            return result
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                flight.task.cancel()  # if it is not done, nobody wants it any more
                del self._flights[key]
