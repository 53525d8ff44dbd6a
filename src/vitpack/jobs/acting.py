"""Carries out a job's plan, and accounts for every input. Only this module changes the store."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import groupby

import numpy as np

from vitpack.engine import batches
from vitpack.jobs.embedding import Embedded, Outcome, score_captions
from vitpack.jobs.observing import Observer
from vitpack.jobs.planning import (
    Clash,
    Embed,
    Exclude,
    Expand,
    Fail,
    NewColumns,
    Relabel,
    Reuse,
    Step,
    Unchanged,
    plan,
)
from vitpack.jobs.pruning import OtherInputs, Pruning, Verdict
from vitpack.jobs.report import JobReport
from vitpack.jobs.workers import Workers, noting_death
from vitpack.sources import Sources
from vitpack.sources.identity import RowKey
from vitpack.sources.locations import LocalLocation, escape
from vitpack.sources.passing import EXCLUDED, PassedOver
from vitpack.sources.records import Container, Deleted, Entry, Record, Tally
from vitpack.store.folders import Folders
from vitpack.store.parts import list_parts
from vitpack.store.rewriting import drop_hidden, hiding
from vitpack.store.writer import Writer

_ROWS_AT_ONCE = 4096
_RECORDS_AT_ONCE = 256  # more would live long enough to cost full garbage collections


class Job:
    def __init__(
        self,
        sources: Sources,
        others: OtherInputs,
        writer: Writer,
        workers: Workers,
        report: JobReport,
        on_progress: Callable[[JobReport], None],
    ) -> None:
        self._sources, self._writer, self._workers = sources, writer, workers
        self._report, self._on_progress = report, on_progress
        self._observer = Observer(sources, parts := list_parts(writer.store), writer.notes)
        if len(repeats := self._observer.index.repeats()):  # parts were copied in by hand
            drop_hidden(hiding(parts, repeats))
            self._observer = Observer(sources, list_parts(writer.store), writer.notes)
        self._folders = Folders(writer.notes.folders)
        self._pruning = Pruning(sources, self._observer.seen, self._folders, others.hold)
        self._killers: list[Fail] = []  # set aside, to be tried where they do no harm
        self._unplanned: set[str] = set()  # the fingerprints of containers that are embedded whole
        self._deleted: list[Fail] = []  # which are errors of the store once their rows have gone
        writer.notes.buckets = sources.buckets

    def run(self, commit_seconds: float, prune: bool) -> None:
        writer, workers = self._writer, self._workers
        with noting_death(writer.store) as died, writer.committing_every(commit_seconds):
            for outcomes in (
                workers.embed(self._work(self._sources), died),
                workers.retry(self._killers),
            ):
                with closing(outcomes):
                    for outcome in outcomes:
                        self._act(outcome)
        unmet = self._observer.unmet
        del self._observer  # its index is large
        if unmet or self._pruning.has_suspects:
            self._drop_rows(prune)
        for row_id in list(filter(self._pruning.was_removed, writer.notes.errors)):
            writer.notes.forget_error(row_id)
        listed = map(LocalLocation, self._sources.listed_folders)
        self._folders.note([*self._sources.walked.entered, *listed], self._pruning.unreachable)
        writer.commit()

    def _drop_rows(self, prune: bool) -> None:
        parts, report = list_parts(self._writer.store), self._report
        found = self._pruning.judge(parts)
        gone = found[Verdict.GONE]
        dropped = np.concatenate([found[Verdict.EXCLUDED], gone[: len(gone) * prune]])
        drop_hidden(hiding(parts, np.append(dropped, found[Verdict.SPOILED])))
        report.pruned += len(dropped)
        report.gone += 0 if prune else len(gone)
        report.unreachable |= self._pruning.unreachable
        for failure in self._deleted if prune else ():
            self._writer.notes.note_error(failure.record.key.id, escape(failure.reason), False)

    def _work(self, entries: Iterable[Entry]) -> Iterator[Record | Container]:
        """Acts on each step that embeds no input, and yields what the others must embed."""
        relabelled: list[Record] = []
        for batch in self._observer.batches(entries):
            steps = plan(batch)
            if len(steps) > 1 or isinstance(steps[0], Reuse | Relabel):
                self._reuse([step for step in steps if isinstance(step, Reuse)])
                self._relabel([step for step in steps if isinstance(step, Relabel)])
            for step in steps:
                if isinstance(step, NewColumns):
                    relabelled.append(step.record)
                elif isinstance(step, Expand):
                    yield from self._expand(step)
                elif isinstance(step, Embed) and not step.alone:
                    yield step.record
                elif not isinstance(step, Reuse | Relabel):
                    self._act(step)
            if len(relabelled) >= _RECORDS_AT_ONCE:
                self._give_columns(relabelled)
        if relabelled:
            self._give_columns(relabelled)

    def _give_columns(self, records: list[Record]) -> None:
        self._writer.relabel(records, has_columns=True)
        self._report.unchanged += len(records)
        self._report.relabelled += len(records)
        records.clear()
        self._on_progress(self._report)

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
            case Embedded():
                self._add(step)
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
                self._replaces(record.key)
                self._fail(step)
            case Clash(record):
                self._fail_as_clash(record)
        self._on_progress(self._report)

    def _add(self, embedded: Embedded) -> None:
        records, vectors, precision, texts_cut = embedded
        inputs = [record.key.whole for record in records]
        replaces = {key: self._replaces(key) for key in dict.fromkeys(inputs)}
        for is_pending in set(replaces.values()):
            rows = [row for row, key in enumerate(inputs) if replaces[key] == is_pending]
            moved_from = [""] * len(rows) if is_pending else None
            self._writer.add([records[row] for row in rows], vectors[rows], precision, moved_from)
        self._report.embedded += len(records)
        self._report.texts_cut += texts_cut

    def _replaces(self, key: RowKey) -> bool:
        """Whether the store has the id. A whole container's members are met only now."""
        is_unplanned = key.before_reading in self._unplanned
        is_repeat = is_unplanned and self._observer.seen.add(key.id) is not None
        return is_repeat or key.id in self._observer.index

    def _reuse(self, steps: list[Reuse]) -> None:
        rows = self._observer.rows
        for precision, same in groupby(steps, lambda step: rows.precision(step.stored)):
            for some in batches(same, lambda step: len(step.stored.rows), _ROWS_AT_ONCE):
                by_id = {step.record.key.id: step for step in some}
                known = [(r, [*map(r.key.like, s.rows)], rows.vectors(s)) for r, s in some]
                for outcome in score_captions(
                    self._workers.engine, self._workers.task, known, precision
                ):
                    if isinstance(outcome, Embedded):
                        self._add_reused(outcome, [by_id[r.key.whole.id] for r in outcome.records])
                    else:
                        self._act(outcome)

    def _add_reused(self, reused: Embedded, steps: list[Reuse]) -> None:
        """`steps` has each row's."""
        moved_from = ["" if old.key.id == new.key.id else old.key.id for new, old in steps]
        self._writer.add(reused.records, reused.vectors, reused.precision, moved_from)
        self._report.texts_cut += reused.texts_cut
        self._count_kept(steps)

    def _relabel(self, steps: list[Relabel]) -> None:
        # An input of a folder has no columns, and leaves those that a list has given it.
        for has_columns, same in groupby(steps, lambda step: bool(step.record.columns)):
            for some in batches(same, lambda step: len(step.stored.rows), _ROWS_AT_ONCE):
                rows = [(step, row) for step in some for row in step.stored.rows]
                records = [
                    Record(s.record.key.like(row), None, s.record.columns) for s, row in rows
                ]
                self._writer.relabel(records, has_columns)
                self._count_kept([step for step, _ in rows if step.counts])

    def _count_kept(self, steps: Iterable[Reuse | Relabel]) -> None:
        """`steps` has one for each row."""
        for step in steps:
            new, old = step.record.key, step.stored.key
            has_moved = (new.id, new.plain_source) != (old.id, old.plain_source)
            self._report.unchanged += 1
            self._report.moved += has_moved
            self._report.relabelled += not has_moved and new.says_more_than(old)
        self._on_progress(self._report)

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
        self._observer.seen.add(own_id)
        self._fail(Fail(Record(RowKey(own_id, key.source)), reason))

    def _fail(self, failure: Fail) -> None:
        key, reason = failure.record.key, escape(failure.reason)
        self._report.failed += 1
        self._report.last_error = reason if key.source in reason else f"{key.id}: {reason}"
        has_row = key.id in self._observer.index
        is_deleted = isinstance(failure.record.content, Deleted)
        verdict = self._pruning.note_failure(key, has_row, is_deleted)
        if verdict is Verdict.GONE:
            self._deleted.append(failure)
        elif verdict is Verdict.SPOILED or not has_row:
            self._writer.notes.note_error(key.id, reason, failure.is_fatal)
