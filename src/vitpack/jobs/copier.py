"""Writes rows with vectors that the store already has: for a copy, a move or a new label."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from numpy.typing import NDArray
from pyarrow import compute

from vitpack.engine import Embed, Engine
from vitpack.errors import InputError
from vitpack.inputs.batching import batches
from vitpack.inputs.parts import Input
from vitpack.jobs.embedder import bad_caption
from vitpack.jobs.planner import Copy, Fail
from vitpack.jobs.report import JobReport
from vitpack.sources.identity import RowKey
from vitpack.sources.records import Record
from vitpack.store.arrivals import note_arrivals
from vitpack.store.index import ContentIndex, Keys, content_keys, content_name, keys_for, ranges
from vitpack.store.parts import PENDING, list_parts
from vitpack.store.row_tables import CAPTION, CAPTION_SCORE, keys_of, marks_of, table_of, vectors_of
from vitpack.store.stored_rows import StoredRows
from vitpack.store.writer import Writer

_ROWS_AT_ONCE = 4096


class _Found(NamedTuple):
    start: int  # the position of the rows that have its vectors
    rows: int
    step: Copy


class Copier:
    """`admit` says which rows of a table of whole inputs may be added, and `add_rows` gets those.

    `unlisted` names the kept columns that the job's lists lack. Stored values of those stay.
    """

    def __init__(
        self,
        writer: Writer,
        kept: Sequence[Any],
        unlisted: Collection[str],
        engine: Engine,
        task: Embed,
        report: JobReport,
        admit: Callable[[Any], NDArray[np.bool_]],
        add_rows: Callable[[Any, str], None],
    ) -> None:
        self._writer, self._kept, self._engine, self._task = writer, kept, engine, task
        self._unlisted, self._report = unlisted, report
        self._admit, self._add_rows = admit, add_rows
        self._stored_rows = sum(part.rows for part in list_parts(writer.store))
        self.contents = ContentIndex()
        self.arrivals: list[Keys] = []  # the content of each row that came under a new name
        self.unmatched: list[Copy] = []  # their content is still in the model, or has failed there

    def write(self, steps: list[Copy]) -> Iterator[Fail]:
        store, steps = self._writer.store, [*self.unmatched, *steps]
        found = [_Found(step.own.start, step.own.rows, step) for step in steps if step.own]
        others = [step for step in steps if not step.own]
        if others:
            self._writer.commit()  # their vectors may be this job's own
        parts = [*list_parts(store), *list_parts(store, PENDING)]
        self.unmatched = []
        if others:
            keys = keys_for(
                content_name(s.record.key.fingerprint, s.record.key.fps) for s in others
            )
            starts, counts = self.contents.spans(parts, keys)
            for each in map(_Found, starts.tolist(), counts.tolist(), others):
                if each.rows:
                    found.append(each)
                else:
                    self.unmatched.append(each.step)
        found.sort(key=lambda each: each.start)
        rows = StoredRows(parts, self._writer.schema)
        for batch in batches(found, lambda each: each.rows, _ROWS_AT_ONCE):
            alike: dict[tuple[str, bool, bool], list[_Found]] = defaultdict(list)
            precisions = rows.precisions(np.array([each.start for each in batch]))
            for each, precision in zip(batch, precisions, strict=True):
                is_own, has_labels = bool(each.step.own), bool(each.step.record.key.origin)
                alike[precision, is_own, is_own and not has_labels].append(each)
            for (precision, is_own, keeps_labels), some in alike.items():
                yield from self._write_alike(some, rows, precision, is_own, keeps_labels)

    def _write_alike(
        self,
        found: list[_Found],
        rows: StoredRows,
        precision: str,
        is_own: bool,
        keeps_labels: bool,
    ) -> Iterator[Fail]:
        """An input's own rows keep the columns of which this job says nothing."""
        starts, counts = np.array([each[:2] for each in found]).T
        positions = ranges(starts, counts)
        stored = rows.take(positions)
        steps = [each.step for each in found for _ in range(each.rows)]
        old_keys = keys_of(stored)
        records = list(map(_row_of, steps, old_keys))
        table = table_of(records, () if keeps_labels else self._kept)
        for name in self._unlisted if is_own and not keeps_labels else ():
            values = compute.coalesce(table[name], stored[name])
            table = table.set_column(table.column_names.index(name), name, values)
        is_good = np.ones(len(records), bool)
        if any(record.caption is not None for record in records):
            scores = self._scores(records, stored, old_keys, is_own)
            is_good[:] = [not isinstance(score, InputError) for score in scores]
            failures = {
                step.record.key.id: bad_caption(step.record, score)
                for step, score in zip(steps, scores, strict=True)
                if isinstance(score, InputError)
            }
            yield from failures.values()
            values = [score if good else None for score, good in zip(scores, is_good, strict=True)]
            table = table.append_column(CAPTION_SCORE, pyarrow.array(values, pyarrow.float32()))
        for name in stored.column_names if is_own else ["embedding"]:
            if name not in table.column_names:
                table = table.append_column(name, stored[name])
        is_good[is_good] = self._admit(table.filter(is_good))
        if not is_own:
            has_arrived = is_good & (positions < self._stored_rows)
            self.arrivals.append(content_keys(stored.filter(has_arrived)))
            note_arrivals(self._writer.store, self.arrivals[-1])
        is_counted = is_good & [step.counts for step in steps]
        self._count(table, stored, records, old_keys, is_counted, is_own)
        if is_good.any():
            self._add_rows(table.filter(is_good), precision)

    def _scores(
        self, records: list[Record], stored: Any, old_keys: list[RowKey], is_own: bool
    ) -> list[float | InputError | None]:
        """Only a caption that is new to its row goes through the model."""
        scores: list[float | InputError | None] = stored[CAPTION_SCORE].to_pylist()
        new = [
            at
            for at, (record, old) in enumerate(zip(records, old_keys, strict=True))
            if not (is_own and record.key.caption == old.caption and record.caption)
        ]
        captions = list(dict.fromkeys(filter(None, (records[at].caption for at in new))))
        results = list(self._engine.stream(self._task, map(Input.text, captions), skip=True))
        self._report.texts_cut += sum(batch.texts_cut for batch in results)
        embedded = (result for batch in results for result in batch.in_order())
        by_caption, vectors = dict(zip(captions, embedded, strict=True)), vectors_of(stored)
        for at in new:
            caption = by_caption.get(records[at].caption or "")
            is_vector = isinstance(caption, np.ndarray)
            scores[at] = float(vectors[at] @ caption) if is_vector else caption
        return scores

    def _count(
        self,
        table: Any,
        stored: Any,
        records: list[Record],
        old_keys: list[RowKey],
        is_counted: Any,
        is_own: bool,
    ) -> None:
        report = self._report
        report.unchanged += int(is_counted.sum())
        if not is_own:
            report.copied += int(is_counted.sum())  # until their old names are found to be gone
            return
        pairs = zip(records, old_keys, strict=True)
        has_moved = np.array([new.key.plain_source != old.plain_source for new, old in pairs])
        labels = [*(field.name for field in self._kept), CAPTION]
        columns_changed = marks_of(table.select(labels).columns) != marks_of(
            stored.select(labels).columns
        )
        report.moved += int((is_counted & has_moved).sum())
        report.relabelled += int((is_counted & ~has_moved & columns_changed).sum())


def _row_of(step: Copy, stored: RowKey) -> Record:
    """The step's row for the moment or the page that a stored row is of."""
    record, key = step.record, step.record.key
    row = key._replace(
        id=key.input_id + stored.id.removeprefix(stored.input_id),
        fingerprint=key.fingerprint or stored.fingerprint,
        origin=stored.origin if step.own and not key.origin else key.origin,
        caption=stored.caption if step.own and record.caption is None else key.caption,
        page=stored.page,
        seconds=stored.seconds,
        fps=stored.fps,
        sketch=stored.sketch,
    )
    return record._replace(key=row, content=None)
