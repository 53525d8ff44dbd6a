"""Gathers the facts that a plan needs: from the store's index, and from the inputs' storage."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import xxhash

from vitpack.errors import InputError
from vitpack.jobs.departures import has_left
from vitpack.jobs.planning import Batch, Candidate, ContainerFacts, Earlier, Facts, holds, must_read
from vitpack.sources import Sources
from vitpack.sources.fetching import is_image, reading, side_by_side, size_of, with_digest
from vitpack.sources.folders import real_path
from vitpack.sources.locations import LocalLocation, Location, RemoteLocation, Status
from vitpack.sources.passing import PassedOver
from vitpack.sources.records import Container, Entry, File, Record
from vitpack.store.file_rows import FileRows, times_after_moving
from vitpack.store.index import Index, SeenIds, keys_for
from vitpack.store.notes import Notes
from vitpack.store.parts import Part
from vitpack.store.stored import Stored, StoredRows
from vitpack.system.paths import other_normal_forms

# Inputs in doubt wait for each other, since finding their rows can read much of the store.
_MOST_WAITING, _MOST_WAITING_BYTES = 50_000, 256 << 20
_SAID = (1 << 32) - 1  # the bits of a mark that stand for what is said of an input


class Observer:
    """It sees the store as it was when the job began."""

    def __init__(self, sources: Sources, parts: Sequence[Part], notes: Notes) -> None:
        self.index, self.rows, self.seen = Index(parts), StoredRows(parts), SeenIds()
        self.unmet = len(self.index)  # at least so many stored inputs have not been met
        self._file_rows = FileRows(parts)
        self._sources, self._notes, self._killers = sources, notes, set(notes.fatal)

    def batches(self, entries: Iterable[Entry]) -> Iterator[Batch]:
        waiting, held = list[Facts](), 0
        for entry, looks_like_image in side_by_side(self._sniff, entries, _is_slow_to_sniff):
            if isinstance(entry, Container):
                yield Batch([self._container_facts(entry)])
            elif not isinstance(entry, Record):
                yield Batch([entry])
            elif self._is_in_doubt(facts := self._facts(entry, looks_like_image)):
                waiting.append(facts)
                held += 0 if entry.unread else size_of(entry)
            else:
                yield Batch([facts])
            if len(waiting) >= _MOST_WAITING or held > _MOST_WAITING_BYTES:
                yield self._look_closer(waiting)
                waiting, held = [], 0
        if waiting:
            yield self._look_closer(waiting)

    def _sniff(self, entry: Entry) -> tuple[Entry, bool]:
        file = entry.file if isinstance(entry, Record) else None
        if not (isinstance(entry, Record) and file and file.is_doubtful):
            return entry, True
        return entry, self._under_stored_id(entry).key.id in self.index or is_image(file)

    def _facts(self, record: Record, looks_like_image: bool) -> Facts:
        if isinstance(record.content, PassedOver) or not looks_like_image:
            return Facts(record, is_image=looks_like_image)
        key, file = (record := self._under_stored_id(record)).key, record.file
        known = self.index.look_up(key, file.status.inode if file else 0)
        what, said = (
            xxhash.xxh32_intdigest(k.encode(errors="replace")) if k else 0
            for k in record.dedup_keys
        )
        if (mark := self.seen.add(key.id, what << 32 | said)) is None:
            self.unmet -= bool(known.rows)
            return Facts(record, known, has_killed=key.id in self._killers)
        is_same = mark >> 32 == what and (mark & _SAID == said or not (said or record.list_row))
        return Facts(record, known, Earlier.THE_SAME if is_same else Earlier.ANOTHER)

    def _container_facts(self, container: Container) -> ContainerFacts:
        key = container.key
        inputs, rows = self.index.count(key.fingerprint)
        tally, is_repeated = self._notes.tally_of(key), self.seen.add(key.id) is not None
        if tally and tally.records == inputs and not is_repeated:
            self.unmet -= inputs
        may_be_stored = not inputs and self._file_rows.count_like(container.status) > 0
        needs_plans = may_be_stored or any(map(key.holds_id, self._killers))
        return ContainerFacts(container, inputs, rows, tally, is_repeated, needs_plans)

    def _under_stored_id(self, record: Record) -> Record:
        """A copy to another system can change the Unicode normal form of a file's name."""
        key = record.key
        if key.id.isascii() or not record.file or key.id in self.index:
            return record
        others = [other for other in other_normal_forms(key.id) if other in self.index]
        for stored in self._stored(others):
            if stored.key.parsed.version == key.parsed.version:
                return record._replace(key=key._replace(id=stored.key.id))
        return record

    def _is_in_doubt(self, facts: Facts) -> bool:
        record, known = facts.record, facts.known
        if facts.earlier is not Earlier.NOTHING or not facts.is_image or known.has_other_columns:
            return False
        if isinstance(record.content, PassedOver | InputError):
            return False
        if known.rows and (not known.is_current or record.key.is_web):
            return True
        # It may have moved here, even onto the name of a file of the same size and time.
        may_have_moved = (known.has_other_inode or not known.rows) and not facts.has_killed
        file = record.file if may_have_moved else None
        return file is not None and self._file_rows.count_like(file.status) > 0

    def _stored(self, ids: list[str]) -> list[Stored]:
        return self.rows.inputs(*self.index.spans_of(keys_for(each.encode() for each in ids)))

    def _look_closer(self, waiting: list[Facts]) -> Batch:
        stored = iter(self._stored([facts.record.key.id for facts in waiting if facts.known.rows]))
        waiting = [Facts(*f[:5], next(stored)) if f.known.rows else f for f in waiting]
        alike = Counter(_size_and_time(file.status) for f in waiting if (file := f.record.file))

        def has_twins(facts: Facts) -> bool:
            file = facts.record.file if facts.known.has_other_inode else None
            return file is not None and (
                alike[_size_and_time(file.status)] > 1
                or self._file_rows.count_like(file.status) > 1
            )

        _read(waiting, [at for at, f in enumerate(waiting) if must_read(f, has_twins(f))])
        homeless = {
            at: file
            for at, facts in enumerate(waiting)
            if (file := facts.record.file) and not (facts.error or facts.has_killed)
            if not (facts.stored and holds(facts.stored, facts.record))
        }
        return Batch(waiting, self._candidates(waiting, homeless) if homeless else ())

    def _candidates(self, waiting: list[Facts], homeless: dict[int, File]) -> list[Candidate]:
        """The stored inputs that these files may be. It reads those that have a chance."""
        positions = self._file_rows.like(file.status for file in homeless.values())
        rows = [
            (each, each.key.parsed) for each in self.rows.inputs(*self.index.spans_at(positions))
        ]
        rows = [(each, old) for each, old in rows if old.digest and not old.container]
        found = (old.size_and_time for _, old in rows)
        sought = {(size, t) for size, time in filter(None, found) for t in times_after_moving(time)}
        homeless = {at: f for at, f in homeless.items() if _size_and_time(f.status) in sought}
        _read(waiting, [at for at in homeless if not waiting[at].record.key.parsed.digest])
        digests = {at: waiting[at].record.key.parsed.digest for at in homeless}
        inodes = {(digests[at], file.status.inode) for at, file in homeless.items()}
        real, is_in_reach = cache(real_path), cache(LocalLocation.is_in_reach)

        def real_name(place: Location) -> str:
            return real(place.parent) + place.name if isinstance(place, LocalLocation) else ""

        met = {real_name(file.place) for file in homeless.values()} - {""}
        wanted, candidates = set(digests.values()), []
        for each, old in (row for row in rows if row[1].digest in wanted):
            is_renamed = bool(old.inode) and (old.digest, old.inode) in inodes

            def is_met(place: Location, key: str = each.key.id) -> bool:
                return key not in self.seen and real_name(place) in met

            candidates.append(
                Candidate(each, has_left(each.key, is_renamed, is_met, is_in_reach, self._sources))
            )
        return candidates


def _read(waiting: list[Facts], chosen: list[int]) -> None:
    """Gives each of them its digest, or its error."""

    def read(at: int) -> Facts:
        facts = waiting[at]
        try:
            return facts._replace(
                record=with_digest(facts.record, facts.stored and facts.stored.key)
            )
        except InputError as error:
            return facts._replace(error=error)

    for at, facts in zip(chosen, reading(read, chosen), strict=True):
        waiting[at] = facts


def _size_and_time(status: Status) -> tuple[int, int]:
    return status.size, status.modified_ns


def _is_slow_to_sniff(entry: Entry) -> bool:
    file = entry.file if isinstance(entry, Record) else None
    return file is not None and file.is_doubtful and isinstance(file.place, RemoteLocation)
