"""Splitting and joining stores, and getting results out of one."""

import csv
import io
import json
import math
import shutil

import numpy as np
import pandas
import pytest
from support.commands import files_in, rows_of, vitpack_command
from support.faults import stop_at
from support.measures import assert_close
from support.pictures import fill_folder, picture

import vitpack
from vitpack import embed_to_store

LABELS = ["a cat", "a dog", "=a bird"]


def assert_equal(store, other):
    ours, theirs = rows_of(store), rows_of(other)
    assert ours.drop(columns="embedding").equals(theirs.drop(columns="embedding"))
    assert np.array_equal(np.stack(ours.embedding), np.stack(theirs.embedding))


@pytest.fixture
def inputs(tmp_path, write_shard):
    folder = fill_folder(tmp_path / "photos", 12)[0].parent
    (folder / "bad.png").write_text("junk")
    write_shard(folder / "a.tar", range(20, 23))
    picture(seed=40).save(folder / "scan.tif", save_all=True, append_images=[picture(seed=41)] * 4)
    listed = "".join(
        f"s{n},{path}\n" for n, path in enumerate(fill_folder(tmp_path / "shop", 6, 30))
    )
    (tmp_path / "list.csv").write_text(f"sku,image\n{listed}")
    return [folder, tmp_path / "list.csv"]


def test_three_shards_merged_equal_one_job(model, inputs, store, tmp_path, monkeypatch, errors_of):
    class Killed(BaseException):
        pass

    def die():
        raise Killed

    monkeypatch.setattr("vitpack.store.parts.ROW_GROUP", 3)
    options, shares = (
        {"id_column": "sku", "keep_columns": "image"},
        [tmp_path / f"s{n}" for n in range(3)],
    )
    with monkeypatch.context() as patch, pytest.raises(Killed):
        stop_at(4, die, patch.setattr)
        embed_to_store(model, inputs, shares[1], shard="1/3", **options)
    assert "has not finished" in vitpack_command("merge", shares[1], "-o", store).errors
    (shares[1] / "_running").unlink()  # else it would start a child
    counts = [
        embed_to_store(model, inputs, s, shard=(n, 3), **options) for n, s in enumerate(shares)
    ]
    assert min(len(rows_of(share)) for share in shares) > 0 and sum(r.failed for r in counts) == 1
    embed_to_store(model, inputs, tmp_path / "whole", **options)
    for _ in range(2):
        assert vitpack_command("merge", *shares, shares[0], "-o", store).output.startswith(
            "26 rows"
        )
        assert_equal(store, tmp_path / "whole")
    assert errors_of(store) == errors_of(tmp_path / "whole")
    assert vitpack_command("update", store).output.startswith("0 embedded, 26 unchanged, 1 failed")
    fill_folder(inputs[0] / "0 first", 5, 50)
    assert embed_to_store(model, inputs, shares[0], prune=True).unchanged == counts[0].embedded


@pytest.mark.parametrize("other", ["model", "preprocessing", "root", "columns"])
def test_merge_refuses_other_settings(zoo, model, inputs, store, tmp_path, other):
    second = {"model": vitpack.load(zoo("siglip").path), "preprocessing": vitpack.load(zoo("clip").path, fast_decode=True)}  # fmt: skip
    options = {"root": {"root": tmp_path}, "columns": {"keep_columns": "sku"}}.get(other, {})
    embed_to_store(model, inputs[1], tmp_path / "a")
    embed_to_store(second.get(other, model), inputs[1], tmp_path / "b", **options)
    result = vitpack_command("merge", tmp_path / "a", tmp_path / "b", "-o", store)
    assert result.status == 1 and other in result.errors and not store.exists()


@pytest.fixture
def shop(model, store, tmp_path):
    paths = fill_folder(tmp_path / "in", 4)
    names = ["=1+1", "+x", "@a", "plain"]
    pandas.DataFrame({"id": names, "image": map(str, paths), "price": [-1.5, math.nan, 3, 4]}).to_parquet(tmp_path / "a.parquet")  # fmt: skip
    embed_to_store(model, tmp_path / "a.parquet", store, id_column="id", keep_columns="price")
    return names, paths


def test_to_numpy_and_each_export(model, store, shop, tmp_path):
    names, paths = shop
    ids, vectors = vitpack.open_store(store).to_numpy()
    assert ids == names
    assert_close(vectors, model.embed_images(paths))
    assert vitpack.open_store(store).to_numpy(where="price>100")[1].shape == (0, model.dim)
    before = files_in(store)
    for name in ("out.npy", "out.csv", "out.parquet"):
        assert (
            vitpack_command("export", store, "-o", tmp_path / name, "--where", "id!=+x").status == 0
        )
    kept = vectors[[0, 2, 3]]
    assert np.array_equal(np.load(tmp_path / "out.npy"), kept)
    assert (tmp_path / "out.ids.txt").read_text().splitlines() == ["=1+1", "@a", "plain"]
    assert np.array_equal(np.stack(pandas.read_parquet(tmp_path / "out.parquet").embedding), kept)
    table = pandas.read_csv(tmp_path / "out.csv")
    assert (list(table.id), list(table.price)) == (["'=1+1", "'@a", "plain"], [-1.5, 3, 4])
    assert np.array_equal(np.float32(list(map(json.loads, table.embedding))), kept)
    for target in (tmp_path / "out.xlsx", store / "all.parquet", tmp_path / "no/out.csv"):
        assert vitpack_command("export", store, "-o", target).status == 1
    assert files_in(store) == before


def test_a_store_is_labelled_as_its_files_are(model, store, shop, tmp_path):
    names, paths = shop
    expected = model.classify(paths, LABELS)
    shutil.rmtree(paths[0].parent)
    (tmp_path / "labels.txt").write_bytes("a dog \r\n\r\n=a bird\r\n".encode("utf-16"))
    command = (
        "classify",
        store,
        "-l",
        "a cat",
        "--labels",
        tmp_path / "labels.txt",
        "--precision",
        "float32",
    )
    found = json.loads(vitpack_command(*command, "--json").output)
    assert [entry["image"] for entry in found] == names
    assert_close(
        np.array([[entry["scores"][label] for label in LABELS] for entry in found]), expected
    )
    rows = list(csv.DictReader(io.StringIO(vitpack_command(*command, "--csv", "--top", 2).output)))
    assert [row["id"] for row in rows[::2]] == ["'=1+1", "'+x", "'@a", "plain"]
    assert [row["label"].lstrip("'") for row in rows[::2]] == [
        LABELS[n] for n in expected.argmax(1)
    ]
    assert "=a bird" not in [row["label"] for row in rows]


def test_small_scores_stay_legible_and_softmax_sums_to_one(zoo, tmp_path, monkeypatch):
    (path,) = fill_folder(tmp_path, 1)
    command = "classify", path, "-m", zoo("siglip").path, "-l", "a", "-l", "b"
    monkeypatch.setattr("vitpack.engine.scoring.Scorer.__init__", lambda self, _: vars(self).update(kind="sigmoid", bias=-14, scale=1))  # fmt: skip
    assert all(
        0 < float(line.split()[0]) < 1e-5
        for line in vitpack_command(*command).output.splitlines()[1:]
    )
    (entry,) = json.loads(vitpack_command(*command, "--softmax", "--json").output)
    assert sum(entry["scores"].values()) == pytest.approx(1)


def test_json_has_no_bare_nan(store, shop, tmp_path):
    from pyarrow import parquet, table

    parquet.write_table(
        table({"image": [str(shop[1][0])], "price": [math.nan]}), tmp_path / "b.parquet"
    )
    assert vitpack_command("embed", tmp_path / "b.parquet", "-o", store).status == 0
    found = json.loads(
        vitpack_command("search", store, "a", "--json").output, parse_constant=pytest.fail
    )
    assert [match["columns"]["price"] for match in found].count(None) == 2


@pytest.mark.parametrize("similar", [False, True])
def test_duplicates_across_two_stores(model, tmp_path, similar):
    train, test = fill_folder(tmp_path / "train", 3), fill_folder(tmp_path / "test", 2, 10)
    (
        shutil.copy(train[0], tmp_path / "train/again.png"),
        shutil.copy(test[0], tmp_path / "test/again.png"),
    )
    leak = shutil.copy(train[1], tmp_path / "test/leak.png")
    embed_to_store(model, train[0].parent, a := tmp_path / "a")
    embed_to_store(model, [test[0].parent, train[2]], b := tmp_path / "b")
    groups = vitpack.open_store(a).duplicates(0.99999, similar=similar, against=b)
    assert {frozenset((m.id, m.store) for m in group) for group in groups} == {
        frozenset({(str(train[1]), str(a)), (str(leak), str(b))}),
        frozenset({(str(train[2]), str(a)), (str(train[2]), str(b))}),
    }
    assert len(vitpack_command("duplicates", a, "--against", b).output.splitlines()) == 4
    assert "against itself" in vitpack_command("duplicates", a, "--against", a).errors
