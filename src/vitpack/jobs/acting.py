"""Carries out a job's plan, and accounts for every input. Only this module changes the store."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import groupby

import numpy as np

from vitpack.engine import batches
from vitpack.jobs.embedding import Embedded, Outcome, score_captions
from vitpack.jobs.observing import Observer
from vitpack.jobs.planning import Clash, Embed, Exclude, Expand, Fail, Move, Step, Unchanged, plan
from vitpack.jobs.pruning import Pruning
from vitpack.jobs.report import JobReport
from vitpack.jobs.workers import Workers, noting_death
from vitpack.sources import Sources
from vitpack.sources.identity import RowKey
from vitpack.sources.locations import escape
from vitpack.sources.passing import EXCLUDED, PassedOver
from vitpack.sources.records import Container, Deleted, Entry, Record, Tally
from vitpack.store.rewriting import drop_where
from vitpack.store.writer import Writer

_MOVES_AT_ONCE = 256


class Job:
    def __init__(
        self,
        sources: Sources,
        writer: Writer,
        workers: Workers,
        prune: bool,
        on_progress: Callable[[JobReport], None],
    ) -> None:
        self._sources, self._writer, self._workers = sources, writer, workers
        self._observer = Observer(sources, writer.parts(), writer.notes)
        self._pruning = Pruning(sources, self._observer.seen, prune)
        self._report, self._on_progress = JobReport(), on_progress
        self._killers: list[Fail] = []  # set aside, to be tried where they do no harm
        self._unplanned: set[str] = set()  # the fingerprints of containers that are embedded whole
        writer.has_outdated = self._observer.index.has_outdated
        writer.notes.buckets = sources.buckets

    def run(self, commit_seconds: float) -> JobReport:
        writer, workers = self._writer, self._workers
        with noting_death(writer.store) as died, writer.committing_every(commit_seconds):
            for outcomes in (
                workers.embed(self._work(self._sources), died),
                workers.retry(self._killers),
            ):
                with closing(outcomes):
                    for outcome in outcomes:
                        self._act(outcome)
        del self._observer  # its index is large, and tidying builds another
        self._tidy()
        return self._report

    def _tidy(self) -> None:
        writer, pruning = self._writer, self._pruning
        writer.drop_outdated()
        if pruning.spoiled:
            drop_where(writer.parts(), lambda key: key.id in pruning.spoiled)
        if pruning.is_on:
            self._report.pruned = drop_where(writer.parts(), pruning.is_gone)
        for row_id in list(filter(pruning.was_removed, writer.notes.errors)):
            writer.notes.forget_error(row_id)
        writer.finish()

    def _work(self, entries: Iterable[Entry]) -> Iterator[Record | Container]:
        """Acts on each step that needs no model, and yields what the others must embed."""
        for batch in self._observer.batches(entries):
            steps = plan(batch)
            self._move([step for step in steps if isinstance(step, Move)])
            for step in steps:
                if isinstance(step, Expand):
                    yield from self._expand(step)
                elif isinstance(step, Embed) and not step.alone:
                    yield step.record
                else:
                    self._act(step)

    def _expand(self, step: Expand) -> Iterator[Record | Container]:
        container = step.container
        self._writer.notes.forget_error(container.key.id)
        if step.whole:
            self._unplanned.add(container.key.fingerprint)
            yield container
        else:
            yield from self._work(container.expand(self._workers.engine.info.config.decoding))

    def _act(self, step: Step | Outcome) -> None:
        match step:
            case Unchanged(rows, tally):
                self._report.unchanged += rows
                if tally:
                    self._pruning.note_whole_container(tally.key)
                    self._pass_over(tally.passed_over)
            case Embedded(records, vectors, precision):
                self._note_ids(records)
                self._writer.add(records, vectors, precision)
                self._report.embedded += len(records)
            case Embed(record):
                reason = self._writer.notes.errors[record.key.id]
                self._killers.append(Fail(record, reason, is_fatal=True))
            case PassedOver(kind):
                self._pass_over({kind: 1})
            case Exclude(record):
                self._pruning.note_excluded(record.key.id)
                self._pass_over({EXCLUDED.kind: 1})
            case Tally(key, error=None):
                self._writer.notes.note_tally(step)
                self._pruning.note_whole_container(key)
            case Tally(key, error=str(error)):
                self._fail(Fail(Record(RowKey(key.id, key.source)), error))
            case Fail(record):
                self._note_ids([record])
                self._fail(step)
            case Clash(record):
                self._fail_as_clash(record)
        self._on_progress(self._report)

    def _move(self, moves: list[Move]) -> None:
        for precision, same in groupby(moves, lambda move: move.row.precision):
            for some in batches(same, lambda move: 1, _MOVES_AT_ONCE):
                old = {move.record.key.id: move.row.key for move in some}
                vectors = np.stack([self._observer.file_rows.vector(move.row) for move in some])
                records = [move.record for move in some]
                for outcome in score_captions(self._workers.engine, records, vectors, precision):
                    if isinstance(outcome, Embedded):
                        self._add_moved(outcome, [old[r.key.id] for r in outcome.records])
                    else:
                        self._act(outcome)

    def _add_moved(self, moved: Embedded, replaced: list[RowKey]) -> None:
        self._writer.add(*moved, replaced)
        self._report.unchanged += len(replaced)
        for record, old in zip(moved.records, replaced, strict=True):
            self._report.moved += (record.key.id, record.key.source) != (old.id, old.source)
        self._on_progress(self._report)

    def _note_ids(self, records: Iterable[Record]) -> None:
        """The members of a container that was embedded whole are met only now."""
        for key in (record.key for record in records):
            is_unplanned = key.fingerprint in self._unplanned
            is_repeat = (
                is_unplanned and self._observer.seen.add(key.id, key.fingerprint) is not None
            )
            self._writer.has_outdated |= is_repeat or key.id in self._observer.index

    def _pass_over(self, counts: Mapping[str, int]) -> None:
        by_kind = self._report.passed_over_by_kind
        for kind, count in counts.items():
            by_kind[kind] = by_kind.get(kind, 0) + count
            self._report.passed_over += count

    def _fail_as_clash(self, record: Record) -> None:
        key, reason = record.key, f"the id {record.key.id!r} is already that of another input"
        if record.list_row:  # both spellings, since the store's note has both kinds of reader
            reason += "; to keep both, name a column of unique ids with --id-column (id_column=)"
        own_id = f"{record.list_row or key.id} (again, at {key.source})"
        self._observer.seen.add(own_id, "")
        self._fail(Fail(Record(RowKey(own_id, key.source)), reason))

    def _fail(self, failure: Fail) -> None:
        key, reason = failure.record.key, escape(failure.reason)
        self._report.failed += 1
        self._report.last_error = reason if key.source in reason else f"{key.id}: {reason}"
        has_row, is_deleted = (
            key.id in self._observer.index,
            isinstance(failure.record.content, Deleted),
        )
        if not self._pruning.note_failure(key, has_row, is_deleted):
            self._writer.notes.note_error(key.id, reason, failure.is_fatal)
