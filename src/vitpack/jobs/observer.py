"""Gathers the facts that a plan needs, by joining batches of a job's inputs with its store."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from numpy.typing import NDArray
from pyarrow import compute

from vitpack.errors import Fault
from vitpack.inputs.batching import batches
from vitpack.jobs.planner import Facts, MetBefore, ShardFacts, Stored
from vitpack.sources.contents import passed_over_as, reading
from vitpack.sources.globs import Globs
from vitpack.sources.identity import INSIDE, shards_of
from vitpack.sources.inventory import Inventory
from vitpack.sources.locations import LocalLocation
from vitpack.sources.passed_over import PassedOver
from vitpack.sources.records import Entry, File, Record, Tally
from vitpack.store.index import Index, Keys, Numbers, id_keys, inputs_of
from vitpack.store.key_sets import SeenIds
from vitpack.store.notes import Notes
from vitpack.store.parts import PartFile
from vitpack.store.row_tables import (
    CAPTION,
    KEY_SCHEMA,
    ORIGIN,
    SIZE,
    TEXT,
    VERSION,
    keys_of,
    marks_of,
    table_of,
    table_of_inventory,
)
from vitpack.store.stored_rows import StoredRows
from vitpack.system.paths import other_normal_forms

Marks = NDArray[np.uint64]
Observed = Facts | ShardFacts | PassedOver | Tally
FindRivals = Callable[[list[Record], list[str | None]], list[str | None]]

_BATCH_BYTES, _BATCH_INPUTS = 32 << 20, 512  # more would live long enough to slow the collector
# Inputs whose stored rows must be read wait for each other, since those can lie all over the store.
MOST_WAITING, MOST_WAITING_BYTES = 50_000, 256 << 20
_LOW_BITS = (1 << 32) - 1
_NAMING = ["source", "fingerprint", SIZE, TEXT]


def name_marks(table: Any) -> Marks:
    """Equal for rows that name the same file or address, or whose cells hold the same."""
    held = compute.if_else(table[SIZE].is_null(), table["fingerprint"], None)
    return marks_of([compute.coalesce(held, table["source"]), table[TEXT]])


def _version_marks(table: Any, names: Marks) -> Marks:
    return names ^ marks_of([table[name] for name in VERSION])


class _Compared(NamedTuple):
    """For each row of a table, what the store has under its id."""

    keys: Keys
    marks: Marks  # as `_earlier` takes them
    starts: Numbers
    rows: Numbers
    same_version: NDArray[np.bool_]
    same_labels: NDArray[np.bool_]


class Observer:
    """It sees the store as it was when the job began. `kept` has the kept columns' fields."""

    def __init__(
        self,
        parts: Sequence[PartFile],
        kept: Sequence[Any],
        notes: Notes,
        refresh: Globs,
        find_rivals: FindRivals,
    ) -> None:
        self.index, self.seen = Index(parts), SeenIds()
        self.unmet = len(self.index)  # at least so many stored inputs have not been met
        self._parts, self._rows, self._kept = parts, StoredRows(parts, KEY_SCHEMA), kept
        self._notes, self._refresh, self._find_rivals = notes, refresh, find_rivals
        self._killers = {name for name, error in notes.errors.items() if error.kind == Fault.FATAL}
        self._label_columns = [*(field.name for field in kept), CAPTION]
        # One more, so that the number -1 of an absent input can be looked up too.
        self._versions, self._labels = np.zeros((2, len(self.index) + 1), np.uint64)
        first = 0
        for inputs, _ in (
            inputs_of(p, [*_NAMING, *VERSION, ORIGIN, *self._label_columns]) for p in parts
        ):
            span = slice(first, first := first + len(inputs))
            self._versions[span] = _version_marks(inputs, name_marks(inputs))
            self._labels[span] = self._label_marks(inputs) ^ marks_of([inputs[ORIGIN]])

    def observe(self, entries: Iterable[Entry]) -> Iterator[Observed]:
        waiting, held = list[Facts](), 0
        for batch in batches(entries, _share_of_batch, _BATCH_BYTES):
            for found in self._observe_batch(batch):
                if isinstance(found, Facts) and _needs_stored_key(found):
                    waiting.append(found)
                    held += found.record.held_bytes
                else:
                    yield found
            if len(waiting) >= MOST_WAITING or held > MOST_WAITING_BYTES:
                yield from self._with_stored_keys(waiting)
                waiting, held = [], 0
        if waiting:
            yield from self._with_stored_keys(waiting)

    def _observe_batch(self, batch: list[Entry]) -> Iterator[Observed]:
        records, others = list[Record](), list[Observed]()
        if any(map(_is_doubtful, batch)):
            batch = list(reading(self._unless_no_image, batch, _is_doubtful))
        for entry in batch:
            if not isinstance(entry, Record):
                others.append(entry)
            elif isinstance(entry.content, PassedOver):
                others.append(Facts(entry))
            else:
                records.append(entry if entry.key.id.isascii() else self._under_stored_id(entry))
        if records:
            yield from self._join(records)
        yield from others  # so a shard's tally follows its members

    def _compare(self, table: Any) -> _Compared:
        keys, names, labels = id_keys(table), name_marks(table), self._label_marks(table)
        numbers = self.index.find(keys)
        same_version = self._versions[numbers] == _version_marks(table, names)
        same_labels = self._labels[numbers] == labels ^ marks_of([table[ORIGIN]])
        # Keep the columns from the list when the same file is found in a folder.
        same_labels |= table[ORIGIN].is_null().to_numpy()
        marks = ((names << 32) | (labels & _LOW_BITS)).astype(np.uint64)
        return _Compared(keys, marks, *self.index.spans(numbers), same_version, same_labels)

    def unchanged_rows(self, inventory: Inventory, root: str) -> Numbers:
        """For each file, the number of its stored rows if they are current; else 0."""
        found = self._compare(table_of_inventory(inventory, root, self._kept))
        is_current = found.same_version & found.same_labels & (found.rows > 0)
        earlier = self.seen.add(found.keys[is_current], found.marks[is_current])
        is_first = np.zeros_like(is_current)
        is_first[is_current] = [mark is None for mark in earlier]
        self.unmet -= int(is_first.sum())
        return np.where(is_first, found.rows, 0)

    def _join(self, records: list[Record]) -> Iterator[Observed]:
        found = self._compare(table_of(records, self._kept))
        marks = found.marks.tolist()
        earlier = self.seen.add(found.keys, found.marks)
        columns = found.starts, found.rows, found.same_version, found.same_labels
        rows = map(Stored, *(column.tolist() for column in columns))
        for record, stored, old_mark, mark in zip(records, rows, earlier, marks, strict=True):
            met = _earlier(record, old_mark, mark)
            is_stored = stored.rows > 0 and met is MetBefore.NOTHING
            self.unmet -= is_stored
            if record.medium == "shard" and met is MetBefore.NOTHING:
                yield self._shard_facts(record)
            else:
                own, has_killed = stored if is_stored else None, record.key.id in self._killers
                yield Facts(record, own, met, self._is_refreshed(record), has_killed)

    def _label_marks(self, table: Any) -> Marks:
        return marks_of([table[name] for name in self._label_columns])

    def _is_refreshed(self, record: Record) -> bool:
        names = {record.key.id, record.key.source} if self._refresh.globs else set()
        return any(map(self._refresh.matches_any_of, names))

    def _with_stored_keys(self, waiting: list[Facts]) -> Iterator[Facts]:
        stored = [facts.stored for facts in waiting if facts.stored]
        keys = keys_of(self._rows.take(np.array([each.start for each in stored])))
        rivals = self._find_rivals([facts.record for facts in waiting], [k.origin for k in keys])
        for facts, own, key, rival in zip(waiting, stored, keys, rivals, strict=True):
            yield facts._replace(stored=own._replace(key=key, rival=rival))

    def _unless_no_image(self, entry: Entry) -> Entry:
        if not (isinstance(entry, Record) and _is_doubtful(entry)):
            return entry
        if self._under_stored_id(entry).key.id in self.index:
            return entry
        return passed_over_as(entry) or entry

    def _under_stored_id(self, record: Record) -> Record:
        """A copy to another system can change the Unicode normal form of a file's name."""
        key, file = record.key, record.content
        forms = other_normal_forms(key.id) if isinstance(file, File) else []
        stored = [form for form in forms if form in self.index]
        if not (stored and isinstance(file, File)) or key.id in self.index:
            return record
        if isinstance(file.place, LocalLocation):
            namesakes = (
                LocalLocation(path).status() for path in other_normal_forms(file.place.path)
            )
            if any(status not in (None, file.status) for status in namesakes):
                return record
        return record._replace(key=key._replace(id=stored[0], input_id=stored[0]))

    def _shard_facts(self, shard: Record) -> ShardFacts:
        key, versions = shard.key, self._stored_shards.get(shard.key.source, {})
        inputs, rows = versions.get(key.version, (0, 0))
        # A web address says nothing of its content.
        tally = None if key.is_web else self._notes.tally_of(shard)
        has_killer = any(name.startswith(f"{key.id}/") for name in self._killers)
        needs_plans = bool(versions) or has_killer or key.is_web
        return ShardFacts(shard, tally, inputs, rows, needs_plans, bool(self._refresh.globs))

    @cached_property
    def _stored_shards(self) -> dict[str, dict[tuple[int | None, ...], tuple[int, int]]]:
        """By source and version, the number of a shard's stored inputs, and that of their rows."""
        found: dict[str, dict[tuple[int | None, ...], tuple[int, int]]] = defaultdict(dict)
        for inputs, rows in (inputs_of(part, ["source", *VERSION]) for part in self._parts):
            inputs = inputs.append_column("rows", pyarrow.array(rows))
            is_held = compute.match_substring(inputs["source"], INSIDE)
            members = inputs.filter(compute.and_(is_held, inputs[SIZE].is_valid()))
            shards = members.append_column("shard", shards_of(members["source"]))
            groups = shards.group_by(["shard", *VERSION]).aggregate(
                [("rows", "count"), ("rows", "sum")]
            )
            for group in groups.to_pylist():
                versions, version = found[group["shard"]], tuple(group[name] for name in VERSION)
                count, total = versions.get(version, (0, 0))
                versions[version] = count + group["rows_count"], total + group["rows_sum"]
        return found


def _share_of_batch(entry: Entry) -> int:
    held = entry.held_bytes if isinstance(entry, Record) else 0
    return max(_BATCH_BYTES // _BATCH_INPUTS, held)


def _is_doubtful(entry: Entry) -> bool:
    return (
        isinstance(entry, Record) and isinstance(entry.content, File) and entry.content.is_doubtful
    )


def _needs_stored_key(facts: Facts) -> bool:
    return facts.stored is not None and (facts.is_refreshed or not facts.stored.has_same_version)


def _earlier(record: Record, earlier_mark: int | None, mark: int) -> MetBefore:
    """A mark has an input's name in its high half, and what a list says of it in its low half."""
    if earlier_mark is None:
        return MetBefore.NOTHING
    says_nothing = record.key.origin is None
    is_same = earlier_mark == mark or (says_nothing and earlier_mark >> 32 == mark >> 32)
    return MetBefore.THE_SAME if is_same else MetBefore.ANOTHER
