"""What becomes of an input, given the facts. There is no disk and no model here."""

import pytest

from vitpack.engine import Input
from vitpack.errors import InputError
from vitpack.jobs.planning import (
    Batch,
    Candidate,
    Clash,
    ContainerFacts,
    Earlier,
    Embed,
    Exclude,
    Expand,
    Facts,
    Fail,
    Move,
    Unchanged,
    plan,
)
from vitpack.sources.identity import RowKey
from vitpack.sources.locations import LocalLocation, Status
from vitpack.sources.passing import EXCLUDED, HIDDEN, REPEATED, PassedOver
from vitpack.sources.records import File, Record, Tally
from vitpack.sources.shards import open_container
from vitpack.store.file_rows import FileRow
from vitpack.store.index import RowState

TIME = 1_600_000_001_234_567_891
CURRENT, OUTDATED = RowState.CURRENT, RowState.OUTDATED


def file(name, inode=1, time=TIME, row_id=None, columns=()):
    place, status = LocalLocation(f"/photos/{name}"), Status(False, 10, time, 1, inode)
    key = RowKey.of_file(row_id or name, place, status)
    return Record(key.with_columns(columns) if columns else key, Input.image(File(place, status)))


def row(record, digest="aa"):
    key = record.key.after_reading(digest, record.file.status)
    return FileRow(key, key.file, "float32")


A, NOTES = file("a.jpg"), file("notes.xyz")
BAD = Record(RowKey("bad", "/list.csv::image/0"), InputError("it is empty"))
LEFT_OUT = Record(RowKey("private.jpg", "/photos/private.jpg"), EXCLUDED)
SHARD = open_container("a.tar", LocalLocation("/a.tar"), Status(False, 10, TIME))
TALLY = Tally(SHARD.key, 3, {".json": 3})


@pytest.mark.parametrize(
    ("facts", "step"),
    [
        (Facts(A), Embed(A)),
        (Facts(A, OUTDATED), Embed(A)),
        (Facts(A, CURRENT), Unchanged()),
        (Facts(A, CURRENT, digest="bb"), Embed(A)),
        (Facts(A, CURRENT, digest=""), Embed(A)),
        (Facts(A, has_killed=True), Embed(A, alone=True)),
        (Facts(A, CURRENT, Earlier.THE_SAME), REPEATED),
        (Facts(A, CURRENT, Earlier.ANOTHER), Clash(A)),
        (Facts(NOTES, is_image=False), PassedOver(".xyz")),
        (Facts(BAD), Fail(BAD, "it is empty")),
        (Facts(BAD, OUTDATED, has_killed=True), Fail(BAD, "it is empty")),
        (Facts(BAD, earlier=Earlier.THE_SAME), REPEATED),
        (Facts(LEFT_OUT, CURRENT), Exclude(LEFT_OUT)),
        (HIDDEN, HIDDEN),
        (ContainerFacts(SHARD), Expand(SHARD, whole=True)),
        (ContainerFacts(SHARD, 0, TALLY), Expand(SHARD, whole=True)),
        (ContainerFacts(SHARD, has_killed=True), Expand(SHARD, whole=False)),
        (ContainerFacts(SHARD, 2, TALLY), Expand(SHARD, whole=False)),
        (ContainerFacts(SHARD, 3), Expand(SHARD, whole=False)),
        (ContainerFacts(SHARD, 3, TALLY), Unchanged(3, TALLY)),
        (ContainerFacts(SHARD, 3, TALLY, is_repeated=True), REPEATED),
    ],
)
def test_one_input(facts, step):
    (found,) = plan(Batch([facts]))
    assert (type(found), found) == (type(step), step)


B = file("b.jpg", 2)
MOVES = {  # the files with their digests; the rows, and whether their files have left; the moves
    "renamed": ([(file("new"), "aa")], [(row(A), True)], {"new": "a.jpg"}),
    "copied": ([(file("new", 5), "aa")], [(row(A), False)], {}),
    "other content": ([(file("new"), "bb")], [(row(A), True)], {}),
    "unreadable": ([(file("new"), "")], [(row(A), True)], {}),
    "rounded time": ([(file("new", 5, 1_600_000_002 * 10**9), "aa")], [(row(A), True)], {"new": "a.jpg"}),
    "another time": ([(file("new", 5, TIME + 5), "aa")], [(row(A), True)], {}),
    "swapped": (
        [(file("a.jpg", 2), "bb"), (file("b.jpg", 1), "aa")],
        [(row(A), True), (row(B, "bb"), True)],
        {"b.jpg": "a.jpg", "a.jpg": "b.jpg"},
    ),
    "the inode decides": ([(file("copy", 5), "aa"), (file("new"), "aa")], [(row(A), True)], {"new": "a.jpg"}),
    "its own name decides": ([(file("copy"), "aa"), (file("a.jpg", 5), "aa")], [(row(A), False)], {"a.jpg": "a.jpg"}),
    "two rows, one file": ([(file("new", 5), "aa")], [(row(A), True), (row(B), True)], {"new": "a.jpg"}),
    "an id names a new path": ([(file("new", row_id="x", columns=(2,)), "aa")], [(row(file("old", row_id="x", columns=(1,))), False)], {"x": "x"}),
    "only its columns changed": ([(file("a", columns=(2,)), "aa")], [(row(file("a", columns=(1,))), False)], {}),
}  # fmt: skip


@pytest.mark.parametrize("case", MOVES)
def test_moves(case):
    files, rows, expected = MOVES[case]
    inputs = [Facts(record, digest=digest) for record, digest in files]
    steps = plan(Batch(inputs, [Candidate(*candidate) for candidate in rows]))
    moves = [step for step in steps if isinstance(step, Move)]
    assert {move.record.key.id: move.row.key.id for move in moves} == expected
    assert all(move.record.key.file.digest == move.row.file.digest for move in moves)
    assert steps[len(moves) :] == [
        Embed(record) for record, _ in files if record.key.id not in expected
    ]
