"""Changes the rows that a store has. Each part is replaced whole, or not at all."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray

from vitpack.sources.identity import RowKey
from vitpack.store.parts import Part


def drop_where(parts: Iterable[Part], is_unwanted: Callable[[RowKey], bool]) -> int:
    """Returns the number of rows that were dropped."""
    return sum(
        drop_rows(part, np.fromiter(map(is_unwanted, part.row_keys()), bool)) for part in parts
    )


def drop_rows(part: Part, unwanted: NDArray[np.bool_]) -> int:
    def remaining() -> Iterator[Any]:
        start = 0
        for table in part.tables_to_copy():
            yield table.filter(~unwanted[start : start + len(table)])
            start += len(table)

    if unwanted.any():  # an emptied part stays until it is merged, as it holds the schema
        part.write(part.describe()[1], remaining())
    return int(unwanted.sum())


def change_keys(parts: Iterable[Part], change: Callable[[RowKey], RowKey]) -> None:
    def changed(table: Any) -> Any:
        keys = map(change, map(RowKey, *table.select(RowKey._fields).to_pydict().values()))
        for at, values in enumerate(zip(*keys, strict=True)):
            table = table.set_column(at, table.field(at), pyarrow.array(values, pyarrow.string()))
        return table

    for part in parts:
        if any(change(key) != key for key in part.row_keys()):
            part.write(part.describe()[1], map(changed, part.tables_to_copy()))
