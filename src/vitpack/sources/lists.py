"""From a list's rows to records."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vitpack.engine import Input, Part
from vitpack.errors import InputError, VitpackError
from vitpack.sources.addresses import is_url
from vitpack.sources.delimited import Csv
from vitpack.sources.fetching import side_by_side
from vitpack.sources.identity import Labels, RowKey, short_digest
from vitpack.sources.locations import Location, RemoteLocation, escape
from vitpack.sources.options import SourceOptions
from vitpack.sources.passing import OTHER_SHARE
from vitpack.sources.records import Deleted, Record, failure
from vitpack.sources.suffixes import suffix_of
from vitpack.sources.tables import NOT_UTF_8, JsonLines, Lines, Parquet, Row, Table

# From a file or a web address, and the id that the list gives it, to its record.
Find = Callable[[Location | str, str | None], Record]


class InputList:
    def __init__(self, table: Table, wanted: Sequence[str], options: SourceOptions) -> None:
        def find(name: str | None, option: str) -> str | None:
            is_there = name and (options.required(name) or table.matching([name]))
            return table.find([name], option) if name and is_there else None

        self.table, self._options = table, options
        self.column = table.find(wanted, "column")
        self.kept = [find(name, "keep_columns") for name in options.keep_columns]
        self._id, self._caption, self._text = (
            find(getattr(options, option), option)
            for option in ("id_column", "caption_column", "text_column")
        )
        self.was_read_whole = False  # a row that cannot be parsed could be any stored one

    @classmethod
    def open(cls, location: Location, options: SourceOptions) -> "InputList | None":
        """None if the name is not that of a list."""
        table: Table
        match suffix_of(location.name):
            case "txt" | "lst":
                table = Lines(location, options.encoding)
            case "csv" | "tsv":
                names = [name for group in options.main_columns for name in group]
                table = Csv(location, names, options.texts, options.encoding)
            case "jsonl" | "ndjson":
                table = JsonLines(location, options.encoding)
            case "parquet":
                table = Parquet(location)
            case _:
                return None
        groups = options.main_columns
        may_guess = not (options.texts or options.required(options.column))
        images = table.image_columns() if may_guess and isinstance(table, Parquet) else []
        found = next((group for group in groups[:1] if table.matching(group)), None)
        found = found or tuple(images) or next(filter(table.matching, groups), None)
        return cls(table, found or groups[bool(options.column) and len(groups) > 1], options)

    @classmethod
    def open_data_set(cls, location: Location, options: SourceOptions) -> "InputList | None":
        """A folder's Parquet file. None if it only describes inputs, and does not hold them."""
        table = Parquet(location)
        for group in options.main_columns:
            if found := [n for n in table.matching(group) if options.texts or table.holds_bytes(n)]:
                return cls(table, found, options)
        found = [] if options.required(options.column) or options.texts else table.image_columns()
        return cls(table, found, options) if found else None

    def records(self, list_id: str, find: Find) -> Iterator[Record]:
        own, origin = RowKey(list_id, str(self.table.location)), short_digest(list_id)
        is_remote, is_whole = isinstance(self.table.location, RemoteLocation), True
        named = [self.column, self._id, self._caption, self._text, *self.kept]
        asked = [name for name in named if name]
        places = [asked.index(name) if name else -1 for name in named]

        def record(numbered: tuple[int, tuple[int, Row]]) -> Record:
            nonlocal is_whole
            number, (line, row) = numbered
            cell = own.cell(self.column, number)
            if isinstance(row, InputError):
                is_whole = False
                return failure(cell, f"{self.table.where(line)} {row.reason}")
            row = row if len(asked) == len(named) else (*row, None)
            return self._record(cell, line, [row[at] for at in places], origin, find)

        def names_remote_file(numbered: tuple[int, tuple[int, Row]]) -> bool:
            row = numbered[1][1]
            cell = None if self._options.texts or isinstance(row, InputError) else row[0]
            return isinstance(cell, str) and (is_remote or "://" in cell) and not is_url(cell)

        yield from side_by_side(record, enumerate(self.table.rows(asked)), names_remote_file)
        self.was_read_whole = is_whole

    def _record(self, cell: RowKey, line: int, row: list[Any], origin: str, find: Find) -> Record:
        value, row_id, caption, text, *kept = row
        if self._id and not (row_id := as_text(row_id)):
            return failure(cell, f"{self.table.where(line)} has no {self._id}")
        if row_id and not self._options.is_own(row_id):
            return Record(cell, OTHER_SHARE)
        try:
            caption = _one_text(caption, self._caption) if self._caption else None
            text = _one_text(text, self._text) if self._text else ""
            key, content = self._content(value, cell, row_id, find)[:2]
        except VitpackError as error:
            key, caption, text = cell._replace(fingerprint="unusable"), "", ""
            content = InputError(f"{self.table.where(line)}: {error}")
        if text and isinstance(content, Input):
            content = Input((*content.parts, Part("text", text)))
        if key.fingerprint:
            # An id may come to name another file, of the same size and time.
            noted = (*kept, key.id) if row_id and key.id != cell.id else tuple(kept)
            digests = short_digest(noted), short_digest(caption), short_digest(text)
            key = key.with_labels(Labels(*digests, origin))
        if row_id:
            key = RowKey(row_id, key.source, key.fingerprint)
        return Record(key, content, tuple(kept), caption, "" if key.id == cell.id else cell.id)

    def _content(self, value: Any, cell: RowKey, row_id: str | None, find: Find) -> Record:
        texts = self._options.texts
        if isinstance(value, dict) and not texts:  # as Hugging Face data sets store images
            value = value.get("bytes") or value.get("path")
        if not value:
            raise InputError(f"its {self.column} is empty")
        if isinstance(value, bytes) and not texts:
            return Record(cell.with_content(value), Input.image(value))
        if not isinstance(value, str):
            raise InputError(f"its {self.column} is of type {type(value).__name__}")
        if texts:
            return Record(cell.with_content(_encoded(value)), Input.text(value))
        if is_url(value.lstrip()):
            return find(_encoded(value).decode().strip(), row_id)
        name = _encoded(value, "surrogateescape")
        if sys.getfilesystemencoding() == "ascii":  # the C locale, where a name is only its bytes
            value = os.fsdecode(name)
        folder = self.table.location.parent
        record = find(folder.resolve(value), row_id)
        if isinstance(record.content, Deleted):
            # As Windows copies a path: in quotation marks, or with backslashes.
            plain = value.strip().strip('"').replace("\\", "/")
            other = record if plain == value else find(folder.resolve(plain), row_id)
            return record if isinstance(other.content, Deleted) else other
        return record


def _one_text(value: Any, column: str) -> str:
    if isinstance(value, dict | list):
        raise InputError(f"its {column} is a {type(value).__name__}, not one text")
    is_missing = isinstance(value, float) and math.isnan(value)  # as pandas marks it
    return "" if is_missing else (as_text(value) or "").strip()


def _encoded(text: str, errors: str = "strict") -> bytes:
    try:
        return text.encode("utf-8", errors)
    except UnicodeEncodeError:
        raise InputError(f"it {NOT_UTF_8}") from None


def as_text(value: Any) -> str | None:
    if value is None or (isinstance(value, str) and value.isascii()):
        return value
    if isinstance(value, dict | list | bool):
        return json.dumps(value, default=str)
    if isinstance(value, bytes):
        return escape(value.decode("utf-8", "surrogateescape"))
    return str(value).encode("utf-8", "backslashreplace").decode()
