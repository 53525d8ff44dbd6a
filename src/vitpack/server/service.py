"""Takes a request's items from the wire to results: fetch, look up, decode, queue."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vitpack.engine import (
    EmbedImages,
    EmbedTexts,
    Engine,
    ImageFeatures,
    Item,
    ModelInfo,
    TokenIds,
    finish_vectors,
    require_finite,
)
from vitpack.errors import InputError, VitpackError
from vitpack.parallel.pool import Worker
from vitpack.server import wire
from vitpack.server.cache import Cache, Result
from vitpack.server.failure import Failure
from vitpack.server.fetching import Fetcher, decode_inline, is_url
from vitpack.server.memory import Share
from vitpack.server.metrics import Metrics
from vitpack.server.preparing import Threads, Turns
from vitpack.server.scheduler import Job, Lane
from vitpack.server.settings import Settings
from vitpack.server.workers import Workers

# Requests that differ in `normalize` share batches and cached results.
_IMAGES, _TEXTS = EmbedImages(normalize=False), EmbedTexts(normalize=False)
_TOKEN_IDS_REFUSED = (
    "token ids are refused, since some clients send another tokenizer's; send text (in LangChain, "
    "set check_embedding_ctx_length=False), or start the server with --accept-token-ids"
)
_QUICK_BYTES = 200_000  # less work than it is to hand it to a thread


@dataclass(frozen=True, eq=False)
class _Call:
    """What the items of one request have in common."""

    engine: Engine
    turns: Turns
    most_tokens: int | None
    is_small: bool


class Service:
    def __init__(
        self, models: Mapping[str, Engine], workers: Sequence[Worker], settings: Settings
    ) -> None:
        self.models, self.settings, self.metrics = models, settings, Metrics()
        self.workers = Workers(workers, self.metrics)
        self._cache = Cache(settings.cache_mb * 1e6, self.metrics.cache_hits.inc)
        self._fetcher = Fetcher(settings)
        self._threads = Threads()

    @property
    def most_token_ids(self) -> int:
        """Of one item."""
        infos = [engine.info for engine in self.models.values() if self.settings.accept_token_ids]
        return max((info.texts.spec.positions for info in infos if info.has_texts), default=0)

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
        share: Share,
        normalize: bool = True,
        features: ImageFeatures | None = None,
        most_tokens: int | None = None,
    ) -> list[Result]:
        engine, number = self.models[name], list(self.models).index(name)
        self._check(engine.info, inputs, features)
        is_small = sum(map(_length, inputs)) <= _QUICK_BYTES
        call = _Call(engine, Turns(self._threads, share), most_tokens, is_small)
        found: dict[int, Result] = {}
        remaining, room = enumerate(inputs), self.settings.max_answer_mb * 1e6

        async def work_through() -> None:
            nonlocal room
            for index, value in remaining:
                task = (features or _IMAGES) if isinstance(value, wire.ImageReference) else _TEXTS
                try:
                    result = await self._result(call, Lane(number, task), value)
                except InputError as error:
                    raise InputError(error.reason, index) from None
                if (room := room - result.size) < 0:
                    limit = self.settings.max_answer_mb
                    raise InputError(f"the results are over {limit:g} MB; send fewer items at once")
                share.take(result.size)
                finishing = result, index, normalize, features is not None
                if result.size > _QUICK_BYTES:
                    found[index] = await call.turns.for_image(_finish, *finishing)
                else:
                    found[index] = _finish(*finishing)
                    await asyncio.sleep(0)  # a result from the cache has not waited at all

        # Only so many of a request's items are decoded and waiting at once, which bounds memory.
        images = any(isinstance(value, wire.ImageReference) for value in inputs)
        tokens = engine.info.images.most_patches if images else 16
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

    async def _result(self, call: _Call, lane: Lane, value: wire.Input) -> Result:
        turns, share = call.turns, call.turns.share
        if isinstance(value, wire.ImageReference) and is_url(value.text):
            async with turns.fetches:
                fetched = await self._fetcher.fetch(value.text, share)
                result = await self._look_up(call, lane, *await turns.for_image(_identify, fetched))
                share.give_back(len(fetched))
                return result
        on_thread = turns.for_text if lane.task == _TEXTS else turns.for_image
        with share.holding(_length(value)):
            known = _identify(value) if call.is_small else await on_thread(_identify, value)
            return await self._look_up(call, lane, *known)

    async def _look_up(self, call: _Call, lane: Lane, content: Any, digest: bytes) -> Result:
        engine, turns, is_text = call.engine, call.turns, lane.task == _TEXTS

        async def compute() -> Result:
            grid, size = None, 0
            if is_text:
                item = await turns.for_text(_prepare_text, engine, content, call.most_tokens)
            else:
                item = await turns.prepare_image(engine, lane.task, content)
                size = item.value.values.nbytes
                grid = None if engine.info.images.fixed_size else item.value.extent.thw
            with turns.share.holding(size):
                job = Job(item, item.cost, call)
                self.workers.scheduler.put(lane, job)
                return Result(await asyncio.wrap_future(job.future), item.tokens, grid)

        return await self._cache.get((lane, digest, is_text and call.most_tokens), compute)


def _length(value: wire.Input) -> int:
    """About the bytes of what `_identify` makes of it."""
    if isinstance(value, wire.ImageReference):
        return len(value.text)
    if isinstance(value, wire.Prompt):
        return min(len(value.template) * max(1, len(value.label)), wire.LONGEST_TEXT)
    return min(len(value), wire.LONGEST_TEXT)


def _identify(content: wire.Input | bytes) -> tuple[Any, bytes]:
    if isinstance(content, wire.ImageReference):
        content = decode_inline(content.text)
    if isinstance(content, wire.Prompt):
        content = content.text()
    if isinstance(content, str):
        content = content[: wire.LONGEST_TEXT]
        return content, hashlib.sha256(b'"' + content.encode()).digest()  # unlike a list of ids
    return content, hashlib.sha256(
        content if isinstance(content, bytes) else ascii(content).encode()
    ).digest()


def _prepare_text(engine: Engine, text: str | list[int], most_tokens: int | None) -> Item:
    """As in vLLM, the start and end tokens count, and -1 stands for the model's own limit."""
    if most_tokens is not None:
        texts = engine.info.texts
        most = texts.spec.positions if most_tokens == -1 else min(most_tokens, texts.spec.positions)
        ids = texts.tokenize(text) if isinstance(text, str) else text
        if len(ids) > most:
            text = [*ids[: most - 1], ids[-1]]
    return engine.prepare(_TEXTS, text if isinstance(text, str) else TokenIds(text))


def _finish(result: Result, index: int, normalize: bool, features: bool) -> Result:
    try:
        if features:
            require_finite([result.value], [index])
            return result
        return replace(result, value=finish_vectors(result.value[None], [index], normalize)[0])
    except VitpackError as error:
        raise Failure(500, str(error)) from error
