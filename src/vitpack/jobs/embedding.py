"""Embeds a job's records, wherever the engine is."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vitpack.engine import Embed, Engine, Input, Vectors
from vitpack.errors import InputError
from vitpack.jobs.planning import Fail
from vitpack.sources.fetching import fetch
from vitpack.sources.passing import PassedOver
from vitpack.sources.records import Entry, Record, Tally
from vitpack.spec import DecodeSettings


class Embedded(NamedTuple):
    records: list[Record]
    vectors: Vectors
    precision: str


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
                others.append(Fail(entry.without_content(), entry.content.reason))
            elif isinstance(entry, Record):
                yield entry

    for outcome in embed(readable()):
        yield outcome
        while others:
            yield others.popleft()
    yield from others


def embed_records(engine: Engine, task: Embed, records: Iterable[Record]) -> Iterator[Outcome]:
    """A caption follows its image through the engine, and becomes the record's last column."""
    waiting: deque[Record] = deque()
    results: deque[Any] = deque()

    def inputs() -> Iterator[Input]:
        for record in records:
            assert isinstance(record.content, Input)
            waiting.append(record.without_content())
            yield record.content
            if record.caption:
                yield Input.text(record.caption)

    for batch in engine.stream(task, inputs(), skip=True):
        results += batch.in_order()
        finished = []
        while waiting and len(results) > bool(waiting[0].caption):
            record = waiting.popleft()
            finished.append(
                (record, results.popleft(), results.popleft() if record.caption else None)
            )
        yield from _outcomes(finished, engine.info.precision)


def score_captions(
    engine: Engine, records: Sequence[Record], vectors: Vectors, precision: str
) -> Iterator[Outcome]:
    """For images whose vectors are known."""
    stream = engine.stream(
        Embed(), (Input.text(r.caption) for r in records if r.caption), skip=True
    )
    captions = (result for batch in stream for result in batch.in_order())
    each = zip(records, vectors, strict=True)
    return _outcomes([(r, v, next(captions) if r.caption else None) for r, v in each], precision)


def _outcomes(finished: list[tuple[Record, Any, Any]], precision: str) -> Iterator[Outcome]:
    """Each record comes with its own result and its caption's, which are vectors or errors."""
    records, vectors = [], []
    for record, vector, caption in finished:
        if isinstance(vector, InputError):
            yield Fail(record, vector.reason)
        elif isinstance(caption, InputError):
            yield Fail(record, f"its caption cannot be embedded: {caption.reason}")
        else:
            score = () if caption is None else (float(vector @ caption),)
            records.append(record._replace(columns=record.columns + score, caption=""))
            vectors.append(vector)
    if records:
        yield Embedded(records, np.stack(vectors), precision)
