"""Gathers the facts that a plan needs: from the store's index, and from the inputs' disks."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from vitpack.jobs.departures import has_left
from vitpack.jobs.planning import Batch, Candidate, ContainerFacts, Earlier, Facts
from vitpack.sources import Sources
from vitpack.sources.fetching import digest_of_file, is_image, side_by_side
from vitpack.sources.locations import RemoteLocation, Status
from vitpack.sources.passing import PassedOver
from vitpack.sources.records import Container, Entry, File, Record
from vitpack.store.file_rows import FileRows, times_after_moving
from vitpack.store.index import Index, RowState, SeenIds
from vitpack.store.notes import Notes
from vitpack.store.parts import Part
from vitpack.system.paths import other_normal_forms

# Files that may have moved wait for each other, since finding their rows reads much of the store.
_MOST_WAITING = 50_000
_EARLIER = {None: Earlier.NOTHING, True: Earlier.THE_SAME, False: Earlier.ANOTHER}


class Observer:
    """It sees the store as it was when the job began."""

    def __init__(self, sources: Sources, parts: Sequence[Part], notes: Notes) -> None:
        self.index, self.file_rows, self.seen = Index(parts), FileRows(parts), SeenIds()
        self._sources, self._notes, self._killers = sources, notes, set(notes.fatal)

    def batches(self, entries: Iterable[Entry]) -> Iterator[Batch]:
        waiting: list[tuple[Facts, File]] = []
        for entry, looks_like_image in side_by_side(self._sniff, entries, _is_slow_to_sniff):
            if isinstance(entry, Container):
                yield Batch([self._container_facts(entry)])
            elif not isinstance(entry, Record):
                yield Batch([entry])
            elif file := self._if_it_may_have_moved(facts := self._facts(entry, looks_like_image)):
                waiting.append((facts, file))
            else:
                yield Batch([facts])
            if len(waiting) >= _MOST_WAITING:
                yield self._with_candidates(waiting)
                waiting = []
        yield self._with_candidates(waiting)

    def _sniff(self, entry: Entry) -> tuple[Entry, bool]:
        file = entry.file if isinstance(entry, Record) else None
        if not (isinstance(entry, Record) and file and file.is_doubtful):
            return entry, True
        return entry, self._under_stored_id(entry).key.id in self.index or is_image(file)

    def _facts(self, record: Record, looks_like_image: bool) -> Facts:
        if isinstance(record.content, PassedOver) or not looks_like_image:
            return Facts(record, is_image=looks_like_image)
        key = (record := self._under_stored_id(record)).key
        earlier = _EARLIER[self.seen.add(key.id, record.dedup_key)]
        return Facts(record, self.index.state(key), earlier, has_killed=key.id in self._killers)

    def _container_facts(self, container: Container) -> ContainerFacts:
        key = container.key
        return ContainerFacts(
            container,
            self.index.count(key.fingerprint),
            self._notes.tally_of(key),
            is_repeated=self.seen.add(key.id, key.fingerprint) is not None,
            has_killed=any(map(key.holds_id, self._killers)),
        )

    def _under_stored_id(self, record: Record) -> Record:
        """A copy to another system can change the Unicode normal form of a file's name."""
        key = record.key
        if key.id.isascii() or not record.file or key.id in self.index:
            return record
        others = (key._replace(id=other) for other in other_normal_forms(key.id))
        stored = (other for other in others if self.index.state(other) is RowState.CURRENT)
        return record._replace(key=next(stored, key))

    def _if_it_may_have_moved(self, facts: Facts) -> File | None:
        file = facts.record.file
        if not (file and facts.is_image and facts.earlier is Earlier.NOTHING) or facts.has_killed:
            return None
        # Another file of the same size and time may have taken the name.
        is_current = facts.row is RowState.CURRENT
        if is_current and not self.index.has_other_inode(facts.record.key.id, file.status.inode):
            return None
        return file if self.file_rows.count_like(file.status) else None

    def _with_candidates(self, waiting: list[tuple[Facts, File]]) -> Batch:
        alike = Counter(_size_and_time(file.status) for _, file in waiting)

        def must_read(facts: Facts, file: File) -> bool:
            """A new inode alone means nothing: some file systems renumber at each mount."""
            is_alone = (
                alike[_size_and_time(file.status)] == self.file_rows.count_like(file.status) == 1
            )
            return not (facts.row is RowState.CURRENT and is_alone)

        rows = list(self.file_rows.like(f.status for facts, f in waiting if must_read(facts, f)))
        stored = {(r.file.size, t) for r in rows for t in times_after_moving(r.file.modified_ns)}
        inputs, ids, inodes = [], set(), set()
        for facts, file in waiting:
            if _size_and_time(file.status) in stored and must_read(facts, file):
                found = digest_of_file(file.place, file.status)
                facts = facts._replace(digest=found)
                ids.add((found, facts.record.key.id))
                inodes.add((found, file.status.inode))
            inputs.append(facts)
        digests, candidates = {digest for digest, _ in ids}, []
        for row in (row for row in rows if row.file.digest in digests):
            is_own = (row.file.digest, row.key.id) in ids
            is_renamed = bool(row.file.inode) and (row.file.digest, row.file.inode) in inodes
            candidates.append(
                Candidate(row, not is_own and has_left(row, is_renamed, self._sources))
            )
        return Batch(inputs, candidates)


def _size_and_time(status: Status) -> tuple[int, int]:
    return status.size, status.modified_ns


def _is_slow_to_sniff(entry: Entry) -> bool:
    file = entry.file if isinstance(entry, Record) else None
    return file is not None and file.is_doubtful and isinstance(file.place, RemoteLocation)
