"""Decides what becomes of each input, from facts alone. It touches no disk and no model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from vitpack.errors import InputError
from vitpack.sources.passing import REPEATED, PassedOver
from vitpack.sources.records import Container, Record, Tally
from vitpack.store.file_rows import FileRow, times_after_moving
from vitpack.store.index import RowState


class Earlier(Enum):
    """What the job has already met under an id."""

    NOTHING = auto()
    THE_SAME = auto()
    ANOTHER = auto()


class Facts(NamedTuple):
    record: Record
    row: RowState = RowState.ABSENT
    earlier: Earlier = Earlier.NOTHING
    is_image: bool = True  # False for a file that neither is named nor begins like one
    has_killed: bool = False  # a worker, in an earlier job
    digest: str | None = None  # only of a file that was read to be recognised


class ContainerFacts(NamedTuple):
    container: Container
    rows: int = 0  # that the store has of this version of it
    tally: Tally | None = None  # from a job that read it to its end
    is_repeated: bool = False
    has_killed: bool = False


class Candidate(NamedTuple):
    """A row with the size, time and digest of one of the batch's files."""

    row: FileRow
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


class Move(NamedTuple):
    record: Record
    row: FileRow


class Exclude(NamedTuple):
    record: Record


class Fail(NamedTuple):
    record: Record
    reason: str
    is_fatal: bool = False  # it killed a worker


class Clash(NamedTuple):
    """It fails, as another input has its id."""

    record: Record


Step = Unchanged | Embed | Expand | Move | PassedOver | Exclude | Fail | Clash | Tally


def plan(batch: Batch) -> list[Step]:
    """A step for each input. The moves come first, in the order of their rows."""
    steps: list[Step] = list(_moves(batch)) if batch.candidates else []
    moved = {step.record.key.id for step in steps if isinstance(step, Move)}
    for facts in batch.inputs:
        if isinstance(facts, ContainerFacts):
            steps.append(_container_step(facts))
        elif not isinstance(facts, Facts):
            steps.append(facts)
        elif not (facts.digest and facts.record.key.id in moved):
            steps.append(_record_step(facts))
    return steps


def _record_step(facts: Facts) -> Step:
    record = facts.record
    if isinstance(record.content, PassedOver):
        return Exclude(record)
    if not facts.is_image:
        return PassedOver.by_suffix(record.key.source)
    if facts.earlier is not Earlier.NOTHING:
        return REPEATED if facts.earlier is Earlier.THE_SAME else Clash(record)
    # A file that had to be read is unchanged only if its digest has found it a row.
    if facts.row is RowState.CURRENT and facts.digest is None:
        return Unchanged()
    if isinstance(record.content, InputError):
        return Fail(record, record.content.reason)
    return Embed(record, alone=facts.has_killed)


def _container_step(facts: ContainerFacts) -> Step:
    if facts.is_repeated:
        return REPEATED
    if facts.tally and facts.tally.records == facts.rows:
        return Unchanged(facts.rows, facts.tally)
    return Expand(facts.container, whole=not facts.rows and not facts.has_killed)


def _moves(batch: Batch) -> Iterator[Move]:
    free: dict[tuple[str, int], dict[str, Record]] = defaultdict(dict)  # by digest and time
    id_of_inode: dict[int, str] = {}
    for facts in batch.inputs:
        if isinstance(facts, Facts) and facts.digest and (file := facts.record.file):
            free[facts.digest, file.status.modified_ns][facts.record.key.id] = facts.record
            id_of_inode[file.status.inode] = facts.record.key.id
    for row, has_left in batch.candidates:
        times = times_after_moving(row.file.modified_ns)
        for equal in filter(None, (free.get((row.file.digest, time)) for time in times)):
            # Of several equal files, the row's own comes first.
            own = equal.get(row.key.id) or equal.get(id_of_inode.get(row.file.inode, ""))
            record = own or next(iter(equal.values()))
            if _only_moved(row, record) if record.key.id == row.key.id else has_left:
                del equal[record.key.id]
                assert record.file
                key = record.key.after_reading(row.file.digest, record.file.status)
                yield Move(record._replace(key=key), row)
                break


def _only_moved(row: FileRow, record: Record) -> bool:
    """If a file is where it was and its list says something new of it, it has changed."""
    file = record.key.file
    assert file
    return row.key.source != record.key.source or row.file.columns == file.columns
