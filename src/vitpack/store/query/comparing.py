"""Compares a column with a value. Numbers and dates count as such, also in a column of text."""

import operator
import re
from collections.abc import Callable, Iterable
from datetime import date, datetime
from functools import cache, cached_property
from itertools import chain, islice
from typing import Any

import pyarrow
from pyarrow import compute, types

from vitpack.errors import InputError
from vitpack.store.query.written import POINT, Period, dates_in, numbers_in

_ARROW = {
    "=": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_PYTHON = dict(
    zip(_ARROW, (getattr(operator, n) for n in ["eq", "ne", "lt", "le", "gt", "ge"]), strict=True)
)
_PLAIN = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?$"
_WHOLE = r"^-?[0-9]{1,38}$"
_MAYBE_THOUSANDS = r"^[-+]?[1-9][0-9]{0,2}\.[0-9]{3}$"
_SAMPLE = 100
_CURE = "write numbers as 1234.5 and dates as 2023-07-14, or compare texts with quotation marks"

Readings = Callable[[str], dict[str, Any]]


class Comparison:
    """`whole_column` gives the column of every row, which can show how it is written."""

    def __init__(
        self,
        name: str,
        sign: str,
        value: Any,
        is_text: bool,
        whole_column: Callable[[], Iterable[Any]],
    ) -> None:
        self._name, self._sign, self._value, self._whole_column = name, sign, value, whole_column
        self._text = "" if is_text or isinstance(value, bool | bytes) else str(value)
        self._numbers, self._dates = numbers_in(self._text), dates_in(self._text)
        self._is_plain = bool(re.search(_PLAIN, self._text))
        self._styles, self._holds = cache(self._styles_of), cache(self._holds_for)

    def __call__(self, column: Any) -> Any:
        """Null where a row satisfies no comparison."""
        if self._value is None:
            return column.is_null()
        kind = column.type.value_type if types.is_dictionary(column.type) else column.type
        column = column.cast(kind)
        if types.is_string(kind) or types.is_large_string(kind):
            return self._with_texts(column)
        if types.is_timestamp(kind) or types.is_date(kind):
            return self._with_times(column)
        value, is_number = self._value, types.is_integer(kind) or types.is_floating(kind)
        if self._numbers and not self._is_plain and (is_number or types.is_decimal(kind)):
            value = f"{self._only(self._numbers):f}"
        is_fraction = re.search(_PLAIN, str(value)) and not re.search(_WHOLE, str(value))
        if types.is_float16(kind) or (types.is_integer(kind) and is_fraction):
            kind = pyarrow.float64()
        scalar = pyarrow.scalar(str(value) if isinstance(value, int) else value).cast(kind)
        return self._compare(column.cast(kind, safe=False), scalar)

    def _compare(self, cells: Any, other: Any, sign: str | None = None) -> Any:
        other = other if isinstance(other, pyarrow.Scalar) else pyarrow.scalar(other, cells.type)
        return compute.call_function(_ARROW[sign or self._sign], [cells, other])

    def _only(self, readings: dict[str, Any]) -> Any:
        if len(set(readings.values())) != 1:
            cause = "can be read in two ways" if readings else "is no date"
            raise InputError(
                f"in the condition on {self._name!r}, {self._value!r} {cause}; {_CURE}"
            )
        return next(iter(readings.values()))

    def _with_times(self, column: Any) -> Any:
        value, kind = self._value, column.type
        if types.is_date(kind):
            column, kind = column.cast(kind := pyarrow.timestamp("us"), safe=False), kind
        if not isinstance(value, str | date):
            return self._compare(column, pyarrow.scalar(value).cast(kind))
        if isinstance(value, datetime) or re.search(r":\d\d\.\d{7}", str(value)):
            scalar = pyarrow.scalar(value)
            return self._compare(
                column,
                scalar.cast(pyarrow.timestamp("ns", kind.tz)) if isinstance(value, str) else scalar,
            )
        period: Period = self._only(dates_in(str(value)))
        if period.start.tzinfo and not kind.tz:
            raise InputError(
                f"the column {self._name!r} has no time zone; leave out that of {value!r}"
            )
        bounds = [pyarrow.scalar(moment) for moment in (period.start, period.end)]
        if kind.tz and not period.start.tzinfo:
            options = {"ambiguous": "earliest", "nonexistent": "latest"}
            bounds = [compute.assume_timezone(each, kind.tz, **options) for each in bounds]
        is_before = self._compare(column, bounds[0], "<")
        is_after = self._compare(column, bounds[1], ">=")
        order = compute.subtract(is_after.cast(pyarrow.int8()), is_before.cast(pyarrow.int8()))
        return self._compare(order, 0)

    def _with_texts(self, column: Any) -> Any:
        if isinstance(self._value, bool):
            return self._compare(compute.utf8_lower(column), str(self._value).lower())
        if not (self._numbers or self._dates):
            if self._text and self._sign not in ("=", "!=") and self._holds_numbers_or_dates:
                raise InputError(
                    f"the column {self._name!r} holds numbers or dates, and {self._text!r:.100} "
                    f"is neither; {_CURE}"
                )
            return self._compare(column, str(self._value))
        cells, found = compute.utf8_trim_whitespace(column), []
        if self._is_plain and self._has_decimal_point(cells):  # Arrow reads these, and quickly
            found = [self._compare(_only(cells, _PLAIN).cast(pyarrow.float64()), float(self._text))]
            if re.search(_WHOLE, self._text):  # a float would take long ids for equal
                whole = _only(cells, _WHOLE).cast(pyarrow.decimal128(38))
                found.insert(0, self._compare(whole, int(self._text)))
            cells = _without(cells, _PLAIN)
        encoded = cells.combine_chunks().dictionary_encode()
        verdicts = pyarrow.array(map(self._holds, encoded.dictionary.to_pylist()), pyarrow.bool_())
        return compute.coalesce(*found, pyarrow.chunked_array([verdicts.take(encoded.indices)]))

    def _has_decimal_point(self, cells: Any) -> bool:
        """False only where it matters, and the column shows that a point groups thousands."""
        matters = re.search(_MAYBE_THOUSANDS, self._text) or len(
            _only(cells, _MAYBE_THOUSANDS).drop_null()
        )
        return not matters or POINT in (self._styles(numbers_in) or {POINT})

    def _holds_for(self, cell: str) -> bool | None:
        is_equality = self._sign in ("=", "!=")
        if is_equality and cell == self._text:
            return self._sign == "="
        for read, values in ((numbers_in, self._numbers), (dates_in, self._dates)):
            if values and (cells := read(cell)):
                pairs = [
                    (a, b)
                    for a in self._likely(read, cells, cell)
                    for b in self._likely(read, values, self._text)
                ]
                verdicts = {_PYTHON[self._sign](self._order(*pair, cell), 0) for pair in pairs}
                if len(verdicts) > 1:
                    raise InputError(
                        f"the column {self._name!r} holds {cell!r}, which against {self._text!r} "
                        f"is ambiguous, as one of them can be read in two ways; {_CURE}"
                    )
                return verdicts.pop()
        if is_equality:
            return self._sign == "!="
        if re.search(r"\d", cell):
            kind = "number" if self._numbers else "date"
            raise InputError(
                f"the column {self._name!r} holds {cell!r:.100}, which is no plain {kind}; {_CURE}"
            )
        return None  # words are neither more nor less than a number

    def _order(self, cell: Any, value: Any, written: str) -> int:
        """Below, at or above 0, as the cell is below, at or above the value."""
        if not isinstance(value, Period):
            if "%" in written and "%" not in self._text and 0 < abs(value) < 1:
                raise InputError(
                    f"the column {self._name!r} holds {written!r}; give the value with % too"
                )
            return int(cell > value) - int(cell < value)
        if value.start.tzinfo and not cell.start.tzinfo:
            raise InputError(f"{written!r} has no time zone; leave out that of {self._text!r}")
        moment = cell.start if value.start.tzinfo else cell.start.replace(tzinfo=None)
        return int(moment >= value.end) - int(moment < value.start)

    def _likely(self, read: Readings, readings: dict[str, Any], text: str) -> set[Any]:
        """The readings that the rest of the column leaves."""
        if len(set(readings.values())) == 1:
            return set(readings.values())
        styles = self._styles(read)
        if read is numbers_in and re.search(_PLAIN, text) and POINT in (styles or {POINT}):
            return {readings[POINT]}
        if read is numbers_in and text == self._text and styles != {POINT}:
            return set(readings.values())  # who types it need not write as the list does
        return {readings[style] for style in styles & readings.keys() or readings}

    def _styles_of(self, read: Readings) -> set[str]:
        """Those under which every cell can be read that can be read at all."""
        found = [set(readings) for readings in map(read, self._telling_cells) if readings]
        return set.intersection(*found) if found else set()

    @cached_property
    def _holds_numbers_or_dates(self) -> bool:
        """Whether most of its first cells are such."""
        parts = (
            column.drop_null().unique()[:_SAMPLE].to_pylist() for column in self._whole_column()
        )
        cells = list(islice(filter(None, map(str.strip, chain.from_iterable(parts))), _SAMPLE))
        return 2 * sum(bool(numbers_in(cell) or dates_in(cell)) for cell in cells) > len(cells)

    @cached_property
    def _telling_cells(self) -> set[str]:
        found = set()
        for column in self._whole_column():
            cells = compute.utf8_trim_whitespace(column.cast(pyarrow.string()))
            fractions = _only(_without(_only(cells, _PLAIN), _MAYBE_THOUSANDS), r"\.")
            found |= {*_without(cells, _PLAIN).drop_null().unique().to_pylist()}
            found |= {*fractions.drop_null()[:1].to_pylist()}
        return found


def _only(cells: Any, pattern: str) -> Any:
    return compute.if_else(compute.match_substring_regex(cells, pattern), cells, None)


def _without(cells: Any, pattern: str) -> Any:
    return compute.if_else(compute.match_substring_regex(cells, pattern), None, cells)
