"""Carries a Parquet column through Python and into a store, which not every Arrow type survives."""

import re
from typing import Any

import pyarrow
from pyarrow import types

_LAYOUT = re.compile(
    r"large_(?=string|binary|list)|(?<=string|binary)_view|, indices=\w+, ordered=\d"
    r"|(?<=list<)\w+: | \('[^']*'\)"  # the names of a list's and a map's inner fields
)


def storable(kind: Any) -> Any:
    """The type, in a layout that lets a store filter, search and merge its rows."""
    # The values of many row groups outgrow a narrow index, and come in no fixed order.
    if types.is_dictionary(kind):
        return pyarrow.dictionary(pyarrow.int32(), storable(kind.value_type))
    if isinstance(kind, pyarrow.FixedShapeTensorType) and kind.permutation:  # cannot be built
        return storable(kind.storage_type)
    if types.is_struct(kind):
        return pyarrow.struct(map(_storable_field, kind))
    if types.is_map(kind):
        return pyarrow.map_(_storable_field(kind.key_field), _storable_field(kind.item_field))
    if types.is_large_list(kind):
        return pyarrow.large_list(_storable_field(kind.value_field))
    if types.is_list(kind) or types.is_fixed_size_list(kind):
        return pyarrow.list_(_storable_field(kind.value_field), getattr(kind, "list_size", -1))
    if types.is_string_view(kind):  # Arrow cannot pick rows from views
        return pyarrow.string()
    return pyarrow.binary() if types.is_binary_view(kind) else kind


def _storable_field(field: Any) -> Any:
    return field.with_type(storable(field.type))


def without_layout(kind: str) -> str:
    """A type's name, less what differs between programs that save the same column."""
    return _LAYOUT.sub("", kind)


def python_values(column: Any) -> list[Any]:
    """A time that `datetime` cannot hold is its count of units. Other such values are errors."""
    try:
        values: list[Any] = column.to_pylist()
    except (ValueError, OverflowError):
        values = [_python_value(scalar) for scalar in column]
    return values


def _python_value(scalar: Any) -> Any:
    try:
        return scalar.as_py()
    except (ValueError, OverflowError) as error:
        return scalar.value if types.is_temporal(scalar.type) else error
