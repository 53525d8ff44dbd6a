"""Embeds a stream of items with one engine, in this process."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

import numpy as np

from vitpack.bulk.captions import scored
from vitpack.bulk.fingerprints import digest_of_file, with_note
from vitpack.bulk.locations import LocalLocation, Location
from vitpack.bulk.sources.item import Item, digest
from vitpack.bulk.sources.passing import PassedOver
from vitpack.bulk.sources.shards import Shard
from vitpack.bulk.store.manifest import Embedding
from vitpack.engine import EmbedImages, EmbedTexts, Engine, Vectors, batches
from vitpack.errors import InputError
from vitpack.spec import DecodeSettings

_TEXTS_AT_ONCE = 256
_UNIT_BYTES = 128 << 20

Entry = TypeVar("Entry", bound=Item | Shard)


@dataclass(frozen=True)
class ShardTally:
    fingerprint: str
    images: int | None  # None if the shard could not be read to its end
    passed_over: dict[str, int]


@dataclass(frozen=True)
class Outcome:
    """What became of some items. They no longer hold their content."""

    precision: str
    items: list[Item] = field(default_factory=list)
    vectors: Vectors = field(default_factory=lambda: np.empty((0, 0), np.float32))
    failures: list[tuple[Item, str]] = field(default_factory=list)
    shards: list[ShardTally] = field(default_factory=list)


def embed_entries(
    engine: Engine, entries: Iterable[Item | Shard], task: Embedding
) -> Iterator[Outcome]:
    if isinstance(task, EmbedTexts):
        return _embed_texts(engine, (entry for entry in entries if isinstance(entry, Item)))
    return _embed_images(engine, entries, task)


def _embed_texts(engine: Engine, items: Iterator[Item]) -> Iterator[Outcome]:
    while chunk := list(islice(items, _TEXTS_AT_ONCE)):
        stream = engine.stream(EmbedTexts(), [str(item.content) for item in chunk])
        vectors = np.concatenate([done.results for done in stream])
        yield Outcome(engine.info.precision, [emptied(item) for item in chunk], vectors)


def _embed_images(
    engine: Engine, entries: Iterable[Item | Shard], task: EmbedImages
) -> Iterator[Outcome]:
    settings = engine.info.images.decoding
    in_flight: dict[int, Item] = {}
    downloads: dict[int, _Deferred] = {}
    shards: list[ShardTally] = []

    def contents() -> Iterator[object]:
        for index, item in enumerate(items_of(entries, settings, shards.append)):
            in_flight[index] = item if item.status else emptied(item)
            if isinstance(source := image_source(item.content, settings), _Deferred):
                downloads[index] = source
            yield source

    def finished(index: int, embedded: bool) -> Item:
        item, download = in_flight.pop(index), downloads.pop(index, None)
        if not (embedded and item.status and isinstance(item.content, Location)):
            return emptied(item)
        # A local file has just been read, so this comes from the system's cache.
        found = download.digest if download else digest_of_file(item.content, item.status)
        fingerprint = with_note(item.fingerprint, found, item.status)
        return replace(item, content=b"", fingerprint=fingerprint)

    for batch in engine.stream(task, contents(), skip=True):
        done = scored(engine, [finished(index, True) for index in batch.indices], batch.results)
        failures = [(finished(error.index or 0, False), error.reason) for error in batch.errors]
        yield Outcome(engine.info.precision, done, batch.results, failures, list(shards))
        shards.clear()
    yield Outcome(engine.info.precision, shards=shards)


def decoding_of(engine: Engine, task: Embedding) -> DecodeSettings:
    return DecodeSettings() if isinstance(task, EmbedTexts) else engine.info.images.decoding


def items_of(
    entries: Iterable[Item | Shard], settings: DecodeSettings, on_end: Callable[[ShardTally], None]
) -> Iterator[Item]:
    for entry in entries:
        yield from [entry] if isinstance(entry, Item) else members(entry, settings, on_end)


def members(
    shard: Shard, settings: DecodeSettings, on_end: Callable[[ShardTally], None]
) -> Iterator[Item]:
    images, is_whole, passed = 0, True, Counter[str]()
    for entry in shard.entries(settings):
        if isinstance(entry, PassedOver):
            passed[entry.kind] += 1
        else:
            images, is_whole = images + 1, entry.id != shard.id
            yield entry
    on_end(ShardTally(shard.fingerprint, images if is_whole else None, dict(passed)))


def image_source(content: object, settings: DecodeSettings) -> object:
    """What the decoder takes for an item's content. Slow reads are left to its threads."""
    if isinstance(content, LocalLocation):
        return content.path
    return _Deferred(content, settings) if isinstance(content, Location | InputError) else content


@dataclass
class _Deferred:
    content: Location | InputError
    settings: DecodeSettings
    digest: str = ""  # of what was read

    def read(self) -> bytes:
        if isinstance(self.content, InputError):
            raise self.content
        if status := self.content.status():
            self.settings.check_file_size(str(self.content), status.size)
        content = self.content.read()
        self.digest = digest(content)
        return content


def emptied(item: Item) -> Item:
    return replace(item, content=b"")


def work_units(entries: Iterable[Entry], items: int) -> Iterator[list[Entry]]:
    """Pieces of a job for other processes: a shard, or some items of bounded size."""

    def cost(entry: Item | Shard) -> int:
        if isinstance(entry, Shard):
            return _UNIT_BYTES
        return max(
            _UNIT_BYTES // items, len(entry.content) if isinstance(entry.content, bytes) else 0
        )

    return batches(entries, cost, _UNIT_BYTES)
