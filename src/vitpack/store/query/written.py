"""Numbers and dates as people and spreadsheets write them.

A text can have several readings, each under its own style: "1,234" by the decimal mark, and
"01/02/2023" by what comes first.
"""

import re
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple
from unicodedata import category, normalize

POINT, COMMA = ".", ","
DAY_FIRST, MONTH_FIRST, YEAR_FIRST = "day first", "month first", "year first"
_CURRENCY = r"(?:[A-Z]{0,2}¤|[A-Z]{3}|kr\.?|zł|Kč|Ft|Fr\.|Rs\.?|lei|円|元)"
_DECORATED = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+]?) ?{_CURRENCY}? ?(?P<inner>[-+]?)(?P<digits>[\d.,' ]*\d[.,]?"
    rf"(?:[eE][-+]?\d{{1,4}})?)(?:(?<=[.,])-)? ?(?:{_CURRENCY}|%)?(?(open)\))",
    re.ASCII,
)
_DIGITS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?:[{group}' ]\d{{2,3}})*[{group}' ]\d{{3}})(\{mark}\d*)?([eE].*)?"
    )
    for mark, group in ((POINT, COMMA), (COMMA, POINT))
}
_SIGNS = str.maketrans("\u2212\u2013\u2019", "--'")
_YEAR_FIRST = re.compile(r"([12]\d{3})(?:([-/.:])(\d\d?)(?:\2(\d\d?)\.?(?:[T, ]+(.+))?)?)?")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?:,? (.+))?")
_MONTH_NAME = re.compile(r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
_UNITS = ("years", "months", "days", "hours", "minutes", "seconds", "microseconds")
# Two defaults that differ in every field show which fields a text has.
_DEFAULTS = datetime(2000, 1, 1, 1, 1, 1, 1), datetime(2004, 3, 2, 2, 2, 2, 2)


class Period(NamedTuple):
    """All the time that a written date stands for, such as a whole day."""

    start: datetime
    unit: str

    @property
    def end(self) -> datetime:
        """The first moment after it."""
        start = self.start
        if self.unit in ("years", "months"):
            months = start.month - 1 + (12 if self.unit == "years" else 1)
            return start.replace(start.year + months // 12, months % 12 + 1)
        return start + timedelta(**{self.unit: 1})


def numbers_in(text: str) -> dict[str, Decimal]:
    """A currency or a per cent sign is passed over."""
    if not text.isascii():
        text = "".join("¤" if category(c) == "Sc" else c for c in normalize("NFKC", text))
    found = _DECORATED.fullmatch(text.strip().translate(_SIGNS).replace("$", "¤"))
    readings = {}
    for mark, pattern in _DIGITS.items() if found else ():
        assert found
        if parts := pattern.fullmatch(found["digits"].strip()):
            whole, fraction, exponent = parts.groups("")
            sign = "-" if found["open"] or "-" in (found["sign"], found["inner"]) else ""
            digits = re.sub(r"\D", "", whole)
            readings[mark] = Decimal(f"{sign}0{digits}.{fraction[1:]}{exponent}")
    return readings


@lru_cache(1 << 16)
def dates_in(text: str) -> dict[str, Period]:
    """A date that can be read in only one way has that reading under every style."""
    text, styles = normalize("NFKC", text).strip(), (DAY_FIRST, MONTH_FIRST, YEAR_FIRST)
    if found := _YEAR_LAST.fullmatch(text):
        first, mark, second, year, time = found.groups()
        orders = {DAY_FIRST: (year, second, first)}
        if mark != ".":
            orders[MONTH_FIRST] = year, first, second
        if mark == "-" and len(year) == len(first) == 2:
            orders[YEAR_FIRST] = first, second, year
        periods = {style: _period(*order, time) for style, order in orders.items()}
        return {style: period for style, period in periods.items() if period}
    if found := _YEAR_FIRST.fullmatch(text):
        period = _period(found[1], found[3], found[4], found[5])
    else:
        period = _parsed(text) if _MONTH_NAME.search(text) else None
    return dict.fromkeys(styles, period) if period else {}


def _period(year: str, month: str | None, day: str | None, time: str | None) -> Period | None:
    with suppress(ValueError):
        full = int(year) if len(year) == 4 else datetime.strptime(year, "%y").year
        date = datetime(full, int(month or 1), int(day or 1))
        if not time:
            return Period(date, "days" if day else "months" if month else "years")
        text = f"{date:%Y-%m-%d} {time}"
        if re.fullmatch(r"\d\d:\d\d:\d\d(Z|[-+]\d\d:\d\d)?", time):  # the usual form, and quick
            return Period(datetime.fromisoformat(text), "seconds")
        return _parsed(text)
    return None


def _parsed(text: str) -> Period | None:
    from dateutil import parser

    try:
        one, other = (parser.parse(text, default=default, tzinfos=_zone) for default in _DEFAULTS)
    except (ValueError, OverflowError):
        return None
    given = [getattr(one, unit[:-1]) == getattr(other, unit[:-1]) for unit in _UNITS]
    given[-1] &= bool(re.search(r":\d\d[.,]\d", text))
    if not (count := [*given, False].index(False)):
        return None
    zeros: dict[str, Any] = {unit[:-1]: 0 for unit in _UNITS[max(count, 3) :]}
    return Period(one.replace(**zeros), _UNITS[count - 1])


def _zone(name: str | None, offset: int | None) -> Any:
    """A name such as CST stands for several zones, so only the time on the clock is kept."""
    return offset
