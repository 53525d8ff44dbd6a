"""Columns of every Arrow type, kept from a Parquet list."""

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import vitpack
from vitpack import embed_to_store

CATEGORY = pyarrow.dictionary(pyarrow.int8(), pyarrow.string(), ordered=True)
VIEW = pyarrow.string_view()


@pytest.fixture
def embed(model, store, tmp_path):
    """Saves a list of texts with these columns, and brings the store up to date with it."""

    def run(**columns):
        texts = [f"text {n}" for n in range(len(next(iter(columns.values()))))]
        try:
            table = pyarrow.table({"text": texts, **columns})
            parquet.write_table(table, tmp_path / "list.parquet", row_group_size=100)
        except pyarrow.ArrowNotImplementedError:
            pytest.skip("this pyarrow cannot write such a list")
        return embed_to_store(
            model, tmp_path / "list.parquet", store, texts=True, keep_columns=columns, prune=True
        )

    return run


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ("a", VIEW),
        (b"a", pyarrow.binary_view()),
        (["a"], pyarrow.large_list(VIEW)),
        ({"a": ["b"]}, pyarrow.struct([("a", pyarrow.list_(VIEW, 1))])),
        ([("a", "b")], pyarrow.map_(pyarrow.string(), VIEW)),
        (2**60, pyarrow.timestamp("us")),  # beyond the year 9999
        (-800_000, pyarrow.date32()),
    ],
    ids=str,
)
def test_rows_are_merged_pruned_and_found_whatever_they_keep(model, store, embed, value, kind):
    reports = [embed(kept=pyarrow.array([value] * count, kind)) for count in (1, 3, 2)]
    assert [(r.embedded, r.pruned) for r in reports] == [(1, 0), (2, 0), (0, 1)]
    matches = vitpack.open_store(store, model=model).search("text")
    assert [match.columns for match in matches] == [{"kept": value}] * 2


def test_a_tensor_is_kept_flat(store, embed):
    embed(kept=pyarrow.FixedShapeTensorArray.from_numpy_ndarray(np.arange(4).reshape(1, 2, 2)))
    assert parquet.read_table(store)["kept"].to_pylist() == [[0, 1, 2, 3]]


def test_more_categories_than_the_lists_index_can_count(store, embed):
    groups = [[f"{group}-{n}" for n in range(100)] for group in "ab"]
    embed(kept=pyarrow.chunked_array([pyarrow.array(names, CATEGORY) for names in groups]))
    column = parquet.read_table(store)["kept"]
    assert column.to_pylist() == groups[0] + groups[1] and not column.type.ordered


def test_a_list_saved_again_by_another_program(store, embed):
    embed(name=pyarrow.array(["a"], pyarrow.string()), size=[1])
    report = embed(size=[1, 2], name=pyarrow.array(["a", "b"], pyarrow.large_string()))
    assert (report.embedded, report.unchanged) == (1, 1)
    kept = parquet.read_table(store, columns=["name", "size"])
    assert kept.to_pydict() == {"name": ["a", "b"], "size": [1, 2]}
    with pytest.raises(vitpack.VitpackError, match="other columns"):
        embed(name=[1], size=[1])


@pytest.mark.parametrize("has_parts", [True, False])
@pytest.mark.parametrize(
    ("value", "first", "second", "same"),
    [
        (b"a", pyarrow.large_binary(), pyarrow.binary_view(), True),
        (["a"], pyarrow.list_(VIEW), pyarrow.large_list(pyarrow.large_string()), True),
        ({"a": "b"}, pyarrow.struct({"a": VIEW}), pyarrow.struct({"a": pyarrow.large_string()}), True),
        ([("a", "b")], pyarrow.map_(pyarrow.string(), VIEW), pyarrow.map_(pyarrow.string(), pyarrow.large_string()), True),
        ("a", CATEGORY, pyarrow.dictionary(pyarrow.int16(), pyarrow.string()), True),
        ("a", CATEGORY, pyarrow.string(), False),
        ("a", pyarrow.string(), pyarrow.large_binary(), False),
        ([1], pyarrow.list_(pyarrow.int8()), pyarrow.list_(pyarrow.int8(), 1), False),
        ([1], pyarrow.list_(pyarrow.int8()), pyarrow.list_(pyarrow.field("item", pyarrow.int8(), False)), False),
        ({}, pyarrow.struct({"a": VIEW}), pyarrow.struct({"b": VIEW}), False),
        (1, pyarrow.timestamp("us"), pyarrow.timestamp("us", "UTC"), False),
    ],
    ids=str,
)  # fmt: skip
def test_only_the_layout_of_a_type_may_change(store, embed, value, first, second, same, has_parts):
    embed(kept=pyarrow.array([value], first))
    if not has_parts:  # as a job leaves it that is killed before its first commit
        next(store.glob("part-*")).unlink()
    again = pyarrow.array([value] * 2, second)
    if same or not has_parts:  # without a row, the type is still open
        embed(kept=again)
        assert parquet.read_table(store)["kept"].to_pylist() == again.to_pylist()
    else:
        with pytest.raises(vitpack.VitpackError, match="other columns"):
            embed(kept=again)


def test_a_value_that_is_not_utf_8_costs_only_its_row(store, embed, errors_of):
    assert embed(kept=pyarrow.array([b"caf\xe9", b"tea"]).view(pyarrow.string())).embedded == 1
    (reason,) = errors_of(store).values()
    assert "row 1 of" in reason and "unusable kept" in reason and "utf-8" in reason


def test_a_type_that_cannot_be_kept_is_named(embed):
    with pytest.raises(vitpack.VitpackError, match=r"'kept' cannot be kept as .*bool8"):
        embed(kept=pyarrow.array([1], pyarrow.int8()).cast(pyarrow.bool8()))
