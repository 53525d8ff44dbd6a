"""Decides what becomes of each input, from facts alone. It touches no disk and no model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from vitpack.errors import InputError
from vitpack.sources.identity import WEB, Fingerprint
from vitpack.sources.passing import EXCLUDED, REPEATED, PassedOver
from vitpack.sources.records import Container, Record, Tally
from vitpack.store.file_rows import times_after_moving
from vitpack.store.index import Known
from vitpack.store.stored import Stored


class Earlier(Enum):
    """What the job has already met under an id."""

    NOTHING = auto()
    THE_SAME = auto()
    ANOTHER = auto()


class Facts(NamedTuple):
    record: Record  # its key has a digest if it had to be read
    known: Known = Known()
    earlier: Earlier = Earlier.NOTHING
    is_image: bool = True  # False for a file that neither is named nor begins like one
    has_killed: bool = False  # a worker, in an earlier job
    stored: Stored | None = None  # under its id, if the index left a doubt
    error: InputError | None = None  # from trying to read it


class ContainerFacts(NamedTuple):
    container: Container
    inputs: int = 0  # that the store has of this version of it
    rows: int = 0  # of those
    tally: Tally | None = None  # from a job that read it to its end
    is_repeated: bool = False
    needs_plans: bool = False  # as the store may have its members, or one of them kills


class Candidate(NamedTuple):
    """A stored input with the size, time and digest of one of the batch's files."""

    stored: Stored
    has_left: bool  # whether its own file is known to have left its place


class Batch(NamedTuple):
    inputs: Sequence[Facts | ContainerFacts | PassedOver | Tally]
    candidates: Sequence[Candidate] = ()


class Unchanged(NamedTuple):
    rows: int = 1
    tally: Tally | None = None


class Embed(NamedTuple):
    record: Record
    alone: bool = False  # in a process that may die of it


class Expand(NamedTuple):
    container: Container
    whole: bool  # if so, every member is embedded, and none needs a plan


class Relabel(NamedTuple):
    """The stored rows get the record's key and columns."""

    record: Record
    stored: Stored
    counts: bool = True  # False where the input also fails


class NewColumns(NamedTuple):
    """As `Relabel`, for one row of which the index alone tells that only its columns differ."""

    record: Record


class Reuse(NamedTuple):
    """The stored vectors become those of the record, whose caption is scored against them."""

    record: Record
    stored: Stored


class Exclude(NamedTuple):
    record: Record


class Fail(NamedTuple):
    record: Record  # if its key has no fingerprint, a stored row stays
    reason: str
    is_fatal: bool = False  # it killed a worker


class Clash(NamedTuple):
    """It fails, as another input has its id."""

    record: Record


Keep = Unchanged | NewColumns | Relabel | Reuse
Step = Keep | Embed | Expand | PassedOver | Exclude | Fail | Clash | Tally


def plan(batch: Batch) -> list[Step]:
    """The moves come first, in the order of their rows."""
    moves = list(_moves(batch)) if batch.candidates else []
    moved, steps = {move.record.key.id for move in moves}, list[Step](moves)
    for facts in batch.inputs:
        if isinstance(facts, ContainerFacts):
            steps.append(_container_step(facts))
        elif not isinstance(facts, Facts):
            steps.append(facts)
        elif facts.record.key.id not in moved:
            steps += _record_steps(facts)
    return steps


def is_same_version(old: Fingerprint, new: Fingerprint) -> bool:
    """Another file system may have rounded the time."""
    if old.version == new.version:
        return True
    before, now = old.size_and_time, new.size_and_time
    if not (before and now and (before[0], old.container) == (now[0], new.container)):
        return False
    return now[1] in times_after_moving(before[1])


def must_read(facts: Facts, has_twins: bool) -> bool:
    """Whether only its content can tell if an input is still what is stored under its id.

    `has_twins`: whether other files have its size and time, and so could have taken its name.
    """
    if facts.stored is None or facts.record.unread is None:
        return False
    key, stored = facts.record.key, facts.stored.key
    old, new = stored.parsed, key.parsed
    if new.version == WEB or not is_same_version(old, new):
        return new.version == old.version
    # A new inode alone means nothing: some file systems renumber at each mount.
    has_signs = (old.version, old.stamp, stored.plain_source) != (
        new.version,
        new.stamp,
        key.plain_source,
    )
    return has_signs or (facts.known.has_other_inode and has_twins)


def holds(stored: Stored, record: Record) -> bool:
    """Whether its vectors are the record's. The record must have been read if `must_read`."""
    return _holds(stored, record, stored.key.parsed, record.key.parsed)


def _holds(stored: Stored, record: Record, old: Fingerprint, new: Fingerprint) -> bool:
    if old.labels.text != new.labels.text or not is_same_version(old, new):
        return False
    if not new.digest or old.digest:
        return new.digest in ("", old.digest)
    return stored.key.plain_source == record.key.plain_source  # older rows have no digest


def _record_steps(facts: Facts) -> list[Step]:
    record = facts.record
    if isinstance(record.content, PassedOver):
        return [Exclude(record) if record.content is EXCLUDED else record.content]
    if not facts.is_image:
        return [PassedOver.by_suffix(record.key.source)]
    if facts.earlier is not Earlier.NOTHING:
        return [REPEATED if facts.earlier is Earlier.THE_SAME else Clash(record)]
    if facts.known.is_current and facts.stored is None:
        return [Unchanged(facts.known.rows)]
    if isinstance(record.content, InputError):
        return [Fail(record, record.content.reason)]
    if facts.known.has_other_columns:
        return [NewColumns(record)]
    if facts.stored and facts.error:
        return _out_of_reach(record, facts.stored, facts.error)
    kept = facts.stored and _keep(record, facts.stored)
    return [kept or Embed(record, alone=facts.has_killed)]


def _keep(record: Record, stored: Stored) -> Step | None:
    old, new = stored.key.parsed, record.key.parsed
    if not _holds(stored, record, old, new):
        return None
    if not new.digest:
        new = Fingerprint(new.version, new.labels, new.stamp, old.digest, old.device, old.inode)
    if not any(new.labels):  # a folder says nothing of what a list has said
        new = new._replace(labels=old.labels)
    if new == old and record.key.source == stored.key.source:
        return Unchanged(len(stored.rows))
    record = Record(record.key._replace(fingerprint=str(new)), None, *record[2:])
    # Only a list's row has a digest of the caption itself.
    is_scored = old.labels.origin and old.labels.caption == new.labels.caption
    return Relabel(record, stored) if record.caption is None or is_scored else Reuse(record, stored)


def _out_of_reach(record: Record, stored: Stored, error: InputError) -> list[Step]:
    """Its rows stay, with their new columns. The next job looks at it again."""
    old, columns = stored.key.parsed.labels, record.key.parsed.labels.columns
    failure = Fail(Record(record.key._replace(fingerprint=""), error), error.reason)
    if columns in ("", old.columns):
        return [failure]
    key = stored.key.having(labels=old._replace(columns=columns))
    return [Relabel(Record(key, None, record.columns), stored, counts=False), failure]


def _container_step(facts: ContainerFacts) -> Step:
    if facts.is_repeated:
        return REPEATED
    if facts.tally and facts.tally.records == facts.inputs:
        return Unchanged(facts.rows, facts.tally)
    return Expand(facts.container, whole=not (facts.rows or facts.needs_plans))


def _moves(batch: Batch) -> Iterator[Reuse]:
    free: dict[tuple[str, str, int], dict[str, Record]] = defaultdict(dict)
    id_of_inode: dict[int, str] = {}
    for facts in (facts for facts in batch.inputs if isinstance(facts, Facts)):
        record, stored = facts.record, facts.stored
        if (
            (file := record.file)
            and (own := record.key.parsed).digest
            and not (stored and holds(stored, record))
        ):
            free[own.digest, own.labels.text, file.status.modified_ns][record.key.id] = record
            id_of_inode[file.status.inode] = record.key.id
    for stored in (candidate.stored for candidate in batch.candidates if candidate.has_left):
        old = stored.key.parsed
        assert old.size_and_time
        times = times_after_moving(old.size_and_time[1])
        for equal in filter(
            None, (free.get((old.digest, old.labels.text, time)) for time in times)
        ):
            # Of several equal files, the row's own comes first.
            record = equal.get(id_of_inode.get(old.inode, "")) or next(iter(equal.values()))
            del equal[record.key.id]
            yield Reuse(record.without_content(), stored)
            break
