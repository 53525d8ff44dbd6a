"""Reads `where=` into conditions on a store's columns."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from vitpack.arguments import as_list
from vitpack.errors import InputError, keyword
from vitpack.sources.tables import canonical

Where = str | Iterable[str] | Mapping[str, Any]

_CONDITION = re.compile(r"\s*(.+?)\s*([=!<>]=|[=<>])\s*(.*?)\s*", re.DOTALL)
_ONE_OF = re.compile(r"\s*([^=<>]+?)\s+(not\s+)?in(?=[\s(])\s*\(?(.*?)\)?\s*", re.DOTALL | re.I)
_LISTED = re.compile(r"""\s*("[^"]*"|'[^']*'|[^,]*?)\s*,""", re.DOTALL)
_QUOTED = re.compile(r"""(["'])(.*)\1""", re.DOTALL)
_QUOTATION = re.compile(r"""(?<!\w)("[^"]*"|'[^']*')""")
_JOINING = r"(?:\s(?:and|or)\s|&&|\|\|)"


class Text(str):
    """A value that was given as a text, even if it looks like a number."""


class Condition(NamedTuple):
    column: str
    sign: str
    values: list[Any]  # of which one must satisfy it


def conditions_of(where: Where, columns: Sequence[str]) -> list[Condition]:
    if isinstance(where, Mapping):
        found = [
            Condition(name, "=", [Text(v) if isinstance(v, str) else v for v in as_list(values)])
            for name, values in where.items()
        ]
    else:
        found = [condition for text in as_list(where) for condition in _parse(text, columns)]
    return [each._replace(column=_column_named(each.column, columns)) for each in found]


def _column_named(name: str, columns: Sequence[str]) -> str:
    """In any letter case, as a list's header is matched."""
    known = ["id", *columns]
    alike = [each for each in known if canonical(each) == canonical(str(name))]
    if name in known or len(alike) == 1:
        return name if name in known else alike[0]
    have = f"it has {', '.join(columns)}" if columns else "it has none"
    cause = f"the store has no kept column {name!r}; {have}. Keep one with "
    raise InputError(cause + keyword("keep_columns"))


def _parse(text: object, columns: Sequence[str]) -> list[Condition]:
    if isinstance(text, str) and (found := _ONE_OF.fullmatch(text)):
        _refuse_a_second(text, found[3], columns)
        values = list(map(_value, _LISTED.findall(f"{found[3]},")))
        if found[2]:
            return [Condition(found[1], "!=", [value]) for value in values]
        return [Condition(found[1], "=", values)]
    found = _CONDITION.fullmatch(text) if isinstance(text, str) else None
    if found is None or found[3].startswith(("=", "<", ">")):
        raise InputError(
            f"{text!r:.200} is not a condition; write a column, one of = != < <= > >= and a value, "
            "as in 'caption_score<0.05', or 'label in cat,dog'"
        )
    _refuse_a_second(found[0], found[3], columns)
    return [Condition(found[1], found[2].replace("==", "="), [_value(found[3])])]


def _refuse_a_second(text: str, value: str, columns: Sequence[str]) -> None:
    """Or `label=cat and year>2020` would seek the label "cat and year>2020"."""
    column = f"(?:{'|'.join(map(re.escape, ('id', *columns)))})"
    forms = (
        rf"{_JOINING}[^=<>]{{1,100}}[=<>]",
        rf"{_JOINING}\s?{column}\s+(?:not\s+)?in[\s(]",
        rf"[\s,;]{column}\s*!?[=<>]",
    )
    if re.search("|".join(forms), _QUOTATION.sub("''", value), re.I):
        raise InputError(
            f"{text!r:.200} holds more than one condition; give each on its own, and all must "
            "hold. For one of several values, write 'label in cat,dog'. If it is one value, put "
            "it in quotation marks"
        )


def _value(written: str) -> str:
    return Text(quoted[2]) if (quoted := _QUOTED.fullmatch(written)) else written
