"""Reads CSV and TSV lists: finds the header, and keeps a stray quotation mark to its own row."""

import csv
import re
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import Any, NamedTuple

from vitpack.errors import InputError
from vitpack.sources.locations import Location
from vitpack.sources.suffixes import suffix_of
from vitpack.sources.tables import NOT_UTF_8, Row, Table, canonical, has_bad_bytes

_HEADER_SEARCH_ROWS = 30
_QUOTING_SEARCH_ROWS = 1000
_FILE_NAME = re.compile(r".*\.[a-z]\w{1,4}", re.IGNORECASE)
_JOINS_ROWS = "a quotation mark joins rows"


class _Record(NamedTuple):
    number: int  # of its first line
    lines: list[str]
    cells: list[str] | csv.Error


class Csv(Table):
    def __init__(self, location: Location, expected: Sequence[str], texts: bool) -> None:
        super().__init__(location)
        # By default a long cell is an error, and a reader has no limit of its own.
        csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
        self.names, self._delimiter, self._header_line = [], ",", 0
        self._find_header({canonical(name) for name in expected}, texts)
        # Spreadsheets quote the cells of a TSV file. Most scripts do not.
        self._may_be_unquoted, self._is_unquoted = self._delimiter == "\t", False
        if self._may_be_unquoted:
            start = list(islice(self._records(), _QUOTING_SEARCH_ROWS))
            is_quoted = any(map(_shows_quoting, start))
            faults = [record for record in start if isinstance(record.cells, csv.Error)]
            self._is_unquoted, self._may_be_unquoted = bool(faults) and not is_quoted, not is_quoted
            if self._is_unquoted and all(str(fault.cells) == _JOINS_ROWS for fault in faults):
                warnings.warn(
                    f"{self.where(faults[0].number)} opens a quotation that would join rows, so "
                    "the file's quotation marks are read as text; if they do quote, use CSV or "
                    "JSON Lines",
                    stacklevel=1,
                )

    def _find_header(self, expected: set[str], texts: bool) -> None:
        """It is the first row that names an `expected` column, and is neither a title nor data."""
        start = [line for _, line in islice(self._lines(), _HEADER_SEARCH_ROWS)]
        if not start:
            raise InputError(f"{self.location} is empty")
        best: tuple[int, ...] = ()
        for delimiter in "\t,;|" if suffix_of(self.location.name) == "tsv" else ",;\t|":
            rows = [_cells_of(line, delimiter) for line in start]
            for at, cells in enumerate(rows):
                named = [n for n, cell in enumerate(cells) if canonical(cell) in expected]
                if named and _is_data(
                    [*rows[: at + 1], *_records_of(start[at + 1 :], delimiter)], at, named[0], texts
                ):
                    self._advice = self._advice or (
                        f". Line {at + 1} has {cells[named[0]]!r}, but looks like data; if it is "
                        "the header, make it the first line"
                    )
                    continue
                # Failing that, the widest row gives the message its list of columns.
                width = _width(cells)
                rank = (True, width > 1, -at, sum(map(bool, cells))) if named else (False, width)
                if rank > best:
                    best = rank
                    self.names, self._delimiter, self._header_line = cells, delimiter, at + 1

    def rows(self, columns: Sequence[str]) -> Iterator[tuple[int, Row]]:
        places = [self.names.index(column) for column in columns]
        has_warned = False
        for number, lines, cells in self._records():
            if isinstance(cells, csv.Error) and self._may_be_unquoted:
                cells = lines[0].split("\t")
            if isinstance(cells, csv.Error):
                yield number, InputError(f"is not valid CSV ({cells}); check its quotation marks")
                continue
            if len(lines) > 1 and not has_warned and all(map(self._is_full_row, lines)):
                has_warned = True
                warnings.warn(
                    f"{self.where(number)} opens a quotation that joins {len(lines)} lines into "
                    'one row; if they are rows of their own, write a cell such as 12" as "12"""',
                    stacklevel=1,
                )
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and not (stripped == self.names and len(stripped) > 1):
                yield number, self._row(stripped, places)

    def _row(self, cells: list[str], places: list[int]) -> Row:
        if any(cells[len(self.names) :]):
            return InputError(
                f"has more cells than its header; quote the values that hold {self._delimiter!r}"
            )
        row = tuple(cells[at] if at < len(cells) else None for at in places)
        return InputError(NOT_UTF_8) if any(map(has_bad_bytes, filter(None, row))) else row

    def _records(self) -> Iterator[_Record]:
        """One that cannot be parsed costs its first line, and the others are read again."""
        fresh = (line for _, line in islice(self._lines(), self._header_line, None))
        again: deque[str] = deque()
        taken: list[str] = []

        def lines() -> Iterator[str]:
            while (line := again.popleft() if again else next(fresh, None)) is not None:
                taken.append(line)
                yield line

        quoting = csv.QUOTE_NONE if self._is_unquoted else csv.QUOTE_MINIMAL
        dialect = _dialect(self._delimiter, strict=True, quoting=quoting)
        number = self._header_line + 1
        while True:
            try:
                for cells in csv.reader(lines(), **dialect):
                    if len(taken) > 1 and self._joins_rows(taken):
                        raise csv.Error(_JOINS_ROWS)
                    yield _Record(number, taken, cells)
                    number, taken = number + len(taken), []
                return
            except csv.Error as error:
                yield _Record(number, taken[:1], error)
                again.extendleft(reversed(taken[1:]))
                number, taken = number + 1, []

    def _joins_rows(self, lines: list[str]) -> bool:
        has_rows = self._is_full_row(lines[0]) and any(map(self._is_full_row, lines[1:]))
        return self._may_be_unquoted and len(self.names) > 1 and has_rows

    def _is_full_row(self, line: str) -> bool:
        return line.count(self._delimiter) == len(self.names) - 1


def _dialect(delimiter: str, **more: object) -> dict[str, Any]:
    return {"delimiter": delimiter, "skipinitialspace": delimiter != "\t", **more}


def _cells_of(line: str, delimiter: str) -> list[str]:
    return next(_records_of([line], delimiter), [])


def _records_of(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    return ([cell.strip() for cell in row] for row in csv.reader(lines, **_dialect(delimiter)))


def _width(cells: list[str]) -> int:
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)


def _shows_quoting(record: _Record) -> bool:
    """Whether it has what only a quoting writer makes: doubled marks, or every cell in marks."""
    if isinstance(record.cells, csv.Error):
        return False
    text = "".join(record.lines)
    quoted = [cell for cell in record.cells if '"' + cell.replace('"', '""') + '"' in text]
    return 1 < len(quoted) == len(record.cells) or any('"' in cell for cell in quoted)


def _names_files(rows: list[list[str]], column: int) -> bool:
    return any(_FILE_NAME.fullmatch(cell) for row in rows for cell in row[column : column + 1])


def _is_data(rows: list[list[str]], at: int, column: int, texts: bool) -> bool:
    """Whether a row with a column's name in it is a row of data that happens to hold that word."""
    cells, width = rows[at], _width(rows[at])
    below = [row for row in rows[at + 1 :] if any(row) and row != cells]
    repeats = sum(row[column : column + 1] == [cells[column]] for row in below)
    if repeats > max(1, len(below) / 2):
        return True
    above = [row for row in rows[:at] if not (row and row[0].startswith(("#", "sep=")))]
    if not any(map(any, above)) or (width == 1 and not texts):  # no file is named just "image"
        return False
    if not texts and _names_files(below[:1], column) and not _names_files(above, column):
        return False
    if width > 1 and sum(len(row) > 1 for row in below) < len(below) / 2:
        return True  # one cell, with a delimiter in it
    # A title is not as wide as the table, or else is set off by a blank row that the data lacks.
    is_set_off = not repeats and any(map(any, rows[at + 1 : at + 2]))
    rivals = takewhile(any, reversed(above)) if is_set_off else above
    return any(width <= _width(row) <= max(map(len, [cells, *below])) for row in rivals)
