"""Reads and writes a store's Parquet files. Of two rows with one id, the later part's counts."""

import json
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray
from pyarrow import parquet

from vitpack.errors import VitpackError
from vitpack.sources.identity import RowKey
from vitpack.sources.locations import Location, cause_of

OWN_COLUMNS = (*RowKey._fields, "embedding")
UNFINISHED = "_unfinished"  # there while some ids may have more than one row
ROW_GROUP = 4096
_LENGTH_TOLERANCE = 1e-3
_NAME = re.compile(r"part-(\d{8,})-\w+\.parquet")
_PRECISION = b"vitpack.precision"


def schema_for(dim: int, kept: Sequence[Any], precision: str) -> Any:
    types = [pyarrow.string()] * 3 + [pyarrow.list_(pyarrow.float32(), dim)]
    own = [pyarrow.field(name, kind) for name, kind in zip(OWN_COLUMNS, types, strict=True)]
    return pyarrow.schema([*own, *kept], metadata={_PRECISION: precision})


@dataclass(frozen=True)
class Part:
    location: Location
    number: int
    size: int = 0
    modified_ns: int = 0  # so that a part is unequal to what it is rewritten as

    @classmethod
    def new(cls, store: Location, number: int) -> "Part":
        return cls(store / f"part-{number:08d}-{uuid.uuid4().hex[:8]}.parquet", number)

    def describe(self) -> tuple[int, Any]:
        """The number of rows, and the schema."""
        with self._open() as file:
            return file.metadata.num_rows, file.schema_arrow

    def precision(self) -> str:
        metadata: dict[bytes, bytes] = self.describe()[1].metadata or {}
        if _PRECISION not in metadata:
            raise self._unreadable("its footer names no precision")
        return metadata[_PRECISION].decode()

    def group_sizes(self) -> list[int]:
        with self._open() as file:
            return [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]

    def tables(
        self, columns: Sequence[str] | None = None, groups: Sequence[int] = ()
    ) -> Iterator[Any]:
        """Yields a table for each row group, or for each of `groups`."""
        with self._open() as file:
            for group in groups or range(file.num_row_groups):
                table = file.read_row_group(group, columns, use_threads=False)
                if len(table) != file.metadata.row_group(group).num_rows:
                    raise ValueError("rows are missing")
                yield table

    def tables_to_copy(self, groups: Sequence[int] = ()) -> Iterator[Any]:
        """A copy gets new checksums, so a part that has none is judged by its vectors' lengths."""
        for table in self.tables(groups=groups):
            vectors = vectors_of(table)
            squares = np.einsum("nd,nd->n", vectors, vectors)
            if not np.all(abs(squares - 1) < _LENGTH_TOLERANCE):
                raise self._unreadable("a vector is not of unit length")
            yield table

    def row_keys(self, groups: Sequence[int] = ()) -> Iterator[RowKey]:
        for table in self.tables(RowKey._fields, groups):
            yield from map(RowKey, *table.to_pydict().values())

    def write(self, schema: Any, tables: Iterable[Any]) -> None:
        """Writes atomically. Small tables are joined into row groups of a useful size."""
        compression = {name: "zstd" for name in schema.names if name != "embedding"}
        with (
            self.location.replacing() as file,
            parquet.ParquetWriter(
                file,
                schema,
                compression=compression,
                use_dictionary=False,
                write_statistics=["id"],
                write_page_checksum=True,
            ) as writer,
        ):
            waiting = schema.empty_table()
            for table in tables:
                waiting = pyarrow.concat_tables([waiting, table.cast(schema)])
                if whole := len(waiting) - len(waiting) % ROW_GROUP:
                    writer.write_table(waiting[:whole], ROW_GROUP)
                    waiting = waiting[whole:]
            if len(waiting):
                writer.write_table(waiting)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self.location.open() as file:
                opened = parquet.ParquetFile(
                    file, pre_buffer=False, page_checksum_verification=True
                )
                _check_footer(opened)
                yield opened
        except FileNotFoundError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise self._unreadable(cause_of(error)) from error

    def _unreadable(self, cause: str) -> VitpackError:
        return VitpackError(
            f"{self.location} cannot be read ({cause}); if it is damaged, delete that file and run "
            "each embed command that filled the store again, which makes only the missing rows"
        )


def _check_footer(file: Any) -> None:
    """Checksums cover only the pages."""
    footer, schema = file.metadata, file.schema_arrow
    rows = sum(footer.row_group(group).num_rows for group in range(footer.num_row_groups))
    if (
        rows != footer.num_rows
        or tuple(schema.names[: len(OWN_COLUMNS)]) != OWN_COLUMNS
        or pyarrow.binary() in schema.types[: len(OWN_COLUMNS)]
        or not pyarrow.types.is_fixed_size_list(schema.field("embedding").type)
    ):
        raise ValueError("its footer is not that of a store's part")


def list_parts(store: Location) -> list[Part]:
    """Oldest first."""
    named = ((_NAME.fullmatch(name), status) for name, status in store.children().items())
    parts = [
        Part(store / match[0], int(match[1]), status.size, status.modified_ns)
        for match, status in named
        if match
    ]
    return sorted(parts, key=lambda part: (part.number, part.location.name))


def read_object(note: Location) -> dict[str, Any]:
    """A JSON file that a job can make again. If it is absent or damaged, it is empty."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads(note.read()))
    return {}


def vectors_of(table: Any) -> NDArray[np.float32]:
    """Read from the buffer, since `to_numpy` imports pandas, which takes longer than a search."""
    vectors = table["embedding"].combine_chunks()
    values, dim = vectors.values, vectors.type.list_size
    start = values.offset + vectors.offset * dim
    return np.frombuffer(values.buffers()[1], np.float32)[start:][: len(table) * dim].reshape(
        -1, dim
    )
