"""Carries out a job's plan, and accounts for every input."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import chain
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray

from vitpack.errors import Fault, InputError
from vitpack.jobs.copier import Copier
from vitpack.jobs.embedder import Embedded, Outcome
from vitpack.jobs.observer import MOST_WAITING, MOST_WAITING_BYTES, Observer
from vitpack.jobs.other_inputs import OtherInputs
from vitpack.jobs.planner import (
    Copy,
    Exclude,
    Expand,
    Facts,
    Fail,
    Read,
    ShardFacts,
    Step,
    Unchanged,
    plan,
    spoils_row,
)
from vitpack.jobs.pruner import Findings
from vitpack.jobs.report import JobReport
from vitpack.jobs.settings import RunSettings
from vitpack.jobs.workers import Workers
from vitpack.sources import Sources
from vitpack.sources.addresses import without_queries
from vitpack.sources.expansion import inputs_in
from vitpack.sources.identity import shards_of
from vitpack.sources.inventory import Inventory
from vitpack.sources.locations import escape
from vitpack.sources.passed_over import EXCLUDED, PassedOver
from vitpack.sources.records import Entry, Record, Tally
from vitpack.store.index import id_keys
from vitpack.store.key_sets import KnownContents
from vitpack.store.notes import NotedError
from vitpack.store.parts import list_parts
from vitpack.store.row_ids import RowIds
from vitpack.store.row_tables import CAPTION_SCORE, keys_of, marks_of, table_of, with_vectors
from vitpack.store.writer import Writer


class Job:
    """For inputs that share their options. It adds and replaces rows, and drops none."""

    def __init__(
        self,
        sources: Sources,
        others: OtherInputs,
        writer: Writer,
        workers: Workers,
        settings: RunSettings,
        findings: Findings,
        report: JobReport,
    ) -> None:
        self._sources, self._writer, self._workers = sources, writer, workers
        self._settings, self._findings, self._report = settings, findings, report
        self._parts = list_parts(writer.store)
        self._row_ids = RowIds(self._parts)
        self._kept = [writer.schema.field(name) for name in sources.options.keep_columns]
        self._observer = Observer(
            self._parts, self._kept, writer.notes, settings.refresh, others.rivals
        )
        unlisted = (
            {*sources.options.keep_columns} - sources.listed_columns() if sources.lists else ()
        )
        self._copier = Copier(
            writer,
            self._kept,
            unlisted,
            workers.engine,
            workers.task,
            report,
            self._admit,
            self._add_rows,
        )
        self._killers: list[Read] = []  # set aside, to be tried where they do no harm
        self._unplanned: set[str] = set()  # new shards, whose members get no plans
        self._copies: list[Copy] = []
        self._tallies: list[Tally] = []  # a shard is finished only once its copies are written
        self._copied_at, self._copies_bytes = time.monotonic(), 0
        writer.notes.buckets = sources.buckets

    def run(self, after_death: bool) -> None:
        with self._writer.committing_every(self._settings.commit_seconds):
            try:
                may_skip = len(self._observer.index) and not self._settings.refresh.globs
                entries = self._sources.sifted(self._sift if may_skip else None)
                self._embed(self._work(entries), after_death)
                self._write_copies()
                # The first input with their content has failed, so each gets its own try.
                unmatched, self._copier.unmatched = self._copier.unmatched, []
                self._embed((Read(step.record, must_embed=True) for step in unmatched), after_death)
                self._retry_killers()
            except KeyboardInterrupt:
                self._write_copies()
                raise
        self._findings.seen.append(self._observer.seen)
        self._findings.arrivals += self._copier.arrivals
        self._findings.has_met_all |= not self._observer.unmet

    def _sift(self, inventory: Inventory) -> list[bool]:
        root = "" if self._sources.root is None else str(self._sources.root / "")
        rows = self._observer.unchanged_rows(inventory, root)
        self._act(Unchanged(int(rows.sum())))
        return [count > 0 for count in rows.tolist()]

    def _embed(self, work: Iterator[Read], after_death: bool) -> None:
        if (first := next(work, None)) is not None:
            known = KnownContents(self._copier.contents.all_keys(self._parts))
            self._act_on(self._workers.embed(chain([first], work), known, after_death))

    def _retry_killers(self) -> None:
        errors = self._writer.notes.errors
        failures = [
            Fail(step.record, InputError(errors[step.record.key.id].reason, kind=Fault.FATAL))
            for step in self._killers
        ]
        self._act_on(self._workers.retry(failures))

    def _act_on(self, outcomes: Generator[Outcome, None, None]) -> None:
        with closing(outcomes):
            for outcome in outcomes:
                self._act(outcome)

    def _work(self, entries: Iterable[Entry]) -> Iterator[Read]:
        """Acts on each step that reads no input, and yields the others."""
        for found in self._observer.observe(entries):
            step = plan(found) if isinstance(found, Facts | ShardFacts) else found
            if isinstance(found, ShardFacts):
                self._note_shard(found, step)
            if isinstance(step, Expand):
                decoding = self._workers.engine.info.config.decoding
                yield from self._work(inputs_in(step.shard, decoding))
            elif isinstance(step, Read) and step.alone:
                self._killers.append(step)
            elif isinstance(step, Read):
                yield step
            else:
                self._act(step)

    def _note_shard(self, facts: ShardFacts, step: object) -> None:
        key = facts.shard.key
        self._writer.notes.errors.pop(key.id, None)
        if key.id in self._observer.index:  # a list has given its id to a picture before
            self._findings.spoiled.add(key.id)
        if isinstance(step, Unchanged):
            self._observer.unmet -= facts.inputs
        elif isinstance(step, Read):
            self._unplanned.add(key.source)

    def _act(self, step: Step | Outcome) -> None:
        match step:
            case Copy(record):
                self._copies.append(step)
                self._copies_bytes += record.held_bytes
            case Embedded():
                self._add_embedded(step)
            case Unchanged(rows, tally):
                self._report.unchanged += rows
                if tally:
                    self._findings.skipped_shards[tally.shard.key.source] = tally.shard.key
                    self._pass_over(tally.passed_over)
            case PassedOver(kind):
                self._pass_over({kind: 1})
            case Exclude(input_id):
                self._findings.excluded.add(input_id)
                self._pass_over({EXCLUDED.kind: 1})
            case Tally(shard, error=InputError() as error):
                self._fail(Fail(shard, error))
            case Tally(shard):
                self._findings.read_shards.add(shard.key.source)
                self._tallies.append(step)
            case Fail():
                self._fail(step)
        is_late = time.monotonic() - self._copied_at > self._settings.commit_seconds
        if is_late or len(self._copies) >= MOST_WAITING or self._copies_bytes > MOST_WAITING_BYTES:
            self._write_copies()
        self._settings.on_progress(self._report)

    def _write_copies(self) -> None:
        copies, tallies = self._copies, self._tallies
        self._copies, self._tallies, self._copies_bytes = [], [], 0
        if copies or self._copier.unmatched:
            for failure in self._copier.write(copies):
                self._fail(failure)
                self._settings.on_progress(self._report)
            self._settings.on_progress(self._report)
        for tally in tallies:
            self._writer.notes.note_tally(tally)
        self._copied_at = time.monotonic()

    def _add_embedded(self, embedded: Embedded) -> None:
        records = embedded.records
        table = with_vectors(table_of(records, self._kept), embedded.vectors)
        if any(record.caption for record in records):
            scores = pyarrow.array([record.score for record in records], pyarrow.float32())
            table = table.append_column(CAPTION_SCORE, scores)
        is_admitted = self._admit(table)
        if is_admitted.any():
            self._add_rows(table.filter(is_admitted), embedded.precision)
        self._report.embedded += int(is_admitted.sum())
        self._report.texts_cut += embedded.texts_cut
        self._report.damaged.update(embedded.damaged)

    def _admit(self, table: Any) -> NDArray[np.bool_]:
        """Which rows may be added. An input fails if another has the id of one of its rows."""
        if not (refused := self._row_ids.claim(table)):
            return np.ones(len(table), bool)
        keys = keys_of(table)
        by_input = {key.input_id: key._replace(id=key.input_id) for key in keys}
        for input_id, reason in refused.items():
            self._fail(Fail(Record(by_input[input_id]), InputError(reason, kind=Fault.REPEATED_ID)))
            self._settings.on_progress(self._report)
        return np.array([key.input_id not in refused for key in keys])

    def _add_rows(self, table: Any, precision: str) -> None:
        keys = id_keys(table)
        replaces = self._observer.index.find(keys) >= 0
        if self._unplanned:  # their members are met only now, perhaps under another input's id
            shards = shards_of(table["source"]).to_pylist()
            is_member = np.array([shard in self._unplanned for shard in shards], bool)
            marks = marks_of([table["source"]])[is_member]
            earlier = self._observer.seen.add(keys[is_member], marks)
            pairs = zip(earlier, marks.tolist(), strict=True)
            replaces[is_member] |= np.array([old not in (None, new) for old, new in pairs], bool)
        self._writer.add(table, precision, replaces)

    def _pass_over(self, counts: Mapping[str, int]) -> None:
        by_kind = self._report.passed_over_by_kind
        for kind, count in counts.items():
            by_kind[kind] = by_kind.get(kind, 0) + count
            self._report.passed_over += count

    def _fail(self, failure: Fail) -> None:
        key, stored, findings = failure.record.key, failure.stored, self._findings
        error = NotedError(without_queries(escape(failure.error.reason)), failure.error.kind)
        is_named = without_queries(key.source) in error.reason
        self._report.failed += 1
        self._report.last_error = (
            error.reason if is_named else f"{without_queries(key.id)}: {error.reason}"
        )
        findings.failures[key.id] = error
        findings.failed_sources.add(key.source)
        self._writer.notes.errors[key.id] = error
        if key.id in self._observer.index and spoils_row(failure):
            findings.spoiled.add(key.id)
        elif stored and stored.key and not stored.has_same_labels and key.origin:
            # Its rows stay, and get their new columns.
            old = stored.key._replace(id=key.id, origin=key.origin)
            self._copies.append(
                Copy(Record(old, columns=failure.record.columns), stored, counts=False)
            )
