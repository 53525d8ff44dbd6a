"""Takes a request's items from the wire to results: fetch, look up, decode, queue."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vitpack.engine import (
    EmbedImages,
    EmbedTexts,
    Engine,
    ImageFeatures,
    ModelInfo,
    TokenIds,
    finish_vectors,
    require_finite,
    usable_cores,
)
from vitpack.errors import InputError, VitpackError
from vitpack.parallel.pool import Worker
from vitpack.server import wire
from vitpack.server.cache import Cache, Result
from vitpack.server.failure import Failure
from vitpack.server.fetching import Fetcher, decode_inline, is_url
from vitpack.server.metrics import Metrics
from vitpack.server.scheduler import Job, Lane
from vitpack.server.settings import Settings
from vitpack.server.workers import Workers

# Requests that differ in `normalize` share batches and cached results.
_IMAGES, _TEXTS = EmbedImages(normalize=False), EmbedTexts(normalize=False)
_TOKEN_IDS_REFUSED = (
    "token ids are refused, since some clients send another tokenizer's; send text (in LangChain, "
    "set check_embedding_ctx_length=False), or start the server with --accept-token-ids"
)


class Service:
    def __init__(
        self, models: Mapping[str, Engine], workers: Sequence[Worker], settings: Settings
    ) -> None:
        self.models, self.settings, self.metrics = models, settings, Metrics()
        self.workers = Workers(workers, self.metrics)
        self._cache = Cache(settings.cache_mb * 1e6, self.metrics.cache_hits.inc)
        self._fetcher = Fetcher(settings)
        # Apart, so that a text never waits for an image to be decoded.
        self._image_pool = ThreadPoolExecutor(usable_cores(), "vitpack-decode")
        self._text_pool = ThreadPoolExecutor(2, "vitpack-tokenize")

    def resolve(self, name: str | None) -> str:
        if name in self.models:
            return str(name)
        names = ", ".join(self.models)
        if name not in wire.UNNAMED:
            raise Failure(
                404, f"there is no model {name!r:.200}; served: {names}", "model_not_found"
            )
        if len(self.models) > 1:
            raise InputError(f"name a model: {names}")
        return next(iter(self.models))

    async def results(
        self,
        name: str,
        inputs: Sequence[wire.Input],
        normalize: bool = True,
        features: ImageFeatures | None = None,
    ) -> list[Result]:
        engine, number = self.models[name], list(self.models).index(name)
        self._check(engine.info, inputs, features)
        found: dict[int, Result] = {}
        remaining, owner = enumerate(inputs), object()
        room = self.settings.max_answer_mb * 1e6

        async def work_through() -> None:
            nonlocal room
            for index, value in remaining:
                task = (features or _IMAGES) if isinstance(value, wire.ImageReference) else _TEXTS
                try:
                    result = await self._result(engine, Lane(number, task), value, owner)
                except InputError as error:
                    raise InputError(error.reason, index) from None
                found[index] = _finish(result, index, normalize, features is not None)
                if (room := room - result.size) < 0:
                    limit = self.settings.max_answer_mb
                    raise InputError(f"the results are over {limit:g} MB; send fewer items at once")

        # Only so many of a request's items are decoded and waiting at once, which bounds memory.
        images = any(isinstance(value, wire.ImageReference) for value in inputs)
        tokens = engine.info.images.most_feature_rows if images else 16
        window = 2 * self.workers.total * max(2, self.workers.token_budget // tokens)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(window, len(inputs))):
                    group.create_task(work_through())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [found[index] for index in range(len(inputs))]

    def _check(
        self, info: ModelInfo, inputs: Sequence[wire.Input], features: ImageFeatures | None
    ) -> None:
        if not 0 < len(inputs) <= self.settings.max_items:
            raise InputError(
                f"a request takes 1 to {self.settings.max_items} items, not {len(inputs)}"
            )
        kinds = set(map(type, inputs))
        if list in kinds and not self.settings.accept_token_ids:
            raise InputError(_TOKEN_IDS_REFUSED)
        if wire.ImageReference in kinds and features is None:
            info.dim_of(_IMAGES)
        if kinds - {wire.ImageReference}:
            info.dim_of(_TEXTS)

    async def _result(self, engine: Engine, lane: Lane, value: wire.Input, owner: object) -> Result:
        loop = asyncio.get_running_loop()
        pool = self._text_pool if lane.task == _TEXTS else self._image_pool
        content: Any = value
        if isinstance(value, wire.ImageReference) and is_url(value.text):
            content = await self._fetcher.fetch(value.text)
        content, digest = await loop.run_in_executor(pool, _identify, content)

        async def compute() -> Result:
            source = TokenIds(content) if isinstance(content, list) else content
            item = await loop.run_in_executor(pool, engine.prepare, lane.task, source)
            job = Job(item, item.cost, owner)
            self.workers.scheduler.put(lane, job)
            return Result(await asyncio.wrap_future(job.future), item.tokens)

        return await self._cache.get((lane, digest), compute)


def _identify(content: wire.Input | bytes) -> tuple[Any, bytes]:
    if isinstance(content, wire.ImageReference):
        content = decode_inline(content.text)
    content = content[: wire.LONGEST_TEXT] if isinstance(content, str) else content
    return content, hashlib.sha256(
        content if isinstance(content, bytes) else ascii(content).encode()
    ).digest()


def _finish(result: Result, index: int, normalize: bool, features: bool) -> Result:
    try:
        if features:
            require_finite([result.value], [index])
            return result
        return Result(finish_vectors(result.value[None], [index], normalize)[0], result.tokens)
    except VitpackError as error:
        raise Failure(500, str(error)) from error
