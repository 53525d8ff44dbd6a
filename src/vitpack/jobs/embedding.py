"""Embeds a job's records, wherever the engine is."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from vitpack.engine import Embed, Engine, Input, Vectors
from vitpack.errors import InputError
from vitpack.jobs.planning import Fail
from vitpack.sources.fetching import fetch
from vitpack.sources.identity import RowKey
from vitpack.sources.passing import PassedOver
from vitpack.sources.records import Entry, Record, Tally
from vitpack.sources.splitting import rows_of
from vitpack.spec import DecodeSettings, Size


class Embedded(NamedTuple):
    """A record for each row. It has all the rows of its inputs."""

    records: list[Record]
    vectors: Vectors
    precision: str
    texts_cut: int = 0


Outcome = Embedded | Fail | PassedOver | Tally
Embedder = Callable[[Iterator[Record]], Iterable[Outcome]]


def embed_entries(
    embed: Embedder, entries: Iterable[Entry], settings: DecodeSettings
) -> Iterator[Outcome]:
    """`embed` gets the records that could be read. The other entries go round it."""
    others: deque[Outcome] = deque()

    def readable() -> Iterator[Record]:
        for entry in fetch(entries, settings):
            if isinstance(entry, PassedOver | Tally):
                others.append(entry)
            elif isinstance(entry, Record) and isinstance(entry.content, InputError):
                others.append(Fail(entry, entry.content.reason))
            elif isinstance(entry, Record):
                yield entry

    for outcome in embed(readable()):
        yield outcome
        while others:
            yield others.popleft()
    yield from others


@dataclass
class _InFlight:
    record: Record
    keys: list[RowKey] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)  # vectors or errors; the caption's comes last
    error: InputError | None = None
    sent: int | None = None  # the number of results to expect, once that is known


def embed_records(engine: Engine, task: Embed, records: Iterable[Record]) -> Iterator[Outcome]:
    """A caption follows its image through the engine."""
    waiting: deque[_InFlight] = deque()
    owners: deque[_InFlight] = deque()  # of the results that are yet to come

    def inputs() -> Iterator[Input]:
        for record in records:
            waiting.append(own := _InFlight(record.without_content()))
            try:
                for key, given in rows_of(record, engine.info.config.decoding, sizing):
                    own.keys.append(key)
                    owners.append(own)
                    yield given
            except InputError as error:
                own.error = error
            own.sent = len(own.keys) + bool(record.caption)
            if record.caption:
                owners.append(own)
                yield Input.text(record.caption)

    def sizing(size: Size) -> Size:
        return engine.info.images.resized_size(size)

    def finished() -> Iterator[_InFlight]:
        while waiting and len(waiting[0].results) == waiting[0].sent:
            yield waiting.popleft()

    cut = 0
    for batch in engine.stream(task, inputs(), skip=True):
        for result in batch.in_order():
            owners.popleft().results.append(result)
        cut += batch.texts_cut
        for outcome in _outcomes(finished(), engine.info.precision):
            if isinstance(outcome, Embedded):
                outcome, cut = outcome._replace(texts_cut=cut), 0
            yield outcome
    yield from _outcomes(finished(), engine.info.precision)


def score_captions(
    engine: Engine,
    task: Embed,
    reused: Sequence[tuple[Record, list[RowKey], Vectors]],
    precision: str,
) -> Iterator[Outcome]:
    """For inputs whose rows' keys and vectors are known."""
    texts = (Input.text(record.caption) for record, _, _ in reused if record.caption)
    batches = list(engine.stream(task, texts, skip=True))
    captions = (result for batch in batches for result in batch.in_order())
    done = (
        _InFlight(record, keys, [*vectors, *islice(captions, bool(record.caption))])
        for record, keys, vectors in reused
    )
    return _outcomes(done, precision, sum(batch.texts_cut for batch in batches))


def _outcomes(finished: Iterable[_InFlight], precision: str, cut: int = 0) -> Iterator[Outcome]:
    records, vectors = [], []
    for own in finished:
        record, results = own.record, own.results[: len(own.keys)]
        caption = own.results[-1] if record.caption else None
        if error := own.error or next((r for r in results if isinstance(r, InputError)), None):
            yield Fail(record, error.reason)
        elif isinstance(caption, InputError):
            yield Fail(record, f"its caption cannot be embedded: {caption.reason}")
        else:
            for key, vector in zip(own.keys, results, strict=True):
                score = None if caption is None else float(vector @ caption)
                records.append(record._replace(key=key, score=score))
            vectors += results
    if records:
        yield Embedded(records, np.stack(vectors), precision, cut)
