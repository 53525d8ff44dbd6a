"""From a list's rows to items."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vitpack.bulk.locations import Location, escape
from vitpack.bulk.sources.delimited import Csv
from vitpack.bulk.sources.item import INSIDE, Item, digest, failure
from vitpack.bulk.sources.passing import suffix_of
from vitpack.bulk.sources.tables import JsonLines, Lines, Parquet, Table
from vitpack.errors import InputError, VitpackError

LIST_SUFFIXES = ("txt", "lst", "csv", "tsv", "jsonl", "ndjson", "parquet")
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

    def items(self, list_id: str, file_item: Callable[[Location], Item]) -> Iterator[Item]:
        rows = self.table.rows([self.column, *self.kept, *self._caption, *self._id])
        for number, (line, row) in enumerate(rows):
            row_id = f"{list_id}/{number}"
            source = f"{self.table.location}{INSIDE}{self.column}/{number}"
            if isinstance(row, InputError):
                yield failure(row_id, source, f"{self.table.where(line)} {row.reason}")
                continue
            kept = row[1 : 1 + len(self.kept)]
            try:
                item = self._item(row[0], row_id, source, file_item)
            except VitpackError as error:
                reason = f"{self.table.where(line)}: {error}"
                item = Item(row_id, source, "unusable", InputError(reason))
            if self._caption:
                item = self._captioned(item, row[1 + len(kept)], line)
            # An id may come to name another file, of the same size and time.
            noted = (*kept, item.id) if self._id and isinstance(item.content, Location) else kept
            if self._caption:
                noted, kept = (*noted, item.caption), (*kept, None)
            if noted and item.fingerprint:
                fingerprint = f"{item.fingerprint}+{digest(ascii(noted).encode())[:16]}"
                item = replace(item, columns=kept, fingerprint=fingerprint)
            if self._id and (given := as_text(row[-1])):
                item = replace(item, id=given)
            elif self._id:
                reason = f"{self.table.where(line)} has no {self._id[0]}"
                item = failure(row_id, source, reason)
            yield item if item.id == row_id else replace(item, row_id=row_id)
        self.was_read_whole = not self.table.has_gaps

    def _captioned(self, item: Item, value: Any, line: int) -> Item:
        if isinstance(value, dict | list):
            cause = f"its {self._caption[0]} is a {type(value).__name__}, not one text"
            error = InputError(f"{self.table.where(line)}: {cause}")
            return replace(item, content=error, caption=cause)
        is_missing = isinstance(value, float) and math.isnan(value)  # as pandas marks it
        return item if is_missing else replace(item, caption=(as_text(value) or "").strip())

    def _item(
        self, value: Any, row_id: str, source: str, file_item: Callable[[Location], Item]
    ) -> Item:
        if isinstance(value, dict) and not self._texts:  # as Hugging Face data sets store images
            value = value.get("bytes") or value.get("path")
        if not value:
            raise InputError(f"its {self.column} is empty")
        if isinstance(value, bytes) and not self._texts:
            return Item(row_id, source, digest(value), value)
        if not isinstance(value, str):
            raise InputError(f"its {self.column} is of type {type(value).__name__}")
        if self._texts:
            return Item(row_id, source, digest(_encoded(value)), value)
        name = _encoded(value, "surrogateescape")
        if sys.getfilesystemencoding() == "ascii":  # the C locale, where a name is only its bytes
            value = os.fsdecode(name)
        folder = self.table.location.parent
        item = file_item(folder.resolve(value))
        # As Windows copies a path: in quotation marks, or with backslashes.
        if item.gone and (plain := value.strip().strip('"').replace("\\", "/")) != value:
            other = file_item(folder.resolve(plain))
            return item if other.gone else other
        return item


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
