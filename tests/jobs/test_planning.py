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
    Relabel,
    Reuse,
    Unchanged,
    must_read,
    plan,
)
from vitpack.sources.identity import Labels, RowKey
from vitpack.sources.locations import LocalLocation, Status
from vitpack.sources.passing import EXCLUDED, HIDDEN, REPEATED, PassedOver
from vitpack.sources.records import File, Record, Tally
from vitpack.sources.shards import open_container
from vitpack.store.index import Known
from vitpack.store.stored import Stored

TIME = 1_600_000_001_234_567_891
CURRENT, OUTDATED = Known(1, is_current=True), Known(1)


def file(name, digest="", inode=1, time=TIME, changed=7, row_id=None, caption=None, **labels):
    place = LocalLocation(f"/photos/{name}")
    status = Status(False, 10, time, 1, inode, changed_ns=changed)
    key = RowKey.of_file(row_id or name, place, status)
    if labels or caption is not None:
        key = key.with_labels(Labels(**labels, caption=caption or "", origin="list"))
    return Record(key.after_reading(digest, status), Input.image(File(place, status)), (), caption)


def row(name, digest="aa", **facts):
    return Stored([file(name, digest, **facts).key])


A, NOTES = file("a.jpg"), file("notes.xyz")
BAD = Record(RowKey("bad", "/list.csv::image/0"), InputError("it is empty"))
LEFT_OUT = Record(RowKey("private.jpg", "/photos/private.jpg"), EXCLUDED)
SHARD = open_container("a.tar", LocalLocation("/a.tar"), Status(False, 10, TIME))
TALLY = Tally(SHARD.key, 3, {".json": 3})


@pytest.mark.parametrize(
    ("facts", "step"),
    [
        (Facts(A), Embed(A)),
        (Facts(A, CURRENT), Unchanged()),
        (Facts(A, Known(5, is_current=True)), Unchanged(5)),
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
        (ContainerFacts(SHARD, 0, 0, TALLY), Expand(SHARD, whole=True)),
        (ContainerFacts(SHARD, needs_plans=True), Expand(SHARD, whole=False)),
        (ContainerFacts(SHARD, 2, 3, TALLY), Expand(SHARD, whole=False)),
        (ContainerFacts(SHARD, 3, 3), Expand(SHARD, whole=False)),
        (ContainerFacts(SHARD, 3, 4, TALLY), Unchanged(4, TALLY)),
        (ContainerFacts(SHARD, 3, 3, TALLY, is_repeated=True), REPEATED),
    ],
)
def test_one_input(facts, step):
    (found,) = plan(Batch([facts]))
    assert (type(found), found) == (type(step), step)


IN_DOUBT = {  # the stored input; the file, with the digest that reading gives; must it be read?; the step
    "another time": (row("a"), file("a", time=5), False, Embed),
    "replaced": (row("a"), file("a", "bb", changed=8), True, Embed),
    "its mode changed": (row("a"), file("a", "aa", changed=8), True, Relabel),
    "its time was rounded": (row("a"), file("a", "aa", time=1_600_000_002 * 10**9), True, Relabel),
    "from before digests": (row("a", "", changed=0), file("a", "aa"), True, Relabel),
    "a new price": (row("a", columns="x"), file("a", columns="y"), False, Relabel),
    "a new caption": (row("a", caption="x"), file("a", caption="y"), False, Reuse),
    "no caption now": (row("a", caption="x"), file("a", caption=""), False, Reuse),
    "a new price beside a caption": (row("a", caption="x"), file("a", caption="x", columns="y"), False, Relabel),
    "a new text": (row("a", text="x"), file("a", text="y"), False, Embed),
    "a list's, met in its folder": (row("a", columns="x"), file("a"), False, Unchanged),
    "its id names a copy": (row("a", row_id="x"), file("b", "aa", row_id="x"), True, Relabel),
    "its id names another": (row("a", row_id="x"), file("b", "bb", row_id="x"), True, Embed),
    "the same, with no digest": (row("a", "", row_id="x"), file("b", "bb", row_id="x"), True, Embed),
}  # fmt: skip


@pytest.mark.parametrize("case", IN_DOUBT)
def test_an_input_whose_row_is_in_doubt(case):
    stored, record, is_read, kind = IN_DOUBT[case]
    facts = Facts(record, OUTDATED, stored=stored)
    (step,) = plan(Batch([facts]))
    assert (must_read(facts, has_twins=False), type(step)) == (is_read, kind)
    if kind in (Relabel, Reuse):
        assert step.record.key.parsed.digest == "aa"


def test_a_new_inode_matters_only_among_twins():
    facts = Facts(file("a", inode=2), Known(1, True, has_other_inode=True), stored=row("a"))
    assert must_read(facts, has_twins=True) and not must_read(facts, has_twins=False)


def test_an_input_out_of_reach_keeps_its_row_and_gets_its_columns():
    record, stored = file("a", changed=8, columns="y"), row("a", columns="x")
    relabel, failure = plan(Batch([Facts(record, OUTDATED, stored=stored, error=InputError("no"))]))
    assert relabel.record.key == row("a", columns="y").key and not relabel.counts
    assert (failure.record.key.fingerprint, failure.reason) == ("", "no")


MOVES = {  # the files; the rows, and whether their files have left; the moves
    "renamed": ([file("new", "aa")], [(row("a"), True)], {"new": "a"}),
    "copied": ([file("new", "aa", 5)], [(row("a"), False)], {}),
    "other content": ([file("new", "bb")], [(row("a"), True)], {}),
    "unreadable": ([file("new")], [(row("a"), True)], {}),
    "another text": ([file("new", "aa", text="y")], [(row("a", text="x"), True)], {}),
    "rounded time": ([file("new", "aa", 5, 1_600_000_002 * 10**9)], [(row("a"), True)], {"new": "a"}),
    "another time": ([file("new", "aa", 5, TIME + 5)], [(row("a"), True)], {}),
    "swapped": ([file("a", "bb", 2), file("b", "aa", 1)], [(row("a"), True), (row("b", "bb", inode=2), True)], {"b": "a", "a": "b"}),
    "the inode decides": ([file("copy", "aa", 5), file("new", "aa")], [(row("a"), True)], {"new": "a"}),
    "two rows, one file": ([file("new", "aa", 5)], [(row("a"), True), (row("b", inode=2), True)], {"new": "a"}),
}  # fmt: skip


@pytest.mark.parametrize("case", MOVES)
def test_moves(case):
    records, rows, expected = MOVES[case]
    steps = plan(Batch(list(map(Facts, records)), [Candidate(*candidate) for candidate in rows]))
    moves = [step for step in steps if isinstance(step, Reuse)]
    assert {move.record.key.id: move.stored.key.id for move in moves} == expected
    assert steps[len(moves) :] == [Embed(each) for each in records if each.key.id not in expected]
