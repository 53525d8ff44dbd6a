"""Carries a Parquet column through Python and into a store, which not every Arrow type survives."""

from typing import Any

import pyarrow
from pyarrow import types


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


def without_layout(kind: Any) -> Any:
    """The type, less what differs between programs that save the same column."""
    if types.is_large_string(kind) or types.is_string_view(kind):
        return pyarrow.string()
    if types.is_large_binary(kind) or types.is_binary_view(kind):
        return pyarrow.binary()
    if types.is_dictionary(kind):
        return pyarrow.dictionary(pyarrow.int32(), without_layout(kind.value_type))
    if types.is_struct(kind):
        return pyarrow.struct(field.with_type(without_layout(field.type)) for field in kind)
    if types.is_map(kind):
        return pyarrow.map_(without_layout(kind.key_type), without_layout(kind.item_type))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pyarrow.list_(_plain_item(kind), getattr(kind, "list_size", -1))
    if types.is_list_view(kind) or types.is_large_list_view(kind):
        return pyarrow.list_view(_plain_item(kind))
    return kind


def _plain_item(kind: Any) -> Any:
    return pyarrow.field("item", without_layout(kind.value_type), kind.value_field.nullable)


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
