"""Reads a job's inputs and embeds those whose content is new, wherever the engine is."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from vitpack.engine import Embed, Engine, Vectors
from vitpack.errors import Fault, InputError
from vitpack.inputs.parts import Input, Part
from vitpack.jobs.planner import Copy, Fail, Read, Unchanged, plan_after_reading
from vitpack.sources.contents import fetch, reading
from vitpack.sources.expansion import inputs_in, rows_of
from vitpack.sources.passed_over import PassedOver
from vitpack.sources.records import Record, Tally
from vitpack.spec import DecodeSettings, Size
from vitpack.store.key_sets import KnownContents


class Embedded(NamedTuple):
    """A record for each row. It has all the rows of its inputs."""

    records: list[Record]
    vectors: Vectors
    precision: str
    texts_cut: int = 0
    damaged: tuple[tuple[str, str], ...] = ()  # an input's id, and what was skipped of it


_MOST_SETTLED, _MOST_SETTLED_BYTES = 1024, 128 << 20

Outcome = Embedded | Copy | Unchanged | Fail | PassedOver | Tally
Embedder = Callable[[Iterator[Record]], Iterable[Outcome]]


def read_and_embed(
    embed: Embedder, work: Iterable[Read], known: KnownContents, settings: DecodeSettings
) -> Iterator[Outcome]:
    """Only content that is not known goes to `embed`."""
    read = _read(work, known, settings)
    settled: deque[Outcome] = deque()
    is_done = False

    def new_content() -> Iterator[Record]:
        """It ends early if outcomes pile up, since those are passed on only between batches."""
        nonlocal is_done
        held = 0
        for each in read:
            if isinstance(each, Record):
                yield each
                continue
            settled.append(each)
            held += each.record.held_bytes if isinstance(each, Copy | Fail) else 0
            if len(settled) >= _MOST_SETTLED or held > _MOST_SETTLED_BYTES:
                return
        is_done = True

    while not is_done:
        for outcome in embed(new_content()):
            yield outcome
            while settled:
                yield settled.popleft()
        while settled:
            yield settled.popleft()


class _Fetched(NamedTuple):
    step: Read
    record: Record


def _read(
    work: Iterable[Read], known: KnownContents, settings: DecodeSettings
) -> Iterator[Record | Outcome]:
    """Each input that is to be embedded, with its content, and the outcome of each other."""

    def expanded() -> Iterator[Read | PassedOver | Tally]:
        for step in work:
            if step.record.medium != "shard":
                yield step
                continue
            for entry in inputs_in(step.record, settings):
                yield Read(entry) if isinstance(entry, Record) else entry

    def read(step: Read | PassedOver | Tally) -> _Fetched | Outcome:
        if not isinstance(step, Read):
            return step
        stored = step.stored.key if step.stored and not step.must_embed else None
        try:
            return _Fetched(step, fetch(step.record, settings, stored))
        except InputError as error:
            return Fail(step.record, error, step.stored)

    def is_unread(step: object) -> bool:
        return isinstance(step, Read) and not step.record.key.fingerprint

    def size(step: object) -> int:
        return step.record.size if isinstance(step, Read) else 0

    for result in reading(read, expanded(), is_unread, size):
        if isinstance(result, _Fetched):
            yield plan_after_reading(result.step, result.record.key, known.meet) or result.record
        else:
            yield result


@dataclass
class _InFlight:
    record: Record
    rows: list[Record] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)  # vectors or errors; the caption's comes last
    sketches: list[bytes | None] = field(default_factory=list)  # one for each result
    error: InputError | None = None
    skipped: list[str] = field(default_factory=list)
    sent: int | None = None  # the number of results to expect, once that is known


def embed_records(engine: Engine, task: Embed, records: Iterable[Record]) -> Iterator[Outcome]:
    """A caption follows its image through the engine."""
    waiting: deque[_InFlight] = deque()
    owners: deque[_InFlight] = deque()  # of the results that are yet to come

    def inputs() -> Iterator[Input]:
        for record in records:
            waiting.append(own := _InFlight(record._replace(content=None)))
            try:
                for row in rows_of(record, engine.info.config.decoding, sizing, own.skipped.append):
                    own.rows.append(row._replace(content=None))
                    owners.append(own)
                    yield input_of(row)
            except InputError as error:
                own.error = error
            own.sent = len(own.rows) + bool(record.caption)
            if record.caption:
                owners.append(own)
                yield Input.text(record.caption)

    def sizing(size: Size) -> Size:
        return engine.info.images.resized_size(size)

    def finished() -> Iterator[_InFlight]:
        while waiting and len(waiting[0].results) == waiting[0].sent:
            yield waiting.popleft()

    cut = 0
    for batch in engine.stream(replace(task, sketches=True), inputs(), skip=True):
        for result, sketch in zip(batch.in_order(), batch.sketches, strict=True):
            own = owners.popleft()
            own.results.append(result)
            own.sketches.append(sketch)
        cut += batch.texts_cut
        for outcome in _outcomes(finished(), engine.info.precision):
            if isinstance(outcome, Embedded):
                outcome, cut = outcome._replace(texts_cut=cut), 0
            yield outcome
    yield from _outcomes(finished(), engine.info.precision)


def input_of(row: Record) -> Input:
    if isinstance(row.content, str):
        return Input.text(row.content)
    picture = Part("image", row.content)
    return Input((picture, Part("text", row.text)) if row.text else (picture,))


def bad_caption(record: Record, error: InputError) -> Fail:
    return Fail(
        record, InputError(f"its caption cannot be embedded: {error.reason}", kind=Fault.BAD_ROW)
    )


def _outcomes(finished: Iterable[_InFlight], precision: str) -> Iterator[Outcome]:
    records, vectors, damaged = [], [], []
    for own in finished:
        results = own.results[: len(own.rows)]
        caption = own.results[-1] if own.record.caption else None
        if error := own.error or next((r for r in results if isinstance(r, InputError)), None):
            yield Fail(own.record, error)
        elif isinstance(caption, InputError):
            yield bad_caption(own.record, caption)
        else:
            for row, vector, sketch in zip(own.rows, results, own.sketches, strict=False):
                score = None if caption is None else float(vector @ caption)
                records.append(row._replace(key=row.key._replace(sketch=sketch), score=score))
            vectors += results
            damaged += [(own.record.key.id, words) for words in own.skipped]
    if records:
        yield Embedded(records, np.stack(vectors), precision, damaged=tuple(damaged))
