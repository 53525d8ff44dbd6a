"""An error names a keyword to a Python caller, and a flag on the command line."""

import pickle

import numpy as np
import pandas
import pytest
from support.commands import vitpack_command
from support.pictures import encode, fill_folder, picture

import vitpack
from vitpack.errors import keyword as keyword_in_message


@pytest.mark.parametrize(
    ("given", "keywords", "flags", "keyword", "flag"),
    [
        ("a.png", {"root": "."}, "--root .", "leave root= out", "leave --root out"),
        ("a.png", {"root": "b"}, "--root b", "another root=", "another --root"),
        ("a.png", {"texts": True}, "--texts", "texts= reads", "--texts reads"),
        ("a.csv", {"texts": True}, "--texts", "same texts=,", "same --texts,"),
        ("a.csv", {"column": "b"}, "--column b", "with column=", "with --column"),
        ("a.csv", {"id_column": "n"}, "--id-column n", "with id_column=", "with --id-column"),
        ("a.txt", {"id_column": "b"}, "--id-column b", "out id_column=", "out --id-column"),
        ("a.csv", {"keep_columns": ["b"]}, "--keep-column b", "with keep_columns=", "with --keep-column"),
        ("a.csv", {"caption_column": "text"}, "--caption-column text", "same caption_column=,", "same --caption-column,"),
    ],
)  # fmt: skip
def test_each_reader_gets_their_own_word(
    model, store, tmp_path, monkeypatch, given, keywords, flags, keyword, flag
):
    folder = tmp_path / "root= --root {root} texts= column="  # a user's words stay as they are
    folder.mkdir()
    monkeypatch.chdir(folder)
    (folder / "a.png").write_bytes(encode(picture()))
    (folder / "a.csv").write_text("image,text,n,n\na.png,a,1,2\n")
    (folder / "a.txt").write_text("a.png\n")
    store = folder / store.name
    vitpack.embed_to_store(model, "a.png", store)
    with pytest.raises(vitpack.VitpackError) as caught:
        vitpack.embed_to_store(model, given, store, **keywords)
    message = str(caught.value)
    assert keyword in message and str(folder) in message
    result = vitpack_command("embed", given, "-o", store, *flags.split())
    assert result.status == 1
    assert result.errors.splitlines()[-1] == f"error: {message.replace(keyword, flag)}"


@pytest.mark.parametrize("kind", [vitpack.VitpackError, vitpack.InputError])
def test_both_wordings_reach_another_process(kind):
    error = pickle.loads(pickle.dumps(kind("root= needs " + keyword_in_message("root"))))
    assert str(error) == "root= needs root="
    assert error.spelt(str.upper) == "root= needs ROOT"


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"inputs": "a\0.png"}, "NUL"),
        ({"store": "a\0b"}, "NUL"),
        ({"root": "a\0b"}, "NUL"),
        ({"texts": np.ones(2)}, "texts must be True or False"),
        ({"prune": np.ones(2)}, "prune must be True or False"),
        ({"inputs": pandas.DataFrame({"a": ["x"], "b": ["y"]})}, "table with the columns"),
    ],
)
def test_a_mistaken_argument_is_named(model, store, tmp_path, mistake, cause):
    arguments = {"inputs": fill_folder(tmp_path, 1), "store": store} | mistake
    with pytest.raises(vitpack.InputError, match=cause):
        vitpack.embed_to_store(model, **arguments)


def test_a_table_of_one_column_holds_the_inputs(model, store, tmp_path, holds):
    paths = list(map(str, fill_folder(tmp_path, 2)))
    vitpack.embed_to_store(model, pandas.DataFrame({"path": paths}), store)
    holds(store, {path: seed for seed, path in enumerate(paths)})


def test_a_nul_in_a_list_costs_only_its_row(model, store, tmp_path):
    (path,) = fill_folder(tmp_path, 1)
    (tmp_path / "list.csv").write_text(f"image\n/a\0.png\nb\0.png\n{path}\n")
    report = vitpack.embed_to_store(model, tmp_path / "list.csv", store)
    assert (report.embedded, report.failed) == (1, 2)
