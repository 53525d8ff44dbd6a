"""The threads that decode and tokenize, shared so that no request can fill them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from vitpack.engine import Engine, Item, Task, TooManyPixels, usable_cores
from vitpack.server.memory import Share

_LARGE_PIXELS = 16_000_000
_LARGE_BYTES = 128_000_000  # what so many take if they must be turned
_MOST_FETCHES = 16  # of one request, each held until its result has come

_Result = TypeVar("_Result")


class Threads:
    def __init__(self) -> None:
        self.cores = cores = usable_cores()
        # Apart, so that a text never waits for an image, nor an image for a very large one.
        # A request may use all threads of a pool but one.
        self.texts = ThreadPoolExecutor(3, "vitpack-tokenize")
        self.images = ThreadPoolExecutor(cores + 1, "vitpack-decode")
        self.large = ThreadPoolExecutor(max(1, cores // 2), "vitpack-decode-large")
        self.large_places = asyncio.Semaphore(max(1, cores // 2))


class Turns:
    """One request's use of the threads. It queues only a few calls, so requests alternate."""

    def __init__(self, threads: Threads, share: Share) -> None:
        self.share, self.fetches = share, asyncio.Semaphore(_MOST_FETCHES)
        self._threads = threads
        self._texts, self._images = asyncio.Semaphore(2), asyncio.Semaphore(threads.cores)
        self._large = asyncio.Lock()

    async def for_text(self, call: Callable[..., _Result], *arguments: Any) -> _Result:
        async with self._texts:
            return await asyncio.wrap_future(self._threads.texts.submit(call, *arguments))

    async def for_image(self, call: Callable[..., _Result], *arguments: Any) -> _Result:
        async with self._images:
            return await asyncio.wrap_future(self._threads.images.submit(call, *arguments))

    async def prepare_image(self, engine: Engine, task: Task, content: bytes) -> Item:
        found = await self.for_image(_item_or_cost, engine, task, content)
        if isinstance(found, Item):
            return found
        async with self._large, self._threads.large_places:
            with self.share.holding(found):
                decoding = self._threads.large.submit(engine.prepare, task, content)
                return await asyncio.wrap_future(decoding)


def _item_or_cost(engine: Engine, task: Task, content: bytes) -> Item | int:
    """Of a very large image only the header is read, which tells how many bytes it will take."""
    try:
        return engine.prepare(task, engine.info.images.prepare(content, _is_small))
    except TooManyPixels as error:
        return error.cost


def _is_small(pixels: int, cost: int) -> bool:
    return pixels <= _LARGE_PIXELS and cost <= _LARGE_BYTES
