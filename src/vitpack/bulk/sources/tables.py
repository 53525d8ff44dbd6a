"""Reads the rows of a list: plain text, CSV, JSON Lines or Parquet, as people save them."""

import codecs
import csv
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import pyarrow
from pyarrow import parquet

from vitpack.bulk.locations import Location, cause_of
from vitpack.bulk.sources.arrow_values import python_values, storable
from vitpack.bulk.sources.folders import suffix_of
from vitpack.errors import InputError, Keyword, Message

Row = tuple[Any, ...] | InputError  # the values of the asked columns, or why there are none
LIST_SUFFIXES = ("txt", "lst", "csv", "tsv", "jsonl", "ndjson", "parquet")
_HEADER_SEARCH_ROWS = 30


def canonical(name: str) -> str:
    return "_".join(name.strip().casefold().replace("-", " ").split())


class Table(ABC):
    names: Sequence[str]

    def __init__(self, location: Location) -> None:
        self.location = location

    @abstractmethod
    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        """Without blank rows."""

    def type_of(self, column: str) -> Any:
        return pyarrow.string()

    def find(self, wanted: Sequence[str], keyword: str) -> str:
        """The one column that has one of the `wanted` names, in any letter case."""
        exact = [name for name in self.names if name in wanted]
        loose = [name for name in self.names if canonical(name) in map(canonical, wanted)]
        found = exact if len(wanted) == 1 and exact else loose
        if len(found) > 1:
            raise InputError(
                Message(
                    f"{self.location} has several columns that could be meant "
                    f"({', '.join(found)}); rename one, or choose with ",
                    Keyword(keyword),
                )
            )
        if not found:
            raise InputError(
                Message(
                    f"{self.location} has no column named {' or '.join(wanted)}; its columns are "
                    f"{', '.join(self.names) or 'not named'}. Choose one with ",
                    Keyword(keyword),
                )
            )
        return found[0]

    @contextmanager
    def _text(self, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
        try:
            with self.location.open_buffered() as file:
                wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
                file.seek(0)
                yield io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", errors, newline="")
        except UnicodeError as error:
            raise InputError(
                f"{self.location} is not UTF-8 text, and its encoding cannot be told; "
                "save it as UTF-8"
            ) from error
        except OSError as error:
            raise InputError(f"{self.location} cannot be read: {cause_of(error)}") from error


class Lines(Table):
    names = ("line",)

    def find(self, wanted: Sequence[str], keyword: str) -> str:
        if len(wanted) == 1 and wanted[0] != "line":
            cause = f"{self.location} is a plain list, with no columns"
            raise InputError(Message(cause, "; leave out ", Keyword(keyword)))
        return "line"

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        with self._text("surrogateescape") as file:  # file names need not be UTF-8
            for line in file:
                if line.strip():
                    yield (line.rstrip("\r\n"),) * len(columns)


class Csv(Table):
    def __init__(self, location: Location, expected: Sequence[str]) -> None:
        """The header is the first row that names an `expected` column, and is not a title."""
        super().__init__(location)
        # By default a long cell is an error, and a reader has no limit of its own.
        csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
        with self._text() as file:
            start = list(islice(file, _HEADER_SEARCH_ROWS))
        if any("\0" in line for line in start):
            raise InputError(f"{location} is not UTF-8 text; save it as UTF-8")
        best: tuple[int, ...] = ()
        self.names, self._delimiter, self._header_line = [], ",", 0
        for delimiter in "\t,;|" if suffix_of(location.name) == "tsv" else ",;\t|":
            for number, line in enumerate(start):
                cells = [c.strip() for c in next(csv.reader([line], **_dialect(delimiter)), [])]
                named = any(canonical(cell) in map(canonical, expected) for cell in cells)
                # Failing that, the fullest row gives the message its list of columns.
                filled = sum(map(bool, cells))
                rank = (True, any(cells[1:]), -number, filled) if named else (False, filled)
                if rank > best:
                    best = rank
                    self.names, self._delimiter, self._header_line = cells, delimiter, number

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        places = [self.names.index(column) for column in columns]
        with self._text() as file:
            lines = islice(file, self._header_line + 1, None)
            reader = csv.reader(lines, strict=True, **_dialect(self._delimiter))
            try:
                for cells in reader:
                    stripped = [cell.strip() for cell in cells]
                    if not any(stripped) or (stripped == self.names and len(stripped) > 1):
                        continue
                    if any(stripped[len(self.names) :]):
                        yield InputError(
                            f"line {self._header_line + 1 + reader.line_num} of {self.location} "
                            "has more cells than its header; quote the values that hold "
                            f"{self._delimiter!r}"
                        )
                    else:
                        yield tuple(stripped[at] if at < len(cells) else None for at in places)
            except csv.Error as error:
                raise InputError(
                    f"line {self._header_line + 1 + reader.line_num} of {self.location} is not "
                    f"valid CSV ({error}); check the quotation marks there and above"
                ) from error


def _dialect(delimiter: str) -> dict[str, Any]:
    return {"delimiter": delimiter, "skipinitialspace": delimiter != "\t"}


class JsonLines(Table):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        first = [row for row in islice(self._objects(), 1000) if isinstance(row, dict)]
        self.names = list(dict.fromkeys(name for row in first for name in row))
        if not self.names:
            raise InputError(
                f"{location} is empty, or not JSON Lines: it needs one object on each line"
            )

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for row in self._objects(columns):
            yield row if isinstance(row, InputError) else tuple(row.get(c) for c in columns)

    def _objects(self, columns: Sequence[str] = ()) -> Iterator[dict[str, Any] | InputError]:
        with self._text() as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                try:  # numbers stay as written, so that the id 1.10 is not 1.1
                    row = json.loads(line, parse_int=str, parse_float=str)
                    if isinstance(row, dict) and (nested := _nested(row, columns)):
                        plain = json.loads(line)  # but [1, 2] is not ["1", "2"]
                        row |= {name: plain[name] for name in nested}
                except (ValueError, RecursionError):
                    row = None
                reason = f"line {number} of {self.location} is not a JSON object"
                yield row if isinstance(row, dict) else InputError(reason)


def _nested(row: dict[str, Any], columns: Sequence[str]) -> list[str]:
    return [name for name in columns if isinstance(row.get(name), (list, dict))]


class Parquet(Table):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        with self._file() as file:
            self._schema = file.schema_arrow
        self.names = self._schema.names

    def type_of(self, column: str) -> Any:
        return storable(self._schema.field(column).type)

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        with self._file() as file:
            for batch in file.iter_batches(64, columns=list(dict.fromkeys(columns))):
                for row in zip(*(python_values(batch[name]) for name in columns), strict=True):
                    yield self._checked(row, columns)

    def _checked(self, row: tuple[Any, ...], columns: Sequence[str]) -> Row:
        for at, value in enumerate(row):
            if isinstance(value, Exception):
                cause = cause_of(value)
                return InputError(f"a row's {columns[at]} in {self.location} is unusable: {cause}")
        return row

    @contextmanager
    def _file(self) -> Iterator[Any]:
        try:
            with self.location.open() as file:
                yield parquet.ParquetFile(file, buffer_size=1 << 22, pre_buffer=False)
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(
                f"{self.location} is not readable Parquet: {cause_of(error)}"
            ) from error


def open_table(location: Location, expected: Sequence[str]) -> Table | None:
    """None if the name is not that of a list."""
    match suffix_of(location.name):
        case "txt" | "lst":
            return Lines(location)
        case "csv" | "tsv":
            return Csv(location, expected)
        case "jsonl" | "ndjson":
            return JsonLines(location)
        case "parquet":
            return Parquet(location)
    return None
