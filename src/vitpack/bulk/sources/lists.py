"""From a list's rows to items."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vitpack.bulk.locations import Location, escape
from vitpack.bulk.sources.item import INSIDE, Item, digest, failure
from vitpack.bulk.sources.tables import Table, open_table
from vitpack.errors import InputError, VitpackError

_IMAGE_COLUMNS = ("image", "path", "file", "filename", "file_name", "filepath", "image_path")
_TEXT_COLUMNS = ("text", "caption")


@dataclass(frozen=True)
class ListOptions:
    column: str | None = None
    id_column: str | None = None
    keep_columns: Sequence[str] = ()
    texts: bool = False


class InputList:
    def __init__(self, table: Table, wanted: Sequence[str], options: ListOptions) -> None:
        self.table, self._texts = table, options.texts
        self.column = table.find(wanted, "column")
        self._id = [table.find([options.id_column], "id_column")] if options.id_column else []
        self.kept = [table.find([name], "keep_columns") for name in options.keep_columns]

    @classmethod
    def open(cls, location: Location, options: ListOptions) -> "InputList | None":
        usual = _TEXT_COLUMNS if options.texts else _IMAGE_COLUMNS
        wanted = [options.column] if options.column else usual
        table = open_table(location, wanted)
        return None if table is None else cls(table, wanted, options)

    def items(self, list_id: str, file_item: Callable[[Location], Item]) -> Iterator[Item]:
        for number, row in enumerate(self.table.rows([self.column, *self.kept, *self._id])):
            row_id = f"{list_id}/{number}"
            source = f"{self.table.location}{INSIDE}{self.column}/{number}"
            if isinstance(row, InputError):
                yield failure(row_id, source, row.reason)
                continue
            try:
                item = self._item(row[0], row_id, source, file_item)
            except VitpackError as error:
                reason = f"row {number + 1} of {self.table.location}: {error}"
                item = Item(row_id, source, "unusable", InputError(reason))
            kept = row[1 : 1 + len(self.kept)]
            # An id may come to name another file, of the same size and time.
            noted = (*kept, item.id) if self._id and isinstance(item.content, Location) else kept
            if noted and item.fingerprint:
                fingerprint = f"{item.fingerprint}+{digest(ascii(noted).encode())[:16]}"
                item = replace(item, columns=kept, fingerprint=fingerprint)
            if self._id and (given := as_text(row[-1])):
                item = replace(item, id=given)
            elif self._id:
                reason = f"row {number + 1} of {self.table.location} has no {self._id[0]}"
                item = failure(row_id, source, reason)
            yield item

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
        _encoded(value, "surrogateescape")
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
