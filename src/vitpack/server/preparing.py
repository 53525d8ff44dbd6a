"""The threads that decode and tokenize, shared so that no request can fill them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from vitpack.engine import Engine, Item, Task, TooManyPixels, usable_cores
from vitpack.server.memory import Share

_LARGE_PIXELS = 16_000_000
_BYTES_PER_PIXEL = 4  # as Pillow holds RGB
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
        found = await self.for_image(_item_or_pixels, engine, task, content)
        if isinstance(found, Item):
            return found
        async with self._large, self._threads.large_places:
            with self.share.holding(found * _BYTES_PER_PIXEL):
                decoding = self._threads.large.submit(engine.prepare, task, content)
                return await asyncio.wrap_future(decoding)


def _item_or_pixels(engine: Engine, task: Task, content: bytes) -> Item | int:
    """Of a very large image only the header is read, since a lower limit refuses it."""
    prepare = engine.info.images.prepare
    allowed = prepare.settings.max_pixels
    settings = replace(prepare.settings, max_pixels=min(allowed, _LARGE_PIXELS))
    try:
        return engine.prepare(task, replace(prepare, settings=settings)(content))
    except TooManyPixels as error:
        pixels = error.pixels
    return pixels if pixels <= allowed else engine.prepare(task, content)  # to name the real limit
