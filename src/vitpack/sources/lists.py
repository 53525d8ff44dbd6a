"""From a list's rows to records."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vitpack.engine import Input
from vitpack.errors import InputError, VitpackError
from vitpack.sources.delimited import Csv
from vitpack.sources.fetching import side_by_side
from vitpack.sources.identity import RowKey
from vitpack.sources.locations import Location, RemoteLocation, escape
from vitpack.sources.records import Deleted, Record, failure
from vitpack.sources.suffixes import suffix_of
from vitpack.sources.tables import JsonLines, Lines, Parquet, Row, Table

FindFile = Callable[[Location], Record]

_IMAGE_COLUMNS = ("image", "path", "file", "filename", "file_name", "filepath", "image_path")
_TEXT_COLUMNS = ("text", "caption")


@dataclass(frozen=True)
class ListOptions:
    column: str | None = None
    id_column: str | None = None
    keep_columns: Sequence[str] = ()
    texts: bool = False
    caption_column: str | None = None

    @property
    def name_columns(self) -> bool:
        return bool(self.column or self.id_column or self.keep_columns or self.caption_column)

    @property
    def wanted(self) -> Sequence[str]:
        """The names that the column of images or texts may have."""
        return [self.column] if self.column else _TEXT_COLUMNS if self.texts else _IMAGE_COLUMNS


class InputList:
    def __init__(self, table: Table, wanted: Sequence[str], options: ListOptions) -> None:
        self.table, self._texts = table, options.texts
        self.column = table.find(wanted, "column")
        self._id = [table.find([options.id_column], "id_column")] if options.id_column else []
        self.kept = [table.find([name], "keep_columns") for name in options.keep_columns]
        caption = options.caption_column
        self._caption = [table.find([caption], "caption_column")] if caption else []
        self.was_read_whole = False

    @classmethod
    def open(cls, location: Location, options: ListOptions) -> "InputList | None":
        """None if the name is not that of a list."""
        match suffix_of(location.name):
            case "txt" | "lst":
                return cls(Lines(location), options.wanted, options)
            case "csv" | "tsv":
                return cls(Csv(location, options.wanted, options.texts), options.wanted, options)
            case "jsonl" | "ndjson":
                return cls(JsonLines(location), options.wanted, options)
            case "parquet":
                table = Parquet(location)
                is_named = options.column or options.texts or table.matching(options.wanted)
                images = [] if is_named else table.image_columns()
                return cls(table, images or options.wanted, options)
        return None

    @classmethod
    def open_data_set(cls, location: Location, options: ListOptions) -> "InputList | None":
        """A folder's Parquet file. None if it only describes inputs, and does not hold them."""
        table = Parquet(location)
        found = [n for n in table.matching(options.wanted) if options.texts or table.holds_bytes(n)]
        if not (found or options.column or options.texts):
            found = table.image_columns()
        return cls(table, found, options) if found else None

    def records(self, list_id: str, find_file: FindFile) -> Iterator[Record]:
        own = RowKey(list_id, str(self.table.location))
        is_remote = isinstance(self.table.location, RemoteLocation)

        def record(numbered: tuple[int, tuple[int, Row]]) -> Record:
            number, (line, row) = numbered
            key = own.cell(self.column, number)
            found = self._record(key, line, row, find_file)
            return found if found.key.id == key.id else found._replace(list_row=key.id)

        def names_remote_file(numbered: tuple[int, tuple[int, Row]]) -> bool:
            row = numbered[1][1]
            cell = None if self._texts or isinstance(row, InputError) else row[0]
            return isinstance(cell, str) and (is_remote or "://" in cell)

        rows = self.table.rows([self.column, *self.kept, *self._caption, *self._id])
        yield from side_by_side(record, enumerate(rows), names_remote_file)
        self.was_read_whole = not self.table.has_gaps

    def _record(self, cell: RowKey, line: int, row: Row, find_file: FindFile) -> Record:
        if isinstance(row, InputError):
            return failure(cell, f"{self.table.where(line)} {row.reason}")
        if self._id and not as_text(row[-1]):
            return failure(cell, f"{self.table.where(line)} has no {self._id[0]}")
        try:
            record = self._content(row[0], cell, find_file)
        except VitpackError as error:
            record = failure(
                cell._replace(fingerprint="unusable"), f"{self.table.where(line)}: {error}"
            )
        kept = row[1 : 1 + len(self.kept)]
        if self._caption:
            record = self._captioned(record, row[1 + len(kept)], line)
        # An id may come to name another file, of the same size and time.
        noted = (*kept, record.key.id) if self._id and record.file else kept
        noted = (*noted, record.caption) if self._caption else noted
        key = record.key.with_columns(noted) if noted and record.key.fingerprint else record.key
        if self._id:
            key = RowKey(str(as_text(row[-1])), key.source, key.fingerprint)
        return Record(key, record.content, kept, record.caption)

    def _captioned(self, record: Record, value: Any, line: int) -> Record:
        if isinstance(value, dict | list):
            cause = f"its {self._caption[0]} is a {type(value).__name__}, not one text"
            error = InputError(f"{self.table.where(line)}: {cause}")
            return record._replace(content=error, caption=cause)
        is_missing = isinstance(value, float) and math.isnan(value)  # as pandas marks it
        return record if is_missing else record._replace(caption=(as_text(value) or "").strip())

    def _content(self, value: Any, cell: RowKey, find_file: FindFile) -> Record:
        if isinstance(value, dict) and not self._texts:  # as Hugging Face data sets store images
            value = value.get("bytes") or value.get("path")
        if not value:
            raise InputError(f"its {self.column} is empty")
        if isinstance(value, bytes) and not self._texts:
            return Record(cell.with_content(value), Input.image(value))
        if not isinstance(value, str):
            raise InputError(f"its {self.column} is of type {type(value).__name__}")
        if self._texts:
            return Record(cell.with_content(_encoded(value)), Input.text(value))
        name = _encoded(value, "surrogateescape")
        if sys.getfilesystemencoding() == "ascii":  # the C locale, where a name is only its bytes
            value = os.fsdecode(name)
        folder = self.table.location.parent
        record = find_file(folder.resolve(value))
        # As Windows copies a path: in quotation marks, or with backslashes.
        plain = value.strip().strip('"').replace("\\", "/")
        if isinstance(record.content, Deleted) and plain != value:
            other = find_file(folder.resolve(plain))
            return record if isinstance(other.content, Deleted) else other
        return record


def _encoded(text: str, errors: str = "strict") -> bytes:
    try:
        return text.encode("utf-8", errors)
    except UnicodeEncodeError:
        raise InputError("it is not valid UTF-8; save the list as UTF-8") from None


def as_text(value: Any) -> str | None:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, default=str)
    if isinstance(value, bytes):
        return escape(value.decode("utf-8", "surrogateescape"))
    return None if value is None else str(value).encode("utf-8", "backslashreplace").decode()
