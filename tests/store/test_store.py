"""Updating, guarding and searching a store."""

import errno
import html
import json
import os
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from support.commands import files_in, rows_of, vitpack_command
from support.editing import copy_of
from support.pictures import encode, fill_folder, picture

import vitpack
from vitpack import embed_to_store
from vitpack.store import index, key_sets
from vitpack.store.index import keys_for


@pytest.fixture
def photos(tmp_path, model, store):
    paths = fill_folder(tmp_path / "photos", 4)
    embed_to_store(model, paths[0].parent, store)
    return paths


def test_other_readers(photos, store):
    duckdb = pytest.importorskip("duckdb", reason="duckdb is not installed")
    query = f"select count(*), max(len(embedding)) from '{store}/*.parquet'"
    assert duckdb.sql(query).fetchall() == [(4, 40)]
    table = parquet.read_table(store)
    assert table.column_names[:4] == ["id", "source", "fingerprint", "embedding"]
    assert all(name.startswith("vitpack_") for name in table.column_names[4:])
    query = f"select fingerprint, vitpack_size from '{store}/*.parquet' order by id"
    files = [path.read_bytes() for path in photos]
    assert duckdb.sql(query).fetchall() == [(xxhash.xxh3_128_hexdigest(f), len(f)) for f in files]
    assert table.schema.field("embedding").type.list_size == 40


def test_a_rerun_opens_no_unchanged_file(model, photos, store):
    shutil.copy(photos[0], photos[0].with_name("no suffix"))
    embed_to_store(model, photos[0].parent, store)
    picture(seed=9).save(photos[1])
    opened, folder, before = [], str(photos[0].parent), len(list(store.glob("*.parquet")))

    def note(event, arguments):  # it sees every way of opening a file
        if event == "open" and str(arguments[0]).startswith(folder + os.sep):
            opened.append(str(arguments[0]))

    sys.addaudithook(note)
    report = embed_to_store(model, photos[0].parent, store)
    assert (report.embedded, report.unchanged) == (1, 4)
    assert opened == [str(photos[1])]
    assert len(list(store.glob("*.parquet"))) == before == 1


def test_changed_removed_and_damaged_files(model, photos, store, holds, errors_of, tmp_path):
    (elsewhere,) = fill_folder(tmp_path / "photos2", 1, first=20)
    embed_to_store(model, elsewhere, store)
    elsewhere.unlink()
    picture(seed=9).save(photos[0])
    photos[1].unlink()
    photos[2].write_text("overwritten")
    embed_to_store(model, photos[0].parent, store)
    holds(store, {photos[0]: 9, photos[1]: 1, photos[3]: 3, elsewhere: 20})
    assert list(errors_of(store)) == [str(photos[2])]
    assert embed_to_store(model, photos[0].parent, store, prune=True).pruned == 1
    holds(store, {photos[0]: 9, photos[3]: 3, elsewhere: 20})


def test_prune_refuses_what_looks_like_an_unmounted_drive(model, photos, store, tmp_path):
    before, folder, other = files_in(store), photos[0].parent, fill_folder(tmp_path / "other", 1)
    (tmp_path / "list.txt").write_text("\n".join(map(str, photos)))
    shutil.rmtree(folder)
    with pytest.raises(vitpack.InputError, match="does not exist"):
        embed_to_store(model, folder, store, prune=True)
    folder.mkdir()
    for inputs in ([*other, folder], tmp_path / "list.txt"):
        with pytest.raises(vitpack.InputError, match="is its drive mounted"):
            embed_to_store(model, inputs, store, prune=True)
    assert files_in(store) == before


def test_a_folder_under_a_root_can_move(model, store, tmp_path, holds):
    fill_folder(tmp_path / "old", 2)
    embed_to_store(model, tmp_path / "old", store, root=tmp_path / "old")
    new = (tmp_path / "old").rename(tmp_path / "new")
    report = embed_to_store(model, new, store, root=new, prune=True)
    assert (report.embedded, report.unchanged, report.pruned) == (0, 2, 0)
    holds(store, {"0000.png": 0, "0001.png": 1})
    assert list(rows_of(store).source) == [str(new / "0000.png"), str(new / "0001.png")]


def test_a_store_keeps_to_its_root(model, store, tmp_path):
    fill_folder(tmp_path / "a", 2)
    embed_to_store(model, tmp_path / "a", store, root=tmp_path / "a")
    assert embed_to_store(model, tmp_path / "a", store).unchanged == 2
    (tmp_path / "a").rename(tmp_path / "unplugged")
    (tmp_path / "b").mkdir()
    picture(9, 9).save(tmp_path / "b" / "0000.png")
    before = files_in(store)
    with pytest.raises(vitpack.VitpackError, match="its files are not under"):
        embed_to_store(model, tmp_path / "b", store, root=tmp_path / "b", prune=True)
    assert files_in(store) == before


def test_prune_keeps_what_lies_behind_a_broken_link(model, photos, store, tmp_path):
    fill_folder(tmp_path / "drive", 1, first=9)
    (photos[0].parent / "link").symlink_to(tmp_path / "drive")
    embed_to_store(model, photos[0].parent, store)
    shutil.rmtree(tmp_path / "drive")
    assert embed_to_store(model, photos[0].parent, store, prune=True).pruned == 0
    assert len(rows_of(store)) == 5


def test_prune_keeps_the_rows_of_a_shard_that_cannot_be_read_just_now(
    model, store, tmp_path, write_shard, monkeypatch
):
    write_shard(tmp_path / "a.tar", range(3), [("bad.png", b"junk")])  # so it is opened again
    embed_to_store(model, tmp_path / "a.tar", store)

    def failing(**_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr("tarfile.open", failing)
    report = embed_to_store(model, tmp_path / "a.tar", store, prune=True)
    assert (report.failed, report.pruned, len(rows_of(store))) == (1, 0, 3)


def test_an_input_that_became_empty_loses_its_row(model, store, tmp_path, errors_of):
    bare = fill_folder(tmp_path / "in", 2)[0].rename(tmp_path / "in" / "no suffix")
    for content in (encode(picture()), b""):
        bare.write_bytes(content)
        parquet.write_table(pyarrow.table({"image": [content]}), tmp_path / "d.parquet")
        embed_to_store(model, [bare.parent, tmp_path / "d.parquet"], store)
    assert len(rows_of(store)) == 1 and len(errors_of(store)) == 2


def test_another_model_or_preprocessing_is_refused(zoo, model, photos, store, tmp_path):
    saved, before = zoo("clip"), files_in(store)
    tuned = copy_of(saved, tmp_path / "tuned", lambda w: w["visual_projection.weight"].mul_(1.01))
    other_mean = copy_of(saved, tmp_path / "mean", processor=lambda c: c | {"image_mean": 0.5})
    cases = [
        (vitpack.load(zoo("clip-legacy").path), "holds vectors of the model"),
        (vitpack.load(tuned), "holds vectors of the model"),
        (vitpack.load(other_mean), "other preprocessing.*mean"),
        (vitpack.load(saved.path, image_size=84), "other preprocessing.*84x84"),
        (vitpack.load(saved.path, fast_decode=True), "other preprocessing.*fast_decode"),
    ]
    for other, message in cases:
        with pytest.raises(vitpack.VitpackError, match=message):
            embed_to_store(other, photos, store)
    with pytest.raises(vitpack.VitpackError, match="holds vectors of the model"):
        vitpack.open_store(store, model=cases[1][0])
    assert files_in(store) == before

    moved = vitpack.load(copy_of(saved, tmp_path / "moved"), precision="int8")
    assert embed_to_store(moved, fill_folder(tmp_path / "more", 5), store).embedded == 1
    precisions = {
        parquet.read_schema(p).metadata[b"vitpack.precision"] for p in store.glob("*.parquet")
    }
    assert precisions == {b"float32", b"int8"}


def test_a_newer_format_is_refused(model, photos, store):
    manifest = store / "_vitpack.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 4}))
    for call in (lambda: embed_to_store(model, photos, store), lambda: vitpack.open_store(store)):
        with pytest.raises(vitpack.VitpackError, match=r"format version 4.*upgrade"):
            call()


def test_a_second_writer_is_refused(model, photos, store):
    refusals = []

    def intrude(report):
        with pytest.raises(vitpack.VitpackError, match="another job is writing") as raised:
            embed_to_store(model, photos, store)
        refusals.append(raised.value)

    embed_to_store(model, photos, store, on_progress=intrude)
    assert refusals


def test_a_full_disk_leaves_a_valid_store(model, photos, store, holds, monkeypatch):
    more = fill_folder(photos[0].parent, 2, first=4)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(parquet.ParquetWriter, "write_table", full)
        with pytest.raises(vitpack.VitpackError, match="No space left on device"):
            embed_to_store(model, photos[0].parent, store)
    holds(store, {path: seed for seed, path in enumerate(photos)})
    assert not list(store.glob(".*"))
    assert embed_to_store(model, photos[0].parent, store).embedded == len(more)


def test_a_damaged_part_is_named(model, photos, store):
    (part,) = store.glob("*.parquet")
    os.truncate(part, 100)
    with pytest.raises(vitpack.VitpackError, match=f"{part.name} cannot be read"):
        embed_to_store(model, photos, store)


def test_a_changed_file_has_its_old_row_until_the_new_one_takes_its_place(
    model, photos, store, monkeypatch, holds
):
    picture(seed=9).save(photos[0])
    with monkeypatch.context() as patch:  # as if it were killed after its last commit
        patch.setattr("vitpack.store.writer.apply_pending", lambda store, schema: keys_for([]))
        embed_to_store(model, photos, store)
    holds(store, dict(zip(photos, range(4), strict=True)))
    monkeypatch.setattr("vitpack.jobs.workers.embed_records", None)
    embed_to_store(model, photos, store)
    holds(store, {photos[0]: 9, photos[1]: 1, photos[2]: 2, photos[3]: 3})


def test_search_is_exact_across_row_groups(model, store, tmp_path, monkeypatch):
    monkeypatch.setattr("vitpack.store.parts.ROW_GROUP", 7)
    paths = fill_folder(tmp_path / "photos", 40)
    embed_to_store(model, paths, store)
    order = np.argsort(-model.embed_images(paths) @ model.embed_texts("a cat"))
    for k in (1, 9, 100):
        found = vitpack.open_store(store, model=model).search("a cat", k=k)
        assert [match.id for match in found] == [str(paths[at]) for at in order[:k]]


def test_the_contact_sheet(model, store, tmp_path, write_shard):
    hostile = tmp_path / '<img src=x onerror="alert(1)">&.png'
    picture().save(hostile)
    write_shard(tmp_path / "a.tar", [1])
    parquet.write_table(pyarrow.table({"image": [encode(picture(seed=2))]}), tmp_path / "d.parquet")
    (gone,) = fill_folder(tmp_path, 1, first=3)
    embed_to_store(model, [hostile, tmp_path / "a.tar", tmp_path / "d.parquet", gone], store)
    gone.unlink()
    assert vitpack_command("search", store, "<b>cat", "--html", tmp_path / "page.html").status == 0
    page = (tmp_path / "page.html").read_text()
    assert html.escape(hostile.name) in page and "<b>cat" not in page and ">missing<" in page
    assert (
        re.findall(r'<img alt="[^"]*" src="(.{11})', page)
        == ["data:image/"] * page.count("<img")
        == ["data:image/"] * 3
    )


@given(
    st.lists(st.tuples(st.integers(0, 40).map(str), st.sampled_from([0, 2**63 + 1])), max_size=120)
)
def test_seen_ids_act_as_a_dictionary(entries):
    seen, plain = key_sets.SeenIds(), {}
    with mock.patch.object(key_sets, "_MOST_RECENT", 3):
        for start in range(0, len(entries), 5):
            names, marks = zip(*entries[start : start + 5], strict=True)
            expected = []
            for name, mark in zip(names, marks, strict=True):
                expected.append(plain.get(name))
                plain.setdefault(name, mark)
            keys = index.keys_for(name.encode() for name in names)
            assert seen.add(keys, np.array(marks, np.uint64)) == expected


def test_ids_whose_digest_ends_in_zero(model, store, tmp_path):
    names = [n for n in map(str, range(2000)) if xxhash.xxh3_128_digest(n.encode()).endswith(b"\0")]
    (tmp_path / "list.csv").write_text("id,text\n" + "".join(f"{n},{n}\n" for n in names))
    reports = [
        embed_to_store(model, tmp_path / "list.csv", store, texts=True, id_column="id")
        for _ in "12"
    ]
    assert reports[0].embedded == reports[1].unchanged == len(names) > 0


VERSION_1 = Path(__file__).parent / "format_1"


def test_a_store_of_format_1(tmp_path, monkeypatch):
    """The committed store and its model are never regenerated: later releases must open them."""
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    model = vitpack.load("model", precision="float32")
    opened = vitpack.open_store("store", model=model)
    assert len(opened) == 3
    best = opened.search(image=Path("blue.png"), k=1)[0]
    assert (best.id, best.columns, best.score) == ("blue", {"label": 2}, pytest.approx(1, abs=1e-5))
    report = embed_to_store(
        model, "images.parquet", "store", id_column="name", keep_columns=["label"]
    )
    assert (report.embedded, report.unchanged) == (0, 3)


def test_sizes_can_be_numpy_integers(zoo, tmp_path):
    photos = fill_folder(tmp_path / "photos", 1)
    for name, size in [("a", np.int64(42)), ("b", vitpack.Size(width=np.int32(42), height=42))]:
        vitpack.embed_to_store(
            vitpack.load(zoo("siglip").path, image_size=size), photos, tmp_path / name
        )
        assert vitpack.open_store(tmp_path / name).model.image_size == vitpack.Size(
            width=42, height=42
        )


@pytest.mark.parametrize(
    "mistake",
    [
        {"model": "a/name"},
        {"store": None},
        {"root": 5},
        {"keep_columns": [1]},
        {"column": 1},
        {"commit_seconds": None},
        {"ray": True},
        {"devices": [0]},
        {"on_progress": True},
    ],
    ids=lambda mistake: next(iter(mistake)),
)
def test_an_argument_of_the_wrong_kind(model, store, tmp_path, mistake):
    arguments = {"model": model, "inputs": fill_folder(tmp_path / "photos", 1), "store": store}
    with pytest.raises(vitpack.InputError, match=", not "):
        vitpack.embed_to_store(**arguments | mistake)
    assert not store.exists()


def test_bare_and_absent_arguments(model, store, tmp_path):
    photos = fill_folder(tmp_path / "photos", 1)
    options = {"devices": "cpu", "keep_columns": None, "commit_seconds": float("inf")}
    assert vitpack.embed_to_store(model, photos, store, **options).embedded == 1
    with pytest.raises(vitpack.InputError, match=r"vitpack\.load"):
        vitpack.open_store(store, model="a/name")
